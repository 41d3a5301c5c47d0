"""The maximal repeats of a string, from its suffix array and the common prefixes of neighbouring suffixes."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

# A repeat this many times as long as the distance between two occurrences is a run of a shorter one.
_MOST_OVERLAP = 2

_Numbers = NDArray[np.int64]


class Repeat(NamedTuple):
    """A substring that cannot grow at either end without losing an occurrence.

    Occurrences are at least `gap` apart. They overlap if that is less than `length`.
    """

    starts: list[int]
    length: int
    gap: int


def maximal_repeats(labels: Sequence[int], least_length: int) -> Iterator[Repeat]:
    """Yield the maximal repeats whose occurrences overlap little or not at all.

    The last label must be unique.
    """
    suffixes, common = _suffix_array(labels)
    before = np.asarray(labels)[suffixes - 1]
    changes = [0, *np.cumsum(before[1:] != before[:-1]).tolist()]
    # The occurrences of a repeat are neighbours in the array, and those of a longer one lie among them.
    enclosing = [(0, 0)]
    for last, shared in enumerate([*common.tolist(), 0]):
        first = last
        while enclosing[-1][0] > shared:
            length, first = enclosing.pop()
            fits = (last - first) * length < _MOST_OVERLAP * len(labels)
            if length >= least_length and fits and changes[first] != changes[last]:
                starts = np.sort(suffixes[first : last + 1])
                if length < _MOST_OVERLAP * (gap := int((starts[1:] - starts[:-1]).min())):
                    yield Repeat(starts.tolist(), length, gap)
        if enclosing[-1][0] < shared:
            enclosing.append((shared, first))


def _suffix_array(labels: Sequence[int]) -> tuple[_Numbers, _Numbers]:
    """Return the sorted suffixes, and how many labels each shares with the next. It uses prefix doubling."""
    # ranks[n] is equal at two positions if the 2**n labels from there on are.
    ranks: list[_Numbers] = [np.unique(labels, return_inverse=True)[1]]
    while ranks[-1].max() < len(labels) - 1:
        ahead = np.roll(ranks[-1], -(1 << len(ranks) - 1))
        ranks.append(np.unique(ranks[-1] * len(labels) + ahead, return_inverse=True)[1])
    suffixes = np.argsort(ranks[-1])
    common = np.zeros(len(labels) - 1, np.int64)
    for level, rank in reversed(list(enumerate(ranks))):
        common += (rank[suffixes[:-1] + common] == rank[suffixes[1:] + common]) * (1 << level)
    return suffixes, common
