"""Telling repeated layers apart, so that a rewrite does not make one of them differ from the rest."""

from collections import Counter
from collections.abc import Hashable

import onnx_ir as ir

from onnxpass.graph.scopes import INDEX, module_of, source_line
from onnxpass.graph.walking import nested_nodes
from onnxpass.ops.shapes.facts import UnknownError
from onnxpass.rewrite.full_rewriter import FullRewriter


def peer_key(node: ir.Node) -> Hashable:
    """What a node has in common with its peers in other layers, or None if it lies in no numbered layer."""
    blanked, indices = INDEX.subn("*", module_of(node) or "")
    return (blanked, node.op_type, source_line(node)) if indices else None


class Peers:
    """Groups the nodes that do the same job in each layer, as a sweep asks about them in order."""

    def __init__(self) -> None:
        self._layer_counts: dict[tuple[ir.Graph, str], Counter[Hashable]] = {}
        self._asked: Counter[Hashable] = Counter()

    def group_of(self, node: ir.Node, root: ir.Graph) -> tuple[Hashable, int]:
        """A key that the node shares with one node of each other layer, and the number of layers."""
        if (role := peer_key(node)) is None:
            return node, 1
        if (root, node.op_type) not in self._layer_counts:
            alike = (n for n in nested_nodes(root) if n.op_type == node.op_type)
            places = {(peer_key(peer), module_of(peer)) for peer in alike}
            self._layer_counts[root, node.op_type] = Counter(role for role, _ in places)
        place = (root, role, module_of(node))
        self._asked[place] += 1  # One line of source can make several nodes.
        return (root, role, self._asked[place]), self._layer_counts[root, node.op_type][role] or 1


def fusable_producer(rewriter: FullRewriter, node: ir.Node, *op_types: str) -> ir.Node:
    """The node that makes this one's first operand. The rule does not apply unless it is one of these ops."""
    first = rewriter.made_by(node.inputs[0], *op_types)
    if first is None or not in_one_layer(first, node):
        raise UnknownError
    return first


def in_one_layer(first: ir.Node, second: ir.Node) -> bool:
    """False if a numbered layer begins or ends between the nodes. The first layer has no such neighbour."""
    paths = [module_of(first), module_of(second)]
    if None in paths or paths[0] == paths[1]:
        return True
    layers = [path[: max((m.end() for m in INDEX.finditer(path)), default=0)] for path in map(str, paths)]
    return layers[0] == layers[1]
