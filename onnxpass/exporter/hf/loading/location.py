"""Where a checkpoint's files are, and which folder a model object was loaded from.

A model remembers only its repository or its top folder, and neither the revision nor the subfolder. So every
checkpoint under that name is a candidate, and the weights tell them apart.
"""

import contextlib
import json
import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import huggingface_hub
import safetensors
import torch
from transformers import utils

from onnxpass.errors import InputError, one_line
from onnxpass.exporter.hf.loading.tokenizer_files import tokenizer_file_names, tokenizer_files
from onnxpass.exporter.messages import warn

# With "*" for a variant, or for the number of a shard.
WEIGHT_FILES = tuple(name.replace(".", "*.") for name in (utils.SAFE_WEIGHTS_NAME, utils.WEIGHTS_NAME))
CARD = "README.md"
_MAX_SUBFOLDER_DEPTH = 3


class _Checkpoint(NamedTuple):
    """A folder with a config. `snapshot` is the folder of its revision, if it is in the hub's cache."""

    folder: Path
    snapshot: Path | None


class Location(NamedTuple):
    """A checkpoint as `from_pretrained` takes it: a folder or a hub id, with a revision and a subfolder."""

    name: str
    revision: str | None = None
    subfolder: str = ""

    @property
    def options(self) -> dict[str, Any]:
        return {"revision": self.revision, "subfolder": self.subfolder}

    def find(self, file: str) -> Path | None:
        """Return one of the checkpoint's files, downloaded if need be, or None if it has no such file."""
        try:
            found = utils.cached_file(self.name, file, **self.options)
        except OSError:
            return None
        return Path(found) if found else None

    def read_json(self, file: str) -> dict[str, Any]:
        """Return the settings in one of the checkpoint's files, or none if it has no such file."""
        path = self.find(file)
        try:
            return dict(json.loads(path.read_bytes())) if path else {}
        except (ValueError, TypeError) as error:
            raise InputError(f"{path} is no JSON object ({one_line(error)}); mend it") from error

    def folder(self, config: Any, known_file: str = utils.CONFIG_NAME) -> Path | None:
        """Return the folder that holds `known_file`, after downloading the tokenizer's files."""
        if Path(self.name).is_dir():
            return Path(self.name, self.subfolder)
        file = PurePosixPath(self.subfolder, known_file)
        cached = huggingface_hub.try_to_load_from_cache(self.name, str(file), revision=self.revision)
        if not isinstance(cached, str):
            return None
        snapshot = Path(cached).parents[len(file.parts) - 1]
        return _completed(_Checkpoint(Path(cached).parent, snapshot), self.name, config)


def folder_of_model(model: Any, processor: Any) -> Path | None:
    """Return the model's own folder, or one with the same tokenizer. None, with a warning, if in doubt."""
    name = model.name_or_path
    candidates = list(_checkpoints(name, processor)) if name else []
    if name and not candidates:
        _warn_of_lost_files(model, processor)
        return None
    if len(candidates) > 1:
        candidates = [c for c in candidates if _holds_weights_of(c.folder, model)] or candidates
    if processor is not None:
        return candidates[0].folder if len(candidates) == 1 else None
    return _with_common_tokenizer(candidates, model)


def _with_common_tokenizer(candidates: list[_Checkpoint], model: Any) -> Path | None:
    """Return the first candidate's folder if all have the same tokenizer, and otherwise warn."""
    name = model.name_or_path
    folders = [_completed(candidate, name, model.config) for candidate in candidates]
    tokenizers = [
        {n: f.read_bytes() for n, f in tokenizer_files(folder, model.config).items()} for folder in folders
    ]
    if any(tokenizer != tokenizers[0] for tokenizer in tokenizers):
        warn(
            f"no tokenizer is saved: {name} has several revisions or subfolders with different ones, and the "
            "weights do not tell which is the model's; pass it as `processor`"
        )
        return None
    return folders[0] if folders else None


def _warn_of_lost_files(model: Any, processor: Any) -> None:
    """Warn of what cannot be copied. The hub's main branch may have another tokenizer than the model."""
    if processor is None or model.base_model is model:
        lost = "tokenizer or processor" if processor is None else "pooling module of sentence-transformers"
        warn(
            f"no {lost} is saved, since the files of {model.name_or_path} cannot be found; give the "
            "checkpoint's id or folder in place of the model"
        )


def _checkpoints(name: str, processor: Any) -> Iterator[_Checkpoint]:
    """Yield every checkpoint under a folder or a hub id, in any cached revision or subfolder."""
    is_local = Path(name).is_dir()
    for root in [Path(name)] if is_local else _snapshots(name, processor):
        for depth in range(_MAX_SUBFOLDER_DEPTH + 1):
            for config in sorted(root.glob("*/" * depth + utils.CONFIG_NAME)):
                if not depth or any(any(config.parent.glob(pattern)) for pattern in WEIGHT_FILES):
                    yield _Checkpoint(config.parent, None if is_local else root)


def _snapshots(repository: str, processor: Any) -> list[Path]:
    """Return a repository's snapshots in the default cache, and in any other that is seen to be in use."""
    name = "--".join(["models", *repository.split("/")])
    folders = {Path(huggingface_hub.constants.HF_HUB_CACHE, name), *_cache_folders(processor, name)}
    return sorted({snapshot.resolve() for folder in folders for snapshot in folder.glob("snapshots/*")})


def _cache_folders(processor: Any, name: str) -> Iterator[Path]:
    """Find the repository's folders in other caches, from the tokenizer's paths and the mapped files.

    A model itself forgets its `cache_dir`.
    """
    settings = getattr(getattr(processor, "tokenizer", processor), "init_kwargs", {})
    paths = [value for value in settings.values() if isinstance(value, str)]
    with contextlib.suppress(OSError):  # Only Linux lists the mapped files.
        mapped = os.fsdecode(Path("/proc/self/maps").read_bytes())
        paths += (line.split(maxsplit=5)[-1] for line in mapped.splitlines())
    return (folder for path in paths if name in path for folder in Path(path).parents if folder.name == name)


def _holds_weights_of(folder: Path, model: Any) -> bool:
    """Whether the folder's safetensors match the model, in the first row of each weight that both have."""
    prefix = f"{model.base_model_prefix}."
    weights = {name.removeprefix(prefix): weight for name, weight in model.named_parameters() if weight.ndim}
    verdicts = []
    for file in folder.glob(WEIGHT_FILES[0]):
        with (
            contextlib.suppress(safetensors.SafetensorError, OSError),
            safetensors.safe_open(file, "pt") as stored,
        ):
            for name in stored.keys():  # noqa: SIM118  It is no dict.
                if (weight := weights.get(name.removeprefix(prefix))) is not None:
                    verdicts.append(torch.equal(stored.get_slice(name)[:1].to(weight.dtype), weight[:1]))
    return bool(verdicts) and all(verdicts)


def _completed(checkpoint: _Checkpoint, repository: str, config: Any) -> Path:
    """Download that revision's card and tokenizer, whose settings may name more files. Return the folder."""
    folder, snapshot = checkpoint
    asked: set[str] = set()
    while snapshot is not None and (names := tokenizer_file_names(folder, config) - asked):
        asked |= names
        patterns = [(folder.relative_to(snapshot) / name).as_posix() for name in names] + [CARD]
        try:
            huggingface_hub.snapshot_download(
                repository, revision=snapshot.name, allow_patterns=patterns, cache_dir=snapshot.parents[2]
            )
        except Exception as error:  # The hub's errors and the network's share no base.
            warn(f"only cached files of the tokenizer or processor are copied: {one_line(error, 200)}")
            break
    return folder
