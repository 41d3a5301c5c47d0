"""Tiles: the boxes in which a tensor larger than memory is read, computed and written."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import numpy.typing as npt

Array = npt.NDArray[Any]
Shape = tuple[int, ...]
# A slice of each axis, with its start and stop given and a step of 1.
Box = tuple[slice, ...]

# The most elements in a tile. Larger tiles leave the cache, and smaller ones take more system calls.
TILE_ELEMENTS = 1 << 22
# A tensor of more elements than this is a weight: questions about structure never read it.
SMALL_ELEMENTS = 1024


def whole(shape: Sequence[int]) -> Box:
    """Return the box that covers a tensor of this shape."""
    return tuple(slice(0, size) for size in shape)


def shape_of(box: Box) -> Shape:
    return tuple(part.stop - part.start for part in box)


def band(shape: Sequence[int], elements: int | None = None) -> Shape:
    """Return the shape of a tile that is contiguous in memory: as many whole rows as fit in `elements`."""
    room = elements or TILE_ELEMENTS
    tile = []
    for size in reversed(shape):
        tile.append(max(1, min(size, room)))
        room //= max(size, 1)
    return tuple(reversed(tile))


def boxes(shape: Sequence[int], tile: Sequence[int]) -> Iterator[Box]:
    """Yield the tiles that cover a tensor, in row-major order."""
    axes = (
        [slice(start, min(start + step, size)) for start in range(0, size, step)]
        for size, step in zip(shape, tile, strict=True)
    )
    return itertools.product(*axes)


def runs(shape: Sequence[int], box: Box) -> tuple[list[int], int]:
    """Return where each contiguous run of the box starts in the flattened tensor, and the runs' length."""
    sizes = shape_of(box)
    last_cut = max((axis for axis, size in enumerate(shape) if sizes[axis] != size), default=0)
    starts = np.array(box[last_cut].start * math.prod(shape[last_cut + 1 :]) if shape else 0)
    for axis in reversed(range(last_cut)):
        starts = np.add.outer(
            np.arange(box[axis].start, box[axis].stop) * math.prod(shape[axis + 1 :]), starts
        )
    return starts.ravel().tolist(), math.prod(sizes[last_cut:])
