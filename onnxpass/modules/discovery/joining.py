"""Joining neighbouring segments into layers, as byte pair encoding joins letters into words.

    segments   local mlp  global mlp  local mlp  global mlp
    layers    [local mlp][global mlp][local mlp][global mlp]

A pair of kinds is joined if that stores little twice, and unless each is a layer already.
"""

import collections
import itertools
from collections.abc import Iterator
from typing import NamedTuple

from onnxpass.modules.discovery.line import Line
from onnxpass.modules.discovery.segments import Segment

_LEAST_RESIDUAL, _LEAST_CHAIN = 4, 6


class _Kind(NamedTuple):
    """`first` and `last` are the kinds of the segments at its ends."""

    size: int
    first: int
    last: int
    is_substantial: bool = True


def join_segments(segments: list[Segment], line: Line) -> list[Segment]:
    counts = collections.Counter(segment.kind for segment in segments)
    segments = [segment for segment in segments if counts[segment.kind] > 1]
    kinds = {
        kind: _Kind(stop - start, kind, kind, _is_substantial(line.reads[start:stop]))
        for start, stop, kind in segments
    }
    links = {b.start for a, b in itertools.pairwise(segments) if _feeds(a, b, line)}
    openers = collections.Counter(segment.kind for segment in segments if segment.start not in links)
    closers = set(
        collections.Counter(segment.kind for segment in segments if segment.stop not in links) - openers
    )
    numbers = itertools.count(len(counts))
    while joins := {pair: next(numbers) for pair in _pairs_to_join(segments, links, kinds, closers)}:
        for (left, right), kind in joins.items():
            kinds[kind] = _Kind(kinds[left].size + kinds[right].size, kinds[left].first, kinds[right].last)
        joined = segments[:1]
        for segment in segments[1:]:
            if segment.start in links and (pair := (joined[-1].kind, segment.kind)) in joins:
                joined[-1] = Segment(joined[-1].start, segment.stop, joins[pair])
            else:
                joined.append(segment)
        segments = joined
    return segments


def _is_substantial(reads: list[list[int]]) -> bool:
    """A short chain, such as a convolution with its activation, is never taken for a whole layer."""
    return len(reads) >= (_LEAST_RESIDUAL if any(read[1:] for read in reads) else _LEAST_CHAIN)


def _feeds(first: Segment, second: Segment, line: Line) -> bool:
    sources = (source for read in line.reads[second.start : second.stop] for source in read)
    return first.stop == second.start and any(first.start <= source < first.stop for source in sources)


def _pairs_to_join(
    segments: list[Segment], links: set[int], kinds: dict[int, _Kind], closers: set[int]
) -> Iterator[tuple[int, int]]:
    """No two with a kind in common. What ends a stack of layers is joined to the right only at last."""
    counts = collections.Counter(segment.kind for segment in segments)
    pairs = collections.Counter((a.kind, b.kind) for a, b in itertools.pairwise(segments) if b.start in links)
    layers = {a for (a, b) in pairs if a == b and kinds[a].is_substantial}
    early, late = [], []
    for (a, b), count in pairs.items():
        left, right = kinds[a], kinds[b]
        ends = (x for x, y in ((left.first, right.first), (left.last, right.last)) if x == y)
        if count < 2 or a == b or a in layers or b in layers or any(kinds[x].is_substantial for x in ends):
            continue
        stored_twice = sum(kinds[kind].size for kind in (a, b) if counts[kind] > count)
        is_cheap = stored_twice <= max(count, (left.size + right.size) / 2)
        if left.last not in closers and (is_cheap or (count > 2 and counts[a] + counts[b] <= 2 * count + 1)):
            early.append((a, b))
        elif stored_twice <= count:
            late.append((a, b))
    used: set[int] = set()
    for pair in sorted(early or late, key=lambda pair: -pairs[pair]):
        if used.isdisjoint(pair):
            used.update(pair)
            yield pair
