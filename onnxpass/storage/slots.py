"""Finding every place in a model that holds a tensor, in onnx-ir and in protobuf."""

import dataclasses
from collections.abc import Iterator
from typing import NamedTuple

import onnx
import onnx_ir as ir
from onnx import AttributeProto

from onnxpass.graph.constants import is_constant_node
from onnxpass.graph.walking import graphs_in, root_graphs

_TENSOR = ir.AttributeType.TENSOR
_TENSORS = ir.AttributeType.TENSORS
_PLAIN_KINDS = frozenset(
    getattr(AttributeProto, kind) for kind in ("INT", "INTS", "FLOAT", "FLOATS", "STRING", "STRINGS")
)


@dataclasses.dataclass(slots=True)
class InitializerSlot:
    """An initializer's tensor. `put` replaces it, and `restore` puts the first one back."""

    tensor: ir.TensorProtocol
    name: str
    value: ir.Value
    is_constant = True

    def put(self, tensor: ir.TensorProtocol) -> None:
        self.value.const_value = tensor

    def restore(self) -> None:
        self.put(self.tensor)


@dataclasses.dataclass(slots=True)
class AttributeSlot:
    """A tensor in the attribute `table[key]`, at `index` if that is a list. Used like an InitializerSlot."""

    tensor: ir.TensorProtocol
    name: str
    is_constant: bool
    table: dict[str, ir.Attr]
    key: str
    original: ir.Attr
    index: int

    def put(self, tensor: ir.TensorProtocol) -> None:
        old = self.table[self.key]
        held = (
            tensor
            if old.type is _TENSOR
            else (*old.value[: self.index], tensor, *old.value[self.index + 1 :])
        )
        self.table[self.key] = ir.Attr(old.name, old.type, held, doc_string=old.doc_string)

    def restore(self) -> None:
        self.table[self.key] = self.original


# `is_constant` is true of an initializer and of a Constant's value, which runtimes can read from a data file.
Slot = InitializerSlot | AttributeSlot


def tensor_slots(model: ir.Model) -> list[Slot]:
    """Return a slot for every tensor in the model's initializers and attributes, in all graphs."""
    slots: list[Slot] = []
    graphs = root_graphs(model)
    for function in model.functions.values():
        _add_attributes(function.attributes.data, None, slots, graphs)
    for graph in graphs:
        for name, value in graph.initializers.items():
            if value.const_value is not None:
                slots.append(InitializerSlot(value.const_value, name, value))
        for node in graph:
            if table := node.attributes.data:
                _add_attributes(table, node, slots, graphs)
    return slots


def _add_attributes(
    table: dict[str, ir.Attr], node: ir.Node | None, slots: list[Slot], graphs: list[ir.Graph]
) -> None:
    """Append the attributes' tensors to `slots`, and their subgraphs to `graphs`."""
    for key, attribute in table.items():
        if attribute.value is None:
            continue
        kind = attribute.type
        if kind is not _TENSOR and kind is not _TENSORS:
            graphs.extend(graphs_in(attribute))
            continue
        is_constant = node is not None and key == "value" and is_constant_node(node)
        name = (node.outputs[0].name if node is not None and node.outputs else None) or key
        for index, tensor in enumerate((attribute.value,) if kind is _TENSOR else attribute.value):
            slots.append(AttributeSlot(tensor, name, is_constant, table, key, attribute, index))


class ProtoParts(NamedTuple):
    """A ModelProto's graphs, and its attributes that hold more than numbers or text, each with its node."""

    graphs: list[onnx.GraphProto]
    attributes: list[tuple[onnx.NodeProto | None, AttributeProto]]

    @classmethod
    def of(cls, model: onnx.ModelProto) -> "ProtoParts":
        parts = cls([model.graph], [])
        for function in model.functions:
            for attribute in function.attribute_proto:
                parts._add(None, attribute)
            parts._visit(function)
        for graph in parts.graphs:
            parts._visit(graph)
        return parts

    def tensors(self) -> Iterator[tuple[onnx.TensorProto, onnx.NodeProto | None]]:
        """Yield each dense tensor, with the node whose attribute it is, or None."""
        for graph in self.graphs:
            for tensor in graph.initializer:
                yield tensor, None
        for node, attribute in self.attributes:
            for tensor in (attribute.t,) if attribute.HasField("t") else attribute.tensors:
                yield tensor, node

    def _visit(self, graph: onnx.GraphProto | onnx.FunctionProto) -> None:
        for node in graph.node:
            for attribute in node.attribute[:]:
                if attribute.type not in _PLAIN_KINDS:
                    self._add(node, attribute)

    def _add(self, node: onnx.NodeProto | None, attribute: AttributeProto) -> None:
        self.attributes.append((node, attribute))
        self.graphs.extend(graph_protos_in(attribute))


def graph_protos_in(attribute: AttributeProto) -> list[onnx.GraphProto]:
    return [attribute.g] if attribute.HasField("g") else attribute.graphs[:]


def is_constant_proto(node: onnx.NodeProto | None) -> bool:
    return node is not None and node.op_type == "Constant" and node.domain in ("", "ai.onnx")
