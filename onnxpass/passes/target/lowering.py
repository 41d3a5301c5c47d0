"""Exact rewrites of what raw exports hold and TensorRT rejects: computed axes, and sequences."""

import numpy as np
import onnx_ir as ir

from onnxpass.analysis.shapes.dims import as_ints
from onnxpass.analysis.shapes.facts import known
from onnxpass.analysis.tensorrt.ops import CONSTANT_OPERANDS
from onnxpass.passes.fuse_chains import sequences
from onnxpass.rewrite.rewriter import Rewriter
from onnxpass.rewrite.steps import RuleStep

_FIRST_OPSET_WITH_AXES_OPERAND = 13


def _store_operands(rewriter: Rewriter, node: ir.Node) -> bool:
    inputs = list(node.inputs)
    for index in CONSTANT_OPERANDS[node.op_type]:
        value = inputs[index] if index < len(inputs) else None
        if value is None or value.producer() is None or rewriter.made_by(value, "Constant"):
            continue
        dtype, shape, items, _ = rewriter.fact(value)
        array = np.array(known(as_ints(items)), known(dtype).numpy()).reshape(known(as_ints(shape)))
        inputs[index] = rewriter.constant(node, ir.Tensor(array), f"{value.name}_folded")
    return inputs != list(node.inputs) and rewriter.change(node, node.op_type, inputs)


def _part_as_slice(rewriter: Rewriter, node: ir.Node) -> bool:
    """Part `i` of a split into pieces of one size is a Slice, also where the number of parts is unknown."""
    split = known(rewriter.made_by(node.inputs[0], "SplitToSequence"))
    op, (position,) = rewriter.operation(split), known(rewriter.operation(node).ints(1, "position"))
    is_by_size = op.has(1) and not op.shape(1) and op.dtype(1) == ir.DataType.INT64
    if not is_by_size or position < 0 or not op.attribute("keepdims", 1):
        return False
    axes, name = rewriter.integers(node, [op.attribute("axis", 0)], "axes"), str(node.outputs[0].name)
    factors = (rewriter.integers(node, [index], "index") for index in (position, position + 1))
    start, end = (
        rewriter.insert(node, "Mul", [split.inputs[1], factor], names=[rewriter.fresh_name(f"{name}_bound")])[
            0
        ]
        for factor in factors
    )
    return rewriter.change(node, "Slice", [split.inputs[0], start, end, axes], {})


def _stack(rewriter: Rewriter, node: ir.Node) -> bool:
    parts, op = known(rewriter.made_by(node.inputs[0], "SequenceConstruct")).inputs, rewriter.operation(node)
    if not op.attribute("new_axis") or rewriter.opset < _FIRST_OPSET_WITH_AXES_OPERAND:
        return False
    axes, name = rewriter.integers(node, [op.attribute("axis")], "axes"), f"{node.outputs[0].name}_part"
    rows = [
        rewriter.insert(node, "Unsqueeze", [part, axes], names=[rewriter.fresh_name(name)])[0]
        for part in parts
    ]
    return rewriter.change(node, "Concat", rows, {"axis": op.attribute("axis")})


class Lowering(RuleStep):
    name = "lower-for-tensorrt"

    def __init__(self) -> None:
        self.rules = {
            **dict.fromkeys(CONSTANT_OPERANDS, (_store_operands,)),
            **sequences.RULES,
            "ConcatFromSequence": (*sequences.RULES["ConcatFromSequence"], _stack),
            "SequenceAt": (*sequences.RULES["SequenceAt"], _part_as_slice),
        }
