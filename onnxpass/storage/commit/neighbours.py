"""Finding the data files that a model on disk refers to, without reading its embedded weights."""

import math
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError
from google.protobuf.message_factory import GetMessageClass

# The IR version, then another field of ModelProto: how a model starts, whatever its file is called.
_MODEL_START = re.compile(rb"\x08[\x01-\x7f][\x12\x1a\x22\x28\x32\x3a\x42]")
_LOCATION_ENTRY = b"\x0a\x08location"
# Up to these sizes, searching a message's bytes is faster than stepping through its fields.
_SMALL_GRAPH = 32 << 20
_SMALL_MESSAGE = 64 << 10
# Protobuf's wire types, and the bytes that the fixed-size ones take.
_VARINT = 0
_SIZED = 2
_FIXED_SIZES = {1: 8, 5: 4}


class DataReference(NamedTuple):
    """The bytes of one external tensor. `path` has its folder resolved, but may itself be a link."""

    path: Path
    offset: int
    length: int


def _is_model(path: Path) -> bool:
    with path.open("rb", buffering=0) as stream:
        return bool(_MODEL_START.match(stream.read(3)))


def data_references(model: Path) -> list[DataReference]:
    """Return the external data references in a file: none if it is no model, those before any damage."""
    if model.suffix != ".onnx" and not _is_model(model):
        return []
    found: list[DataReference] = []
    folders: dict[str, Path] = {}
    with model.open("rb") as stream:
        try:
            for tensor in _skim(stream, os.fstat(stream.fileno()).st_size, onnx.ModelProto.DESCRIPTOR):
                entries = {entry.key: os.fsdecode(entry.value) for entry in tensor.external_data}
                folder, name = os.path.split(entries.get("location", "").replace("\0", ""))
                if folder not in folders:
                    folders[folder] = Path(os.path.realpath(model.parent / folder))
                found.append(DataReference(folders[folder] / name, _offset(entries), _length(tensor)))
        except (DecodeError, RecursionError):
            pass
    return found


def _offset(entries: dict[str, str]) -> int:
    try:
        return int(entries.get("offset", 0))
    except ValueError:
        return 0


def _length(tensor: onnx.TensorProto) -> int:
    try:
        return (math.prod(tensor.dims[:]) * ir.DataType(tensor.data_type).bitwidth + 7) // 8
    except (TypeError, ValueError):
        return 0


def _skim(stream: BinaryIO, end: int, descriptor: Any) -> Iterator[onnx.TensorProto]:
    """Yield the external tensors in the protobuf message from the stream's position to `end`."""
    while stream.tell() < end:
        number, wire_type = divmod(_varint(stream), 8)
        if number == 0 or wire_type not in (_VARINT, _SIZED, *_FIXED_SIZES):
            raise DecodeError
        if wire_type == _VARINT:
            _varint(stream)
            continue
        size = _FIXED_SIZES.get(wire_type) or _varint(stream)
        stop = stream.tell() + size
        if stop > end:
            raise DecodeError
        field = descriptor.fields_by_number.get(number)
        if inner := field and field.message_type:
            if size > (_SMALL_GRAPH if field.name == "graph" else _SMALL_MESSAGE):
                yield from _skim(stream, stop, inner)
            elif field.name == "external_data":  # Of a tensor too large to read, with a long doc string, say.
                entry = onnx.StringStringEntryProto.FromString(stream.read(size))
                yield onnx.TensorProto(external_data=[entry])
            elif _LOCATION_ENTRY in (content := stream.read(size)):
                yield from _external_tensors(GetMessageClass(inner).FromString(content))
        stream.seek(stop)


def _varint(stream: BinaryIO) -> int:
    value = 0
    for shift in range(0, 70, 7):
        if not (byte := stream.read(1)):
            break
        value |= (byte[0] & 0x7F) << shift
        if byte[0] < 0x80:
            return value
    raise DecodeError


def _external_tensors(message: Any) -> Iterator[onnx.TensorProto]:
    """Yield the external tensors in a parsed message, at any depth."""
    if isinstance(message, onnx.TensorProto):
        if message.data_location == onnx.TensorProto.EXTERNAL:
            yield message
        return
    for field, value in message.ListFields():
        if field.message_type:
            for inner in [value] if hasattr(value, "ListFields") else value:
                if _LOCATION_ENTRY in inner.SerializeToString():
                    yield from _external_tensors(inner)
