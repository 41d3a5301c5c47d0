import numpy as np
import pytest

from tests.passes.convert_precision.converting import (
    COUNTS,
    HALF,
    ROWS,
    UNARY,
    F,
    scaled_down,
    survives,
)
from tests.passes.lossy import apply_within, build, floats, types_of
from tests.support import needs


@pytest.mark.parametrize(
    "norm",
    [
        "p = Pow(x, two) m = ReduceMean(p, last) e = Add(m, tiny) s = Sqrt(e) r = Div(two, s) n = Mul(x, r)",
        "p = Mul(x, x) m = ReduceSum(p, last) e = Max(m, tiny) s = Sqrt(e) n = Div(x, s)",
        "m = ReduceL2(x, last) e = Clip(m, tiny) n = Div(x, e)",
        "m = ReduceSumSquare(x, last) e = Add(m, tiny) r = Pow(e, root) n = Mul(r, x)",
        "a = Abs(x) m = ReduceMax(a, last) e = Add(m, tiny) n = Div(x, e)",
        "p = Mul(x, x) c = Mul(p, x) d = Add(c, x) t = Tanh(d) z = Sub(c, c) s = Sigmoid(z) n = Mul(t, s)",
    ],
)
@pytest.mark.parametrize("in_function", [False, True])
def test_squares_and_epsilons_stay_in_float32(norm, in_function):
    constants = """two = Constant<value_float=2.0>() root = Constant<value_float=-0.5>()
        tiny = Constant<value_float=1e-12>() last = Constant<value_ints=[-1]>()"""
    steps, functions = f"{constants} {norm}", ()
    if in_function:
        steps, functions = "n = m.Norm(x)", (f"Norm (x) => (n) {{ {steps} }}",)
    model = build(
        "(float[N,64] i) => (float[N,64] y)",
        f"x = MatMul(i, v) {steps} y = MatMul(n, w)",
        *functions,
        v=(64, 64),
        w=(64, 64),
    )
    survives(model, {"i": ROWS * 1000})
    assert types_of(model)["v"] == types_of(model)["w"] == "float16"


@pytest.mark.parametrize("positions", [np.int64([[4099], [9001], [70001]]), F([[4099], [9001], [70001]])])
def test_angles_stay_in_float32(positions):
    kind = {"int64": "int64", "float32": "float"}[positions.dtype.name]
    model = build(
        f"(float[N,64] x, {kind}[N,1] at) => (float[N,64] y)",
        "f = Cast<to=1>(at) a = MatMul(f, rates) c = Cos(a) h = MatMul(x, w) y = Mul(h, c)",
        w=(64, 64),
        rates=F(1e4 ** -np.linspace(0, 1, 64))[None],
    )
    survives(model, {"x": ROWS, "at": positions})


@needs("onnx", "1.24")  # The reference Resize of 1.19 takes minutes.
def test_sizes_and_scales_stay_in_float32():
    model = build(
        "(float[N,32] x) => (float[M,64] y)",
        """n = Shape<end=1>(x) f = Cast<to=1>(n) g = Mul(f, half) l = Floor(g) e = Cast<to=7>(l)
        h = MatMul(x, w) s = Slice(h, zero, e) y = Resize(s, , scales)""",
        w=(32, 32),
        half=F(0.5),
        zero=np.int64([0]),
        scales=F([1, 2]),
    )
    survives(model, {"x": floats(8203, 32)})


def test_a_guard_of_a_logarithm_stays_with_the_ops_before_it():
    body = "h = MatMul(x, w) r = Relu(h) g = Add(r, tiny) y = Log(g)"
    scaled_down(body, {"x": ROWS}, w=(64, 64), tiny=np.full(64, 1e-10, F))


def test_a_table_of_indices_stays():
    body = "r = Gather(table, i) j = Cast<to=7>(r) y = Gather(values, j)"
    table = F(np.arange(4001, 4201).reshape(50, 4))
    _, types = scaled_down(body, {"i": np.int64([0, 7, 31])}, table=table, values=(4300,))
    assert types["table"] == "float"


