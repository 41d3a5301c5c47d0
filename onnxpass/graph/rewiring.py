"""Changing a node's operands in time that does not depend on how many it has.

onnx-ir keeps them in a tuple, which it rebuilds for each change. For a Concat of 10,000 operands that is
quadratic, so operands are set through its private fields, here and nowhere else.
"""

from collections.abc import Iterable
from typing import Any

import onnx_ir as ir

_WIDE = 32


def set_inputs(node: ir.Node, values: Iterable[ir.Value | None]) -> None:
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


def set_outputs(node: ir.Node, values: Iterable[ir.Value]) -> None:
    """Give a node these outputs. The public API can only cut outputs off the end, and not restore one."""
    node._outputs = tuple(values)
    for index, value in enumerate(node._outputs):
        value._producer, value._index = node, index


class Rewiring:
    """Changes operands one at a time. Until `finish`, the `inputs` of a wide node are a list."""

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
        """Let the nodes that read `old` read `new`."""
        for reader, index in old.uses():
            self.set_input(reader, index, new)

    def finish(self) -> None:
        for node in self._opened:
            node._inputs = tuple(node._inputs)
        self._opened.clear()
