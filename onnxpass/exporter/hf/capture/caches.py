"""Converting between transformers' cache objects and flat tensors with Optimum's names."""

import collections
import contextlib
import inspect
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any
from unittest import mock

import torch
from transformers import cache_utils, masking_utils

from onnxpass.errors import ExportError
from onnxpass.exporter.hf.capture.input_specs import BATCH, InputSpec, Tensors, parameters
from onnxpass.exporter.hf.capture.step_cache import StepCache, StepLayer
from onnxpass.graph.state import KEYS_AND_VALUES, WINDOW_KINDS, StatePiece

PAST_NAME, PRESENT_NAME = "past_key_values", "present"
_KEY_VALUE_LAYERS = (cache_utils.DynamicLayer, cache_utils.DynamicSlidingWindowLayer)
_OTHER_LAYERS = (
    cache_utils.DummyLayer,
    cache_utils.DynamicCompressedLayer,
    cache_utils.DynamicSlidingWindowCompressedLayer,
    cache_utils.LinearAttentionAndFullAttentionLayer,
    cache_utils.LinearAttentionAndSlidingWindowAttentionLayer,
    cache_utils.LinearAttentionLayer,
)


def argument(model: Any) -> str:
    """Return what `forward` and its result call the cache. Remote code still has the old name."""
    return PAST_NAME if PAST_NAME in parameters(model) else "cache"


def require_known_layers(model: Any, cache: Any, *, only_keys_and_values: bool = False) -> None:
    """Raise `ExportError` unless the cache and its layers are of transformers' own general classes."""
    known = _KEY_VALUE_LAYERS if only_keys_and_values else (*_KEY_VALUE_LAYERS, *_OTHER_LAYERS)
    is_general = type(cache) is cache_utils.DynamicCache and cache.layers
    if other := [part for part in (cache.layers if is_general else [cache]) if type(part) not in known]:
        state = "returns no cache" if cache is None else f"keeps its state in a {type(other[0]).__name__}"
        raise ExportError(
            f"{type(model).__name__} {state}, so it cannot be exported for generation; "
            "pass --task feature-extraction, or use onnxpass.export"
        )


def holds_only_keys_and_values(cache: Any) -> bool:
    return all(type(layer) in _KEY_VALUE_LAYERS for layer in cache.layers)


@contextlib.contextmanager
def masked_windows(model: Any) -> Iterator[set[int]]:
    """Yield a set that, after the block, has the windows and chunk sizes of the masks that the model made."""
    sizes: set[int] = set()
    # A model's file may have imported the functions by name.
    homes = {masking_utils, *(inspect.getmodule(kind) for kind in set(map(type, model.modules())))}
    with contextlib.ExitStack() as stack:
        spies = [
            stack.enter_context(mock.patch.object(home, name, wraps=getattr(home, name)))
            for home in homes
            for name in ("sliding_window_overlay", "chunked_overlay")
            if hasattr(home, name)
        ]
        yield sizes
    sizes.update(size for spy in spies for call in spy.call_args_list for size in call.args[:1])


def flatten(cache: Any, prefix: str, side: str = "") -> Tensors:
    """Return a cache's tensors by name.

    `side` is ".decoder" or ".encoder" for an encoder-decoder's halves.
    """
    return {
        f"{prefix}.{index}{side}.{kind}": tensor
        for index, layer in enumerate(cache.layers)
        for kind, tensor in _tensors_of(layer).items()
    }


def _tensors_of(layer: Any) -> Tensors:
    """Return a layer's tensors by kind."""
    is_ours = isinstance(layer, StepLayer)
    kinds = WINDOW_KINDS if is_ours and layer.window else KEYS_AND_VALUES
    pair = {} if layer.keys is None else dict(zip(kinds, (layer.keys, layer.values), strict=True))
    return pair | (layer.others if is_ours else {})


