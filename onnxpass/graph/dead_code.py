"""Dead code elimination: nodes and weights that nothing consumes, and functions that nothing calls."""

from collections.abc import Callable, Iterable, Sequence

import onnx_ir as ir

from onnxpass.graph.editing import detach
from onnxpass.graph.purity import Purity
from onnxpass.graph.values import is_needed
from onnxpass.graph.walking import called_functions, captures, is_pinned, nested_nodes, producers, subgraphs
from onnxpass.ops.shapes.facts import known


class Pruner:
    """Removes nodes, and in turn what only they needed.

    Removing one node from a graph costs as much as removing many, so they wait in `removed` until `finish`.
    """

    def __init__(self, may_drop: Callable[[ir.Node], bool]) -> None:
        self._may_drop = may_drop
        self.removed: dict[ir.Node, None] = {}
        # For a node with several outputs, the one that was last found to be needed.
        self._needed_at: dict[ir.Node, int] = {}

    def is_alive(self, value: ir.Value) -> bool:
        """Whether the value is still in a graph, and its producer is not about to be removed."""
        node = value.producer()
        if node is None:
            return value.graph is not None
        return node.graph is not None and node not in self.removed

    def is_dead(self, node: ir.Node) -> bool:
        """Whether the node may be dropped, and none of its outputs is needed."""
        outputs = node.outputs
        if len(outputs) == 1:
            return not is_needed(outputs[0]) and self._may_drop(node)
        # The search goes on where it stopped, or a Split that loses consumers one by one would be quadratic.
        start = self._needed_at.get(node, 0)
        for index in range(start - len(outputs), start):
            if is_needed(outputs[index]):
                self._needed_at[node] = index % len(outputs)
                return False
        return self._may_drop(node)

    def remove(self, node: ir.Node) -> None:
        """Remove the node, and whatever only it needed."""
        self.release(self._unlink(node))

    def release(self, values: Iterable[ir.Value | None]) -> None:
        """Remove those of the values that nothing consumes any more, and whatever only they needed."""
        pending = list(values)
        while pending:
            value = pending.pop()
            if value is None or is_needed(value) or value.is_graph_input() or not self.is_alive(value):
                continue
            if (node := value.producer()) is None:
                del known(value.graph).initializers[value.name or ""]
            elif self.is_dead(node):
                pending.extend(self._unlink(node))

    def finish(self) -> None:
        """Take the removed nodes out of their graphs."""
        by_graph: dict[ir.Graph, list[ir.Node]] = {}
        for node in self.removed:
            by_graph.setdefault(known(node.graph), []).append(node)
        for graph, nodes in by_graph.items():
            graph.remove(nodes)
        self.removed.clear()

    def _unlink(self, node: ir.Node) -> Sequence[ir.Value | None]:
        """Mark the node as removed, and return the values that it consumed."""
        read = (*node.inputs, *captures(node)) if subgraphs(node) else node.inputs
        self.removed[node] = None
        detach([node])
        return read


def remove_dead(roots: Iterable[ir.Graph], purity: Purity, initializers: Iterable[ir.Value] = ()) -> None:
    """Remove the dead nodes under these graphs, except calls, and those of `initializers` that are unused."""
    pruner = Pruner(purity.is_droppable)
    pruner.release(
        [*(value for root in roots for node in nested_nodes(root) for value in node.outputs), *initializers]
    )
    pruner.finish()


def live_nodes(graph: ir.Graph, is_droppable: Callable[[ir.Node], bool] = lambda node: True) -> list[ir.Node]:
    """Return the nodes of a sorted graph that its outputs, or nodes that are not droppable, depend on."""
    needed = {value.producer() for value in graph.outputs}
    live = []
    for node in reversed(graph):
        if node in needed or not is_droppable(node):
            live.append(node)
            needed.update(producers(node))
    return live[::-1]


def remove_uncalled(
    model: ir.Model, called_before: set[ir.OperatorIdentifier], *, pinned_too: bool = False
) -> None:
    """Remove the functions that have lost their last call."""
    while abandoned := (called_before - called_functions(model)) & model.functions.keys():
        called_before = called_before - abandoned
        for identifier in abandoned:
            if pinned_too or not is_pinned(model.functions[identifier]):
                del model.functions[identifier]
