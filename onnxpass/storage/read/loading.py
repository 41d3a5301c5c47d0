"""Reading a model. Its external data is checked, and stays on disk."""

import os
import stat
from pathlib import Path

import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError

from onnxpass.errors import InputError
from onnxpass.gc_pause import collection_paused
from onnxpass.storage import shared_files
from onnxpass.storage.options import as_path
from onnxpass.storage.origin import Origin, remember_origin
from onnxpass.storage.read.decoding import decode, root_cause
from onnxpass.storage.read.references import LFS_ADVICE, LFS_HEADER, ReferenceChecker
from onnxpass.storage.slots import tensor_slots
from onnxpass.storage.write.layout import MAX_GRAPH_BYTES
from onnxpass.tensors.file_ranges import Stamp
from onnxpass.tensors.files import FileTensor, SparseTensor
from onnxpass.units import format_size

_NOT_ONNX = "the file is not an ONNX model; give the .onnx file that the exporter wrote"
_TRUNCATED = "the file is truncated or damaged; copy or download it again"


def load(path: str | os.PathLike[str], *, check_data: bool = True) -> ir.Model:
    """Read an ONNX file, leaving its external weights on disk. The nodes come in topological order.

    Args:
        path: The `.onnx` file.
        check_data: If False, a bad reference to a data file raises only when its tensor is read, and a file
            with parts that cannot be kept, such as `training_info`, is refused only by `save`.

    Raises:
        InputError: The file, or a reference to its data, is bad.

    Example:
        model = onnxpass.load("model.onnx")
    """
    file = as_path(path)
    try:
        with collection_paused():
            return _load(file, check_data)
    except InputError as error:
        raise InputError(f"{path}: {error}") from error.__cause__
    except FileNotFoundError as error:
        raise InputError(f"{path}: no such file; check the path") from error
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}; check the path and its permissions") from error
    except (ir.serde.SerdeError, ValueError, TypeError, KeyError) as error:
        raise InputError(f"{path}: the model is malformed ({root_cause(error)}); export it again") from error


def missing_data(model: ir.Model) -> list[str]:
    """Return a line of text for each data file that is missing or cannot supply the model's tensors."""
    tensors = [slot.tensor for slot in tensor_slots(model)]
    tensors += [part for t in tensors if isinstance(t, SparseTensor) for part in (t.values, t.indices)]
    return _problems([tensor for tensor in tensors if isinstance(tensor, FileTensor)])


def _load(path: Path, check_data: bool) -> ir.Model:
    stamp = Stamp.of(path)
    proto = _parse(path)
    loss = _loss(proto, path, stamp.size)
    if check_data and loss:
        raise InputError(loss)
    model, in_files = decode(proto, ReferenceChecker(path.parent, path))
    shared_files.mark_changed(in_files, model.metadata_props.pop(shared_files.KEY, None))
    # A save replaces the graph before its data, so an unchanged graph means that the data seen was its own.
    if Stamp.of(path) != stamp:
        raise InputError("the file was replaced while it was read; try again")
    if check_data and (problems := _problems(in_files)):
        others = f" ({len(problems) - 1:,} more data files have problems)" if problems[1:] else ""
        raise InputError(problems[0] + others)
    remember_origin(model, Origin.of(in_files, loss, (info.name for info in proto.graph.value_info)))
    return model


def _problems(tensors: list[FileTensor]) -> list[str]:
    by_file: dict[str, list[str]] = {}
    for tensor in tensors:
        if tensor.problem:
            by_file.setdefault(tensor.location, []).append(tensor.problem)
    return [
        first + (f" ({1 + len(rest):,} tensors need it)" if rest else "") for first, *rest in by_file.values()
    ]


def _parse(path: Path) -> onnx.ModelProto:
    content = _read(path)
    starts_as_onnx = content.startswith(b"\x08")
    try:
        proto: onnx.ModelProto = onnx.ModelProto.FromString(content)
    except DecodeError as error:
        if "depth" in str(error).lower():
            raise InputError("subgraphs nest deeper than protobuf can read; flatten the model") from error
        raise InputError(_TRUNCATED if starts_as_onnx else _NOT_ONNX) from error
    del content
    if not proto.HasField("graph") or proto.ir_version <= 0:
        raise InputError(_TRUNCATED if starts_as_onnx and not _has_unknown_fields(proto) else _NOT_ONNX)
    if not proto.opset_import:
        raise InputError("the model imports no opset, so it is truncated or too old; export it again")
    return proto


def _loss(proto: onnx.ModelProto, path: Path, file_size: int) -> str:
    """Return an error message if the file has parts that a save would lose, else ""."""
    if proto.training_info:
        return (
            "the model has training_info, which no rewrite could keep right; "
            "remove it with `model.ClearField('training_info')`"
        )
    proto.DiscardUnknownFields()
    # The sizes also differ for an unusual encoding, so a difference only calls for the exact test.
    if proto.ByteSize() != file_size and _has_unknown_fields(onnx.ModelProto.FromString(_read(path))):
        return (
            f"the model (IR version {proto.ir_version}) has fields that onnx {onnx.__version__} does not "
            "know, which would be lost; upgrade onnx and onnx-ir"
        )
    return ""


def _has_unknown_fields(proto: onnx.ModelProto) -> bool:
    """Whether the proto had fields that the installed onnx does not know. They are discarded."""
    size = proto.ByteSize()
    proto.DiscardUnknownFields()
    return bool(proto.ByteSize() != size)


def _read(path: Path) -> bytes:
    status = path.stat()
    if stat.S_ISDIR(status.st_mode):
        raise InputError("this is a directory; give the .onnx file in it")
    if not stat.S_ISREG(status.st_mode):
        raise InputError("this is not a regular file; save the model to a file first")
    if status.st_size > MAX_GRAPH_BYTES:
        raise InputError(
            f"the file has {format_size(status.st_size)}, and an ONNX file holds at most 2 GiB; "
            "if this is a model's data, give the .onnx file beside it"
        )
    content = path.read_bytes()
    if not content:
        raise InputError("the file is empty; export or download the model again")
    if content.startswith(LFS_HEADER):
        raise InputError(f"this {LFS_ADVICE}")
    return content
