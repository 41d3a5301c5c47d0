"""What the target says of the browser's ops holds in onnxruntime-web."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest

import onnxpass
from onnxpass import passes
from tests.support import LLAMA, LLAMA_FEEDS, results
from tests.web.serving import DEVICES, BrowserError

pytestmark = pytest.mark.slow
HEADER = '<ir_version: 11, opset_import: ["": 23, "com.microsoft": 1, "ai.onnx.ml": 1]>'
RANDOM = np.random.default_rng(0)


def parsed(text, **weights):
    model = onnx.parser.parse_model(f"{HEADER} g {text}")
    model.graph.initializer.extend(onnx.numpy_helper.from_array(x, name) for name, x in weights.items())
    return ir.from_proto(model)


def adapt(model):
    return passes.Target("transformers.js")(model).report


@pytest.mark.parametrize(("bits", "has_zero_points"), [(4, False), (4, True), (8, False), (8, True)])
def test_a_quantized_lookup_is_spelled_out(web, bits, has_zero_points):
    model = parsed(
        f"""(int64[b, n] ids) => (float[b, n, 48] y) {{
            y = com.microsoft.GatherBlockQuantized<bits={bits}, block_size=16>(
                table, ids, scales {", zeros" * has_zero_points})
        }}""",
        table=RANDOM.integers(0, 256, (9, 6 * bits), np.uint8),
        scales=RANDOM.random((9, 3), np.float32),
        zeros=RANDOM.integers(0, 256, (9, -(-3 * bits // 8)), np.uint8),
    )
    feeds = {"ids": np.array([[0, 8, -1], [3, 3, 5]])}
    (expected,) = results(model, feeds)
    with pytest.raises(BrowserError, match="GatherBlockQuantized"):
        web.run(ir.to_proto(model))
    assert not adapt(model).warnings
    for device in DEVICES if bits == 4 and not has_zero_points else DEVICES[:1]:
        np.testing.assert_array_equal(web.run(ir.to_proto(model), feeds, device=device)[0]["y"], expected)


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ("(float[2] x) => (float[2] y) { d = Cast<to=11>(x) e = Exp(d) y = Cast<to=1>(e) }", "double"),
        ("(int16[2] x) => (int16[2] y) { y = Neg(x) }", "int16"),
        ("(bfloat16[2] x) => (float[2] y) { y = Cast<to=1>(x) }", "bfloat16"),
        ("(float[2] x) => (float[2] y) { y = ai.onnx.ml.Binarizer(x) }", "ai.onnx.ml"),
        ("(float[2] x) => (bool y) { y = OptionalHasElement(x) }", "OptionalHasElement"),
    ],
)
def test_what_is_warned_of_does_not_load(web, text, named):
    model = parsed(text)
    assert named in adapt(model).warnings[0]
    with pytest.raises(BrowserError):
        web.run(ir.to_proto(model))


def test_the_newest_opset_is_the_last_that_loads(web):
    model = parsed("(float[2] x) => (float[2] y) { y = Relu(x) }")
    model.opset_imports[""] = 26
    assert not adapt(model).warnings
    web.run(ir.to_proto(model))
    model.opset_imports[""] = 27
    assert "--opset 26" in adapt(model).warnings[0]
    with pytest.raises(BrowserError, match="opset 26"):
        web.run(ir.to_proto(model))


def test_run_takes_attention_off_the_cpu(web):
    model = onnxpass.load(LLAMA)
    expected, *_ = results(model, LLAMA_FEEDS)
    onnxpass.Pipeline("to-functions{auto},fuse")(model)
    assert "Attention" in web.ops_on_the_cpu(ir.to_proto(model))
    adapt(model)
    assert not {"Attention", "MatMul", "Softmax"} & set(web.ops_on_the_cpu(ir.to_proto(model)))
    (found,) = web.run(ir.to_proto(model), LLAMA_FEEDS)
    np.testing.assert_allclose(next(iter(found.values())), expected, atol=1e-5)


def test_a_pad_that_cuts_and_wraps_is_refused(web):
    model = parsed('(float[5] x) => (float[6] y) { y = Pad<mode="wrap">(x, pads) }', pads=np.array([-1, 2]))
    feeds = {"x": np.arange(5, dtype=np.float32)}
    assert (web.run(ir.to_proto(model), feeds, device="webgpu")[0]["y"] != results(model, feeds)[0]).any()
    with pytest.raises(onnxpass.PassError, match="cuts and wraps"):
        adapt(model)
