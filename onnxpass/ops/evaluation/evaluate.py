"""Computing an op's results: small ones at once, large ones as recipes that the writer streams."""

import functools
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from onnxpass.ops.evaluation.as_recipes import as_recipes
from onnxpass.ops.evaluation.kernels import KERNELS
from onnxpass.ops.evaluation.kernels.kernel import NOT_FOR_THESE_VALUES, SkippedError
from onnxpass.ops.shapes.dims import as_ints
from onnxpass.ops.shapes.facts import Fact, Operation, UnknownError, known
from onnxpass.tensors.dequantizing import has_dequantized
from onnxpass.tensors.recipes import computed

_LAZY_BYTES = 16 * 1024
# A recipe is run again by each that builds on it, so past this many ops the result is kept.
_MAX_RECIPE_STEPS = 16
# How numpy and the kernels fail on a node that no runtime would run, such as one with an index out of range.
_INVALID_OPERANDS = (ArithmeticError, IndexError, MemoryError, TypeError, UnknownError, ValueError)


def deferred(recipe: ir.TensorProtocol) -> ir.TensorProtocol:
    """Keep a recipe lazy if it is large and has few steps, and otherwise compute it now.

    A checkpoint's quantized weight always stays lazy, since the floats would not know their codes.
    """
    if has_dequantized(recipe):
        return recipe
    if _is_large(Fact.of_tensor(recipe)) and getattr(recipe, "steps", 0) <= _MAX_RECIPE_STEPS:
        return recipe
    # A copy, since a view would keep the whole of a large operand in memory.
    return _as_tensor(np.array(recipe.numpy()), recipe.dtype)


def evaluate(op: Operation, results: Sequence[Fact]) -> list[ir.TensorProtocol]:
    """Compute the results of an op that `check_operation` has let through.

    Raises:
        SkippedError: The kernel declines these values, or fails on them.
    """
    op = op._replace(attributes=dict(op.attributes))
    sources = [fact.tensor for fact in op.operands if fact is not None and fact.tensor is not None]
    is_large = any(_is_large(fact) for fact in (*op.operands, *results) if fact)
    try:
        if (is_large or any(map(has_dequantized, sources))) and (tiled := as_recipes(op, results)):
            return list(map(deferred, tiled))
        # The writer cannot skip a failure, so what may fail is tried now, even if its result is not kept.
        arrays = _compute(op, results)
    except _INVALID_OPERANDS as error:
        raise SkippedError("evaluation failed") from error
    forms = [(known(fact.dtype), array.shape) for fact, array in zip(results, arrays, strict=True)]
    if not any(_is_large(Fact(*form)) for form in forms):
        return [_as_tensor(np.array(array), dtype) for array, (dtype, _) in zip(arrays, forms, strict=True)]
    return list(map(deferred, computed(functools.partial(_compute, op, results), forms, sources)))


def _is_large(fact: Fact) -> bool:
    return (fact.nbytes or 0) > _LAZY_BYTES


def _compute(op: Operation, results: Sequence[Fact]) -> list[np.ndarray]:
    kernel = KERNELS[op.op_type]
    operands = [None if fact is None else _as_array(fact, widen=not kernel.moves) for fact in op.operands]
    with np.errstate(all="ignore"):
        if kernel.values and not all(kernel.values(array) for array in operands if array is not None):
            raise SkippedError(NOT_FOR_THESE_VALUES)
        found = kernel.compute(op, results, *operands)
        pairs = zip(found[: len(results)] if isinstance(found, list) else [found], results, strict=True)
        arrays = [np.asarray(array).astype(known(fact.dtype).numpy(), copy=False) for array, fact in pairs]
    for array, fact in zip(arrays, results, strict=True):
        if as_ints(fact.shape) not in (None, array.shape):
            raise ValueError(f"{op.op_type} gave the shape {array.shape}, not {fact.shape}")
    return arrays


def _as_array(fact: Fact, *, widen: bool) -> np.ndarray:
    """Return an operand's elements. With `widen`, float16 becomes float32, so that a sum does not drift."""
    if fact.tensor is None:
        return np.zeros((), known(fact.dtype).numpy())  # CastLike's second operand counts only for its type.
    array = fact.tensor.numpy()
    return array.astype(np.float32) if widen and fact.dtype == ir.DataType.FLOAT16 else array


def _as_tensor(array: np.ndarray, dtype: ir.DataType) -> ir.TensorProtocol:
    return ir.Tensor(np.asarray(array, dtype.numpy(), order="C"), dtype)
