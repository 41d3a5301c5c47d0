import numpy as np
import pytest

from tests.passes.convert_precision.converting import (
    COUNTS,
    KEEP,
    LOWEST,
    ROWS,
    F,
    scaled_down,
    survives,
)
from tests.passes.lossy import build, floats, types_of


@pytest.mark.parametrize(
    "mask",
    [
        "b = Where(keep, zero, low) t = Add(s, b)",
        "t = Where(keep, s, low)",
        "b = Where(keep, zero, low) c = Add(b, s) t = Add(c, b)",
        "n = Not(keep) f = Cast<to=1>(n) b = Mul(f, low) t = Add(s, b)",
        "z = Shape(s) b = ConstantOfShape<value=float[1]{-1e9}>(z) t = Where(keep, s, b)",
        "d = Constant<value=double{-1e30}>() b = CastLike(d, s) t = Where(keep, s, b)",
        "b = Where(keep, zero, low) l = Constant<value_float=-1e30>() e = Equal(b, l) t = Where(e, l, s)",
    ],
)
def test_a_mask_stays_finite_and_in_half_precision(mask):
    scores = "zero = Constant<value_float=0.0>() low = Constant<value_float=-1e30>() s = MatMul(x, w)"
    signature = "(float[N,64] x, bool[N,64] keep) => (float[N,64] y)"
    model = build(signature, f"{scores} {mask} p = Softmax(t) y = MatMul(p, v)", w=(64, 64), v=(64, 64))
    survives(model, {"x": ROWS * 6, "keep": KEEP})
    (softmax,) = (node for node in model.graph if node.op_type == "Softmax")
    assert softmax.outputs[0].consumers()[0].op_type == "MatMul"
    assert types_of(model)["v"] == "float16"


def test_a_mask_that_the_caller_gives_stays_finite():
    signature = "(float[N,64] x, float[N,64] mask) => (float[N,64] y)"
    model = build(signature, "s = MatMul(x, w) t = Add(s, mask) y = Softmax(t)", w=(64, 64))
    survives(model, {"x": ROWS, "mask": np.where(KEEP, F(0), LOWEST)})


@pytest.mark.parametrize(
    "steps",
    [
        "y = Where(keep, s, low)",
        "t = Where(keep, s, low) m = ReduceMax(t) y = Sub(s, m)",
        "t = Div(s, low) y = Mul(t, low)",
        "b = Where(keep, s, low) l = Constant<value_float=-1e9>() e = Less(b, l) y = Where(e, x, s)",
    ],
)
def test_a_large_constant_that_shows_is_not_shrunk(steps):
    signature = "(float[N,64] x, bool[N,64] keep) => (float[N,64] y)"
    model = build(signature, f"s = MatMul(x, w) {steps}", w=(64, 64), low=F(-1e12))
    survives(model, {"x": ROWS, "keep": KEEP})
    assert (model.graph.initializers["low"].const_value.numpy(), types_of(model)["w"]) == (
        F(-1e12),
        "float16",
    )


def test_a_large_divisor_is_no_mask():
    body = "a = Div(t, day) b = Exp(a) h = MatMul(x, w) y = Mul(h, b)"
    scaled_down(body, {"x": ROWS, "t": F([[-100], [-9e3], [-5e4]])}, w=(64, 64), day=F(86400))


def test_a_row_of_minus_infinity_stays_hidden():
    body = "s = MatMul(x, w) t = Add(s, m) p = Softmax(t) n = IsNaN(p) z = Where(n, zero, p) y = MatMul(z, w)"
    scaled_down(body, {"x": floats(3, 64), "m": np.where(KEEP, F(0), -np.inf)}, w=(64, 64), zero=F(0))


def test_a_layer_behind_an_integer_mask_is_halved():
    body = "h = MatMul(x, w) f = Cast<to=1>(n) c = Mul(h, f) y = MatMul(c, v)"
    _, types = scaled_down(body, {"x": ROWS, "n": COUNTS % 2}, w=(64, 64), v=(64, 8))
    assert set(types.values()) == {"float16"}
