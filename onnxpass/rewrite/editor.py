"""Editing one graph while keeping facts, names and dead code up to date. Each edit costs what it touches."""

import contextlib
import functools
from collections import Counter
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any

import onnx_ir as ir

from onnxpass.graph.builder import LONGEST_STEM, Builder, as_attributes, as_tensor
from onnxpass.graph.constants import tensor_key
from onnxpass.graph.dead_code import Pruner
from onnxpass.graph.inference import Inference, opset_of
from onnxpass.graph.ir_private import Rewiring, set_inputs
from onnxpass.graph.names import Names
from onnxpass.graph.purity import Purity
from onnxpass.graph.values import is_needed, is_scalar_or_sizes
from onnxpass.graph.walking import nested_graphs, nested_nodes, nested_values, root_graphs
from onnxpass.ops.shapes.facts import Fact, Operation, known, require
from onnxpass.ops.versions import is_known, schema_of, versions_of
from onnxpass.ops.well_formed import is_understood

_FIRST_OPSET_WITH_INTEGER_CONSTANTS = 9


class _NameTable:
    """The names in use under one root. Most rounds make no new ones, so they are collected on demand."""

    def __init__(self, root: ir.Graph) -> None:
        self._root = root

    @functools.cached_property
    def counts(self) -> Counter[str | None]:
        return Counter(value.name for value in set(nested_values(self._root)))

    @functools.cached_property
    def of_values(self) -> Names:
        return Names(self.counts)

    @functools.cached_property
    def of_nodes(self) -> Names:
        return Names(node.name for node in nested_nodes(self._root))


