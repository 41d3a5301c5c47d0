"""The maximal repeats of a string, by prefix doubling: O(n log n) occurrences in all."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

_Numbers = NDArray[np.int64]


class Repeat(NamedTuple):
    """A substring that cannot grow at either end without losing an occurrence.

    Occurrences are at least `gap` apart. They overlap if that is less than `length`.
    """

    starts: list[int]
    length: int
    gap: int


def maximal_repeats(letters: Sequence[int]) -> Iterator[Repeat]:
    """Those whose occurrences overlap little, if at all. The last letter must be unique."""
    size = len(letters)
    # ranks[n] is equal at two places if the 2**n letters from there on are.
    ranks: list[_Numbers] = [np.unique(letters, return_inverse=True)[1]]
    while ranks[-1].max() < size - 1:
        ahead = np.roll(ranks[-1], -(1 << len(ranks) - 1))
        ranks.append(np.unique(ranks[-1] * size + ahead, return_inverse=True)[1])
    for level in range(1, len(ranks) - 1):
        yield from _repeats_of_level(ranks, level)


def _repeats_of_level(ranks: Sequence[_Numbers], level: int) -> Iterator[Repeat]:
    width, order = 1 << level, np.argsort(ranks[level], kind="stable")
    is_pair = ranks[level][order[:-1]] == ranks[level][order[1:]]
    first, second = order[:-1][is_pair], order[1:][is_pair]
    lengths = np.full(len(first), width)
    for step in range(level + 1, -1, -1):
        lengths += (ranks[step][first + lengths] == ranks[step][second + lengths]) * (1 << step)

    # The pairs of neighbouring occurrences are now in runs, one for each substring.
    bounds = np.flatnonzero(np.diff(ranks[level][first], prepend=-1, append=-1))
    lengths, gaps = (np.minimum.reduceat(each, bounds[:-1]) for each in (lengths, second - first))
    is_left_maximal = np.logical_or.reduceat(ranks[0][first - 1] != ranks[0][second - 1], bounds[:-1])
    usable = np.minimum(lengths, gaps)
    for run in np.flatnonzero(is_left_maximal & (width <= usable) & (usable < 2 * width)).tolist():
        starts = [int(first[bounds[run]]), *second[bounds[run] : bounds[run + 1]].tolist()]
        yield Repeat(starts, int(min(lengths[run], 2 * gaps[run])), int(gaps[run]))
