"""Byte ranges of data files. A file is open only while it is read, and must be as it was when first seen."""

import contextlib
import errno
import os
import threading
import weakref
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple

from onnxpass.errors import InputError

_KERNEL_STEP = 32 << 20
_BUFFER = 1 << 20
_NO_KERNEL_COPY = {errno.EXDEV, errno.EINVAL, errno.ENOSYS, errno.ENOTSUP, errno.EPERM, errno.EBADF}


class Stamp(NamedTuple):
    """Identifies a file's content. It changes when the file is replaced or written, not renamed or linked."""

    device: int
    inode: int
    size: int
    modified: int

    @classmethod
    def of(cls, file: Path | int) -> "Stamp":
        status = os.stat(file)  # noqa: PTH116  It may be a descriptor.
        return cls(status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns)


class DataFile:
    """The data file that a model in `folder` refers to as `location`. `path` has its links resolved."""

    def __init__(self, folder: Path, location: str, path: Path, stamp: Stamp) -> None:
        self.folder = folder
        self.location = location
        self.path = path
        self.stamp = stamp

    @contextlib.contextmanager
    def reading(self) -> Iterator[BinaryIO]:
        """Open the file, and raise `InputError` if it has changed before or during the block."""
        with self._open() as stream:
            self._check(stream)
            yield stream
            self._check(stream)

    def check_unchanged(self) -> None:
        with self._open() as stream:
            self._check(stream)

    def changed(self) -> InputError:
        """Return the error that says that the file has changed."""
        return InputError(f"{self.path} has changed since the model was loaded; load the model again")

    def _check(self, stream: BinaryIO) -> None:
        if Stamp.of(stream.fileno()) != self.stamp:
            raise self.changed()

    def _open(self) -> contextlib.AbstractContextManager[BinaryIO]:
        try:
            return self.path.open("rb")
        except OSError as error:
            raise InputError(f"cannot read {self.path}: {error.strerror}; load the model again") from error


class HeldFile(DataFile):
    """A file that has no name any more, kept open for as long as a tensor needs it."""

    def __init__(self, folder: Path, stream: BinaryIO) -> None:
        # A name that leads nowhere, so that a library which writes it down cannot reach other bytes.
        location = "(replaced data)"
        super().__init__(folder, location, folder / location, Stamp.of(stream.fileno()))
        self._stream = stream
        self._lock = threading.RLock()
        weakref.finalize(self, stream.close)

    @contextlib.contextmanager
    def _open(self) -> Iterator[BinaryIO]:
        with self._lock:
            yield self._stream


class Range(NamedTuple):
    """A span of bytes in a data file."""

    file: DataFile
    offset: int
    length: int

    @property
    def key(self) -> tuple[Stamp, int, int]:
        """Equal for the same bytes of the same file, under whatever name."""
        return self.file.stamp, self.offset, self.length

    def read(self) -> bytes:
        with self.file.reading() as stream:
            stream.seek(self.offset)
            return stream.read(self.length)

    def read_into(self, buffers: Iterable[tuple[int, memoryview]]) -> None:
        """Fill each buffer from its offset in the range."""
        with self.file.reading() as stream:
            for start, buffer in buffers:
                stream.seek(self.offset + start)
                if stream.readinto(buffer) != len(buffer):  # type: ignore[attr-defined]
                    raise self.file.changed()

    def chunks(self, start: int = 0) -> Iterator[bytes]:
        """Yield the bytes from `start` on, a buffer at a time."""
        with self.file.reading() as stream:
            for done in range(start, self.length, _BUFFER):
                stream.seek(self.offset + done)
                yield stream.read(min(_BUFFER, self.length - done))

    def copy_to(self, target: BinaryIO) -> Iterator[int]:
        """Append the bytes to a file on disk, yielding the size of each step."""
        done = 0
        for step in self._copy_in_kernel(target):
            done += step
            yield step
        if done < self.length:
            for chunk in self.chunks(done):
                yield target.write(chunk)

    def _copy_in_kernel(self, target: BinaryIO) -> Iterator[int]:
        """Copy as much as the kernel will, which may be nothing. It makes reflinks where it can."""
        if not hasattr(os, "copy_file_range"):
            return
        target.flush()
        start = target.tell()
        done = 0
        with self.file.reading() as source:
            while count := min(_KERNEL_STEP, self.length - done):
                try:
                    step = os.copy_file_range(
                        source.fileno(), target.fileno(), count, self.offset + done, start + done
                    )
                except OSError as error:
                    if error.errno not in _NO_KERNEL_COPY:
                        raise
                    step = 0
                if not step:
                    break
                done += step
                yield step
        target.seek(start + done)
