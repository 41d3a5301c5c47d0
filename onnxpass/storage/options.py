"""The options of a save, checked once for the command and for Python. Nothing here imports onnx."""

import dataclasses
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from onnxpass.errors import InputError, did_you_mean
from onnxpass.units import parse_size

DATA_FORMATS = ("plain", "safetensors")
DATA_SUFFIXES = (".data", "_data")
DEFAULT_SIZE_THRESHOLD = 1024

_IMPLY_DATA_FILES = ("external_data", "size_threshold", "max_shard_size", "data_format", "data_suffix")
_CONTRADICTIONS = {
    "embed_data": ("share_data", *_IMPLY_DATA_FILES),
    "share_data": ("external_data", "max_shard_size", "data_format", "dedupe_weights"),
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class SaveOptions:
    """The layout that the user asked for. False and None leave the choice to the model's own layout."""

    external_data: bool = False
    embed_data: bool = False
    share_data: bool = False
    size_threshold: int | None = None
    max_shard_size: int | None = None
    data_format: str | None = None
    dedupe_weights: bool = False
    data_suffix: str | None = None

    @classmethod
    def of(cls, keywords: Mapping[str, Any]) -> "SaveOptions":
        """Read the keywords of `save`, whose sizes may be text."""
        sizes = {name: optional_size(keywords.get(name)) for name in ("size_threshold", "max_shard_size")}
        return cls(**{**keywords, **sizes})

    def __post_init__(self) -> None:
        for name, others in _CONTRADICTIONS.items():
            other = next(filter(self._given, others), None)
            if other and self._given(name):
                raise InputError(f"{_flag(name)} and {_flag(other)} contradict each other; give one of them")
        self._normalize_choice("data_format", DATA_FORMATS)
        self._normalize_choice("data_suffix", DATA_SUFFIXES)
        if self.data_suffix and self.data_format == "safetensors":
            raise InputError("--data-suffix names plain data files; leave it out, or leave out --data-format")
        if self.max_shard_size == 0:
            raise InputError("--max-shard-size must be more than 0; write it like 2GB")

    def _normalize_choice(self, name: str, choices: tuple[str, ...]) -> None:
        given = getattr(self, name)
        if given is None:
            return
        word = str(given).lower()
        if word not in choices:
            hint = did_you_mean(word, choices)
            raise InputError(f"{_flag(name)} is {' or '.join(choices)}, not {given!r}{hint}")
        object.__setattr__(self, name, word)

    @property
    def asks_for_data_files(self) -> bool:
        return any(map(self._given, _IMPLY_DATA_FILES))

    def _given(self, name: str) -> bool:
        value = getattr(self, name)
        return value is not None and value is not False


def as_path(path: object) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise InputError(f"a {type(path).__name__} is not a path; give the name of an .onnx file")
    if "\0" in os.fspath(path):
        raise InputError(f"{path!r} is not a path; leave out the null character")
    return Path(path)


def output_file(path: str | os.PathLike[str]) -> Path:
    """Return the output's path, refusing one that cannot be a file.

    Pass the text as the user typed it, since `Path` drops a trailing slash.
    """
    given = as_path(path)
    if os.fspath(path).endswith(("/", "/.", os.sep)) or given.name in ("", "..") or given.is_dir():
        raise InputError(f"{path} is a directory; give a file name such as {given / 'model.onnx'}")
    if given.exists() and not given.is_file():
        raise InputError(f"{path} is not a regular file; choose another output")
    for folder in given.parents:
        if folder.is_file():
            raise InputError(f"{folder} is a file, so it cannot hold {given.name}; choose another output")
    return given


def optional_size(size: int | str | None) -> int | None:
    return None if size is None else parse_size(size)


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")
