"""Computing an op's results: small ones at once, large ones as recipes that the writer streams."""

import functools
import math
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxpass.analysis.shapes.dims import as_ints
from onnxpass.analysis.shapes.facts import Fact, Operation, known
from onnxpass.analysis.shapes.schemas import node_proto, schema_of
from onnxpass.passes.fold_constants.kernels import cannot_fail, kernel_for

_LAZY_BYTES = 16 * 1024
# A recipe is run again by each that builds on it, so past this many ops the result is kept.
_MAX_RECIPE_STEPS = 16

# ONNX's reference runs these in Python loops, or through buffers many times their operands' size.
_SLOW_OPS = """AffineGrid Attention AveragePool Col2Im Conv ConvInteger ConvTranspose DFT DeformConv Einsum
GRU GatherElements GridSample LRN LSTM LpPool MaxPool MaxRoiPool MaxUnpool NonMaxSuppression
QLinearConv RNN Resize RoiAlign STFT ScatterElements ScatterND TfIdfVectorizer Unique Upsample"""
_SLOW = frozenset(_SLOW_OPS.split())
_MAX_SLOW_ELEMENTS = 1 << 16
_MAX_MULTIPLICATIONS = 1 << 36
# The size of their results depends on the data, but is bounded by that of their operands.
_BOUNDED = ("Compress", "NonMaxSuppression", "NonZero", "StringNormalizer", "StringSplit", "Unique")
_HALVES = (ir.DataType.FLOAT16.numpy(), ir.DataType.BFLOAT16.numpy())
# The reference computes these by their latest definition, which differs from the one before this opset.
_REFERENCE_SINCE = {"GridSample": 20, "GroupNormalization": 21, "Resize": 11, "RoiAlign": 16}
_OLDEST_OPSET = 7


class SkippedError(Exception):
    """A node with constant operands is left alone. The message is the reason, as the report gives it."""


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


def check_effort(op: Operation, results: Sequence[Fact]) -> None:
    """Skip, from shapes alone, what would take too long or has no known size."""
    if schema_of(op.op_type, op.opset) is None:
        raise SkippedError("not in the model's opset")
    sizes = [math.prod(as_ints(fact.shape) or ()) for fact in (*op.operands, *results) if fact is not None]
    is_sized = all(result.nbytes is not None for result in results)
    if not is_sized and op.op_type not in _BOUNDED:
        raise SkippedError("size of the result unknown")
    is_slow = (op.op_type in _SLOW or not is_sized) and sum(sizes) > _MAX_SLOW_ELEMENTS
    if is_slow or (op.op_type in ("Gemm", "MatMul") and math.prod(sizes) > _MAX_MULTIPLICATIONS**2):
        raise SkippedError("too slow to evaluate")
    prints_numbers = op.op_type in ("Cast", "CastLike") and results[0].dtype == ir.DataType.STRING
    if prints_numbers or (op.op_type == "MaxPool" and op.output_count > 1):
        raise SkippedError("runtimes disagree on the result")
    if "broadcast" in op.attributes or (
        kernel_for(op, results) is None and op.opset < _REFERENCE_SINCE.get(op.op_type, _OLDEST_OPSET)
    ):
        raise SkippedError(f"no evaluator for opset {op.opset}")


def evaluate(op: Operation, results: Sequence[Fact]) -> list[ir.TensorProtocol]:
    op = op._replace(attributes=dict(op.attributes))
    compute = functools.partial(_compute, op, results)
    sources = [fact.tensor for fact in op.operands if fact is not None and fact.tensor is not None]
    if not (_is_large(results[0]) and kernel_for(op, results) and cannot_fail(op)):
        # The writer cannot skip a failure, so what may fail is tried now, even if its result is not kept.
        try:
            arrays = compute()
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
    # In 16 bits numpy is slow, and its sums drift. The copy also guards against ops that write to operands.
    widens = op.op_type not in ("BitCast", "Cast", "CastLike")
    feeds = {n: a.astype(np.float32 if widens and a.dtype in _HALVES else a.dtype) for n, a in given.items()}
    inputs, outputs = ([onnx.ValueInfoProto(name=name) for name in names] for names in (feeds, node.output))
    with warnings.catch_warnings(action="ignore"):
        evaluator = ReferenceEvaluator(onnx.helper.make_graph([node], "op", inputs, outputs), {"": op.opset})
        return evaluator.run(None, feeds)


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
