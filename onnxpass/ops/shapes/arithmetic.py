"""Shape rules for elementwise ops, reductions and Range, with the elements of short integer results."""

import functools
import itertools
import math
from collections.abc import Callable, Iterable

import numpy as np
import onnx_ir as ir

from onnxpass.ops.shapes.dims import Dim, Dims, Symbols, as_ints, at_least, exact_quotient, symbols_in
from onnxpass.ops.shapes.facts import (
    INDEX_TYPES,
    Fact,
    Operation,
    UnknownError,
    data_type,
    known,
    normal_axes,
    require,
)

ShapeRule = Callable[[Operation], Fact | list[Fact]]

_KEEP_SHAPE_AND_TYPE = """Abs Acos Acosh Asin Asinh Atan Atanh BitwiseNot Ceil Celu Clip Cos Cosh CumProd
CumSum Elu Erf Exp Floor Gelu GroupNormalization HardSigmoid HardSwish Hardmax InstanceNormalization LRN
LeakyRelu Log LogSoftmax LpNormalization MeanVarianceNormalization Mish Neg Not Reciprocal Relu
ReverseSequence RotaryEmbedding Round Scatter ScatterElements ScatterND Selu Shrink Sigmoid Sign Sin Sinh
Softmax Softplus Softsign Sqrt Swish Tan Tanh TensorScatter ThresholdedRelu Trilu"""
_BROADCAST = """Add And BitShift BitwiseAnd BitwiseOr BitwiseXor Div Max Mean Min Mod Mul Or PRelu Pow Sub Sum
Where Xor"""
_COMPARE = ("Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual")
_REDUCE = "L1 L2 LogSum LogSumExp Max Mean Min Prod Sum SumSquare"
_FIRST_OPSET_WITH_DEFINED_MASK = 12


def broadcast(symbols: Symbols, shapes: Iterable[Dims]) -> Dims:
    columns = itertools.zip_longest(*map(reversed, shapes), fillvalue=1)
    return tuple(functools.reduce(symbols.broadcast, column) for column in columns)[::-1]


def _unary(op: Operation) -> Fact:
    dtype, shape, items, _ = op.operand()
    if items is not None and op.op_type in ("Neg", "Not"):
        negated = (int(op.op_type == "Not") - item for item in items)
        return Fact(dtype, shape, tuple(map(op.symbols.bounded, negated)))
    return Fact(dtype, shape)


def _dropout(op: Operation) -> list[Fact]:
    """Leave the mask unknown before opset 12, where runtimes disagree on it."""
    mask = [Fact(ir.DataType.BOOL, op.operand().shape)] if op.opset >= _FIRST_OPSET_WITH_DEFINED_MASK else []
    return [_unary(op), *mask]


def _predicate(op: Operation) -> Fact:
    return Fact(ir.DataType.BOOL, op.operand().shape)


def _cast(op: Operation) -> Fact:
    dtype = op.dtype(1) if op.op_type == "CastLike" else data_type(op.attribute("to"))
    source, shape, items, _ = op.operand()
    is_kept = dtype == source or (dtype in INDEX_TYPES and not _may_wrap(items or ()))
    return Fact(dtype, shape, items if is_kept else None)


def _may_wrap(items: Iterable[Dim]) -> bool:
    """Whether the integers may overflow. Sizes are taken to fit their dtype; data, as in a hash, may not."""
    return any(symbol.signed for item in items for symbol in symbols_in(item))


def _elementwise(op: Operation) -> Fact:
    facts = [known(fact) for fact in op.operands]
    dtype = ir.DataType.BOOL if op.op_type in _COMPARE else facts[1 if op.op_type == "Where" else 0].dtype
    if any(fact.shape is None for fact in facts):
        return Fact(dtype)
    shape = broadcast(op.symbols, (known(fact.shape) for fact in facts))
    if any(fact.items is None for fact in facts):
        return Fact(dtype, shape)
    return Fact(dtype, shape, _broadcast_items(op, [known(fact.items) for fact in facts]))


def _broadcast_items(op: Operation, rows: list[Dims]) -> Dims | None:
    length = max(map(len, rows)) if all(rows) else 0
    require(all(len(row) in (1, length) for row in rows))
    columns = zip(*(row * length if len(row) == 1 else row for row in rows), strict=True)
    try:
        return tuple(op.symbols.bounded(_element(op, *column)) for column in columns)
    except UnknownError:
        return None


def _element(op: Operation, *operands: Dim) -> Dim:
    """Apply an elementwise op to one symbolic integer of each operand."""
    match op.op_type, operands:
        case "Add", (a, b):
            return a + b
        case "Sub", (a, b):
            return a - b
        case "Mul", (a, b):
            return a * b
        case "Where", (int(condition), a, b):
            return a if condition else b
        case _ if _may_wrap(operands):
            raise UnknownError
        case "Div" | "Mod", (a, b):
            return _divide(op, a, b)
        case "Max" | "Min", (a, b):
            return _extreme(op, a, b)
        case _, (a, b):
            return _compare(op.op_type, a, b)
    raise UnknownError


