"""Writing a model: plan the layout, claim the names, stream the data, commit."""

import dataclasses
import errno
import os
import shutil
from pathlib import Path, PureWindowsPath
from typing import Any

import onnx_ir as ir

from onnxpass.errors import InputError, one_line
from onnxpass.gc_pause import collection_paused
from onnxpass.storage.commit.live_tensors import LiveTensors
from onnxpass.storage.commit.ownership import Ownership
from onnxpass.storage.commit.transaction import Transaction, locked_folder, remove
from onnxpass.storage.options import SaveOptions, optional_size, output_file
from onnxpass.storage.read.references import real_path
from onnxpass.storage.write.checksums import file_checksum
from onnxpass.storage.write.plan import SavePlan
from onnxpass.storage.write.shard_writer import Progress, ShardWriter
from onnxpass.units import format_size

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, None)  # numpy reports a short write with no number.


@dataclasses.dataclass(frozen=True)
class Saved:
    """What `save` wrote.

    Attributes:
        files: The graph file, then its data files.
        bytes_written: Their total size.
        notes: What to tell the user, such as that the data got another name.
    """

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

    Raises:
        InputError: The options contradict each other, the model cannot be stored whole, or writing failed.

    Example:
        saved = onnxpass.save(model, "out/model.onnx", max_shard_size="2GB")
    """
    if not isinstance(model, ir.Model):
        raise InputError(
            f"save takes an onnx_ir.Model, not a {type(model).__name__}; "
            "use `onnx_ir.from_proto(proto)`, or an ONNXProgram's `.model`"
        )
    if not isinstance(external_data, bool):
        raise InputError("external_data is True or False; the data file is named after the model")
    options = SaveOptions(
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
        out = real_path(given.parent) / given.name  # A link at the path itself is replaced, never followed.
        with collection_paused():
            plan = SavePlan(model, out.parent, options)
        if plan.shards:
            _check_name(out.name)
        with locked_folder(out.parent) as folder:
            saved = _write(plan, out, folder, progress)
    except OSError as error:
        way_out = "free some space" if error.errno in _NO_ROOM else "check the folder"
        cause = error.strerror or one_line(error)
        raise InputError(f"cannot write {path}: {cause}; {way_out}, or choose another output") from error
    return dataclasses.replace(saved, files=tuple(given.with_name(file.name) for file in saved.files))


def data_file_sizes(model: ir.Model, path: Path, **options: Any) -> list[int]:
    """Return the sizes of the data files that `save` would write with these keywords. Nothing is written."""
    with collection_paused():
        plan = SavePlan(model, real_path(path.parent), SaveOptions.of(options))
    return [shard.size for shard in plan.shards]


def _write(plan: SavePlan, out: Path, folder: int | None, progress: Progress | None) -> Saved:
    """Write and commit the planned files. `folder` is the descriptor of the locked output folder."""
    owned = Ownership(out, plan)
    notes = [*plan.notes, *owned.notes]
    if out.is_symlink():
        notes.append(f"{out.name} was a link; it is a file now, and what it led to is unchanged")
    remove(owned.debris)
    _check_space(plan, out, graphs=2 if owned.takes_over_names else 1)
    plan.fill_graph()
    transaction = Transaction(out, owned.names, owned.old_data, folder)
    live_tensors = failure = None
    try:
        writer = ShardWriter(plan.shards, progress)
        for shard in plan.shards:
            with transaction.new_data_file() as stream:
                writer.write(shard, stream)
        checksums = [file_checksum(file) for file in transaction.staged if plan.wants_checksums]
        live_tensors = LiveTensors(plan, owned.replaced, out)
        transaction.commit(lambda names: plan.graph(names, checksums), detour=owned.takes_over_names)
    except OSError as error:
        failure = error
    finally:
        data = transaction.published()
        if live_tensors and data is not None:
            live_tensors.move(data, checksums)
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
    """Refuse an output's name from which no valid location of a data file can be made."""
    if PureWindowsPath(name).anchor or name.encode(errors="replace").decode() != name:
        raise InputError(f"{name!r} is not UTF-8 or starts like a Windows path; choose another output")


def _check_space(plan: SavePlan, out: Path, graphs: int) -> None:
    needed = graphs * plan.graph_size + sum(shard.size for shard in plan.shards)
    disk = shutil.disk_usage(out.parent)
    if disk.total and needed > disk.free:  # Some mounts report no size at all.
        raise InputError(
            f"the model needs {format_size(needed)} in {out.parent}, where {format_size(disk.free)} is free; "
            "free some space, choose another output, or use --share-data"
        )
