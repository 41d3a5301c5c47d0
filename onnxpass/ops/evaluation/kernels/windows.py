"""Kernels that slide a window: pools and convolutions."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from onnxpass.ops.evaluation.kernels.kernel import (
    ANY,
    FLAG,
    SINGLE,
    Kernel,
    filled_and_moderate,
    only_if,
    shape_of,
    size_of,
)
from onnxpass.ops.shapes.dims import as_ints
from onnxpass.ops.shapes.facts import Fact, Operation, known
from onnxpass.ops.shapes.windows import windows_of

_MAX_ELEMENTS = 1 << 24
_MAX_SPATIAL_AXES = 3


def _patches(op: Operation, result: Fact, data: np.ndarray, fill: float, overhang: float) -> np.ndarray:
    """Return the elements of each window, along a last axis.

    The padding holds `fill`. With `ceil_mode` a window can reach past the padding, where it sees `overhang`.
    """
    windows = windows_of(op)
    padding = op.attribute("auto_pad", "NOTSET")
    only_if(len(windows) <= _MAX_SPATIAL_AXES and (padding == "NOTSET" or "pads" not in op.attributes))
    extents = known(as_ints(window.extent for window in windows))
    pads, overhangs = [(0, 0)] * 2, [(0, 0)] * 2
    for window, extent, size, count in zip(
        windows, extents, data.shape[2:], shape_of(result)[2:], strict=True
    ):
        needed = (count - 1) * window.stride + extent - size
        before, after = window.before, window.after
        if padding.startswith("SAME"):
            before = (needed + (padding == "SAME_LOWER")) // 2
            after = needed - before
        only_if(min(before, after) >= 0 and max(before, after) < extent)
        pads.append((before, after))
        overhangs.append((0, max(needed - before - after, 0)))
    padded = np.pad(np.pad(data, pads, constant_values=fill), overhangs, constant_values=overhang)
    places = [slice(0, n * w.stride, w.stride) for n, w in zip(shape_of(result)[2:], windows, strict=True)]
    taps = [slice(None, None, window.dilation) for window in windows]
    view = sliding_window_view(padded, extents, tuple(range(2, data.ndim)))[:, :, *places, *taps]
    return view.reshape(*view.shape[: data.ndim], -1)


def _pool(op: Operation, results: Sequence[Fact], data: np.ndarray) -> Any:
    ones = np.ones_like(data[:1, :1])
    (result,) = results
    only_if(_patches(op, result, ones, 0, 0).any(-1).all())  # No window lies wholly in the padding.
    if op.op_type == "MaxPool":
        return _patches(op, result, data, -np.inf, -np.inf).max(-1)
    patches = _patches(op, result, data, 0, 0)
    if op.op_type == "LpPool":
        return np.linalg.norm(patches, op.attribute("p", 2), -1)
    counts_padding = op.attribute("count_include_pad", 0)
    counted = _patches(op, result, ones, counts_padding, 0)
    only_if(not counts_padding or counted.all())  # Runtimes disagree on whether an overhang counts too.
    return patches.sum(-1) / counted.sum(-1)


def _global_pool(op: Operation, results: Sequence[Fact], data: np.ndarray) -> Any:
    only_if(data.ndim > 2)
    reduce = np.max if op.op_type == "GlobalMaxPool" else np.mean
    return reduce(data, tuple(range(2, data.ndim)), keepdims=True)


def _convolve(
    op: Operation, results: Sequence[Fact], data: np.ndarray, weight: np.ndarray, bias: Any = None
) -> Any:
    only_if(tuple(op.attribute("kernel_shape", weight.shape[2:])) == weight.shape[2:])
    groups = op.attribute("group", 1)
    features, channels, *_ = weight.shape
    only_if(data.shape[1] == groups * channels)
    filters = weight.reshape(groups, features // groups, channels, -1)
    patches = _patches(op, results[0], data, 0, 0).reshape(len(data), groups, channels, -1, filters.shape[-1])
    sums = np.einsum("ngcpk,gfck->ngfp", patches, filters).reshape(len(data), features, -1)
    return (sums if bias is None else sums + bias[:, None]).reshape(shape_of(results[0]))


def _is_large(op: Operation, results: Sequence[Fact]) -> bool:
    """Whether the windows hold too many elements. Strides and dilations count: padding can be as wide."""
    windows = windows_of(op)
    extents = math.prod(known(as_ints(window.extent + window.stride for window in windows)))
    channels = shape_of(op.operand())[1] if op.op_type == "Conv" else 1
    return size_of(results[0]) * extents * channels > _MAX_ELEMENTS


def _sliding(compute: Any, **attributes: Any) -> Kernel:
    padding = {"auto_pad": ("NOTSET", "SAME_LOWER", "SAME_UPPER", "VALID")}
    shared = dict.fromkeys(("dilations", "kernel_shape", "pads", "strides"), ANY) | padding
    return Kernel(
        compute, SINGLE, attributes=shared | attributes, values=filled_and_moderate, is_slow=_is_large
    )


KERNELS = {
    "AveragePool": _sliding(_pool, ceil_mode=FLAG, count_include_pad=FLAG),
    "Conv": _sliding(_convolve, group=ANY),
    "GlobalAveragePool": Kernel(_global_pool, SINGLE, values=filled_and_moderate),
    "GlobalMaxPool": Kernel(_global_pool, SINGLE, values=filled_and_moderate),
    "LpPool": _sliding(_pool, ceil_mode=FLAG, p=(1, 2, 3)),
    "MaxPool": _sliding(_pool, ceil_mode=FLAG, storage_order=(0,)),
}