def build(
    inputs: Mapping[str, Any], side: str = "", windows: Sequence[int | None] = (), past: Any = 0
) -> StepCache:
    """Build a cache object from the `past_key_values` tensors among the inputs.

    Args:
        windows: For each layer, the window that it keeps or None. By default, as many layers as have tensors.
        past: The number of earlier tokens, if no layer has keys for all of them.
    """
    by_layer: dict[int, Tensors] = collections.defaultdict(dict)
    for name, tensor in inputs.items():
        if found := re.fullmatch(rf"{PAST_NAME}\.(\d+){re.escape(side)}\.(\w+)", name):
            by_layer[int(found[1])][found[2]] = tensor
    past = next((own["key"].shape[-2] for own in by_layer.values() if "key" in own), past)
    layers = []
    for index, window in enumerate(windows or [None] * len(by_layer)):
        own = by_layer[index]
        layer = StepLayer(own["key"].shape[-2] if "key" in own else past, window)
        key, value = WINDOW_KINDS if window else KEYS_AND_VALUES
        if key in own:
            layer.hold(own.pop(key), own.pop(value))
        layer.others = own
        layers.append(layer)
    return StepCache(layers)


def describe(cache: Any, length: str, side: str = "") -> list[InputSpec]:
    """Return the inputs for a cache like this filled one. `length` names the number of its tokens."""
    specs = []
    for index, layer in enumerate(cache.layers):
        for kind, tensor in _tensors_of(layer).items():
            shape: list[int | str] = [BATCH, *tensor.shape[1:]]
            if axis := _growing_axis(layer, kind, length):
                shape[-2] = axis
            specs.append(InputSpec(f"{PAST_NAME}.{index}{side}.{kind}", tuple(shape), dtype=tensor.dtype))
    return specs


def _growing_axis(layer: Any, kind: str, length: str) -> str | None:
    """Return the name of the tensor's last axis but one, if that grows."""
    if kind in KEYS_AND_VALUES:
        return length
    if kind in WINDOW_KINDS:
        return f"{length}_in_window_{layer.window}"
    size = layer.group_sizes.get(kind)
    return size and (length if size == 1 else f"{length}_in_groups_of_{size}")


def state_of(inputs: Sequence[InputSpec], *, is_cross: bool = False) -> list[StatePiece]:
    """Describe the state whose inputs `describe` gave. A cross-attention cache is computed once."""
    pieces = []
    for spec in inputs:
        _, layer, *_, kind = spec.name.split(".")
        output = PRESENT_NAME + spec.name.removeprefix(PAST_NAME)
        axis = max(spec.axes)
        if is_cross:
            pieces.append(StatePiece(f"cross_{kind}", int(layer), spec.name, output, None, "computed"))
        elif axis:
            pieces.append(StatePiece(kind, int(layer), spec.name, output, axis, "empty"))
        else:
            pieces.append(StatePiece(kind, int(layer), spec.name, output, None, "zeros"))
    return pieces


def uniform(inputs: Sequence[InputSpec]) -> list[InputSpec]:
    """Return the inputs, the keys and values with the most heads and the largest head size that any has."""
    paired = [spec for spec in inputs if _is_key_or_value(spec)]
    heads, size = (max((spec.shape[axis] for spec in paired), default=0) for axis in (1, 3))
    return [
        spec._replace(shape=(BATCH, heads, spec.shape[2], size)) if _is_key_or_value(spec) else spec
        for spec in inputs
    ]


def _is_key_or_value(spec: InputSpec) -> bool:
    return spec.name.rpartition(".")[2] in KEYS_AND_VALUES


def resized(tensors: Tensors, inputs: Sequence[InputSpec]) -> Tensors:
    """Cut the keys and values, or pad them with zeros, to the heads and head sizes of these inputs."""
    results = {spec.name: tensors[spec.name] for spec in inputs}
    for spec in filter(_is_key_or_value, inputs):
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
