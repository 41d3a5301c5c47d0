"""The edits that a step may make. Each costs no more than what it touches."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxpass.analysis.constants import tensor_key
from onnxpass.analysis.graphs import captures, subgraphs
from onnxpass.analysis.scopes import inherit_origin
from onnxpass.analysis.shapes.facts import Operation, UnknownError, known, require
from onnxpass.analysis.shapes.inference import Inference, opset_of
from onnxpass.analysis.versions import is_known
from onnxpass.framework.rewiring import Rewiring, set_inputs
from onnxpass.rewrite.names import NameTable
from onnxpass.rewrite.editing import detach
from onnxpass.rewrite.purity import ReviewedPurity
from onnxpass.rewrite.values import is_needed, is_scalar_or_sizes

_FIRST_OPSET_WITH_INTEGER_CONSTANTS = 9


class Rewriter:
    """One round's view of a model. Only the node being visited may be changed in place."""

    def __init__(self, model: ir.Model) -> None:
        self.model = model
        self.inference = Inference(model)
        self.purity = ReviewedPurity(model)
        self.rewiring = Rewiring()
        self.fact = self.inference.fact
        # Nodes that were made or moved, and wait for their visit.
        self.added: list[ir.Node] = []
        # Removing one node from a graph costs as much as removing many, so they leave together.
        self.removed: dict[ir.Node, None] = {}
        self._name_tables: dict[ir.Graph, NameTable] = {}
        self._literals: dict[tuple[ir.Graph, Hashable], ir.Value] = {}
        self._output_positions: dict[ir.Graph, dict[ir.Value, list[int]]] = {}
        # For a node with several outputs, the one that was last found to be needed.
        self._needed_at: dict[ir.Node, int] = {}
        self.enter(model.graph)

    def enter(self, root: ir.Graph) -> None:
        """Start on the main graph or a function's body."""
        self.root, self.opset = root, opset_of(root)
        if root not in self._name_tables:
            self._name_tables[root] = NameTable(root)
        self._names = self._name_tables[root]

    def finish(self) -> None:
        self.rewiring.finish()
        by_graph: dict[ir.Graph, list[ir.Node]] = {}
        for node in self.removed:
            by_graph.setdefault(known(node.graph), []).append(node)
        for graph, nodes in by_graph.items():
            graph.remove(nodes)
        self.removed.clear()

    def understands(self, node: ir.Node) -> bool:
        """Whether the node is a well-formed standard op of a reviewed version. No rule sees any other."""
        return self.inference.understands(node, self.opset)

    def made_by(self, value: ir.Value | None, *op_types: str) -> ir.Node | None:
        """The node that makes `value`, if it is one of these ops and is understood."""
        node = None if value is None else value.producer()
        return node if node is not None and node.op_type in op_types and self.understands(node) else None

    def operation(self, node: ir.Node) -> Operation:
        return self.inference.operation(node, self.opset)

    def is_alive(self, value: ir.Value) -> bool:
        node = value.producer()
        if node is None:
            return value.graph is not None
        return node.graph is not None and node not in self.removed

    def is_name_unique(self, value: ir.Value) -> bool:
        """Sibling subgraphs may reuse a name, which then cannot move outwards."""
        return self._names.counts[value.name] <= 1

    def fresh_name(self, wanted: str) -> str:
        return self._names.of_values.fresh(wanted)

    def fresh_node_name(self, wanted: str) -> str:
        return self._names.of_nodes.fresh(wanted)

    def insert(
        self,
        before: ir.Node,
        op_type: str,
        inputs: Sequence[ir.Value | None],
        attributes: Iterable[ir.Attr] = (),
        *,
        names: Sequence[str],
        origin: ir.Node | None = None,
    ) -> Sequence[ir.Value]:
        """Add a node, which stands for `origin` or else for the node that it precedes."""
        if not self.opset:  # So far it held nothing but calls.
            imported = (opset_of(function.graph) for function in self.model.functions.values())
            self.opset = self.root.opset_imports[""] = opset_of(self.model.graph) or max(imported, default=0)
        origin = origin or before
        outputs = [ir.Value(name=name) for name in names]
        name = self.fresh_node_name(origin.name or op_type)
        node = ir.Node("", op_type, inputs, attributes, outputs=outputs, name=name)
        inherit_origin(node, origin)
        before.prepend(node)
        self.added.append(node)
        return outputs

    def change(
        self,
        node: ir.Node,
        op_type: str,
        inputs: Sequence[ir.Value | None],
        attributes: Mapping[str, Any] | None = None,
    ) -> bool:
        """Compute the node's outputs another way. Without `attributes`, it keeps its own."""
        require(op_type == node.op_type or is_known(op_type, self.opset))
        old = node.inputs
        node.op_type = op_type
        set_inputs(node, inputs)
        if attributes is not None:
            node.attributes.clear()
            node.attributes.update({a.name: a for a in ir.convenience.convert_attributes(attributes)})
        self.release(old)
        return True

    def constant(self, reader: ir.Node, tensor: ir.TensorProtocol, name: str) -> ir.Value:
        """A value that holds `tensor` and that `reader` can see. Equal literals are stored once."""
        key = (self._home(reader), tensor_key(tensor)) if is_scalar_or_sizes(tensor) else None
        if key and (value := self._literals.get(key)) is not None and self.is_alive(value):
            return value
        value = self.own_constant(reader, tensor, name)
        if key:
            self._literals[key] = value
        return value

    def own_constant(self, reader: ir.Node, tensor: ir.TensorProtocol, name: str) -> ir.Value:
        return self._store(self._home(reader), reader, tensor, self.fresh_name(name))

    def _home(self, reader: ir.Node) -> ir.Graph:
        """Constants are initializers of the main graph. A body has none, and holds them as nodes."""
        return self.root if self.root is self.model.graph else known(reader.graph)

    def can_store(self, node: ir.Node, dtype: ir.DataType | None) -> bool:
        """Whether a constant of this type can stand in for the node or its operands."""
        if self.opset >= _FIRST_OPSET_WITH_INTEGER_CONSTANTS or (dtype and dtype.is_floating_point()):
            return True
        main = self.model.graph
        return node.graph is main or (
            self.root is main and not any(v.is_graph_output() for v in node.outputs)
        )

    def integers(self, reader: ir.Node, numbers: Sequence[int], role: str) -> ir.Value:
        if not self.can_store(reader, ir.DataType.INT64):
            raise UnknownError
        tensor = ir.Tensor(np.array(numbers, np.int64))
        return self.constant(reader, tensor, f"{reader.outputs[0].name}_{role}")

    def share_literal(self, value: ir.Value) -> ir.Value:
        """The first value in this graph that holds the same literal, which may be `value`."""
        key = (known(value.graph), tensor_key(known(self.fact(value).tensor)))
        if key not in self._literals or not self.is_alive(self._literals[key]):
            self._literals[key] = value
        return self._literals[key]

    def _store(self, graph: ir.Graph, reader: ir.Node, tensor: ir.TensorProtocol, name: str) -> ir.Value:
        if graph is self.model.graph:
            value = ir.Value(name=name, const_value=tensor)
            graph.initializers[name] = value
        else:
            (value,) = self.insert(reader, "Constant", (), [ir.AttrTensor("value", tensor)], names=[name])
        value.type, value.shape = ir.TensorType(tensor.dtype), ir.Shape(tensor.shape.numpy())
        return value

    def replace_by_constants(
        self, node: ir.Node, tensors: Sequence[ir.TensorProtocol], names: Sequence[str]
    ) -> bool:
        graph = known(node.graph)
        for old, tensor, name in zip(node.outputs, tensors, names, strict=True):
            if old.is_graph_output():
                new = self._store(graph, node, tensor, old.name or name)
                self._take_output(graph, old, new)
                self.rewiring.redirect(old, new)
            elif is_needed(old):
                self.rewiring.redirect(old, self.constant(node, tensor, name))
        self.remove(node)
        return True

    def replace(self, node: ir.Node, values: Sequence[ir.Value]) -> bool:
        """Let the readers of the node read `values`. False if the node is an Identity that must stay."""
        graph = known(node.graph)
        for old, new in zip(node.outputs, values, strict=False):
            if old.is_graph_output():
                if new.producer() is None or new.graph is not graph or new.is_graph_output():
                    if node.op_type == "Identity":
                        return False
                    (new,) = self.insert(node, "Identity", [new], names=[old.name or ""])
                self._take_output(graph, old, new)
            elif new.type is None or (new.shape is None and new.producer() is not None):
                new.type, new.shape = new.type or old.type, old.shape
            self.rewiring.redirect(old, new)
        self.remove(node)
        return True

    def _take_output(self, graph: ir.Graph, old: ir.Value, new: ir.Value) -> None:
        if graph not in self._output_positions:
            positions = self._output_positions[graph] = {}
            for position, output in enumerate(graph.outputs):
                positions.setdefault(output, []).append(position)
        new.name, new.doc_string = old.name, old.doc_string
        new.type, new.shape = old.type or new.type, new.shape if old.shape is None else old.shape
        new.metadata_props.update(old.metadata_props)
        self._output_positions[graph][new] = self._output_positions[graph].pop(old)
        for position in self._output_positions[graph][new]:
            graph.outputs[position] = new

    def remove(self, node: ir.Node) -> None:
        self.release(self._unlink(node))

    def release(self, values: Iterable[ir.Value | None]) -> None:
        """Remove those of the values that nothing reads any more, and in turn what only they needed."""
        pending = list(values)
        while pending:
            value = pending.pop()
            if value is None or is_needed(value) or value.is_graph_input() or not self.is_alive(value):
                continue
            if (node := value.producer()) is None:
                del known(value.graph).initializers[value.name or ""]
                self.inference.forget(value)
            elif self.is_dead(node):
                pending.extend(self._unlink(node))

    def is_dead(self, node: ir.Node) -> bool:
        outputs = node.outputs
        if len(outputs) == 1:
            return not is_needed(outputs[0]) and self.purity.is_pure(node)
        # The search goes on where it stopped, or a Split that loses its readers in turn would be quadratic.
        start = self._needed_at.get(node, 0)
        for index in range(start - len(outputs), start):
            if is_needed(outputs[index]):
                self._needed_at[node] = index % len(outputs)
                return False
        return self.purity.is_pure(node)

    def _unlink(self, node: ir.Node) -> Sequence[ir.Value | None]:
        read = (*node.inputs, *captures(node)) if subgraphs(node) else node.inputs
        self.removed[node] = None
        detach([node])
        return read
