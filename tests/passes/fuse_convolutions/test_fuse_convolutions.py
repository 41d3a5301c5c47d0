"""A scale and a shift fold into the convolution before them, also in a body that several calls share."""

import numpy as np
import pytest

from onnxpass import passes
from onnxpass.graph.walking import PINNED
from onnxpass.graph.weights import stored_bytes
from onnxpass.passes import FuseConvolutions, Optimize
from tests.passes.optimizing import STATISTICS, floats, ops, parse, rewritten
from tests.support import results

RANDOM = np.random.default_rng(0)
BLOCK = """Block <eps, step> (x, w, s, o, m, v) => (y) { c = Conv<strides: ints = @step>(x, w)
    y = BatchNormalization<epsilon: float = @eps>(c, s, o, m, v) }"""


def numbers(*shape, dtype=np.float32):
    return (RANDOM.random(shape) + 0.5).astype(dtype)


def block(name, x, *, weight="", statistics="", callee="Block", eps=0.5, step=1):
    given = ", ".join(f"{part}{statistics or name}" for part in "somv")
    return f"{name} = local.{callee}<eps={eps}, step=[{step}]>({x}, w{weight or name}, {given}) "


def network(calls, *functions, channels=(4, 4)):
    weights = {"wh": numbers(channels[0], 4, 3), "wy": numbers(channels[1], channels[0], 1)}
    weights |= {
        f"{part}{n}": numbers(size) for n, size in zip("hy", channels, strict=True) for part in "somv"
    }
    return parse(f"(float[N,4,9] x) => (float[N,?,?] y) {{ {calls} }}", BLOCK, *functions, **weights)


@pytest.mark.parametrize("is_nested", [False, True])
def test_each_call_gets_its_own_folded_weight(is_nested):
    outer = """Outer <eps, step> (x, w, s, o, m, v) => (y) {
        y = local.Block<eps: float = @eps, step: ints = @step>(x, w, s, o, m, v) }"""
    callee = "Outer" if is_nested else "Block"
    calls = block("h", "x", callee=callee) + block("y", "h", callee=callee, eps=0.01, step=2)
    model = network(calls, *[outer] * is_nested, channels=(5, 3))
    rewritten(Optimize(), model, tolerance=1e-5)
    assert (ops(model)["Conv"], ops(model)["BatchNormalization"]) == (1, 0)
    assert sorted(model.graph.initializers) == ["wh_fused", "whbias_fused", "wy_fused", "wybias_fused"]
    assert {len(function.inputs) for function in model.functions.values()} == {3}


@pytest.mark.parametrize(
    ("second", "left"),
    [
        (block("y", "h", weight="h", statistics="h"), 0),
        (block("y", "h", weight="h"), 1),
        (block("z", "h", weight="y", statistics="y") + "y = Conv(z, wy)", 1),
    ],
)
def test_a_weight_is_never_stored_twice(second, left):
    model = network(block("h", "x") + second)
    size = stored_bytes(model)
    rewritten(Optimize(), model, tolerance=1e-5)
    assert ops(model)["BatchNormalization"] == left
    assert stored_bytes(model) <= size


def test_a_pinned_function_keeps_its_inputs_and_its_norm():
    model = network(block("h", "x") + block("y", "h"))
    (function,) = model.functions.values()
    function.metadata_props[PINNED] = "true"
    (note,) = rewritten(Optimize(), model).notes
    assert "left 1 BatchNormalization" in note and len(function.inputs) == 6


@pytest.mark.parametrize("layer", ["Conv(x, w)", "Conv(x, w, bias)", "ConvTranspose<group=2>(x, narrow)"])
@pytest.mark.parametrize(
    ("steps", "left"),
    [
        ("m = Mul(c, channel) y = Add(m, full)", 0),
        ("m = Add(channel, c) n = Mul(one, m) y = Sub(n, full)", 0),
        ("y = Div(c, channel)", 0),
        ("y = Div(channel, c)", 1),
        ("y = Sub(channel, c)", 1),
        ("y = Mul(c, bias)", 1),
        ("y = Add(c, image)", 1),
        ("m = Mul(c, channel) y = Add(m, c)", 2),
        ("y = Div(c, with_zero)", 1),
    ],
)
def test_only_a_constant_for_each_channel_folds(layer, steps, left):
    weights = {"w": numbers(4, 4, 1), "narrow": numbers(4, 2, 1), "bias": numbers(4), "one": numbers(1)}
    weights |= {"channel": numbers(4, 1), "full": numbers(1, 4, 1), "image": numbers(4, 4)}
    weights["with_zero"] = np.float32([[1], [0], [2], [3]])
    model = parse(f"(float[N,4,4] x) => (float[N,4,4] y) {{ c = {layer} {steps} }}", **weights)
    rewritten(FuseConvolutions(), model, tolerance=1e-5)
    assert len(model.graph) == 1 + left


