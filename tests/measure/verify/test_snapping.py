import numpy as np
import pytest

import onnxpass
from tests.passes import lossy


def amplifying(ending, *, gain=1.0, is_reordered=False):
    """Two forms of one sum, whose last bits differ, before an op that makes much of them."""
    body = "a = Add(b, x) c = Add(a, k)" if is_reordered else "a = Add(x, k) c = Add(a, b)"
    numbers = {"b": np.float32(0.37), "k": np.float32(-13.3), "g": np.float32(gain)}
    return lossy.build(
        "(float[400,500] x) => (float[400,500] y)", f"{body} {ending} y = Mul(z, g)", **numbers
    )


@pytest.mark.parametrize(
    "ending",
    [
        "z = Sigmoid(c)",
        "q, s, p = DynamicQuantizeLinear(c) z = DequantizeLinear(q, s, p)",
        "m = Mul(c, k) n = Mul(m, k) z = Round(n)",
        "m = Mul(c, k) n = Mul(m, k) i = Cast<to=6>(n) z = Cast<to=1>(i)",
        "h = Cast<to=10>(c) z = Cast<to=1>(h)",
        'm = Mul(c, b) n = Sub(m, b) o = Sub(n, b) p = Sub(o, b) z = Gelu<approximate="tanh">(p)',
    ],
)
def test_rounding_that_an_op_amplifies_is_no_difference_and_hides_none(ending):
    first = amplifying(ending)
    found = onnxpass.verify(first, amplifying(ending, is_reordered=True))
    assert (found.verdict, found.identical, "amplify" in found.notes[-1]) == ("equal", False, True)
    assert onnxpass.verify(first, amplifying(ending, gain=1.01, is_reordered=True)).verdict == "different"


def test_a_size_that_is_off_by_a_last_bit_is_a_difference():
    body = "s = Shape(x) f = Cast<to=1>(s) m = Mul(f, k) n = Floor(m) t = Sigmoid(x) y = Mul(t, n)"
    first, second = (
        lossy.build("(float[10] x) => (float[10] y)", body, k=np.float32(k)) for k in (0.5, 0.49999997)
    )
    assert onnxpass.verify(first, second).verdict == "different"
