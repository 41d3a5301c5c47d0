import numpy as np
import onnx_ir as ir
import pytest

from onnxpass import Pipeline
from onnxpass.measure.run import pieces
from tests.passes.convert_precision.converting import (
    HALF_FAINT,
    ROWS,
    UNARY,
    F,
    scaled_down,
    survives,
)
from tests.passes.lossy import build, floats, stack, types_of


def test_all_that_a_running_phase_depends_on_stays():
    body = "a = MatMul(x, v) b = Relu(a) p = MatMul(b, w) c = CumSum(p, zero) t = Mul(c, rate) y = Sin(t)"
    _, types = scaled_down(body, {"x": floats(99, 64)}, v=(64, 64), w=(64, 64), zero=np.int64(0), rate=F(300))
    assert types["v"] == "float"


def test_a_small_angle_lets_the_layers_before_it_shrink():
    body = "a = MatMul(x, v) b = Relu(a) p = MatMul(b, w) s = Sin(p) y = Add(p, s)"
    _, types = scaled_down(body, {"x": ROWS}, v=(64, 64), w=(64, 64))
    assert set(types.values()) == {"float16"}


def test_activations_that_overflow_or_underflow_are_found_by_default():
    for gain in (3e4, 1e-6):
        weights = {"u": floats(64, 64, scale=gain**0.5 / 8), "g": np.ones(64, F)}
        body = "a = MatMul(x, u) b = MatMul(a, u) y = LayerNormalization<epsilon=1e-20>(b, g)"
        assert scaled_down(body, {"x": floats(3, 64)}, **weights)[0].kept


def test_an_overflow_inside_a_loop_is_found():
    body = """y = Loop(n, yes, x) <body = b (int64 i, bool c, float[3,64] s) => (bool d, float[3,64] o) {
        d = Identity(c) a = MatMul(s, u) b = MatMul(a, u) o = LayerNormalization(b, g) }>"""
    weights = {"u": floats(64, 64, scale=40), "g": np.ones(64, F), "yes": np.array(True)}
    assert scaled_down(body, {"x": floats(3, 64), "n": np.array(2)}, **weights)[0].kept


@pytest.mark.parametrize("ranges", ["measure", "bound"])
def test_without_a_run_only_what_is_bounded_is_halved(ranges):
    body = "a = m.Unknown(x) b = MatMul(a, u) n = LayerNormalization(b, g) c = MatMul(n, v) y = MatMul(c, w)"
    weights = {"u": (64, 64), "v": floats(64, 64, scale=9), "w": floats(64, 64, scale=9), "g": np.ones(64, F)}
    model = build(UNARY, body, **weights)
    model.graph[0].outputs[0].type, model.graph[0].outputs[0].shape = (
        ir.TensorType(ir.DataType.FLOAT),
        ir.Shape(["N", 64]),
    )
    (step,) = Pipeline(f"convert-precision{{float16,ranges={ranges}}}")(model).report.steps
    assert [types_of(model)[name] for name in "uvw"] == ["float", "float16", "float"]
    assert "was not run" in step.report.warnings[0] and "ranges=assume" in step.text


def test_a_weight_larger_than_a_piece_is_measured_in_parts(monkeypatch):
    monkeypatch.setattr(pieces, "PIECE_BYTES", 3000)
    model = stack(gains=(1, 3e4, 1))
    assert "blocks.1.fc" in survives(model, {"h0": ROWS}).kept


@pytest.mark.parametrize("step", ["y = Div(h, s)", "y = Mul(h, t)"])
def test_channels_that_would_underflow_before_they_are_scaled_up_stay(step):
    weights = {"w": floats(64, 64) * HALF_FAINT, "s": HALF_FAINT, "t": 3e-5 / HALF_FAINT}
    scaled_down(f"h = MatMul(x, w) {step}", {"x": floats(3, 64) * 30}, **weights)


def test_bfloat16_needs_no_run_and_no_bounds():
    (step,) = Pipeline("convert-precision{bfloat16,ranges=bound}")(model := stack()).report.steps
    assert set(types_of(model).values()) == {"bfloat16"} and not step.report.warnings


@pytest.mark.parametrize("count", ["", "most"])
def test_a_loop_that_would_never_end_on_noise_is_measured(count):
    body = f"""y = Loop({count}, yes, x)
        <body = b (int64 i, bool c, float[3,64] s) => (bool d, float[3,64] o) {{
        m = ReduceMin<keepdims=0>(x) d = Less(m, zero) a = MatMul(s, w) o = Tanh(a) }}>"""
    constants = {"yes": np.array(True), "zero": F(0), "most": np.int64(2**63 - 1)}
    report, types = scaled_down(body, {"x": np.abs(ROWS)}, w=(64, 64), **constants)
    assert types["w"] == "float16" and not report.warnings


@pytest.mark.parametrize(
    "rare",
    [
        "c = Sub(x, k) r = Relu(c)",
        "m = ReduceMax<keepdims=0>(x, last) c = Greater(m, k) r = Compress<axis=0>(x, c)",
    ],
    ids=["zeros", "no rows"],
)
def test_layers_that_noise_does_not_reach_are_bounded(rare):
    body = f"{rare} t = Tanh(r) h = MatMul(t, w) j = MatMul(h, v) y = LayerNormalization(j, g)"
    weights = {"w": floats(64, 64, scale=40), "v": floats(64, 64, scale=90), "g": np.ones(64, F)}
    assert scaled_down(body, {"x": floats(3, 64) * 9}, k=F(6), last=np.int64([-1]), **weights)[0].kept
