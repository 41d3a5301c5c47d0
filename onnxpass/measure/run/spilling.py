"""Holding many arrays in little memory, by writing the large ones to a temporary file."""

import functools
import io
import math
import tempfile
import weakref
from collections.abc import Hashable, Iterator, Mapping
from typing import Any, NamedTuple, TypeVar

import numpy as np

K = TypeVar("K", bound=Hashable)

_LARGEST_IN_MEMORY = 1 << 16
_MOST_IN_MEMORY = 1 << 22


class _StoredArray(NamedTuple):
    offset: int
    dtype: np.dtype[Any]
    shape: tuple[int, ...]


class Spill(Mapping[K, Any]):
    """A mapping to arrays that keeps all but a few small ones on disk. Each read from there gives a copy."""

    def __init__(self, entries: Mapping[K, Any] | None = None) -> None:
        self._entries: dict[K, Any] = {}
        self._room = _MOST_IN_MEMORY
        for key, array in (entries or {}).items():
            self[key] = array

    @functools.cached_property
    def _file(self) -> io.BufferedRandom:
        file = tempfile.TemporaryFile(prefix="onnxpass-")  # noqa: SIM115
        weakref.finalize(self, file.close)
        return file

    def __contains__(self, key: object) -> bool:
        return key in self._entries

    def __iter__(self) -> Iterator[K]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)

    def __setitem__(self, key: K, array: Any) -> None:
        size = array.nbytes if isinstance(array, np.ndarray) and not array.dtype.hasobject else 0
        if size > min(_LARGEST_IN_MEMORY, self._room):
            self._entries[key] = _StoredArray(self._file.seek(0, 2), array.dtype, array.shape)
            self._file.write(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
        else:
            # A small view would keep all of a large array alive.
            self._entries[key] = array.copy() if size and array.base is not None else array
            self._room -= size

    def __getitem__(self, key: K) -> Any:
        entry = self._entries[key]
        return self._read(entry) if isinstance(entry, _StoredArray) else entry

    def rows(self, key: K, window: slice) -> Any:
        """Return a range of an array's first axis, without reading the rest."""
        entry = self._entries[key]
        if not isinstance(entry, _StoredArray):
            return entry[window]
        start, stop, _ = window.indices(entry.shape[0])
        offset = entry.offset + start * math.prod(entry.shape[1:]) * entry.dtype.itemsize
        return self._read(_StoredArray(offset, entry.dtype, (stop - start, *entry.shape[1:])))

    def _read(self, entry: _StoredArray) -> Any:
        array = np.empty(entry.shape, entry.dtype)
        self._file.seek(entry.offset)
        self._file.readinto(array.reshape(-1).view(np.uint8).data)
        return array
