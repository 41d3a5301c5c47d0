"""Replacing an If whose condition is known by the branch that runs."""

import onnx_ir as ir

from onnxpass.graph.branches import hoist_branch, taken_branch
from onnxpass.graph.scopes import PATHS, inherit_origin
from onnxpass.ops.shapes.facts import known
from onnxpass.rewrite.full_rewriter import FullRewriter


def resolve_branch(rewriter: FullRewriter, node: ir.Node) -> bool:
    """Move the taken branch's nodes out of the If and remove it. Return False if the branch is unknown."""
    condition = rewriter.fact(known(node.inputs[0]))
    if condition.tensor is None or condition.tensor.size != 1:
        return False
    branch = taken_branch(node, bool(condition.tensor.numpy().item()))
    if branch is None or not all(rewriter.can_store(node, w.dtype) for w in branch.initializers.values()):
        return False

    def move_weight(weight: ir.Value) -> ir.Value:
        stored = rewriter.constant(weight.const_value, name=weight.name)
        rewriter.rewiring.redirect(weight, stored)
        return stored

    for inner in branch:
        if inner not in rewriter.pruner.removed:
            _prepare_to_move(rewriter, inner, node)
    moved, results = hoist_branch(node, branch, move_weight, dead=rewriter.pruner.removed)
    rewriter.added.extend(moved)
    rewriter.replace(node, results)
    rewriter.pruner.release(results)
    return True


def _prepare_to_move(rewriter: FullRewriter, inner: ir.Node, branching: ir.Node) -> None:
    """Give a branch's node names that are unique outside it, and the If's scope if it has none."""
    inner.name = rewriter.fresh_node_name(inner.name or inner.op_type)
    for value in inner.outputs:
        if value.name and not rewriter.is_name_unique(value):
            value.name = rewriter.fresh_name(value.name)
    if PATHS not in inner.metadata_props and not inner.name.startswith("/"):
        inherit_origin(inner, branching)
