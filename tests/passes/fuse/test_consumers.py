"""Each consumer judges what `fuse` makes for it."""

import collections
import itertools
import sys
from unittest.mock import Mock

import numpy as np
import onnxruntime
import pytest

import onnxpass
from onnxpass.ops.versions import schema_of, versions_of
from onnxpass.targets import OnnxRuntime
from tests.passes.fuse.fusing import LOWEST, feeds_for, fused, reasons
from tests.passes.optimizing import as_bytes, assert_same, floats, ops, parse, session
from tests.support import LLAMA, LLAMA_FEEDS, needs, results

SIZES = {"B": 2, "S": 3, "P": 2, "T": 5}


def decoder(size=16):
    """One layer with a cache, whose mask hides a row wholly."""
    heads = " ".join(
        f"{n}0 = MatMul(x, w{n}) {n}1 = Reshape({n}0, heads) {n} = Transpose<perm=[0,2,1,3]>({n}1)"
        for n in "qkv"
    )
    nodes = f"""{heads} keys = Concat<axis=2>(kp, k) values = Concat<axis=2>(vp, v)
        t = Transpose<perm=[0,1,3,2]>(keys) s0 = MatMul(q, t) m = Where(mask, zero, lowest) s = Add(s0, m)
        p = Softmax(s) o = MatMul(p, values) o1 = Transpose<perm=[0,2,1,3]>(o) o2 = Reshape(o1, flat)
        h = Add(x, o2) y = RMSNormalization(h, gain)"""
    width = 2 * size
    inputs = f"float[B,S,{width}] x, float[B,2,P,{size}] kp, float[B,2,P,{size}] vp, bool[B,1,S,T] mask"
    outputs = f"float[B,S,{width}] y, float[B,2,T,{size}] keys, float[B,2,T,{size}] values"
    weights = {f"w{n}": floats(width, width + i)[:, :width] / 6 for i, n in enumerate("qkv")}
    numbers = {
        "zero": np.float32(0),
        "lowest": LOWEST,
        "heads": np.int64([0, 0, 2, size]),
        "flat": np.int64([0, 0, -1]),
    }
    return parse(
        f"({inputs}) => ({outputs}) {{ {nodes} }}", opset=23, gain=floats(width), **weights, **numbers
    )


@needs("onnxruntime", "1.28")
def test_onnxruntime_gets_fewer_kernels_for_decoding():
    report = fused(model := decoder(), SIZES, text="fuse,target{onnxruntime}")
    assert report.fused == {"attention": 1, "packed-projections": 1, "skip-norm": 1}
    assert ops(model)["MatMul"] == 1


@pytest.mark.parametrize(
    ("rest", "opset"),
    [("", 20), (",target{onnxruntime}", 20), (",target{openvino}", 23), (",convert-opset{23}", 23)],
)
@needs("onnxruntime", "1.28")
def test_the_opset_does_not_rise_past_the_last_kernel_of_an_op(rest, opset):
    nodes = """t = Transpose<perm=[0,1,3,2]>(x) s = MatMul(x, t) p = Softmax(s) a = MatMul(p, x)
        d = Div(a, root) e = Erf(d) f = Add(e, one) m = Mul(a, f) y = Mul(m, half)
        noise = RandomUniformLike(x)"""
    numbers = {"root": np.float32(2**0.5), "one": np.float32(1), "half": np.float32(0.5)}
    ports = "(float[1,2,3,8] x) => (float[1,2,3,8] y, float[1,2,3,8] noise)"
    model = parse(f"{ports} {{ {nodes} }}", opset=17, **numbers)
    expected = results(model)[0]
    report = onnxpass.Pipeline(f"fuse{rest}")(model).report.steps[0].report
    assert (model.opset_imports[""], report.fused["gelu"]) == (opset, 1)
    assert any("no kernel for RandomUniformLike" in line for line in report.warnings) == ("opset" in rest)
    if opset == 20:
        assert "no newer RandomUniformLike" in reasons(report)
        np.testing.assert_allclose(results(model)[0], expected, atol=1e-5)


@needs("onnxruntime", "1.28")
def test_each_op_that_loses_its_kernel_up_to_opset_23_is_listed():
    kernels = collections.defaultdict(set)
    for kernel in onnxruntime.capi.onnxruntime_pybind11_state.get_all_opkernel_def():
        if kernel.provider == "CPUExecutionProvider" and not kernel.domain:
            first, last = kernel.version_range
            kernels[kernel.op_name].update(range(first, last + 1) if last < 100 else [first])
    lost = {
        op: new
        for op, versions in kernels.items()
        for old, new in itertools.pairwise(versions_of(op))
        if old in versions and new not in versions and new <= 23 and not schema_of(op, new).deprecated
    }
    assert lost and lost.items() <= OnnxRuntime.opset_gaps.items()


