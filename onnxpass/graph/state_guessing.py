"""A model's state: as its file records it, or else as guessed from its inputs' names and uses.

This is the only place that guesses. It serves files from other exporters, which record nothing.
"""

import re
from collections.abc import Container, Iterator

import onnx_ir as ir

from onnxpass.graph.state import StatePiece, recorded_state

UNKNOWN_KIND = "unknown"
_SAME_SHAPE = ("Cast", "Identity")
# These ops append to a cache of the shape [batch, heads, past, size]: each past input with its output.
_PAST_TO_PRESENT = {
    "Attention": {4: 1, 5: 2},
    "GroupQueryAttention": {3: 1, 4: 2},
    "MultiHeadAttention": {6: 1, 7: 2},
}
_PAST_AXIS = 2
# An input is followed through this many values. What tells its meaning comes early.
_MOST_VALUES = 256


def state_of(model: ir.Model) -> list[StatePiece]:
    """Return the pieces of the model's state. A guessed piece may have the kind "unknown" and layer 0."""
    recorded = recorded_state(model)
    if recorded is not None:
        return recorded
    outputs = {value.name for value in model.graph.outputs}
    inputs = (value for value in model.graph.inputs if not value.is_initializer())
    return list(filter(None, (_guess(model, value, outputs) for value in inputs)))


def _guess(model: ir.Model, value: ir.Value, outputs: Container[str | None]) -> StatePiece | None:
    """Return the piece that this input takes, if it is named like a cache or extended like one."""
    name = (value.name or "").lower()
    rank = len(value.shape or ())
    if rank < 3 or "mask" in name or not (value.dtype or ir.DataType.FLOAT).is_floating_point():
        return None
    axis, extended = next(_extensions(model, value), (0, None))
    axis %= rank
    if not (re.search("past|cache", name) or (axis and rank > 3)):
        return None
    return _described(value, axis, _output_by_name(value, outputs) or _output_after(extended, outputs))


def _described(value: ir.Value, axis: int, output: str | None) -> StatePiece:
    """Return the piece with the kind and layer that its name suggests. An `axis` of 0 is unknown."""
    name = (value.name or "").lower()
    number = re.search(r"\d{1,6}", name)
    word = re.search("(key|value)$", name)
    layer = int(number[0]) if number else 0
    kind = word[0] if word else UNKNOWN_KIND
    if re.search("encoder|cross", name):
        return StatePiece(f"cross_{kind}", layer, value.name, output, None, "computed")
    return StatePiece(kind, layer, value.name, output, axis or _axis_by_name(value), "empty")


def _output_by_name(value: ir.Value, outputs: Container[str | None]) -> str | None:
    present = re.sub("past_key_values|past", "present", value.name or "", count=1)
    return present if present != value.name and present in outputs else None


def _extensions(model: ir.Model, value: ir.Value) -> Iterator[tuple[int, ir.Value | None]]:
    """Yield the axis and the result of each op that appends to the value, also inside functions."""
    pending = [value]
    for current in pending:
        for node, index in current.uses() if len(pending) < _MOST_VALUES else ():
            if (function := model.functions.get(node.op_identifier())) is not None:
                pending += function.inputs[index : index + 1]
            elif node.op_type in _SAME_SHAPE:
                pending += node.outputs
            elif node.op_type == "Concat" and isinstance(axis := _axis_of(node), int):
                yield axis, node.outputs[0]
            elif present := _PAST_TO_PRESENT.get(node.op_type, {}).get(index):
                yield _PAST_AXIS, next(iter(node.outputs[present:]), None)


def _axis_of(node: ir.Node) -> object:
    return getattr(node.attributes.get("axis"), "value", None)


def _output_after(extended: ir.Value | None, outputs: Container[str | None]) -> str | None:
    """Return the model's output that holds the extended cache, perhaps cast or cut to a window."""
    pending = [extended] if extended else []
    for value in pending:
        if value.is_graph_output() and value.name in outputs:
            return value.name
        for node, index in value.uses() if len(pending) < _MOST_VALUES else ():
            if index == 0 and node.op_type in (*_SAME_SHAPE, "Slice"):
                pending += node.outputs
    return None


def _axis_by_name(value: ir.Value) -> int:
    """Return the axis of the positions: a dynamic one so named, the last dynamic one, or the last but one."""
    shape = list(value.shape or ())
    dynamic = [axis for axis, size in enumerate(shape) if not isinstance(size, int) or size < 0]
    named = (axis for axis in dynamic if re.search("past|seq", str(shape[axis])))
    return next(named, max(dynamic, default=0) or len(shape) - 2)