def test_a_frozen_norm_folds_for_each_call():
    body = """Frozen (x, w, gain, variance) => (y) { shape = Constant<value_ints=[1,-1,1]>() c = Conv(x, w)
        root = Sqrt(variance) ratio = Div(gain, root) s = Reshape(ratio, shape)
        m = Mul(c, s) y = Add(m, s) }"""
    calls = "h = local.Frozen(x, w0, g0, v0) y = local.Frozen(h, w1, g1, v1)"
    weights = {f"{name}{i}": numbers(*((4, 4, 1) if name == "w" else (4,))) for name in "wgv" for i in (0, 1)}
    model = parse(f"(float[N,4,5] x) => (float[N,4,5] y) {{ {calls} }}", body, **weights)
    rewritten(Optimize(), model, tolerance=1e-5)
    assert ops(model) == {"Frozen": 2, "Conv": 1}


@pytest.mark.parametrize(("size", "scale", "left"), [(1, 2, 0), (300, 300, 1), (1e-3, 1e-4, 1)])
def test_float16_weights_neither_overflow_nor_vanish(size, scale, left):
    weights = {"w": numbers(4, 4, 1, dtype=np.float16) * np.float16(size), "s": np.float16([scale])}
    model = parse("(float16[1,4,5] x) => (float16[1,4,5] y) { c = Conv(x, w) y = Mul(c, s) }", **weights)
    assert ops(FuseConvolutions()(model).model)["Mul"] == left


def test_rounding_by_a_large_shift_stays():
    graph = "(float[1,2,3] x) => (float[1,2,3] y) { c = Conv(x, w) a = Add(c, magic) y = Sub(a, magic) }"
    model = parse(graph, w=floats(2, 2, 1), magic=np.float32(1.5 * 2**23))
    FuseConvolutions()(model)
    (y,) = results(model, {"x": floats(1, 2, 3) * 10})
    assert y.any() and (y == y.round()).all()


@pytest.mark.parametrize(
    ("shape", "call", "weight"),
    [
        ("N,6,5", "Conv(x, w)", (4, 6, 3)),
        ("N,6,5", "Conv<group=2>(x, w, o)", (4, 3, 3)),
        ("N,6,5", "ConvTranspose<group=2>(x, w, o)", (6, 2, 3)),
        ("N,6", "Gemm<alpha=2.0, beta=0.5>(x, w, o)", (6, 4)),
        ("N,6", "Gemm<transB=1>(x, w)", (4, 6)),
    ],
)
def test_batch_norm_is_fused_unless_exact(shape, call, weight):
    result = ",".join("?" * len(weight))
    graph = (
        f"(float[{shape}] x) => (float[{result}] y) {{ c = {call} y = BatchNormalization(c, s, o, m, v) }}"
    )
    model = parse(graph, w=floats(*weight), **STATISTICS)
    rewritten(passes.Optimize(exact=True), model, tolerance=0)
    assert ops(model)["BatchNormalization"] == 1
    rewritten(passes.Optimize(), model, tolerance=1e-5)
    assert len(model.graph) == 1


def test_a_convolution_whose_weight_is_shared_is_not_fused():
    graph = """(float[N,4,5] x) => (float[N,4,5] y) {
        c = Conv(x, w) n = BatchNormalization(c, s, o, m, v) y = Conv(n, w) }"""
    model = parse(graph, w=floats(4, 4, 1), **STATISTICS)
    rewritten(passes.FuseConvolutions(), model)
    assert ops(model)["BatchNormalization"] == 1


@pytest.mark.parametrize(
    ("pad", "left"), [("Pad(x, p)", 0), ('Pad<mode="edge">(x, p)', 1), ("Pad(x, p, k)", 1)]
)
def test_only_zero_padding_moves_into_a_convolution(pad, left):
    graph = f"(float[N,2,5] x) => (float[N,4,?] y) {{ a = {pad} y = Conv<pads=[1,0]>(a, w) }}"
    model = parse(graph, w=floats(4, 2, 3), p=np.array([0, 0, 1, 0, 0, 2]), k=np.float32(1))
    rewritten(passes.FuseConvolutions(), model, tolerance=1e-5)
    assert ops(model)["Pad"] == left


@pytest.mark.parametrize(("fill", "left"), [(0, 0), (1, 1)])
def test_a_made_up_bias_of_zeros_is_dropped(fill, left):
    graph = """(float[1,2,5] x, float[C,2,3] w) => (float[1,C,3] y) {
        s = Shape<end=1>(w) b = Expand(k, s) y = Conv(x, w, b) }"""
    model = parse(graph, k=np.float32(fill))
    rewritten(passes.FuseConvolutions(), model)
    assert ops(model)["Expand"] == left
