"""Making a graph fail on the inputs for which GroupQueryAttention differs from plain attention.

The op knows only each row's length. It takes the real tokens to come first, and counts positions itself.
"""

import functools

import onnx_ir as ir

from onnxpass.graph.assertions import assert_before, size_of
from onnxpass.graph.builder import Builder
from onnxpass.graph.state_guessing import state_of
from onnxpass.ops.shapes.facts import known
from onnxpass.passes.fuse.causality import MASK, POSITIONS

_END = 2**63 - 1


def input_named(model: ir.Model, name: str) -> ir.Value | None:
    return next((value for value in model.graph.inputs if value.name == name), None)


def tokens_of(model: ir.Model) -> ir.Value | None:
    """Return the input whose first two axes are the batch and the new tokens."""
    others = {MASK, *(piece.input for piece in state_of(model))}
    inputs = (
        value for value in model.graph.inputs if value.name not in others and not value.is_initializer()
    )
    return next((value for value in inputs if len(value.shape or ()) in (2, 3)), None)


def reject_other_padding(model: ir.Model) -> None:
    """Make the model fail on any padding but that at the end of a prompt.

    In later steps, that padding is a gap in the past. A recurrent state would take it in, so a model that
    has one fails on all padding.
    """
    mask, tokens = known(input_named(model, MASK)), known(tokens_of(model))

    def any_padding(build: Builder) -> ir.Value:
        return build.op("Not", build.op("Equal", mask, build.constant(1, mask.dtype)))

    if any(piece.first == "zeros" for piece in state_of(model)):
        assert_before(model, mask, any_padding, "the prompts of a batch must be equally long")
        return

    def violations(build: Builder) -> ir.Value:
        real = build.op("Cast", mask, to=ir.DataType.INT64)
        one = build.constant(1)
        past = build.op("Sub", size_of(build, mask, 1), size_of(build, tokens, 1))
        new = _columns(build, real, past, build.constant([_END]))
        earlier = _columns(build, new, build.constant([0]), build.constant([-1]))
        later = _columns(build, new, build.constant([1]), build.constant([_END]))
        first = _columns(build, real, build.constant([0]), build.constant([1]))
        kinds = [
            build.op("Less", first, one),  # Padding on the left.
            build.op("Less", earlier, later),  # A new token after padding.
            build.op("And", build.op("Less", new, one), build.op("Greater", past, build.constant(0))),
            build.op("Less", real, build.op("Mul", real, real)),  # Neither 0 nor 1.
        ]
        return build.op("Concat", *kinds, axis=1)

    assert_before(model, mask, violations, f"{MASK} may only pad a prompt, on the right")


def reject_other_positions(model: ir.Model) -> None:
    """Make the model fail unless each real token's position is its count in the row.

    With the rotary embedding inside the op, that is the position which it uses.
    """
    mask, positions = known(input_named(model, MASK)), known(input_named(model, POSITIONS))

    def violations(build: Builder) -> ir.Value:
        real, given = (build.op("Cast", value, to=ir.DataType.INT64) for value in (mask, positions))
        past = build.op("Sub", size_of(build, mask, 1), size_of(build, positions, 1))
        of_new = functools.partial(_columns, build, start=past, end=build.constant([_END]))
        counted = of_new(build.op("CumSum", real, build.constant(1), exclusive=1))
        errors = build.op("Mul", build.op("Sub", given, counted), of_new(real))
        return build.op("Cast", errors, to=ir.DataType.BOOL)

    assert_before(model, positions, violations, f"{POSITIONS} must count each row's tokens from 0")


def _columns(build: Builder, matrix: ir.Value, start: ir.Value, end: ir.Value) -> ir.Value:
    return build.op("Slice", matrix, start, end, build.constant([1]))