def _extreme(op: Operation, a: Dim, b: Dim) -> Dim:
    is_max = op.op_type == "Max"
    if at_least(a - b, 0):
        return a if is_max else b
    if at_least(b - a, 0):
        return b if is_max else a
    are_natural = [at_least(a, 0), at_least(b, 0)]
    is_natural = any(are_natural) if is_max else all(are_natural)
    return op.symbols.derived(op.op_type, frozenset([a, b]), signed=not is_natural)


def _compare(op_type: str, a: Dim, b: Dim) -> Dim:
    if op_type in ("Greater", "GreaterOrEqual"):
        return _exceeds(a - b, int(op_type == "Greater"))
    if op_type in ("Less", "LessOrEqual"):
        return _exceeds(b - a, int(op_type == "Less"))
    require(op_type == "Equal" and (a == b or at_least(a - b, 1) or at_least(b - a, 1)))
    return int(a == b)


def _exceeds(difference: Dim, bound: int) -> Dim:
    """Return 1 or 0 for `difference >= bound`, if that is certain."""
    if at_least(difference, bound):
        return 1
    if at_least(bound - difference, 1):
        return 0
    raise UnknownError


def _divide(op: Operation, a: Dim, b: Dim) -> Dim:
    if (quotient := exact_quotient(a, b)) is not None:
        return quotient if op.op_type == "Div" else 0
    # Rounding and the remainder's sign are plain only if nothing is negative.
    if b == 0 or not (at_least(a, 0) and at_least(b, 0)):
        raise UnknownError
    if isinstance(a, int) and isinstance(b, int):
        return a // b if op.op_type == "Div" else a % b
    return op.symbols.derived(op.op_type, a, b)


def _reduce(op: Operation) -> Fact:
    shape = op.shape()
    given = op.ints(1, "axes")
    if not given and op.attribute("noop_with_empty_axes"):
        return Fact(op.dtype(), shape)
    axes = normal_axes(given, len(shape)) if given else range(len(shape))
    keeps = op.attribute("keepdims", 1)
    reduced = tuple(1 if axis in axes else dim for axis, dim in enumerate(shape) if keeps or axis not in axes)
    items = op.operand().items
    is_product = items is not None and op.op_type == "ReduceProd"
    return Fact(op.dtype(), reduced, (op.symbols.product(known(items)),) if is_product else None)


def _range(op: Operation) -> Fact:
    require(all(as_ints(op.shape(index)) in ((), (1,)) for index in range(3)))
    if op.dtype() not in INDEX_TYPES:
        return Fact(op.dtype(), (_count_by_floats(op),))
    (start,), (limit,), (step,) = (known(op.operand(index).items) for index in range(3))
    span = op.symbols.bounded(limit - start)
    if isinstance(span, int) and isinstance(step, int):
        # Runtimes subtract in the operands' type and divide in double precision.
        require(step != 0 and abs(span) < (2**31 if op.dtype() == ir.DataType.INT32 else 2**53))
        return Fact(op.dtype(), (max(-(-span // step), 0),))
    if step == 1 and at_least(span, 0):
        return Fact(op.dtype(), (span,))
    return Fact(op.dtype(), (op.symbols.derived("range", span, step),))


def _count_by_floats(op: Operation) -> int:
    """Return the length of a Range of floats, if no choice of precision changes it."""
    require(op.dtype(0) == op.dtype(1) == op.dtype(2) in (ir.DataType.FLOAT, ir.DataType.DOUBLE))
    start, limit, step = (known(op.operand(index).tensor).numpy().reshape(()) for index in range(3))
    with np.errstate(all="ignore"):
        spans = (limit - start, np.float64(limit) - start)
        quotients = [spans[0] / step, *(np.float64(span) / np.float64(step) for span in spans)]
    require(all(abs(quotient) < 2**53 for quotient in quotients))
    counts = {max(math.ceil(quotient), 0) for quotient in quotients}
    require(len(counts) == 1)
    return counts.pop()


RULES: dict[str, ShapeRule] = {
    **dict.fromkeys(_KEEP_SHAPE_AND_TYPE.split(), _unary),
    **dict.fromkeys((*_BROADCAST.split(), *_COMPARE), _elementwise),
    **dict.fromkeys((f"Reduce{kind}" for kind in _REDUCE.split()), _reduce),
    **dict.fromkeys(("IsInf", "IsNaN"), _predicate),
    **dict.fromkeys(("Cast", "CastLike"), _cast),
    "BatchNormalization": _unary,
    "Dropout": _dropout,
    "Range": _range,
}
