"""Converting between transformers' cache objects and flat tensors with Optimum's names."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from transformers import cache_utils

from onnxpass.errors import ExportError
from onnxpass.exporter.hf.capture.input_specs import BATCH, InputSpec, Tensors, parameters
from onnxpass.graph.state import StatePiece

PAST_NAME, PRESENT_NAME = "past_key_values", "present"
_KEY_VALUE_LAYERS = (cache_utils.DynamicLayer, cache_utils.DynamicSlidingWindowLayer)


class _AnyStepCache(cache_utils.DynamicCache):  # type: ignore[misc]
    """A cache that keeps all tokens, also in sliding-window layers, whose masks then apply the window."""

    @property
    def is_initialized(self) -> bool:
        """Always false, so that the model keeps its prefill logic: one graph serves prefill and decoding."""
        return False


class _AnyStepLayer(cache_utils.DynamicLayer):  # type: ignore[misc]
    def get_seq_length(self) -> Any:
        """Return the length without testing for an empty cache, a branch that capture would have to check."""
        return self.keys.shape[-2] if self.is_initialized else 0


def argument(model: Any) -> str:
    """Return what `forward` and its result call the cache. Remote code still has the old name."""
    return PAST_NAME if PAST_NAME in parameters(model) else "cache"


def require_keys_and_values(model: Any, cache: Any) -> None:
    """Raise `ExportError` unless every layer of the cache holds only keys and values."""
    layers = getattr(cache, "layers", None) or [cache]
    if other := [layer for layer in layers if type(layer) not in _KEY_VALUE_LAYERS]:
        state = "returns no cache" if cache is None else f"keeps its state in a {type(other[0]).__name__}"
        raise ExportError(
            f"{type(model).__name__} {state}, and only caches of keys and values are supported; "
            "pass --task feature-extraction, or use onnxpass.export"
        )


def flatten(cache: Any, prefix: str, side: str = "") -> Tensors:
    """Return a cache's tensors by name.

    `side` is ".decoder" or ".encoder" for an encoder-decoder's halves.
    """
    return {
        f"{prefix}.{index}{side}.{name}": tensor
        for index, layer in enumerate(cache.layers)
        for name, tensor in (("key", layer.keys), ("value", layer.values))
        if tensor is not None
    }


def build(inputs: Mapping[str, Any], side: str = "") -> Any:
    """Build a cache object from the `past_key_values` tensors among the inputs."""
    cache = _AnyStepCache()
    for index in itertools.count():
        name = f"{PAST_NAME}.{index}{side}"
        if f"{name}.key" not in inputs:
            break
        keys = inputs[f"{name}.key"]
        values = inputs[f"{name}.value"]
        layer = _AnyStepLayer()
        layer.keys = keys
        layer.values = values
        layer.device = keys.device
        layer.is_initialized = True
        cache.layers.append(layer)
    return cache


def describe(cache: Any, length: str, side: str = "") -> list[InputSpec]:
    """Return the inputs for a cache like this filled one. `length` names their growing axis."""
    return [
        InputSpec(name, (BATCH, *tensor.shape[1:-2], length, tensor.shape[-1]), dtype=tensor.dtype)
        for name, tensor in flatten(cache, PAST_NAME, side).items()
    ]


def state_of(inputs: Sequence[InputSpec], *, is_cross: bool = False) -> list[StatePiece]:
    """Describe the state whose inputs `describe` gave. A cross-attention cache is computed once."""
    pieces = []
    for spec in inputs:
        _, layer, *_, kind = spec.name.split(".")
        output = PRESENT_NAME + spec.name.removeprefix(PAST_NAME)
        if is_cross:
            pieces.append(StatePiece(f"cross_{kind}", int(layer), spec.name, output, None, "computed"))
        else:
            pieces.append(StatePiece(kind, int(layer), spec.name, output, len(spec.shape) - 2, "empty"))
    return pieces


def uniform(inputs: Sequence[InputSpec]) -> list[InputSpec]:
    """Return the cache's inputs, each with the most heads and the largest head size that any has."""
    heads, size = (max((spec.shape[axis] for spec in inputs), default=0) for axis in (1, 3))
    return [spec._replace(shape=(BATCH, heads, spec.shape[2], size)) for spec in inputs]


def resized(tensors: Tensors, inputs: Sequence[InputSpec]) -> Tensors:
    """Cut the cache's tensors, or pad them with zeros, to the heads and head sizes of these inputs."""
    results = {}
    for spec in inputs:
        tensor = tensors[spec.name]
        heads = int(spec.shape[-3])
        size = int(spec.shape[-1])
        padding = (0, size - tensor.shape[-1], 0, 0, 0, heads - tensor.shape[-3])
        if min(padding) < 0:
            tensor = tensor[..., :heads, :, :size]
        elif max(padding) > 0:
            tensor = torch.nn.functional.pad(tensor, padding)
        results[spec.name] = tensor
    return results


def as_present(cache: Tensors) -> Tensors:
    return {PRESENT_NAME + name.removeprefix(PAST_NAME): tensor for name, tensor in cache.items()}


def as_past(outputs: Tensors) -> Tensors:
    """Rename one step's `present` outputs to the next step's inputs."""
    return {
        PAST_NAME + name.removeprefix(PRESENT_NAME): tensor
        for name, tensor in outputs.items()
        if name.startswith(PRESENT_NAME)
    }
