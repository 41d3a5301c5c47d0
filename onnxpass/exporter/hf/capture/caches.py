"""Between transformers' cache objects and flat tensors under Optimum's names."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from transformers import cache_utils

from onnxpass.errors import ExportError
from onnxpass.exporter.hf.capture.inputs import BATCH, Input, Tensors, parameters
from onnxpass.graph.state import StatePiece

PAST_NAME, PRESENT_NAME = "past_key_values", "present"
_KEY_VALUE_LAYERS = (cache_utils.DynamicLayer, cache_utils.DynamicSlidingWindowLayer)


class _AnyStepCache(cache_utils.DynamicCache):  # type: ignore[misc]
    """Keeps all tokens, also in sliding-window layers, whose masks then apply the window."""

    @property
    def is_initialized(self) -> bool:
        """Always false, so that the model keeps its prefill logic: one graph serves prefill and decoding."""
        return False


class _AnyStepLayer(cache_utils.DynamicLayer):  # type: ignore[misc]
    def get_seq_length(self) -> Any:
        """With no branch for an empty cache, which the export would run the model to find harmless."""
        return self.keys.shape[-2] if self.is_initialized else 0


def argument(model: Any) -> str:
    """What `forward` and its result call the cache. Remote code still has the old name."""
    return PAST_NAME if PAST_NAME in parameters(model) else "cache"


def require_keys_and_values(model: Any, cache: Any) -> None:
    layers = getattr(cache, "layers", None) or [cache]
    if other := [layer for layer in layers if type(layer) not in _KEY_VALUE_LAYERS]:
        state = "returns no cache" if cache is None else f"keeps its state in a {type(other[0]).__name__}"
        raise ExportError(
            f"{type(model).__name__} {state}, and only caches of keys and values are supported; "
            "pass --task feature-extraction, or use onnxpass.export"
        )


def flatten(cache: Any, prefix: str, side: str = "") -> Tensors:
    """`side` is ".decoder" or ".encoder" for the halves of an encoder-decoder's cache."""
    return {
        f"{prefix}.{index}{side}.{name}": tensor
        for index, layer in enumerate(cache.layers)
        for name, tensor in (("key", layer.keys), ("value", layer.values))
        if tensor is not None
    }


def build(inputs: Mapping[str, Any], side: str = "") -> Any:
    cache = _AnyStepCache()
    while f"{(name := f'{PAST_NAME}.{len(cache.layers)}{side}')}.key" in inputs:
        keys, values, layer = inputs[f"{name}.key"], inputs[f"{name}.value"], _AnyStepLayer()
        layer.keys, layer.values, layer.device, layer.is_initialized = keys, values, keys.device, True
        cache.layers.append(layer)
    return cache


def describe(cache: Any, length: str, side: str = "") -> list[Input]:
    """The inputs for a cache like this one, which the model filled."""
    return [
        Input(name, (BATCH, *tensor.shape[1:-2], length, tensor.shape[-1]), dtype=tensor.dtype)
        for name, tensor in flatten(cache, PAST_NAME, side).items()
    ]


def state_of(inputs: Sequence[Input], *, is_cross: bool = False) -> list[StatePiece]:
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


def uniform(inputs: Sequence[Input]) -> list[Input]:
    """The cache's inputs, each with the most heads and the largest size that any has."""
    heads, size = (max((spec.shape[axis] for spec in inputs), default=0) for axis in (1, 3))
    return [spec._replace(shape=(BATCH, heads, spec.shape[2], size)) for spec in inputs]


def resized(tensors: Tensors, inputs: Sequence[Input]) -> Tensors:
    """The cache's tensors, cut or padded with zeros to the heads and sizes of these inputs."""
    results = {}
    for spec in inputs:
        tensor, heads, size = tensors[spec.name], int(spec.shape[-3]), int(spec.shape[-1])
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
    """One step's `present` outputs, as the next step's inputs."""
    return {
        PAST_NAME + name.removeprefix(PRESENT_NAME): tensor
        for name, tensor in outputs.items()
        if name.startswith(PRESENT_NAME)
    }
