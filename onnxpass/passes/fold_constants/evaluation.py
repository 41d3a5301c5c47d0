"""Computing an op's results: small ones at once, large ones as recipes that the writer streams."""

import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxpass.analysis.shapes.dims import as_ints
from onnxpass.analysis.shapes.facts import Fact, Operation, known
from onnxpass.analysis.shapes.schemas import node_proto
from onnxpass.passes.fold_constants.kernels import cannot_fail, kernel_for
from onnxpass.passes.fold_constants.limits import SkippedError, check_operands

_LAZY_BYTES = 16 * 1024
# A recipe is run again by each that builds on it, so past this many ops the result is kept.
_MAX_RECIPE_STEPS = 16

_HALVES = (ir.DataType.FLOAT16.numpy(), ir.DataType.BFLOAT16.numpy())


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
    op = op._replace(attributes=dict(op.attributes))
    compute = functools.partial(_compute, op, results)
    sources = [fact.tensor for fact in op.operands if fact is not None and fact.tensor is not None]
    if not (_is_large(results[0]) and kernel_for(op, results) and cannot_fail(op)):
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
    return [
        deferred(functools.partial(_pick, compute, index), fact, sources)
        for index, fact in enumerate(results)
    ]


def _pick(compute: Callable[[], list[np.ndarray]], index: int) -> np.ndarray:
    return compute()[index]


def _is_large(fact: Fact) -> bool:
    return fact.dtype != ir.DataType.STRING and (fact.nbytes or 0) > _LAZY_BYTES


def _compute(op: Operation, results: Sequence[Fact]) -> list[np.ndarray]:
    operands = [None if fact is None else _as_array(fact) for fact in op.operands]
    with np.errstate(all="ignore"):
        check_operands(op, operands)
        kernel = kernel_for(op, results)
        found = kernel(op, results, *operands) if kernel else _run_reference(op, operands)
        pairs = zip(found if isinstance(found, list) else [found], results, strict=True)
        arrays = [np.asarray(array).astype(known(fact.dtype).numpy(), copy=False) for array, fact in pairs]
    for array, fact in zip(arrays, results, strict=True):
        if as_ints(fact.shape) not in (None, array.shape):
            raise ValueError(f"{op.op_type} gave the shape {array.shape}, not {fact.shape}")
    return arrays


def _run_reference(op: Operation, operands: Sequence[np.ndarray | None]) -> Any:
    import onnx
    from onnx.reference import ReferenceEvaluator  # Slow to import, and seldom needed.

    node = node_proto(op)
    given = {name: array for name, array in zip(node.input, operands, strict=True) if array is not None}
    # The copy also guards against ops that write to their operands.
    feeds = {name: array.astype(_working_type(op, array.dtype)) for name, array in given.items()}
    inputs, outputs = ([onnx.ValueInfoProto(name=name) for name in names] for names in (feeds, node.output))
    with warnings.catch_warnings(action="ignore"):
        evaluator = ReferenceEvaluator(onnx.helper.make_graph([node], "op", inputs, outputs), {"": op.opset})
        return evaluator.run(None, feeds)


def _working_type(op: Operation, dtype: np.dtype) -> np.dtype:
    """A type in which sums neither drift nor overflow on the way to a result that fits."""
    if dtype in _HALVES and op.op_type not in ("BitCast", "Cast", "CastLike"):
        return np.dtype(np.float32)
    return np.dtype(np.int64) if dtype == np.int32 and op.op_type in ("ReduceL2", "ReduceMean") else dtype


def _as_array(fact: Fact) -> np.ndarray:
    if fact.tensor is None:
        return np.zeros((), known(fact.dtype).numpy())  # CastLike's second operand counts only for its type.
    if fact.dtype != ir.DataType.STRING:
        return fact.tensor.numpy()
    texts = ir.serde.serialize_tensor(fact.tensor).string_data
    return np.array([text.decode() for text in texts], object).reshape(fact.tensor.shape.numpy())


def _as_tensor(array: np.ndarray, dtype: ir.DataType) -> ir.TensorProtocol:
    if dtype == ir.DataType.STRING:
        texts = [text if isinstance(text, bytes) else str(text).encode() for text in array.flat]
        return ir.StringTensor(texts, shape=ir.Shape(array.shape))
    return ir.Tensor(np.asarray(array, dtype.numpy(), order="C"), dtype)
