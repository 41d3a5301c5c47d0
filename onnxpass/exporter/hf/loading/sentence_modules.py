"""Reading the modules that a sentence-transformers model runs after its transformer.

Only their settings and weights are read. sentence-transformers need not be installed, and no class that a
file names is imported.
"""

import contextlib
import itertools
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import huggingface_hub
import safetensors.torch
import torch

from onnxpass.errors import one_line

# The key of each mode in older settings, in the order in which their results are joined.
POOLING_MODES = {
    "cls": "pooling_mode_cls_token",
    "max": "pooling_mode_max_tokens",
    "mean": "pooling_mode_mean_tokens",
    "mean_sqrt_len_tokens": "pooling_mode_mean_sqrt_len_tokens",
    "weightedmean": "pooling_mode_weightedmean_tokens",
    "lasttoken": "pooling_mode_lasttoken",
}
# The classes of torch.nn, with their ops.
ACTIVATIONS = {"Identity": "Identity", "Tanh": "Tanh", "ReLU": "Relu", "Sigmoid": "Sigmoid", "GELU": "Gelu"}
OUTPUT = "sentence_embedding"

_LIST, _SETTINGS = "modules.json", "config.json"
_WEIGHTS = ("model.safetensors", "pytorch_model.bin")
_TRANSFORMER_SETTINGS = "sentence_bert_config.json"
# These choose how a model is loaded or run, and not what it computes.
_ONLY_FOR_LOADING = ("trust_remote_code", "dtype", "torch_dtype", "attn_implementation", "add_pooling_layer")
_PLAIN_USE = {"method": "forward", "method_output_name": "last_hidden_state"}
_GENERAL_SETTINGS = (_TRANSFORMER_SETTINGS, "config_sentence_transformers.json")
_FOLDER_NAME = re.compile(r"\w[\w.-]*")


class Unsupported(Exception):
    """The model's embedding cannot be exported, for this reason."""


class SentenceModule(NamedTuple):
    """One module after the transformer.

    Attributes:
        path: Its folder.
        kind: "Pooling", "Dense", "LayerNorm" or "Normalize".
        choices: The pooling modes, or a Dense layer's activation.
    """

    path: str
    kind: str
    choices: tuple[str, ...] = ()
    weight: torch.Tensor | None = None
    bias: torch.Tensor | None = None


def is_sentence_model(folder: Path | None) -> bool:
    """Whether the folder lists a pooling module of sentence-transformers."""
    with contextlib.suppress(Unsupported):
        return any(_kind(entry) == "Pooling" for entry in _entries(folder))
    return False


def config_changes(folder: Path | None) -> dict[str, Any]:
    """Return what sentence-transformers changes in the model's config when it loads the transformer."""
    with contextlib.suppress(Unsupported):
        if folder is not None and is_sentence_model(folder):
            return _arguments(_transformer_settings(folder), "config")
    return {}


def read_modules(folder: Path | None, config: Any = None) -> list[SentenceModule]:
    """Return the pooling and the modules after it, or none if this is no sentence-transformers model.

    `config` is that of the transformer which is exported.
    """
    entries = _entries(folder)
    if folder is None or not any(_kind(entry) == "Pooling" for entry in entries):
        return []
    kinds = [_kind(entry) for entry in entries]
    if kinds[:2] != ["Transformer", "Pooling"] or entries[0].get("path") or "Pooling" in kinds[2:]:
        raise Unsupported(f"its modules are {', '.join(kinds)}, and not one transformer and then one pooling")
    _check_transformer(_transformer_settings(folder), config)
    return [_module(folder, entry) for entry in entries[1:] if _kind(entry) != "Dropout"]


def module_files(folder: Path | None) -> dict[str, Path]:
    """Return the files with which sentence-transformers loads an exported folder, by relative path."""
    if folder is None or not is_sentence_model(folder):
        return {}
    names = [_LIST, *_GENERAL_SETTINGS]
    for entry in _entries(folder):
        if _FOLDER_NAME.fullmatch(path := str(entry.get("path"))) and _kind(entry) != "Normalize":
            weights = () if _kind(entry) == "Pooling" else _weight_files(folder, path)
            names += [
                f"{path}/{_SETTINGS}",
                *(f"{path}/{file.name}" for file in itertools.islice(weights, 1)),
            ]
    return {name: file for name in names if (file := _file(folder, name))}


def _transformer_settings(folder: Path) -> dict[str, Any]:
    settings = _json(folder, _TRANSFORMER_SETTINGS) if _file(folder, _TRANSFORMER_SETTINGS) else {}
    if not isinstance(settings, dict):
        raise Unsupported(f"{_TRANSFORMER_SETTINGS} holds no settings")
    return settings


def _arguments(settings: dict[str, Any], owner: str) -> dict[str, Any]:
    """Return the keywords for loading the "config" or the "model", under their older or newer name."""
    arguments = settings.get(f"{owner}_kwargs") or settings.get(f"{owner}_args") or {}
    if not isinstance(arguments, dict):
        raise Unsupported(f"{_TRANSFORMER_SETTINGS} holds no settings for the {owner}")
    return {name: value for name, value in arguments.items() if name not in _ONLY_FOR_LOADING}


def _check_transformer(settings: dict[str, Any], config: Any) -> None:
    """Raise `Unsupported` unless the pooling gets the hidden states of the very model that is exported."""
    changes = _arguments(settings, "config")
    if unmet := [name for name, value in changes.items() if getattr(config, name, value) != value]:
        raise Unsupported(f"{_TRANSFORMER_SETTINGS} has config_args for another {unmet[0]} than the model's")
    if arguments := _arguments(settings, "model"):
        raise Unsupported(f"{_TRANSFORMER_SETTINGS} has model_args, such as {min(arguments)}")
    if (task := settings.get("transformer_task", "feature-extraction")) != "feature-extraction":
        raise Unsupported(f"{_TRANSFORMER_SETTINGS} has the transformer_task {task}")
    modalities = settings.get("modality_config")
    for use in modalities.values() if isinstance(modalities, dict) else ():
        if not isinstance(use, dict) or any(
            use.get(key, usual) != usual for key, usual in _PLAIN_USE.items()
        ):
            raise Unsupported(f"{_TRANSFORMER_SETTINGS} has a modality_config for other hidden states")


