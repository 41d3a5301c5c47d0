"""Covering the line with segments that repeat, such as a layer's attention and its feed-forward part.

A repeat of letters starts and ends anywhere. It is cut where the fewest values are live, which is between two
residual connections, and its ragged ends are dropped. What a repeat has taken, no later one may.

    letters   add  norm attend add  norm matmul add  norm
    live         1     2      2   1     2      2   1     2
    segments      [norm attend add][norm matmul add]
"""

import collections
import itertools
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import onnx_ir as ir

from onnxpass.graph.walking import subgraphs
from onnxpass.modules.discovery.line import Line
from onnxpass.modules.discovery.substrings import Repeat, maximal_repeats
from onnxpass.ops.traits import is_product

LEAST_NODES = 3
# A run of ops without a product can recur by chance, so it must save this share of the model.
SHARE_IF_LIGHT = 0.05
# Shorter runs, such as a convolution with its norm and activation, also stand in rows inside a layer.
_LEAST_STACKED = 16
_VOTERS = 5


class Segment(NamedTuple):
    """A stretch of the line. Those of one kind can share a body."""

    start: int
    stop: int
    kind: int


def find_segments(line: Line) -> list[Segment]:
    """In the order of the line."""
    products = [0, *itertools.accumulate(node is not None and holds_a_product(node) for node in line.nodes)]
    is_taken, stops = bytearray(len(line.nodes)), dict[int, int]()
    repeats = (
        repeat
        for repeat in maximal_repeats(line.letters, LEAST_NODES)
        if products[repeat.starts[0]] < products[repeat.starts[0] + repeat.length]
        or len(repeat.starts) * repeat.length >= SHARE_IF_LIGHT * len(line.nodes)
    )
    for repeat in sorted(repeats, key=lambda repeat: _priority(repeat, line)):
        starts, length, _ = repeat
        if all(is_taken.find(bytes(2), start, start + length) < 0 for start in starts):
            continue
        for begin, end in itertools.pairwise(_cuts(repeat, line, products)):
            free = [start for start in starts if is_taken.find(1, start + begin, start + end) < 0]
            if len(free) > 1 or any(stops.get(start + begin) == start + end for start in starts):
                for start in free:
                    stops[start + begin], is_taken[start + begin : start + end] = (
                        start + end,
                        b"\1" * (end - begin),
                    )

    segments = _with_kinds(sorted(stops.items()), line)
    # A norm or an activation that stands alone joins the segment before it, if all of that kind have it.
    counts = collections.Counter(segment.kind for segment in segments)
    tails = [
        (a, b)
        for a, b in itertools.pairwise(segments)
        if a.stop == b.start and products[a.start] < products[b.start] == products[b.stop]
    ]
    pairs = collections.Counter((a.kind, b.kind) for a, b in tails)
    for a, b in tails:
        if pairs[a.kind, b.kind] == counts[a.kind]:
            stops[a.start] = stops.pop(b.start)
    return _with_kinds(sorted(stops.items()), line)


def holds_a_product(node: ir.Node) -> bool:
    return is_product(node) or any(holds_a_product(inner) for graph in subgraphs(node) for inner in graph)


def _with_kinds(spans: Sequence[tuple[int, int]], line: Line) -> list[Segment]:
    kinds: dict[Hashable, int] = {}
    return [Segment(*span, kinds.setdefault(line.wiring(*span), len(kinds))) for span in spans]


def _priority(repeat: Repeat, line: Line) -> tuple[int, int]:
    """Stacks of layers go first, lest two equal stacks be taken for two blocks. Then the longest."""
    starts, length, gap = repeat
    is_stack = _LEAST_STACKED <= gap <= length and any(
        third - first == 2 * gap
        and any(first <= p < first + gap for read in line.reads[first + gap : third] for p in read)
        for first, third in zip(starts, starts[2:], strict=False)
    )
    return -(len(starts) - 1) * gap if is_stack else 0, -min(length, gap)


def _cuts(repeat: Repeat, line: Line, products: Sequence[int]) -> list[int]:
    """The offsets at which segments begin and end, in each occurrence."""
    # The first and the last of a stack have other neighbours than the rest, so several occurrences vote.
    start, period = repeat.starts[0], min(repeat.gap, 3 * repeat.length)
    voters = repeat.starts[max(len(repeat.starts) - _VOTERS, 0) // 2 :][:_VOTERS]
    counts = (_count_live(line, voter, repeat.length, period) for voter in voters)
    live = [sorted(votes)[len(votes) // 2] for votes in zip(*counts, strict=True)]
    fewest = max(min(live), 1)
    narrow = [offset for offset, count in enumerate(live) if count <= fewest]
    heavy = [(a, b) for a, b in itertools.pairwise(narrow) if products[start + b] > products[start + a]]
    openings = {a for a, _ in heavy}
    spans, last = [], 0
    for begin in narrow:
        while last + 1 < len(narrow) and narrow[last + 1] <= begin + repeat.gap:
            last += 1
        spans.append((begin, narrow[last]))
    begin, end = max(spans, key=lambda s: (s[1] - s[0] == repeat.gap, s[0] in openings, s[1] - s[0]))
    if end - begin < LEAST_NODES:
        return [0]
    return sorted({begin, end, *(offset for piece in heavy for offset in piece if begin < offset < end)})


def _count_live(line: Line, start: int, length: int, period: int) -> list[int]:
    """For each offset, how many nodes before it are read after it.

    A read from over two periods away, such as a U-Net's skip connection, does not count, nor does a mask.
    """
    changes = [0] * (length + 2)
    for place in range(max(start - 2 * period, 0), start + length):
        if (last := line.last_read(place, period)) >= max(start, place + 1):
            changes[max(place + 1 - start, 0)] += 1
            changes[min(last - start, length) + 1] -= 1
    return list(itertools.accumulate(changes))[:-1]
