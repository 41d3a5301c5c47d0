"""The optional SHA-1 checksums of external data: checked when the data is copied, and made anew."""

import hashlib
from collections.abc import Iterable
from pathlib import Path

from onnxpass.errors import InputError
from onnxpass.storage.write.skeleton import Hole
from onnxpass.tensors.file_ranges import Range, Stamp
from onnxpass.tensors.files import FileTensor


def has_checksum(hole: Hole) -> bool:
    return isinstance(hole.tensor, FileTensor) and "checksum" in hole.tensor.extras


def file_checksum(path: Path) -> str:
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, lambda: hashlib.sha1(usedforsecurity=False)).hexdigest()


def check_extras(holes: Iterable[Hole]) -> None:
    """Refuse to copy data that fails its checksum, or whose reference may not survive a move."""
    of_files: dict[Stamp, str] = {}
    for hole in holes:
        tensor = hole.tensor
        if not isinstance(tensor, FileTensor) or not tensor.extras:
            continue
        if unknown := tensor.extras.keys() - {"checksum"}:
            raise InputError(
                f"tensor {hole.name!r} has the external data entry {min(unknown)!r}, which cannot be moved; "
                "use --share-data, or remove the entry"
            )
        file = tensor.source.file
        if file.stamp not in of_files:
            of_files[file.stamp] = _checksum(Range(file, 0, file.stamp.size))
        # ONNX defines it as the file's checksum, but some writers store the tensor's.
        stated = tensor.extras["checksum"].lower()
        if stated != of_files[file.stamp] and stated != _checksum(tensor.source):
            raise InputError(
                f"tensor {hole.name!r}: data file {file.location!r} does not match its checksum; "
                "copy or download it again"
            )


def _checksum(source: Range) -> str:
    digest = hashlib.sha1(usedforsecurity=False)
    for chunk in source.chunks():
        digest.update(chunk)
    return digest.hexdigest()
