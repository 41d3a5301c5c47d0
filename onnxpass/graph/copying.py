"""Copying nodes from one graph into another, with their subgraphs."""

from collections.abc import Mapping

import onnx_ir as ir

from onnxpass.graph.walking import graphs_in


class Copier:
    """Copies nodes in topological order. Subclasses say how the copies differ.

    Attributes:
        copies: The copy of each value. Add the values from outside before copying a node that consumes them.
    """

    def __init__(self) -> None:
        self.copies: dict[ir.Value, ir.Value | None] = {}

    def name_for(self, value: ir.Value) -> str:
        raise NotImplementedError

    def annotate(self, copy: ir.Node, node: ir.Node) -> None:
        """Give the copy its name and metadata."""
        raise NotImplementedError

    def declaration_for(self, value: ir.Value) -> tuple[ir.TypeProtocol | None, ir.Shape | None]:
        """Return the type and the shape that the value's copy gets."""
        return value.type, value.shape

    def copy_attribute(self, attribute: ir.Attr) -> ir.Attr | None:
        """Return the attribute for a node's copy, or None to leave it out."""
        graphs = [self._copy_graph(graph) for graph in graphs_in(attribute)]
        if not graphs:
            return attribute
        is_list = attribute.type == ir.AttributeType.GRAPHS
        return ir.Attr(attribute.name, attribute.type, graphs if is_list else graphs[0])

    def copy_node(self, node: ir.Node, overrides: Mapping[str, ir.Attr] | None = None) -> ir.Node:
        """Return a copy of the node, in no graph yet. `overrides` replaces attributes by name."""
        attributes = [
            overrides[name] if overrides and name in overrides else self.copy_attribute(attribute)
            for name, attribute in node.attributes.data.items()
        ]
        copy = ir.Node(
            node.domain,
            node.op_type,
            [None if value is None else self.copies[value] for value in node.inputs],
            [attribute for attribute in attributes if attribute is not None],
            overload=node.overload,
            outputs=[self._copy_value(value) for value in node.outputs],
            doc_string=node.doc_string,
        )
        self.annotate(copy, node)
        return copy

    def _copy_value(self, value: ir.Value) -> ir.Value:
        kind, shape = self.declaration_for(value)
        self.copies[value] = copy = ir.Value(
            name=self.name_for(value) if value.name else "",
            type=kind,
            shape=None if shape is None else shape.copy(),
            const_value=value.const_value if value.is_initializer() else None,
        )
        return copy

    def _copy_graph(self, graph: ir.Graph) -> ir.Graph:
        given = {v: self._copy_value(v) for v in dict.fromkeys((*graph.inputs, *graph.initializers.values()))}
        nodes = [self.copy_node(node) for node in graph]
        return ir.Graph(
            [given[value] for value in graph.inputs],
            [copy for value in graph.outputs if (copy := self.copies[value]) is not None],
            nodes=nodes,
            initializers=[given[value] for value in graph.initializers.values()],
            name=graph.name,
            doc_string=graph.doc_string,
            metadata_props=dict(graph.metadata_props),
        )


def copy_model(model: ir.Model) -> ir.Model:
    """Return a copy that shares the model's tensors, and has its goal, origin and other `meta` entries."""
    copy = model.clone()
    copy.meta.update(model.meta)
    return copy
