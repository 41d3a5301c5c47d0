"""Transposing a large matrix several times faster than numpy's copy, which misses the cache on each read."""

import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np

# A tile of 128 by 128 elements is read and written while both of its sides are in the cache.
_TILE = 128
_THREADED_ELEMENTS = 1 << 20
_MAX_THREADS = 8


def transposed(array: np.ndarray, permutation: tuple[int, ...]) -> np.ndarray:
    """`array.transpose(permutation)`, in contiguous memory."""
    view = array.transpose(permutation)
    if view.flags.c_contiguous or array.dtype.hasobject:
        return view.copy()
    # Elements are only moved, so any type is copied as plain integers of its width.
    plain = view.view(f"u{view.itemsize}") if view.itemsize <= 8 else view
    result = np.empty(plain.shape, plain.dtype)
    # The axis that is contiguous in the source goes next to the one that is contiguous in the result.
    dense = permutation.index(array.ndim - 1)
    if dense == array.ndim - 1 or min(view.shape[dense], view.shape[-1]) < _TILE // 8:
        result[...] = plain
    else:
        _copy_in_tiles(np.moveaxis(plain, dense, -2), np.moveaxis(result, dense, -2))
    return result.view(view.dtype)


def _copy_in_tiles(source: np.ndarray, target: np.ndarray) -> None:
    rows, columns = source.shape[-2:]

    def copy_band(top: int) -> None:
        for left in range(0, columns, _TILE):
            tile = (..., slice(top, top + _TILE), slice(left, left + _TILE))
            target[tile] = source[tile]

    threads = min(os.cpu_count() or 1, _MAX_THREADS) if source.size >= _THREADED_ELEMENTS else 1
    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(copy_band, range(0, rows, _TILE)))
