"""Creating nodes, each with fresh names, a position in its graph, and a module scope."""

from collections.abc import Callable, Sequence
from typing import Any, Self, cast

import numpy as np
import onnx_ir as ir

from onnxpass.graph.names import Names
from onnxpass.graph.scopes import inherit_origin

# A new name starts with that of the node it replaces, which is cut here so that names stop growing.
LONGEST_STEM = 120


def as_tensor(data: Any, dtype: ir.DataType | None = None) -> ir.TensorProtocol:
    """Convert numbers, a list or an array to a tensor. Python's floats become float32, its integers int64."""
    if hasattr(data, "tobytes") and hasattr(data, "name"):
        return cast(ir.TensorProtocol, data)
    array = np.asarray(data, None if dtype is None else dtype.numpy())
    is_python_float = (
        dtype is None and array.dtype == np.float64 and not isinstance(data, np.ndarray | np.generic)
    )
    return ir.Tensor(array.astype(np.float32) if is_python_float else array)


def as_attributes(settings: dict[str, Any]) -> list[ir.Attr]:
    """Convert Python values to attributes. None is left out, and an `Attr` is renamed to its key."""
    return [
        ir.Attr(name, value.type, value.value, value.ref_attr_name)
        if isinstance(value, ir.Attr)
        else ir.convenience.convert_attribute(name, value)
        for name, value in settings.items()
        if value is not None
    ]


class Builder:
    """Creates nodes at a position, which `before`, `after` or `into` sets.

    Example:
        build = Builder(Names.of_values(model)).before(node)
        doubled = build.op("Mul", node.inputs[0], build.constant(2.0))
    """

    def __init__(self, names: Names, node_names: Names | None = None) -> None:
        self._names = names
        self._node_names = node_names or Names()
        self._place: Callable[[ir.Node], object] = lambda node: None
        self.origin: ir.Node | None = None

    def fresh_name(self, wanted: str) -> str:
        return self._names.fresh(wanted)

    def before(self, node: ir.Node, origin: ir.Node | None = None) -> Self:
        """Put new nodes before this one. They get the module and source line of `origin`, or of the node."""
        return self.into(node.prepend, origin or node)

    def after(self, node: ir.Node) -> Self:
        """Put new nodes after this one, in order. They get its module and source line."""

        def place(new: ir.Node) -> None:
            nonlocal node
            node.append(new)
            node = new

        return self.into(place, node)

    def into(self, place: Callable[[ir.Node], object], origin: ir.Node | None = None) -> Self:
        """Hand each new node to `place`, such as a graph's `append`."""
        self._place = place
        self.origin = origin
        return self

    def node(
        self,
        op_type: str,
        /,
        *inputs: ir.Value | None,
        outputs: int | Sequence[str | ir.Value] = 1,
        **attributes: Any,
    ) -> ir.Node:
        """Make a node with any number of outputs.

        Args:
            op_type: A standard op, or one with its domain: `com.microsoft.FastGelu`.
            inputs: None omits an optional one.
            outputs: How many there are, or for each a name to start from, or a value to take as it is.
            attributes: Python values, tensors or `onnx_ir.Attr`s. None omits one.
        """
        for value in inputs:
            if not isinstance(value, ir.Value | None):
                raise TypeError(
                    f"the inputs of {op_type} must be values, not {type(value).__name__}; "
                    "constant(data, dtype) makes one of a number or an array"
                )
        domain, _, op_type = op_type.rpartition(".")
        wanted = [self._output_name(op_type)] * outputs if isinstance(outputs, int) else outputs
        values = [v if isinstance(v, ir.Value) else ir.Value(name=self.fresh_name(v)) for v in wanted]
        node = ir.Node(domain, op_type, inputs, as_attributes(attributes), outputs=values)
        if self.origin is not None:
            inherit_origin(node, self.origin)
        self._add(node)
        return node

    def _output_name(self, op_type: str) -> str:
        stem = self.origin.outputs[0].name if self.origin and self.origin.outputs else None
        return f"{(stem or 'value')[:LONGEST_STEM]}_{op_type.lower()}"

    def _add(self, node: ir.Node) -> None:
        node.name = self._node_names.fresh(f"node_{node.outputs[0].name}")
        self._place(node)

    def op(self, op_type: str, /, *inputs: ir.Value | None, **attributes: Any) -> ir.Value:
        """Make a node, and return its first output. The arguments are those of `node`."""
        return self.node(op_type, *inputs, **attributes).outputs[0]

    def identity(self, value: ir.Value, name: str) -> ir.Value:
        """Add an Identity of the value, with the same type and shape."""
        copy = self.op("Identity", value, outputs=[name])
        copy.type, copy.shape = value.type, value.shape
        return copy

    def constant(self, data: Any, dtype: ir.DataType | None = None, name: str | None = None) -> ir.Value:
        """Add a Constant that holds a number, a list, an array or a tensor."""
        tensor = as_tensor(data, dtype)
        value = self.op("Constant", value=tensor, outputs=[name] if name else 1)
        value.type, value.shape = ir.TensorType(tensor.dtype), ir.Shape(tensor.shape.numpy())
        return value
