"""Which tensors leave the graph, and where in which data file each one goes. Nothing is read or written."""

import collections
import dataclasses
import json
import re
from collections.abc import Iterable, Sequence

import onnx_ir as ir

from onnxpass.tensors.files import FileTensor
from onnxpass.tensors.tiles import SMALL_ELEMENTS

MAX_GRAPH_BYTES = 2**31 - 1

# A tensor's least size, and its alignment: for mapping on Windows, for mapping elsewhere, and a cache line.
_ALIGNMENTS = ((1 << 20, 1 << 16), (1 << 14, 1 << 12), (0, 64))
_HEADER_ALIGNMENT = 64
_SHARD_NAME = re.compile(r"-\d+-of-\d+|_data_\d+$")

# The other types are stored as their bytes, and the graph says what they are.
SAFETENSORS_TYPES = {
    "BOOL": "BOOL", "FLOAT16": "F16", "BFLOAT16": "BF16", "FLOAT": "F32", "DOUBLE": "F64", "COMPLEX64": "C64",
    "INT8": "I8", "INT16": "I16", "INT32": "I32", "INT64": "I64",
    "UINT8": "U8", "UINT16": "U16", "UINT32": "U32", "UINT64": "U64",
    "FLOAT8E4M3FN": "F8_E4M3", "FLOAT8E5M2": "F8_E5M2",
}  # fmt: skip


@dataclasses.dataclass(frozen=True)
class DataLayout:
    """How a model's weights are stored. `shard_payload` is the most tensor bytes in a shard, unpadded."""

    external: bool = False
    safetensors: bool = False
    shard_payload: int | None = None

    @classmethod
    def of(cls, tensors: Iterable[FileTensor]) -> "DataLayout":
        """Infer the layout from a loaded model's external tensors."""
        files: dict[str, dict[int, int]] = collections.defaultdict(dict)
        for tensor in tensors:
            files[tensor.location][tensor.offset] = tensor.length or 0
        payload = None
        if any(map(_SHARD_NAME.search, files)):
            # A shard of one tensor may be over the limit that the model was saved with.
            full = [sum(lengths.values()) for lengths in files.values() if len(lengths) > 1]
            payload = max(full, default=min(sum(lengths.values()) for lengths in files.values()))
        return cls(bool(files), bool(files) and all(name.endswith(".safetensors") for name in files), payload)


@dataclasses.dataclass(eq=False)
class Blob:
    """Bytes that are written once, however many tensors refer to them."""

    tensor: ir.TensorProtocol
    name: str
    length: int
    shard: int = 0
    offset: int = 0


@dataclasses.dataclass(frozen=True)
class Shard:
    """One data file: a header, then the blobs by rising offset."""

    header: bytes
    blobs: list[Blob]

    @property
    def size(self) -> int:
        return self.blobs[-1].offset + self.blobs[-1].length


def must_stay_in_graph(tensor: ir.TensorProtocol) -> bool:
    """Whether a tensor must be embedded: it holds strings, is empty, or shape inference may read it.

    Inference reads no data file, and needs short integer vectors (shapes, axes) and a few floats (scales).
    """
    dtype = tensor.dtype
    size = tensor.size
    if dtype == ir.DataType.STRING or size == 0:
        return True
    is_index = dtype in (ir.DataType.INT64, ir.DataType.INT32)
    return len(tensor.shape) <= 1 and size <= (SMALL_ELEMENTS if is_index else 8)


def pack(blobs: Sequence[Blob], layout: DataLayout, max_file_size: int | None) -> list[Shard]:
    """Divide the blobs among shards in the graph's order, and set each blob's shard and offset."""
    if layout.safetensors:
        _make_names_unique(blobs)
    empty = 2 * _HEADER_ALIGNMENT if layout.safetensors else 0
    groups: list[list[Blob]] = []
    size = payload = 0
    for blob in blobs:
        size = _grown(size, blob, layout)
        payload += blob.length
        full = size > max_file_size if max_file_size else payload > (layout.shard_payload or payload)
        if full or not groups:
            groups.append([])
            size = _grown(empty, blob, layout)
            payload = blob.length
        blob.shard = len(groups) - 1
        groups[-1].append(blob)
    return [_safetensors_shard(group) if layout.safetensors else _plain_shard(group) for group in groups]


def _grown(size: int, blob: Blob, layout: DataLayout) -> int:
    """Return an upper bound of a file's size after the blob is added to it."""
    if layout.safetensors:
        return size + len(_json({blob.name: _entry(blob, 10**15)})) + blob.length
    return _aligned(size, blob) + blob.length


def _aligned(offset: int, blob: Blob) -> int:
    alignment = next(alignment for least, alignment in _ALIGNMENTS if blob.length >= least)
    return offset + -offset % alignment


def _plain_shard(blobs: list[Blob]) -> Shard:
    end = 0
    for blob in blobs:
        blob.offset = _aligned(end, blob)
        end = blob.offset + blob.length
    return Shard(b"", blobs)


def _safetensors_shard(blobs: list[Blob]) -> Shard:
    # The format allows no gaps; putting the widest types first still aligns every element.
    blobs = sorted(blobs, key=lambda blob: -max(8, blob.tensor.dtype.bitwidth))
    entries = {}
    end = 0
    for blob in blobs:
        entries[blob.name] = _entry(blob, end)
        blob.offset = end
        end += blob.length
    text = _json(entries)
    text += b" " * (-(8 + len(text)) % _HEADER_ALIGNMENT)
    for blob in blobs:
        blob.offset += 8 + len(text)
    return Shard(len(text).to_bytes(8, "little") + text, blobs)


def _entry(blob: Blob, start: int) -> dict[str, object]:
    dtype = SAFETENSORS_TYPES.get(blob.tensor.dtype.name)
    shape = blob.tensor.shape.numpy() if dtype else (blob.length,)
    return {"dtype": dtype or "U8", "shape": shape, "data_offsets": (start, start + blob.length)}


def _json(content: object) -> bytes:
    return json.dumps(content, separators=(",", ":")).encode()


def _make_names_unique(blobs: Sequence[Blob]) -> None:
    """Rename blobs until their names differ, since two subgraphs or functions may use one name."""
    taken = {"__metadata__"}
    for index, blob in enumerate(blobs):
        while blob.name in taken:
            blob.name += f"_{index}"
        taken.add(blob.name)
