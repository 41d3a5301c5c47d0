"""Splitting regions so that each can be one node without making a cycle.

This runs the graph in the mind's eye. A region runs when all of it can. When nothing can run, some region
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
    """The pieces of each region in `owners`, in the order in which they run. `nodes` must be sorted."""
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
    def __init__(self, nodes: Sequence[ir.Node], owners: Mapping[ir.Node, Region]) -> None:
        self.owners = owners
        self.readers: dict[ir.Node, list[ir.Node]] = {node: [] for node in nodes}
        self.sources = {node: [p for p in producers(node) if p in self.readers] for node in nodes}
        for node in nodes:
            for source in self.sources[node]:
                self.readers[source].append(node)
        self.waits = {node: len(sources) for node, sources in self.sources.items()}
        self.done: set[ir.Node] = set()
        self.not_ready = collections.Counter(owners.values())
        self.ready: dict[Region, set[ir.Node]] = {region: set() for region in self.not_ready}
        self.wanted: dict[Region, list[ir.Node]] = {region: [] for region in self.not_ready}
        self.pieces: dict[Region, list[set[ir.Node]]] = {region: [] for region in self.not_ready}
        self.unblocked = [node for node in nodes if not self.waits[node]]
        self._advance()

    def run_what_others_need(self, region: Region) -> None:
        ready, pending, piece = self.ready[region], self.wanted[region], set()
        while pending:
            if (node := pending.pop()) in ready:
                ready.remove(node)
                piece.add(node)
                pending.extend(self.sources[node])
        self._run(region, piece)
        self._advance()

    def _advance(self) -> None:
        while self.unblocked:
            node = self.unblocked.pop()
            region = self.owners.get(node)
            if region is None:
                self.done.add(node)
                self._release(self.readers[node])
                continue
            own = [reader for reader in self.readers[node] if self.owners.get(reader) is region]
            if len(own) < len(self.readers[node]):
                self.wanted[region].append(node)
            self._release(own)
            self.ready[region].add(node)
            self.not_ready[region] -= 1
            if not self.not_ready[region]:
                self._run(region, self.ready[region])

    def _run(self, region: Region, piece: set[ir.Node]) -> None:
        self.pieces[region].append(piece)
        self.done |= piece
        self._release([r for node in piece for r in self.readers[node] if self.owners.get(r) is not region])

    def _release(self, readers: list[ir.Node]) -> None:
        for reader in readers:
            self.waits[reader] -= 1
            if not self.waits[reader]:
                self.unblocked.append(reader)
