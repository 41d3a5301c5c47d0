"""Undoing a failed rewrite, for less than a copy of the model would cost.

A snapshot lists the fields of every graph, node and value. Restoring empties all graphs, resets those fields
on the same objects, and fills the graphs again, so the caller's references stay valid.
"""

import contextlib
from collections.abc import Iterator, MutableMapping
from typing import Any

import onnx_ir as ir

from onnxpass.graph.ir_private import set_inputs, set_outputs
from onnxpass.graph.walking import all_graphs, all_nodes

MODEL_FIELDS = (
    "graph",
    "ir_version",
    "producer_name",
    "producer_version",
    "domain",
    "model_version",
    "doc_string",
)


@contextlib.contextmanager
def restored_on_error(model: ir.Model) -> Iterator[None]:
    """If the block raises, put the same node and value objects back as they were.

    The block may change anything but the elements of a tensor.
    """
    snapshot = _Snapshot(model)
    try:
        yield
    except BaseException:
        snapshot.restore()
        raise


def _refill(mapping: MutableMapping[Any, Any], content: dict[Any, Any]) -> None:
    mapping.clear()
    mapping.update(content)


class _Snapshot:
    """The fields of a model's objects, in plain tuples, since every pass pays for making them."""

    def __init__(self, model: ir.Model) -> None:
        self.model = model
        self.fields = {field: getattr(model, field) for field in MODEL_FIELDS}
        self.functions = dict(model.functions)
        self.signatures = [(f, f.identifier(), dict(f.attributes)) for f in model.functions.values()]
        self.graphs = [
            (g, list(g), list(g.inputs), list(g.outputs), list(g.initializers.values()))
            for g in all_graphs(model)
        ]
        self.titles = [(g, g.name, g.doc_string) for g, *_ in self.graphs]
        self.tables = [(t, dict(t)) for g, *_ in self.graphs for t in (g.opset_imports, g.metadata_props)]
        self.tables.append((model.metadata_props, dict(model.metadata_props)))
        self._record_nodes_and_values()

    def _record_nodes_and_values(self) -> None:
        self.nodes = [
            (
                n,
                n.op_identifier(),
                n.name,
                n.doc_string,
                n.inputs,
                n.outputs,
                n.attributes.data.copy(),
                n.metadata_props.copy(),
            )
            for _, nodes, *_ in self.graphs
            for n in nodes
        ]
        self.values = [
            (
                v,
                v.name,
                v.type,
                v.dtype,
                v.shape,
                v.shape and v.shape.dims,
                v.const_value,
                v.doc_string,
                v.metadata_props.copy(),
            )
            for _, nodes, inputs, _, initializers in self.graphs
            for v in (*inputs, *initializers, *(output for n in nodes for output in n.outputs))
        ]

    def restore(self) -> None:
        self._take_apart()
        self._restore_values()
        self._restore_nodes()
        self._restore_graphs()
        for function, identifier, attributes in self.signatures:
            function.domain, function.name, function.overload = identifier
            _refill(function.attributes, attributes)
        _refill(self.model.functions, self.functions)
        for field, content in self.fields.items():
            setattr(self.model, field, content)

    def _restore_values(self) -> None:
        for value, name, kind, dtype, shape, dims, tensor, doc_string, metadata in self.values:
            # A type and a shape can be changed in place.
            if kind is not None and dtype is not None and kind.dtype != dtype:
                kind.dtype = dtype
            if shape and dims and shape.dims != dims:
                shape = ir.Shape(dims)
            value.type, value.shape = kind, shape
            value.const_value = tensor
            value.name = name
            value.doc_string = doc_string
            _refill(value.metadata_props, metadata)

    def _restore_nodes(self) -> None:
        for node, identifier, name, doc_string, inputs, results, attributes, metadata in self.nodes:
            node.domain, node.op_type, node.overload = identifier
            node.name = name
            node.doc_string = doc_string
            set_inputs(node, inputs)
            set_outputs(node, results)
            _refill(node.attributes, attributes)
            _refill(node.metadata_props, metadata)

    def _restore_graphs(self) -> None:
        for graph, nodes, graph_inputs, outputs, initializers in self.graphs:
            graph.inputs.extend(graph_inputs)
            graph.initializers.update({value.name or "": value for value in initializers})
            graph.extend(nodes)
            graph.outputs.extend(outputs)
        for graph, name, doc_string in self.titles:
            graph.name, graph.doc_string = name, doc_string
        for table, content in self.tables:
            _refill(table, content)

    def _take_apart(self) -> None:
        """Empty every graph, old or new, and forget the uses that new nodes make of old values."""
        old = {node for node, *_ in self.nodes}
        consumers = {use.node for value, *_ in self.values for use in value.uses()}
        for node in (consumers | set(all_nodes(self.model))) - old:
            set_inputs(node, ())
        for graph in {*all_graphs(self.model), *(graph for graph, *_ in self.graphs)}:
            graph.outputs.clear()
            graph.inputs.clear()
            graph.initializers.clear()
            graph.remove(list(graph))
