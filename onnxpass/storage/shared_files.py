"""Noticing that a data file which a model only refers to, such as a checkpoint, has been saved again.

The model records a digest of each such file's size, header and samples. Hashing all of a checkpoint would
take minutes, and a time stamp does not survive a copy.
"""

import contextlib
import hashlib
import json
from collections.abc import Iterable, Iterator, Mapping

from onnxpass.errors import InputError
from onnxpass.storage.read.safetensors import read_safetensors
from onnxpass.tensors.files import FileTensor
from onnxpass.tensors.ranges import DataFile, Range

KEY = "onnxpass.shared_files"
_CHANGED = (
    "has changed since the model was written with --share-data; restore it, or write the model again "
    f"(or delete the model's metadata entry {KEY}, if the file is right)"
)

_BLOCK = 4096
_BLOCKS_OF_A_TENSOR, _BLOCKS_OF_A_FILE = 16, 1024


def record(files: Mapping[str, DataFile]) -> str:
    """The metadata entry for a model that refers to these files by these locations."""
    return json.dumps({location: _digest(file) for location, file in files.items()}, sort_keys=True)


def mark_changed(tensors: Iterable[FileTensor], entry: str | None) -> None:
    """Give a `problem` to each tensor whose file is not as the metadata entry records it."""
    recorded, found = _recorded(entry), dict[str, str]()
    for tensor in tensors:
        location = tensor.location
        if location in recorded and not tensor.problem:
            found[location] = found.get(location) or _digest(tensor.source.file)
            if found[location] != recorded[location]:
                tensor.problem = f"data file {location!r} {_CHANGED}"


def _recorded(entry: str | None) -> Mapping[str, object]:
    """The digests by location. A malformed entry records none."""
    with contextlib.suppress(ValueError, RecursionError):
        if isinstance(digests := json.loads(entry or "{}"), dict):
            return digests
    return {}


def _digest(file: DataFile) -> str:
    total = hashlib.sha256(str(file.stamp.size).encode())
    with file.reading() as stream:
        for offset, length in _samples(file):
            stream.seek(offset)
            total.update(stream.read(length))
    return total.hexdigest()


def _samples(file: DataFile) -> Iterator[tuple[int, int]]:
    """A safetensors file's header and some of each tensor. Passes fold small ones, so those count whole."""
    parts = [Range(file, 0, file.stamp.size)]
    with contextlib.suppress(InputError):  # A plain data file is one part.
        parts = (
            sorted((tensor.source for tensor in read_safetensors([file.path]).values()), key=_place) or parts
        )
        yield 0, parts[0].offset
    count = max(_BLOCKS_OF_A_TENSOR, _BLOCKS_OF_A_FILE // len(parts))
    for _, offset, length in parts:
        if length <= count * _BLOCK:
            yield offset, length
        else:
            yield from ((offset + index * (length - _BLOCK) // (count - 1), _BLOCK) for index in range(count))


def _place(part: Range) -> tuple[int, int]:
    return part.offset, part.length
