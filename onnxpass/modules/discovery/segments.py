"""Covering the node sequence with segments that repeat, such as a layer's attention and its MLP.

A repeat of labels starts and ends anywhere. It is cut where the fewest values are live, which is between two
residual connections, and its ragged ends are dropped. A later repeat may not take what an earlier one took.

    labels    add  norm attend add  norm matmul add  norm
    live         1     2      2   1     2      2   1     2
    segments      [norm attend add][norm matmul add]
"""

import collections
import itertools
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import onnx_ir as ir

from onnxpass.graph.walking import subgraphs
from onnxpass.modules.discovery.sequence import NodeSequence
from onnxpass.modules.discovery.substrings import Repeat, maximal_repeats
from onnxpass.ops.traits import is_product

LEAST_NODES = 3
# A run of ops without a product can recur by chance, so it must save this share of the model.
SHARE_IF_LIGHT = 0.05
# Shorter runs, such as a convolution with its norm and activation, also stand in rows inside a layer.
_LEAST_STACKED = 16
_VOTERS = 5


class Segment(NamedTuple):
    """A stretch of the sequence. Those of one kind can share a body."""

    start: int
    stop: int
    kind: int


def find_segments(sequence: NodeSequence) -> list[Segment]:
    """Return disjoint segments that repeat, in the order of the sequence."""
    # For each position, how many matrix products and convolutions come before it.
    products = [0, *itertools.accumulate(n is not None and holds_a_product(n) for n in sequence.nodes)]
    repeats = (
        repeat
        for repeat in maximal_repeats(sequence.labels, LEAST_NODES)
        if products[repeat.starts[0]] < products[repeat.starts[0] + repeat.length]
        or len(repeat.starts) * repeat.length >= SHARE_IF_LIGHT * len(sequence.nodes)
    )
    stops = _cover(sorted(repeats, key=lambda repeat: _priority(repeat, sequence)), sequence, products)
    for segment, tail in _light_tails(_with_kinds(stops, sequence), products):
        stops[segment.start] = stops.pop(tail.start)
    return _with_kinds(stops, sequence)


def _cover(repeats: Sequence[Repeat], sequence: NodeSequence, products: Sequence[int]) -> dict[int, int]:
    """Cut each repeat in turn, and take the pieces that are still free. Return each piece's stop by start."""
    is_taken = bytearray(len(sequence.nodes))
    stops: dict[int, int] = {}
    for repeat in repeats:
        starts, length, _ = repeat
        if all(is_taken.find(bytes(2), start, start + length) < 0 for start in starts):
            continue  # No two free positions in a row.
        for begin, end in itertools.pairwise(_cuts(repeat, sequence, products)):
            free = [start for start in starts if is_taken.find(1, start + begin, start + end) < 0]
            if len(free) > 1 or any(stops.get(start + begin) == start + end for start in starts):
                for start in free:
                    stops[start + begin] = start + end
                    is_taken[start + begin : start + end] = b"\1" * (end - begin)
    return stops


def _light_tails(segments: Sequence[Segment], products: Sequence[int]) -> list[tuple[Segment, Segment]]:
    """Pair each segment with the next one, if that has no product and follows all of its kind.

    Such a tail is a norm or an activation that stands alone.
    """
    counts = collections.Counter(segment.kind for segment in segments)
    tails = [
        (a, b)
        for a, b in itertools.pairwise(segments)
        if a.stop == b.start and products[a.start] < products[b.start] == products[b.stop]
    ]
    pairs = collections.Counter((a.kind, b.kind) for a, b in tails)
    return [(a, b) for a, b in tails if pairs[a.kind, b.kind] == counts[a.kind]]


def holds_a_product(node: ir.Node) -> bool:
    """Whether the node is a matrix product or a convolution, or has one in a subgraph."""
    return is_product(node) or any(holds_a_product(inner) for graph in subgraphs(node) for inner in graph)


def _with_kinds(stops: dict[int, int], sequence: NodeSequence) -> list[Segment]:
    """Make a segment of each start and stop. Those with equal wiring get the same kind."""
    kinds: dict[Hashable, int] = {}
    spans = sorted(stops.items())
    return [Segment(*span, kinds.setdefault(sequence.wiring(*span), len(kinds))) for span in spans]


def _priority(repeat: Repeat, sequence: NodeSequence) -> tuple[int, int]:
    """Return the sort key of a repeat: stacks of layers first, then the longest.

    Otherwise two equal stacks would be taken for two blocks.
    """
    starts, length, gap = repeat
    is_stack = _LEAST_STACKED <= gap <= length and any(
        third - first == 2 * gap
        and any(first <= p < first + gap for read in sequence.reads[first + gap : third] for p in read)
        for first, third in zip(starts, starts[2:], strict=False)
    )
    return -(len(starts) - 1) * gap if is_stack else 0, -min(length, gap)


def _cuts(repeat: Repeat, sequence: NodeSequence, products: Sequence[int]) -> list[int]:
    """Return the offsets within a repeat at which segments begin and end."""
    # The first and the last of a stack have other neighbours than the rest, so several occurrences vote.
    start = repeat.starts[0]
    period = min(repeat.gap, 3 * repeat.length)
    voters = repeat.starts[max(len(repeat.starts) - _VOTERS, 0) // 2 :][:_VOTERS]
    counts = (_count_live(sequence, voter, repeat.length, period) for voter in voters)
    live = [sorted(votes)[len(votes) // 2] for votes in zip(*counts, strict=True)]
    fewest = max(min(live), 1)
    narrow = [offset for offset, count in enumerate(live) if count <= fewest]
    heavy = [(a, b) for a, b in itertools.pairwise(narrow) if products[start + b] > products[start + a]]
    openings = {a for a, _ in heavy}
    spans = []
    last = 0
    for begin in narrow:
        while last + 1 < len(narrow) and narrow[last + 1] <= begin + repeat.gap:
            last += 1
        spans.append((begin, narrow[last]))
    begin, end = max(spans, key=lambda s: (s[1] - s[0] == repeat.gap, s[0] in openings, s[1] - s[0]))
    if end - begin < LEAST_NODES:
        return [0]
    return sorted({begin, end, *(offset for piece in heavy for offset in piece if begin < offset < end)})


def _count_live(sequence: NodeSequence, start: int, length: int, period: int) -> list[int]:
    """Count, for each offset from `start`, the nodes before it that are read after it.

    A read from over two periods away, such as a U-Net's skip connection, does not count, nor does a mask.
    """
    changes = [0] * (length + 2)
    for position in range(max(start - 2 * period, 0), start + length):
        if (last := sequence.last_read(position, period)) >= max(start, position + 1):
            changes[max(position + 1 - start, 0)] += 1
            changes[min(last - start, length) + 1] -= 1
    return list(itertools.accumulate(changes))[:-1]
