"""Reading the headers of safetensors files, to refer to their tensors without loading them."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import onnx_ir as ir

from onnxpass.errors import InputError, one_line
from onnxpass.storage.read.references import LFS_ADVICE, LFS_HEADER, real_path
from onnxpass.storage.write.layout import SAFETENSORS_TYPES
from onnxpass.tensors.file_ranges import DataFile, Range, Stamp
from onnxpass.tensors.files import FileTensor

_TYPES = {theirs: ir.DataType[ours] for ours, theirs in SAFETENSORS_TYPES.items()}
_LENGTH_BYTES = 8
_LONGEST_HEADER = 100_000_000  # The format's own limit.


def read_safetensors(paths: Iterable[Path]) -> dict[str, FileTensor]:
    """Return the tensors of all the files by name, as ranges of those files."""
    tensors: dict[str, FileTensor] = {}
    for path in paths:
        try:
            found = _read_file(path)
        except OSError as error:
            raise InputError(f"cannot read {path}: {error.strerror}; check the file") from error
        except InputError:
            raise
        except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
            raise InputError(
                f"{path} is not a whole safetensors file ({one_line(error)}); copy or download it again"
            ) from error
        if repeated := found.keys() & tensors.keys():
            name = min(repeated)
            raise InputError(f"{name!r} is in both {tensors[name].location} and {path.name}; remove one file")
        tensors |= found
    return tensors


def shards_of(index: Path) -> list[Path]:
    """Return the files that a `.safetensors.index.json` names."""
    try:
        names = sorted(set(json.loads(index.read_text(encoding="utf-8-sig"))["weight_map"].values()))
        if any(Path(name).is_absolute() or ".." in Path(name).parts for name in names):
            raise ValueError("it names a file outside its folder")
    except (OSError, ValueError, TypeError, KeyError, AttributeError) as error:
        raise InputError(f"cannot read {index}: {one_line(error)}; copy or download it again") from error
    return [index.parent / name for name in names]


def _read_file(path: Path) -> dict[str, FileTensor]:
    with path.open("rb") as stream:
        file = DataFile(real_path(path.parent), path.name, real_path(path), Stamp.of(stream.fileno()))
        if (start := stream.read(len(LFS_HEADER))) == LFS_HEADER:
            raise InputError(f"{path} {LFS_ADVICE}")
        length = int.from_bytes(start[:_LENGTH_BYTES], "little")
        if length > min(_LONGEST_HEADER, file.stamp.size):
            raise ValueError("its header does not fit in it")
        stream.seek(_LENGTH_BYTES)
        header = json.loads(stream.read(length))
    data = Range(file, _LENGTH_BYTES + length, file.stamp.size - _LENGTH_BYTES - length)
    return {name: _tensor(name, entry, data) for name, entry in header.items() if name != "__metadata__"}


def _tensor(name: str, entry: Any, data: Range) -> FileTensor:
    if entry["dtype"] not in _TYPES:
        raise InputError(
            f"{name!r} in {data.file.location} has the type {entry['dtype']}, which is not known"
        )
    start, end = entry["data_offsets"]
    shape = entry["shape"]
    if not all(type(number) is int and number >= 0 for number in (start, end, *shape)):
        raise ValueError(f"{name!r} has a wrong shape or place")
    like = ir.ExternalTensor(
        data.file.location, 0, 0, _TYPES[entry["dtype"]], shape=ir.Shape(shape), name=name
    )
    if end - start != like.nbytes or end > data.length:
        raise ValueError(f"the data of {name!r} is cut short")
    return FileTensor(like, Range(data.file, data.offset + start, end - start))
