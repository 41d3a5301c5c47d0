"""Finding a model's repeated blocks from its structure alone."""

from collections.abc import Callable, Iterable, Sequence

import onnx_ir as ir

from onnxpass.graph.roles import Role, Roles
from onnxpass.graph.walking import nested_nodes, operands, subgraphs
from onnxpass.modules.adoption import needs_a_module
from onnxpass.modules.discovery.joining import join_segments
from onnxpass.modules.discovery.segments import LEAST_NODES, SHARE_IF_LIGHT, find_segments, holds_a_product
from onnxpass.modules.discovery.sequence import NodeSequence

_LEAST_SAVED = 4
# A short run of ops can recur by chance, so it must save this share of the model.
_SHORT = 12
_SHARE_IF_SHORT = 0.01

Block = list[ir.Node]


def repeated_structure(
    model: ir.Model, roles: Roles, is_eligible: Callable[[ir.Node], bool]
) -> list[tuple[int, Block]]:
    """Return the repeated blocks among the eligible nodes, in running order, each with its kind's number."""
    sequence = NodeSequence(model, roles, is_eligible)
    kinds: dict[int, dict[int, Block]] = {}
    for start, stop, kind in join_segments(find_segments(sequence), sequence):
        kinds.setdefault(kind, {})[start] = [node for node in sequence.nodes[start:stop] if node is not None]
    if not kinds:
        return []
    blocks = _Blocks(sequence, roles, is_eligible)
    sizes = {kind: len(next(iter(candidates.values()))) for kind, candidates in kinds.items()}
    for kind in sorted(kinds, key=lambda kind: -sizes[kind]):
        blocks.take(kind, kinds[kind])
    blocks.add_sizes_and_constants()
    return [blocks.found[start] for start in sorted(blocks.found)]


def _is_worthwhile(blocks: Sequence[Block], total: int) -> bool:
    """Whether one body for these blocks would save enough, in a model of `total` nodes."""
    inner = [each for node in blocks[0] for graph in subgraphs(node) for each in nested_nodes(graph)]
    size = len(blocks[0]) + len(inner)
    share = _SHARE_IF_SHORT if size < _SHORT else 0
    least = total * (share if any(map(holds_a_product, blocks[0])) else SHARE_IF_LIGHT)
    return size >= LEAST_NODES and (len(blocks) - 1) * size - len(blocks) >= max(least, _LEAST_SAVED)


class _Blocks:
    """The blocks taken so far, each with its kind, by the position in the sequence at which it starts."""

    def __init__(self, sequence: NodeSequence, roles: Roles, is_eligible: Callable[[ir.Node], bool]) -> None:
        self.found: dict[int, tuple[int, Block]] = {}
        self._sequence = sequence
        self._roles = roles
        self._is_eligible = is_eligible
        self._owners: dict[ir.Node, int] = {}
        self._consumers: dict[ir.Node | None, list[ir.Node]] = {}
        for node in (node for graph in sequence.graphs for node in graph):
            for value in operands(node):
                if value is not None:
                    self._consumers.setdefault(value.producer(), []).append(node)

    def take(self, kind: int, blocks: dict[int, Block]) -> None:
        """Take the blocks of one kind that overlap no earlier block, if they save enough."""
        blocks = {start: block for start, block in blocks.items() if self._owners.keys().isdisjoint(block)}
        if blocks and _is_worthwhile(list(blocks.values()), len(self._sequence.nodes)):
            self._owners.update((node, start) for start, block in blocks.items() for node in block)
            self.found.update((start, (kind, block)) for start, block in blocks.items())
            self._add_side_branches(blocks)

    def add_sizes_and_constants(self) -> None:
        """Add to each block the size arithmetic and the Constants that it alone reads."""
        for node in (node for graph in self._sequence.graphs for node in reversed(graph)):
            if not needs_a_module(node, self._roles):
                starts = {self._owners.get(consumer) for consumer in self._consumers.get(node, ())}
                if len(starts) == 1 and (start := starts.pop()) is not None:
                    self._add(node, start)

    def _add_side_branches(self, blocks: dict[int, Block]) -> None:
        """Add to all blocks of one kind the producers that feed only that block, beside its main input.

        That is the preparation of weights, and branches that were ordered early, such as a modulation.
        """
        trunk = {self._sequence.nodes[start - 1] for start in blocks}
        rows = list(zip(*blocks.values(), strict=True))
        for row in rows:
            for index in range(len(row[0].inputs)):
                producers = self._private_producers(zip(blocks, row, strict=True), index)
                is_branch = producers and 2 * len(trunk.intersection(producers)) <= len(row)
                if is_branch and len(set(map(self._sequence.label, producers))) == 1:
                    rows.append(tuple(producers))
                    for start, producer in zip(blocks, producers, strict=True):
                        self._add(producer, start)

    def _private_producers(self, row: Iterable[tuple[int, ir.Node]], index: int) -> list[ir.Node]:
        """Return the producer of each node's input `index` if all serve only that node's block, else []."""
        producers = []
        for start, node in row:
            value = node.inputs[index]
            producer = None if value is None else value.producer()
            if producer is None or not self._serves_only(producer, start):
                return []
            producers.append(producer)
        return producers

    def _serves_only(self, node: ir.Node, start: int) -> bool:
        """Whether the node is free to join a block, and other nodes read nothing but its sizes."""
        if node in self._owners or not needs_a_module(node, self._roles) or not self._is_eligible(node):
            return False
        _, block = self.found[start]
        others = (consumer for consumer in self._consumers[node] if self._owners.get(consumer) != start)
        return node.graph is block[0].graph and all(self._roles.of_node(n) is Role.SIZE for n in others)

    def _add(self, node: ir.Node, start: int) -> None:
        _, block = self.found[start]
        block.append(node)
        self._owners[node] = start
