"""Quantized activations and convolutions, judged by the kernels that onnxruntime runs."""

import numpy as np
import pytest

from onnxpass import Pipeline, passes
from onnxpass.graph.walking import PINNED
from tests.passes.lossy import apply_within, build, floats, ops_of, types_of
from tests.passes.quantize.calibrated import (
    error_after,
    feeds_of,
    kernels_of,
    linear,
    residual,
    served,
    static,
)
from tests.support import serialized

ROWS = feeds_of("h0", (floats(32, 64, seed=seed) for seed in range(12)))
IMAGES = feeds_of("h0", (floats(2, 8, 10, 10, seed=seed) for seed in range(12)))
LINEAR = "a{i} = MatMul(h{i}, w{i}); b{i} = Add(c{i}, a{i}); h{j} = Add(b{i}, h{i})"
FLOAT_KERNELS = {"Conv", "FusedConv", "FusedGemm", "FusedMatMul", "Gemm", "MatMul"}
FUNCTIONS = "to-functions{Block}"
TARGETS = pytest.mark.parametrize("target", [[], ["target{onnxruntime}"]], ids=["standard", "onnxruntime"])


def linears():
    return residual(LINEAR, w=linear(), c=lambda i: floats(64, seed=i))


def convolutions(gains=1, between="Relu(a{i})", group=1):
    """A stem, residual blocks whose inner channels have these gains, and a head."""
    gains = np.float32(np.broadcast_to(gains, 8))
    steps = [
        "a{i} = Conv<pads=[1,1,1,1]>(h{i}, u{i}, c{i})",
        f"r{{i}} = {between}",
        f"b{{i}} = Conv<pads=[1,1,1,1], group={group}>(r{{i}}, v{{i}})",
        "s{i} = Add(b{i}, h{i})",
        "h{j} = Relu(s{i})",
    ]
    undo = 1 / (gains[None, :] if group == 1 else gains[:, None])[..., None, None]
    return residual(
        "; ".join(steps),
        signature="(float[N,8,10,10] h0) => (float[N,8,10,10] h{count})",
        u=lambda i: floats(8, 8, 3, 3, scale=0.12, seed=i) * gains[:, None, None, None],
        c=lambda i: floats(8, scale=0.3, seed=i) * gains,
        v=lambda i: floats(8, 8 // group, 3, 3, scale=0.12 * group**0.5, seed=9 + i) * undo,
        low=lambda i: np.float32(0),
        high=lambda i: np.float32(2),
    )


@TARGETS
@pytest.mark.parametrize("kind", ["dynamic", "int8"])
def test_products_run_on_integers_in_one_body(kind, target, tmp_path):
    model = linears()
    step = passes.Quantize("int8", activations=kind, data=ROWS[:8] if kind == "int8" else None)
    error, report = error_after(model, ROWS[8:], FUNCTIONS, step, target)
    assert error < 0.015
    assert (len(model.functions), report.activations, report.warnings) == (1, 3, ())
    assert FLOAT_KERNELS.isdisjoint(kernels_of(model, tmp_path, ROWS))
    before = serialized(model)
    Pipeline("quantize{int8,activations=dynamic}")(model)
    assert serialized(model) == before


@pytest.mark.parametrize("data", [None, ROWS], ids=["plain", "compensated"])
def test_no_two_adjacent_codes_can_saturate_a_sum_in_16_bits(data):
    weight = np.abs(floats(64, 64)) + 1
    model = build("(float[N,64] h0) => (float[N,64] y)", "y = MatMul(h0, w)", w=weight)
    step = passes.Quantize("int8", activations="dynamic", data=data)
    assert error_after(model, [{"h0": np.ones((9, 64), np.float32)}], step)[0] < 0.01
    codes = model.graph.initializers["w_int8"].const_value.numpy().astype(int)
    assert 120 < np.abs(codes[::2] + codes[1::2]).max() <= 128


@pytest.mark.parametrize(("channels", "group"), [(8, 1), (3, 1), (16, 16), (16, 4), (12, 4)])
def test_a_convolution_does_not_saturate_either(channels, group):
    kernel = 1 + np.abs(floats(16, channels // group, 3, 3))
    model = build(
        f"(float[1,{channels},9,9] x) => (float[1,16,7,7] y)", f"y = Conv<group={group}>(x, w)", w=kernel
    )
    data = feeds_of("x", (1 - np.abs(floats(1, channels, 9, 9, scale=0.01, seed=n)) for n in range(4)))
    assert error_after(model, data, static(data))[0] < 0.01


def test_a_tied_table_is_stored_once_and_never_dequantized_whole(tmp_path):
    body = "e = Gather(table, ids) h = Tanh(e) t = Transpose(table) y = MatMul(h, t)"
    model = build("(int64[1,N] ids) => (float[1,N,96] y)", body, table=floats(96, 64, scale=0.1))
    ids = [{"ids": np.array([[3, 0, -1]])}]
    error, report = error_after(model, ids, "quantize{int8,activations=dynamic}")
    assert error < 0.03 and report.bytes_after < 0.27 * report.bytes_before
    assert not {"DequantizeLinear", "Transpose", "MatMul"} & {*kernels_of(model, tmp_path, ids)}


@pytest.mark.parametrize("kind", ["int8", "dynamic"])
def test_outlier_channels_move_into_the_weights(kind):
    gain = np.where(np.arange(64) % 32, 1, 100).astype(np.float32)
    block = "n{i} = LayerNormalization(h{i}, g{i}); a{i} = MatMul(n{i}, w{i}); h{j} = Add(a{i}, h{i})"
    model = residual(block, g=lambda i: gain, w=lambda i: linear(0.12)(i) / gain[:, None])
    step = passes.Quantize("int8", activations=kind, data=ROWS[:8])
    assert error_after(model, ROWS[8:], FUNCTIONS, step)[0] < 0.03


@pytest.mark.parametrize("group", [1, 8])
@pytest.mark.parametrize("outline", [[], [FUNCTIONS]], ids=["flat", "functions"])
def test_a_chain_of_uneven_convolutions_runs_on_integers(outline, group, tmp_path):
    model = convolutions(np.geomspace(0.1, 30, 8), group=group)
    assert error_after(model, IMAGES[8:], outline, static(IMAGES[:8]))[0] < 0.05
    kernels = kernels_of(model, tmp_path, IMAGES)
    assert kernels.count("QLinearConv") == 6 and kernels.count("QLinearAdd") >= 2
    assert "Mul" not in kernels and len(model.functions) == len(outline)


@pytest.mark.parametrize("between", ["Clip(a{i}, low{i}, high{i})", "Tanh(a{i})"])
def test_channels_are_not_rescaled_across_an_op_that_would_notice(between, tmp_path):
    model = convolutions(np.geomspace(0.5, 2, 8), between)
    assert error_after(model, IMAGES[8:], FUNCTIONS, static(IMAGES[:8]))[0] < 0.06
    assert kernels_of(model, tmp_path, IMAGES).count("QLinearConv") == 6


def test_a_value_that_is_also_an_output_keeps_its_units():
    gains = np.geomspace(0.2, 5, 8, dtype=np.float32)
    body = "a = Conv(h0, u) r = Relu(a) y = Conv(r, v)"
    weights = {
        "u": floats(8, 8, 1, 1) * gains[:, None, None, None],
        "v": floats(8, 8, 1, 1) / gains[:, None, None],
    }
    model = build("(float[N,8,10,10] h0) => (float[N,8,10,10] r, float[N,8,10,10] y)", body, **weights)
    assert error_after(model, IMAGES[8:], static(IMAGES[:8]))[0] < 0.05


def test_a_norm_is_folded_and_a_dead_kernel_keeps_its_bias():
    kernel = floats(8, 8, 3, 3, scale=0.1)
    kernel[2] = 1e-20
    body = """a = Conv(h0, w) n = BatchNormalization(a, one, shift, shift, one)
        p = MaxPool<kernel_shape=[2,2]>(n) y = Conv(p, v)"""
    weights = {"w": kernel, "v": (8, 8, 1, 1), "one": np.ones(8, np.float32) * 2, "shift": floats(8) * 3}
    model = build("(float[N,8,10,10] h0) => (float[N,8,7,7] y)", body, **weights)
    assert error_after(model, IMAGES[8:], static(IMAGES[:8]))[0] < 0.04
    assert "BatchNormalization" not in ops_of(model)


def test_a_skipped_module_stays_in_floats_between_the_others():
    model = convolutions()
    error, report = error_after(model, IMAGES[8:], FUNCTIONS, static(IMAGES[:8], skip="blocks.1"))
    assert error < 0.05 and report.activations == 4
    assert types_of(model)["u1"] == "float"


def test_a_rare_feature_that_calibration_missed_is_not_cut_off():
    def sparse(seed, channel):
        rows = np.abs(floats(4, 64, scale=0.1, seed=seed))
        rows[0, channel] = 5
        return {"h0": rows}

    model = build("(float[N,64] h0) => (float[N,64] y)", "y = MatMul(h0, w)", w=(64, 64))
    data = [sparse(seed, seed % 7) for seed in range(16)]
    assert error_after(model, [sparse(0, 40), sparse(1, 50)], static(data))[0] < 0.03


def test_a_matrix_that_calls_share_keeps_one_copy():
    body = "a = m.F(h0, w) b = Mul(a, ten) y = m.F(b, w)"
    model = build(
        "(float[N,64] h0) => (float[N,64] y)",
        body,
        "F (i, u) => (o) { o = MatMul(i, u) }",
        w=(64, 64),
        ten=np.float32(10),
    )
    error, report = error_after(model, ROWS[8:], static(ROWS[:8]))
    assert error < 0.04 and (report.quantized, report.activations) == ({"int8": 1}, 2)


def test_a_pinned_function_keeps_float_activations():
    model = linears()
    Pipeline(FUNCTIONS)(model)
    (function,) = model.functions.values()
    function.metadata_props[PINNED] = "1"
    before = str(function)
    assert error_after(model, ROWS[8:], static(ROWS[:8]))[1].activations == 0
    assert str(function) == before


@pytest.mark.parametrize("kind", ["int8", "fp8"])
@pytest.mark.parametrize(
    "order", ["q", "convert-precision{float16},q", "q,convert-precision{float16}", "convert-opset{17},q"]
)
def test_signed_quantizers_combine_with_other_passes(order, kind):
    model = linears()
    step = passes.Quantize(kind, activations=kind, data=ROWS[:8])
    steps = [step if text == "q" else text for text in order.split(",")]
    report = apply_within(0.05, [FUNCTIONS, *steps, "target{tensorrt}"], model, ROWS[9])["quantize"]
    assert report.activations == (0 if kind == "fp8" and "17" in order else 3)
    assert "uint8" not in types_of(model).values()


@pytest.mark.parametrize("after", ["optimize", "roll", "convert-precision{float16}", "convert-opset{13}"])
@pytest.mark.parametrize(
    ("make", "data"), [(linears, ROWS), (convolutions, IMAGES)], ids=["products", "convolutions"]
)
def test_later_passes_keep_the_results(make, data, after):
    model = make()
    Pipeline(FUNCTIONS, static(data[:8]))(model)
    before = served(model, data[8:])
    Pipeline(after)(model)
    assert np.linalg.norm(served(model, data[8:]) - before) < 0.03 * np.linalg.norm(before)


@pytest.mark.parametrize("kind", ["int8", "int4"])
@pytest.mark.parametrize(("op", "shape"), [("Conv", (32, 8, 3, 3)), ("ConvTranspose", (8, 32, 3, 3))])
def test_a_kernel_alone_is_stored_in_int8_with_a_warning(op, shape, kind):
    model = build("(float[N,8,10,10] h0) => (float[N,32,?,?] y)", f"y = {op}(h0, w)", w=shape)
    error, report = error_after(model, IMAGES[:1], f"quantize{{{kind}}}")
    assert error < 0.01 and report.quantized == {"int8": 1}
    assert report.bytes_after < 0.27 * report.bytes_before
    assert "slower than float32" in report.warnings[0]


@pytest.mark.parametrize(
    ("target", "is_slow"), [("", True), (",target{onnxruntime}", False), (",target{tensorrt}", False)]
)
def test_the_standard_form_of_int8_is_said_to_be_slow(target, is_slow):
    warnings = error_after(linears(), ROWS[:1], "quantize{int8}" + target)[1].warnings
    assert any("slower than float32" in warning for warning in warnings) == is_slow


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make", "data", "kind"),
    [(linears, ROWS, "int8"), (linears, ROWS, "fp8"), (convolutions, IMAGES, "int8")],
)
def test_openvino_runs_signed_quantizers(make, data, kind, tmp_path):
    openvino = pytest.importorskip("openvino")
    model = make()
    expected = served(model, data[9:10])
    Pipeline(FUNCTIONS, passes.Quantize(kind, activations=kind, data=data[:8]), "target{openvino}")(model)
    (tmp_path / "model.onnx").write_bytes(serialized(model))
    compiled = openvino.Core().compile_model(
        tmp_path / "model.onnx", "CPU", {"INFERENCE_PRECISION_HINT": "f32"}
    )
    assert np.linalg.norm(compiled(data[9])[0].ravel() - expected) < 0.05 * np.linalg.norm(expected)


@pytest.mark.parametrize("target", [[], ["target{tensorrt}"]], ids=["standard", "tensorrt"])
def test_a_sum_may_read_a_value_before_a_convolution_does(target):
    body = "t = Tanh(h0) a = Conv(h0, u) s = Add(a, t) b = Conv(t, v) c = Conv(s, w) y = Mul(b, c)"
    kernels = dict.fromkeys("uvw", (8, 8, 1, 1))
    model = build("(float[N,8,10,10] h0) => (float[N,8,10,10] y)", body, **kernels)
    error, report = error_after(model, IMAGES[8:], static(IMAGES[:8]), target)
    assert error < 0.06 and report.activations == 3


def test_a_layer_that_saw_only_zeros_keeps_its_float_input():
    body = "a = MatMul(h0, w) b = MatMul(state, u) y = Add(a, b)"
    model = build("(float[N,64] h0, float[N,64] state) => (float[N,64] y)", body, w=(64, 64), u=(64, 64))
    data = [feeds | {"state": np.zeros((32, 64), np.float32)} for feeds in ROWS[:8]]
    error, report = error_after(model, [ROWS[8] | {"state": ROWS[9]["h0"]}], static(data))
    assert error < 0.02 and report.activations == 1
    assert "only zeros" in report.warnings[0]


def test_activations_that_no_layer_takes_are_warned_of():
    text = "convert-precision{float16},quantize{int8,activations=dynamic}"
    assert "--activations changed nothing" in error_after(linears(), ROWS[:1], text)[1].warnings[0]


def test_blocks_of_int8_are_said_to_suit_only_short_inputs():
    (note,) = error_after(linears(), ROWS[:1], "quantize{int8},target{onnxruntime}")[1].notes
    assert "long inputs" in note
