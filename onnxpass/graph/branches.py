"""Replacing an If by one of its branches."""

from collections.abc import Callable, Container

import onnx_ir as ir

from onnxpass.graph.editing import forget_axis_names
from onnxpass.graph.walking import graphs_in


def taken_branch(node: ir.Node, condition: bool) -> ir.Graph | None:
    """Return the branch that an If runs under this condition, or None if it is not a graph that fits."""
    graphs = graphs_in(node.attributes["then_branch" if condition else "else_branch"])
    return graphs[0] if graphs and len(graphs[0].outputs) == len(node.outputs) else None


def hoist_branch(
    node: ir.Node,
    branch: ir.Graph,
    move_weight: Callable[[ir.Value], ir.Value],
    dead: Container[ir.Node] = (),
) -> tuple[list[ir.Node], list[ir.Value]]:
    """Move a branch's nodes in front of its If. Return them, and the values that replace the If's outputs.

    The caller makes the branch's names unique beforehand, and removes the If afterwards.

    Args:
        move_weight: Makes an initializer of the branch available outside it, and returns the value there.
        dead: Nodes to leave behind.
    """
    results = list(branch.outputs)
    nodes = [inner for inner in branch if inner not in dead]
    branch.outputs.clear()
    branch.remove(nodes)
    weights = {weight: move_weight(weight) for weight in list(branch.initializers.values())}
    for inner in nodes:
        for value in inner.outputs:
            forget_axis_names(value)
    node.prepend(nodes)
    return nodes, [weights.get(result, result) for result in results]
