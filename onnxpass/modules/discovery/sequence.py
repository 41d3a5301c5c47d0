"""A model's nodes as one sequence of labels, in which repeated layers are repeated substrings.

A label stands for a node's op and form. It ignores names, weights and sizes.
"""

import bisect
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence

import onnx_ir as ir

from onnxpass.errors import InputError
from onnxpass.graph.fingerprints import form_key
from onnxpass.graph.roles import Role, Roles
from onnxpass.graph.walking import dependency_order, nested_nodes, operands, subgraphs
from onnxpass.modules.discovery.ordering import layer_order
from onnxpass.ops.shapes.facts import known
from onnxpass.ops.traits import PERMUTES

# Subgraphs of this many nodes are searched themselves. Smaller ones are part of their node's label.
_LARGE_SUBGRAPH = 32
_MOST_MEASURED = 4
_MOST_SKIPS = 4
# Files differ in which weights get these ops, and equal weights share them, so the sequence leaves them out.
_PREPARES_A_WEIGHT = {*PERMUTES, "Cast", "Concat", "DequantizeLinear", "Expand", "QuantizeLinear", "Slice"}


class NodeSequence:
    """The computing nodes of the main graph and then of each large subgraph, ordered layer by layer.

    Attributes:
        nodes: The node at each position. None stands before and after each graph.
        labels: The label at each position. A node that may not be in a block has a unique one.
        reads: For each position, the positions of its producers.
        consumers: For each position, the positions that read it, in order.
    """

    def __init__(self, model: ir.Model, roles: Roles, is_eligible: Callable[[ir.Node], bool]) -> None:
        self.nodes: list[ir.Node | None] = [None]
        self.labels: list[int] = [-1]
        self.reads: list[list[int]] = [[]]
        self.graphs = [model.graph]
        self._roles = roles
        self._is_eligible = is_eligible
        self._alphabet: dict[Hashable, int] = {}
        self._trees: dict[Hashable, int] = {}
        self._values: dict[ir.Value | None, tuple[int, int]] = {}
        self._operands: dict[ir.Node, tuple[ir.Value | None, ...]] = {}
        for graph in self.graphs:
            self._add_graph(graph)
        self.consumers: list[list[int]] = [[] for _ in self.nodes]
        for position, read in enumerate(self.reads):
            for source in read:
                self.consumers[source].append(position)
        self._spreads = [self._spread(consumers) if len(consumers) > 1 else 0 for consumers in self.consumers]

    def label(self, node: ir.Node) -> int:
        """Return a number that is equal for nodes that could be one node of a shared body."""
        are_small = tuple([self._roles.of(value) in (Role.SIZE, Role.LITERAL) for value in node.inputs])
        return self._alphabet.setdefault((form_key(node), are_small), len(self._alphabet))

    def wiring(self, start: int, stop: int) -> Hashable:
        """Return a key that is equal for stretches with the same labels and the same expression trees."""
        trees: list[int] = []
        for label, node in zip(self.labels[start:stop], self.nodes[start:stop], strict=True):
            read = (
                self._values.get(value, (-1, 0)) for value in (() if node is None else self._operands[node])
            )
            inner = [
                (trees[position - start], index) if position >= start else None for position, index in read
            ]
            trees.append(self._trees.setdefault((label, *inner), len(self._trees)))
        return *self.labels[start:stop], *sorted(trees)

    def last_read(self, position: int, period: int) -> int:
        """Return the position of a node's last consumer within two periods.

        It is the node's own position if no consumer comes within one period, or if several layers read it.
        """
        consumers = self.consumers[position]
        if not consumers or consumers[0] > position + period or 2 * self._spreads[position] > period:
            return position
        return consumers[bisect.bisect_right(consumers, position + 2 * period) - 1]

    def _spread(self, consumers: list[int]) -> int:
        """Return the largest distance between two consumers with the same label."""
        first: dict[int, int] = {}
        return max(position - first.setdefault(self.labels[position], position) for position in consumers)

    def _add_graph(self, graph: ir.Graph) -> None:
        work = self._work_of(graph)
        nodes, sources = self._numbered(graph, work)
        labels = [-1 if node is None else self.label(node) for node in nodes]
        inputs = {number for number, node in enumerate(nodes) if node is None}
        # Each layer may have graph inputs of its own, such as its cache, and these must not split it.
        order = [number for number in layer_order(sources, labels, inputs) if number not in inputs]
        positions = {number: position for position, number in enumerate(order, len(self.nodes))}
        for number, position in positions.items():
            node = known(nodes[number])
            reads = [positions[source] for source in sources[number] if source not in inputs]
            self._append(node, labels[number] if work[node] else -1 - position, reads)
        self._link_inputs(range(len(self.nodes) - len(order), len(self.nodes)))
        self._append(None, -1 - len(self.nodes), [])

    def _append(self, node: ir.Node | None, label: int, reads: list[int]) -> None:
        for index, value in enumerate(() if node is None else node.outputs):
            self._values[value] = len(self.nodes), index
        self.nodes.append(node)
        self.labels.append(label)
        self.reads.append(reads)

    def _numbered(
        self, graph: ir.Graph, work: Mapping[ir.Node, bool]
    ) -> tuple[list[ir.Node | None], list[list[int]]]:
        """Return the nodes in topological order, with None for a graph input, and the indices each reads."""
        producers = _producers_of(graph, work)
        needs = {node: [producers[v] for v in self._operands[node] if v in producers] for node in work}
        for consumer, measured in self._through_sizes(graph, needs):
            needs[consumer] += measured
        ends = [producers[value] for value in graph.outputs if value in producers]
        items = dependency_order([*ends, *work], lambda item: needs.get(item, ()), _cycle)  # type: ignore[arg-type]
        numbers = {item: number for number, item in enumerate(items)}
        nodes = [item if isinstance(item, ir.Node) else None for item in items]
        return nodes, [[] if node is None else [numbers[need] for need in needs[node]] for node in nodes]

    def _link_inputs(self, positions: range) -> None:
        """Make a graph input that skips the first layer live across it, as if a node before had made it."""
        consumers: dict[ir.Value | None, list[int]] = {}
        for position in positions:
            for value in self._operands[known(self.nodes[position])]:
                if value not in self._values and self._roles.of(value) is Role.ACTIVATION:
                    consumers.setdefault(value, []).append(position)
        for first, *others in consumers.values():
            if others and len(others) < _MOST_SKIPS and self.labels[first] != self.labels[others[-1]]:
                self.reads[others[-1]].append(first - 1)

    def _through_sizes(
        self, graph: ir.Graph, needs: Mapping[ir.Node, Sequence[ir.Node | ir.Value]]
    ) -> list[tuple[ir.Node, list[ir.Node]]]:
        """Pair each node with the nodes whose sizes it reads, where one of the two has no other edge."""
        measured: dict[ir.Value | None, list[ir.Node]] = {}
        read = {need for each in needs.values() for need in each}
        found = []
        for node in graph:
            sources = [source for value in node.inputs for source in measured.get(value, ())]
            if node in needs and sources:
                found.append((node, [source for source in sources if not needs[node] or source not in read]))
            elif self._roles.of_node(node) is Role.SIZE:
                sources += [producer for producer in node.predecessors() if producer in needs]
                measured[node.outputs[0]] = list(dict.fromkeys(sources))[:_MOST_MEASURED]
        return found

    def _work_of(self, graph: ir.Graph) -> dict[ir.Node, bool]:
        """Return the nodes that get a label, each with whether it may be in a block.

        Large subgraphs are added to `graphs`, to be searched themselves.
        """
        work: dict[ir.Node, bool] = {}
        for node in graph:
            role = self._roles.of_node(node)
            if role in (Role.SIZE, Role.LITERAL) or node.op_type == "Constant":
                continue
            is_preparing = role is Role.WEIGHT and node.op_type in _PREPARES_A_WEIGHT
            if is_preparing and not any(v is not None and v.producer() in work for v in node.inputs):
                continue
            work[node] = self._is_eligible(node)
            self._operands[node] = tuple(operands(node))
            inner = subgraphs(node)
            if inner and work[node] and sum(1 for top in inner for _ in nested_nodes(top)) >= _LARGE_SUBGRAPH:
                self.graphs += inner
                work[node] = False
        return work


def _producers_of(graph: ir.Graph, nodes: Iterable[ir.Node]) -> dict[ir.Value | None, ir.Node | ir.Value]:
    """Map each output of the nodes to its node, and each graph input to itself."""
    producers: dict[ir.Value | None, ir.Node | ir.Value] = {
        v: v for v in graph.inputs if not v.is_initializer()
    }
    producers.update((value, node) for node in nodes for value in node.outputs)
    return producers


def _cycle(item: ir.Node | ir.Value) -> InputError:
    return InputError(f"the graph has a cycle through {item.name!r}; export the model again")
