"""Remove nodes whose output is, bit for bit, one of their operands."""

from collections.abc import Hashable

import numpy as np
import onnx_ir as ir

from onnxpass.framework.base import Pass, Result
from onnxpass.graph.constants import constant_value
from onnxpass.graph.purity import is_random
from onnxpass.graph.values import is_needed
from onnxpass.graph.walking import all_nodes
from onnxpass.ops.shapes.facts import known
from onnxpass.ops.shapes.movement import cuts_of, permutation_of
from onnxpass.ops.traits import VIEWS
from onnxpass.rewrite.driver import RewriteReport, RuleStep, run_steps
from onnxpass.rewrite.full_rewriter import FullRewriter
from onnxpass.rewrite.peers import role_of
from onnxpass.tensors.tiles import SMALL_ELEMENTS

# For each op, the operand that changes nothing, and the positions in which it may stand.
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
    """Remove identities, and casts, reshapes, slices and arithmetic that provably change nothing."""

    def call(self, model: ir.Model) -> Result[RewriteReport]:
        return run_steps(model, [NoOps()])


class NoOps(RuleStep):
    name = "remove-no-ops"

    def __init__(self) -> None:
        self.rules = {
            **dict.fromkeys((*VIEWS, "Expand", "Tile"), (_same_shape,)),
            **dict.fromkeys(("Max", "Mean", "Min", "Split", "Sum"), (_one_part,)),
            **dict.fromkeys(_NEUTRAL, (self._neutral_operand,)),
            "Cast": (_same_type,),
            "CastLike": (_same_type, _cast_to_known_type),
            "Concat": (_one_part, _empty_parts),
            "Dropout": (_inference_dropout,),
            "Identity": (_bypass,),
            "Pad": (_zero_pads,),
            "Slice": (_whole_slice,),
            "Transpose": (_same_order,),
            "Where": (_one_sided_choice,),
        }

    def start_round(self, rewriter: FullRewriter) -> int:
        self._active_roles: set[Hashable] | None = None
        return 0

    def _neutral_operand(self, rewriter: FullRewriter, node: ir.Node) -> bool:
        neutral, positions = _NEUTRAL[node.op_type]
        for position in positions:
            tensor = rewriter.fact(known(node.inputs[position])).tensor
            if tensor is None or tensor.size != 1 or not _is_neutral(node, tensor, neutral):
                continue
            other = known(node.inputs[1 - position])
            if tensor.shape.rank() > len(rewriter.fact(other).shape or ()):
                return False
            return not self._matters_to_peers(rewriter, node) and rewriter.replace(node, [other])
        return False

    def _matters_to_peers(self, rewriter: FullRewriter, node: ir.Node) -> bool:
        """Layers that scale by 1, 1/2, 1/3... can share a body only if the first keeps its Mul."""
        if (role := role_of(node)) is None:
            return False
        if self._active_roles is None:
            peers = (peer for peer in all_nodes(rewriter.model) if _is_scaling(rewriter, peer))
            self._active_roles = set(map(role_of, peers))
        return role in self._active_roles


def _is_neutral(node: ir.Node, tensor: ir.TensorProtocol, neutral: int) -> bool:
    number = tensor.numpy().item()
    if isinstance(number, float) and number == neutral == 0:
        # Adding 0.0 turns -0.0 into 0.0, which a later division would show.
        return bool(np.signbit(number)) == (node.op_type == "Add")
    return bool(number == neutral)


def _is_scaling(rewriter: FullRewriter, node: ir.Node) -> bool:
    """Whether the node is arithmetic with one number that does change the other operand."""
    for value in node.inputs if node.op_type in _NEUTRAL else ():
        cast = rewriter.made_by(value, "Cast", "CastLike")
        source = cast.inputs[0] if cast else value
        tensor = None if source is None else constant_value(source)
        if tensor is not None and tensor.size == 1 and tensor.numpy().item() != _NEUTRAL[node.op_type][0]:
            return True
    return False


def _bypass(rewriter: FullRewriter, node: ir.Node) -> bool:
    return rewriter.replace(node, [known(node.inputs[0])])


def _same_shape(rewriter: FullRewriter, node: ir.Node) -> bool:
    is_same = rewriter.operation(node).shape() == rewriter.fact(node.outputs[0]).shape
    return is_same and _bypass(rewriter, node)


def _same_type(rewriter: FullRewriter, node: ir.Node) -> bool:
    is_same = known(rewriter.operation(node).dtype()) == rewriter.fact(node.outputs[0]).dtype
    return is_same and _bypass(rewriter, node)


def _cast_to_known_type(rewriter: FullRewriter, node: ir.Node) -> bool:
    target = known(rewriter.operation(node).dtype(1))
    return rewriter.change(node, "Cast", node.inputs[:1], {**node.attributes, "to": int(target)})


def _same_order(rewriter: FullRewriter, node: ir.Node) -> bool:
    permutation = permutation_of(rewriter.operation(node))
    return list(permutation) == sorted(permutation) and _bypass(rewriter, node)


def _one_part(rewriter: FullRewriter, node: ir.Node) -> bool:
    parts = node.outputs if node.op_type == "Split" else node.inputs
    return len(parts) == 1 and _bypass(rewriter, node)


def _empty_parts(rewriter: FullRewriter, node: ir.Node) -> bool:
    op = rewriter.operation(node)
    axis = op.axis()
    kept = [value for index, value in enumerate(node.inputs) if op.shape(index)[axis:][:1] != (0,)]
    return 0 < len(kept) < len(node.inputs) and rewriter.change(node, "Concat", kept)


def _whole_slice(rewriter: FullRewriter, node: ir.Node) -> bool:
    op = rewriter.operation(node)
    is_whole = all(cut.is_whole(op.shape()[axis]) for axis, cut in cuts_of(op).items())
    return is_whole and _bypass(rewriter, node)


def _zero_pads(rewriter: FullRewriter, node: ir.Node) -> bool:
    return not any(known(rewriter.operation(node).ints(1, "pads"))) and _bypass(rewriter, node)


def _inference_dropout(rewriter: FullRewriter, node: ir.Node) -> bool:
    return not is_random(node) and not any(map(is_needed, node.outputs[1:])) and _bypass(rewriter, node)


def _one_sided_choice(rewriter: FullRewriter, node: ir.Node) -> bool:
    condition = known(rewriter.fact(known(node.inputs[0])).tensor)
    if condition.size > SMALL_ELEMENTS or len(choices := np.unique(condition.numpy())) != 1:
        return False
    chosen = known(node.inputs[1 if choices[0] else 2])
    is_whole = known(rewriter.fact(chosen).shape) == rewriter.fact(node.outputs[0]).shape
    return is_whole and rewriter.replace(node, [chosen])
