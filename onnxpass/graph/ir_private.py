"""The only module that uses private members of onnx-ir. It refuses a release that lacks them.

onnx-ir copies a value's uses on each read, and a node's inputs on each change. That takes quadratic time for
an axis that every layer consumes, or for a Concat of 10,000 operands.
"""

from collections.abc import Collection, Iterable
from typing import Any

import onnx_ir as ir

from onnxpass.errors import InputError

# A node with more inputs than this is not changed through the public API.
_WIDE = 32


def uses_of(value: ir.Value) -> Collection[tuple[ir.Node, int]]:
    """Return `value.uses()` without copying them. Do not change the graph while iterating."""
    return value._uses


def set_inputs(node: ir.Node, values: Iterable[ir.Value | None]) -> None:
    """Replace all the node's inputs at once."""
    new = tuple(values)
    if node.device_configurations:  # Only the public way keeps a node's sharding in step with its operands.
        node.resize_inputs(len(new))
        for index, value in enumerate(new):
            node.replace_input_with(index, value)
        return
    for index, value in enumerate(node.inputs):
        if isinstance(value, ir.Value):
            value._remove_usage(node, index)
        elif value is not None:  # The node's constructor failed here, and recorded no further use.
            break
    node._inputs = new
    for index, value in enumerate(new):
        if value is not None:
            value._add_usage(node, index)


def append_inputs(node: ir.Node, values: Iterable[ir.Value | None]) -> None:
    """Add inputs after the node's others, without touching the uses of those."""
    for value in values:
        if value is not None:
            value._add_usage(node, len(node._inputs))
        node._inputs = (*node._inputs, value)


def set_outputs(node: ir.Node, values: Iterable[ir.Value]) -> None:
    """Replace the node's outputs. The public API can only cut outputs off the end, and not restore one."""
    node._outputs = tuple(values)
    for index, value in enumerate(node._outputs):
        value._producer, value._index = node, index


class Rewiring:
    """Changes single inputs, each in constant time. Until `finish`, a wide node's `inputs` are a list."""

    def __init__(self) -> None:
        self._opened: list[ir.Node] = []

    def set_input(self, node: ir.Node, index: int, value: ir.Value) -> None:
        if len(node.inputs) <= _WIDE or node.device_configurations:
            node.replace_input_with(index, value)
            return
        inputs: Any = node.inputs
        if not isinstance(inputs, list):
            node._inputs = inputs = list(inputs)  # type: ignore[assignment]
            self._opened.append(node)
        if inputs[index] is not None:
            inputs[index]._remove_usage(node, index)
        inputs[index] = value
        value._add_usage(node, index)

    def redirect(self, old: ir.Value, new: ir.Value) -> None:
        """Make all consumers of `old` consume `new`."""
        for consumer, index in old.uses():
            self.set_input(consumer, index, new)

    def finish(self) -> None:
        for node in self._opened:
            node._inputs = tuple(node._inputs)
        self._opened.clear()


def check_private_members() -> None:
    """Raise `InputError` unless editing a small graph through the private members has the expected effect."""
    old, new, output = ir.Value(), ir.Value(), ir.Value()
    node = ir.Node("", "Neg", [old])
    try:
        set_inputs(node, [None, new])
        set_outputs(node, [output])
        found = (node.inputs, node.outputs, output.producer(), output.index(), old.uses(), *uses_of(new))
    except (AttributeError, TypeError):
        found = None
    if found != ((None, new), (output,), node, 0, (), (node, 1)):
        raise InputError(
            f"onnx-ir {ir.__version__} has changed internals that onnxpass relies on; "
            "run `pip install 'onnx-ir>=1.2,<1.3'`"
        )


check_private_members()
