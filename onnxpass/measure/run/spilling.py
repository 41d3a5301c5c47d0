"""Holding many arrays in little memory, by writing the large ones to a temporary file."""

import functools
import io
import tempfile
import weakref
from collections.abc import Hashable, Iterator, Mapping
from typing import Any, NamedTuple, TypeVar

import numpy as np

K = TypeVar("K", bound=Hashable)

_LARGEST_IN_MEMORY = 1 << 16


class _StoredArray(NamedTuple):
    offset: int
    dtype: np.dtype[Any]
    shape: tuple[int, ...]


class Spill(Mapping[K, Any]):
    """A mapping to arrays that keeps the large ones on disk. Each read of one gives a new copy."""

    def __init__(self, entries: Mapping[K, Any] | None = None) -> None:
        self._entries: dict[K, Any] = {}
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
        if isinstance(array, np.ndarray) and array.nbytes > _LARGEST_IN_MEMORY and not array.dtype.hasobject:
            self._entries[key] = _StoredArray(self._file.seek(0, 2), array.dtype, array.shape)
            self._file.write(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
        else:
            self._entries[key] = array

    def __getitem__(self, key: K) -> Any:
        entry = self._entries[key]
        if not isinstance(entry, _StoredArray):
            return entry
        array = np.empty(entry.shape, entry.dtype)
        self._file.seek(entry.offset)
        self._file.readinto(array.reshape(-1).view(np.uint8).data)
        return array
