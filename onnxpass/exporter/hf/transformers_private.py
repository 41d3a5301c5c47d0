"""Every use of transformers' private API, so that a new release should break only this file."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
import transformers
from transformers import conversion_mapping, core_model_loading, vision_utils

from onnxpass.errors import InputError


def check_private_names() -> None:
    """Raise `InputError` if transformers lacks a name used below. Some would otherwise fail silently."""
    config = transformers.PreTrainedConfig()
    needed = [
        (transformers, "_class_to_module"),
        (transformers.AutoModel, "_model_mapping"),
        (transformers.PreTrainedModel, "_from_config"),
        (transformers.PreTrainedModel, "_keep_in_fp32_modules"),
        (transformers.PreTrainedModel, "_keep_in_fp32_modules_strict"),
        (vision_utils, "_interpolation_axis_taps_weights"),
        (conversion_mapping, "get_model_conversion_mapping"),
        (core_model_loading, "rename_source_key"),
        (config, "_attn_implementation_internal"),
        (config, "_experts_implementation_internal"),
    ]
    for owner, name in needed:
        if not hasattr(owner, name):
            raise InputError(
                f"exporting cannot use transformers {transformers.__version__}, which has no {name}; "
                "run `pip install 'onnxpass[hf]'` for a release that it can"
            )


@contextlib.contextmanager
def implementation(model: Any, kind: str, name: str) -> Iterator[None]:
    """Inside the block, use this implementation of "attn" or "experts" in all of the model."""
    field = f"_{kind}_implementation_internal"
    configs = (getattr(module, "config", None) for module in model.modules())
    before = [(c, getattr(c, field, None)) for c in configs if isinstance(c, transformers.PreTrainedConfig)]
    try:
        for config, _ in before:
            setattr(config, field, name)
        yield
    finally:
        for config, value in before:
            setattr(config, field, value)


def apply_gate(experts: Any, gate_and_up: torch.Tensor) -> torch.Tensor:
    """Apply the experts' own gated activation to their joint gate and up projection."""
    return experts._apply_gate(gate_and_up)


def apply_expert_norm(experts: Any, rows: torch.Tensor, row_experts: torch.Tensor) -> torch.Tensor:
    """Apply the norm that follows the experts to their results. `row_experts` has each row's expert."""
    return experts._apply_post_expert_norm(rows, row_experts)


def interpolation_taps(tower: Any, index: torch.Tensor, size: torch.Tensor) -> Any:
    """Return which entries of one axis of a vision tower's position table each patch mixes, and by how much.

    `index` is each patch's place along that axis, and `size` its image's number of patches along it.
    """
    return vision_utils._interpolation_axis_taps_weights(
        index, size, tower.num_grid_per_side, tower.interpolation_mode, tower.interpolation_align_corners
    )


def adding_visual_embeds_everywhere(text_model: Any) -> contextlib.AbstractContextManager[Any]:
    """Return a context in which the model adds `deepstack_visual_embeds` at every token, without a mask."""
    return mock.patch.object(text_model, "_deepstack_process", lambda hidden, mask, embeds: hidden + embeds)


def float32_patterns(model: Any, dtype: torch.dtype) -> list[str]:
    """Return the patterns of the weights that loading keeps in float32 when it is asked for `dtype`."""
    for_float16 = model._keep_in_fp32_modules if dtype == torch.float16 else None
    return [*(for_float16 or ()), *(model._keep_in_fp32_modules_strict or ())]


def model_classes(loader: Any) -> Any:
    """Return an Auto class's mapping from config classes to model classes, or None for a model class."""
    return getattr(loader, "_model_mapping", None)


def from_config(model_class: Any, config: Any) -> Any:
    """Build a model of this very class, with eager attention and without loading weights."""
    return model_class._from_config(config, attn_implementation="eager")


def weight_renamer(model: Any) -> Callable[[str], str | None]:
    """Return a function from a weight's saved name to its name in the model, as loading renames it.

    It gives None for a weight that loading joins with others or splits, such as one expert's.
    """
    transforms = conversion_mapping.get_model_conversion_mapping(model)
    renamings = [each for each in transforms if isinstance(each, core_model_loading.WeightRenaming)]
    converters = [each for each in transforms if isinstance(each, core_model_loading.WeightConverter)]
    weights = model.state_dict(keep_vars=True)
    prefix = model.base_model_prefix

    def rename(saved: str) -> str | None:
        name, _ = core_model_loading.rename_source_key(saved, [], [], prefix, weights)
        if name in weights:
            return str(name)
        name, converter = core_model_loading.rename_source_key(saved, renamings, converters, prefix, weights)
        return None if converter else str(name)

    return rename


def module_of_class(class_name: str) -> str:
    """Return the name of the module that defines one of transformers' classes, without importing it."""
    return f"transformers.{transformers._class_to_module[class_name]}"


def generation_config_of_model_config(name: str, **options: Any) -> Any:
    """Read the generation settings from `config.json`, for a checkpoint that has no file for them."""
    return transformers.GenerationConfig.from_pretrained(
        name, transformers.utils.CONFIG_NAME, _from_model_config=True, **options
    )


check_private_names()
