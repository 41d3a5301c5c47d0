"""Writing data files, one tensor at a time."""

import contextlib
import os
from collections.abc import Callable, Sequence
from typing import BinaryIO

from onnxpass.storage.write.layout import Blob, Shard
from onnxpass.storage.write.skeleton import check_length, reading
from onnxpass.tensors.files import FileTensor

Progress = Callable[[int, int], None]

_FLUSH_STEP = 16 << 20


class ShardWriter:
    def __init__(self, shards: Sequence[Shard], progress: Progress | None) -> None:
        self._progress, self._total = progress, sum(shard.size for shard in shards)
        self._done = self._flushed = 0
        if shards:
            self._advance(0)

    def write(self, shard: Shard, stream: BinaryIO) -> None:
        self._advance(stream.write(shard.header))
        self._flushed = 0
        for blob in shard.blobs:
            self._done += stream.write(bytes(blob.offset - stream.tell()))
            if isinstance(blob.tensor, FileTensor):
                for step in blob.tensor.source.copy_to(stream):
                    self._advance(step)
                    self._start_flushing(stream)
            else:
                _evaluate(blob, stream)
                self._advance(blob.length)
                self._start_flushing(stream)
            # Ask the file itself: numpy's `tofile` can lose its last bytes to a full disk without a word.
            check_length(blob.name, stream.seek(0, os.SEEK_END) - blob.offset, blob.length)

    def _start_flushing(self, stream: BinaryIO) -> None:
        """Let the disk work while the next bytes are copied. On Linux this advice starts the write."""
        end = os.fstat(stream.fileno()).st_size
        if end - self._flushed >= _FLUSH_STEP and hasattr(os, "posix_fadvise"):
            with contextlib.suppress(OSError):
                os.posix_fadvise(stream.fileno(), self._flushed, end - self._flushed, os.POSIX_FADV_DONTNEED)
            self._flushed = end

    def _advance(self, count: int) -> None:
        self._done += count
        if self._progress:
            self._progress(self._done, self._total)


def _evaluate(blob: Blob, stream: BinaryIO) -> None:
    with reading(blob.name):
        if hasattr(blob.tensor, "tofile"):
            blob.tensor.tofile(stream)
        else:
            stream.write(blob.tensor.tobytes())
    stream.flush()
