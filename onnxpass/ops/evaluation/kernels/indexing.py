"""Kernels that read or write elements by index."""

import math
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
    Kernel,
    T,
    filled,
    larger_than,
    only_if,
    ordered,
    shape_of,
    since,
)
from onnxpass.ops.shapes.facts import Fact, Operation, normal_axes

_FIRST_OPSET_WITH_NEGATIVE_INDICES = 11
_REPLACING = {"reduction": ("none",)}


def _gather(op: Operation, results: Sequence[Fact], data: np.ndarray, indices: np.ndarray) -> Any:
    only_if(data.shape[op.axis(0)] or not indices.size)
    return np.take(data, indices, op.axis(0))


def _places_along(op: Operation, indices: np.ndarray) -> tuple[np.ndarray, ...]:
    """Return the coordinates that GatherElements reads and ScatterElements writes."""
    places: list[np.ndarray] = list(np.indices(indices.shape, sparse=True))
    only_if(len(places) == len(op.shape()))
    places[op.axis(0)] = indices
    return tuple(places)


def _gather_nd(op: Operation, results: Sequence[Fact], data: np.ndarray, indices: np.ndarray) -> Any:
    count = op.attribute("batch_dims", 0)
    only_if(data.shape[:count] == indices.shape[:count])
    return data[(*np.indices(indices.shape[:-1], sparse=True)[:count], *np.moveaxis(indices, -1, 0))]


def _scatter(
    op: Operation, _: Sequence[Fact], data: np.ndarray, indices: np.ndarray, updates: np.ndarray
) -> Any:
    places = tuple(np.moveaxis(indices, -1, 0)) if op.op_type == "ScatterND" else _places_along(op, indices)
    only_if(data[places].shape == updates.shape)
    flat = np.ravel_multi_index(places, data.shape[: len(places)], mode="wrap")
    only_if(np.unique(flat).size == np.size(flat))  # Which of two updates to one place wins is undefined.
    result = data.copy()
    result[places] = updates
    return result


def _one_hot(
    op: Operation, results: Sequence[Fact], indices: np.ndarray, _: object, values: np.ndarray
) -> Any:
    shape = shape_of(results[0])
    off, on = values
    (axis,) = normal_axes([op.attribute("axis", -1)], len(shape))
    only_if(indices.ndim and shape[axis] and (indices == np.trunc(indices)).all())
    only_if(op.opset >= _FIRST_OPSET_WITH_NEGATIVE_INDICES or (indices >= 0).all())
    positions = indices.astype(np.float64)[..., None]
    is_hot = np.where(positions < 0, positions + shape[axis], positions) == np.arange(shape[axis])
    return np.where(np.moveaxis(is_hot, -1, axis), on, off)


def _top_k(op: Operation, results: Sequence[Fact], data: np.ndarray, *k: object) -> list[np.ndarray]:
    axis = op.axis(-1)
    # Among equals, the lower index comes first.
    if op.attribute("largest", 1):
        order = data.shape[axis] - 1 - np.flip(np.argsort(np.flip(data, axis), axis, kind="stable"), axis)
    else:
        order = np.argsort(data, axis, kind="stable")
    indices = order[(*[slice(None)] * axis, slice(shape_of(results[0])[axis]))]
    return [np.take_along_axis(data, indices, axis), indices]


def _compress(op: Operation, results: Sequence[Fact], data: np.ndarray, condition: np.ndarray) -> np.ndarray:
    only_if(data.ndim)
    return np.compress(condition, data, op.attribute("axis"))


def _non_zero(op: Operation, results: Sequence[Fact], data: np.ndarray) -> np.ndarray:
    only_if(data.ndim and math.prod(data.shape))
    return np.stack(np.nonzero(data))


_ONE_HOT_TYPES = INDICES | {T.FLOAT}

KERNELS = {
    "Compress": Kernel(_compress, MOVABLE, BOOL, {"axis": ANY}, since(11), moves=True, sized_by_data=True),
    "Gather": Kernel(_gather, MOVABLE, INDICES, {"axis": ANY}, moves=True),
    "GatherElements": Kernel(
        lambda op, results, data, indices: data[_places_along(op, indices)],
        MOVABLE,
        INDICES,
        {"axis": ANY},
        values=filled,
        moves=True,
    ),
    "GatherND": Kernel(_gather_nd, MOVABLE, INT64, {"batch_dims": ANY}, values=filled, moves=True),
    "NonZero": Kernel(
        _non_zero,
        INDICES | BOOL | {T.FLOAT, T.UINT8},
        INT64,
        sized_by_data=True,
        is_slow=larger_than(1 << 20),
    ),
    "OneHot": Kernel(_one_hot, _ONE_HOT_TYPES, _ONE_HOT_TYPES, {"axis": ANY}, data=2),
    "ScatterElements": Kernel(
        _scatter, MOVABLE, INDICES, {"axis": ANY, **_REPLACING}, values=filled, moves=True
    ),
    "ScatterND": Kernel(_scatter, MOVABLE, INT64, _REPLACING, values=filled, moves=True),
    "TopK": Kernel(
        _top_k,
        FLOATS | INDICES,
        INT64,
        {"axis": ANY, "largest": FLAG, "sorted": (1,)},
        since(10),
        values=lambda array: filled(array) and ordered(array),
        outputs=2,
    ),
}
