"""Building the one body of a group, and the attributes that each call passes to it."""

from collections.abc import Hashable, Mapping, Sequence

import numpy as np
import onnx_ir as ir

from onnxpass.graph.builder import Builder
from onnxpass.graph.constants import tensor_key
from onnxpass.graph.copying import Copier
from onnxpass.graph.editing import generalize
from onnxpass.graph.fingerprints import attribute_key, values_made_by
from onnxpass.graph.ir_private import set_inputs
from onnxpass.graph.names import Names
from onnxpass.graph.roles import Role, Roles
from onnxpass.graph.scopes import FX_NODE, SCOPE_KEYS, relative_scope, scope_of, set_scope
from onnxpass.graph.walking import graphs_in, operands
from onnxpass.outlining import naming
from onnxpass.outlining.share import Column, Group, Row

# These name the first instance's path and parameters, which would be false for the others.
_ABOUT_ONE_INSTANCE = (*SCOPE_KEYS, FX_NODE)
_FIRST_OPSET_WITH_SHORTHANDS = 12


class Body(Copier):
    """The graph of a group's function.

    Attributes:
        inputs: What each call passes, in order.
        parameters: For each attribute of the function, what each call sets it to.
    """

    def __init__(
        self,
        group: Group,
        outputs: Sequence[Column],
        roles: Roles,
        functions: Mapping[ir.OperatorIdentifier, ir.Function],
        names: Names,
        opset: int,
    ) -> None:
        super().__init__()
        self._group = group
        self._region = group.template.region
        self._roles = roles
        self._names = names
        self._node_names = Names()
        self._opset = opset
        self._nodes: list[ir.Node] = []
        self._values: dict[Column, ir.Value] = {}
        self._constants: dict[Hashable, ir.Value] = {}
        self._parameter_names: dict[Hashable, str] = {}

        signatures = [i.region.signature for i in group.instances if i.region.signature is not None]
        recorded = signatures[0].attributes if signatures else {}
        self.parameters = {name: [s.attributes[name] for s in signatures] for name in recorded}
        self._attribute_names = Names(recorded)

        wanted = list(zip(signatures[0].arguments, group.arguments, strict=True)) if signatures else []
        for column in sorted(group.slots, key=self._role_of):
            name = naming.input_name(
                column, self._role_of(column), group.slots[column], self._region, functions
            )
            wanted.append((name, column))
        self.inputs = [column for _, column in wanted]
        formals = [self._add_input(name, column) for name, column in wanted]
        for row in group.rows:
            self._add_row(row)
        results: list[ir.Value] = []
        for column in outputs:
            results.append(self._add_output(column, results))
        self.graph = ir.Graph(formals, results, nodes=self._nodes)

    def name_for(self, value: ir.Value) -> str:
        node = value.producer()
        return self._names.fresh(
            naming.node_name(node, self._region).lower() if node else value.name or "value"
        )

    def annotate(self, copy: ir.Node, node: ir.Node) -> None:
        copy.name = self._node_names.fresh(naming.node_name(node, self._region))
        copy.metadata_props.update(
            {k: v for k, v in node.metadata_props.items() if k not in _ABOUT_ONE_INSTANCE}
        )
        set_scope(copy, relative_scope(scope_of(node), self._region.scope))

    def _role_of(self, column: Column) -> Role:
        return min(map(self._roles.of, column))

    def _add_input(self, name: str, column: Column) -> ir.Value:
        """Create the function's input for a column. With `share=shapes` it gets their common static shape."""
        formal = ir.Value(name=self._names.fresh(name))
        generalize(formal, column)
        wiring = self._group.wiring
        if wiring.strictness == "shapes" and formal.shape is None:
            dtypes = {self._roles.inference.fact(value).dtype for value in column}
            shapes = set(map(wiring.static_shape, column))
            dtype = dtypes.pop() if len(dtypes) == 1 else None
            dims = shapes.pop() if len(shapes) == 1 else None
            if dtype and dims is not None:
                formal.type = ir.TensorType(dtype)
                formal.shape = ir.Shape(dims)
        self._values.setdefault(column, formal)
        return formal

    def _add_row(self, row: Row) -> None:
        """Add the one node that stands for a row of corresponding nodes."""
        node = row[0]
        resolved = [
            None if column is None else self._value_of(column, node, index)
            for index, column in enumerate(self._group.operands_of(row))
        ]
        # One value of the first instance may stand in two columns, so the inputs are set again by position.
        self.copies = {old: new for old, new in zip(operands(node), resolved, strict=True) if old is not None}
        copy = self.copy_node(node, self._references(row))
        inputs = tuple(resolved[: len(node.inputs)])
        if copy.inputs != inputs:
            set_inputs(copy, inputs)
        for target, *values in zip(values_made_by(copy), *map(values_made_by, row), strict=True):
            generalize(target, values)
        self._values.update(zip(zip(*(n.outputs for n in row), strict=True), copy.outputs, strict=True))
        self._nodes.append(copy)

    def _references(self, row: Row) -> dict[str, ir.Attr]:
        """Return references for the attributes that differ in a row, or that an outer function supplies."""
        references = {}
        for name, attribute in row[0].attributes.items():
            if not graphs_in(attribute):
                settings = [node.attributes[name] for node in row]
                if attribute.is_ref() or len({attribute_key(setting) for setting in settings}) > 1:
                    wanted = naming.attribute_name(row[0], self._region, name)
                    references[name] = self._refer(name, settings, wanted)
        return references

    def _refer(self, name: str, settings: list[ir.Attr], wanted: str) -> ir.Attr:
        """Return a reference to the function's attribute that has these settings, adding it if it is new."""
        key = tuple(map(attribute_key, settings))
        if key not in self._parameter_names:
            self._parameter_names[key] = self._attribute_names.fresh(wanted)
            self.parameters[self._parameter_names[key]] = settings
        return ir.RefAttr(name, self._parameter_names[key], settings[0].type)

    def _value_of(self, column: Column, consumer: ir.Node | None, index: int) -> ir.Value:
        """Return the body's value for a column. A column of literals becomes a Constant on first use."""
        if column in self._values:
            return self._values[column]
        tensors = [self._group.wiring.literals[value] for value in column]
        key = tuple(map(tensor_key, tensors))
        if key not in self._constants:
            wanted = "value"
            if consumer is not None:
                wanted = naming.attribute_name(consumer, self._region, naming.operand_name(consumer, index))
            if len(set(key)) == 1:
                attribute = ir.AttrTensor("value", _in_memory(tensors[0]))
            else:
                settings = _as_attributes(tensors, shorthand=self._opset >= _FIRST_OPSET_WITH_SHORTHANDS)
                attribute = self._refer(settings[0].name, settings, wanted)
            self._constants[key] = self._add_node("Constant", [], [attribute], wanted)
            shapes = [
                ir.Value(type=ir.TensorType(tensor.dtype), shape=ir.Shape(tensor.shape.numpy()))
                for tensor in tensors
            ]
            generalize(self._constants[key], shapes)
        self._values[column] = self._constants[key]
        return self._constants[key]

    def _add_output(self, column: Column, earlier: Sequence[ir.Value]) -> ir.Value:
        value = self._value_of(column, None, 0)
        if value.producer() is None or value in earlier:  # onnxruntime accepts neither as an output.
            value = self._add_node("Identity", [value], [], "output")
            generalize(value, column)
        else:
            value.name = self._names.fresh("output")
        return value

    def _add_node(
        self, op_type: str, inputs: list[ir.Value], attributes: list[ir.Attr], name: str
    ) -> ir.Value:
        builder = Builder(self._names).into(self._nodes.append)
        node = builder.node(op_type, *inputs, outputs=[name], **{a.name: a for a in attributes})
        node.name = self._node_names.fresh(op_type)
        set_scope(node, relative_scope((), self._region.scope))
        return node.outputs[0]


def _in_memory(tensor: ir.TensorProtocol) -> ir.Tensor:  # type: ignore[type-arg]
    return ir.Tensor(np.array(tensor.numpy()), tensor.dtype)


def _as_attributes(tensors: Sequence[ir.TensorProtocol], *, shorthand: bool) -> list[ir.Attr]:
    """Return a Constant's attribute for each tensor: a number or a list where possible, for plugins' sake."""
    forms = {(tensor.dtype, len(tensor.shape)) for tensor in tensors}
    if shorthand and all(tensor.size for tensor in tensors):
        if forms == {(ir.DataType.INT64, 0)}:
            return [ir.AttrInt64("value_int", tensor.numpy().item()) for tensor in tensors]
        if forms == {(ir.DataType.INT64, 1)}:
            return [ir.AttrInt64s("value_ints", tensor.numpy().tolist()) for tensor in tensors]
        if forms == {(ir.DataType.FLOAT, 0)} and not any(np.isnan(tensor.numpy()) for tensor in tensors):
            return [ir.AttrFloat32("value_float", tensor.numpy().item()) for tensor in tensors]
    return [ir.AttrTensor("value", _in_memory(tensor)) for tensor in tensors]
