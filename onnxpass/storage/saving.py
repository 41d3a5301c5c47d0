"""Writing a model: plan the layout, claim the names, stream the data, commit."""

import dataclasses
import errno
import os
import shutil
from pathlib import Path, PureWindowsPath

import onnx_ir as ir

from onnxpass.errors import InputError, one_line
from onnxpass.gc_pause import collection_paused
from onnxpass.storage.commit.ownership import Ownership
from onnxpass.storage.commit.survivors import Survivors
from onnxpass.storage.commit.transaction import Transaction, locked_folder, remove
from onnxpass.storage.options import Options, optional_size, output_file
from onnxpass.storage.read.references import real
from onnxpass.storage.write.checksums import file_checksum
from onnxpass.storage.write.plan import Plan
from onnxpass.storage.write.streaming import Progress, ShardWriter
from onnxpass.units import format_size

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, None)  # numpy reports a short write with no number.


@dataclasses.dataclass(frozen=True)
class Saved:
    """What a save wrote: the graph file, then its data files; their total size; what to tell the user."""

    files: tuple[Path, ...]
    bytes_written: int
    notes: tuple[str, ...] = ()


def save(
    model: ir.Model,
    path: str | os.PathLike[str],
    *,
    external_data: bool = False,
    embed_data: bool = False,
    share_data: bool = False,
    size_threshold: int | str | None = None,
    max_shard_size: int | str | None = None,
    data_format: str | None = None,
    dedupe_weights: bool = False,
    data_suffix: str | None = None,
    progress: Progress | None = None,
) -> Saved:
    """Write the model so that, whatever goes wrong, `path` holds the old model or the new one, whole.

    With no option the model keeps the kind of layout that it was loaded with, and moves to external data if
    it would pass 2 GiB. Sizes are bytes, or text such as "2GB".

    Args:
        external_data: Write the weights to `path.data`.
        embed_data: Write one file.
        share_data: Refer to the data files that the model was loaded from, and write only new tensors.
        size_threshold: Tensors smaller than this stay in the graph.
        max_shard_size: Split the data into files of at most this size.
        data_format: "plain" or "safetensors".
        dedupe_weights: Store equal weights once.
        data_suffix: ".data", or "_data" for the name that Optimum and transformers.js fetch.
        progress: Called with the bytes of data written so far, and their total.
    """
    if not isinstance(model, ir.Model):
        raise InputError(
            f"save takes an onnx_ir.Model, not a {type(model).__name__}; "
            "use `onnx_ir.from_proto(proto)`, or an ONNXProgram's `.model`"
        )
    if not isinstance(external_data, bool):
        raise InputError("external_data is True or False; the data file is named after the model")
    options = Options(
        external_data=external_data,
        embed_data=embed_data,
        share_data=share_data,
        size_threshold=optional_size(size_threshold),
        max_shard_size=optional_size(max_shard_size),
        data_format=data_format,
        dedupe_weights=dedupe_weights,
        data_suffix=data_suffix,
    )
    try:
        given = output_file(path)
        out = real(given.parent) / given.name  # A link at the path itself is replaced, never followed.
        with collection_paused():
            plan = Plan(model, out.parent, options)
        if plan.shards:
            _check_name(out.name)
        with locked_folder(out.parent) as folder:
            saved = _write(plan, out, folder, progress)
    except OSError as error:
        way_out = "free some space" if error.errno in _NO_ROOM else "check the folder"
        cause = error.strerror or one_line(error)
        raise InputError(f"cannot write {path}: {cause}; {way_out}, or choose another output") from error
    return dataclasses.replace(saved, files=tuple(given.with_name(file.name) for file in saved.files))


def _write(plan: Plan, out: Path, folder: int | None, progress: Progress | None) -> Saved:
    owned = Ownership(out, plan)
    notes = [*plan.notes, *owned.notes]
    if out.is_symlink():
        notes.append(f"{out.name} was a link; it is a file now, and what it led to is unchanged")
    remove(owned.debris)
    _check_space(plan, out, graphs=2 if owned.takes_over_names else 1)
    plan.fill_graph()
    transaction = Transaction(out, owned.names, owned.old_data, folder)
    survivors = failure = None
    try:
        writer = ShardWriter(plan.shards, progress)
        for shard in plan.shards:
            with transaction.new_data_file() as stream:
                writer.write(shard, stream)
        checksums = [file_checksum(file) for file in transaction.staged if plan.wants_checksums]
        survivors = Survivors(plan, owned.doomed, out)
        transaction.commit(lambda names: plan.graph(names, checksums), detour=owned.takes_over_names)
    except OSError as error:
        failure = error
    finally:
        data = transaction.published()
        if survivors and data is not None:
            survivors.move(data, checksums)
        leftovers = transaction.finish(data, owned.stale)
    if data is None:
        assert failure is not None
        raise failure
    if failure:
        notes.append(
            f"the model is saved and whole, but tidying up failed ({one_line(failure)}); save it again"
        )
    notes += [f"could not remove {path}, which the model does not need" for path in leftovers]
    return Saved((out, *data), transaction.graph_size + sum(s.size for s in plan.shards), tuple(notes))


def _check_name(name: str) -> None:
    """The graph spells out the names of its data files, which are made from this one."""
    if PureWindowsPath(name).anchor or name.encode(errors="replace").decode() != name:
        raise InputError(f"{name!r} is not UTF-8 or starts like a Windows path; choose another output")


def _check_space(plan: Plan, out: Path, graphs: int) -> None:
    needed = graphs * plan.graph_size + sum(shard.size for shard in plan.shards)
    disk = shutil.disk_usage(out.parent)
    if disk.total and needed > disk.free:  # Some mounts report no size at all.
        raise InputError(
            f"the model needs {format_size(needed)} in {out.parent}, where {format_size(disk.free)} is free; "
            "free some space, choose another output, or use --share-data"
        )
