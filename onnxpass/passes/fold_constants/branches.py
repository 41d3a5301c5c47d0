"""Replacing an If whose condition is known by the branch that runs."""

import onnx_ir as ir

from onnxpass.graph.editing import forget_axis_names
from onnxpass.graph.scopes import PATHS, inherit_origin
from onnxpass.graph.walking import graphs_in
from onnxpass.ops.shapes.facts import known
from onnxpass.rewrite.full_rewriter import FullRewriter


def resolve_branch(rewriter: FullRewriter, node: ir.Node) -> bool:
    condition = rewriter.fact(known(node.inputs[0]))
    if condition.tensor is None or condition.tensor.size != 1:
        return False
    taken = graphs_in(node.attributes["then_branch" if condition.tensor.numpy().item() else "else_branch"])
    if not taken or len(taken[0].outputs) != len(node.outputs):
        return False
    (branch,) = taken
    if not all(rewriter.can_store(node, weight.dtype) for weight in branch.initializers.values()):
        return False
    results = list(branch.outputs)
    is_unique = {value: rewriter.is_name_unique(value) for inner in branch for value in inner.outputs}
    branch.outputs.clear()
    moved = [inner for inner in branch if inner not in rewriter.pruner.removed]
    for inner in moved:
        inner.name = rewriter.fresh_node_name(inner.name or inner.op_type)
    branch.remove(moved)
    moved_weights = {}
    for weight in list(branch.initializers.values()):
        stored = rewriter.constant(weight.const_value, name=weight.name)
        rewriter.rewiring.redirect(weight, stored)
        moved_weights[weight] = stored
    results = [moved_weights.get(result, result) for result in results]
    for inner in moved:
        for value in inner.outputs:
            forget_axis_names(value)
            if value.name and not is_unique[value]:
                value.name = rewriter.fresh_name(value.name)
        if PATHS not in inner.metadata_props and not str(inner.name).startswith("/"):
            inherit_origin(inner, node)
    node.prepend(moved)
    rewriter.added.extend(moved)
    rewriter.replace(node, results)
    rewriter.pruner.release(results)
    return True
