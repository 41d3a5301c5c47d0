"""Merging a LoRA adapter's files into a model whose weights stay on disk. It needs no peft."""

import collections
import re
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn

from onnxpass.errors import InputError
from onnxpass.exporter.hf import transformers_private
from onnxpass.exporter.hf.loading.adapters.files import Adapter
from onnxpass.exporter.hf.loading.adapters.lora_settings import LoraSettings, NeedsPeft, is_in_saved_module
from onnxpass.exporter.hf.loading.adapters.updates import Update
from onnxpass.exporter.hf.loading.checkpoint_checks import outside_other_heads
from onnxpass.exporter.ignored_names import Ignored

_PARTS = {
    "lora_A.weight": "down",
    "lora_embedding_A": "down",
    "lora_B.weight": "up",
    "lora_embedding_B": "up",
    "lora_B.bias": "bias",
    "lora_magnitude_vector": "magnitudes",
}
_FACTOR = re.compile(rf"(.+)\.({'|'.join(map(re.escape, _PARTS))})")
_CHECK_THE_BASE = "check that the base model and --task are those that it was trained on"


def saved_weights(model: Any, adapter: Adapter) -> dict[str, torch.Tensor]:
    """Return the whole weights that an adapter holds, such as a head's, by their names in the model."""
    own = model.state_dict(keep_vars=True)
    rename = transformers_private.weight_renamer(model)
    renamed = {rename(key.replace(".base_layer.", ".")): tensor for key, tensor in adapter.tensors.items()}
    saved = {name: tensor for name, tensor in renamed.items() if name and name in own}
    values: dict[str, torch.Tensor] = {}
    for name, tensor in saved.items():
        old = own[name]
        if tensor.shape[1:] != old.shape[1:] or tensor.ndim != old.ndim:
            raise InputError(_misfit(adapter, name))
        tied = [other for other, weight in own.items() if weight is old]
        twin = next((values[o] for o in tied if o in values and o in saved), None)
        new = tensor.to(old.dtype)
        if twin is not None and torch.equal(twin, new):
            new = twin
        elif isinstance(old, nn.Parameter):
            new = nn.Parameter(new, requires_grad=False)
        # peft copies a module that it saves, which unties it. Any other weight it overwrites in place.
        is_copy = is_in_saved_module(adapter.settings, name)
        values |= {other: new for other in tied if other == name or not (is_copy or other in saved)}
    return values


def resize(model: Any, adapter: Adapter, saved: Mapping[str, torch.Tensor]) -> None:
    """Give the model those saved weights that have another number of tokens or classes than its own."""
    own = model.state_dict(keep_vars=True)
    resized = {name: weight for name, weight in saved.items() if weight.shape != own[name].shape}
    replace_weights(model, resized)
    for name, weight in resized.items():
        _follow_size(model, adapter, name, len(own[name]), len(weight))


def replace_weights(model: Any, weights: Mapping[str, torch.Tensor]) -> None:
    for name, weight in weights.items():
        path, _, attribute = name.rpartition(".")
        setattr(model.get_submodule(path), attribute, weight)


def _follow_size(model: Any, adapter: Adapter, name: str, old: int, new: int) -> None:
    """Update the config and the module for a weight that has another number of tokens or classes."""
    module = model.get_submodule(name.rpartition(".")[0])
    text_config = model.config.get_text_config()
    head = model.get_output_embeddings()
    is_in_base = any(module is other for other in model.base_model.modules())
    if isinstance(module, nn.Embedding) and len(model.get_input_embeddings().weight) == new:
        module.num_embeddings = new
        if head is not None and len(head.weight) != new:
            raise InputError(_misfit(adapter, name))
        text_config.vocab_size = new
    elif module is head:
        module.out_features = text_config.vocab_size = new
    elif not is_in_base and isinstance(module, nn.Linear) and model.config.num_labels in (old, new):
        module.out_features = model.num_labels = model.config.num_labels = new
    else:
        raise InputError(_misfit(adapter, name))


def _misfit(adapter: Adapter, name: str) -> str:
    return f"the adapter {adapter.location.name} does not fit the shape of {name}; {_CHECK_THE_BASE}"


def has_own_names(model: Any, adapter: Adapter) -> bool:
    """Whether the adapter calls the modules as this model does, and not as another class or release did."""
    weights = model.state_dict().keys()
    return all(_weight_name(key) in weights for key in adapter.tensors)


