"""Rules for chains of views (Reshape, Flatten, Squeeze, Unsqueeze) and the shape arithmetic that feeds them.

A *target* is a Reshape's second operand. In it, 0 copies the operand's size and -1 takes what remains.
"""

import onnx_ir as ir

from onnxpass.ops.shapes.dims import at_least
from onnxpass.ops.shapes.facts import UnknownError, known, normal_axes
from onnxpass.ops.shapes.movement import permutation_of
from onnxpass.ops.traits import VIEWS
from onnxpass.rewrite.driver import Rule
from onnxpass.rewrite.full_rewriter import FullRewriter
from onnxpass.rewrite.peers import fusable_producer

_FIRST_OPSET_WITH_AXES_OPERAND = 13


def _fixed_target(rewriter: FullRewriter, source: ir.Value, node: ir.Node) -> list[int]:
    """Return a constant target that reshapes `source` into the node's output at all sizes, also 0."""
    given = rewriter.fact(source).shape or ()
    target = []
    for axis, dim in enumerate(known(rewriter.fact(node.outputs[0]).shape)):
        if isinstance(dim, int) and dim > 0:
            target.append(dim)
        else:
            target.append(0 if given[axis : axis + 1] == (dim,) else -1)
    # Beside a size that may be zero, -1 is undefined, which is no loss only if the node failed there too.
    is_safe = -1 not in target or 0 not in target or _fails_beside_zero(rewriter, node, target.index(-1))
    if target.count(-1) > 1 or not is_safe:
        raise UnknownError
    return target


def _fails_beside_zero(rewriter: FullRewriter, node: ir.Node, axis: int) -> bool:
    """Whether the node is a Reshape that already fails on an empty operand, for a -1 on this axis.

    With `allowzero`, onnxruntime accepts a -1 beside a size of zero.
    """
    op = rewriter.operation(node)
    is_strict = op.op_type == "Reshape" and not op.attribute("allowzero")
    return is_strict and known(op.argument(1, "shape"))[axis] == -1


def _reshape_to(rewriter: FullRewriter, node: ir.Node, source: ir.Value) -> bool:
    """Replace the node by a Reshape of `source` with a constant target."""
    target = rewriter.constant(_fixed_target(rewriter, source, node), ir.DataType.INT64)
    return rewriter.change(node, "Reshape", [source, target], {})


def _constant_target(rewriter: FullRewriter, node: ir.Node) -> bool:
    """Replace a computed target such as `[batch, seq, 12, 64]` by the constant `[0, 0, 12, 64]`."""
    is_computed = rewriter.fact(known(node.inputs[1])).tensor is None
    return is_computed and _reshape_to(rewriter, node, known(node.inputs[0]))


def _undone(rewriter: FullRewriter, node: ir.Node) -> bool:
    """Remove a view that restores the shape from before the previous view."""
    source = known(fusable_producer(rewriter, node, *VIEWS).inputs[0])
    is_back = known(rewriter.fact(source).shape) == rewriter.fact(node.outputs[0]).shape
    return is_back and rewriter.replace(node, [source])


def _skip_view(rewriter: FullRewriter, node: ir.Node) -> bool:
    """Skip a view before a Reshape whose target copies no size from its operand."""
    source = fusable_producer(rewriter, node, *VIEWS).inputs[0]
    op = rewriter.operation(node)
    target = known(op.argument(1, "shape"))
    is_absolute = all(entry == -1 or at_least(entry, 1) for entry in target) or (
        op.attribute("allowzero") and all(at_least(entry, 0) for entry in target)
    )
    return is_absolute and rewriter.change(node, "Reshape", [source, *node.inputs[1:]])


def _one_reshape(rewriter: FullRewriter, node: ir.Node) -> bool:
    """Merge two views into one Reshape."""
    return _reshape_to(rewriter, node, known(fusable_producer(rewriter, node, *VIEWS).inputs[0]))


def _one_unsqueeze(rewriter: FullRewriter, node: ir.Node) -> bool:
    """Merge two Unsqueezes."""
    first = fusable_producer(rewriter, node, "Unsqueeze")
    rank = len(known(rewriter.fact(node.outputs[0]).shape))
    outer = normal_axes(known(rewriter.operation(node).ints(1, "axes")), rank)
    others = [axis for axis in range(rank) if axis not in outer]
    inner = normal_axes(known(rewriter.operation(first).ints(1, "axes")), len(others))
    axes = sorted([*outer, *(others[axis] for axis in inner)])
    if rewriter.opset < _FIRST_OPSET_WITH_AXES_OPERAND:
        return rewriter.change(node, "Unsqueeze", first.inputs[:1], {"axes": axes})
    return rewriter.change(node, "Unsqueeze", [first.inputs[0], rewriter.constant(axes, ir.DataType.INT64)])


def _batched_transpose(rewriter: FullRewriter, node: ir.Node) -> bool:
    """Make one Transpose of: merge the leading axes, swap the last two, restore the leading axes."""
    swap = fusable_producer(rewriter, node, "Transpose")
    merge = fusable_producer(rewriter, swap, "Reshape")
    shape = rewriter.operation(merge).shape()
    target = known(rewriter.operation(node).argument(1, "shape"))
    rank = len(shape)
    matches = (
        rank >= 4
        and permutation_of(rewriter.operation(swap)) == (0, 2, 1)
        and rewriter.operation(merge).argument(1, "shape") == (-1, *shape[-2:])
        and target == (*shape[:-2], shape[-1], shape[-2])
        # A size of 0 on these two axes would copy another size. On the first it copies a 0; later ones fail.
        and all(at_least(entry, 1) for entry in target[1:3])
    )
    permutation = [*range(rank - 2), rank - 1, rank - 2]
    return matches and rewriter.change(node, "Transpose", merge.inputs[:1], {"perm": permutation})


RULES: dict[str, tuple[Rule, ...]] = {
    "Flatten": (_undone, _one_reshape),
    "Reshape": (_undone, _batched_transpose, _one_reshape, _skip_view, _constant_target),
    "Squeeze": (_undone, _one_reshape),
    "Unsqueeze": (_undone, _one_unsqueeze, _one_reshape),
}
