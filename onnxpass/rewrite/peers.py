"""Finding a node's *peers*, which do the same job in other layers, so that rewrites keep layers alike."""

from collections import Counter
from collections.abc import Hashable

import onnx_ir as ir

from onnxpass.graph.scopes import INDEX, module_of, source_line
from onnxpass.graph.walking import nested_nodes
from onnxpass.ops.shapes.facts import UnknownError
from onnxpass.rewrite.full_rewriter import FullRewriter


def peer_key(node: ir.Node) -> Hashable:
    """Return a key that the node shares with its peers, or None if it lies in no numbered layer."""
    blanked, indices = INDEX.subn("*", module_of(node) or "")
    return (blanked, node.op_type, source_line(node)) if indices else None


class Peers:
    """Groups the nodes that do the same job in each layer, as a sweep asks about them in order."""

    def __init__(self) -> None:
        self._layer_counts: dict[tuple[ir.Graph, str], Counter[Hashable]] = {}
        self._asked: Counter[Hashable] = Counter()

    def group_of(self, node: ir.Node, root: ir.Graph) -> tuple[Hashable, int]:
        """Return a key that the node shares with one node of each other layer, and the number of layers."""
        if (key := peer_key(node)) is None:
            return node, 1
        if (root, node.op_type) not in self._layer_counts:
            alike = (n for n in nested_nodes(root) if n.op_type == node.op_type)
            places = {(peer_key(peer), module_of(peer)) for peer in alike}
            self._layer_counts[root, node.op_type] = Counter(key for key, _ in places)
        place = (root, key, module_of(node))
        self._asked[place] += 1  # One line of source can make several nodes.
        return (root, key, self._asked[place]), self._layer_counts[root, node.op_type][key] or 1


def fusable_producer(rewriter: FullRewriter, node: ir.Node, *op_types: str) -> ir.Node:
    """Return the producer of the node's first input, if it is one of these ops in the same layer.

    Otherwise it raises `UnknownError`, so that the rule does not apply.
    """
    first = rewriter.made_by(node.inputs[0], *op_types)
    if first is None or not in_one_layer(first, node):
        raise UnknownError
    return first


def in_one_layer(first: ir.Node, second: ir.Node) -> bool:
    """Whether no numbered layer begins or ends between the nodes.

    Fusing across such a boundary would make the first layer differ, since it has no layer before it.
    """
    paths = [module_of(first), module_of(second)]
    if None in paths or paths[0] == paths[1]:
        return True
    layers = [path[: max((m.end() for m in INDEX.finditer(path)), default=0)] for path in map(str, paths)]
    return layers[0] == layers[1]