class Editor(Builder):
    """Edits a model for one round of the driver, under one *root* at a time: the main graph or a body.

    Attributes:
        opset: The standard opset of the current root.
        function: The function whose body is the current root, or None in the main graph.
        added: The nodes that were created or moved, which the driver has yet to visit.
    """

    def __init__(self, model: ir.Model, *, as_intended: bool = False) -> None:
        super().__init__(Names())
        self.model = model
        self.inference = Inference(model, as_intended=as_intended)
        self.purity = Purity(model, reviewed=True)
        self.pruner = Pruner(lambda node: node in self.inference.written_for or self.purity.is_pure(node))
        self.rewiring = Rewiring()
        self.added: list[ir.Node] = []
        self._name_tables = {root: _NameTable(root) for root in root_graphs(model)}
        self._functions = {function.graph: function for function in model.functions.values()}
        self._stored: dict[tuple[ir.Graph, Hashable], ir.Value] = {}
        self._output_positions: dict[ir.Graph, dict[ir.Value, list[int]]] = {}
        self.enter(model.graph)

    def enter(self, root: ir.Graph) -> None:
        """Make this graph the current root."""
        self.root = root
        self.opset = opset_of(root)
        self.function = self._functions.get(root)

    @contextlib.contextmanager
    def at(self, node: ir.Node) -> Iterator[None]:
        """Put new nodes before this node for the length of the block, under whatever root it is."""
        root, position, added = self.root, (self._place, self.origin), self.added
        self.enter(self._roots[known(node.graph)])
        self.before(node)
        self.added = added if self.root is root else []
        try:
            yield
        finally:
            self.enter(root)
            self.into(*position)
            self.added = added

    @functools.cached_property
    def _roots(self) -> dict[ir.Graph, ir.Graph]:
        return {graph: root for root in self._name_tables for graph in nested_graphs(root)}

    def finish(self) -> None:
        """Complete the pending edits, so that the graphs are plain onnx-ir again."""
        self.rewiring.finish()
        self.pruner.finish()

    def fact(self, value: ir.Value) -> Fact:
        """Return what holds of a value on every run and, in a function's body, in every call."""
        return self.inference.fact(value)

    def understands(self, node: ir.Node) -> bool:
        """Whether the node is a well-formed standard op of a reviewed version."""
        return self.inference.understands(node, self.opset)

    def made_by(self, value: ir.Value | None, *op_types: str) -> ir.Node | None:
        """Return the value's producer if it is one of these standard ops in a known version, else None."""
        node = None if value is None else value.producer()
        return node if node is not None and node.op_type in op_types and self.understands(node) else None

    def operation(self, node: ir.Node) -> Operation:
        return self.inference.operation(node, self.opset)

    def is_name_unique(self, value: ir.Value) -> bool:
        """Whether only this value has its name under the root. Sibling subgraphs may reuse a name."""
        return self._name_tables[self.root].counts[value.name] <= 1

    def fresh_name(self, wanted: str) -> str:
        return self._name_tables[self.root].of_values.fresh(wanted)

    def fresh_node_name(self, wanted: str) -> str:
        return self._name_tables[self.root].of_nodes.fresh(wanted)

    def _add(self, node: ir.Node) -> None:
        if not self.opset:  # So far it held nothing but calls.
            self.opset = self.root.opset_imports[""] = max(map(opset_of, self._name_tables))
        if node.domain:
            imported = self.model.opset_imports.setdefault(node.domain, 1)
            self.root.opset_imports.setdefault(node.domain, imported)
        elif not is_understood(node, self.opset):
            newer = (v for v in versions_of(node.op_type) if v > self.opset and is_understood(node, v))
            if version := next(newer, None):
                self.inference.written_for[node] = version
        node.name = self.fresh_node_name(((self.origin and self.origin.name) or node.op_type)[:LONGEST_STEM])
        self._place(node)
        self.added.append(node)
        self.inference.visit(node, self.opset)

    def change(
        self,
        node: ir.Node,
        op_type: str,
        inputs: Sequence[ir.Value | None],
        attributes: Mapping[str, Any] | None = None,
    ) -> bool:
        """Give the node another op and inputs, and return True. Without `attributes`, it keeps its own."""
        require(
            op_type == node.op_type or is_known(op_type, self.opset) or not schema_of(op_type, self.opset)
        )
        old = node.inputs
        node.op_type = op_type
        set_inputs(node, inputs)
        if attributes is not None:
            settings = as_attributes(dict(attributes))
            node.attributes.clear()
            node.attributes.update({attribute.name: attribute for attribute in settings})
        self.pruner.release(old)
        return True

    def constant(self, data: Any, dtype: ir.DataType | None = None, name: str | None = None) -> ir.Value:
        """Return a value that holds a number, a list, an array or a tensor. Equal literals share one."""
        tensor = as_tensor(data, dtype)
        require(self.root is self.model.graph or self._fits_a_constant_node(tensor.dtype))
        key = (self.root, tensor_key(tensor) if is_scalar_or_sizes(tensor) else id(tensor))
        if key not in self._stored or not self.pruner.is_alive(self._stored[key]):
            stem = self.origin.outputs[0].name if self.origin else None
            self._stored[key] = self._store(self.root, tensor, self.fresh_name(name or f"{stem}_constant"))
        return self._stored[key]

    def set_constant(self, value: ir.Value, tensor: ir.TensorProtocol) -> None:
        """Give an initializer or a Constant's output other content."""
        if (node := value.producer()) is None:
            value.const_value = tensor
        else:
            node.attributes.clear()
            node.attributes["value"] = ir.AttrTensor("value", tensor)
        self.inference.assume(value, self.fact(value)._replace(tensor=tensor))

    def offer_initializer(self, value: ir.Value) -> None:
        """Let `constant` reuse this literal of the main graph."""
        self._stored.setdefault((self.model.graph, tensor_key(known(value.const_value))), value)

    def can_store(self, node: ir.Node, dtype: ir.DataType | None) -> bool:
        """Whether a constant of this type can stand in for the node or its operands."""
        main = self.model.graph
        is_initializer = node.graph is main or (
            self.root is main and not any(v.is_graph_output() for v in node.outputs)
        )
        return is_initializer or self._fits_a_constant_node(dtype)

    def _fits_a_constant_node(self, dtype: ir.DataType | None) -> bool:
        holds_only_floats = 0 < self.opset < _FIRST_OPSET_WITH_INTEGER_CONSTANTS
        return not holds_only_floats or bool(dtype and dtype.is_floating_point())

    def _store(self, graph: ir.Graph, tensor: ir.TensorProtocol, name: str) -> ir.Value:
        """Store a tensor as an initializer of the main graph, or as a Constant at the top of another."""
        value = ir.Value(name=name, type=ir.TensorType(tensor.dtype), shape=ir.Shape(tensor.shape.numpy()))
        if graph is self.model.graph:
            value.const_value = tensor
            if tensor.name is None:  # What is derived from it is named after it.
                tensor.name = name
            graph.initializers[name] = value
        else:
            position = self._place, self.origin
            self.into(graph[0].prepend, self.origin).node("Constant", value=tensor, outputs=[value])
            self.into(*position)
        return value

    def replace_by_constants(
        self, node: ir.Node, tensors: Sequence[ir.TensorProtocol], names: Sequence[str]
    ) -> bool:
        """Replace the node's outputs by these tensors, remove the node, and return True."""
        graph = known(node.graph)
        for old, tensor, name in zip(node.outputs, tensors, names, strict=True):
            if old.is_graph_output():
                new = self._store(graph, tensor, old.name or name)
                self._take_output(graph, old, new)
                self.rewiring.redirect(old, new)
            elif is_needed(old):
                self.rewiring.redirect(old, self.constant(tensor, name=name))
        self.pruner.remove(node)
        return True

    def replace_node(self, node: ir.Node, values: Sequence[ir.Value]) -> bool:
        """Replace the node's outputs by `values`. Return False if it is an Identity that must stay."""
        for old, new in zip(node.outputs, values, strict=False):
            if (
                node.op_type == "Identity"
                and old.is_graph_output()
                and not _can_be_output(new, known(node.graph))
            ):
                return False
            self.replace_value(old, new)
        self.pruner.remove(node)
        return True

    def replace_value(self, old: ir.Value, new: ir.Value) -> None:
        """Redirect all uses of `old` to `new`, which takes its name if it is an output of its graph."""
        graph = known(old.graph)
        if old.is_graph_output():
            if not _can_be_output(new, graph):
                new = self.op("Identity", new, outputs=[ir.Value(name=old.name)])
            self._take_output(graph, old, new)
        elif new.type is None or (new.shape is None and new.producer() is not None):
            new.type, new.shape = new.type or old.type, old.shape
        self.rewiring.redirect(old, new)

    def _take_output(self, graph: ir.Graph, old: ir.Value, new: ir.Value) -> None:
        """Put `new` in the place of `old` among the graph's outputs, with its name and type."""
        if graph not in self._output_positions:
            positions = self._output_positions[graph] = {}
            for position, output in enumerate(graph.outputs):
                positions.setdefault(output, []).append(position)
        new.name, new.doc_string = old.name, old.doc_string
        new.type = old.type or new.type
        new.shape = new.shape if old.shape is None else old.shape
        new.metadata_props.update(old.metadata_props)
        self._output_positions[graph][new] = self._output_positions[graph].pop(old)
        for position in self._output_positions[graph][new]:
            graph.outputs[position] = new


def _can_be_output(value: ir.Value, graph: ir.Graph) -> bool:
    return value.producer() is not None and value.graph is graph and not value.is_graph_output()
