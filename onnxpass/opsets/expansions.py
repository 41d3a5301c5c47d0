"""Decomposing an op into older ones, for the opsets before it existed. The new nodes are of opset 13."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from onnxpass.ops.shapes.dims import as_ints
from onnxpass.ops.shapes.facts import known
from onnxpass.ops.versions import schema_of
from onnxpass.opsets.schemas import NoPathError
from onnxpass.opsets.steps.change import operand, setting
from onnxpass.rewrite.full_rewriter import FullRewriter

Expansion = Callable[[FullRewriter, ir.Node], Sequence[ir.Value]]


def _dtype_of(rewriter: FullRewriter, value: ir.Value | None) -> ir.DataType:
    return known(rewriter.fact(known(value)).dtype)


def _number(rewriter: FullRewriter, node: ir.Node, name: str, default: float, dtype: ir.DataType) -> ir.Value:
    """Return an attribute as a constant, which may differ between calls."""
    numbers = rewriter.settings(node, name, default)
    return rewriter.constant_per_call([ir.Tensor(np.array(n, dtype.numpy())) for n in numbers], name)


def _cast(rewriter: FullRewriter, value: ir.Value, source: ir.DataType, to: ir.DataType) -> ir.Value:
    return value if source == to else rewriter.op("Cast", value, to=to)


def _norm(rewriter: FullRewriter, node: ir.Node) -> list[ir.Value]:
    """Decompose LayerNormalization or RMSNormalization."""
    op = rewriter.op
    x = known(node.inputs[0])
    dtype = _dtype_of(rewriter, x)
    stashed = ir.DataType(setting(rewriter, node, "stash_type", 1))
    wide = dtype if dtype == ir.DataType.DOUBLE else stashed
    axis = setting(rewriter, node, "axis", -1)
    axes = list(range(axis, 0) if axis < 0 else range(axis, len(known(rewriter.fact(x).shape))))
    x = _cast(rewriter, x, dtype, wide)
    statistics = []
    if node.op_type == "LayerNormalization":
        statistics.append(op("ReduceMean", x, axes=axes))
        x = op("Sub", x, statistics[0])
    variance = op("ReduceMean", op("Mul", x, x), axes=axes)
    deviation = op("Sqrt", op("Add", variance, _number(rewriter, node, "epsilon", 1e-5, wide)))
    normal = _cast(rewriter, op("Div", x, deviation), wide, _dtype_of(rewriter, node.outputs[0]))
    y = op("Mul", normal, node.inputs[1])
    y = y if operand(rewriter, node, 2) is None else op("Add", y, node.inputs[2])
    statistics += [op("Reciprocal", deviation) for _ in node.outputs[2:]]
    return [y, *(_cast(rewriter, value, wide, stashed) for value in statistics[: len(node.outputs) - 1])]


def _group_norm(rewriter: FullRewriter, node: ir.Node) -> list[ir.Value]:
    """Decompose GroupNormalization into an InstanceNormalization of the groups."""
    op, constant = rewriter.op, rewriter.constant
    x, scale, bias = node.inputs
    groups = setting(rewriter, node, "num_groups")
    dtype = _dtype_of(rewriter, x)
    ones, zeros = constant([1] * groups, dtype), constant([0] * groups, dtype)
    grouped = op("Reshape", x, constant([0, groups, -1]))
    normal = op("InstanceNormalization", grouped, ones, zeros, epsilon=node.attributes.get("epsilon"))
    by_channel = constant([-1, *[1] * (len(known(rewriter.fact(known(x)).shape)) - 2)])
    scaled = op("Mul", op("Reshape", normal, op("Shape", x)), op("Reshape", scale, by_channel))
    return [op("Add", scaled, op("Reshape", bias, by_channel))]


def _gelu(rewriter: FullRewriter, node: ir.Node) -> list[ir.Value]:
    op = rewriter.op
    (x,) = node.inputs

    def number(value: float) -> ir.Value:
        return rewriter.constant(value, _dtype_of(rewriter, x))

    if setting(rewriter, node, "approximate", "none") == "tanh":
        cubic = op("Add", x, op("Mul", op("Mul", op("Mul", x, x), x), number(0.044715)))
        curve = op("Tanh", op("Mul", cubic, number(math.sqrt(2 / math.pi))))
    else:
        curve = op("Erf", op("Div", x, number(math.sqrt(2))))
    return [op("Mul", op("Mul", x, number(0.5)), op("Add", curve, number(1)))]


def _gated(rewriter: FullRewriter, node: ir.Node) -> list[ir.Value]:
    """Decompose HardSwish, Mish or Swish: `x` times a gate that is computed from it."""
    op = rewriter.op
    (x,) = node.inputs
    if node.op_type == "HardSwish":
        gate = op("HardSigmoid", x, alpha=1 / 6, beta=0.5)
    elif node.op_type == "Mish":
        gate = op("Tanh", op("Softplus", x))
    else:
        gate = op("Sigmoid", op("Mul", x, _number(rewriter, node, "alpha", 1, _dtype_of(rewriter, x))))
    return [op("Mul", x, gate)]


def _or_equal(rewriter: FullRewriter, node: ir.Node) -> list[ir.Value]:
    strict = rewriter.op(node.op_type.removesuffix("OrEqual"), *node.inputs)
    return [rewriter.op("Or", strict, rewriter.op("Equal", *node.inputs))]


def _cast_like(rewriter: FullRewriter, node: ir.Node) -> list[ir.Value]:
    return [rewriter.op("Cast", node.inputs[0], to=_dtype_of(rewriter, node.inputs[1]))]


def _trilu(rewriter: FullRewriter, node: ir.Node) -> list[ir.Value]:
    """Decompose Trilu into a mask that compares the numbers of rows and columns."""
    op, constant = rewriter.op, rewriter.constant
    x = node.inputs[0]
    shape = op("Shape", x)
    dtype = _dtype_of(rewriter, x)
    rows, columns = (
        op("Range", constant(0), op("Gather", shape, constant(at)), constant(1)) for at in (-2, -1)
    )
    diagonal = op(
        "Unsqueeze",
        rows if operand(rewriter, node, 1) is None else op("Add", rows, node.inputs[1]),
        constant([1]),
    )
    is_cut = op("Less" if setting(rewriter, node, "upper", 1) else "Greater", columns, diagonal)
    if dtype == ir.DataType.BOOL:  # onnxruntime has no Where for it.
        return [op("And", op("Not", is_cut), x)]
    return [op("Where", is_cut, constant(0, dtype), x)]


def _rotary(rewriter: FullRewriter, node: ir.Node) -> list[ir.Value]:
    """Decompose RotaryEmbedding. ONNX's own definition fails on an empty batch whose heads are merged."""
    op, constant = rewriter.op, rewriter.constant
    x, *tables = node.inputs[:3]
    shape = known(rewriter.fact(known(x)).shape)
    (width,) = known(as_ints(shape[-1:]))
    is_merged = len(shape) == 3
    size = width // known(setting(rewriter, node, "num_heads")) if is_merged else width
    rotated = setting(rewriter, node, "rotary_embedding_dim", 0) or size
    half = rotated // 2
    is_interleaved = setting(rewriter, node, "interleaved", 0)
    heads = op("Reshape", x, constant([0, 0, width // size, size])) if is_merged else x
    if (positions := operand(rewriter, node, 3)) is not None:
        tables = [op("Gather", table, positions) for table in tables]
    cos, sin = (op("Unsqueeze", table, constant([2 if is_merged else 1])) for table in tables)

    def lanes(start: int, end: int, step: int = 1) -> ir.Value:
        return op("Slice", heads, *(constant([number]) for number in (start, end, 3, step)))

    if is_interleaved:
        a, b = lanes(0, rotated, 2), lanes(1, rotated, 2)
    else:
        a, b = lanes(0, half), lanes(half, rotated)
    real = op("Sub", op("Mul", a, cos), op("Mul", b, sin))
    imaginary = op("Add", op("Mul", a, sin), op("Mul", b, cos))
    y = op("Concat", real, imaginary, *([lanes(rotated, size)] if rotated < size else []), axis=3)
    if is_interleaved:
        order = [*np.arange(rotated).reshape(2, half).T.ravel().tolist(), *range(rotated, size)]
        y = op("Gather", y, constant(order), axis=3)
    return [op("Reshape", y, constant([0, 0, width])) if is_merged else y]


def _by_definition(rewriter: FullRewriter, node: ir.Node) -> list[ir.Value]:
    """Decompose the op by inlining the function body with which ONNX defines it."""
    settings = {name: setting(rewriter, node, name) for name in node.attributes}
    body, results = _definition(rewriter, node, settings)
    values: dict[ir.Value | None, ir.Value | None] = dict(zip(body.inputs, node.inputs, strict=False))
    for step in body:
        attributes = {
            n: settings.get(a.ref_attr_name) if a.ref_attr_name else a for n, a in step.attributes.items()
        }
        made = rewriter.node(
            step.op_type, *map(values.get, step.inputs), outputs=len(step.outputs), **attributes
        )
        rewriter.inference.written_for[made] = body.opset_imports[""]
        values.update(zip(step.outputs, made.outputs, strict=True))
    by_name = {formal.name: value for formal, value in values.items() if formal is not None}
    return [
        known(by_name.get(name)) if actual.name else actual
        for name, actual in zip(results, node.outputs, strict=False)
    ]


def _definition(
    rewriter: FullRewriter, node: ir.Node, settings: dict[str, Any]
) -> tuple[ir.Function, list[str]]:
    """Return ONNX's function body for the node's form and types, and the names of its results."""
    schema = known(schema_of(node.op_type, rewriter.inference.opset_of(node, rewriter.opset)))
    operands = (operand(rewriter, node, index) for index in range(len(node.inputs)))
    inputs = [(value and value.name) or "" for value in operands]
    proto = onnx.helper.make_node(node.op_type, inputs, [v.name or "" for v in node.outputs], **settings)
    types = (
        onnx.helper.make_tensor_type_proto(_dtype_of(rewriter, v), None) if v else onnx.TypeProto()
        for v in node.inputs
    )
    text = schema.get_context_dependent_function_with_opset_version(  # type: ignore[attr-defined]
        schema.since_version, proto.SerializeToString(), [t.SerializeToString() for t in types]
    )
    if not text:
        raise NoPathError("ONNX defines no expansion for this form")
    definition = onnx.FunctionProto.FromString(text)
    results = list(definition.output)
    del definition.output[:]  # It lists the optional ones too, which its nodes then do not make.
    return ir.serde.deserialize_function(definition), results


# For each op, the first version that it is kept at, and how it is decomposed before that.
EXPANSIONS: dict[str, tuple[int, Expansion]] = {
    "Attention": (23, _by_definition),
    "CastLike": (15, _cast_like),
    "Gelu": (20, _gelu),
    "GreaterOrEqual": (12, _or_equal),
    "GroupNormalization": (21, _group_norm),  # ONNX has withdrawn its first version.
    "HardSwish": (14, _gated),
    "LayerNormalization": (17, _norm),
    "LessOrEqual": (12, _or_equal),
    "Mish": (18, _gated),
    "RMSNormalization": (23, _norm),
    "RotaryEmbedding": (23, _rotary),
    "Swish": (24, _gated),
    "Trilu": (14, _trilu),
}
