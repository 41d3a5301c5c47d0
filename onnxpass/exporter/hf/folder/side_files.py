"""The files that belong beside the ONNX models: the config, and the tokenizer or processor."""

import copy
import json
import tempfile
from collections.abc import Collection, Mapping
from pathlib import Path, PurePosixPath
from typing import Any

from onnxpass.errors import InputError, one_line
from onnxpass.exporter.hf.loading.location import WEIGHT_FILES
from onnxpass.exporter.hf.loading.sentence_modules import module_files
from onnxpass.exporter.hf.loading.source import ModelSource
from onnxpass.exporter.hf.loading.tokenizer_files import read_settings, tokenizer_file_names, tokenizer_files
from onnxpass.framework.export_folder import DIGESTS
from onnxpass.storage.options import output_file

_CONFIG, _GENERATION_CONFIG = "config.json", "generation_config.json"
# Entries of a config that say nothing of the model.
INCIDENTAL = dict.fromkeys(("transformers_version", "transformers.js_config", DIGESTS))


def gather(source: ModelSource, output: Path) -> dict[Path, bytes]:
    """Return the side files' contents by their paths in `output`: none if that is the model's own folder."""
    # An adapter's folder may lack the config.
    if source.folder and (output / _CONFIG).exists() and output.samefile(source.folder):
        return {}
    with tempfile.TemporaryDirectory() as staging:
        files = _collect(source, Path(staging))
        contents = {output_file(output / name): file.read_bytes() for name, file in files.items()}
    old = output / _CONFIG
    if holds_checkpoint(output) and read_settings(old) | INCIDENTAL != json.loads(contents[old]) | INCIDENTAL:
        raise InputError(f"{output} holds a checkpoint with another {_CONFIG}; choose another output")
    return dict(sorted(contents.items()))


def holds_checkpoint(folder: Path) -> bool:
    return (folder / _CONFIG).exists() and any(any(folder.glob(pattern)) for pattern in WEIGHT_FILES)


def _collect(source: ModelSource, staging: Path) -> dict[str, Path]:
    """Return each side file by its relative path. Those that must be generated are written to `staging`."""
    model = source.model
    config = copy.deepcopy(model.config)
    config.architectures = config.architectures or [type(model).__name__]
    config.to_json_file(staging / _CONFIG)
    if model.can_generate() and getattr(model, "generation_config", None):
        model.generation_config.to_json_file(staging / _GENERATION_CONFIG)
    if source.processor is not None:
        source.processor.save_pretrained(str(staging))
    files = {file.relative_to(staging).as_posix(): file for file in staging.rglob("*") if file.is_file()}
    if source.processor is None and source.folder:
        files |= tokenizer_files(source.folder, config)
    if source.task.name == "feature-extraction":
        files |= module_files(source.folder)
    return files


def write(contents: Mapping[Path, bytes]) -> tuple[Path, ...]:
    """Write each file under a temporary name and then rename it. Return the paths."""
    for path, content in contents.items():
        fresh = path.with_name(f"{path.name}.new")
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            fresh.write_bytes(content)
            fresh.replace(path)  # Never write through the path, which may be a link into the hub's cache.
        except OSError as error:
            fresh.unlink(missing_ok=True)
            raise InputError(f"cannot write {path}: {one_line(error)}; export again") from error
    return tuple(contents)


def leftovers(output: Path, config: Any, models: Collection[Path], companions: Collection[Path]) -> list[str]:
    """Return a note on any files of an earlier export, which could be taken for this model's."""
    has_config = output / _CONFIG in companions  # Otherwise this is the model's own folder.
    related = {_GENERATION_CONFIG, *tokenizer_file_names(output, config)} if has_config else set()
    patterns = {"*.onnx", *(PurePosixPath(name).with_suffix(".*").as_posix() for name in related)}
    files = {file for pattern in patterns for file in output.glob(pattern)} - {*models, *companions}
    names = ", ".join(sorted(file.relative_to(output).as_posix() for file in files))
    return [f"{output} also holds files that this export did not write: {names}"] if names else []
