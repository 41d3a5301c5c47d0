"""Rules that remove sequences of a known length, which exporters use for `split`, `unbind` and `stack`."""

import onnx_ir as ir

from onnxpass.graph.ir_private import uses_of
from onnxpass.ops.shapes.dims import as_ints
from onnxpass.ops.shapes.facts import Operation, known, require
from onnxpass.ops.versions import is_known
from onnxpass.rewrite.driver import Rule
from onnxpass.rewrite.full_rewriter import FullRewriter

_FIRST_OPSET_WITH_SPLIT_OPERAND = 13
_MAX_PARTS = 1024


def _part_sizes(op: Operation) -> list[int]:
    """Return the sizes of a SplitToSequence's parts, or nothing if they are too many."""
    if op.has(1) and op.shape(1):
        return list(known(op.ints(1, "split")))
    (total,) = known(as_ints([op.shape()[op.axis(0)]]))
    size, *_ = op.ints(1, "split") or (1,)
    if size < 1 or total > size * _MAX_PARTS:
        return []
    return [min(size, total - start) for start in range(0, total, size)]


def _is_only_indexed(rewriter: FullRewriter, sequence: ir.Value) -> bool:
    """Whether SequenceAt is the sequence's only kind of consumer."""
    consumers = (node for node, _ in uses_of(sequence))
    return not sequence.is_graph_output() and all(
        node.op_type == "SequenceAt" and rewriter.understands(node) for node in consumers
    )


def _split(rewriter: FullRewriter, node: ir.Node) -> bool:
    """Turn SplitToSequence into Split and SequenceConstruct, which `_element` then removes."""
    (sequence,) = node.outputs
    require(all(is_known(op_type, rewriter.opset) for op_type in ("Split", "Squeeze", "SequenceConstruct")))
    require(rewriter.opset >= _FIRST_OPSET_WITH_SPLIT_OPERAND and _is_only_indexed(rewriter, sequence))
    op = rewriter.operation(node)
    axis = op.axis(0)
    keeps_axis = op.attribute("keepdims", 1)
    sizes = _part_sizes(op)
    if not sizes or (op.has(1) and not keeps_axis):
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
    """Replace a SequenceAt of a SequenceConstruct by the element itself."""
    parts = known(rewriter.made_by(node.inputs[0], "SequenceConstruct")).inputs
    require(rewriter.operation(node).shape(1) in ((), (1,)))
    (position,) = known(rewriter.operation(node).ints(1, "position"))
    return -len(parts) <= position < len(parts) and rewriter.replace(node, [known(parts[position])])


def _join(rewriter: FullRewriter, node: ir.Node) -> bool:
    """Turn a ConcatFromSequence of a SequenceConstruct into a Concat."""
    parts = known(rewriter.made_by(node.inputs[0], "SequenceConstruct")).inputs
    op = rewriter.operation(node)
    if op.attribute("new_axis"):
        return False
    return rewriter.change(node, "Concat", parts, {"axis": op.attribute("axis")})


RULES: dict[str, tuple[Rule, ...]] = {
    "ConcatFromSequence": (_join,),
    "SequenceAt": (_element,),
    "SplitToSequence": (_split,),
}
