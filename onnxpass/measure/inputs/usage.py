"""What the graph does with each input, which tells what a valid input looks like."""

import dataclasses
import enum
import math
import re
from collections.abc import Container, Iterator

import onnx_ir as ir

from onnxpass.graph.constants import constant_value
from onnxpass.graph.state import StatePiece
from onnxpass.graph.state_guessing import state_of
from onnxpass.graph.walking import nested_nodes
from onnxpass.measure.inputs.interface import Port
from onnxpass.ops.traits import MOVES

_SAME_SHAPE = frozenset({"Cast", "Identity"})
# CastLike is left out, since it takes only the dtype of its second operand.
_MOVES_OR_PADS = MOVES - {"CastLike"} | {"Pad"}
_SCALES = _MOVES_OR_PADS | {
    "Add",
    "Div",
    "DynamicQuantizeLinear",
    "DequantizeLinear",
    "Mul",
    "QuantizeLinear",
    "Sub",
}
_CONVOLUTIONS = frozenset({"Conv", "ConvInteger", "QLinearConv"})
# An input is followed through this many values. What tells its meaning comes early.
_MOST_VALUES = 256


class Kind(enum.Enum):
    """What an input means. A text is the pattern of the names that exporters and model hubs give it."""

    DATA = ""
    MASK = r"mask"
    POSITIONS = r"position|pos_ids?$"
    LAST_POSITION = r"^seqlens_k$"
    TOTAL_LENGTH = r"^total_seq"
    PAST_LENGTH = r"^past_seq\w*len"
    LENGTHS = r"(^|_)len(gth)?s?$"
    CACHE = None  # `state_of` tells these.
    FACTOR = r"(^|_)(scales?|speed|temperature|sigma)$"


@dataclasses.dataclass(frozen=True)
class Usage:
    """One input.

    Attributes:
        rows: The size of the smallest table that it indexes.
        state: The piece of the model's state that it takes, if any.
        required: The sizes that weights demand of its axes.
        stride: That of the convolution that reads it.
    """

    port: Port
    dtype: ir.DataType
    kind: Kind
    rows: int | None
    state: StatePiece | None
    required: dict[int, int]
    stride: int | None


def usages(model: ir.Model) -> list[Usage]:
    """For each input of a model without functions that a caller must give."""
    values = [value for value in model.graph.inputs if not value.is_initializer()]
    state = {piece.input: piece for piece in state_of(model)}
    found = [_usage(value, state.get(value.name)) for value in values]
    if any(usage.rows or usage.kind is Kind.CACHE for usage in found):  # Beside tokens, expect a mask.
        for index, (value, usage) in enumerate(zip(values, found, strict=True)):
            if usage.kind is Kind.DATA and not usage.rows and _acts_as_mask(value):
                found[index] = dataclasses.replace(usage, kind=Kind.MASK)
    return found


def position_counts(model: ir.Model) -> list[int]:
    """How many rows the tables have that are added to activations, as learned positions are."""
    nodes = (node for node in nested_nodes(model.graph) if node.op_type == "Add")
    shapes = (_weight_shape(value) for node in nodes for value in node.inputs)
    return list(dict.fromkeys(shape[-2] for shape in shapes if len(shape) > 1 and shape[-2] > 1))


def _usage(value: ir.Value, state: StatePiece | None) -> Usage:
    port, dtype = Port.of(value), value.dtype or ir.DataType.FLOAT
    is_float, rank = dtype.is_floating_point(), len(port.shape or ())
    direct = list(_readers(value, _SAME_SHAPE))
    tables = (_table_rows(node, index) for node, index in _readers(value, _MOVES_OR_PADS | {"Add"}))
    convolutions = (node for node, _ in _readers(value, _SCALES) if node.op_type in _CONVOLUTIONS)
    strides = (max(node.attributes.get_ints("strides", ()), default=1) for node in convolutions)
    kind = next(
        (k for k in Kind if k.value and _suits(k, dtype, rank) and re.search(k.value, port.name.lower())),
        Kind.DATA,
    )
    return Usage(
        port,
        dtype,
        Kind.CACHE if state else kind,
        rows=None if is_float else min(filter(None, tables), default=None),
        state=state,
        required=dict(pair for node, index in direct if index == 0 for pair in _required_sizes(node, rank)),
        stride=next(strides, None) if is_float or dtype == ir.DataType.UINT8 else None,
    )


def _suits(kind: Kind, dtype: ir.DataType, rank: int) -> bool:
    if kind is Kind.MASK:
        return rank > 1
    if kind is Kind.FACTOR:
        return dtype.is_floating_point() and rank <= 2
    return dtype.is_integer()


def _readers(value: ir.Value, through: Container[str]) -> Iterator[tuple[ir.Node, int]]:
    """The nodes that read the value, directly or through these ops, and as which operand."""
    pending, seen = [value], {value}
    for current in pending:
        for node, index in current.uses():
            yield node, index
            carries = index == 0 or node.op_type in ("Add", "Concat", "Mul", "Where")
            if node.op_type in through and carries and len(pending) < _MOST_VALUES:
                pending.extend(output for output in node.outputs if output not in seen)
                seen.update(node.outputs)


def _acts_as_mask(value: ir.Value) -> bool:
    if len(value.shape or ()) < 2 or value.dtype is None or value.dtype.is_floating_point():
        return False
    casts = (
        node.attributes.get_int("to") for node, _ in _readers(value, _MOVES_OR_PADS) if node.op_type == "Cast"
    )
    return value.dtype == ir.DataType.BOOL or any(to and not ir.DataType(to).is_integer() for to in casts)


def _weight_shape(value: ir.Value | None) -> tuple[int, ...]:
    """The shape of a weight, also behind its dequantization; () for anything else."""
    while (
        value is not None
        and (node := value.producer())
        and node.op_type in (*_SAME_SHAPE, "DequantizeLinear")
    ):
        value = node.inputs[0]
    if value is None:
        return ()
    tensor = value.const_value if value.is_initializer() else constant_value(value)
    return () if tensor is None else tuple(tensor.shape.numpy())


def _table_rows(node: ir.Node, index: int) -> int | None:
    if node.op_type == "EmbedLayerNormalization" and index in (0, 1):
        table, axis = node.inputs[(2, 4)[index]], 0
    elif node.op_type in ("Gather", "GatherND", "GatherBlockQuantized") and index == 1:
        table, axis = node.inputs[0], node.attributes.get_int("axis", 0)
    else:
        return None
    shape = _weight_shape(table) or (table and table.shape and table.shape.dims) or ()
    rows = shape[axis] if -len(shape) <= axis < len(shape) else None
    return rows if isinstance(rows, int) else None


def _required_sizes(node: ir.Node, rank: int) -> Iterator[tuple[int, int]]:
    weight = _weight_shape(node.inputs[1]) if len(node.inputs) > 1 and rank else ()
    if node.op_type == "Conv" and len(weight) > 2:
        yield 1, weight[1] * node.attributes.get_int("group", 1)
    elif node.op_type == "MatMul" and len(weight) > 1:
        yield rank - 1, weight[-2]
    elif node.op_type == "Gemm" and len(weight) == 2:
        yield 1 - node.attributes.get_int("transA", 0), weight[bool(node.attributes.get_int("transB"))]
    elif node.op_type in ("Add", "Div", "LayerNormalization", "Mul", "Sub") and math.prod(weight) > 1:
        yield from ((axis, size) for axis, size in enumerate(weight, rank - len(weight)) if size > 1)
