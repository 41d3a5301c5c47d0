"""Sequences of a known length, which exporters use for `split`, `unbind` and `stack`."""

import onnx_ir as ir

from onnxpass.graph.values import uses_of
from onnxpass.ops.shapes.dims import as_ints
from onnxpass.ops.shapes.facts import known, require
from onnxpass.ops.versions import is_known
from onnxpass.rewrite.driver import Rule
from onnxpass.rewrite.full_rewriter import FullRewriter

_FIRST_OPSET_WITH_SPLIT_OPERAND = 13
_MAX_PARTS = 1024


def _part_sizes(rewriter: FullRewriter, node: ir.Node) -> list[int]:
    op = rewriter.operation(node)
    if op.has(1) and op.shape(1):
        return list(known(op.ints(1, "split")))
    (total,), (size, *_) = known(as_ints([op.shape()[op.axis(0)]])), op.ints(1, "split") or (1,)
    if size < 1 or total > size * _MAX_PARTS:
        return []
    return [min(size, total - start) for start in range(0, total, size)]


def _split(rewriter: FullRewriter, node: ir.Node) -> bool:
    """Turn SplitToSequence into Split and SequenceConstruct, which its readers then look through."""
    (sequence,), op = node.outputs, rewriter.operation(node)
    require(all(is_known(op_type, rewriter.opset) for op_type in ("Split", "Squeeze", "SequenceConstruct")))
    is_taken_apart = all(n.op_type == "SequenceAt" and rewriter.understands(n) for n, _ in uses_of(sequence))
    if rewriter.opset < _FIRST_OPSET_WITH_SPLIT_OPERAND or sequence.is_graph_output() or not is_taken_apart:
        return False
    axis, keeps_axis = op.axis(0), op.has(1) or op.attribute("keepdims", 1)
    if not (sizes := _part_sizes(rewriter, node)) or (op.has(1) and not op.attribute("keepdims", 1)):
        return False
    names = [f"{sequence.name}_{index}" for index in range(len(sizes))]
    parts = rewriter.node("Split", node.inputs[0], rewriter.constant(sizes), axis=axis, outputs=names).outputs
    if not keeps_axis:
        parts = [
            rewriter.op("Squeeze", part, rewriter.constant([axis]), outputs=[f"{part.name}_item"])
            for part in parts
        ]
    return rewriter.change(node, "SequenceConstruct", parts, {})


def _element(rewriter: FullRewriter, node: ir.Node) -> bool:
    parts = known(rewriter.made_by(node.inputs[0], "SequenceConstruct")).inputs
    require(rewriter.operation(node).shape(1) in ((), (1,)))
    (position,) = known(rewriter.operation(node).ints(1, "position"))
    return -len(parts) <= position < len(parts) and rewriter.replace(node, [known(parts[position])])


def _join(rewriter: FullRewriter, node: ir.Node) -> bool:
    parts, op = known(rewriter.made_by(node.inputs[0], "SequenceConstruct")).inputs, rewriter.operation(node)
    if op.attribute("new_axis"):
        return False
    return rewriter.change(node, "Concat", parts, {"axis": op.attribute("axis")})


RULES: dict[str, tuple[Rule, ...]] = {
    "ConcatFromSequence": (_join,),
    "SequenceAt": (_element,),
    "SplitToSequence": (_split,),
}
