import pytest

from onnxpass import passes
from tests.passes.optimizing import simplified


@pytest.mark.parametrize(
    ("nodes", "left"),
    [
        ("a = Identity(x) b = Cast<to=1>(a) c = CastLike(b, one) r = Dropout(c)", ""),
        ("s = Shape(x) a = Reshape(x, s) b = Expand(a, s) r = Slice(b, a0, end, a1)", ""),
        ("a = Mul(one, x) b = Div(a, one) c = Sub(b, zero) r = Concat<axis=0>(c)", ""),
        ("a = Mul(x, near) b = Add(a, tiny) c = Add(b, zero) r = Sub(zero, c)", "Add Add Mul Sub"),
        ("r = Slice(x, a0, a2, a1)", "Slice"),
        ("r = Slice(x, a0, end, a1, a2)", "Slice"),
    ],
)
def test_remove_no_ops(nodes, left):
    assert simplified(passes.RemoveNoOps(), nodes) == left


def test_a_one_that_adds_axes_stays():
    assert simplified(passes.RemoveNoOps(), "r = Mul(x, deep)", rank=4) == "Mul"
