"""What is not evaluated, because it would take too long or the result could differ from a runtime's."""

import math
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from onnxpass.analysis.shapes.dims import as_ints
from onnxpass.analysis.shapes.facts import Fact, Operation
from onnxpass.analysis.shapes.schemas import schema_of
from onnxpass.passes.fold_constants.kernels import kernel_for
from onnxpass.storage.tensors import SparseTensor

# ONNX's reference runs these in Python loops, or through buffers many times their operands' size.
_SLOW_OPS = """AffineGrid Attention AveragePool Col2Im Conv ConvInteger ConvTranspose DFT DeformConv Einsum
GRU GatherElements GridSample LRN LSTM LpPool MaxPool MaxRoiPool MaxUnpool NonMaxSuppression
QLinearConv RNN Resize RoiAlign STFT ScatterElements ScatterND TfIdfVectorizer Unique Upsample"""
_SLOW = frozenset(_SLOW_OPS.split())
_MAX_SLOW_ELEMENTS = 1 << 16
_MAX_MULTIPLICATIONS = 1 << 36
# A sparse operand is computed on in its dense form, which a small file can make as large as it likes.
_MAX_SPARSE_ELEMENTS = 1 << 24
# The size of their results depends on the data, but is bounded by that of their operands.
_BOUNDED = ("Compress", "NonMaxSuppression", "NonZero", "StringNormalizer", "StringSplit", "Unique")
# The reference computes these by their latest definition, which differs from the one before this opset.
_REFERENCE_SINCE = {"GridSample": 20, "GroupNormalization": 21, "Resize": 11, "RoiAlign": 16}
_OLDEST_OPSET = 7
_FIRST_OPSET_WITH_DEFINED_MASK = 12
_IGNORED_BY_RECURRENCES = {"activation_alpha", "activation_beta", "activations", "clip", "input_forget"}
# They put their operand's elements in order, and NaN has no agreed place.
_ORDERING_OPS = """ArgMax ArgMin GlobalMaxPool Hardmax MaxPool ReduceLogSumExp ReduceMax ReduceMin TopK
Unique"""
_ORDERING = frozenset(_ORDERING_OPS.split())
_DISPUTED = "runtimes disagree on the result"


class SkippedError(Exception):
    """A node with constant operands is left alone. The message is the reason, as the report gives it."""


def check_operation(op: Operation, results: Sequence[Fact]) -> None:
    """Decide from types, shapes and attributes alone."""
    if schema_of(op.op_type, op.opset) is None:
        raise SkippedError("not in the model's opset")
    is_sized = all(result.nbytes is not None for result in results)
    if not is_sized and op.op_type not in _BOUNDED:
        raise SkippedError("size of the result unknown")
    if _is_slow(op, results, is_sized=is_sized):
        raise SkippedError("too slow to evaluate")
    if _is_disputed(op, results):
        raise SkippedError(_DISPUTED)
    is_too_old = op.opset < _REFERENCE_SINCE.get(op.op_type, _OLDEST_OPSET)
    if "broadcast" in op.attributes or (is_too_old and kernel_for(op, results) is None):
        raise SkippedError(f"no evaluator for opset {op.opset}")


def check_operands(op: Operation, operands: Sequence[np.ndarray | None]) -> None:
    if op.op_type in _ORDERING and np.any(operands[0] != operands[0]):
        raise SkippedError(_DISPUTED)


def _is_slow(op: Operation, results: Sequence[Fact], *, is_sized: bool) -> bool:
    facts = [fact for fact in (*op.operands, *results) if fact is not None]
    if any(isinstance(f.tensor, SparseTensor) and f.tensor.size > _MAX_SPARSE_ELEMENTS for f in facts):
        return True
    sizes = [math.prod(as_ints(fact.shape) or ()) for fact in facts]
    if op.op_type in ("Gemm", "MatMul"):
        return math.prod(sizes) > _MAX_MULTIPLICATIONS**2
    return (op.op_type in _SLOW or not is_sized) and sum(sizes) > _MAX_SLOW_ELEMENTS


def _is_disputed(op: Operation, results: Sequence[Fact]) -> bool:
    """Whether ONNX's reference and onnxruntime are known to give different results."""
    match op.op_type:
        case "Cast" | "CastLike":
            source, target = op.dtype(), results[0].dtype
            return target == ir.DataType.STRING or (source, target) == (ir.DataType.STRING, ir.DataType.BOOL)
        case "ConvTranspose":  # The reference gives every group the first one's bias.
            return op.has(2) and op.attribute("group", 1) > 1
        case "Dropout":
            return op.output_count > 1 and op.opset < _FIRST_OPSET_WITH_DEFINED_MASK
        case "GRU" | "LSTM" | "RNN":  # The reference ignores these, and the lengths of the sequences.
            return op.has(4) or not _IGNORED_BY_RECURRENCES.isdisjoint(op.attributes)
        case "MaxPool":
            return op.output_count > 1
        case "NonZero":
            return not op.shape()
    return False
