from onnxpass.graph.walking import PINNED
from onnxpass.passes import MergeFunctions
from tests.support import (
    apply_exactly,
    function_named,
    with_functions,
)

BODIES = (
    "A (a) => (b) { s = Sin(a) c = Cos(a) b = Sub(s, c) }",
    "B (p) => (q) { k = Cos(p) j = Sin(p) q = Sub(j, k) }",
    "C (a) => (b) { s = Sin(a) c = Cos(a) b = Sub(c, s) }",
    "OfA (a) => (b) { b = m.A(a) }",
    "OfB (a) => (b) { b = m.B(a) }",
)


def test_merging_ignores_names_and_order_but_not_wiring():
    model = with_functions("a = m.OfA(x) b = m.OfB(a) y = m.C(b)", *BODIES)
    assert apply_exactly(MergeFunctions(), model).merged == {"m.B": "m.A", "m.OfB": "m.OfA"}


def test_merging_spares_pinned_functions():
    model = with_functions("a = m.A(x) y = m.B(a)", *BODIES[:2])
    function_named(model, "B").metadata_props[PINNED] = "true"
    assert not MergeFunctions()(model).modified
