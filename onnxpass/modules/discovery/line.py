"""A model's work as one string, with a letter for each node that ignores names, weights and sizes."""

import bisect
from collections.abc import Callable, Hashable, Mapping, Sequence

import onnx_ir as ir

from onnxpass.errors import InputError
from onnxpass.graph.fingerprints import form_key
from onnxpass.graph.roles import Role, Roles
from onnxpass.graph.walking import dependency_order, nested_nodes, operands, subgraphs
from onnxpass.modules.discovery.ordering import line_up
from onnxpass.ops.shapes.facts import known
from onnxpass.ops.traits import PERMUTES

# Subgraphs of this many nodes are searched themselves. Smaller ones are part of their node's letter.
_LARGE_SUBGRAPH = 32
_MOST_MEASURED = _MOST_SKIPS = 4
# Files differ in which weights get these, and equal weights share them, so they get no letter.
_PREPARES_A_WEIGHT = {*PERMUTES, "Cast", "Concat", "DequantizeLinear", "Expand", "QuantizeLinear", "Slice"}


class Line:
    """The nodes that do the work, of the main graph and then of each large subgraph, lined up.

    Attributes:
        nodes: By place. None stands before and after each graph.
        letters: By place. A node that may not be in a block has one that occurs nowhere else.
        reads: By place, the places of the values that it reads.
        readers: By place, the places that read it, in order.
    """

    def __init__(self, model: ir.Model, roles: Roles, is_open: Callable[[ir.Node], bool]) -> None:
        self.nodes: list[ir.Node | None] = [None]
        self.letters: list[int] = [-1]
        self.reads: list[list[int]] = [[]]
        self.graphs = [model.graph]
        self._roles, self._is_open = roles, is_open
        self._alphabet: dict[Hashable, int] = {}
        self._trees: dict[Hashable, int] = {}
        self._values: dict[ir.Value | None, tuple[int, int]] = {}
        self._operands: dict[ir.Node, tuple[ir.Value | None, ...]] = {}
        for graph in self.graphs:
            self._add_graph(graph)
        self.readers: list[list[int]] = [[] for _ in self.nodes]
        for place, read in enumerate(self.reads):
            for source in read:
                self.readers[source].append(place)
        self._spreads = [self._spread(readers) if len(readers) > 1 else 0 for readers in self.readers]

    def letter(self, node: ir.Node) -> int:
        """Equal for nodes that could be one node of a body."""
        are_small = tuple([self._roles.of(value) in (Role.SIZE, Role.LITERAL) for value in node.inputs])
        return self._alphabet.setdefault((form_key(node), are_small), len(self._alphabet))

    def wiring(self, start: int, stop: int) -> Hashable:
        """Equal for stretches with equal letters that compute the same expressions, in whichever order."""
        trees: list[int] = []
        for letter, node in zip(self.letters[start:stop], self.nodes[start:stop], strict=True):
            read = (
                self._values.get(value, (-1, 0)) for value in (() if node is None else self._operands[node])
            )
            inner = [(trees[place - start], index) if place >= start else None for place, index in read]
            trees.append(self._trees.setdefault((letter, *inner), len(self._trees)))
        return *self.letters[start:stop], *sorted(trees)

    def last_read(self, place: int, period: int) -> int:
        """Its last reader within two periods. Itself if none comes within one, or if layers share it."""
        readers = self.readers[place]
        if not readers or readers[0] > place + period or 2 * self._spreads[place] > period:
            return place
        return readers[bisect.bisect_right(readers, place + 2 * period) - 1]

    def _spread(self, readers: list[int]) -> int:
        """How far apart two readers with one letter are, at most."""
        first: dict[int, int] = {}
        return max(place - first.setdefault(self.letters[place], place) for place in readers)

    def _add_graph(self, graph: ir.Graph) -> None:
        work = self._work_of(graph)
        makers: dict[ir.Value | None, ir.Node | ir.Value] = {
            v: v for v in graph.inputs if not v.is_initializer()
        }
        makers.update((value, node) for node in work for value in node.outputs)
        needs = {node: [makers[v] for v in self._operands[node] if v in makers] for node in work}
        for reader, measured in self._through_sizes(graph, needs):
            needs[reader] += measured
        ends = [makers[value] for value in graph.outputs if value in makers]
        items = dependency_order([*ends, *work], lambda item: needs.get(item, ()), _cycle)  # type: ignore[arg-type]
        numbers = {item: number for number, item in enumerate(items)}
        nodes = [item if isinstance(item, ir.Node) else None for item in items]
        sources = [[] if node is None else [numbers[need] for need in needs[node]] for node in nodes]
        letters = [-1 if node is None else self.letter(node) for node in nodes]
        inputs = {number for number, node in enumerate(nodes) if node is None}

        # Each layer may have inputs of its own, such as its cache, and these must not part it.
        order = [number for number in line_up(sources, letters, inputs) if number not in inputs]
        places = {number: place for place, number in enumerate(order, len(self.nodes))}
        for number, place in places.items():
            self.nodes.append(node := known(nodes[number]))
            self.letters.append(letters[number] if work[node] else -1 - place)
            self.reads.append([places[source] for source in sources[number] if source not in inputs])
            for index, value in enumerate(node.outputs):
                self._values[value] = place, index
        self._link_inputs(range(len(self.nodes) - len(order), len(self.nodes)))
        self.nodes.append(None)
        self.letters.append(-len(self.nodes))
        self.reads.append([])

    def _link_inputs(self, places: range) -> None:
        """Let an input that skips the first layer be live across it, as if the place before had made it."""
        readers: dict[ir.Value | None, list[int]] = {}
        for place in places:
            for value in self._operands[known(self.nodes[place])]:
                if value not in self._values and self._roles.of(value) is Role.ACTIVATION:
                    readers.setdefault(value, []).append(place)
        for first, *others in readers.values():
            if others and len(others) < _MOST_SKIPS and self.letters[first] != self.letters[others[-1]]:
                self.reads[others[-1]].append(first - 1)

    def _through_sizes(
        self, graph: ir.Graph, needs: Mapping[ir.Node, Sequence[ir.Node | ir.Value]]
    ) -> list[tuple[ir.Node, list[ir.Node]]]:
        """The nodes that each one reads the sizes of, where one of the two would else hang loose."""
        measured: dict[ir.Value | None, list[ir.Node]] = {}
        read = {need for each in needs.values() for need in each}
        found = []
        for node in graph:
            sources = [source for value in node.inputs for source in measured.get(value, ())]
            if node in needs and sources:
                found.append((node, [source for source in sources if not needs[node] or source not in read]))
            elif self._roles.of_node(node) is Role.SIZE:
                sources += [maker for maker in node.predecessors() if maker in needs]
                measured[node.outputs[0]] = list(dict.fromkeys(sources))[:_MOST_MEASURED]
        return found

    def _work_of(self, graph: ir.Graph) -> dict[ir.Node, bool]:
        """The nodes that get a letter, each with whether it may be in a block."""
        work: dict[ir.Node, bool] = {}
        for node in graph:
            role = self._roles.of_node(node)
            if role in (Role.SIZE, Role.LITERAL) or node.op_type == "Constant":
                continue
            is_preparing = role is Role.WEIGHT and node.op_type in _PREPARES_A_WEIGHT
            if is_preparing and not any(v is not None and v.producer() in work for v in node.inputs):
                continue
            work[node], self._operands[node] = self._is_open(node), tuple(operands(node))
            inner = subgraphs(node)
            if inner and work[node] and sum(1 for top in inner for _ in nested_nodes(top)) >= _LARGE_SUBGRAPH:
                self.graphs += inner
                work[node] = False
        return work


def _cycle(item: ir.Node | ir.Value) -> InputError:
    return InputError(f"the graph has a cycle through {item.name!r}; export the model again")
