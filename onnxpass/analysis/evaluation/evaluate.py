"""Computing an op's results: small ones at once, large ones as recipes that the writer streams."""

import functools
from collections.abc import Callable, Sequence

import numpy as np
import onnx_ir as ir

from onnxpass.analysis.evaluation.kernels import KERNELS
from onnxpass.analysis.evaluation.kernels.kernel import NOT_FOR_THESE_VALUES, SkippedError
from onnxpass.analysis.evaluation.kernels.movement import split_windows
from onnxpass.analysis.shapes.dims import as_ints
from onnxpass.analysis.shapes.facts import Fact, Operation, known

_LAZY_BYTES = 16 * 1024
# A recipe is run again by each that builds on it, so past this many ops the result is kept.
_MAX_RECIPE_STEPS = 16


class Recipe(ir.LazyTensor):
    """A tensor that is computed each time it is read. `steps` counts the ops that this takes."""

    __slots__ = ("steps",)

    def __init__(self, compute: Callable[[], np.ndarray], fact: Fact, steps: int) -> None:
        dtype = known(fact.dtype)
        super().__init__(lambda: _as_tensor(compute(), dtype), dtype, ir.Shape(known(as_ints(fact.shape))))
        self.steps = steps


def deferred(
    compute: Callable[[], np.ndarray], fact: Fact, sources: Sequence[ir.TensorProtocol]
) -> ir.TensorProtocol:
    """The tensor that `compute` makes from `sources`: a recipe if it is large."""
    steps = 1 + sum(source.steps for source in sources if isinstance(source, Recipe))
    if _is_large(fact) and steps <= _MAX_RECIPE_STEPS:
        return Recipe(compute, fact, steps)
    # A copy, since a view would keep the whole of a large operand in memory.
    return _as_tensor(np.array(compute()), known(fact.dtype))


def evaluate(op: Operation, results: Sequence[Fact]) -> list[ir.TensorProtocol]:
    """The results of an op that `check_operation` has let through."""
    op = op._replace(attributes=dict(op.attributes))
    compute = functools.partial(_compute, op, results)
    sources = [fact.tensor for fact in op.operands if fact is not None and fact.tensor is not None]
    if not (_is_large(results[0]) and KERNELS[op.op_type].cannot_fail(op, results)):
        # The writer cannot skip a failure, so what may fail is tried now, even if its result is not kept.
        try:
            arrays = compute()
        except SkippedError:
            raise
        except Exception as error:
            raise SkippedError("evaluation failed") from error
        results = [fact._replace(shape=array.shape) for fact, array in zip(results, arrays, strict=True)]
        if not any(map(_is_large, results)):
            return [_as_tensor(np.array(a), known(f.dtype)) for a, f in zip(arrays, results, strict=True)]
    if op.op_type == "Split":  # Were each part to make all the others, reading them would be quadratic.
        parts = [functools.partial(_cut, sources[0], window) for window in split_windows(op, results)]
    else:
        parts = [functools.partial(_pick, compute, index) for index in range(len(results))]
    return [deferred(part, fact, sources) for part, fact in zip(parts, results, strict=True)]


def _cut(source: ir.TensorProtocol, window: tuple[slice, ...]) -> np.ndarray:
    return source.numpy()[window]


def _pick(compute: Callable[[], list[np.ndarray]], index: int) -> np.ndarray:
    return compute()[index]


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
    """Arithmetic in float16 is done in float32 and rounded once, so that a sum does not drift."""
    if fact.tensor is None:
        return np.zeros((), known(fact.dtype).numpy())  # CastLike's second operand counts only for its type.
    array = fact.tensor.numpy()
    return array.astype(np.float32) if widen and fact.dtype == ir.DataType.FLOAT16 else array


def _as_tensor(array: np.ndarray, dtype: ir.DataType) -> ir.TensorProtocol:
    return ir.Tensor(np.asarray(array, dtype.numpy(), order="C"), dtype)
