"""Copying part of a model's main graph into a model of its own."""

import onnx_ir as ir

from onnxpass.graph.copying import Copier
from onnxpass.graph.editing import successor_of
from onnxpass.graph.walking import nested_nodes


class SubmodelBuilder(Copier):
    """Builds the sub-model, with the original names and sharing the weights' tensors.

    Add the values that cross the cut, then the nodes in order, then the outputs of `graph`.
    """

    def __init__(self, model: ir.Model, *, keeps_metadata: bool = True) -> None:
        super().__init__()
        self.graph = ir.Graph([], [], nodes=[])
        self._model = model
        self._keeps_metadata = keeps_metadata

    def add_outer_value(self, value: ir.Value, *, is_input: bool, is_weight: bool) -> ir.Value:
        """Add a value from outside the cut as an input, an initializer or both, and return its copy."""
        self.copies[value] = copy = successor_of(value)
        if is_weight:
            copy.const_value = value.const_value
            self.graph.register_initializer(copy)
        if is_input:
            self.graph.inputs.append(copy)
        return copy

    def add_node(self, node: ir.Node) -> ir.Node:
        copy = self.copy_node(node)
        self.graph.append(copy)
        return copy

    def finish(self, name: str) -> ir.Model:
        """Return the sub-model, with only the functions and opset imports that it uses."""
        model = self._model
        called: set[ir.OperatorIdentifier] = set()
        domains = {"", "ai.onnx"}
        pending = [self.graph]
        for root in pending:
            for node in nested_nodes(root):
                domains.add(node.domain)
                if (key := node.op_identifier()) in model.functions and key not in called:
                    called.add(key)
                    pending.append(model.functions[key].graph)
        self.graph.name = name
        self.graph.opset_imports.update({d: v for d, v in model.opset_imports.items() if d in domains})
        return ir.Model(
            self.graph,
            ir_version=model.ir_version,
            producer_name=model.producer_name,
            producer_version=model.producer_version,
            functions=[function for key, function in model.functions.items() if key in called],
        )

    def name_for(self, value: ir.Value) -> str:
        return value.name or ""

    def annotate(self, copy: ir.Node, node: ir.Node) -> None:
        copy.name = node.name
        if self._keeps_metadata:
            copy.metadata_props.update(node.metadata_props)