def _weight_name(key: str) -> str:
    """Return the name of the base model's weight that one of the adapter's tensors changes or replaces."""
    match = _FACTOR.fullmatch(key)
    return f"{match[1]}.weight" if match else key.replace(".base_layer.", ".")


def read_updates(model: Any, adapter: Adapter, ignored: Ignored) -> dict[nn.Module, Update]:
    """Return the update of each adapted module.

    Raises:
        NeedsPeft: The adapter has a setting or a kind of module that is not implemented here.
        InputError: Its tensors do not match its settings or the model.
    """
    settings = LoraSettings(adapter.settings)
    factors = _factors(model, adapter, settings, ignored)
    places = collections.Counter(module for _, module in model.named_modules(remove_duplicate=False))
    updates = {}
    for (saved_path, path), parts in factors.items():
        _check_parts(adapter, settings, saved_path, parts)
        module = model.get_submodule(path)
        update = Update(scale=settings.scale(saved_path), **parts)
        if places[module] > 1 or not update.suits(module):
            raise NeedsPeft(f"adapts the {type(module).__name__} {path}")
        if not update.fits(module):
            raise InputError(_misfit(adapter, path))
        updates[module] = update
    # Under an older release's names, the settings may select other modules than they do today.
    if all(saved_path.endswith(path) for saved_path, path in factors):
        ignored.refuse_others(
            _lacking(model, adapter, settings, updates),
            f"the adapter {adapter.location.name} lacks the weights of modules that its settings select",
            _CHECK_THE_BASE,
        )
    return updates


def _factors(
    model: Any, adapter: Adapter, settings: LoraSettings, ignored: Ignored
) -> dict[tuple[str, str], dict[str, torch.Tensor]]:
    """Group the tensors of the updates by their module's saved path and its path today. Refuse the rest."""
    rename = transformers_private.weight_renamer(model)
    weights = model.state_dict().keys()
    factors: dict[tuple[str, str], dict[str, torch.Tensor]] = collections.defaultdict(dict)
    unplaced = {}
    unselected = []
    for key, tensor in adapter.tensors.items():
        match = _FACTOR.fullmatch(key)
        saved_weight = _weight_name(key)
        weight = rename(saved_weight)
        if weight is None:
            raise NeedsPeft(f"adapts {saved_weight}, which transformers joins with other weights")
        if weight not in weights:
            unplaced[key] = weight
        elif match and not settings.targets(match[1]):
            unselected.append(key)
        elif match:
            factors[match[1], weight.rpartition(".")[0]][_PARTS[match[2]]] = tensor
    needed = outside_other_heads(model, unplaced.values()) if factors else unplaced.values()
    ignored.refuse_others(
        [*unselected, *(key for key, weight in unplaced.items() if weight in needed)],
        f"the adapter {adapter.location.name} has weights for modules that the model or its settings lack",
        _CHECK_THE_BASE,
    )
    return factors


def _check_parts(
    adapter: Adapter, settings: LoraSettings, path: str, parts: Mapping[str, torch.Tensor]
) -> None:
    """Refuse a module's tensors unless they are just those that the settings call for."""
    wanted = {"down": True, "up": True, "bias": settings.has_bias, "magnitudes": settings.has_magnitudes}
    is_complete = parts.keys() == {part for part, is_wanted in wanted.items() if is_wanted}
    if not is_complete or len(parts["down"]) != settings.rank(path):
        raise InputError(
            f"the adapter {adapter.location.name} has other tensors for {path} than its r, use_dora and "
            "lora_bias call for; use the adapter_config.json that it was saved with"
        )


def _lacking(
    model: Any, adapter: Adapter, settings: LoraSettings, updates: Mapping[nn.Module, Update]
) -> Iterator[str]:
    """Yield the modules that the settings adapt or save, and that the adapter has no tensors for."""
    rename = transformers_private.weight_renamer(model)
    saved = set(map(rename, adapter.tensors))
    for path, module in model.named_modules():
        if getattr(module, "weight", None) is None or module in updates:
            continue
        if is_in_saved_module(adapter.settings, path):
            if f"{path}.weight" not in saved:
                yield path
        elif settings.lists_targets and settings.targets(path):
            yield path
