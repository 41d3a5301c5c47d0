"""Kernels for matrix products, softmax, norms and losses."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from onnxpass.ops.evaluation.kernels.kernel import (
    ANY,
    FLAG,
    FLOATS,
    INDICES,
    SINGLE,
    Kernel,
    T,
    filled_and_moderate,
    only_if,
    shape_of,
    since,
    size_of,
)
from onnxpass.ops.shapes.facts import Fact, Operation, known

_FIRST_OPSET_WITH_SOFTMAX_ON_ONE_AXIS = 13
_MAX_MULTIPLICATIONS = 1 << 36
_MAX_EINSUM_MULTIPLICATIONS = 1 << 28


def _gemm(op: Operation, results: Sequence[Fact], a: np.ndarray, b: np.ndarray, c: Any = None) -> Any:
    product = (a.T if op.attribute("transA") else a) @ (b.T if op.attribute("transB") else b)
    return op.attribute("alpha", 1) * product + (0 if c is None else op.attribute("beta", 1) * c)


def _is_large_product(op: Operation, results: Sequence[Fact]) -> bool:
    depth = shape_of(op.operand())[0 if op.attribute("transA") else -1]
    return size_of(results[0]) * depth > _MAX_MULTIPLICATIONS


def _is_large_einsum(op: Operation, results: Sequence[Fact]) -> bool:
    return math.prod(size_of(known(fact)) for fact in op.operands) > _MAX_EINSUM_MULTIPLICATIONS


def _log_softmax(data: np.ndarray, axis: int) -> Any:
    shifted = data.astype(np.float64) - data.max(axis, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis, keepdims=True))


def _softmax(op: Operation, results: Sequence[Fact], data: np.ndarray) -> np.ndarray:
    if op.opset < _FIRST_OPSET_WITH_SOFTMAX_ON_ONE_AXIS:
        rows, axis = data.reshape(math.prod(data.shape[: op.axis(1)]), -1), 1
    else:
        rows, axis = data, op.axis(-1)
    if op.op_type == "Hardmax":
        result = np.zeros_like(rows)
        np.put_along_axis(result, rows.argmax(axis, keepdims=True), 1, axis)
    else:
        result = np.exp(_log_softmax(rows, axis)) if op.op_type == "Softmax" else _log_softmax(rows, axis)
    return result.reshape(data.shape)


def _deviation(op: Operation, variance: np.ndarray) -> Any:
    epsilon = op.attribute("epsilon", 1e-5)
    only_if(epsilon > 0 and (variance >= 0).all())
    return np.sqrt(variance + epsilon)


def _batch_norm(op: Operation, results: Sequence[Fact], data: np.ndarray, *statistics: np.ndarray) -> Any:
    shape = (data.shape[1], *[1] * (data.ndim - 2))
    scale, bias, mean, variance = (array.astype(np.float64).reshape(shape) for array in statistics)
    return (data - mean) / _deviation(op, variance) * scale + bias


def _layer_norm(
    op: Operation, _: Sequence[Fact], data: np.ndarray, scale: np.ndarray, bias: Any = None
) -> Any:
    """Compute LayerNormalization, or RMSNormalization, which does not subtract the mean."""
    axes = tuple(range(op.axis(-1), data.ndim))
    wide = data.astype(np.float64)
    mean = wide.mean(axes, keepdims=True) if op.op_type == "LayerNormalization" else 0
    deviation = _deviation(op, np.square(wide - mean).mean(axes, keepdims=True))
    return [(wide - mean) / deviation * scale + (0 if bias is None else bias), mean, 1 / deviation]


def _lp_norm(op: Operation, results: Sequence[Fact], data: np.ndarray) -> np.ndarray:
    norm = np.linalg.norm(data.astype(np.float64), op.attribute("p", 2), op.axis(-1), keepdims=True)
    only_if(((norm > 1e-15) | ~data.any(op.axis(-1), keepdims=True)).all())  # Smaller squares vanish.
    return np.where(norm == 0, 0, data / norm)


def _loss(
    op: Operation, _: Sequence[Fact], scores: np.ndarray, labels: np.ndarray, weights: Any = None
) -> Any:
    """Compute NegativeLogLikelihoodLoss, or SoftmaxCrossEntropyLoss, which takes a LogSoftmax first."""
    scores = _log_softmax(scores, 1) if op.op_type == "SoftmaxCrossEntropyLoss" else scores.astype(np.float64)
    counts = labels != op.attribute("ignore_index")
    classes = np.where(counts, labels, 0)
    only_if(labels.shape == (scores.shape[0], *scores.shape[2:]) and (classes >= 0).all())
    only_if(weights is None or (weights >= 0).all())
    weight = counts * (1.0 if weights is None else weights[classes])
    losses = -np.take_along_axis(scores, classes[:, None], 1)[:, 0] * weight
    reduction = op.attribute("reduction", "mean")
    only_if(reduction != "mean" or weight.any())
    if reduction == "none":
        return [losses, scores]
    return [losses.sum() / weight.sum() if reduction == "mean" else losses.sum(), scores]


def _layer(compute: Any, types: Any = FLOATS, other_types: Any = frozenset(), **limits: Any) -> Kernel:
    """Declare a kernel that declines empty operands, and those near overflow."""
    return Kernel(compute, types, other_types, values=filled_and_moderate, **limits)


_NORM = {"axis": ANY, "epsilon": ANY, "stash_type": (1,)}
_LOSS = {"ignore_index": ANY, "reduction": ("none", "sum", "mean")}

KERNELS = {
    "BatchNormalization": _layer(
        _batch_norm, attributes={"epsilon": ANY, "momentum": ANY, "spatial": (1,), "training_mode": (0,)}
    ),
    "Einsum": _layer(
        lambda op, results, *operands: np.einsum(op.attribute("equation"), *operands),
        attributes={"equation": ANY},
        is_slow=_is_large_einsum,
    ),
    "Gemm": _layer(
        _gemm,
        attributes={"alpha": ANY, "beta": ANY, "transA": FLAG, "transB": FLAG},
        is_slow=_is_large_product,
    ),
    "Hardmax": _layer(_softmax, SINGLE, attributes={"axis": ANY}),
    "LayerNormalization": _layer(_layer_norm, FLOATS, frozenset({T.FLOAT}), attributes=_NORM, outputs=3),
    "LogSoftmax": _layer(_softmax, attributes={"axis": ANY}),
    "LpNormalization": _layer(_lp_norm, attributes={"axis": ANY, "p": (1, 2)}),
    "MatMul": _layer(lambda op, results, a, b: a @ b, is_slow=_is_large_product),
    "NegativeLogLikelihoodLoss": _layer(
        _loss, frozenset({T.FLOAT}), INDICES, attributes=_LOSS, versions=since(13)
    ),
    "RMSNormalization": _layer(_layer_norm, attributes=_NORM),
    "Softmax": _layer(_softmax, attributes={"axis": ANY}),
    "SoftmaxCrossEntropyLoss": _layer(
        _loss, frozenset({T.FLOAT}), INDICES, attributes=_LOSS, versions=since(13), outputs=2
    ),
}
