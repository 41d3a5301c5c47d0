"""Refusing a checkpoint that does not match the model that its config builds.

transformers only logs a mismatch, and a verification cannot see one, since both sides load the same way. Each
check here refuses what loading has not accounted for. Code that reads a further format takes its tensors and
settings out before these checks, which then guard the rest.
"""

import contextlib
import copy
import re
from collections.abc import Collection, Iterable, Iterator
from typing import Any

import torch
import transformers

from onnxpass.errors import InputError
from onnxpass.exporter.hf import transformers_private
from onnxpass.exporter.ignored_names import Ignored

# Older releases of transformers saved these counters and constants with the weights.
_NO_WEIGHTS = ("num_batches_tracked", "masked_bias", "position_ids", "inv_freq", "_float_tensor")
_OF_AN_ADAPTER = re.compile(r"\blora_")
_OF_A_QUANTIZATION = re.compile(r"\b((weight|input|k|v)_(scale|packed)\w*|scales|qweight|qzeros|SCB)\b")


def with_tied_names(model: Any, names: Collection[str]) -> frozenset[str]:
    """Return every name of these weights, since the graph may call a tied one by any."""
    weights = model.state_dict(keep_vars=True)
    named = {id(weights[name]) for name in names if name in weights}
    return frozenset(name for name, weight in weights.items() if id(weight) in named)


def check_any_loaded(model: Any, name: str, missing: Collection[str], unused: Collection[str]) -> None:
    """Refuse a checkpoint that has none of the model's weights."""
    own = [key for key, _ in model.named_parameters()]
    if own and all(key in missing for key in own):
        found = f", and has {min(unused)}" if unused else ""
        raise InputError(
            f"{name} lacks every weight of a {type(model).__name__}, such as {own[0]}{found}; "
            "save the weights under the model's names"
        )


def check_surplus(model: Any, saved_config: Any, name: str, unused: Iterable[str], ignored: Ignored) -> None:
    """Refuse the checkpoint's `unused` tensors, other than those of a head that the task does not use."""
    layout = _ModulePaths(model)
    surplus = [key for key in unused if not layout.is_no_weight(key) and not layout.is_of_another_head(key)]
    for relative in _relatives(saved_config) if surplus else ():
        surplus = [key for key in surplus if layout.first_absent(key) not in relative.paths]
    if any(map(_OF_AN_ADAPTER.search, surplus)):
        kind, way_out = "an adapter's weights", "merge them with peft's merge_and_unload"
    elif any(map(_OF_A_QUANTIZATION.search, surplus)):
        kind, way_out = "scales or packed weights", "export the checkpoint that it was quantized from"
    else:
        kind, way_out = "weights", "use the config that they were saved with"
    ignored.refuse_others(surplus, f"{name} has {kind} that its config leaves out", way_out)


def outside_other_heads(model: Any, names: Iterable[str]) -> set[str]:
    """Return those of the weights' names that do not belong to a head that the task leaves out."""
    layout = _ModulePaths(model)
    return {name for name in names if not layout.is_of_another_head(name)}


class _ModulePaths:
    """The paths of a model's modules and tensors, without the prefix of its base model."""

    def __init__(self, model: Any) -> None:
        self._prefix = f"{model.base_model_prefix}."
        self._modules = self._by_path(model.named_modules(remove_duplicate=False))
        self._buffers = self._by_path(model.named_buffers(remove_duplicate=False))
        self._in_base = set(model.base_model.modules())
        self.paths = {*self._modules, *self._by_path(model.state_dict().items())}

    def _by_path(self, items: Iterable[tuple[str, Any]]) -> dict[str, Any]:
        return {name.removeprefix(self._prefix): item for name, item in items}

    def first_absent(self, key: str) -> str:
        """Return the outermost module on the key's path that the model lacks, or else the tensor itself."""
        words = key.removeprefix(self._prefix).split(".")
        starts = (".".join(words[:count]) for count in range(1, len(words)))
        return next((path for path in starts if path not in self._modules), ".".join(words))

    def is_no_weight(self, key: str) -> bool:
        """Whether the key is a counter, or a buffer that the model computes for itself."""
        return key.rpartition(".")[2] in _NO_WEIGHTS or key.removeprefix(self._prefix) in self._buffers

    def is_of_another_head(self, key: str) -> bool:
        """Whether the key is outside the base model, and no addition to a layer that the model has."""
        if key.startswith(self._prefix) or _OF_AN_ADAPTER.search(key) or _OF_A_QUANTIZATION.search(key):
            return False
        absent = self.first_absent(key)
        if "." not in absent:
            return True
        parent = self._modules[absent.rpartition(".")[0]]
        is_group = any(parent.named_children()) and not absent.rpartition(".")[2].isdigit()
        return absent != key and is_group and parent not in self._in_base


def _relatives(config: Any) -> Iterator[_ModulePaths]:
    """Yield the paths of the bare model and of the checkpoint's own class, which may have a pooler too."""
    classes = [getattr(transformers, name, None) for name in config.architectures or ()]
    for kind in filter(None, (transformers.MODEL_MAPPING.get(type(config), None), *classes)):
        model = None
        # Building runs a model's code, which may fail in any way. Its weights then count as surplus.
        with contextlib.suppress(Exception), torch.device("meta"):
            model = transformers_private.from_config(kind, copy.deepcopy(config))
        if model is not None:
            yield _ModulePaths(model)
