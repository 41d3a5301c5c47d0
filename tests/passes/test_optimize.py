import numpy as np
import onnx_ir as ir
import pytest

from onnxpass import passes
from onnxpass.errors import PassError
from onnxpass.graph.scopes import Frame, scope_of, set_scope
from onnxpass.passes.fuse_chains import Chains
from tests.passes.optimizing import STATISTICS, as_bytes, floats, ops, parse, rewritten


def in_layers(model, nodes_per_layer):
    for index, node in enumerate(model.graph):
        set_scope(node, (Frame("", "net.Net"), Frame(f"layers.{index // nodes_per_layer}", "net.Block")))
    return model


@pytest.mark.parametrize("outline_first", [False, True])
def test_layers_still_share_a_body(outline_first):
    """The first layer scales by one, and only the later ones have a Transpose just before them."""
    layers = " ".join(
        f"a{i} = Transpose(h{i}) b{i} = Mul(a{i}, k{i}) t{i} = Transpose(w{i}) c{i} = MatMul(t{i}, b{i}) "
        f"h{i + 1} = Transpose(c{i})"
        for i in range(3)
    )
    weights = {f"w{i}": floats(4, 4) + i for i in range(3)} | {
        f"k{i}": np.float32(1 / (i + 1)) for i in range(3)
    }
    model = in_layers(parse(f"(float[N,4] h0) => (float[N,4] h3) {{ {layers} }}", **weights), 5)
    if outline_first:
        passes.ToFunctions("Block")(model)
    rewritten(passes.Optimize(), model)
    if not outline_first:
        passes.ToFunctions("Block")(model)
    assert ops(model) == {"Block": 3, "Transpose": 2, "Mul": 1, "MatMul": 1}


def test_a_new_node_has_the_scope_of_the_one_it_replaces():
    graph = "(float[N,6,5] x) => (float[N,4,3] y) { c = Conv(x, w) y = BatchNormalization(c, s, o, m, v) }"
    model = passes.Optimize()(in_layers(parse(graph, w=floats(4, 6, 3), **STATISTICS), 1)).model
    assert [scope_of(node)[-1].path for node in model.graph] == ["layers.0"]


def test_a_failure_names_the_step_and_the_node_and_changes_nothing(monkeypatch):
    def fail_at_tanh(self, rewriter, node):
        return node.op_type == "Tanh" and 1 / 0

    monkeypatch.setattr(Chains, "rewrite", fail_at_tanh)
    model = parse(
        """(float[4] x) => (float[4] z, float[4] y) { k = Constant<value=float[4] {1, 2, 3, 4}>() n = Neg(w)
            a = Sum(x, n, k) z = Identity(a) [last] y = Tanh(z) }""",
        w=floats(4),
    )
    before = as_bytes(model)
    with pytest.raises(PassError, match="step fuse-chains failed at Tanh 'last'"):
        passes.Optimize()(model)
    assert as_bytes(model) == before


def test_a_long_chain_does_not_recurse():
    value = ir.val("x", ir.DataType.FLOAT, ["N"])
    graph = ir.Graph([value], [], nodes=[], opset_imports={"": 21})
    for _ in range(5001):
        graph.append(ir.node("Neg", [value]))
        (value,) = graph[-1].outputs
    graph.outputs.append(value)
    assert ops(passes.Optimize()(ir.Model(graph, ir_version=10)).model) == {"Neg": 1}
