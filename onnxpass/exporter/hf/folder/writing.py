"""Writing an export's ONNX files and side files, where the target wants them."""

import dataclasses
import math
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import onnx_ir as ir

from onnxpass import storage
from onnxpass.errors import InputError, did_you_mean
from onnxpass.exporter.hf.folder import side_files
from onnxpass.framework.export_folder import ExportFolder
from onnxpass.measure.run.pieces import weight_bytes
from onnxpass.storage.options import SaveOptions, output_file
from onnxpass.storage.saving import data_file_sizes
from onnxpass.units import format_size


class Written(NamedTuple):
    """What was saved at each model's path, the other files, and notes for the user."""

    models: Mapping[str, storage.Saved]
    other_files: tuple[Path, ...] = ()
    notes: tuple[str, ...] = ()

    @classmethod
    def nothing(cls, names: Iterable[str]) -> "Written":
        return cls(dict.fromkeys(names, storage.Saved((), 0)))


def check_output(output: Path, layout: Mapping[str, Any]) -> None:
    """Raise `InputError` unless a folder can be written at `output` with these options of `onnxpass.save`."""
    known = [field.name for field in dataclasses.fields(SaveOptions)]
    if unknown := sorted(layout.keys() - known):
        raise InputError(f"export_pretrained has no option {unknown[0]!r}{did_you_mean(unknown[0], known)}")
    SaveOptions.of(layout)
    if output.suffix == ".onnx" and not output.is_dir():
        raise InputError(f"the output is a folder of several files; give one such as {output.stem}/")
    existing = next(path for path in (output, *output.absolute().parents) if path.exists())
    if not existing.is_dir() or not os.access(existing, os.W_OK):
        raise InputError(f"{existing} is not a folder that can be written to; choose another output")


def write_folder(
    models: Mapping[str, ir.Model],
    folder: ExportFolder,
    config: Any,
    announce: Callable[[str], None],
) -> Written:
    """Save each model at its path, and then the side files. `config` tells which others are leftovers."""
    output = folder.source.output
    saved = _save_models(models, folder, announce)
    contents = folder.side_files({name: result.files for name, result in saved.items()})
    other_files = side_files.write({output_file(output / name): contents[name] for name in contents})
    notes = [note for result in saved.values() for note in result.notes]
    notes += side_files.leftovers(output, config, [result.files[0] for result in saved.values()], other_files)
    return Written(saved, other_files, tuple(notes))


def _save_models(
    models: Mapping[str, ir.Model],
    folder: ExportFolder,
    announce: Callable[[str], None],
) -> dict[str, storage.Saved]:
    output = folder.source.output
    paths = {name: output_file(output / name) for name in models}
    if min(folder.most_data_files, folder.largest_data_file) < math.inf:
        for name, model in models.items():
            _check_data_files(name, data_file_sizes(model, paths[name], **folder.save_options(model)), folder)
    saved: dict[str, storage.Saved] = {}
    # The largest first: if its layout or the disk refuses it, no file has changed.
    for name in sorted(models, key=lambda name: -weight_bytes(models[name])):
        announce(f"writing {name}")
        try:
            saved[name] = storage.save(models[name], paths[name], **folder.save_options(models[name]))
        except InputError as error:
            if not saved:
                raise
            written = ", ".join(paths[done].name for done in saved)
            raise InputError(f"{error} (the folder is incomplete: only {written} got written)") from error
    return saved


def _check_data_files(name: str, sizes: Sequence[int], folder: ExportFolder) -> None:
    if len(sizes) > folder.most_data_files:
        raise InputError(
            f"{name} would have {len(sizes):,} data files, and the target reads at most "
            f"{folder.most_data_files}; raise --max-shard-size"
        )
    if (largest := max(sizes, default=0)) > folder.largest_data_file:
        raise InputError(
            f"a data file of {name} would take {format_size(largest)}, which the target cannot read; "
            "lower --max-shard-size, or quantize the largest weight"
        )
