"""Shape rules for matrix products, attention, norms and quantization."""

import functools
import re

import onnx_ir as ir

from onnxpass.ops.shapes.arithmetic import ShapeRule, broadcast
from onnxpass.ops.shapes.dims import Dim, Dims, exact_quotient
from onnxpass.ops.shapes.facts import Fact, Operation, data_type, known, require

_T = ir.DataType
_TERM = re.compile(r"([A-Za-z]*)(\.\.\.)?([A-Za-z]*)")


def _product_shape(op: Operation, a: Dims, b: Dims) -> Dims:
    require(a and b)
    columns = b[-1:] if len(b) > 1 else ()
    return (*broadcast(op.symbols, (a[:-2], b[:-2])), *a[-2:-1], *columns)


def _matmul(op: Operation) -> Fact:
    dtype = _T.INT32 if op.op_type == "MatMulInteger" else op.dtype()
    return Fact(dtype, _product_shape(op, op.shape(0), op.shape(1)))


def _quantized_matmul(op: Operation) -> Fact:
    return Fact(op.dtype(7), _product_shape(op, op.shape(0), op.shape(3)))


def _gemm(op: Operation) -> Fact:
    a, b = op.shape(0), op.shape(1)
    require(len(a) == len(b) == 2)
    rows = a[1] if op.attribute("transA") else a[0]
    columns = b[0] if op.attribute("transB") else b[1]
    return Fact(op.dtype(), (rows, columns))


def _einsum(op: Operation) -> Fact:
    left, arrow, right = str(op.attribute("equation")).replace(" ", "").partition("->")
    terms = left.split(",")
    require(len(terms) == len(op.operands))
    sizes: dict[str, list[Dim]] = {}
    batches = []
    for index, term in enumerate(terms):
        before, dots, after = known(_TERM.fullmatch(term)).groups()
        shape = op.shape(index)
        start, end = len(before), len(shape) - len(after)
        require(start <= end if dots else start == end)
        batches.append(shape[start:end])
        for label, size in zip(before + after, (*shape[:start], *shape[end:]), strict=True):
            sizes.setdefault(label, []).append(size)
    if not arrow:
        require(left == left.lower())  # Runtimes sort capitals differently.
        right = "..." + "".join(sorted(label for label, seen in sizes.items() if len(seen) == 1))
    before, dots, after = known(_TERM.fullmatch(right)).groups()
    require(dots or not any(batches))
    first, last = (
        [functools.reduce(op.symbols.broadcast, known(sizes.get(label))) for label in labels]
        for labels in (before, after)
    )
    return Fact(op.dtype(), (*first, *broadcast(op.symbols, batches), *last))


def _by_head(op: Operation, index: int, heads_attribute: str) -> Dims:
    """Return an Attention operand's shape as (batch, heads, tokens, head size), also if heads are packed."""
    shape = op.shape(index)
    if len(shape) == 4:
        return shape
    heads = op.attribute(heads_attribute, 0)
    require(len(shape) == 3 and heads > 0)
    size = exact_quotient(shape[2], heads)
    return shape[0], heads, shape[1], op.symbols.derived("Div", shape[2], heads) if size is None else size


def _attention(op: Operation) -> list[Fact]:
    batch, heads, queries, _ = _by_head(op, 0, "q_num_heads")
    _, kv_heads, keys, key_size = _by_head(op, 1, "kv_num_heads")
    value_size = _by_head(op, 2, "kv_num_heads")[3]
    if op.has(4):
        require(len(op.shape(4)) == 4)
        keys = op.symbols.bounded(op.shape(4)[2] + keys)
    packed = (batch, queries, op.symbols.product((heads, value_size)))
    return [
        Fact(op.dtype(), packed if len(op.shape()) == 3 else (batch, heads, queries, value_size)),
        Fact(op.dtype(), (batch, kv_heads, keys, key_size)),
        Fact(op.dtype(2), (batch, kv_heads, keys, value_size)),
        Fact(op.dtype(), (batch, heads, queries, keys)),
    ]


def _layer_normalization(op: Operation) -> list[Fact]:
    result = Fact(op.dtype(), op.operand().shape)
    if op.output_count == 1:
        return [result]
    shape, axis = op.shape(), op.axis(-1)
    statistic = Fact(data_type(op.attribute("stash_type", 1)), (*shape[:axis], *[1] * (len(shape) - axis)))
    return [result, statistic, statistic]


def _rms_normalization(op: Operation) -> Fact:
    """Give a dtype only if the data and the scale agree. The specification and ONNX's inference differ."""
    return Fact(op.dtype() if op.dtype() == op.dtype(1) else None, op.operand().shape)


def _quantize(op: Operation) -> Fact:
    dtype = op.dtype(2) if op.has(2) else data_type(op.attribute("output_dtype") or _T.UINT8)
    return Fact(dtype, op.operand().shape)


def _dequantize(op: Operation) -> Fact:
    wanted = op.attribute("output_dtype")
    return Fact(data_type(wanted) if wanted else op.dtype(1), op.operand().shape)


def _quantize_dynamically(op: Operation) -> list[Fact]:
    return [Fact(_T.UINT8, op.operand().shape), Fact(_T.FLOAT, ()), Fact(_T.UINT8, ())]


RULES: dict[str, ShapeRule] = {
    "Attention": _attention,
    "DequantizeLinear": _dequantize,
    "DynamicQuantizeLinear": _quantize_dynamically,
    "Einsum": _einsum,
    "Gemm": _gemm,
    "LayerNormalization": _layer_normalization,
    "MatMul": _matmul,
    "MatMulInteger": _matmul,
    "QLinearMatMul": _quantized_matmul,
    "QuantizeLinear": _quantize,
    "RMSNormalization": _rms_normalization,
}
