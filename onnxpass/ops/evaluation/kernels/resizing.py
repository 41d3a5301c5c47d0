"""The kernel of Resize, as exports use it on a table of positions.

Each axis is resized in turn. An output element has a coordinate in the input, and is a weighted sum of the
elements around it: one for `nearest`, two for `linear` and four for `cubic`. With `antialias`, the filter is
stretched by as much as the axis shrinks.

    [0, 10, 20, 30]  linear, to 2 elements  ->  coordinates [0.5, 2.5]  ->  [5, 25]

Coordinates are computed in single precision, as runtimes do. That decides which element is the nearest.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from onnxpass.ops.evaluation.kernels.kernel import (
    ANY,
    FLAG,
    INT64,
    SINGLE,
    Kernel,
    T,
    moderate,
    only_if,
    shape_of,
    since,
    size_of,
)
from onnxpass.ops.shapes.facts import Fact, Operation
from onnxpass.ops.shapes.windows import resized_axes, scales_of

_MAX_ELEMENTS = 1 << 26


def _resize(op: Operation, results: Sequence[Fact], data: np.ndarray, *arguments: object) -> np.ndarray:
    shape = shape_of(results[0])
    mode = op.attribute("mode", "nearest")
    only_if(data.size and math.prod(shape) and data.ndim)
    scales = [np.float32(new) / np.float32(old) for new, old in zip(shape, data.shape, strict=True)]
    for axis, scale in zip(resized_axes(op), scales_of(op) or (), strict=False):
        scales[axis] = np.float32(scale)
    axes = [axis for axis, scale in enumerate(scales) if scale != 1]
    # Runtimes may copy an axis that keeps its size, whatever its scale.
    only_if(all(shape[axis] != data.shape[axis] for axis in axes))
    _check_mode(op, mode, data, axes)
    # Shrinking first keeps each step no larger than the operand or the result.
    for axis in sorted(axes, key=scales.__getitem__):
        places = _coordinates(op, data.shape[axis], shape[axis], scales[axis])
        if mode == "nearest":
            data = np.take(data, _nearest(op, places), axis, mode="clip")
        else:
            data = _interpolate(op, data, axis, places, float(scales[axis]))
    return data


def _check_mode(op: Operation, mode: str, data: np.ndarray, axes: list[int]) -> None:
    """Decline what onnxruntime does not interpolate: it takes matrices, images and, if linear, volumes."""
    if mode == "nearest":
        only_if(not op.attribute("antialias") and not op.attribute("exclude_outside"))
        return
    ranks = (2, 4) if mode == "cubic" else (2, 3, 4, 5)
    only_if(moderate(data) and data.ndim in ranks and (data.ndim < 4 or min(axes, default=2) >= 2))
    only_if(mode == "cubic" or op.attribute("antialias") or not op.attribute("exclude_outside"))


def _coordinates(op: Operation, old: int, new: int, scale: np.float32) -> Any:
    """Return the input coordinate of each output element along an axis."""
    places = np.arange(new, dtype=np.float32)
    half = np.float32(0.5)
    match op.attribute("coordinate_transformation_mode", "half_pixel"):
        case "asymmetric":
            return places / scale
        case "align_corners" | "pytorch_half_pixel" if new == 1:
            return places
        case "align_corners":
            return places * np.float32(old - 1) / np.float32(new - 1)
    return (places + half) / scale - half


def _nearest(op: Operation, places: np.ndarray) -> Any:
    rounding = op.attribute("nearest_mode", "round_prefer_floor")
    wide = places.astype(np.float64)
    if rounding in ("floor", "ceil"):
        return (np.floor(wide) if rounding == "floor" else np.ceil(wide)).astype(np.int64)
    # Some runtimes take what is nearly a tie for one.
    distance = abs(wide % 1 - 0.5)
    only_if(((distance == 0) | (distance > 1e-4)).all())
    return (np.floor(wide + 0.5) if rounding == "round_prefer_ceil" else np.ceil(wide - 0.5)).astype(np.int64)


def _interpolate(op: Operation, data: np.ndarray, axis: int, places: np.ndarray, scale: float) -> Any:
    is_cubic = op.attribute("mode") == "cubic"
    size = data.shape[axis]
    stretch = max(1 / scale, 1) if op.attribute("antialias") else 1
    reach = math.ceil((2 if is_cubic else 1) * stretch)
    taps = np.floor(places).astype(np.int64)[:, None] + np.arange(1 - reach, reach + 1)
    x = abs(taps - places[:, None].astype(np.float64)) / stretch
    weights = _cubic(x, op.attribute("cubic_coeff_a", -0.75)) if is_cubic else np.maximum(1 - x, 0)
    if op.attribute("exclude_outside"):
        weights[(taps < 0) | (taps >= size)] = 0
    weights /= weights.sum(1, keepdims=True)
    near = np.take(np.moveaxis(data, axis, -1), taps, -1, mode="clip")
    return np.moveaxis(np.einsum("...ot,ot->...o", near, weights.astype(np.float32)), -1, axis)


def _cubic(x: np.ndarray, a: float) -> Any:
    """Return the weight at a distance, by Keys's cubic convolution."""
    inner = (a + 2) * x**3 - (a + 3) * x**2 + 1
    outer = a * (x**3 - 5 * x**2 + 8 * x - 4)
    return np.where(x <= 1, inner, np.where(x < 2, outer, 0))


KERNELS = {
    "Resize": Kernel(
        _resize,
        SINGLE,
        INT64 | {T.FLOAT},
        {
            "antialias": FLAG,
            "axes": ANY,
            "coordinate_transformation_mode": (
                "align_corners",
                "asymmetric",
                "half_pixel",
                "pytorch_half_pixel",
            ),
            "cubic_coeff_a": (-0.75, -0.5),
            "exclude_outside": FLAG,
            "extrapolation_value": ANY,
            "keep_aspect_ratio_policy": ("stretch",),
            "mode": ("nearest", "linear", "cubic"),
            "nearest_mode": ("round_prefer_floor", "round_prefer_ceil", "floor", "ceil"),
        },
        since(11),
        is_slow=lambda op, results: max(size_of(op.operand()), size_of(results[0])) > _MAX_ELEMENTS,
    )
}
