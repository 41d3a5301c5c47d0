"""Making a model fail at run time on inputs that it would get wrong.

ONNX has no assert, so a violation empties a tensor of one element, which is then reshaped to a scalar. Every
runtime checks a Reshape, and not every one checks an index. The scalar is a zero that the model's data flow
takes in, so that no optimizer finds the check dead. The Reshape is named after the rule, and onnxruntime
prints that name in its error.
"""

from collections.abc import Callable

import onnx_ir as ir

from onnxpass.graph.builder import Builder
from onnxpass.graph.editing import successor_of
from onnxpass.graph.inference import opset_of
from onnxpass.graph.names import Names
from onnxpass.graph.scopes import scope_of, set_scope
from onnxpass.ops.shapes.facts import known

Violations = Callable[[Builder], ir.Value]
"""Builds a bool tensor, from the model's inputs, that has a true element if the rule is broken."""

_AXES_AS_INPUT = 13


def assert_before(model: ir.Model, value: ir.Value, violations: Violations, rule: str) -> None:
    """Make the model fail if the rule is broken, before any node consumes the elements of `value`.

    `value` is a numeric input of the model, and `rule` the text that the runtime's error shows.
    """

    def checked(build: Builder) -> ir.Value:
        zero = build.op("Cast", _checked_zero(build, violations, rule), to=known(value.dtype))
        return build.op("Add", value, zero)

    intercept(model, value, checked)


def intercept(model: ir.Model, value: ir.Value, make: Callable[[Builder], ir.Value]) -> None:
    """Give the consumers of an input's elements what `make` builds, which has the input's type and shape."""
    uses = [use for use in value.uses() if use.node.op_type != "Shape"]
    made = make(builder_at_start(model))
    made.type = value.type
    made.shape = value.shape
    for consumer, index in uses:
        consumer.replace_input_with(index, made)


def assert_before_outputs(model: ir.Model, violations: Violations, rule: str) -> None:
    """Make the model fail if the rule is broken, before it gives any output. This copies each output once."""
    graph, build = model.graph, _builder(model, model.graph.append)
    zero = _checked_zero(build, violations, rule)
    for index, value in enumerate(list(graph.outputs)):
        graph.outputs[index] = checked = successor_of(value)
        value.name = build.fresh_name(f"{value.name}_unchecked")
        if opset_of(graph) < _AXES_AS_INPUT:
            stacked = build.op("Unsqueeze", value, axes=[0])
        else:
            stacked = build.op("Unsqueeze", value, build.constant([0]))
        build.op("Gather", stacked, zero, outputs=[checked])


def size_of(build: Builder, value: ir.Value, axis: int) -> ir.Value:
    """Add nodes that give the size of one axis, as a vector of one element."""
    return build.op("Gather", build.op("Shape", value), build.constant([axis]))


def _checked_zero(build: Builder, violations: Violations, rule: str) -> ir.Value:
    """Add nodes that give the scalar 0, or fail if there is a violation."""
    flags = build.op("Cast", violations(build), to=ir.DataType.INT64)
    count = build.op("Reshape", build.op("ReduceSum", flags, keepdims=0), build.constant([1]))
    kept = build.op("Slice", build.constant([0]), count, build.constant([1]))
    check = build.node("Reshape", kept, build.constant([], ir.DataType.INT64))
    check.name = Names(node.name for node in known(check.graph)).fresh(rule)
    return check.outputs[0]


def builder_at_start(model: ir.Model) -> Builder:
    """Return a builder whose nodes go before all others, in the root module."""
    return _builder(model, model.graph[0].prepend)


def _builder(model: ir.Model, place: Callable[[ir.Node], object]) -> Builder:
    """Return a builder whose nodes get the scope of the root module."""
    graph = model.graph
    root = next((scope[:1] for node in graph if (scope := scope_of(node))), ())

    def add(node: ir.Node) -> None:
        set_scope(node, root)
        place(node)

    return Builder(Names.of_values(model), Names(node.name for node in graph)).into(add)
