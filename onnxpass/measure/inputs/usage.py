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
from onnxpass.measure.interface import Port
from onnxpass.ops.traits import MOVES

_SAME_SHAPE = frozenset({"Cast", "Identity"})
# CastLike is left out, since it takes only the dtype of its second operand.
_MOVES_OR_PADS = MOVES - {"CastLike"} | {"Pad"}
_PREPROCESSING = _MOVES_OR_PADS | {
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


class InputKind(enum.Enum):
    """What an input means. A text is the pattern of the names that exporters and model hubs give it."""

    DATA = ""
    MASK = r"mask"
    POSITIONS = r"position|pos_ids?$"
    LAST_POSITION = r"^seqlens_k$"
    TOTAL_LENGTH = r"^total_seq"
    PAST_LENGTH = r"^past_seq\w*len"
    KEPT_LOGITS = r"logits_to_keep$"
    LENGTHS = r"(^|_)len(gth)?s?$"
    CACHE = None  # `state_of` tells these.
    FACTOR = r"(^|_)(scales?|speed|temperature|sigma)$"


@dataclasses.dataclass(frozen=True)
class Usage:
    """What the model does with one input.

    Attributes:
        rows: The size of the smallest table that it indexes.
        state: The piece of the model's state that it takes, if any.
        required: The sizes that weights demand of its axes, by position.
        stride: The stride of the convolution that consumes it.
    """

    port: Port
    dtype: ir.DataType
    kind: InputKind
    rows: int | None
    state: StatePiece | None
    required: dict[int, int]
    stride: int | None


def usages(model: ir.Model) -> list[Usage]:
    """Return the usage of each input that a caller must give. The model has no functions."""
    values = [value for value in model.graph.inputs if not value.is_initializer()]
    state = {piece.input: piece for piece in state_of(model)}
    found = [_usage(value, state.get(value.name)) for value in values]
    if any(usage.rows or usage.kind is InputKind.CACHE for usage in found):  # Beside tokens, expect a mask.
        for index, (value, usage) in enumerate(zip(values, found, strict=True)):
            if usage.kind is InputKind.DATA and not usage.rows and _acts_as_mask(value):
                found[index] = dataclasses.replace(usage, kind=InputKind.MASK)
    return found


def position_counts(model: ir.Model) -> list[int]:
    """Return the row counts of the tables that are added to activations, as learned positions are."""
    nodes = (node for node in nested_nodes(model.graph) if node.op_type == "Add")
    shapes = (_weight_shape(value) for node in nodes for value in node.inputs)
    return list(dict.fromkeys(shape[-2] for shape in shapes if len(shape) > 1 and shape[-2] > 1))


def _usage(value: ir.Value, state: StatePiece | None) -> Usage:
    port = Port.of(value)
    dtype = value.dtype or ir.DataType.FLOAT
    rank = len(port.shape or ())
    is_float = dtype.is_floating_point()
    return Usage(
        port,
        dtype,
        InputKind.CACHE if state else _kind_by_name(port.name, dtype, rank),
        rows=None if is_float else _least_rows(value),
        state=state,
        required=_all_required_sizes(value, rank),
        stride=_stride(value) if is_float or dtype == ir.DataType.UINT8 else None,
    )


def _kind_by_name(name: str, dtype: ir.DataType, rank: int) -> InputKind:
    for kind in InputKind:
        if kind.value and _suits(kind, dtype, rank) and re.search(kind.value, name.lower()):
            return kind
    return InputKind.DATA


def _least_rows(value: ir.Value) -> int | None:
    tables = (_table_rows(node, index) for node, index in _consumers(value, _MOVES_OR_PADS | {"Add"}))
    return min(filter(None, tables), default=None)


def _all_required_sizes(value: ir.Value, rank: int) -> dict[int, int]:
    nodes = (node for node, index in _consumers(value, _SAME_SHAPE) if index == 0)
    return dict(pair for node in nodes for pair in _required_sizes(node, rank))


def _stride(value: ir.Value) -> int | None:
    for node, _ in _consumers(value, _PREPROCESSING):
        if node.op_type in _CONVOLUTIONS:
            return max(node.attributes.get_ints("strides", ()), default=1)
    return None


def _suits(kind: InputKind, dtype: ir.DataType, rank: int) -> bool:
    """Whether an input of this dtype and rank can be of the kind."""
    if kind is InputKind.MASK:
        return rank > 1
    if kind is InputKind.FACTOR:
        return dtype.is_floating_point() and rank <= 2
    return dtype.is_integer()


def _consumers(value: ir.Value, through: Container[str]) -> Iterator[tuple[ir.Node, int]]:
    """Yield the nodes that consume the value, directly or through these ops, and as which operand."""
    pending = [value]
    seen = {value}
    for current in pending:
        for node, index in current.uses():
            yield node, index
            carries = index == 0 or node.op_type in ("Add", "Concat", "Mul", "Where")
            if node.op_type in through and carries and len(pending) < _MOST_VALUES:
                pending.extend(output for output in node.outputs if output not in seen)
                seen.update(node.outputs)


def _acts_as_mask(value: ir.Value) -> bool:
    """Whether an input of several axes is boolean, or is an integer that gets cast to float or boolean."""
    if len(value.shape or ()) < 2 or value.dtype is None or value.dtype.is_floating_point():
        return False
    casts = (
        node.attributes.get_int("to")
        for node, _ in _consumers(value, _MOVES_OR_PADS)
        if node.op_type == "Cast"
    )
    return value.dtype == ir.DataType.BOOL or any(to and not ir.DataType(to).is_integer() for to in casts)


def _weight_shape(value: ir.Value | None) -> tuple[int, ...]:
    """Return the shape of a weight, also behind its dequantization, and () for anything else."""
    while value is not None:
        node = value.producer()
        if node is None or node.op_type not in (*_SAME_SHAPE, "DequantizeLinear"):
            tensor = value.const_value if value.is_initializer() else constant_value(value)
            return () if tensor is None else tuple(tensor.shape.numpy())
        value = node.inputs[0]
    return ()


def _table_rows(node: ir.Node, index: int) -> int | None:
    """Return the size of the table that this operand indexes, if it is an index."""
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
    """Yield the axes of the node's first operand whose size its weight dictates, with that size."""
    weight = _weight_shape(node.inputs[1]) if len(node.inputs) > 1 and rank else ()
    if node.op_type == "Conv" and len(weight) > 2:
        yield 1, weight[1] * node.attributes.get_int("group", 1)
    elif node.op_type == "MatMul" and len(weight) > 1:
        yield rank - 1, weight[-2]
    elif node.op_type == "Gemm" and len(weight) == 2:
        yield 1 - node.attributes.get_int("transA", 0), weight[bool(node.attributes.get_int("transB"))]
    elif node.op_type in ("Add", "Div", "LayerNormalization", "Mul", "Sub") and math.prod(weight) > 1:
        yield from ((axis, size) for axis, size in enumerate(weight, rank - len(weight)) if size > 1)
