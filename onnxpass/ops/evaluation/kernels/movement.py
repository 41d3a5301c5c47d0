"""Kernels that rearrange, repeat or make up elements."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from onnxpass.ops.evaluation.kernels.kernel import (
    ANY,
    BOOL,
    FLAG,
    FLOATS,
    INDICES,
    INT64,
    MOVABLE,
    NARROW,
    Kernel,
    T,
    Types,
    only_if,
    shape_of,
)
from onnxpass.ops.shapes.facts import Fact, Operation, known, normal_axes
from onnxpass.ops.shapes.movement import permutation_of, slices_of
from onnxpass.tensors.transposing import contiguous

_EYE_TYPES = INDICES | {T.FLOAT, T.DOUBLE}


def _view(op: Operation, results: Sequence[Fact], data: np.ndarray, *arguments: object) -> np.ndarray:
    return data.reshape(shape_of(results[0]))


def _viewing(other_types: Types = frozenset(), **attributes: Any) -> Kernel:
    """Declare a kernel that only gives its operand the result's shape."""
    return Kernel(_view, MOVABLE | NARROW, other_types, attributes, moves=True)


def _transpose(op: Operation, results: Sequence[Fact], data: np.ndarray) -> np.ndarray:
    return contiguous(data.transpose(permutation_of(op)))


def _slice(op: Operation, results: Sequence[Fact], data: np.ndarray, *bounds: object) -> np.ndarray:
    window = [slice(None)] * data.ndim
    for axis, cut in slices_of(op).items():
        taken = cut.indices(data.shape[axis])
        window[axis] = slice(taken.start, taken.stop if taken.stop >= 0 else None, taken.step)
    return data[tuple(window)]


def split_windows(op: Operation, results: Sequence[Fact]) -> list[tuple[slice, ...]]:
    """Return the index of each part of a Split, as slices up to its axis."""
    axis = op.axis(0)
    ends = [0, *itertools.accumulate(shape_of(result)[axis] for result in results)]
    if ends[-1] != op.shape()[axis]:
        raise ValueError("the parts do not add up")
    return [(*[slice(None)] * axis, slice(*pair)) for pair in itertools.pairwise(ends)]


def _split(op: Operation, results: Sequence[Fact], data: np.ndarray, *sizes: object) -> list[np.ndarray]:
    return [data[window] for window in split_windows(op, results)]


def _fill(op: Operation, results: Sequence[Fact], shape: np.ndarray) -> np.ndarray:
    fill = op.attribute("value")
    return np.broadcast_to(np.float32(0) if fill is None else fill.numpy().reshape(()), shape_of(results[0]))


def _expand(op: Operation, results: Sequence[Fact], data: np.ndarray, shape: np.ndarray) -> np.ndarray:
    return np.broadcast_to(data, np.broadcast_shapes(data.shape, tuple(shape)))


def _pad(op: Operation, results: Sequence[Fact], data: np.ndarray, *arguments: np.ndarray | None) -> Any:
    pads = known(op.ints(1, "pads"))
    mode = op.attribute("mode", "constant")
    axes = normal_axes(op.ints(3, "axes") or range(data.ndim), data.ndim)
    only_if(data.size and data.ndim and (mode == "constant" or min(pads) >= 0))
    widths = [(0, 0)] * data.ndim
    window = [slice(None)] * data.ndim
    for axis, before, after in zip(axes, pads, pads[len(axes) :], strict=False):
        size = data.shape[axis]
        start, end = max(-before, 0), size - max(-after, 0)
        widest = {"reflect": size - 1, "wrap": size}.get(mode)
        only_if(start < end and (widest is None or max(before, after) <= widest))
        widths[axis] = (max(before, 0), max(after, 0))
        window[axis] = slice(start, end)
    if mode != "constant":
        return np.pad(data, widths, mode)
    fill = known(arguments[1]).reshape(()) if op.has(2) else np.float32(op.attribute("value", 0))
    result = np.full(shape_of(results[0]), fill, data.dtype)
    kept = data[tuple(window)]
    result[tuple(slice(w[0], w[0] + size) for w, size in zip(widths, kept.shape, strict=True))] = kept
    return result


