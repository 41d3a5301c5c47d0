"""Merging with peft's help: a `PeftModel`, and the adapters that only peft understands."""

import sys
import warnings
from typing import Any

import torch
import transformers
from torch import nn

from onnxpass.errors import InputError, one_line
from onnxpass.exporter import torch_private
from onnxpass.exporter.hf.loading.adapters.files import Adapter
from onnxpass.exporter.hf.loading.adapters.lora_settings import is_in_use
from onnxpass.exporter.hf.loading.adapters.updates import Update
from onnxpass.exporter.ignored_names import Ignored
from onnxpass.exporter.weights.stored import Stored

_NO_MERGING = "a {} adapter cannot be merged into the weights{}; export the PeftModel with onnxpass.export"
# How far a merged layer's results may be from the unmerged ones, in steps of the dtype.
_ROUNDING_STEPS = 8
_LEAST_TOLERANCE = 1e-3


def is_peft_model(model: Any) -> bool:
    """Whether the object is a `PeftModel`. If peft was never imported, it is none."""
    return "peft" in sys.modules and isinstance(model, sys.modules["peft"].PeftModel)


def adapted_model(peft_model: Any) -> Any:
    """Return the transformers model inside, with peft's layers in it.

    Raises:
        InputError: The adapter works outside those layers, as a learned prompt does.
    """
    from peft.tuners.tuners_utils import BaseTuner

    for name in peft_model.active_adapters:
        _check_changes_weights(peft_model.peft_config[name])
    model = peft_model.get_base_model()
    if not isinstance(peft_model.base_model, BaseTuner):
        raise InputError(_NO_MERGING.format(peft_model.peft_type.value, ""))
    if not isinstance(model, transformers.PreTrainedModel):
        raise InputError(f"this PeftModel wraps a {type(model).__name__}; use onnxpass.export for it")
    return model


def _check_changes_weights(config: Any) -> None:
    if config.is_prompt_learning or config.is_adaption_prompt or config.peft_type == "XLORA":
        raise InputError(_NO_MERGING.format(config.peft_type.value, ""))
    if getattr(config, "alora_invocation_tokens", None):
        raise InputError(_NO_MERGING.format("LORA", " if it has alora_invocation_tokens"))


def inject(model: Any, adapter: Adapter, ignored: Ignored) -> None:
    """Let peft put the adapter's layers into the model. It overwrites weights, so those must be in memory.

    Raises:
        InputError: peft would drop a setting or a tensor, or make up a tensor that the adapter lacks.
    """
    import peft

    name = adapter.location.name
    folder = str(adapter.weights_file.parent)
    with warnings.catch_warnings(action="ignore"):  # What it warns of is refused here.
        config = peft.PeftConfig.from_peft_type(**adapter.settings)
        _check_changes_weights(config)
        ignored.refuse_others(
            (key for key, value in adapter.settings.items() if is_in_use(value) and not hasattr(config, key)),
            f"the adapter {name} has settings that peft {peft.__version__} does not know",
            "upgrade peft",
        )
        peft_model = peft.PeftModel.from_pretrained(model, folder, config=config, torch_device="cpu")
        adapted_model(peft_model)
        report = peft_model.load_adapter(folder, "default", torch_device="cpu")  # Only this call reports.
    ignored.refuse_others(
        [*report.missing_keys, *report.unexpected_keys],
        f"the adapter {name} and its base model differ in their tensors",
        "check that the base model and --task are those that it was trained on",
    )
    model.eval()


def read_into_memory(module: Any, names: set[str] | None = None) -> None:
    """Replace the module's stored weights, or those of these names, by ordinary ones. Ties stay."""
    own = module.state_dict(keep_vars=True)
    chosen = {
        id(w): w for name, w in own.items() if isinstance(w, Stored) and (names is None or name in names)
    }
    values = {key: _in_memory(weight) for key, weight in chosen.items()}
    for store in (store for inner in module.modules() for store in torch_private.weight_stores(inner)):
        store.update({name: values[id(weight)] for name, weight in store.items() if id(weight) in values})