def _entries(folder: Path | None) -> list[dict[str, Any]]:
    """Return the entries of `modules.json`, or none if there is no such file."""
    if folder is None or _file(folder, _LIST) is None:
        return []
    entries = _json(folder, _LIST)
    if not isinstance(entries, list) or not all(isinstance(entry, dict) for entry in entries):
        raise Unsupported(f"{_LIST} is no list of modules")
    return entries


def _kind(entry: dict[str, Any]) -> str:
    """Return an entry's class name. One from another package keeps its whole name, as it may do anything."""
    name = str(entry.get("type"))
    return name.rpartition(".")[2] if name.startswith("sentence_transformers.") else name


def _module(folder: Path, entry: dict[str, Any]) -> SentenceModule:
    """Read one entry's settings and weights."""
    path = str(entry.get("path"))
    kind = _kind(entry)
    if kind not in ("Pooling", "Dense", "LayerNorm", "Normalize"):
        raise Unsupported(f"its module {kind} is not supported")
    if not _FOLDER_NAME.fullmatch(path):
        raise Unsupported(f"its module's path {path!r} is no plain folder name")
    is_bare = kind == "Normalize" and _file(folder, f"{path}/{_SETTINGS}") is None
    settings = {} if is_bare else _json(folder, f"{path}/{_SETTINGS}")
    if not isinstance(settings, dict):
        raise Unsupported(f"{path}/{_SETTINGS} holds no settings")
    if any(settings.get(f"module_{side}_name") not in (None, OUTPUT) for side in ("input", "output")):
        raise Unsupported(f"{path} works on another feature than {OUTPUT}")
    if kind == "Normalize":
        return SentenceModule(path, kind)
    if kind == "Pooling":
        return SentenceModule(path, kind, _pooling_modes(settings))
    return _layer(folder, path, kind, settings)


def _layer(folder: Path, path: str, kind: str, settings: dict[str, Any]) -> SentenceModule:
    """Read a Dense or a LayerNorm module."""
    weights = _weights(folder, path)
    owner = "linear" if kind == "Dense" else "norm"
    weight, bias = (weights.pop(f"{owner}.{name}", None) for name in ("weight", "bias"))
    if weight is None or weights or settings.get("use_residual"):
        raise Unsupported(f"{path} is not a plain {kind} layer")
    activation = str(settings.get("activation_function", "torch.nn.Tanh"))
    if not activation.startswith("torch.nn.") or activation.rpartition(".")[2] not in ACTIVATIONS:
        raise Unsupported(f"the activation {activation} of {path} is not supported")
    choices = (activation.rpartition(".")[2],) if kind == "Dense" else ()
    return SentenceModule(path, kind, choices, weight, bias)


def _pooling_modes(settings: dict[str, Any]) -> tuple[str, ...]:
    if not settings.get("include_prompt", True):
        raise Unsupported("its pooling leaves out the prompt, whose length the graph is not given")
    modes = settings.get("pooling_mode") or [mode for mode, key in POOLING_MODES.items() if settings.get(key)]
    modes = tuple(map(str, modes)) if isinstance(modes, list) else (str(modes),)
    if unknown := [mode for mode in modes if mode not in POOLING_MODES]:
        raise Unsupported(f"its pooling mode {unknown[0]} is not supported")
    return modes or ("mean",)


def _weights(folder: Path, path: str) -> dict[str, torch.Tensor]:
    if (file := next(_weight_files(folder, path), None)) is None:
        raise Unsupported(f"{path} has no {_WEIGHTS[0]}")
    try:
        is_pickle = file.name != _WEIGHTS[0]
        weights = (
            torch.load(file, "cpu", weights_only=True) if is_pickle else safetensors.torch.load_file(file)
        )
        return {name: weight.float() for name, weight in weights.items()}
    except Exception as error:  # The formats' errors share no base.
        raise Unsupported(f"{path}/{file.name} cannot be read: {one_line(error, 200)}") from error


def _weight_files(folder: Path, path: str) -> Iterator[Path]:
    return filter(None, (_file(folder, f"{path}/{name}") for name in _WEIGHTS))


def _json(folder: Path, name: str) -> Any:
    if (file := _file(folder, name)) is None:
        raise Unsupported(f"{name} is missing")
    try:
        return json.loads(file.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError, RecursionError) as error:
        raise Unsupported(f"{name} cannot be read: {one_line(error, 200)}") from error


def _file(folder: Path, name: str) -> Path | None:
    """Return a file of the model, or None. In a snapshot of the hub's cache, a missing one is downloaded."""
    file = folder / name
    snapshots = (p for p in file.parents if p.match("models--*/snapshots/*"))
    if not file.is_file() and (snapshot := next(snapshots, None)):
        hub_id = snapshot.parents[1].name.removeprefix("models--").replace("--", "/")
        path = file.relative_to(snapshot).as_posix()
        place: dict[str, Any] = {"revision": snapshot.name, "cache_dir": snapshot.parents[2]}
        if huggingface_hub.try_to_load_from_cache(hub_id, path, **place) is None:
            with contextlib.suppress(Exception):  # The hub's errors and the network's share no base.
                huggingface_hub.hf_hub_download(hub_id, path, **place)
    return file if file.is_file() else None
