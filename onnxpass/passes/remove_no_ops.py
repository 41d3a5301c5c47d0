"""The `remove-no-ops` pass, for nodes whose output is, bit for bit, one of their operands."""

from collections.abc import Hashable

import numpy as np
import onnx_ir as ir

from onnxpass.framework.base import Pass, Result
from onnxpass.graph.constants import constant_value
from onnxpass.graph.purity import is_random
from onnxpass.graph.values import is_needed
from onnxpass.graph.walking import all_nodes
from onnxpass.ops.shapes.facts import known
from onnxpass.ops.shapes.movement import permutation_of, slices_of
from onnxpass.ops.traits import VIEWS
from onnxpass.rewrite.driver import RewriteReport, RuleStep, run_steps
from onnxpass.rewrite.full_rewriter import FullRewriter
from onnxpass.rewrite.peers import peer_key
from onnxpass.tensors.tiles import SMALL_ELEMENTS

# For each op, its neutral element, and the operand positions in which that is neutral.
_NEUTRAL = {
    "Add": (0, (1, 0)),
    "And": (1, (1, 0)),
    "Div": (1, (1,)),
    "Mul": (1, (1, 0)),
    "Or": (0, (1, 0)),
    "Pow": (1, (1,)),
    "Sub": (0, (1,)),
}


class RemoveNoOps(Pass, built_in=True):
    """Remove identities, and casts, reshapes, slices and arithmetic that provably change nothing.

    Example:
        passes.RemoveNoOps()(model)  # Mul(x, 1) becomes x.
    """

    def call(self, model: ir.Model) -> Result[RewriteReport]:
        return run_steps(model, [NoOps()])


class NoOps(RuleStep):
    """The step that bypasses no-ops. Each rule is named after the case that it removes."""

    name = "remove-no-ops"

    def __init__(self) -> None:
        self.rules = {
            **dict.fromkeys((*VIEWS, "Expand", "Tile"), (_same_shape,)),
            **dict.fromkeys(("Max", "Mean", "Min", "Split", "Sum"), (_one_part,)),
            **dict.fromkeys(_NEUTRAL, (self._neutral_operand,)),
            "Cast": (_same_dtype,),
            "CastLike": (_same_dtype, _cast_to_known_dtype),
            "Concat": (_one_part, _empty_parts),
            "Dropout": (_inference_dropout,),
            "Identity": (_bypass,),
            "Pad": (_zero_pads,),
            "Slice": (_whole_slice,),
            "Transpose": (_identity_permutation,),
            "Where": (_constant_condition,),
        }

    def start_round(self, rewriter: FullRewriter) -> int:
        self._scaling_peers: set[Hashable] | None = None
        return 0

    def _neutral_operand(self, rewriter: FullRewriter, node: ir.Node) -> bool:
        """Remove `x * 1`, `x - 0` and the like, unless the constant adds axes to `x`."""
        neutral, positions = _NEUTRAL[node.op_type]
        for position in positions:
            tensor = rewriter.fact(known(node.inputs[position])).tensor
            if tensor is None or tensor.size != 1 or not _is_neutral(node, tensor, neutral):
                continue
            other = known(node.inputs[1 - position])
            if tensor.shape.rank() > len(rewriter.fact(other).shape or ()):
                return False
            return not self._is_needed_by_peers(rewriter, node) and rewriter.replace(node, [other])
        return False

    def _is_needed_by_peers(self, rewriter: FullRewriter, node: ir.Node) -> bool:
        """Whether the node's counterpart in another layer has an operand that is not neutral.

        Layers that scale by 1, 1/2, 1/3... can share a body only if the first keeps its Mul.
        """
        if (role := peer_key(node)) is None:
            return False
        if self._scaling_peers is None:
            peers = (peer for peer in all_nodes(rewriter.model) if _is_scaling(rewriter, peer))
            self._scaling_peers = set(map(peer_key, peers))
        return role in self._scaling_peers


