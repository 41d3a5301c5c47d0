"""Turning the attributes that differ between calls into inputs, which a loop can vary."""

import onnx_ir as ir

from onnxpass.graph.builder import Builder
from onnxpass.graph.calls import calls_by_function, references_of, setting
from onnxpass.graph.constants import attribute_tensor
from onnxpass.graph.ir_private import set_inputs
from onnxpass.graph.names import Names
from onnxpass.graph.walking import callees_first, is_pinned, nested_nodes
from onnxpass.ops.shapes.facts import known

_CONSTANT_ATTRIBUTES = {
    ir.AttributeType.TENSOR: "value",
    ir.AttributeType.FLOAT: "value_float",
    ir.AttributeType.FLOATS: "value_floats",
    ir.AttributeType.INT: "value_int",
    ir.AttributeType.INTS: "value_ints",
}


def tensor_of(attribute: ir.Attr) -> ir.TensorProtocol | None:
    """Return the tensor of a Constant that would hold the attribute."""
    return attribute_tensor(_CONSTANT_ATTRIBUTES.get(attribute.type, ""), attribute.value)


def settings_of(node: ir.Node, function: ir.Function | None) -> dict[str, ir.Attr]:
    """Return the node's attributes, and for a call also the defaults that it does not override."""
    declared = function.attributes.items() if function else ()
    return {name: default for name, default in declared if default.value is not None} | dict(node.attributes)


class ConstantAttributes:
    """The attributes of functions that only Constant nodes read, also through inner calls."""

    def __init__(self, model: ir.Model) -> None:
        self._model, self._calls = model, calls_by_function(model)
        self._readers: dict[tuple[ir.Function, str], list[tuple[ir.Node, ir.Attr]]] = {}
        for function in callees_first(model):
            readers: dict[str, list[tuple[ir.Node, ir.Attr]]] = {name: [] for name in function.attributes}
            for node in nested_nodes(function.graph):
                for reference in references_of(node):
                    readers.setdefault(known(reference.ref_attr_name), []).append((node, reference))
            for name, found in readers.items():
                if self._is_free(function, name) and all(self._takes_a_tensor(*reader) for reader in found):
                    self._readers[function, name] = found

    def __contains__(self, key: tuple[ir.Function, str]) -> bool:
        return key in self._readers

    def promote(self, function: ir.Function, name: str) -> None:
        """Replace the attribute by a last input, in the body and in every call."""
        if (readers := self._readers.pop((function, name), None)) is None:
            return
        for node, reference in readers:
            if (callee := self._model.functions.get(node.op_identifier())) is not None:
                self.promote(callee, reference.name)
        formal = ir.Value(name=Names.of_values(self._model).fresh(name))
        for node in [node for node in nested_nodes(function.graph) if _refers_to(node, name)]:
            node.op_type = "Identity"
            node.attributes.clear()
            set_inputs(node, [formal])
        build = Builder(Names.of_values(self._model), Names(node.name for node in self._model.graph))
        for call in self._calls[function]:
            given = known(setting(call, function, name))
            constant = build.before(call).op("Constant", **{_CONSTANT_ATTRIBUTES[given.type]: given})
            padding = [None] * (len(function.inputs) - len(call.inputs))
            set_inputs(call, [*call.inputs, *padding, constant])
            call.attributes.pop(name, None)
        function.inputs.append(formal)
        function.attributes.pop(name, None)

    def _is_free(self, function: ir.Function, name: str) -> bool:
        """Whether the signature may change, and every call gives the attribute a form that a Constant has."""
        settings = [setting(call, function, name) for call in self._calls[function]]
        has_default = name in function.attributes and function.attributes[name].value is not None
        return not is_pinned(function) and all(
            given is not None and given.type in _CONSTANT_ATTRIBUTES and not (given.is_ref() and has_default)
            for given in settings
        )

    def _takes_a_tensor(self, node: ir.Node, reference: ir.Attr) -> bool:
        callee = self._model.functions.get(node.op_identifier())
        if callee is not None:
            return (callee, reference.name) in self._readers
        return node.op_type == "Constant" and not node.domain


def _refers_to(node: ir.Node, name: str) -> bool:
    return any(reference.ref_attr_name == name for reference in references_of(node))
