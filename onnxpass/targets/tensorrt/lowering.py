"""Exact rewrites of nodes that TensorRT rejects: computed axes, sequences and unused outputs."""

from collections.abc import Mapping

import onnx_ir as ir

from onnxpass.graph.optional_outputs import WITH_OPTIONAL_OUTPUTS, drop_unread_outputs
from onnxpass.ops.shapes.facts import known
from onnxpass.rewrite import sequences
from onnxpass.rewrite.driver import Rule, RuleStep
from onnxpass.rewrite.full_rewriter import FullRewriter
from onnxpass.targets.tensorrt import respelling
from onnxpass.targets.tensorrt.ops import CONSTANT_OPERANDS

_FIRST_OPSET_WITH_AXES_OPERAND = 13


def _drop_outputs(rewriter: FullRewriter, node: ir.Node) -> bool:
    return drop_unread_outputs(node)


def _store_operands(rewriter: FullRewriter, node: ir.Node) -> bool:
    """Fold the operands that TensorRT needs as constants, such as a reduction's axes."""
    inputs = list(node.inputs)
    for index in CONSTANT_OPERANDS[node.op_type]:
        value = inputs[index] if index < len(inputs) else None
        if value is None or value.producer() is None or rewriter.made_by(value, "Constant"):
            continue
        inputs[index] = rewriter.constant_per_call(rewriter.constants(value), f"{value.name}_folded")
    return inputs != list(node.inputs) and rewriter.change(node, node.op_type, inputs)


def _part_as_slice(rewriter: FullRewriter, node: ir.Node) -> bool:
    """Replace part `i` of a split into equal pieces by a Slice, even if their number is unknown."""
    split = known(rewriter.made_by(node.inputs[0], "SplitToSequence"))
    op = rewriter.operation(split)
    (position,) = known(rewriter.operation(node).ints(1, "position"))
    is_by_size = op.has(1) and not op.shape(1) and op.dtype(1) == ir.DataType.INT64
    if not is_by_size or position < 0 or not op.attribute("keepdims", 1):
        return False
    start, end = (
        rewriter.op("Mul", split.inputs[1], rewriter.constant([at])) for at in (position, position + 1)
    )
    axes = rewriter.constant([op.attribute("axis", 0)])
    return rewriter.change(node, "Slice", [split.inputs[0], start, end, axes], {})


def _stack(rewriter: FullRewriter, node: ir.Node) -> bool:
    """Replace ConcatFromSequence along a new axis by Unsqueeze and Concat."""
    parts = known(rewriter.made_by(node.inputs[0], "SequenceConstruct")).inputs
    op = rewriter.operation(node)
    if not op.attribute("new_axis") or rewriter.opset < _FIRST_OPSET_WITH_AXES_OPERAND:
        return False
    rows = [rewriter.op("Unsqueeze", part, rewriter.constant([op.attribute("axis")])) for part in parts]
    return rewriter.change(node, "Concat", rows, {"axis": op.attribute("axis")})


class Lowering(RuleStep):
    """Applies all the rewrites of single nodes that TensorRT needs."""

    name = "lower-for-tensorrt"

    def __init__(self) -> None:
        tables: list[Mapping[str, tuple[Rule, ...]]] = [
            dict.fromkeys(WITH_OPTIONAL_OUTPUTS, (_drop_outputs,)),
            dict.fromkeys(CONSTANT_OPERANDS, (_store_operands,)),
            sequences.RULES,
            {"ConcatFromSequence": (_stack,), "SequenceAt": (_part_as_slice,)},
            respelling.RULES,
        ]
        self.rules = {
            op: tuple(rule for table in tables for rule in table.get(op, ())) for op in set().union(*tables)
        }
