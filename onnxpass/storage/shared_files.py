"""Detecting that a data file which a model shares, such as a checkpoint, has changed since the save.

The model records each such file's hash. Hashing a large checkpoint would take minutes, so of that it records
a hash of samples, and the modification time. A copy has another time, so that counts only in the same folder.
"""

import contextlib
import hashlib
import json
from collections.abc import Iterable, Iterator, Mapping

from onnxpass.errors import InputError
from onnxpass.storage.read.safetensors import read_safetensors
from onnxpass.tensors.file_ranges import DataFile, Range, Stamp
from onnxpass.tensors.files import FileTensor

KEY = "onnxpass.shared_files"
_CHANGED = (
    "has changed since the model was written with --share-data; restore it, or write the model again "
    f"(or delete the model's metadata entry {KEY}, if the file is right)"
)

_MOST_HASHED_WHOLE = 1 << 30
_BLOCK = 4096
_BLOCKS_OF_A_TENSOR = 16
_BLOCKS_OF_A_FILE = 1024


def record(files: Mapping[str, DataFile]) -> str:
    """Return the metadata entry that records the hashes of these files, by their locations."""
    is_large = sum(file.stamp.size for file in files.values()) > _MOST_HASHED_WHOLE
    describe = _sampled_hash if is_large else _whole_hash
    return json.dumps({location: describe(file) for location, file in files.items()}, sort_keys=True)


def mark_changed(tensors: Iterable[FileTensor], entry: str | None) -> None:
    """Give a `problem` to each tensor whose file is not as the metadata entry records it."""
    recorded = _recorded(entry)
    is_same: dict[str, bool] = {}
    for tensor in tensors:
        location = tensor.location
        if location in recorded and not tensor.problem:
            if location not in is_same:
                is_same[location] = _matches(tensor.source.file, recorded[location])
            if not is_same[location]:
                tensor.problem = f"data file {location!r} {_CHANGED}"


def _recorded(entry: str | None) -> Mapping[str, object]:
    """Parse the metadata entry into a record for each location. A malformed entry has none."""
    with contextlib.suppress(ValueError, RecursionError):
        if isinstance(descriptions := json.loads(entry or "{}"), dict):
            return descriptions
    return {}


def _matches(file: DataFile, recorded: object) -> bool:
    if not isinstance(recorded, dict):
        return recorded == _whole_hash(file)
    found = _sampled_hash(file)
    is_copy = found["folder"] != recorded.get("folder")
    return all(found[key] == recorded.get(key) for key in (["samples"] if is_copy else found))


def _whole_hash(file: DataFile) -> str:
    total = hashlib.sha256()
    for chunk in Range(file, 0, file.stamp.size).chunks():
        total.update(chunk)
    return total.hexdigest()


def _sampled_hash(file: DataFile) -> dict[str, object]:
    total = hashlib.sha256(str(file.stamp.size).encode())
    with file.reading() as stream:
        for offset, length in _samples(file):
            stream.seek(offset)
            total.update(stream.read(length))
    folder = Stamp.of(file.path.parent).inode
    return {"samples": total.hexdigest(), "modified": file.stamp.modified, "folder": folder}


def _samples(file: DataFile) -> Iterator[tuple[int, int]]:
    """Yield the offset and length of each sample: a safetensors header, and blocks of each tensor.

    Small tensors are taken whole, since passes fold them.
    """
    parts = [Range(file, 0, file.stamp.size)]
    with contextlib.suppress(InputError):  # A plain data file is one part.
        tensors = [tensor.source for tensor in read_safetensors([file.path]).values()]
        parts = sorted(tensors, key=lambda part: (part.offset, part.length)) or parts
        yield 0, parts[0].offset
    count = max(_BLOCKS_OF_A_TENSOR, _BLOCKS_OF_A_FILE // len(parts))
    for _, offset, length in parts:
        if length <= count * _BLOCK:
            yield offset, length
        else:
            yield from ((offset + index * (length - _BLOCK) // (count - 1), _BLOCK) for index in range(count))
