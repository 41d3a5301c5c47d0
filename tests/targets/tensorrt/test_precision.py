import numpy as np
import pytest

from onnxpass import Pipeline
from tests.passes.lossy import apply_within, build, floats, ops_of, stack, types_of
from tests.targets.tensorrt.network import Network

FEEDS = {"h0": floats(2, 64)}


@pytest.mark.parametrize(
    "text",
    [
        "to-functions{Block},quantize{int4}",
        "to-functions{Block},quantize{int8},convert-precision{float16}",
        "quantize{int8},to-functions{Block},target{tensorrt}",
    ],
)
def test_a_shared_body_with_quantized_weights_builds(text):
    model = stack()
    model.graph.initializers["u0"].const_value.numpy()[:32, 0] = 0  # Its scale must still be positive.
    apply_within(0.3, text, model, FEEDS)
    network = Network(model)
    assert (network.error, len(model.functions)) == ("", 1)
    assert network.builds(FEEDS)


def test_a_branch_with_a_quantized_outer_weight_is_parsed():
    body = """y = If(c) <then_branch = t () => (float[2,64] p) { p = MatMul(x, w) },
        else_branch = e () => (float[2,64] q) { q = Neg(x) }>"""
    model = build("(float[2,64] x, bool c) => (float[2,64] y)", body, w=(64, 64))
    assert Pipeline("quantize{int4},target{tensorrt}")(model).report.steps[0].report.quantized
    assert Network(model).error == ""


def test_a_body_that_quantizes_activations_is_inlined():
    body = "F (i, s, z) => (o) { q = QuantizeLinear(i, s, z) o = DequantizeLinear(q, s, z) }"
    model = build(
        "(float[2,64] x) => (float[2,64] y)",
        "h = m.F(x, s, z) y = m.F(h, s, z)",
        body,
        s=np.float32(0.1),
        z=np.int8(0),
    )
    assert "already in use" in Network(model).error
    apply_within(0, "target{tensorrt}", model)
    assert (Network(model).error, "F" in ops_of(model)) == ("", False)


def test_a_partial_block_is_left():
    """The parser's layer has no block size, and would take 48 rows with two scales for blocks of 24."""
    model = build("(float[2,48] x) => (float[2,64] y)", "y = MatMul(x, w)", w=(48, 64))
    (weight,) = Pipeline("quantize{int4},target{tensorrt}")(model).report.steps[0].report.left
    assert ("whole blocks" in weight.reason, types_of(model)) == (True, {"w": "float"})
