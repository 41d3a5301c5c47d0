"""Joining neighbouring segments into layers, as byte pair encoding joins letters into words.

    segments   local mlp  global mlp  local mlp  global mlp
    layers    [local mlp][global mlp][local mlp][global mlp]

Two kinds of segment are joined if few nodes are then stored twice, and neither is a whole layer already.
"""

import collections
import itertools
from collections.abc import Iterator
from typing import NamedTuple

from onnxpass.modules.discovery.segments import Segment
from onnxpass.modules.discovery.sequence import NodeSequence

# The fewest nodes of a whole layer: with a node that joins two values, and without.
_LEAST_RESIDUAL = 4
_LEAST_CHAIN = 6


class _SegmentKind(NamedTuple):
    """What equal segments have in common. `first` and `last` are the original kinds at its two ends."""

    size: int
    first: int
    last: int
    can_be_a_layer: bool = True


def join_segments(segments: list[Segment], sequence: NodeSequence) -> list[Segment]:
    """Join adjacent segments, round by round, into layers. Segments that occur only once are dropped."""
    counts = collections.Counter(segment.kind for segment in segments)
    segments = [segment for segment in segments if counts[segment.kind] > 1]
    kinds = {
        kind: _SegmentKind(stop - start, kind, kind, _can_be_a_layer(sequence.reads[start:stop]))
        for start, stop, kind in segments
    }
    links = {b.start for a, b in itertools.pairwise(segments) if _feeds(a, b, sequence)}
    closers = _kinds_that_end_stacks(segments, links)
    numbers = itertools.count(len(counts))
    while joins := {pair: next(numbers) for pair in _pairs_to_join(segments, links, kinds, closers)}:
        for (left, right), kind in joins.items():
            kinds[kind] = _SegmentKind(
                kinds[left].size + kinds[right].size, kinds[left].first, kinds[right].last
            )
        segments = _apply_joins(segments, links, joins)
    return segments


def _kinds_that_end_stacks(segments: list[Segment], links: set[int]) -> set[int]:
    """Return the kinds that end a run of linked segments more often than they begin one."""
    begins = collections.Counter(segment.kind for segment in segments if segment.start not in links)
    ends = collections.Counter(segment.kind for segment in segments if segment.stop not in links)
    return set(ends - begins)


def _apply_joins(
    segments: list[Segment], links: set[int], joins: dict[tuple[int, int], int]
) -> list[Segment]:
    joined = segments[:1]
    for segment in segments[1:]:
        pair = joined[-1].kind, segment.kind
        if segment.start in links and pair in joins:
            joined[-1] = Segment(joined[-1].start, segment.stop, joins[pair])
        else:
            joined.append(segment)
    return joined


def _can_be_a_layer(reads: list[list[int]]) -> bool:
    """Whether a segment is long enough for a whole layer, unlike a convolution with its activation."""
    return len(reads) >= (_LEAST_RESIDUAL if any(read[1:] for read in reads) else _LEAST_CHAIN)


def _feeds(first: Segment, second: Segment, sequence: NodeSequence) -> bool:
    """Whether `second` directly follows `first`, and reads one of its values."""
    sources = (source for read in sequence.reads[second.start : second.stop] for source in read)
    return first.stop == second.start and any(first.start <= source < first.stop for source in sources)


def _pairs_to_join(
    segments: list[Segment], links: set[int], kinds: dict[int, _SegmentKind], closers: set[int]
) -> Iterator[tuple[int, int]]:
    """Choose disjoint pairs of adjacent segment kinds to merge in this round.

    `links` are the starts of the segments that the one before feeds. A kind in `closers` ends a stack of
    layers, so it is joined to its right neighbour only when nothing else is left.
    """
    counts = collections.Counter(segment.kind for segment in segments)
    pairs = _joinable_pairs(segments, links, kinds)
    early, late = [], []
    for (a, b), count in pairs.items():
        stored_twice = sum(kinds[kind].size for kind in (a, b) if counts[kind] > count)
        is_cheap = stored_twice <= max(count, (kinds[a].size + kinds[b].size) / 2)
        is_nearly_always = count > 2 and counts[a] + counts[b] <= 2 * count + 1
        if kinds[a].last not in closers and (is_cheap or is_nearly_always):
            early.append((a, b))
        elif stored_twice <= count:
            late.append((a, b))
    used: set[int] = set()
    for pair in sorted(early or late, key=lambda pair: -pairs[pair]):
        if used.isdisjoint(pair):
            used.update(pair)
            yield pair


def _joinable_pairs(
    segments: list[Segment], links: set[int], kinds: dict[int, _SegmentKind]
) -> dict[tuple[int, int], int]:
    """Count the pairs of adjacent kinds that recur, except those with a whole layer in them."""
    pairs = collections.Counter((a.kind, b.kind) for a, b in itertools.pairwise(segments) if b.start in links)
    layers = {a for (a, b) in pairs if a == b and kinds[a].can_be_a_layer}
    return {
        (a, b): count
        for (a, b), count in pairs.items()
        if count > 1 and a != b and layers.isdisjoint((a, b)) and not _are_two_layers(a, b, kinds)
    }


def _are_two_layers(a: int, b: int, kinds: dict[int, _SegmentKind]) -> bool:
    """Whether two kinds begin or end with the same long segment, as two variants of a layer do."""
    ends = (kinds[a].first, kinds[b].first), (kinds[a].last, kinds[b].last)
    return any(left == right and kinds[left].can_be_a_layer for left, right in ends)
