"""Copying some nodes of the main graph into a model of their own.

What they read from outside becomes an input, except weights and size arithmetic, which come along. A size
that was read from a tensor outside is read from an input that surely has an axis of that size:

    n = Shape(ids)[0]; y = Reshape(h, [n, -1])     becomes     n = Shape(h)[0]; y = Reshape(h, [n, -1])
"""

from collections.abc import Iterable, Sequence

import onnx_ir as ir

from onnxpass.errors import InputError
from onnxpass.graph.builder import Builder, as_tensor
from onnxpass.graph.names import Names
from onnxpass.graph.roles import Role, Roles
from onnxpass.graph.state import record_state, recorded_state
from onnxpass.graph.submodel import SubmodelBuilder
from onnxpass.graph.walking import dependency_order, operands
from onnxpass.ops.shapes.dims import Dim
from onnxpass.ops.shapes.facts import known


def as_model(
    model: ir.Model,
    nodes: Sequence[ir.Node],
    results: Sequence[ir.Value],
    roles: Roles,
    *,
    name: str = "main",
    given: Sequence[ir.Value] = (),
) -> ir.Model:
    """Return a model of these nodes whose outputs are `results`. The `given` values become inputs."""
    part = _Cutter(model, nodes, roles, given).cut(results, name)
    record_state(part, recorded_state(model) or ())
    return part


class _Cutter(SubmodelBuilder):
    """Copies the nodes, with the weights and the size arithmetic that they need from outside."""

    def __init__(
        self, model: ir.Model, nodes: Sequence[ir.Node], roles: Roles, given: Sequence[ir.Value]
    ) -> None:
        super().__init__(model)
        self._own = dict.fromkeys(nodes)
        self._given = dict.fromkeys(given)
        self._roles = roles
        self._names = Names.of_values(model)
        self._build = Builder(self._names).into(self.graph.append)
        self._read = {v for node in nodes if roles.of_node(node) is not Role.SIZE for v in node.inputs}
        # For each size, an axis of an input that surely has it.
        self._axes: dict[Dim, tuple[ir.Value, int]] = {}
        self._given_sizes = {size for value in given for size in roles.inference.fact(value).shape or ()}

    def cut(self, results: Sequence[ir.Value], name: str) -> ir.Model:
        live = set(self._ordered(results))
        order = self._ordered([*(v for node in self._own for v in node.outputs if v in live), *results])
        for value in order:
            if value in self._given or not (self._is_computed(value) or self._is_size(value)):
                self._add_given(value)
        for value in order:
            if value in self.copies:
                continue
            node = value.producer()
            if node is not None and self._is_computed(value):
                self._add_node(node)
            elif not self._read_from_inputs(value):
                self._add_given(value)
        self.graph.outputs.extend(self._typed(value) for value in results)
        return self.finish(name)

    def _ordered(self, values: Iterable[ir.Value]) -> list[ir.Value]:
        return dependency_order(values, self._needs, lambda v: InputError(f"{v.name!r} depends on itself"))

    def _is_size(self, value: ir.Value) -> bool:
        return self._roles.of(value) is Role.SIZE

    def _is_computed(self, value: ir.Value) -> bool:
        """Whether the new model computes the value. It never takes a tensor just to read its shape."""
        node = value.producer()
        if node is None or value in self._given:
            return False
        if self._roles.is_size_read(value):
            sizes = self._roles.inference.fact(value).items
            if self._given and sizes and all(isinstance(s, int) or s in self._given_sizes for s in sizes):
                return False
            source = _source_of_size(value)
            return source is not None and (source.producer() in self._own or source in self._read)
        return node in self._own or self._roles.of(value) is not Role.ACTIVATION

    def _needs(self, value: ir.Value) -> list[ir.Value]:
        node = value.producer()
        return [v for v in operands(node) if v is not None] if node and self._is_computed(value) else []

    def _add_node(self, node: ir.Node) -> None:
        """Copy the node. A result of it that is given stays an input, and the copy's result goes unused."""
        inputs = {value: self.copies[value] for value in node.outputs if value in self.copies}
        copy = self.add_node(node)
        for value in inputs:
            copy.outputs[known(value.index())].name = self._names.fresh(f"{value.name}_unread")
        self.copies.update(inputs)

    def _add_given(self, value: ir.Value) -> None:
        """Add a value that the part does not compute, as an input or an initializer."""
        is_weight = value.is_initializer() and value not in self._given
        is_input = value.is_graph_input() or not is_weight
        copy = self.add_outer_value(value, is_input=is_input, is_weight=is_weight)
        tensor = value.const_value
        if value.is_initializer() and not value.is_graph_input() and tensor is not None:
            copy.type = ir.TensorType(tensor.dtype)
            copy.shape = ir.Shape(tensor.shape.numpy())
        if is_input:
            self._typed(value)
            for axis, size in enumerate(self._roles.inference.fact(value).shape or ()):
                self._axes.setdefault(size, (copy, axis))

    def _typed(self, value: ir.Value) -> ir.Value:
        """Return the value's copy, and refuse it if it has no type."""
        copy = self.copies[value]
        if copy is None or copy.type is None:
            raise InputError(f"the type of {value.name!r}, at the cut, is unknown; add its value_info")
        return copy

    def _read_from_inputs(self, value: ir.Value) -> bool:
        """Compute a size that was read from a tensor outside, if inputs surely have axes of that size."""
        _, shape, sizes, _ = self._roles.inference.fact(value)
        if not sizes or not all(isinstance(size, int) or size in self._axes for size in sizes):
            return False
        op = self._build.op
        parts = []
        for size in sizes:
            if isinstance(size, int):
                parts.append(self._integers([size]))
            else:
                source, axis = self._axes[size]
                parts.append(op("Gather", op("Shape", source), self._integers([axis])))
        result = op("Concat", *parts, axis=0)
        if shape == ():
            result = op("Gather", result, self._integers(0))
        result.name, result.type, result.shape = value.name, value.type, value.shape
        self.copies[value] = result
        return True

    def _integers(self, numbers: int | list[int]) -> ir.Value:
        """Add the numbers as an initializer, since before opset 9 a Constant holds only floats."""
        value = ir.val(self._names.fresh("size_constant"), const_value=as_tensor(numbers))
        self.graph.register_initializer(value)
        return value


def _source_of_size(value: ir.Value) -> ir.Value | None:
    """Return the tensor that a size is read from, by Shape or Size and perhaps a Gather or Squeeze."""
    node = value.producer()
    if node is not None and node.op_type in ("Gather", "Squeeze") and node.inputs[0] is not None:
        node = node.inputs[0].producer()
    return node.inputs[0] if node else None
