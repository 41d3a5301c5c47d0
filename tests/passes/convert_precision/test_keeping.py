import pytest

from onnxpass import Pipeline
from onnxpass.errors import InputError
from tests.passes.convert_precision.converting import (
    HALF,
    ROWS,
    survives,
)
from tests.passes.lossy import stack, types_of


@pytest.mark.parametrize(
    ("keep", "kept", "bodies"),
    [
        ("blocks.1", {"u1", "d1"}, 2),
        ("Linear", {"u0", "u1", "u2"}, 1),
        ("matmul", {"u0", "u1", "u2", "d0", "d1", "d2"}, 1),
        ("[blocks.0..1:Relu, LSTM]", set(), 2),
    ],
)
def test_keep_takes_modules_and_op_types(keep, kept, bodies):
    survives(
        model := stack(), {"h0": ROWS}, f"to-functions{{Block}},convert-precision{{float16,keep={keep}}}"
    )
    assert {name for name, kind in types_of(model).items() if kind == "float"} == kept
    assert len(model.functions) == bodies


@pytest.mark.parametrize(
    ("keep", "message"),
    [("Blocc", "nearest.*Block"), ("Block:Rellu", "no op type.*Relu"), ("Rellu", "no op type.*Relu")],
)
def test_a_wrong_entry_is_refused(keep, message):
    with pytest.raises(InputError, match=message):
        Pipeline(f"convert-precision{{float16,keep={keep}}}")(stack())


@pytest.mark.parametrize("before", ["", "to-functions{Block},", "quantize{int8},"])
def test_a_weight_that_overflows_keeps_its_module(before):
    model = stack(gains=(1, 1e6, 1))
    (warning,) = survives(model, {"h0": ROWS / 1000}, before + HALF, limit=0.03).warnings
    assert "'u1" in warning
    assert "blocks.1.fc stays in float32" in warning
    assert {kind for name, kind in types_of(model).items() if name[1] != "1"} <= {"float16", "int8"}
