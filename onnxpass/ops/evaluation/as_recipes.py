"""Evaluating ops on large weights lazily, as recipes. Only ops that cannot fail are evaluated so."""

from collections.abc import Mapping, Sequence

import numpy as np
import onnx_ir as ir

from onnxpass.ops.evaluation.kernels.movement import split_windows
from onnxpass.ops.shapes.dims import as_ints
from onnxpass.ops.shapes.facts import Fact, Operation, known
from onnxpass.ops.shapes.movement import permutation_of, slices_of
from onnxpass.ops.traits import VIEWS
from onnxpass.tensors import layouts, recipes, tiles

_FLOATS = {ir.DataType.FLOAT, ir.DataType.FLOAT16, ir.DataType.BFLOAT16}
_ARITHMETIC = {"Add": np.add, "Mul": np.multiply, "Sub": np.subtract}


def as_recipes(op: Operation, results: Sequence[Fact]) -> list[ir.TensorProtocol] | None:
    """Return the op's results as recipes, or None if it has to be computed whole."""
    data = known(op.operand().tensor)
    dtype = known(results[0].dtype)
    if op.op_type in (*VIEWS, "Identity"):
        return [layouts.reshaped(data, known(as_ints(results[0].shape)))]
    match op.op_type:
        case "Transpose":
            return [layouts.transposed(data, permutation_of(op))]
        case "Cast" | "CastLike" if {data.dtype, dtype} <= _FLOATS:
            return [recipes.cast(data, dtype)]
        case "Split":
            return [_sliced(data, {op.axis(0): window[-1]}) for window in split_windows(op, results)]
        case "Slice":
            return _slice(op, data)
        case "Concat":
            return _concat(op)
        case "Add" | "Mul" | "Sub" if dtype == ir.DataType.FLOAT:
            return [recipes.elementwise(_ARITHMETIC[op.op_type], dtype, data, known(op.operand(1).tensor))]
    return None


def _sliced(data: ir.TensorProtocol, parts: Mapping[int, slice]) -> ir.TensorProtocol:
    """Take these parts of some axes, and all of the others."""
    everything = tiles.whole(data.shape.numpy())
    return layouts.sliced(data, tuple(parts.get(axis, whole) for axis, whole in enumerate(everything)))


def _slice(op: Operation, data: ir.TensorProtocol) -> list[ir.TensorProtocol] | None:
    cuts = slices_of(op)
    if any(cut.step != 1 for cut in cuts.values()):
        return None
    taken = {axis: cut.indices(data.shape.numpy()[axis]) for axis, cut in cuts.items()}
    return [_sliced(data, {axis: slice(each.start, each.start + len(each)) for axis, each in taken.items()})]


def _concat(op: Operation) -> list[ir.TensorProtocol] | None:
    parts = [known(known(fact).tensor) for fact in op.operands]
    axis = op.axis()
    is_fitting = len({(*p.shape[:axis], *p.shape[axis + 1 :], p.dtype) for p in parts}) == 1
    return [layouts.concatenated(parts, axis)] if is_fitting else None
