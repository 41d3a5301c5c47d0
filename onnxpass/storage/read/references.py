"""Checking what a model says about its data files, before anything is read."""

import os
import stat
from collections.abc import Mapping
from pathlib import Path, PureWindowsPath

import onnx
import onnx_ir as ir

from onnxpass.errors import InputError
from onnxpass.tensors.file_ranges import DataFile, Range, Stamp
from onnxpass.tensors.files import FileTensor

LFS_HEADER = b"version https://git-lfs"
LFS_ADVICE = "is a Git LFS pointer, not the file itself; run `git lfs pull`"

_MOVE_IT = "put the data in the model's folder and refer to it by its bare name"
_SHARED_STORE_MARK = ".huggingface-shared-blobs"
_NO_FILE = Stamp(0, 0, 0, 0)


def real_path(path: Path) -> Path:
    """Resolve a path's links. Unlike `Path.resolve` before Python 3.13, it does not raise on a loop."""
    return Path(os.path.realpath(path))


class ReferenceChecker:
    """Turns one model's external data references into checked tensors. Each file is opened once."""

    def __init__(self, folder: Path, model_path: Path | None = None) -> None:
        self._folder = real_path(folder)
        self._model_home = real_path(model_path).parent if model_path else None
        self._files: dict[str, tuple[DataFile, str]] = {}

    def from_proto(self, proto: onnx.TensorProto, name: str) -> FileTensor:
        entries = {entry.key: entry.value for entry in proto.external_data}
        entries.pop("basepath", None)  # Where onnx once found the file; no part of the reference.
        location, offset, length = (entries.pop(key, None) for key in ("location", "offset", "length"))
        like = ir.ExternalTensor(
            os.fsdecode(location or ""),
            _number(offset, "offset", name),
            _number(length, "length", name),
            ir.DataType(proto.data_type),
            shape=ir.Shape(proto.dims),
            name=proto.name,
            doc_string=proto.doc_string or None,
            metadata_props={entry.key: entry.value for entry in proto.metadata_props},
        )
        return self.adopt(like, name, entries)

    def adopt(
        self, tensor: ir.ExternalTensor, name: str, extras: Mapping[str, str] | None = None
    ) -> FileTensor:
        """Return a FileTensor for an external tensor, with a `problem` if its file cannot supply it."""
        location = os.fspath(tensor.location)
        if location not in self._files:
            self._files[location] = self._look_at(location)
        file, problem = self._files[location]
        if tensor.dtype in (ir.DataType.STRING, ir.DataType.UNDEFINED):
            raise InputError(
                f"tensor {name!r} is of type {tensor.dtype}, so no data file can hold it; export it again"
            )
        source = Range(file, tensor.offset or 0, (tensor.size * tensor.dtype.bitwidth + 7) // 8)
        problem = problem or _range_problem(tensor, source)
        return FileTensor(
            tensor, source, problem and f"tensor {name!r}: data file {location!r} {problem}", extras
        )

    def _look_at(self, location: str) -> tuple[DataFile, str]:
        """Return the data file at a location, and what is wrong with it, or ""."""
        file = DataFile(self._folder, location, self._folder, _NO_FILE)
        if not location or "\0" in location:
            return file, "is not a file name; export the model again"
        if PureWindowsPath(location).anchor or Path(os.path.normpath(location)).parts[:1] == ("..",):
            return file, f"is outside the model's folder; {_MOVE_IT}"
        path = real_path(self._folder / location)
        if not path.is_relative_to(self._folder) and not self._is_cached_blob(path):
            return file, f"is a link that leaves the model's folder; {_MOVE_IT}"
        file.path = path
        try:
            if not stat.S_ISREG(path.stat().st_mode):
                return file, "is not a regular file; put the model's data there"
            with path.open("rb", buffering=0) as stream:
                file.stamp = Stamp.of(stream.fileno())
                is_pointer = file.stamp.size < 1024 and stream.read(len(LFS_HEADER)) == LFS_HEADER
        except FileNotFoundError:
            return file, f"is missing; copy or download it into {self._folder}"
        except OSError as error:
            return file, f"cannot be read: {error.strerror}; check the file and its permissions"
        return file, LFS_ADVICE if is_pointer else ""

    def _is_cached_blob(self, path: Path) -> bool:
        """Whether the path is a blob of the Hugging Face cache that holds the model.

        A snapshot's files link into its repository's `blobs` folder, and those may link on into a store that
        all repositories of the cache share.
        """
        blobs = path.parent
        store = blobs.parent
        if blobs.name == "blobs":
            return blobs == self._model_home or self._folder.is_relative_to(blobs.with_name("snapshots"))
        in_snapshot = any(
            p.name == "snapshots" and p.parent.parent == store.parent for p in self._folder.parents
        )
        return in_snapshot and store.name == "blobs" and (store / _SHARED_STORE_MARK).is_file()


def _number(text: str | None, key: str, name: str) -> int | None:
    if text is not None and not (text.isascii() and text.isdigit() and len(text) <= 20):
        raise InputError(
            f"tensor {name!r} has the {key} {text[:40]!r} in its data file; export the model again"
        )
    return None if text is None else int(text)


def _range_problem(tensor: ir.ExternalTensor, source: Range) -> str:
    """Return why the file's range cannot hold the tensor, or "" if it can."""
    if not tensor.valid():
        return "was overwritten after the model was loaded; load the model again"
    if tensor.length not in (None, source.length):
        return (
            f"is said to hold {tensor.length:,} bytes of it, but {tensor.dtype}{tensor.shape} "
            f"takes {source.length:,}; export the model again"
        )
    if (end := source.offset + source.length) > source.file.stamp.size:
        return (
            f"is too short: it has {source.file.stamp.size:,} bytes and the tensor ends at {end:,}; "
            "copy or download it again"
        )
    return ""
