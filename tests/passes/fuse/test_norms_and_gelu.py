import numpy as np
import pytest

from onnxpass import InputError, Pipeline
from tests.passes.fuse.fusing import fused, reasons
from tests.passes.optimizing import floats, ops, parse

NUMBERS = {"two": 2, "three": 3, "one": 1, "zero": 0, "half": 0.5, "minus_half": -0.5, "eps": 0.1, "eight": 8}
NUMBERS |= {"root": 2**0.5, "slope": 0.7978845608, "cubic": 0.044715}
CONSTANTS = {name: np.float32(number) for name, number in NUMBERS.items()}
CONSTANTS |= {"w": floats(8), "b": floats(8) + 1, "wide": floats(4, 8), "column": floats(4, 1)}
CONSTANTS |= {"last": np.int64([-1]), "both": np.int64([1, 2]), "middle": np.int64([1])}
MEAN = "p = Pow(x, two) m = ReduceMean(p, last)"
ROOT = "e = Add(m, eps) r = Sqrt(e)"
CENTRE = "u = ReduceMean(x, last) c = Sub(x, u)"


def model(nodes, opset=18):
    return parse(f"(float[B,4,8] x) => (float[B,4,8] y) {{ {nodes} }}", opset=opset, **CONSTANTS)


@pytest.mark.parametrize(
    ("nodes", "left"),
    [
        (f"{MEAN} {ROOT} n = Div(x, r) y = Mul(n, w)", {}),
        (f"{MEAN} {ROOT} i = Reciprocal(r) n = Mul(i, x) y = Mul(w, n)", {}),
        (f"{MEAN} {ROOT} i = Div(one, r) y = Mul(x, i)", {}),
        (f"{MEAN} e = Add(eps, m) i = Pow(e, minus_half) s = Mul(i, w) y = Mul(x, s)", {}),
        (f"p = Mul(x, x) s = ReduceSum(p, last) m = Div(s, eight) {ROOT} y = Div(x, r)", {}),
        (f"p = Mul(x, x) m = ReduceMean(p, both) {ROOT} n = Div(x, r) y = Mul(n, wide)", {}),
        (f"{MEAN} r = Sqrt(m) n = Div(x, r) y = Mul(n, column)", {"Mul": 1}),
        (f"{MEAN} {ROOT} n = Div(x, r) s = Mul(n, w) y = Add(s, n)", {"Mul": 1, "Add": 1}),
    ],
)
def test_spellings_of_an_rms_norm(nodes, left):
    assert fused(norm := model(nodes)).fused == {"rms-norm": 1}
    assert (ops(norm), norm.opset_imports[""]) == ({"RMSNormalization": 1, **left}, 23)


@pytest.mark.parametrize(
    "nodes",
    [
        f"{CENTRE} p = Pow(c, two) m = ReduceMean(p, last) {ROOT} n = Div(c, r) s = Mul(n, w) y = Add(s, b)",
        f"{CENTRE} p = Mul(c, c) m = ReduceMean(p, last) {ROOT} n = Div(c, r) y = Add(b, n)",
        f"{CENTRE} p = Mul(x, x) a = ReduceMean(p, last) q = Mul(u, u) v = Sub(a, q) "
        f"m = Max(v, zero) {ROOT} y = Div(c, r)",
    ],
)
def test_spellings_of_a_layer_norm(nodes):
    fused(norm := model(nodes))
    assert (ops(norm), norm.opset_imports[""]) == ({"LayerNormalization": 1}, 18)


@pytest.mark.parametrize(
    ("nodes", "reason"),
    [
        (f"p = Pow(x, two) m = ReduceMean(p, middle) {ROOT} y = Div(x, r)", "last axes"),
        (f"{MEAN} s = Sqrt(m) r = Add(s, eps) y = Div(x, r)", "outside the root"),
        ("p = Pow(x, two) s = ReduceSum(p, last) r = Sqrt(s) y = Div(x, r)", "number of features"),
        (f"{MEAN} e = Add(m, column) r = Sqrt(e) y = Div(x, r)", "one fixed number"),
        (f"{MEAN} e = Add(m, minus_half) r = Sqrt(e) y = Div(x, r)", "negative"),
        (f"{MEAN} {ROOT} o = Relu(x) y = Div(o, r)", "what was squared"),
        (f"{MEAN} {ROOT} y = Mul(x, r)", "what was squared"),
        (f"{MEAN} {ROOT} y = Div(r, x)", "what was squared"),
        (
            f"p = Pow(x, two) s = ReduceSum(p, last) m = Div(s, three) {ROOT} y = Div(x, r)",
            "number of features",
        ),
        ("d = Div(x, two) t = Erf(d) s = Add(t, one) h = Mul(x, half) y = Mul(h, s)", "constants"),
        ("d = Div(x, root) t = Erf(d) s = Add(t, one) y = Mul(x, s)", "constants"),
    ],
)
def test_a_near_miss_is_left_and_explained(nodes, reason):
    report = fused(norm := model(nodes))
    assert (report.fused, norm.opset_imports[""]) == ({}, 18)
    assert reason in reasons(report)


