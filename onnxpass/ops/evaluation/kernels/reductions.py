"""Kernels that reduce or accumulate along axes."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from onnxpass.ops.evaluation.kernels.kernel import (
    ANY,
    BOOL,
    FLAG,
    FLOATS,
    INDICES,
    INT64,
    Kernel,
    T,
    Types,
    filled,
    filled_and_moderate,
    moderate,
    only_if,
    ordered,
    shape_of,
)
from onnxpass.ops.shapes.facts import Fact, Operation, normal_axes

Axes = tuple[int, ...]

_SUMMABLE = FLOATS | INDICES
_ORDERED = _SUMMABLE | {T.INT8, T.UINT8}


def _reduction(
    function: Callable[[np.ndarray, Axes], Any], types: Types, values: Callable[[np.ndarray], bool] = moderate
) -> Kernel:
    """Declare the kernel of a Reduce op, from a function of the data and the axes."""

    def compute(op: Operation, results: Sequence[Fact], data: np.ndarray, *arguments: object) -> Any:
        given = op.ints(1, "axes")
        if not given and op.attribute("noop_with_empty_axes"):
            # Runtimes disagree on whether a square or a logarithm is still taken.
            only_if(op.op_type in ("ReduceMax", "ReduceMean", "ReduceMin", "ReduceProd", "ReduceSum"))
            return data
        axes = tuple(normal_axes(given, data.ndim) if given else range(data.ndim))
        # Of an empty tensor, onnxruntime 1.23 reduces only axes that are counted from the front.
        only_if(data.size or (given and min(given) >= 0))
        return np.reshape(function(data, axes), shape_of(results[0]))

    attributes = {"axes": ANY, "keepdims": FLAG, "noop_with_empty_axes": FLAG}
    return Kernel(compute, types, INT64, attributes, values=values)


def _check_fits(bound: Any, dtype: np.dtype) -> None:
    """Decline integers that may overflow: one runtime wraps, and another saturates or loses digits."""
    only_if(np.all(bound < min(np.iinfo(dtype).max, 2**53)))


def _sum(data: np.ndarray, axes: Axes) -> Any:
    if data.dtype.kind != "f":
        _check_fits(abs(data.astype(np.float64)).sum(axes), data.dtype)
    return data.sum(axes, np.float64)


def _sum_of_squares(data: np.ndarray, axes: Axes) -> Any:
    total = np.square(data, dtype=np.float64).sum(axes)
    if data.dtype.kind != "f":
        _check_fits(total, data.dtype)
    return total


def _mean(data: np.ndarray, axes: Axes) -> Any:
    only_if(data.size)
    return _sum(data, axes) / np.prod([data.shape[axis] for axis in axes])


def _check_products(data: np.ndarray, axes: Axes) -> None:
    """Decline if a partial product could overflow or vanish, in whatever order it is taken."""
    sizes = abs(data.astype(np.float64))
    largest = np.maximum(sizes, 1).prod(axes)
    least = np.where(sizes == 0, 1, np.minimum(sizes, 1)).prod(axes)
    if data.dtype.kind == "f":
        only_if(np.all(largest < 1e37) and np.all(least > 1e-37))
    else:
        _check_fits(largest, data.dtype)


def _product(data: np.ndarray, axes: Axes) -> Any:
    _check_products(data, axes)
    return data.prod(axes, np.float64)


def _extreme(function: np.ufunc) -> Callable[[np.ndarray, Axes], Any]:
    def reduce(data: np.ndarray, axes: Axes) -> Any:
        only_if(data.size)
        return function.reduce(data, axes)

    return reduce


def _log_sum(data: np.ndarray, axes: Axes) -> Any:
    only_if((data >= 0).all())
    return np.log(_sum(data, axes))


def _log_sum_exp(data: np.ndarray, axes: Axes) -> Any:
    only_if(data.size and (abs(data) < 80).all())  # Not every runtime subtracts the largest first.
    return np.log(np.exp(data, dtype=np.float64).sum(axes))


def _position(op: Operation, results: Sequence[Fact], data: np.ndarray) -> Any:
    """Compute ArgMax or ArgMin."""
    find = np.argmax if op.op_type == "ArgMax" else np.argmin
    axis = op.axis(0)
    is_last = op.attribute("select_last_index")
    found = data.shape[axis] - 1 - find(np.flip(data, axis), axis) if is_last else find(data, axis)
    return np.reshape(found, shape_of(results[0]))


def _accumulate(op: Operation, results: Sequence[Fact], data: np.ndarray, along: np.ndarray) -> Any:
    """Compute CumSum or CumProd."""
    (axis,) = normal_axes([along.item()], data.ndim)
    function = np.add if op.op_type == "CumSum" else np.multiply
    check_overflow = _sum if op.op_type == "CumSum" else _check_products
    check_overflow(data, (axis,))
    order = -1 if op.attribute("reverse") else 1
    rows = np.moveaxis(data, axis, 0)[::order]
    if op.attribute("exclusive"):
        rows = np.concatenate([np.full_like(rows[:1], function.identity), rows[:-1]])
    return np.moveaxis(function.accumulate(rows, dtype=rows.dtype)[::order], 0, axis)


_POSITION = Kernel(
    _position,
    _ORDERED,
    INT64,
    {"axis": ANY, "keepdims": FLAG, "select_last_index": FLAG},
    values=lambda array: filled(array) and ordered(array),
)
_ACCUMULATION = Kernel(
    _accumulate, _SUMMABLE, INDICES, {"exclusive": FLAG, "reverse": FLAG}, values=filled_and_moderate
)

KERNELS = {
    "ArgMax": _POSITION,
    "ArgMin": _POSITION,
    "CumProd": _ACCUMULATION,
    "CumSum": _ACCUMULATION,
    "ReduceL1": _reduction(lambda data, axes: _sum(abs(data), axes), FLOATS),
    "ReduceL2": _reduction(lambda data, axes: np.sqrt(_sum_of_squares(data, axes)), FLOATS),
    "ReduceLogSum": _reduction(_log_sum, FLOATS),
    "ReduceLogSumExp": _reduction(_log_sum_exp, FLOATS),
    "ReduceMax": _reduction(_extreme(np.maximum), _ORDERED | BOOL, ordered),
    "ReduceMean": _reduction(_mean, _SUMMABLE),
    "ReduceMin": _reduction(_extreme(np.minimum), _ORDERED | BOOL, ordered),
    "ReduceProd": _reduction(_product, _SUMMABLE),
    "ReduceSum": _reduction(_sum, _SUMMABLE),
    "ReduceSumSquare": _reduction(_sum_of_squares, _SUMMABLE),
}
