import onnx
import onnx_ir as ir

from onnxpass.graph.scopes import STACK_TRACE, Frame, scope_of, set_scope
from onnxpass.graph.walking import PINNED, is_pinned
from onnxpass.passes import StripMetadata
from tests.passes.optimizing import as_bytes, floats, parse, rewritten


def leaky_model():
    model = parse(
        """(float[4] x) => (float[4] y) <bool c = {1}> { h = local.Scale(x) y = If(c) <
            then_branch = a () => (float[4] t) { t = Add(h, w) },
            else_branch = b () => (float[4] e) { e = Neg(h) }> }""",
        "Scale (a) => (b) { k = Constant<value=float {2}>() b = Mul(a, k) }",
        w=floats(4),
    )
    proto = ir.to_proto(model)
    graph, (function,) = proto.graph, proto.functions
    branch, constant = graph.node[1].attribute[0].g, function.node[0]
    for owner in (
        graph,
        graph.input[0],
        *graph.initializer,
        branch.node[0],
        function,
        constant,
        constant.attribute[0].t,
    ):
        owner.doc_string = "/home/secret"
        owner.metadata_props.add(key=STACK_TRACE, value="/home/secret")
    constant.attribute[0].doc_string = "/home/secret"
    function.metadata_props.add(key=PINNED, value="true")
    onnx.helper.set_model_props(proto, {"labels": "cat,dog", "pkg.torch.report": "/home/secret"})
    return ir.from_proto(proto)


def test_nothing_leaks_and_what_applications_need_stays():
    model = leaky_model()
    assert rewritten(StripMetadata(), model).entries_removed > 10
    assert b"secret" not in as_bytes(model)
    assert model.metadata_props == {"labels": "cat,dog"}
    assert all(map(is_pinned, model.functions.values()))


def test_scopes_can_be_kept():
    model, scope = leaky_model(), (Frame("", "net.Net"), Frame("fc", "net.Scale"))
    set_scope(model.graph[0], scope)
    assert scope_of(StripMetadata(keep_scopes=True)(model).model.graph[0]) == scope
    assert scope_of(StripMetadata()(model).model.graph[0]) == ()
