"""Replacing a graph and its data files so that, at every moment, the path holds one whole model.

Everything is first written under fresh names and flushed. If the data's names are free, the data is renamed,
and renaming the graph is the commit. If the old model still holds them, the save takes a detour:

1. Rename a graph that refers to the fresh names. This is the commit; the old data has no reader now.
2. Give each data file its final name as a second link (or a copy, where there are no links).
3. Rename a graph that refers to the final names, and drop the fresh ones.
"""

import contextlib
import errno
import itertools
import os
import secrets
import shutil
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import BinaryIO

TEMPORARY = r"\.new-[0-9a-f]{8}-\d+\.(data|safetensors|tmp)"


class Transaction:
    """One atomic replacement of a model's files.

    Write the data with `new_data_file`, call `commit`, and whatever happened call `finish`. `old_data` are
    the data files of the model being replaced, whose permissions the new data inherits.
    """

    def __init__(self, out: Path, names: Sequence[str], old_data: Sequence[Path], folder: int | None) -> None:
        self._out = out
        self._old_data = old_data
        self._folder = folder
        self._finals = [out.with_name(name) for name in names]
        self._token = secrets.token_hex(4)
        self._temporaries: list[Path] = []
        self._placed: list[Path] = []
        # Each graph whose rename was attempted, with the data that it refers to.
        self._attempts: list[tuple[Path, list[Path]]] = []
        self.staged: list[Path] = []
        self.graph_size = 0

    @contextlib.contextmanager
    def new_data_file(self) -> Iterator[BinaryIO]:
        """Open the next data file under a temporary name."""
        final = self._finals[len(self.staged)]
        self.staged.append(self._fresh(".safetensors" if final.suffix == ".safetensors" else ".data"))
        with self._create(self.staged[-1], like=[final, *self._old_data[:1], self._out]) as stream:
            yield stream

    def commit(self, graph: Callable[[list[str]], bytes], *, detour: bool) -> None:
        """Rename the files into place. `graph` returns the graph's bytes for data files of given names."""
        interim_graph = self._stage_graph(graph, self.staged) if detour else None
        final_graph = self._stage_graph(graph, self._finals)
        if interim_graph:
            self._publish(interim_graph, self.staged)
        for staged, final in zip(self.staged, self._finals, strict=True):
            self._placed.append(final)
            if detour:
                self._link(staged, final)
            else:
                staged.replace(final)
        self._publish(final_graph, self._finals)

    def published(self) -> list[Path] | None:
        """Return the data files of the new model, or None if the path still holds the old one.

        This asks the disk, since an interrupt can come between a rename and any record of it.
        """
        for graph, data in reversed(self._attempts):
            try:
                graph.lstat()
            except FileNotFoundError:
                return data
        return None

    def finish(self, data: list[Path] | None, stale: Iterable[Path]) -> list[Path]:
        """Remove what the published model does not need. Return the files that could not be removed."""
        needed = set(data or ())
        unneeded = [*self._temporaries, *self._placed, *(() if data is None else stale)]
        return remove(path for path in unneeded if path not in needed)

    def _fresh(self, suffix: str) -> Path:
        name = f"{self._out.name}.new-{self._token}-{len(self._temporaries)}{suffix}"
        self._temporaries.append(self._out.with_name(name))
        return self._temporaries[-1]

    @contextlib.contextmanager
    def _create(self, path: Path, like: Sequence[Path]) -> Iterator[BinaryIO]:
        """Create a file with the permissions of the first of `like` that exists. Sync it at the end."""
        old = next((file.stat() for file in like if file.is_file()), None)
        mode = 0o600 if old else 0o666
        with open(path, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as stream:
            if old:
                _copy_access(old, path)
            yield stream
            stream.flush()
            _sync(stream.fileno())

    def _stage_graph(self, graph: Callable[[list[str]], bytes], data: list[Path]) -> Path:
        path = self._fresh(".tmp")
        with self._create(path, like=[self._out]) as stream:
            self.graph_size = stream.write(graph([file.name for file in data]))
        return path

    def _publish(self, graph: Path, data: list[Path]) -> None:
        """Rename a staged graph to the output's path, once its data's names are safely on disk."""
        if data:
            self._sync_folder()
        self._attempts.append((graph, data))
        graph.replace(self._out)
        self._sync_folder()

    def _link(self, staged: Path, final: Path) -> None:
        final.unlink(missing_ok=True)
        try:
            os.link(staged, final)
        except OSError:
            with staged.open("rb") as source, self._create(final, like=[staged]) as copy:
                shutil.copyfileobj(source, copy, 1 << 20)

    def _sync_folder(self) -> None:
        """Make the renames so far outlast a power cut, on the file systems that can."""
        if self._folder is not None:
            try:
                _sync(self._folder)
            except OSError as error:
                if error.errno not in (errno.EINVAL, errno.ENOTSUP):
                    raise


def _sync(descriptor: int) -> None:
    os.fsync(descriptor)
    if sys.platform == "darwin":  # There, fsync leaves the data in the drive's cache.
        import fcntl

        with contextlib.suppress(OSError):  # Network mounts refuse it.
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)


def _copy_access(old: os.stat_result, path: Path) -> None:
    """Give a file the owner, group and mode of `old`, as far as the user and the file system may."""
    if sys.platform != "win32":
        for user, group in ((-1, old.st_gid), (old.st_uid, -1)):
            with contextlib.suppress(OSError):
                os.chown(path, user, group)
    with contextlib.suppress(PermissionError):
        path.chmod(old.st_mode & 0o777)


def remove(paths: Iterable[Path]) -> list[Path]:
    """Remove the files, and return those that could not be removed."""
    kept = []
    for path in paths:
        try:
            path.unlink(missing_ok=True)
        except OSError:
            kept.append(path)
    return kept


@contextlib.contextmanager
def locked_folder(folder: Path) -> Iterator[int | None]:
    """Create the folder, lock it against other saves, and yield its descriptor (None on Windows).

    On failure, the folders that were created are removed again.
    """
    made = list(itertools.takewhile(lambda path: not path.exists(), (folder, *folder.parents)))
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if sys.platform == "win32":
            yield None
            return
        import fcntl

        descriptor = os.open(folder, os.O_RDONLY)
        try:
            with contextlib.suppress(OSError):  # Some network file systems have no locks.
                fcntl.flock(descriptor, fcntl.LOCK_EX)
            yield descriptor
        finally:
            os.close(descriptor)
    except BaseException:
        for path in made:
            with contextlib.suppress(OSError):
                path.rmdir()
        raise