@pytest.mark.parametrize(
    "nodes",
    [
        "d = Div(x, root) t = Erf(d) s = Add(t, one) h = Mul(x, s) y = Mul(h, half)",
        "d = Div(x, root) t = Erf(d) s = Add(one, t) h = Mul(half, s) y = Mul(h, x)",
        """c = Pow(x, three) k = Mul(c, cubic) a = Add(x, k) d = Mul(slope, a) t = Tanh(d)
        s = Add(t, one) h = Mul(x, half) y = Mul(h, s)""",
        """k = Mul(cubic, x) q = Mul(k, x) a = Add(one, q) l = Mul(x, slope) d = Mul(l, a) t = Tanh(d)
        s = Add(t, one) h = Div(x, two) y = Mul(s, h)""",
    ],
)
def test_spellings_of_gelu(nodes):
    fused(gelu := model(nodes, opset=13))
    assert (ops(gelu), gelu.opset_imports[""]) == ({"Gelu": 1}, 20)


@pytest.mark.parametrize("mean", ["u = ReduceMean(x, middle)", "o = Relu(x) u = ReduceMean(o, last)"])
def test_a_norm_that_takes_off_another_mean_is_an_rms_norm(mean):
    nodes = f"{mean} c = Sub(x, u) p = Pow(c, two) m = ReduceMean(p, last) {ROOT} y = Div(c, r)"
    assert fused(model(nodes)).fused == {"rms-norm": 1}


@pytest.mark.parametrize(("half", "count"), [(0.5, 1), (0.504, 0)])
def test_gelu_in_float16_is_held_to_that_precision(half, count):
    nodes = "d = Div(x, root) t = Erf(d) s = Add(t, one) h = Mul(x, s) y = Mul(h, half)"
    numbers = {"root": np.float16(2**0.5), "one": np.float16(1), "half": np.float16(half)}
    gelu = parse(f"(float16[B,8] x) => (float16[B,8] y) {{ {nodes} }}", **numbers)
    assert fused(gelu, tolerance=2e-3).fused.get("gelu", 0) == count


def test_the_casts_around_a_half_precision_norm_go():
    nodes = f"x = Cast<to=1>(h) {MEAN} {ROOT} n = Div(x, r) k = Cast<to=10>(n) y = Mul(k, g)"
    norm = parse(f"(float16[B,8] h) => (float16[B,8] y) {{ {nodes} }}", g=floats(8, dtype="e"), **CONSTANTS)
    fused(norm, tolerance=4e-3)
    assert ops(norm) == {"RMSNormalization": 1}


def test_calls_keep_their_own_epsilon_and_one_body():
    body = f"""Norm <epsilon> (x, w) => (y) {{ eps = Constant<value_float: float = @epsilon>() p = Mul(x, x)
        last = Constant<value_ints=[-1]>() m = ReduceMean(p, last) {ROOT} n = Div(x, r) y = Mul(n, w) }}"""
    calls = "h = local.Norm<epsilon=0.5>(x, w) y = local.Norm<epsilon=2.0>(h, b)"
    norms = parse(f"(float[B,8] x) => (float[B,8] y) {{ {calls} }}", body, **CONSTANTS)
    assert fused(norms).fused == {"rms-norm": 2}
    assert ops(norms) == {"Norm": 2, "RMSNormalization": 1}


def test_an_opset_that_the_user_names_is_kept():
    report = fused(norm := model(f"{MEAN} {ROOT} y = Div(x, r)"), text="fuse,convert-opset{20}")
    assert (report.fused, norm.opset_imports[""]) == ({}, 20)
    assert "needs opset 23" in report.notes[0]


def test_an_option_picks_what_is_fused():
    nodes = f"{MEAN} {ROOT} n = Div(x, r) d = Div(n, root) t = Erf(d) "
    nodes += "s = Add(t, one) h = Mul(n, s) y = Mul(h, half)"
    assert fused(model(nodes), text="fuse{GELU}").fused == {"gelu": 1}
    with pytest.raises(InputError, match="rms-norm, layer-norm, gelu, rotary or attention"):
        Pipeline("fuse{softmax}")