def _is_neutral(node: ir.Node, tensor: ir.TensorProtocol, neutral: int) -> bool:
    number = tensor.numpy().item()
    if isinstance(number, float) and number == neutral == 0:
        # Adding 0.0 turns -0.0 into 0.0, which a later division would show.
        return bool(np.signbit(number)) == (node.op_type == "Add")
    return bool(number == neutral)


def _is_scaling(rewriter: FullRewriter, node: ir.Node) -> bool:
    """Whether the node is arithmetic with a constant number that is not the op's neutral element."""
    for value in node.inputs if node.op_type in _NEUTRAL else ():
        cast = rewriter.made_by(value, "Cast", "CastLike")
        source = cast.inputs[0] if cast else value
        tensor = None if source is None else constant_value(source)
        if tensor is not None and tensor.size == 1 and tensor.numpy().item() != _NEUTRAL[node.op_type][0]:
            return True
    return False


def _bypass(rewriter: FullRewriter, node: ir.Node) -> bool:
    """Replace the node by its first operand."""
    return rewriter.replace(node, [known(node.inputs[0])])


def _same_shape(rewriter: FullRewriter, node: ir.Node) -> bool:
    is_same = rewriter.operation(node).shape() == rewriter.fact(node.outputs[0]).shape
    return is_same and _bypass(rewriter, node)


def _same_dtype(rewriter: FullRewriter, node: ir.Node) -> bool:
    is_same = known(rewriter.operation(node).dtype()) == rewriter.fact(node.outputs[0]).dtype
    return is_same and _bypass(rewriter, node)


def _cast_to_known_dtype(rewriter: FullRewriter, node: ir.Node) -> bool:
    """Turn a CastLike into a Cast, which no longer needs the second operand."""
    target = known(rewriter.operation(node).dtype(1))
    return rewriter.change(node, "Cast", node.inputs[:1], {**node.attributes, "to": int(target)})


def _identity_permutation(rewriter: FullRewriter, node: ir.Node) -> bool:
    permutation = permutation_of(rewriter.operation(node))
    return list(permutation) == sorted(permutation) and _bypass(rewriter, node)


def _one_part(rewriter: FullRewriter, node: ir.Node) -> bool:
    """Remove a Split with one output, or a Concat, Sum or the like with one input."""
    parts = node.outputs if node.op_type == "Split" else node.inputs
    return len(parts) == 1 and _bypass(rewriter, node)


def _empty_parts(rewriter: FullRewriter, node: ir.Node) -> bool:
    """Drop the operands of a Concat that are empty along its axis."""
    op = rewriter.operation(node)
    axis = op.axis()
    kept = [value for index, value in enumerate(node.inputs) if op.shape(index)[axis:][:1] != (0,)]
    return 0 < len(kept) < len(node.inputs) and rewriter.change(node, "Concat", kept)


def _whole_slice(rewriter: FullRewriter, node: ir.Node) -> bool:
    op = rewriter.operation(node)
    is_whole = all(cut.is_whole(op.shape()[axis]) for axis, cut in slices_of(op).items())
    return is_whole and _bypass(rewriter, node)


def _zero_pads(rewriter: FullRewriter, node: ir.Node) -> bool:
    return not any(known(rewriter.operation(node).ints(1, "pads"))) and _bypass(rewriter, node)


def _inference_dropout(rewriter: FullRewriter, node: ir.Node) -> bool:
    return not is_random(node) and not any(map(is_needed, node.outputs[1:])) and _bypass(rewriter, node)


def _constant_condition(rewriter: FullRewriter, node: ir.Node) -> bool:
    """Replace a Where whose condition is all true or all false, if the chosen operand needs no broadcast."""
    condition = known(rewriter.fact(known(node.inputs[0])).tensor)
    if condition.size > SMALL_ELEMENTS:
        return False
    choices = np.unique(condition.numpy())
    if len(choices) != 1:
        return False
    chosen = known(node.inputs[1 if choices[0] else 2])
    is_whole = known(rewriter.fact(chosen).shape) == rewriter.fact(node.outputs[0]).shape
    return is_whole and rewriter.replace(node, [chosen])
