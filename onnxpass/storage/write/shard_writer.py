"""Writing data files, one tile of one tensor at a time."""

import contextlib
import itertools
import math
import os
from collections.abc import Callable, Iterator, Sequence
from typing import BinaryIO

import numpy as np
import onnx_ir as ir

from onnxpass.storage.write.layout import Blob, Shard
from onnxpass.storage.write.skeleton import check_length, reading
from onnxpass.tensors import tiles
from onnxpass.tensors.files import FileTensor
from onnxpass.tensors.narrowing import packed_pairs
from onnxpass.tensors.recipes import Recipe, read, tile_of
from onnxpass.tensors.transposing import contiguous

Progress = Callable[[int, int], None]

_FLUSH_STEP = 16 << 20


class ShardWriter:
    """Writes the shards of one save, and reports the progress over all of them."""

    def __init__(self, shards: Sequence[Shard], progress: Progress | None) -> None:
        self._progress = progress
        self._total = sum(shard.size for shard in shards)
        self._done = self._flushed = 0
        if shards:
            self._advance(0)

    def write(self, shard: Shard, stream: BinaryIO) -> None:
        self._advance(stream.write(shard.header))
        self._done += shard.size - len(shard.header) - sum(blob.length for blob in shard.blobs)  # Padding.
        self._flushed = 0
        jobs: dict[object, list[Blob]] = {}
        for blob in shard.blobs:
            jobs.setdefault(getattr(blob.tensor, "job", None) or blob, []).append(blob)
        for blobs in jobs.values():
            first = blobs[0]
            stream.seek(first.offset)
            if isinstance(first.tensor, FileTensor):
                steps = first.tensor.source.copy_to(stream)
            elif isinstance(first.tensor, Recipe):
                steps = _write_tiles(blobs, stream)
            else:
                steps = _write_whole(first, stream)
            for step in steps:
                self._advance(step)
                self._start_flushing(
                    stream, first.offset if isinstance(first.tensor, Recipe) else stream.tell()
                )
        stream.flush()

    def _start_flushing(self, stream: BinaryIO, end: int) -> None:
        """Ask the system to start writing the finished bytes before `end`, so that the last sync is short."""
        if end - self._flushed >= _FLUSH_STEP and hasattr(os, "posix_fadvise"):
            with contextlib.suppress(OSError):
                os.posix_fadvise(stream.fileno(), self._flushed, end - self._flushed, os.POSIX_FADV_DONTNEED)
            self._flushed = end

    def _advance(self, count: int) -> None:
        self._done += count
        if self._progress:
            self._progress(self._done, self._total)


def _write_whole(blob: Blob, stream: BinaryIO) -> Iterator[int]:
    tensor = blob.tensor
    with reading(blob.name):
        has_array = isinstance(tensor, ir.Tensor) and tensor.dtype.bitwidth >= 8
        data = _bytes_of(tensor.numpy(), tensor.dtype) if has_array else tensor.tobytes()
    check_length(blob.name, len(data), blob.length)
    yield stream.write(data)


def _write_tiles(blobs: Sequence[Blob], stream: BinaryIO) -> Iterator[int]:
    """Write the results of one job tile by tile, in step, so that each tile is computed only once."""
    for boxes in itertools.zip_longest(*(_boxes_of(blob.tensor) for blob in blobs)):
        for blob, box in zip(blobs, boxes, strict=True):
            if box is None:
                continue
            with reading(blob.name):
                data = _bytes_of(read(blob.tensor, box), blob.tensor.dtype)
            starts, length = tiles.runs(blob.tensor.shape.numpy(), box)
            bits = blob.tensor.dtype.bitwidth
            size = (length * bits + 7) // 8
            check_length(blob.name, len(data), size * len(starts))
            for index, start in enumerate(starts):
                stream.seek(blob.offset + start * bits // 8)
                stream.write(data[index * size : (index + 1) * size])
            yield len(data)


def _boxes_of(tensor: ir.TensorProtocol) -> Iterator[tiles.Box]:
    """Return a tensor's tiles, or the whole as one if a tile's run of elements would start inside a byte."""
    shape = tensor.shape.numpy()
    tile = tile_of(tensor)
    bits = tensor.dtype.bitwidth
    is_aligned = all(size * bits % 8 == 0 for size in (*shape[-1:], *tile[-1:]))
    is_aligned |= tile[1:] == shape[1:] and math.prod(tile) * bits % 8 == 0
    return tiles.boxes(shape, tile if is_aligned else shape)


def _bytes_of(array: tiles.Array, dtype: ir.DataType) -> memoryview:
    """Return an array's bytes as ONNX stores them: little-endian, with narrow elements packed."""
    if dtype.bitwidth == 4 and array.size % 2 == 0:
        return packed_pairs(contiguous(array).view(np.uint8) & 15).data
    if dtype.bitwidth < 8:
        return memoryview(ir.Tensor(contiguous(array), dtype).tobytes())
    little_endian = contiguous(array).astype(array.dtype.newbyteorder("<"), copy=False)
    return little_endian.reshape(-1).view(np.uint8).data
