"""The common ops in numpy. They are quick, and right in every opset; ONNX's reference covers the rest."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxpass.analysis.shapes.dims import as_ints
from onnxpass.analysis.shapes.facts import Fact, Operation, known, normal_axes
from onnxpass.analysis.shapes.layout import VIEWS, cuts_of, permutation_of
from onnxpass.passes.fold_constants.transposing import transposed

# A kernel takes the op, the facts of its results, and its operands; an omitted operand is None.
Kernel = Callable[..., Any]

_T = ir.DataType
_FLOATS = {_T.FLOAT, _T.DOUBLE, _T.FLOAT16}
_INTEGERS = {_T.BOOL, _T.INT8, _T.INT16, _T.INT32, _T.INT64, _T.UINT8, _T.UINT16, _T.UINT32, _T.UINT64}
_FIRST_OPSET_WITH_NEGATIVE_INDICES = 11
_FIRST_OPSET_WITH_SOFTMAX_ON_ONE_AXIS = 13

_UFUNCS: dict[str, np.ufunc] = {
    "Abs": np.abs,
    "Add": np.add,
    "And": np.logical_and,
    "Cos": np.cos,
    "Equal": np.equal,
    "Exp": np.exp,
    "Greater": np.greater,
    "GreaterOrEqual": np.greater_equal,
    "Less": np.less,
    "LessOrEqual": np.less_equal,
    "Log": np.log,
    "Max": np.maximum,
    "Min": np.minimum,
    "Mul": np.multiply,
    "Neg": np.negative,
    "Not": np.logical_not,
    "Or": np.logical_or,
    "Reciprocal": np.reciprocal,
    "Sin": np.sin,
    "Sqrt": np.sqrt,
    "Sub": np.subtract,
    "Sum": np.add,
}


def _shape(fact: Fact) -> tuple[int, ...]:
    return known(as_ints(fact.shape))


def _ufunc(op: Operation, _: Sequence[Fact], *operands: np.ndarray) -> Any:
    function = _UFUNCS[op.op_type]
    return function(*operands) if function.nin == 1 else functools.reduce(function, operands)


def _divide(op: Operation, _: Sequence[Fact], a: np.ndarray, b: np.ndarray) -> Any:
    if op.dtype() not in _INTEGERS:
        return a / b if op.op_type == "Div" else (np.fmod if op.attribute("fmod") else np.mod)(a, b)
    if not b.all():
        raise ZeroDivisionError("integer division by zero")
    if op.op_type == "Div":  # It rounds towards zero.
        return (a - np.fmod(a, b)) // b
    return np.fmod(a, b) if op.attribute("fmod") else np.mod(a, b)


def _slice(op: Operation, _: Sequence[Fact], data: np.ndarray, *bounds: object) -> np.ndarray:
    window = [slice(None)] * data.ndim
    for axis, cut in cuts_of(op).items():
        taken = cut.indices(data.shape[axis])
        window[axis] = slice(taken.start, taken.stop if taken.stop >= 0 else None, taken.step)
    return data[tuple(window)]


def _split(op: Operation, results: Sequence[Fact], data: np.ndarray, *sizes: object) -> list[np.ndarray]:
    ends = np.cumsum([_shape(result)[op.axis(0)] for result in results])
    if ends[-1] != data.shape[op.axis(0)]:
        raise ValueError("the parts do not add up")
    return np.split(data, ends[:-1], op.axis(0))


def _clip(op: Operation, results: Sequence[Fact], data: np.ndarray, *bounds: np.ndarray | None) -> Any:
    """A bound that is omitted is the end of the type's finite range, so it clips an infinity."""
    (low, high, *_), dtype = (*bounds, None, None), known(op.dtype())
    low = np.array(op.attribute("min", dtype.min) if low is None else low, data.dtype)
    high = np.array(op.attribute("max", dtype.max) if high is None else high, data.dtype)
    return np.minimum(np.maximum(data, low.reshape(())), high.reshape(()))


def _fill(op: Operation, results: Sequence[Fact], *shape: object) -> np.ndarray:
    fill = op.attribute("value")
    return np.broadcast_to(np.float32(0) if fill is None else fill.numpy().reshape(()), _shape(results[0]))


def _gather_nd(op: Operation, _: Sequence[Fact], data: np.ndarray, indices: np.ndarray) -> Any:
    batches = np.indices(indices.shape[:-1], sparse=True)[: op.attribute("batch_dims", 0)]
    return data[(*batches, *np.moveaxis(indices, -1, 0))]


