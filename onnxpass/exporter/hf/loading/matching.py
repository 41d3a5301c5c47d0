"""Whether a checkpoint matches the model that its config builds.

transformers only logs a mismatch, and a verification cannot see one, since both sides load the same way.
Each check here refuses what loading has not accounted for. Code that reads a further format takes its
tensors and settings out before these checks, which then guard the rest.
"""

import contextlib
import copy
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import onnx_ir as ir
import torch
import transformers
from transformers import utils
from transformers.quantizers.auto import AUTO_QUANTIZATION_CONFIG_MAPPING

from onnxpass.errors import InputError
from onnxpass.exporter.hf.loading.checkpoints import Location
from onnxpass.exporter.ignored_names import Ignored, listed
from onnxpass.graph.walking import operands
from onnxpass.passes.keep_outputs import KeepOutputs

if TYPE_CHECKING:
    from onnxpass.exporter.hf.capture.parts import Plan

_ADAPTER_FILES = (utils.ADAPTER_CONFIG_NAME, utils.ADAPTER_SAFE_WEIGHTS_NAME, utils.ADAPTER_WEIGHTS_NAME)
# Older releases of transformers saved these counters and constants with the weights.
_NO_WEIGHTS = ("num_batches_tracked", "masked_bias", "position_ids", "inv_freq", "_float_tensor")
_OF_AN_ADAPTER = re.compile(r"\blora_")
_OF_A_QUANTIZATION = re.compile(r"\b((weight|input|k|v)_(scale|packed)\w*|scales|qweight|qzeros|SCB)\b")


def check_adapter(location: Location, ignored: Ignored) -> None:
    """transformers applies an adapter only if peft is installed and finds its config."""
    found = next((name for name in _ADAPTER_FILES if location.find(name)), None)
    if found and not (found == utils.ADAPTER_CONFIG_NAME and utils.is_peft_available()):
        ignored.refuse_others(
            [found],
            f"{location.name} has an adapter that the export would leave out",
            "merge it with peft's merge_and_unload and export the result",
        )


def check_quantization(config: Any, name: str, ignored: Ignored) -> None:
    """transformers loads a checkpoint whose method it does not know as if it were not quantized."""
    for owner in (config, config.get_text_config(decoder=True)):
        settings = getattr(owner, "quantization_config", None)
        if not settings or not isinstance(settings, Mapping):
            continue
        method = settings.get("quant_method")
        is_bitsandbytes = settings.get("load_in_4bit") or settings.get("load_in_8bit")
        if not is_bitsandbytes and str(method) not in AUTO_QUANTIZATION_CONFIG_MAPPING:
            ignored.refuse_others(
                ["quantization_config"],
                f"{name} is quantized by a method that transformers does not know ({method or 'unnamed'})",
                "export the checkpoint that it was made from",
            )
            del owner.quantization_config


def with_tied_names(model: Any, names: Collection[str]) -> frozenset[str]:
    """Every name of these weights, since the graph may call a tied one by any."""
    weights = model.state_dict(keep_vars=True)
    named = {id(weights[name]) for name in names if name in weights}
    return frozenset(name for name, weight in weights.items() if id(weight) in named)


def check_any_loaded(model: Any, name: str, missing: Collection[str], unused: Collection[str]) -> None:
    own = [key for key, _ in model.named_parameters()]
    if own and all(key in missing for key in own):
        found = f", and has {min(unused)}" if unused else ""
        raise InputError(
            f"{name} lacks every weight of a {type(model).__name__}, such as {own[0]}{found}; "
            "save the weights under the model's names"
        )


def check_surplus(model: Any, saved_config: Any, name: str, unused: Iterable[str], ignored: Ignored) -> None:
    """Refuse the checkpoint's `unused` tensors, other than those of a head that the task does not use."""
    layout = _Layout(model)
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


def check_missing(plan: "Plan", models: Mapping[str, ir.Model]) -> list[str]:
    """Refuse the unoptimized parts if an output depends on a weight that the checkpoint lacks.

    An output that the task can do without is removed instead, and a note that says so is returned.
    """
    source, notes, needed = plan.source, [], set[str]()
    for model in models.values() if source.missing else ():
        by_output = _missing_by_output(model, source.missing)
        spoilt = [name for name, weights in by_output.items() if not all(map(source.ignored.covers, weights))]
        if 0 < len(spoilt) < len(by_output) and plan.leave_out(spoilt):
            KeepOutputs([name for name in by_output if name not in spoilt])(model)
            lacking = sorted(set[str]().union(*map(by_output.pop, spoilt)))
            notes.append(f"{listed(spoilt)} is left out, since the checkpoint lacks {listed(lacking)}")
        needed.update(*by_output.values())
    source.ignored.refuse_others(
        needed,
        f"{source.model.name_or_path} lacks weights for {source.task.name}, which would be random",
        "check --task, use a complete checkpoint",
    )
    return notes


def _missing_by_output(model: ir.Model, missing: Collection[str]) -> dict[str, set[str]]:
    """For each output of an unoptimized export, the missing weights that it is computed from."""
    graph = model.graph
    sources = {value: {name} for name, value in graph.initializers.items() if name in missing}
    for node in graph if sources else ():
        if names := set[str]().union(*(sources[value] for value in operands(node) if value in sources)):
            sources.update(dict.fromkeys(node.outputs, names))
    return {value.name or "": sources.get(value, set()) for value in graph.outputs}


class _Layout:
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
        """The outermost module on the key's path that the model lacks, or else the tensor itself."""
        words = key.removeprefix(self._prefix).split(".")
        starts = (".".join(words[:count]) for count in range(1, len(words)))
        return next((path for path in starts if path not in self._modules), ".".join(words))

    def is_no_weight(self, key: str) -> bool:
        """Whether it is a counter, or a buffer that the model computes for itself."""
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


def _relatives(config: Any) -> Iterator[_Layout]:
    """The bare model and the checkpoint's own class, which have what a task leaves out, such as a pooler."""
    classes = [getattr(transformers, name, None) for name in config.architectures or ()]
    for kind in filter(None, (transformers.MODEL_MAPPING.get(type(config), None), *classes)):
        model = None
        # Building runs a model's code, which may fail in any way. Its weights then count as surplus.
        with contextlib.suppress(Exception), torch.device("meta"):
            model = kind._from_config(copy.deepcopy(config), attn_implementation="eager")
        if model is not None:
            yield _Layout(model)
