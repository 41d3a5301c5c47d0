"""The description of a model's state: the tensors, such as a KV cache, that one run hands to the next.

The exporter records it in the model's metadata, and every pass keeps it up to date.
"""

import contextlib
import json
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

import onnx_ir as ir

STATE = "onnxpass.state"
# The kinds of state that passes and targets know.
KEYS_AND_VALUES = ("key", "value")
WINDOW_KINDS = ("window_key", "window_value")
CONV_STATE = "conv_state"
RECURRENT_STATE = "recurrent_state"


class StatePiece(NamedTuple):
    """One tensor of the state.

    Attributes:
        kind: "key" or "value" for self-attention, "cross_key" or "cross_value" for cross-attention,
            or another that docs/guides/state.md lists, such as "recurrent_state".
        layer: The number of the layer that owns it.
        input: The input that takes it, or None if the model only gives it.
        output: The output that gives it for the next run, or None if the model only reads it.
        axis: The axis along which it grows with each new token, or None if its shape stays.
        first: What the first run gets: "empty" (no positions), "zeros", or "computed" if that run
            computes it and all later runs only read it.
    """

    kind: str
    layer: int
    input: str | None
    output: str | None
    axis: int | None
    first: str


_FIELD_TYPES = (str, int, str | None, str | None, int | None, str)


def recorded_state(model: ir.Model) -> list[StatePiece] | None:
    """Return the state that the file records, or None if it records none or the record does not fit it."""
    try:
        entries = json.loads(model.metadata_props[STATE])
        pieces = [StatePiece(*(entry[field] for field in StatePiece._fields)) for entry in entries]
    except (KeyError, TypeError, ValueError, RecursionError):
        return None
    inputs = _by_name(model.graph.inputs)
    outputs = _by_name(model.graph.outputs)
    return pieces if pieces and all(_fits(piece, inputs, outputs) for piece in pieces) else None


def record_state(model: ir.Model, pieces: Iterable[StatePiece]) -> None:
    """Write the pieces into the model's metadata, without the inputs and outputs that the model lacks."""
    inputs = {name: name for name in _by_name(model.graph.inputs)}
    outputs = {name: name for name in _by_name(model.graph.outputs)}
    _write(model, pieces, inputs, outputs)


@contextlib.contextmanager
def following_state(model: ir.Model) -> Iterator[None]:
    """Update the record for the inputs and outputs that the block renames or removes."""
    pieces = recorded_state(model)
    if pieces is None:
        yield
        return
    inputs = _by_name(model.graph.inputs)
    outputs = _by_name(model.graph.outputs)
    text = model.metadata_props[STATE]
    yield
    if model.metadata_props.get(STATE) != text and recorded_state(model):
        return  # The block wrote a record that fits.
    _write(model, pieces, _new_names(inputs, model.graph.inputs), _new_names(outputs, model.graph.outputs))


def _by_name(values: Iterable[ir.Value]) -> dict[str, ir.Value]:
    return {value.name or "": value for value in values}


def _fits(piece: StatePiece, inputs: Mapping[str, ir.Value], outputs: Mapping[str, ir.Value]) -> bool:
    """Whether the piece is well formed and still true. Another tool may have edited the model."""
    if not all(map(isinstance, piece, _FIELD_TYPES)):
        return False
    for name, values in ((piece.input, inputs), (piece.output, outputs)):
        if name is not None and name not in values:
            return False
    shape = inputs[piece.input].shape if piece.input is not None else None
    return piece.axis is None or shape is None or 0 <= piece.axis < len(shape)


def _new_names(before: Mapping[str, ir.Value], after: Iterable[ir.Value]) -> dict[str, str]:
    """Map old names to new ones. A value that was replaced is found again by its name."""
    names = {value: value.name or "" for value in after}
    kept = set(names.values())
    return {old: names.get(value, old) for old, value in before.items() if value in names or old in kept}


def _write(
    model: ir.Model, pieces: Iterable[StatePiece], inputs: Mapping[str, str], outputs: Mapping[str, str]
) -> None:
    """Record the pieces under the names that `inputs` and `outputs` map theirs to."""
    renamed = (
        piece._replace(input=inputs.get(piece.input or ""), output=outputs.get(piece.output or ""))
        for piece in pieces
    )
    entries = [piece._asdict() for piece in renamed if piece.input or piece.output]
    if entries:
        model.metadata_props[STATE] = json.dumps(entries, separators=(",", ":"))
    else:
        model.metadata_props.pop(STATE, None)
