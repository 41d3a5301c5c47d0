"""Corrections for pooling: divisors, windows that overhang the input, and adaptive sizes."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from onnxpass.exporter.translate.operators.registry import aten, corrects, corrects_each, is_same

_AVERAGE_POOLS = (aten.avg_pool1d.default, aten.avg_pool2d.default, aten.avg_pool3d.default)
_MAX_POOLS = [
    getattr(aten, f"max_pool{rank}d{form}").default for rank in "123" for form in ("", "_with_indices")
]


def _spans(kernel: Sequence[int], dilation: Sequence[int] | None) -> list[int]:
    """Return how many elements a dilated kernel covers along each axis."""
    return [(size - 1) * step + 1 for size, step in zip(kernel, dilation or [1] * len(kernel), strict=True)]


def _may_drop_a_window(call: Any) -> bool:
    """Whether `ceil_mode` may start a last window in the padding.

    PyTorch drops it, and ONNX from opset 22.
    """
    spans = _spans(call.kernel_size, getattr(call, "dilation", None))
    axes = zip(call.padding, call.stride or call.kernel_size, spans, strict=True)
    return bool(call.ceil_mode) and any(pad + stride > span for pad, stride, span in axes)


def _pads(x: Tensor, spans: Any, strides: Any, padding: Any, ceil_mode: bool) -> list[Any]:
    """Return the argument of `pad` after which a pool without padding has exactly PyTorch's windows."""
    pads: list[Any] = []
    for size, span, stride, pad in zip(x.shape[-len(spans) :], spans, strides, padding, strict=True):
        steps = (size + 2 * pad - span + (stride - 1 if ceil_mode else 0)) // stride
        pads = [pad, torch.sym_min(steps, (size + pad - 1) // stride) * stride + span - size - pad, *pads]
    return pads


@corrects_each(*_MAX_POOLS, when=_may_drop_a_window)
def _max_pool(
    pool: Any, x: Tensor, kernel_size: Any, stride: Any, padding: Any, dilation: Any, **_: Any
) -> Any:
    pads = _pads(x, _spans(kernel_size, dilation), stride or kernel_size, padding, ceil_mode=True)
    lowest = -math.inf if x.is_floating_point() else torch.iinfo(x.dtype).min
    result = pool(functional.pad(x, pads, value=lowest), kernel_size, stride, dilation=dilation)
    if isinstance(result, Tensor):
        return result
    places = functional.pad(_places(x, len(padding)), pads)
    return result[0], aten.index(places.flatten(), [result[1]])


def _places(x: Tensor, rank: int) -> Tensor:
    """Return the index that a pool gives for each element of a channel."""
    return torch.arange(math.prod(x.shape[-rank:]), device=x.device).reshape(x.shape[-rank:])


def _has_own_divisor(call: Any) -> bool:
    """Whether AveragePool would divide some window by another count than PyTorch does."""
    counts_some_padding = call.ceil_mode and call.count_include_pad and any(call.padding)
    return bool(getattr(call, "divisor_override", None) or counts_some_padding or _may_drop_a_window(call))


@corrects_each(*_AVERAGE_POOLS, when=_has_own_divisor)
def _average_pool(pool: Any, x: Tensor, kernel_size: Any, stride: Any, padding: Any, **options: Any) -> Any:
    """Average whole windows of zero padding, and divide by the share of each that PyTorch counts."""
    pads = _pads(x, kernel_size, stride or kernel_size, padding, options["ceil_mode"])
    means = pool(functional.pad(x, pads), kernel_size, stride)
    if divisor := options.get("divisor_override"):
        return means * (math.prod(kernel_size) / divisor)
    counted = [pad * options["count_include_pad"] for pad in reversed(padding) for _ in "lr"]
    ones = functional.pad(x.new_ones(1, *x.shape[-len(padding) :]), counted, value=1)
    rest = [pad - inner for pad, inner in zip(pads, counted, strict=True)]
    return means / pool(functional.pad(ones, rest), kernel_size, stride)


@corrects_each(*_AVERAGE_POOLS, when=lambda call: call.ceil_mode and call.count_include_pad)
def _average_without_overhang(pool: Any, x: Tensor, **options: Any) -> Any:
    """Turn off counting the padding, of which there is none. Some runtimes would count the overhang."""
    return pool(x, **options | {"count_include_pad": False})


def _windows(x: Tensor, axis: int, count: Any) -> tuple[Tensor, Tensor]:
    """Return the indices in each adaptive window, and which are real. A short window repeats its last."""
    size = x.shape[axis]
    steps = torch.arange(count, device=x.device)[:, None]
    first = steps * size // count
    last = ((steps + 1) * size - 1) // count
    width = size // count if is_same(size % count, 0) else size // count + 2
    indices = first + torch.arange(width, device=x.device)
    return torch.minimum(indices, last), indices <= last


def _unfolded(x: Tensor, axis: int, indices: Tensor) -> Tensor:
    """Split an axis, counted from the end, in two: the window, and the place in it."""
    return x.index_select(axis, indices.flatten()).unflatten(axis, indices.shape)


def _is_dynamic(call: Any) -> bool:
    """Whether a size is dynamic. PyTorch's decomposition then holds only for the example's remainder."""
    return not all(isinstance(size, int) for size in (*call.x.shape[-2:], *call.output_size))


@corrects(aten._adaptive_avg_pool2d.default, when=_is_dynamic)
@corrects(aten._adaptive_avg_pool3d.default)
def _adaptive_average_pool(x: Tensor, output_size: Sequence[Any]) -> Tensor:
    for axis, count in enumerate(output_size, -len(output_size)):
        indices, is_inside = _windows(x, axis, count)
        is_inside = is_inside.reshape(*is_inside.shape, *[1] * (-axis - 1))
        x = torch.where(is_inside, _unfolded(x, axis, indices), 0).sum(axis) / is_inside.sum(axis)
    return x


@corrects(aten.adaptive_max_pool2d.default, aten.adaptive_max_pool3d.default)
def _adaptive_max_pool(x: Tensor, output_size: Sequence[Any]) -> tuple[Tensor, Tensor]:
    """Pool one axis at a time from the last, so that a tie goes to the first element as in PyTorch."""
    places = _places(x, len(output_size)).expand(x.shape)
    for axis in range(-1, -len(output_size) - 1, -1):
        indices, _ = _windows(x, axis, output_size[axis])
        x, best = _unfolded(x, axis, indices).max(axis)
        places = _unfolded(places, axis, indices).gather(axis, best.unsqueeze(axis)).squeeze(axis)
    return x, places
