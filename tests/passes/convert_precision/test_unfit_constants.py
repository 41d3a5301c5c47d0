import numpy as np
import onnx_ir as ir
import pytest

import onnxpass
from onnxpass import Pipeline
from onnxpass.graph.walking import all_nodes
from tests.passes.convert_precision.converting import (
    HALF_FAINT,
    ROWS,
    F,
    scaled_down,
)
from tests.passes.lossy import floats
from tests.support import RAW_LLAMA


def test_a_llama_in_bfloat16_has_only_finite_constants():
    Pipeline("to-functions{auto},convert-precision{bfloat16}")(model := onnxpass.load(RAW_LLAMA))
    assert onnxpass.verify(RAW_LLAMA, model, max_error=0.03)
    tensors = [node.attributes["value"].value for node in all_nodes(model) if "value" in node.attributes]
    assert all(np.isfinite(t.numpy().astype(F)).all() for t in tensors if t.dtype == ir.DataType.BFLOAT16)


def test_a_tiny_variance_stays_unless_epsilon_hides_it():
    for epsilon, dtype in ((1e-12, "float"), (1e-3, "float16")):
        body = f"h = MatMul(x, w) y = BatchNormalization<epsilon={epsilon}>(h, g, b, b, v)"
        weights = {"w": floats(64, 64) * HALF_FAINT**0.5, "g": np.ones(64, F), "b": np.zeros(64, F)}
        assert scaled_down(body, {"x": ROWS}, v=HALF_FAINT, **weights)[1]["v"] == dtype


@pytest.mark.parametrize("signs", [1, np.tile([1, -1], 32)])
def test_a_large_bias_of_a_layer_stays(signs):
    body = "h = Gemm(x, w, b) c = Sub(h, b) y = Relu(c)"
    _, types = scaled_down(body, {"x": floats(3, 64)}, w=(64, 64), b=np.full(64, 900, F) * F(signs))
    assert types["b"] == "float"
    scaled_down("h = Gemm(x, w, b) y = Softmax(h)", {"x": floats(3, 64)}, w=(64, 64), b=np.full(64, 900, F))


def test_a_table_of_large_integers_stays_whatever_reads_it():
    table = F(np.arange(40001, 40201).reshape(50, 4))
    body = "r = Gather(table, i) j = ArgMax<axis=1>(r) y = Cast<to=1>(j)"
    assert scaled_down(body, {"i": np.int64([0, 7, 31])}, table=table)[1]["table"] == "float"
