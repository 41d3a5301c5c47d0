"""Rotary embeddings that capture must help: `longrope`, `dynamic`, and those of several axes."""

import contextlib
import copy
import functools
from collections.abc import Iterator, Mapping
from typing import Any
from unittest import mock

import onnx_ir as ir
import torch
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from onnxpass.exporter.hf.capture.input_specs import parameters
from onnxpass.graph.assertions import assert_before, size_of
from onnxpass.graph.builder import Builder

FIRST_CONTEXT = "original_max_position_embeddings"
_DYNAMIC = "dynamic"


def settings_of(config: Any, rope_type: str) -> list[Mapping[str, Any]]:
    """Return the config's rope settings of this type. It has one set, or one for each type of layer."""
    rope = getattr(config, "rope_parameters", None) or {}
    sets = [inner for inner in rope.values() if isinstance(inner, Mapping)] or [rope]
    return [settings for settings in sets if settings.get("rope_type") == rope_type]


def switches_of(config: Any) -> set[int]:
    """Return the lengths of text past which longrope rotates every position by other angles."""
    return {rope[FIRST_CONTEXT] for rope in settings_of(config, "longrope") if rope.get(FIRST_CONTEXT)}


def is_stretched(config: Any, length: int) -> bool:
    """Whether `dynamic` rope gives a text of this length other angles than it gives a shorter one."""
    return bool(settings_of(config, _DYNAMIC)) and length > config.max_position_embeddings


@contextlib.contextmanager
def capturable(model: Any) -> Iterator[None]:
    """Inside the block, `dynamic` rope has no branch, and a rope of several axes mixes them in one op."""
    with contextlib.ExitStack() as stack:
        for module in model.modules():
            types = getattr(module, "rope_type", None)
            if _DYNAMIC in (types.values() if isinstance(types, Mapping) else [types]):
                forward = functools.partial(_dynamic_angles, module)
                stack.enter_context(mock.patch.object(module, "forward", forward))
            if columns := _mixed_columns(module):
                mix = functools.partial(_gather_columns, columns)
                stack.enter_context(mock.patch.object(module, "recomposition_frequencies", mix))
        yield


def _mixed_columns(module: Any) -> list[int]:
    """Return which of the three axes' columns, side by side, a rotary module picks for each half of a head.

    The module may write them one by one, which exports as dozens of ops. The list is empty for other modules.
    """
    if not all(hasattr(module, name) for name in ("recomposition_frequencies", "mrope_section", "inv_freq")):
        return []
    mix = module.recomposition_frequencies
    if len(parameters(mix)) != 1:
        return []
    labels = torch.arange(3.0 * len(module.inv_freq)).view(3, 1, 1, -1)
    first_half = mix(labels.clone()).flatten()[: len(module.inv_freq)]
    columns: list[int] = first_half.long().clamp(0, labels.numel() - 1).tolist()
    other = labels.cos().expand(3, 2, 2, -1) * torch.arange(1.0, 5.0).view(2, 2, 1)
    only_picks = torch.equal(_gather_columns(columns, other), mix(other.clone()))
    return columns if only_picks else []


def _gather_columns(columns: list[int], tables: torch.Tensor) -> torch.Tensor:
    half = tables.movedim(0, 2).flatten(2).index_select(2, torch.tensor(columns))
    return torch.cat([half, half], 2)


def _dynamic_angles(module: Any, x: torch.Tensor, position_ids: torch.Tensor, layer_type: Any = None) -> Any:
    """Run a rotary module with the frequencies for the largest position, which transformers would store."""
    per_type = {} if layer_type is None else {"layer_type": layer_type}
    view = copy.copy(module)
    if (module.rope_type[layer_type] if per_type else module.rope_type) == _DYNAMIC:
        prefix = f"{layer_type}_" if per_type else ""
        length = position_ids.max() + 1
        stretched, _ = ROPE_INIT_FUNCTIONS[_DYNAMIC](module.config, x.device, seq_len=length, **per_type)
        original = getattr(module, f"{prefix}original_inv_freq")
        is_long = length > module.original_max_seq_len
        vars(view)[f"{prefix}inv_freq"] = torch.where(is_long, stretched, original)
        view.rope_type = {layer_type: "default"} if per_type else "default"
    return type(module).forward(view, x, position_ids, **per_type)


def reject_stale_cache(model: ir.Model, config: Any) -> None:
    """Make a decoder fail when a text passes one of longrope's switches with a cache from before it."""
    inputs = {value.name: value for value in model.graph.inputs}
    for switch in sorted(switches_of(config)):
        is_stale = functools.partial(_is_stale, inputs["attention_mask"], inputs["position_ids"], switch)
        rule = f"past {switch} tokens, give the whole text again with no cache"
        assert_before(model, model.graph.inputs[0], is_stale, rule)


def _is_stale(mask: ir.Value, positions: ir.Value, switch: int, build: Builder) -> ir.Value:
    """Build the test for a stale cache. As in transformers, the batch's largest position decides."""
    new = size_of(build, positions, -1)
    last = build.op("ReduceMax", positions, keepdims=0)
    has_past = build.op("Greater", size_of(build, mask, 1), new)
    is_long = build.op("Greater", last, build.constant(switch - 1))
    was_short = build.op("Less", build.op("Sub", last, new), build.constant(switch))
    return build.op("And", is_long, build.op("And", has_past, was_short))
