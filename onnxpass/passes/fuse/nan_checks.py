"""Which values a model later searches for NaN.

Softmax gives NaN for a row that is all minus infinity, and the fused Attention gives zeros. A model that
finds those NaNs and puts something else in their place would get other numbers.
"""

import onnx_ir as ir

from onnxpass.graph.flow import Flow
from onnxpass.graph.values import uses_of
from onnxpass.graph.walking import all_nodes, subgraphs
from onnxpass.passes.fuse.matching import is_number
from onnxpass.rewrite.full_rewriter import FullRewriter

# Their result for a NaN is an ordinary boolean or number, on which the model can act.
_TESTS = frozenset(
    "Equal Greater GreaterOrEqual IsNaN Less LessOrEqual NonZero Shrink ThresholdedRelu".split()
)


def checked_values(rewriter: FullRewriter) -> set[ir.Value]:
    """The floats whose NaNs can reach a test, through any ops, calls and subgraphs."""
    model, flow = rewriter.model, Flow(rewriter.model)
    tests = [node for node in all_nodes(model) if not flow.is_call(node) and _is_test(rewriter, node)]
    owners = {graph: node for node in all_nodes(model) for graph in subgraphs(node)} if tests else {}
    pending = [value for node in tests for value in node.inputs]
    found: set[ir.Value] = set()
    expanded: set[ir.Node] = set()
    while pending:
        if (value := pending.pop()) is None or value in found or not _may_be_float(rewriter, value):
            continue
        found.add(value)
        pending += flow.sources(value)
        node = value.producer() or (owners.get(value.graph) if value.graph else None)
        if node is not None and node not in expanded and not flow.is_call(node):
            expanded.add(node)
            pending += (*node.inputs, *(result for graph in subgraphs(node) for result in graph.outputs))
    return found


def _may_be_float(rewriter: FullRewriter, value: ir.Value) -> bool:
    dtype = rewriter.fact(value).dtype
    return dtype is None or dtype.is_floating_point()


def _is_test(rewriter: FullRewriter, node: ir.Node) -> bool:
    if node.op_type in ("Cast", "CastLike"):
        return rewriter.fact(node.outputs[0]).dtype == ir.DataType.BOOL
    return node.op_type in _TESTS and not (node.op_type == "IsNaN" and _zeroes_weights(rewriter, node))


def _zeroes_weights(rewriter: FullRewriter, test: ir.Node) -> bool:
    """Whether it is part of `Where(IsNaN(weights), 0, weights)`, which the exporter puts after a Softmax."""
    with rewriter.at(test):
        weights, (is_nan,) = test.inputs[0], test.outputs
        cast = rewriter.made_by(weights, "Cast")
        if is_nan.is_graph_output() or not rewriter.made_by(cast.inputs[0] if cast else weights, "Softmax"):
            return False
        return all(
            node.op_type == "Where"
            and rewriter.understands(node)
            and node.inputs[2] is weights
            and node.inputs[1] is not None
            and is_number(rewriter, node.inputs[1], 0)
            for node, _ in uses_of(is_nan)
        )
