"""The settings of a model's rotary embedding, and the check that longrope's switch needs."""

import functools
from collections.abc import Mapping
from typing import Any

import onnx_ir as ir

from onnxpass.graph.assertions import assert_before, size_of
from onnxpass.graph.builder import Builder

FIRST_CONTEXT = "original_max_position_embeddings"


def settings_of(config: Any, rope_type: str) -> list[Mapping[str, Any]]:
    """Return the config's rope settings of this type. It has one set, or one for each type of layer."""
    rope = getattr(config, "rope_parameters", None) or {}
    sets = [inner for inner in rope.values() if isinstance(inner, Mapping)] or [rope]
    return [settings for settings in sets if settings.get("rope_type") == rope_type]


def switches_of(config: Any) -> set[int]:
    """Return the lengths of text past which longrope rotates every position by other angles."""
    return {rope[FIRST_CONTEXT] for rope in settings_of(config, "longrope") if rope.get(FIRST_CONTEXT)}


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
