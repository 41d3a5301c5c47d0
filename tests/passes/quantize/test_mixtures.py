import numpy as np
import pytest

from onnxpass import Pipeline
from tests.passes.lossy import apply_within, build, floats, ops_of, types_of

STACK = floats(3, 64, 48, scale=0.125)


@pytest.mark.parametrize(
    ("shape", "result"),
    [("T,64", "3,T,48"), ("1,T,64", "3,T,48"), ("3,T,64", "3,T,48"), ("2,3,T,64", "2,3,T,48")],
)
def test_a_stack_of_matrices_is_quantized(shape, result):
    model = build(f"(float[{shape}] x) => (float[{result}] y)", "y = MatMul(x, w)", w=STACK)
    report = apply_within(0.01, "quantize{int8}", model)["quantize"]
    assert report.quantized == {"int8": 3} and report.bytes_after < 0.3 * report.bytes_before


def test_the_calls_of_a_body_keep_their_own_transposed_stacks():
    function = "F (x, w) => (y) { t = Transpose<perm=[0,2,1]>(w) y = MatMul(x, t) }"
    weights = {name: floats(3, 64, 64, scale=0.125, seed=seed) for seed, name in enumerate("vw")}
    model = build(
        "(float[3,T,64] x) => (float[3,T,64] y)", "h = m.F(x, v) y = m.F(h, w)", function, **weights
    )
    report = apply_within(0.03, "quantize{int8},target{onnxruntime}", model)["quantize"]
    assert report.quantized == {"int8": 6} and not report.left


def test_a_stack_that_is_not_selected_stays_whole():
    body = '["blocks.0"] y = MatMul(x, w)'
    model = build("(float[T,64] x) => (float[3,T,48] y)", body, w=STACK)
    Pipeline("quantize{int8,skip=blocks.0}")(model)
    assert ops_of(model) == ["MatMul"]


@pytest.mark.parametrize(
    ("use", "dtype"), [("e = Gather(x, best)", "float"), ("e = Unsqueeze(x, k)", "int8")]
)
def test_a_product_stays_in_floats_only_if_its_ranking_steers_a_later_layer(use, dtype):
    body = f"s = MatMul(x, router) p = Softmax(s) top, best = TopK(p, k) {use} y = MatMul(e, w)"
    signature = "(float[T,64] x) => (float[T,1,64] y, int64[T,1] best)"
    model = build(signature, body, router=(64, 32), w=(64, 64), k=np.int64([1]))
    Pipeline("quantize{int8}")(model)
    types = types_of(model)
    assert "w_int8" in types and types.get("router", "int8") == dtype
