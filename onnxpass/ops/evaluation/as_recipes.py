"""The ops on large weights that cannot fail, as recipes. They read nothing until the model is written."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from onnxpass.ops.evaluation.kernels.movement import split_windows
from onnxpass.ops.shapes.dims import as_ints
from onnxpass.ops.shapes.facts import Fact, Operation, known
from onnxpass.ops.shapes.movement import cuts_of, permutation_of
from onnxpass.ops.traits import VIEWS
from onnxpass.tensors import layouts, recipes, tiles

_FLOATS = {ir.DataType.FLOAT, ir.DataType.FLOAT16, ir.DataType.BFLOAT16}
_ARITHMETIC = {"Add": np.add, "Mul": np.multiply, "Sub": np.subtract}


def streamed(op: Operation, results: Sequence[Fact]) -> list[ir.TensorProtocol] | None:
    """None for an op that has to be computed whole."""
    data, dtype = known(op.operand().tensor), known(results[0].dtype)
    everything = tiles.whole(data.shape.numpy())
    if op.op_type in (*VIEWS, "Identity"):
        return [layouts.reshaped(data, known(as_ints(results[0].shape)))]
    match op.op_type:
        case "Transpose":
            return [layouts.transposed(data, permutation_of(op))]
        case "Cast" | "CastLike" if {data.dtype, dtype} <= _FLOATS:
            return [recipes.cast(data, dtype)]
        case "Split":
            windows = split_windows(op, results)
            return [
                layouts.sliced(data, (*everything[: len(w) - 1], w[-1], *everything[len(w) :]))
                for w in windows
            ]
        case "Slice" if all(cut.step == 1 for cut in cuts_of(op).values()):
            taken = {axis: cut.indices(everything[axis].stop) for axis, cut in cuts_of(op).items()}
            window = (
                slice(taken[a].start, taken[a].start + len(taken[a])) if a in taken else s
                for a, s in enumerate(everything)
            )
            return [layouts.sliced(data, tuple(window))]
        case "Concat":
            parts, axis = [known(known(fact).tensor) for fact in op.operands], op.axis()
            is_fitting = len({(*p.shape[:axis], *p.shape[axis + 1 :], p.dtype) for p in parts}) == 1
            return [layouts.concatenated(parts, axis)] if is_fitting else None
        case "Add" | "Mul" | "Sub" if dtype == ir.DataType.FLOAT:
            return [recipes.elementwise(_ARITHMETIC[op.op_type], dtype, data, known(op.operand(1).tensor))]
    return None
