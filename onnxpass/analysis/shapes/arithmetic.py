"""Shape rules for ops that compute, and the elements of the integer vectors that they give."""

import functools
import itertools
from collections.abc import Callable, Iterable

import onnx_ir as ir

from onnxpass.analysis.shapes.dims import Dim, Dims, Symbols, at_least, exact_quotient, symbols_in
from onnxpass.analysis.shapes.facts import INDEX_TYPES, Fact, Operation, UnknownError, known, normal_axes

Rule = Callable[[Operation], Fact | list[Fact]]

_KEEP_SHAPE_AND_TYPE = """Abs Acos Acosh Asin Asinh Atan Atanh BitwiseNot Ceil Celu Clip Cos Cosh CumSum Elu
Erf Exp Floor Gelu HardSigmoid HardSwish Hardmax InstanceNormalization LeakyRelu Log LogSoftmax Mish Neg Not
Reciprocal Relu Round ScatterElements ScatterND Selu Sigmoid Sign Sin Sinh Softmax Softplus Softsign Sqrt Tan
Tanh Trilu GroupNormalization MeanVarianceNormalization"""
_BROADCAST = "Add And BitwiseAnd BitwiseOr BitwiseXor Div Max Mean Min Mod Mul Or Pow Sub Sum Where Xor"
_COMPARE = ("Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual")
_REDUCE = "L1 L2 LogSum LogSumExp Max Mean Min Prod Sum SumSquare"


def broadcast(symbols: Symbols, shapes: Iterable[Dims]) -> Dims:
    columns = itertools.zip_longest(*map(reversed, shapes), fillvalue=1)
    return tuple(functools.reduce(symbols.broadcast, column) for column in columns)[::-1]


def _unary(op: Operation) -> Fact:
    dtype, shape, items, _ = known(op.operands[0])
    if items is not None and op.op_type in ("Neg", "Not"):
        negated = (int(op.op_type == "Not") - item for item in items)
        return Fact(dtype, shape, tuple(map(op.symbols.bounded, negated)))
    return Fact(dtype, shape)


def _normalization(op: Operation) -> Fact:
    if op.output_count > 1:
        raise UnknownError
    return _unary(op)


def _test(op: Operation) -> Fact:
    return Fact(ir.DataType.BOOL, known(op.operands[0]).shape)


def _cast(op: Operation) -> Fact:
    dtype = op.dtype(1) if op.op_type == "CastLike" else ir.DataType(op.attribute("to"))
    source, shape, items, _ = known(op.operands[0])
    is_kept = dtype in INDEX_TYPES and (dtype == source or not _may_wrap(items or ()))
    return Fact(dtype, shape, items if is_kept else None)


def _may_wrap(items: Iterable[Dim]) -> bool:
    """Sizes are taken to fit their type. Data may overflow, as it does on purpose in a hash."""
    return any(symbol.signed for item in items for symbol in symbols_in(item))


def _elementwise(op: Operation) -> Fact:
    facts = [known(fact) for fact in op.operands]
    dtype = ir.DataType.BOOL if op.op_type in _COMPARE else facts[op.op_type == "Where"].dtype
    if "broadcast" in op.attributes:  # Before opset 7, the second operand is aligned by `axis`.
        return Fact(dtype, facts[0].shape)
    if any(fact.shape is None for fact in facts):
        return Fact(dtype)
    shape = broadcast(op.symbols, (known(fact.shape) for fact in facts))
    if any(fact.items is None for fact in facts):
        return Fact(dtype, shape)
    rows = [known(fact.items) for fact in facts]
    length = max(map(len, rows)) if all(rows) else 0
    try:
        columns = zip(*(row * length if len(row) == 1 else row for row in rows), strict=True)
        return Fact(dtype, shape, tuple(op.symbols.bounded(_element(op, *column)) for column in columns))
    except UnknownError:
        return Fact(dtype, shape)


def _element(op: Operation, *operands: Dim) -> Dim:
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
        case "Max" | "Min", (a, b) if at_least(a - b, 0) or at_least(b - a, 0):
            return a if at_least(a - b, 0) == (op.op_type == "Max") else b
        case "Max" | "Min", (a, b):
            natural = (any if op.op_type == "Max" else all)(at_least(dim, 0) for dim in (a, b))
            return op.symbols.derived(op.op_type, frozenset([a, b]), signed=not natural)
        case "Equal", (a, b) if a == b or at_least(a - b, 1) or at_least(b - a, 1):
            return int(a == b)
        case "Greater" | "GreaterOrEqual", (a, b):
            return _exceeds(a - b, int(op.op_type == "Greater"))
        case "Less" | "LessOrEqual", (a, b):
            return _exceeds(b - a, int(op.op_type == "Less"))
    raise UnknownError


def _exceeds(difference: Dim, bound: int) -> Dim:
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


def _matmul(op: Operation) -> Fact:
    a, b = op.shape(0), op.shape(1)
    columns = b[-1:] if len(b) > 1 else ()
    return Fact(op.dtype(), (*broadcast(op.symbols, (a[:-2], b[:-2])), *a[-2:-1], *columns))


def _gemm(op: Operation) -> Fact:
    rows, columns = op.shape(0)[bool(op.attribute("transA"))], op.shape(1)[not op.attribute("transB")]
    return Fact(op.dtype(), (rows, columns))


def _reduce(op: Operation) -> Fact:
    shape, given = op.shape(), op.ints(1, "axes")
    if not given and op.attribute("noop_with_empty_axes"):
        return Fact(op.dtype(), shape)
    axes = normal_axes(given, len(shape)) if given else range(len(shape))
    keeps = op.attribute("keepdims", 1)
    reduced = tuple(1 if axis in axes else dim for axis, dim in enumerate(shape) if keeps or axis not in axes)
    items = known(op.operands[0]).items
    is_product = items is not None and op.op_type == "ReduceProd"
    return Fact(op.dtype(), reduced, (op.symbols.product(known(items)),) if is_product else None)


def _range(op: Operation) -> Fact:
    (start,), (limit,), (step,) = (known(known(fact).items) for fact in op.operands)
    if isinstance(start, int) and isinstance(limit, int) and isinstance(step, int):
        return Fact(op.dtype(), (len(range(start, limit, step)),))
    if step == 1 and at_least(limit - start, 0):
        return Fact(op.dtype(), (limit - start,))
    return Fact(op.dtype(), (op.symbols.derived("range", limit - start, step),))


RULES: dict[str, Rule] = {
    **dict.fromkeys(_KEEP_SHAPE_AND_TYPE.split(), _unary),
    **dict.fromkeys((*_BROADCAST.split(), *_COMPARE), _elementwise),
    **dict.fromkeys((f"Reduce{kind}" for kind in _REDUCE.split()), _reduce),
    **dict.fromkeys(("BatchNormalization", "Dropout", "LayerNormalization"), _normalization),
    **dict.fromkeys(("IsInf", "IsNaN"), _test),
    **dict.fromkeys(("Cast", "CastLike"), _cast),
    "Gemm": _gemm,
    "MatMul": _matmul,
    "Range": _range,
}