def _in_memory(weight: Any) -> torch.Tensor:
    values = weight.read().contiguous() if isinstance(weight, Stored) else weight.detach().clone()
    return nn.Parameter(values, requires_grad=False) if isinstance(weight, nn.Parameter) else values


def runnable_unmerged(model: Any) -> Any:
    """Return the model, after reading the stored weights of those of peft's layers that may edit them."""
    from peft.tuners.tuners_utils import BaseTunerLayer

    for layer in model.modules():
        if isinstance(layer, BaseTunerLayer) and _plain_updates(layer) is None:
            read_into_memory(layer)
    return model


def merge_layers(parent: Any) -> None:
    """Replace each of peft's layers below the module by the merged layer of the base model.

    peft's `merge_and_unload` would read all weights, and change a weight that is tied to an adapted one.
    """
    from peft.tuners.tuners_utils import BaseTunerLayer
    from peft.utils.other import AuxiliaryTrainingWrapper

    for name, child in list(parent.named_children()):
        while isinstance(child, BaseTunerLayer | AuxiliaryTrainingWrapper):
            if child.disable_adapters:
                raise InputError("the adapters are disabled; enable them, or export the base model")
            child = _merged(child)
            setattr(parent, name, child)
        merge_layers(child)


def _merged(layer: Any) -> Any:
    from peft.utils.other import ModulesToSaveWrapper

    if isinstance(layer, ModulesToSaveWrapper):
        return layer.unload_and_optionally_merge_module(merge=True, safe_merge=False, adapter_names=None)
    updates = _plain_updates(layer)
    if updates is None:
        return _merged_by_peft(layer)
    for update in updates:
        update.merge_into(layer.base_layer)
    return layer.base_layer


def _plain_updates(layer: Any) -> list[Update] | None:
    """Return the updates that a plain LoRA layer adds, or None for another layer."""
    from peft.tuners import lora

    if type(layer) not in (lora.Linear, lora.Embedding) or layer.lora_variant:
        return None
    updates = []
    for name in () if layer.merged else layer.active_adapters:
        if name in layer.lora_A:
            up = layer.lora_B[name]
            updates.append(Update(layer.lora_A[name].weight, up.weight, layer.scaling[name], up.bias))
        elif name in layer.lora_embedding_A:
            factors = layer.lora_embedding_A[name], layer.lora_embedding_B[name]
            updates.append(Update(*factors, layer.scaling[name]))
    is_plain = all(update.suits(layer.base_layer) and update.fits(layer.base_layer) for update in updates)
    return updates if is_plain else None


def _merged_by_peft(layer: Any) -> Any:
    """Merge a layer in memory. For a linear one, check that this keeps its results."""
    for store in (store for inner in layer.modules() for store in torch_private.weight_stores(inner)):
        # peft merges in place, and the weight may be tied.
        store.update({name: _in_memory(weight) for name, weight in store.items() if weight is not None})
    kind = type(layer).__module__.split(".")[-2].upper()
    base: Any = getattr(layer, "base_layer", None)
    probe = None
    if type(base) is nn.Linear:
        generator = torch.Generator().manual_seed(0)
        probe = torch.randn(1, 4, base.in_features, generator=generator, dtype=base.weight.dtype)
    try:
        expected = None if probe is None else layer(probe).float()
        if hasattr(layer, "unload_and_optionally_merge_module"):
            return layer.unload_and_optionally_merge_module(merge=True, safe_merge=False, adapter_names=None)
        if not layer.merged:
            layer.merge()
    except (NotImplementedError, RuntimeError, TypeError, ValueError) as error:
        raise InputError(_NO_MERGING.format(kind, f" ({one_line(error, 200)})")) from error
    if probe is not None and expected is not None:
        tolerance = max(_LEAST_TOLERANCE, _ROUNDING_STEPS * torch.finfo(probe.dtype).eps)
        if not (layer.base_layer(probe) - expected).norm() <= tolerance * expected.norm():
            raise InputError(_NO_MERGING.format(kind, " without changing the results"))
    return layer.base_layer
