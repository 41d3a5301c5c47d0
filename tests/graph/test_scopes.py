import onnxpass
from onnxpass import passes
from onnxpass.graph.scopes import NAMESPACE, Frame, set_scope
from tests.measure.building import unary


def test_calls_bodies_and_inlined_nodes_have_the_namespace_of_their_modules():
    made = unary("a = Sin(x) b = Neg(a) c = Sin(b) y = Neg(c)")
    for index, node in enumerate(made.graph):
        layer = Frame(f"h.{index // 2}", "m.Layer")
        set_scope(node, (Frame("", "m.Net"), layer, Frame(f"{layer.path}.a/{node.op_type}", "m.Op")))
    flat = [node.metadata_props[NAMESPACE] for node in made.graph]
    assert flat[3] == ": m.Net/h.1: m.Layer/h.1.a.Neg: m.Op"
    onnxpass.Pipeline(passes.ToFunctions("Layer"))(made)
    (body,) = made.functions.values()
    assert made.graph[1].metadata_props[NAMESPACE] == ": m.Net/h.1: m.Layer"
    assert body[1].metadata_props[NAMESPACE] == ": m.Layer/a.Neg: m.Op"
    passes.InlineFunctions()(made)
    assert [node.metadata_props[NAMESPACE] for node in made.graph] == flat
