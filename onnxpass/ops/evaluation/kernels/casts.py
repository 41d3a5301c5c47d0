"""Kernels that convert between types."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from onnxpass.ops.evaluation.kernels.kernel import (
    FLAG,
    FLOAT8,
    MOVABLE,
    NARROW,
    NUMBERS,
    PACKED,
    Kernel,
    T,
    only_if,
)
from onnxpass.ops.shapes.facts import Fact, Operation, known

_CASTABLE = MOVABLE | NARROW
_WITHOUT_NEGATIVE_ZERO = (T.FLOAT8E4M3FNUZ, T.FLOAT8E5M2FNUZ)
_FIRST_OPSET_THAT_SATURATES_EVERY_INFINITY = 24


def _cast(op: Operation, results: Sequence[Fact], data: np.ndarray, *like: object) -> np.ndarray:
    source, target = known(op.dtype()), known(results[0].dtype)
    if source == target:
        return data
    if source in NARROW or (source == T.BFLOAT16 and target != T.FLOAT):
        data = data.astype(np.int8 if source in PACKED else np.float32)
    if target.is_integer():
        return _to_integers(data, source, target)
    if target.is_floating_point() and target.bitwidth < 32:
        data = data.astype(np.float32, copy=False)  # Runtimes round twice.
    return _to_float8(op, data, target) if target in FLOAT8 else data


def _to_integers(data: np.ndarray, source: ir.DataType, target: ir.DataType) -> np.ndarray:
    if source.is_floating_point():
        data = data.astype(np.float64)
        # To two or four bits, some runtimes round and others truncate. Out of range, the result is undefined.
        only_if(target not in PACKED or (data == np.trunc(data)).all())
        only_if(((data > target.min - 1) & (data < target.max + 1)).all())
    return data.astype(np.int8) if target in PACKED else data


def _to_float8(op: Operation, data: np.ndarray, target: ir.DataType) -> np.ndarray:
    if not op.attribute("saturate", 1):
        return data
    is_old = op.opset < _FIRST_OPSET_THAT_SATURATES_EVERY_INFINITY
    only_if(not (is_old and target in _WITHOUT_NEGATIVE_ZERO and np.isinf(data).any()))
    return data.clip(np.float32(target.min), np.float32(target.max))


def _bit_cast(op: Operation, results: Sequence[Fact], data: np.ndarray) -> np.ndarray:
    return data.view(known(results[0].dtype).numpy())


def _targets(types: frozenset[ir.DataType]) -> list[int]:
    return sorted(map(int, types))


KERNELS = {
    "BitCast": Kernel(_bit_cast, NUMBERS, NUMBERS, {"to": _targets(NUMBERS)}, moves=True),
    "Cast": Kernel(
        _cast,
        _CASTABLE,
        _CASTABLE,
        {"to": _targets(_CASTABLE), "saturate": FLAG},
        moves=True,
    ),
    "CastLike": Kernel(_cast, _CASTABLE, _CASTABLE, {"saturate": FLAG}, moves=True),
}
