"""The files that belong beside the ONNX models: the config, and the tokenizer or processor."""

import copy
import fnmatch
import json
import tempfile
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

from onnxpass.errors import InputError, one_line
from onnxpass.exporter.hf.loading import PROCESSOR_FILES, Source
from onnxpass.storage.options import output_file

_CONFIG, _GENERATION_CONFIG = "config.json", "generation_config.json"
_CHECKPOINTS = ("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin*")


def gather(source: Source, output: Path) -> dict[Path, bytes]:
    """The contents, by their place in `output`. The model's own folder has them already."""
    if source.folder and output.exists() and output.samefile(source.folder):
        return {}
    model, config = source.model, copy.deepcopy(source.model.config)
    config.architectures = config.architectures or [type(model).__name__]
    with tempfile.TemporaryDirectory() as staging:
        config.to_json_file(Path(staging, _CONFIG))
        if model.can_generate() and getattr(model, "generation_config", None):
            model.generation_config.to_json_file(Path(staging, _GENERATION_CONFIG))
        if source.processor is not None:
            source.processor.save_pretrained(staging)
        files = _files(Path(staging), ["*"])
        if source.processor is None and source.folder:
            files += _files(source.folder, PROCESSOR_FILES)
        contents = {output_file(output / file.name): file.read_bytes() for file in files}
    old = output / _CONFIG
    is_a_checkpoint = old.exists() and _files(output, _CHECKPOINTS)
    if is_a_checkpoint and _settings(old.read_bytes()) != _settings(contents[old]):
        raise InputError(f"{output} holds a checkpoint with another {_CONFIG}; choose another output")
    return dict(sorted(contents.items()))


def write(contents: Mapping[Path, bytes]) -> tuple[Path, ...]:
    for path, content in contents.items():
        fresh = path.with_name(f"{path.name}.new")
        try:
            fresh.write_bytes(content)
            fresh.replace(path)  # Never write through the path, which may be a link into the hub's cache.
        except OSError as error:
            fresh.unlink(missing_ok=True)
            raise InputError(f"cannot write {path}: {one_line(error)}; export again") from error
    return tuple(contents)


def leftovers(output: Path, models: Collection[Path], companions: Collection[Path]) -> list[str]:
    """A note on the files of an earlier export, which could be taken for this model's."""
    patterns = ("*.onnx", _GENERATION_CONFIG, *PROCESSOR_FILES) if companions else ("*.onnx",)
    names = [file.name for file in _files(output, patterns) if file not in (*models, *companions)]
    return [f"{output} also holds files that this export did not write: {', '.join(names)}"] if names else []


def _files(folder: Path, patterns: Iterable[str]) -> list[Path]:
    files = (file for file in sorted(folder.iterdir()) if file.is_file())
    return [file for file in files if any(fnmatch.fnmatch(file.name, pattern) for pattern in patterns)]


def _settings(config: bytes) -> Any:
    try:
        return json.loads(config) | {"transformers_version": None}
    except (ValueError, TypeError):
        return config
