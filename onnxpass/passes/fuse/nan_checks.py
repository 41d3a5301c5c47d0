"""Finding the values that a model later tests for NaN.

Softmax gives NaN for a row that is all minus infinity, and the fused Attention gives zeros. A model that
finds those NaNs and puts something else in their place would get other numbers.
"""

from typing import TypeGuard

import onnx_ir as ir

from onnxpass.graph.dataflow import Dataflow
from onnxpass.graph.ir_private import uses_of
from onnxpass.graph.values import is_needed
from onnxpass.graph.walking import all_nodes, subgraphs
from onnxpass.ops.shapes.facts import known
from onnxpass.passes.fuse.matching import is_number, scalar
from onnxpass.rewrite.full_rewriter import FullRewriter

_TESTS = frozenset(
    "Equal Greater GreaterOrEqual IsNaN Less LessOrEqual NonZero Shrink ThresholdedRelu".split()
)


def checked_values(rewriter: FullRewriter) -> set[ir.Value]:
    """Return the floats whose NaNs can reach a test, through any ops, calls and subgraphs."""
    model = rewriter.model

    def may_be_float(value: ir.Value | None) -> TypeGuard[ir.Value]:
        return value is not None and _may_be_float(rewriter, value)

    nodes = (node for node in all_nodes(model) if node.op_identifier() not in model.functions)
    tested = [v for node in nodes if _is_test(rewriter, node) for v in node.inputs if may_be_float(v)]
    if not tested:
        return set()
    flow = Dataflow(model)
    # How values cross the subgraph of an op such as SequenceMap is unknown, so all of them count.
    for node in (op.node for op in flow.ops if op.node and subgraphs(op.node)):
        results = (value for graph in subgraphs(node) for value in graph.outputs)
        tested += filter(may_be_float, (*node.inputs, *results))
    return flow.upstream(tested, lambda op, at: may_be_float(op.inputs[at]))


def _may_be_float(rewriter: FullRewriter, value: ir.Value) -> bool:
    dtype = rewriter.fact(value).dtype
    return dtype is None or dtype.is_floating_point()


def _is_test(rewriter: FullRewriter, node: ir.Node) -> bool:
    """Whether the node turns a NaN into an ordinary result, on which the model can act."""
    if node.op_type in ("Cast", "CastLike"):
        return rewriter.fact(node.outputs[0]).dtype == ir.DataType.BOOL
    if node.op_type == "Greater" and _guards_softplus(rewriter, node):
        return False
    if node.op_type == "IsNaN":
        return not (_zeroes_weights(rewriter, node) or _is_sort_key(node.outputs[0]))
    return node.op_type in _TESTS


def _is_sort_key(value: ir.Value) -> bool:
    """Whether the value only decides the indices of a TopK, as the exporter's test before a router's does."""
    return not value.is_graph_output() and all(
        not node.domain
        and (
            (node.op_type == "TopK" and not is_needed(node.outputs[0]))
            or (node.op_type in ("Cast", "Where") and _is_sort_key(node.outputs[0]))
        )
        for node, _ in uses_of(value)
    )


def _guards_softplus(rewriter: FullRewriter, test: ir.Node) -> bool:
    """Whether it is part of `Where(x > limit, x, Softplus(x))`, which keeps a NaN."""
    x = test.inputs[0]
    with rewriter.at(test):
        for node, index in uses_of(test.outputs[0]):
            if node.op_type != "Where" or index or not rewriter.understands(node):
                return False
            softplus = rewriter.made_by(node.inputs[2], "Softplus")
            if softplus is None or softplus.inputs[0] is not x:
                return False
        return scalar(rewriter, known(test.inputs[1])) is not None and not test.outputs[0].is_graph_output()


def _zeroes_weights(rewriter: FullRewriter, test: ir.Node) -> bool:
    """Whether it is part of `Where(IsNaN(weights), 0, weights)`, which the exporter puts after a Softmax."""
    with rewriter.at(test):
        weights = test.inputs[0]
        (is_nan,) = test.outputs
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