def _one_hot(
    op: Operation, results: Sequence[Fact], indices: np.ndarray, _: object, values: np.ndarray
) -> Any:
    shape = _shape(results[0])
    (axis,) = normal_axes([op.attribute("axis", -1)], len(shape))
    positions = indices.astype(np.int64)[..., None]
    if op.opset < _FIRST_OPSET_WITH_NEGATIVE_INDICES and (positions < 0).any():
        raise ValueError("runtimes disagree on negative indices")
    is_hot = np.where(positions < 0, positions + shape[axis], positions) == np.arange(shape[axis])
    return np.moveaxis(np.where(is_hot, values[1], values[0]), -1, axis)


def _softmax(op: Operation, _: Sequence[Fact], data: np.ndarray) -> np.ndarray:
    is_old = op.opset < _FIRST_OPSET_WITH_SOFTMAX_ON_ONE_AXIS
    axis = op.axis(1 if is_old else -1)
    rows = data.reshape(math.prod(data.shape[:axis]), -1) if is_old else data
    rows, axis = rows.astype(np.float64), 1 if is_old else axis
    if op.op_type == "Hardmax":
        result = np.zeros_like(rows)
        np.put_along_axis(result, rows.argmax(axis, keepdims=True), 1, axis)
        return result.reshape(data.shape)
    shifted = rows - rows.max(axis, keepdims=True)
    logarithm = shifted - np.log(np.exp(shifted).sum(axis, keepdims=True))
    return np.reshape(np.exp(logarithm) if op.op_type == "Softmax" else logarithm, data.shape)


def _batch_normalization(op: Operation, _: Sequence[Fact], data: np.ndarray, *statistics: np.ndarray) -> Any:
    shape = (*statistics[0].shape, *[1] * (data.ndim - 1 - statistics[0].ndim))
    scale, bias, mean, variance = (array.astype(np.float64).reshape(shape) for array in statistics)
    return (data - mean) / np.sqrt(variance + op.attribute("epsilon", 1e-5)) * scale + bias


def _lp_normalization(op: Operation, _: Sequence[Fact], data: np.ndarray) -> np.ndarray:
    (axis,) = normal_axes([op.attribute("axis", -1)], data.ndim)
    norm = np.linalg.norm(data.astype(np.float64), op.attribute("p", 2), axis, keepdims=True)
    return np.where(norm == 0, 0, data / norm)


_KERNELS: dict[str, Kernel] = {
    **dict.fromkeys(_UFUNCS, _ufunc),
    **dict.fromkeys(VIEWS, lambda op, results, data, *_: data.reshape(_shape(results[0]))),
    **dict.fromkeys(("Cast", "CastLike", "Identity"), lambda op, results, data, *_: data),
    **dict.fromkeys(("Div", "Mod"), _divide),
    **dict.fromkeys(("Hardmax", "LogSoftmax", "Softmax"), _softmax),
    "BatchNormalization": _batch_normalization,
    "Clip": _clip,
    "Concat": lambda op, results, *parts: np.concatenate(parts, op.axis()),
    "ConstantOfShape": _fill,
    "Expand": lambda op, results, data, _: np.broadcast_to(data, _shape(results[0])),
    "Gather": lambda op, results, data, indices: np.take(data, indices, op.axis(0)),
    "GatherND": _gather_nd,
    "LpNormalization": _lp_normalization,
    "OneHot": _one_hot,
    "Slice": _slice,
    "Split": _split,
    "Transpose": lambda op, results, data: transposed(data, permutation_of(op)),
    "Where": lambda op, results, *operands: np.where(*operands),
}


def kernel_for(op: Operation, results: Sequence[Fact]) -> Kernel | None:
    if any(result.nbytes is None for result in results):
        return None
    if op.op_type in ("Cast", "CastLike"):
        # Narrow types saturate, and text is parsed, by rules that numpy does not have.
        dtypes = {op.dtype(), results[0].dtype}
        if not (dtypes <= _FLOATS | _INTEGERS or dtypes <= {_T.BFLOAT16, _T.FLOAT, _T.FLOAT16}):
            return None
    if op.op_type == "BatchNormalization" and (op.output_count > 1 or op.attribute("training_mode")):
        return None
    return _KERNELS.get(op.op_type)


def cannot_fail(op: Operation) -> bool:
    """Whether the shapes alone show that the op's kernel will succeed, so that it can wait for the writer."""
    return op.op_type in (*VIEWS, "Cast", "CastLike", "Identity", "Transpose")