@pytest.mark.parametrize(("layer", "count"), [(0, 1), (1, 0)])
@needs("onnxruntime", "1.28")
def test_no_skip_norm_spans_two_layers(layer, count):
    model = decoder()
    for node in model.graph:
        node.name = f"/layers.{layer if node is model.graph[-1] else 0}/{node.op_type}_{node.outputs[0].name}"
    assert fused(model, SIZES, text="fuse,target{onnxruntime}").fused.get("skip-norm", 0) == count


@pytest.mark.parametrize("op", ["Add", "local.Skip"])
def test_onnxruntime_does_not_join_the_skip_to_a_layer_norm(tmp_path, op):
    nodes, body = (
        f"s = {op}(x, h) y = LayerNormalization(s, gain, gain)",
        "Skip (x, h) => (s) { s = Add(x, h) }",
    )
    model = parse(f"(float[B,S,8] x, float[B,S,8] h) => (float[B,S,8] y) {{ {nodes} }}", body, gain=floats(8))

    def as_run():
        options = onnxruntime.SessionOptions()
        options.optimized_model_filepath, options.log_severity_level = str(tmp_path / "run.onnx"), 4
        onnxruntime.InferenceSession(as_bytes(model), options)
        return ops(onnxpass.load(tmp_path / "run.onnx"))

    assert "SkipLayerNormalization" in as_run()
    fused(model, text="fuse,target{onnxruntime}")
    assert "SkipLayerNormalization" not in as_run()


def causal(hides_padding, masking="s = Where(seen, s0, lowest)", **numbers):
    """Attention with a cache, and beside it an input that is no cache and whose shape is an output."""
    seen = "real = Cast<to=9>(attention_mask) keep = Unsqueeze(real, middle) seen = And(earlier, keep)"
    nodes = f"""q = Reshape(x, heads) keys = Concat<axis=2>(kp, q) n = Neg(q) values = Concat<axis=2>(vp, n)
        p1 = Shape<start=2, end=3>(kp) s1 = Shape<start=1, end=2>(x) past = Squeeze(p1) new = Squeeze(s1)
        total = Add(past, new) columns = Range(i0, total, i1) at = Range(past, total, i1)
        rows = Unsqueeze(at, last) earlier = LessOrEqual(columns, rows)
        {seen if hides_padding else "seen = Identity(earlier)"}
        t = Transpose<perm=[0,1,3,2]>(keys) s0 = MatMul(q, t) {masking} p = Softmax(s)
        y = MatMul(p, values) sizes = Shape(image)"""
    inputs = "float[B,S,8] x, int64[B,T] attention_mask, float[B,1,P,8] kp, float[B,1,P,8] vp, "
    inputs += "float[N,3,H,4] image"
    outputs = "float[B,1,S,8] y, float[B,1,L,8] keys, float[B,1,L,8] values, int64[4] sizes"
    integers = {"heads": [0, 1, -1, 8], "middle": [1, 2], "last": [-1], "i0": 0, "i1": 1}
    constants = {name: np.array(numbers, np.int64) for name, numbers in integers.items()}
    return parse(f"({inputs}) => ({outputs}) {{ {nodes} }}", lowest=LOWEST, **constants, **numbers)


@pytest.mark.parametrize(
    ("hides_padding", "length"), [(True, 5), pytest.param(False, 9, marks=needs("onnxruntime", "1.28"))]
)
def test_genai_reads_lengths_only_from_the_mask_of_the_cache(hides_padding, length):
    model = causal(hides_padding)
    feeds = feeds_for(session(as_bytes(model)), {"B": 1, "S": 3, "P": 2, "T": length, "N": 2, "H": 7})
    feeds["attention_mask"] = np.ones((1, length), np.int64)
    expected = results(model, feeds)
    report = onnxpass.Pipeline("fuse,target{genai}")(model).report.steps[0].report
    assert ops(model)["GroupQueryAttention"] == hides_padding
    # Without a window too, so that layers with and without one can share a body.
    assert sum("local_window_size" in node.attributes for node in model.graph) == hides_padding
    assert hides_padding or "does not come from attention_mask" in report.notes[0]
    assert_same(results(model, feeds), expected, 1e-5)


@needs("onnxruntime", "1.28")
def test_a_mask_at_the_end_of_a_long_chain_is_not_followed():
    chain = " ".join(f"m{n + 1} = Or(m{n}, seen)" for n in range(600))
    model = causal(True, f"m0 = And(seen, earlier) {chain} s = Where(m600, s0, lowest)")
    report = onnxpass.Pipeline("fuse,target{genai}")(model).report.steps[0].report
    assert (ops(model)["Attention"], "not plainly causal" in report.notes[0]) == (1, True)


@pytest.mark.parametrize("error", [RecursionError, KeyError])
@pytest.mark.parametrize("place", ["passes.fuse.causality.evaluate", "opsets.conversion.drop_unread_outputs"])
def test_a_bug_is_not_taken_for_a_reason_to_fuse_less(monkeypatch, place, error):
    model = onnxpass.load(LLAMA) if "opsets" in place else causal(True)
    monkeypatch.setattr(f"onnxpass.{place}", Mock(side_effect=error("our bug")))
    with pytest.raises(onnxpass.PassError, match="our bug"):
        onnxpass.Pipeline("fuse,target{genai}")(model)