def test_a_sum_in_a_loop_stays_and_its_terms_are_halved():
    body = """t = MatMul(x, w) y = Loop(n, yes, t) <body = b (int64 i, bool c, float[3,64] s)
        => (bool d, float[3,64] o) { d = Identity(c) o = Add(s, t) }>"""
    _, types = scaled_down(body, {"x": ROWS, "n": np.array(3000)}, w=(64, 64), yes=np.array(True))
    assert types["w"] == "float16"


def test_sums_of_integers_stay_until_they_are_scaled():
    body = """q, s, z = DynamicQuantizeLinear(x) i = MatMulInteger(q, codes, z) f = Cast<to=1>(i)
        k = Mul(s, step) h = Mul(f, k) y = MatMul(h, w)"""
    codes = np.full((64, 64), 200, np.uint8)
    scaled_down(body, {"x": np.abs(ROWS)}, codes=codes, step=F(1e-4), w=(64, 64))


@pytest.mark.parametrize("guard", ["g = Add(r, tiny)", "g = Max(r, tiny)", "g = Clip<min=1e-10>(r)"])
def test_a_guard_stays_also_with_a_layer_before_the_logarithm(guard):
    body = f"h = MatMul(x, w) r = Relu(h) {guard} m = MatMul(g, v) y = Log(m)"
    rows = floats(3, 64) * F([[0], [1], [1]])
    model = build(UNARY, body, opset=10, w=(64, 64), v=np.abs(floats(64, 64)), tiny=F(1e-10))
    survives(model, {"x": rows})


@pytest.mark.parametrize("join", ["Add(h, f)", "Concat<axis=1>(h, f)"])
def test_a_layer_that_reads_integers_beside_activations_stays(join):
    body = f"h = MatMul(x, w) f = Cast<to=1>(n) c = {join} y = MatMul(c, v)"
    v = floats(64 if "Add" in join else 65, 8, scale=0.01)
    _, types = scaled_down(body, {"x": ROWS, "n": COUNTS}, w=(64, 64), v=v)
    assert (types["w"], types["v"]) == ("float16", "float")


def test_a_scatter_that_adds_stays_since_onnxruntime_has_none_in_float16():
    body = 'h = MatMul(x, w) y = ScatterND<reduction="add">(start, i, h)'
    model = build(UNARY.replace("N", "3"), body, w=(64, 64), start=floats(3, 64), i=np.int64([[0], [0], [2]]))
    apply_within(0.005, HALF, model, {"x": ROWS})
    assert types_of(model)["w"] == "float16"


def test_small_steps_in_a_loop_stay_also_if_a_norm_follows():
    body = """h = MatMul(x, w) t = Mul(h, dt) s0 = MatMul(x, v)
        y = Loop(n, yes, s0) <body = b (int64 i, bool c, float[3,64] s) => (bool d, float[3,64] o) {
        d = Identity(c) a = Add(s, t) o = LayerNormalization(a, g) }>"""
    weights = {"w": (64, 64), "v": (64, 64), "g": np.ones(64, F), "dt": F(2e-4), "yes": np.array(True)}
    scaled_down(body, {"x": floats(3, 64), "n": np.array(1000)}, **weights)


@pytest.mark.parametrize(
    "steps",
    [
        "s = SplitToSequence(h, three) a = SequenceAt(s, zero)",
        """m = ReduceMean(h, last) c = Sub(h, m) p = Mul(h, h) q = ReduceMean(p, last) k = Mul(m, m)
        d = Sub(q, k) e = Add(d, eps) r = Sqrt(e) a = Div(c, r)""",
        """p = Softmax(h) t, j = TopK(p, two) s = ReduceSum(t, last) d = Div(t, s) m = ReduceSum(d, last)
        a = Mul(h, m)""",
    ],
    ids=["a sequence", "a norm from two moments", "a router"],
)
def test_a_residual_sum_is_halved_behind(steps):
    body = f"h = MatMul(x, w) {steps} b = Add(a, bias) y = MatMul(b, v)"
    sizes = {"zero": np.int64(0), "three": np.int64([3]), "two": np.int64([2]), "last": np.int64([-1])}
    _, types = scaled_down(body, {"x": ROWS}, w=(64, 64), v=(64, 64), bias=(64,), eps=F(1e-6), **sizes)
    assert {types[name] for name in ("w", "v", "bias")} == {"float16"}
