"""Transposing a large matrix several times faster than numpy's copy, which misses the cache on each read."""

import itertools
import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np

# A square tile of this side is read and written while it is in the cache.
_TILE = 256
_PADDING = 16
_TILED_ELEMENTS = 1 << 18
_MAX_THREADS = 8


def contiguous(view: np.ndarray) -> np.ndarray:
    """Return the array in row-major order, like `np.ascontiguousarray`."""
    if view.flags.c_contiguous or view.size < _TILED_ELEMENTS or view.dtype.hasobject or view.itemsize > 8:
        return np.asarray(view, order="C")
    # Elements are only moved, so any type is copied as plain integers of its width.
    plain = view.view(f"u{view.itemsize}")
    result = np.empty(plain.shape, plain.dtype)
    # The axis that is contiguous in the source goes next to the one that is contiguous in the result.
    dense = min(range(view.ndim), key=lambda axis: (view.shape[axis] == 1, abs(view.strides[axis])))
    if dense == view.ndim - 1 or min(view.shape[dense], view.shape[-1]) < _TILE // 4:
        result[...] = plain
    else:
        _copy_in_tiles(np.moveaxis(plain, dense, -2), np.moveaxis(result, dense, -2))
    return result.view(view.dtype)


def _copy_in_tiles(source: np.ndarray, target: np.ndarray) -> None:
    rows, columns = source.shape[-2:]

    def copy_band(band: tuple[tuple[int, ...], int]) -> None:
        # Rows whose length is a power of two evict each other, so a tile passes through a padded buffer.
        buffer = np.empty((_TILE, _TILE + _PADDING), source.dtype).T
        matrix, top = band
        for left in range(0, columns, _TILE):
            tile: tuple[int | slice, ...] = (*matrix, slice(top, top + _TILE), slice(left, left + _TILE))
            staged = buffer[: min(_TILE, rows - top), : min(_TILE, columns - left)]
            staged[...] = source[tile]
            target[tile] = staged

    bands = itertools.product(np.ndindex(source.shape[:-2]), range(0, rows, _TILE))
    with ThreadPoolExecutor(min(os.cpu_count() or 1, _MAX_THREADS)) as pool:
        list(pool.map(copy_band, bands))
