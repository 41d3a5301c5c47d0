import pytest

import onnxpass
from onnxpass import passes
from onnxpass.graph.axes import expand_globs
from tests.measure.building import model

SHAPES = {"ids": ["batch", "seq"], "mask": ["batch", "past + seq"], "kv.0": [2, "past"], "kv.1": [2, ""]}


@pytest.mark.parametrize(
    ("dims", "expected"),
    [
        ({"*seq*": 3}, {"seq": 3}),
        ({"seq": 3, "*": 1}, {"batch": 1, "seq": 3, "past": 1, "kv.1[1]": 1}),
        ({"*a*": 1, "p?st": 2}, {"batch": 1, "past": 2}),
        ({"kv.*[1]": 0}, {"kv.0[1]": 0, "kv.1[1]": 0}),
        ({"*:-2": 4}, {"ids[-2]": 4, "mask[-2]": 4}),
        ({"kv.*[0]": 1, "kv.*[-3]": 1, "z*": 1}, {"kv.*[0]": 1, "kv.*[-3]": 1, "z*": 1}),
    ],
)
def test_what_a_glob_matches(dims, expected):
    assert expand_globs(dims, SHAPES) == expected


def test_set_dims_and_verify_take_globs():
    first, second = (
        model("(float[rows_a, n] a, float[rows_b, n] b) => (float[?, n] y)", "y = Concat<axis=0>(a, b)")
        for _ in "ab"
    )
    step = passes.SetDims({"rows*": 3})
    assert step(second).modified and not step(second).modified
    assert second.graph.outputs[0].shape[0] == 6
    assert onnxpass.verify(first, second, dims={"rows_?": 3})
    with pytest.raises(onnxpass.InputError, match="no input has an axis"):
        passes.SetDims({"col*": 3})(second)
