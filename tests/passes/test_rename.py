import numpy as np
import onnx
import pytest

from onnxpass.errors import InputError
from onnxpass.passes import Rename
from tests.passes.optimizing import as_bytes, parse, session


def difference():
    return parse(
        "(float a, float b) => (float y) { t = Sub(a, b) y = Mul(t, w) }", b=np.float32(1), w=np.float32(2)
    )


@pytest.mark.parametrize(
    ("names", "first", "second", "result"),
    [("a=b,b=a", "b", "a", "y"), ("a=t,y=w", "t", "b", "w"), ("a=y,y=out", "y", "b", "out")],
)
def test_names_may_be_swapped_or_taken_from_inner_values(names, first, second, result):
    renamed = as_bytes(Rename(names)(difference()).model)
    onnx.checker.check_model(renamed, full_check=True)
    assert session(renamed).run([result], {first: np.array(7, "f"), second: np.array(3, "f")}) == [8]


def test_a_second_run_changes_nothing():
    second = Rename("a=x")(Rename("a=x")(difference()))
    assert not second.modified
    assert "nothing is called 'a'" in second.report.warnings[0]


@pytest.mark.parametrize(
    ("names", "message"),
    [("t=x", "no input or output"), ("a=y", "two inputs or outputs"), ("a=", "empty name")],
)
def test_bad_names_are_refused(names, message):
    with pytest.raises(InputError, match=message):
        Rename(names)(difference())