@pytest.mark.parametrize(
    ("fill", "options", "count"), [(-1e4, "", 0), (-1e4, "{trust_fill=true}", 1), (LOWEST, "", 1)]
)
@needs("onnxruntime", "1.28")
def test_genai_drops_an_added_mask_only_if_it_hides_every_score(fill, options, count):
    masking = "m = Where(seen, zero, fill) s = Add(s0, m)"
    model = causal(True, masking, zero=np.float32(0), fill=np.float32(fill))
    feeds = feeds_for(session(as_bytes(model)), {"B": 1, "S": 3, "P": 2, "T": 5, "N": 2, "H": 7})
    feeds["attention_mask"] = np.ones((1, 5), np.int64)
    if not options:  # Each query's score for a later key is then far above that for its own.
        feeds["x"] = np.float32([100, 200, 300])[None, :, None] * np.ones(8, np.float32)
    expected = results(model, feeds)
    onnxpass.Pipeline(f"fuse{options},target{{genai}}")(model)
    assert ops(model)["GroupQueryAttention"] == count
    assert_same(results(model, feeds), expected, 1e-5)


@pytest.mark.parametrize(
    ("size", "precision", "reason"),
    [
        (16, "convert-precision{float16},", ""),
        (128, "convert-precision{bfloat16},", ""),
        (16, "", "float"),
        (8, "convert-precision{float16},", "size of head"),
    ],
)
def test_tensorrt_gets_only_the_attention_that_it_builds(size, precision, reason):
    from tests.targets.tensorrt.network import Network

    model = decoder(size)
    feeds = feeds_for(session(as_bytes(model)), SIZES)
    report = onnxpass.Pipeline(f"fuse,{precision}target{{tensorrt}}")(model).report.steps[0].report
    assert reason in reasons(report)
    assert (ops(model)["Attention"], ops(model)["Concat"] >= 2) == (not reason, True)
    network = Network(model)
    assert not network.error
    assert network.builds(feeds)


def test_attention_that_stays_in_float32_is_spelled_out_again_for_tensorrt():
    from tests.targets.tensorrt.network import Network

    model = decoder()
    feeds = feeds_for(session(as_bytes(model)), SIZES)
    feeds["mask"][..., 0] = True
    expected = results(model, feeds)[0]
    onnxpass.Pipeline("fuse,convert-precision{float16,keep=Attention},target{tensorrt}")(model)
    np.testing.assert_allclose(results(model, feeds)[0], expected, atol=0.03)
    assert Network(model).builds(feeds)


@needs("onnx", "1.24")
@needs("onnxruntime", "1.28")
def test_attention_that_is_spelled_out_for_tensorrt_still_zeroes_a_hidden_row():
    ports = "(float[1,2,2,16] x, float[2,2] m) => (float[1,2,2,16] y)"
    model = parse(f"{ports} {{ y = Attention<scale=0.25>(x, x, x, m) }}", opset=23)
    feeds = {"x": floats(1, 2, 2, 16), "m": np.float32([[0, 0], [-np.inf, -np.inf]])}
    expected = results(model, feeds)[0]
    onnxpass.Pipeline("convert-precision{float16,keep=Attention},target{tensorrt}")(model)
    assert not ops(model)["Attention"]
    np.testing.assert_allclose(results(model, feeds)[0], expected, atol=1e-5)


@pytest.mark.parametrize("text", ["fuse,convert-precision{float16}", "convert-precision{float16},fuse"])
@needs("onnxruntime", "1.28")
def test_a_wholly_hidden_row_is_not_zeroed_in_half_precision(text):
    model = decoder()
    feeds = feeds_for(session(as_bytes(model)), SIZES)
    feeds["x"][0, 0] = 0  # So its scores are equal, and its result is that of the attention alone.
    expected = results(model, feeds)[0]
    onnxpass.Pipeline(text)(model)
    assert ops(model)["Attention"]
    np.testing.assert_allclose(results(model, feeds)[0], expected, atol=0.03)


def test_openvino_runs_what_it_gets(monkeypatch):
    monkeypatch.setitem(sys.modules, "openvino_telemetry", None)  # Or importing it phones home.
    openvino = pytest.importorskip("openvino")

    def run(model, feeds):
        core = openvino.Core()
        compiled = core.compile_model(
            core.read_model(as_bytes(model)), "CPU", {"INFERENCE_PRECISION_HINT": "f32"}
        )
        return compiled(feeds)[0]

    llama, layer = onnxpass.load(LLAMA), decoder()
    feeds = feeds_for(session(as_bytes(layer)), SIZES)
    for model, given in ((llama, LLAMA_FEEDS), (layer, feeds)):
        expected = results(model, given)[0]
        assert onnxpass.Pipeline("fuse,target{openvino}")(model).report.steps[0].report.fused
        np.testing.assert_allclose(run(model, given), expected, atol=1e-4)
