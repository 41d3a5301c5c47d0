"""Splitting regions so that each can become one node without making a cycle.

This simulates running the graph. A region runs when all of its nodes can. When nothing can run, some region
waits for a node that waits for the region; the part of it that is ready then runs as a call of its own.
"""

import collections
from collections.abc import Mapping, Sequence

import onnx_ir as ir

from onnxpass.graph.walking import producers
from onnxpass.modules.regions import Region


def split_cycles(
    nodes: Sequence[ir.Node], owners: Mapping[ir.Node, Region]
) -> dict[Region, list[set[ir.Node]]]:
    """Return the pieces of each region in `owners`, in running order. `nodes` must be sorted."""
    schedule = _Schedule(nodes, owners)
    for node in nodes:
        while schedule.waits[node]:
            blocker = next(
                source
                for source in schedule.sources[node]
                if source not in schedule.done and owners[source] is not owners.get(node)
            )
            schedule.run_what_others_need(owners[blocker])
    return schedule.pieces


class _Schedule:
    """The state of the simulated run.

    Attributes:
        waits: For each node, how many of its producers it still waits for.
        not_ready: For each region, how many of its nodes still wait.
        ready: For each region, the nodes that could run and have not.
        wanted: For each region, the ready nodes that have a consumer outside it.
        pieces: For each region, the sets of nodes that have run together.
    """

    def __init__(self, nodes: Sequence[ir.Node], owners: Mapping[ir.Node, Region]) -> None:
        self.owners = owners
        self.consumers: dict[ir.Node, list[ir.Node]] = {node: [] for node in nodes}
        self.sources = {node: [p for p in producers(node) if p in self.consumers] for node in nodes}
        for node in nodes:
            for source in self.sources[node]:
                self.consumers[source].append(node)
        self.waits = {node: len(sources) for node, sources in self.sources.items()}
        self.done: set[ir.Node] = set()
        self.not_ready = collections.Counter(owners.values())
        self.ready: dict[Region, set[ir.Node]] = {region: set() for region in self.not_ready}
        self.wanted: dict[Region, list[ir.Node]] = {region: [] for region in self.not_ready}
        self.pieces: dict[Region, list[set[ir.Node]]] = {region: [] for region in self.not_ready}
        self.unblocked = [node for node in nodes if not self.waits[node]]
        self._advance()

    def run_what_others_need(self, region: Region) -> None:
        """Run, as one piece, the region's ready nodes that lead to a consumer outside it."""
        ready = self.ready[region]
        pending = self.wanted[region]
        piece = set()
        while pending:
            if (node := pending.pop()) in ready:
                ready.remove(node)
                piece.add(node)
                pending.extend(self.sources[node])
        self._run(region, piece)
        self._advance()

    def _advance(self) -> None:
        """Schedule every node and every whole region whose operands are ready."""
        while self.unblocked:
            node = self.unblocked.pop()
            region = self.owners.get(node)
            if region is None:
                self.done.add(node)
                self._release(self.consumers[node])
                continue
            own = [consumer for consumer in self.consumers[node] if self.owners.get(consumer) is region]
            if len(own) < len(self.consumers[node]):
                self.wanted[region].append(node)
            self._release(own)
            self.ready[region].add(node)
            self.not_ready[region] -= 1
            if not self.not_ready[region]:
                self._run(region, self.ready[region])

    def _run(self, region: Region, piece: set[ir.Node]) -> None:
        self.pieces[region].append(piece)
        self.done |= piece
        self._release([r for node in piece for r in self.consumers[node] if self.owners.get(r) is not region])

    def _release(self, consumers: list[ir.Node]) -> None:
        for consumer in consumers:
            self.waits[consumer] -= 1
            if not self.waits[consumer]:
                self.unblocked.append(consumer)
