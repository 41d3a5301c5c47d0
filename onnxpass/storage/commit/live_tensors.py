"""Keeping tensors in memory valid when a save replaces or removes the files that they read.

A tensor whose bytes were just written reads them from the new file. Another, such as the operand of a recipe
or a weight that only a clone still has, keeps its old file open; or, when it is a small part of the file or
there are too many files, gets a copy in one nameless file.
"""

import collections
import contextlib
import functools
import itertools
import os
import tempfile
from collections.abc import Iterable
from pathlib import Path

import onnx_ir as ir

from onnxpass.storage.write.plan import SavePlan
from onnxpass.storage.write.skeleton import Hole
from onnxpass.tensors.file_ranges import DataFile, HeldFile, Range, Stamp
from onnxpass.tensors.files import FileTensor, SparseTensor, is_in_memory
from onnxpass.tensors.recipes import leaves

_MOST_HELD_FILES = 24 if os.name == "posix" else 0  # Windows cannot remove a file that is open.
_WORTH_HOLDING = 16 << 20


class LiveTensors:
    """The tensors in memory that read the files which a save replaces.

    Create it before the commit, where it may fail and changes nothing. Call `move` after the commit.
    """

    def __init__(self, plan: SavePlan, replaced: set[Path], out: Path) -> None:
        self._plan = plan
        self._folder = out.parent
        stamps = {str(path): Stamp.of(path) for path in replaced if path.is_file() and not path.is_symlink()}
        self._tensors = [
            tensor
            for tensor in FileTensor.alive()
            if tensor.path in stamps and not tensor.problem and tensor.valid()
            if tensor.source.file.stamp == stamps[tensor.path]
        ]
        self._copies = {
            hole.tensor.source.key: blob
            for hole, blob in plan.written.items()
            if isinstance(hole.tensor, FileTensor)
        }
        self._kept = self._keep(t.source for t in self._tensors if t.source.key not in self._copies)
        self._foreign = _foreign_tensors(plan, stamps.keys() - {str(out)})
        self._replaces_source = bool(self._foreign) or not replaced.isdisjoint(plan.origin.data_files)

    def move(self, data: list[Path], checksums: list[str]) -> None:
        """Point each tensor at the new `data` files, or at the bytes that were kept for it."""
        for foreign in self._foreign:
            foreign.invalidate()  # It would read the new file at its old offset.
        files = [DataFile(self._folder, path.name, path, Stamp.of(path)) for path in data]
        for tensor in self._tensors:
            key = tensor.source.key
            if blob := self._copies.get(key):
                checksum = checksums[blob.shard] if checksums else None
                tensor.move_to(Range(files[blob.shard], blob.offset, blob.length), checksum)
            else:
                tensor.move_to(self._kept[key])
        moved = set(self._tensors)
        successors = {}
        for hole in self._plan.holes:
            if hole.slot is not None and self._needs_successor(hole, hole.slot.tensor, moved):
                old = id(hole.slot.tensor)
                if old not in successors:
                    successors[old] = self._as_saved(hole, files)
                hole.slot.put(successors[old])

    def _needs_successor(self, hole: Hole, tensor: ir.TensorProtocol, moved: set[FileTensor]) -> bool:
        """Whether the saved model should get a new tensor in place of this one."""
        if isinstance(hole.tensor, FileTensor):  # Once it is in the graph, the old file can be let go.
            return hole.tensor in moved and (tensor is not hole.tensor or hole not in self._plan.written)
        # Nothing tells what a lazy tensor of another library reads.
        is_safe = all(
            is_in_memory(leaf) or isinstance(leaf, FileTensor | SparseTensor) for leaf in leaves(tensor)
        )
        return self._replaces_source and not is_safe

    def _as_saved(self, hole: Hole, files: list[DataFile]) -> ir.TensorProtocol:
        """Return a tensor that reads this weight from where the save put it: a data file, or the graph."""
        hole = self._plan.merged.get(hole, hole)
        if blob := self._plan.written.get(hole):
            return FileTensor(hole.tensor, Range(files[blob.shard], blob.offset, blob.length))
        return ir.serde.TensorProtoTensor(hole.proto)

    def _keep(self, sources: Iterable[Range]) -> dict[tuple[Stamp, int, int], Range]:
        """Return a lasting range for each source, by its key: in the old file held open, or in a copy."""
        by_file: dict[Stamp, list[Range]] = collections.defaultdict(list)
        for source in {source.key: source for source in sources}.values():
            by_file[source.file.stamp].append(source)
        kept = {}
        to_copy = []
        for rank, ranges in enumerate(sorted(by_file.values(), key=_total, reverse=True)):
            if rank < _MOST_HELD_FILES and _total(ranges) >= _WORTH_HOLDING:
                held = HeldFile(self._folder, ranges[0].file.path.open("rb"))
                if held.stamp != ranges[0].file.stamp:
                    raise ranges[0].file.changed()
                kept.update({source.key: source._replace(file=held) for source in ranges})
            else:
                to_copy += ranges
        return kept | (self._copy(to_copy) if to_copy else {})

    def _copy(self, sources: list[Range]) -> dict[tuple[Stamp, int, int], Range]:
        """Copy the ranges into one nameless file, and return their ranges there, by their keys."""
        with contextlib.ExitStack() as on_failure:
            stream = on_failure.enter_context(tempfile.TemporaryFile(dir=self._folder))
            offsets = [0, *itertools.accumulate(sum(source.copy_to(stream)) for source in sources)]
            stream.flush()
            held = HeldFile(self._folder, stream)
            on_failure.pop_all()
        return {s.key: Range(held, offset, s.length) for s, offset in zip(sources, offsets, strict=False)}


def _total(ranges: list[Range]) -> int:
    return sum(source.length for source in ranges)


def _foreign_tensors(plan: SavePlan, paths: set[str]) -> list[ir.ExternalTensor]:
    """Return the model's tensors from `onnx_ir.load` that read these files, also behind recipes."""
    real = functools.cache(os.path.realpath)
    found = []
    for hole in plan.holes if paths else ():
        for tensor in leaves(hole.slot.tensor) if hole.slot else ():
            # One in a function does not know its folder, but the tensor that stands in for it does.
            located = hole.tensor if isinstance(hole.tensor, FileTensor) else tensor
            if type(tensor) is ir.ExternalTensor and real(located.path) in paths:  # type: ignore[attr-defined]
                found.append(tensor)
    return found