def _triangle(op: Operation, results: Sequence[Fact], data: np.ndarray, k: np.ndarray | None = None) -> Any:
    if not data.size:
        return data
    rows, columns = data.shape[-2:]
    offset = 0 if k is None else k.item()
    only_if(abs(offset) < 2**31)
    is_upper = op.attribute("upper", 1)
    below = np.tri(rows, columns, offset - is_upper, bool)
    return np.where(~below if is_upper else below, data, np.zeros((), data.dtype))


def _eye(op: Operation, results: Sequence[Fact], like: np.ndarray) -> np.ndarray:
    rows, columns = like.shape
    return np.eye(rows, columns, op.attribute("k", 0), bool)


def _range(op: Operation, results: Sequence[Fact], start: np.ndarray, _: object, step: np.ndarray) -> Any:
    """Compute Range, if adding the step repeatedly and multiplying it agree. Runtimes do either."""
    (count,) = shape_of(results[0])
    steps = np.full(count, step.reshape(()))
    steps[:1] = start.reshape(())
    added = np.add.accumulate(steps, dtype=steps.dtype)
    only_if(np.array_equal(added, start + np.arange(count).astype(steps.dtype) * step))
    return added


def _depth_to_space(op: Operation, results: Sequence[Fact], data: np.ndarray) -> np.ndarray:
    batch, channels, *_ = shape_of(results[0])
    block = op.attribute("blocksize")
    if op.attribute("mode") == "CRD":
        blocks = data.reshape(batch, channels, block, block, *data.shape[2:]).transpose(0, 1, 4, 2, 5, 3)
    else:
        blocks = data.reshape(batch, block, block, channels, *data.shape[2:]).transpose(0, 3, 4, 1, 5, 2)
    return blocks.reshape(shape_of(results[0]))


def _dropout(op: Operation, results: Sequence[Fact], data: np.ndarray, *settings: object) -> list[np.ndarray]:
    """Compute Dropout outside training mode. In that mode it is random, and is never folded."""
    return [data, np.broadcast_to(True, data.shape)]


KERNELS = {
    "Concat": Kernel(
        lambda op, results, *parts: np.concatenate(parts, op.axis()),
        MOVABLE,
        attributes={"axis": ANY},
        moves=True,
    ),
    "ConstantOfShape": Kernel(_fill, INT64, MOVABLE, {"value": ANY}),
    "DepthToSpace": Kernel(
        _depth_to_space, FLOATS, attributes={"blocksize": ANY, "mode": ("CRD", "DCR")}, moves=True
    ),
    "Dropout": Kernel(_dropout, FLOATS, BOOL | {T.FLOAT}, {"ratio": ANY, "seed": ANY}, outputs=2),
    "Expand": Kernel(_expand, MOVABLE, INT64, moves=True),
    "EyeLike": Kernel(_eye, _EYE_TYPES, _EYE_TYPES, {"k": ANY, "dtype": sorted(map(int, _EYE_TYPES))}),
    "Flatten": _viewing(axis=ANY),
    "Identity": _viewing(),
    "Pad": Kernel(
        _pad,
        MOVABLE,
        INT64,
        {"mode": ("constant", "edge", "reflect", "wrap"), "pads": ANY, "value": ANY},
        moves=True,
    ),
    "Range": Kernel(_range, INDICES | {T.FLOAT, T.DOUBLE}),
    "Reshape": _viewing(INT64, allowzero=FLAG),
    "Slice": Kernel(_slice, MOVABLE, INDICES, {"starts": ANY, "ends": ANY, "axes": ANY}, moves=True),
    "Split": Kernel(
        _split, MOVABLE, INT64, {"axis": ANY, "split": ANY, "num_outputs": ANY}, outputs=2**31, moves=True
    ),
    "Squeeze": _viewing(INT64, axes=ANY),
    "Tile": Kernel(lambda op, results, data, repeats: np.tile(data, repeats), MOVABLE, INT64, moves=True),
    "Transpose": Kernel(_transpose, MOVABLE | NARROW, attributes={"perm": ANY}, moves=True),
    "Trilu": Kernel(_triangle, MOVABLE, INT64, {"upper": FLAG}, moves=True),
    "Unsqueeze": _viewing(INT64, axes=ANY),
}
