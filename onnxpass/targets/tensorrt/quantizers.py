"""Keeping QuantizeLinear and DequantizeLinear out of bodies that TensorRT's parser reads twice.

It names their layers after the node, and fails on the second. Those of weights move before the calls:

    F(x, q, s) { MatMul(x, DequantizeLinear(q, s)) }     →     F(x, DequantizeLinear(q, s))
"""

from collections import Counter
from collections.abc import Iterator, Sequence

import onnx_ir as ir

from onnxpass.graph.calls import references_of
from onnxpass.graph.plugins import is_plugin
from onnxpass.graph.walking import callees_first, nested_nodes
from onnxpass.ops.shapes.facts import known
from onnxpass.rewrite.driver import analyzed
from onnxpass.rewrite.full_rewriter import FullRewriter

_QUANTIZERS = ("DequantizeLinear", "QuantizeLinear")


def with_repeated_quantizers(model: ir.Model) -> list[ir.Function]:
    """Return the functions that quantize or dequantize and run more than once, callees first."""
    functions = callees_first(model)
    runs = Counter(node.op_identifier() for node in nested_nodes(model.graph))
    for function in reversed(functions):
        for node in nested_nodes(function.graph):
            runs[node.op_identifier()] += runs[function.identifier()]
    return [
        function
        for function in functions
        if runs[function.identifier()] > 1 and not is_plugin(function)
        if any(node.op_type in _QUANTIZERS for node in nested_nodes(function.graph))
    ]


def dequantize_before_calls(model: ir.Model) -> Iterator[str]:
    """Move each DequantizeLinear of a body's inputs to the callers, and yield a line for each body."""
    if not with_repeated_quantizers(model):
        return
    moved: Counter[str] = Counter()
    with analyzed(model) as rewriter:
        for function in callees_first(model):
            for node in [node for node in function if node.op_type == "DequantizeLinear"]:
                with rewriter.at(node):
                    moved[function.name] += _move_out(rewriter, node, list(function.inputs))
    yield from (f"moved {count} DequantizeLinear out of {name}" for name, count in moved.items() if count)


def _move_out(rewriter: FullRewriter, node: ir.Node, formals: Sequence[ir.Value]) -> bool:
    if references_of(node) or not (rewriter.can_pass_in() and set(node.inputs) <= {None, *formals}):
        return False

    def before_call(_: object) -> ir.Value:
        arguments = dict[ir.Value | None, ir.Value | None](
            zip(formals, known(rewriter.origin).inputs, strict=False)
        )
        return rewriter.op(node.op_type, *map(arguments.get, node.inputs), **node.attributes)

    name = node.outputs[0].name or "weight"
    return rewriter.replace(node, rewriter.passed_in([node] * rewriter.count_calls(), name, before_call))
