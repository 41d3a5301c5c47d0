"""Small edits that several passes need, each linear in what it touches."""

from collections.abc import Iterable, Mapping, Sequence

import onnx_ir as ir

from onnxpass.graph.ir_private import Rewiring, set_inputs
from onnxpass.graph.scopes import Scope, set_scope
from onnxpass.graph.walking import nested_nodes, subgraphs

# The first IR version in which a function can hold shapes and a node can hold metadata.
METADATA_IR_VERSION = 10


def successor_of(value: ir.Value) -> ir.Value:
    """Return a new value with the name, type, shape and metadata of `value`, to take its place."""
    return ir.Value(
        name=value.name,
        type=value.type,
        shape=value.shape,
        doc_string=value.doc_string,
        metadata_props=dict(value.metadata_props),
    )


def detach(nodes: Iterable[ir.Node]) -> None:
    """Clear the inputs of the nodes, and of those in their subgraphs, so that they consume nothing."""
    for node in nodes:
        set_inputs(node, ())
        for top in subgraphs(node):
            for inner in nested_nodes(top):
                set_inputs(inner, ())


def replace_values(graph: ir.Graph, replacements: Mapping[ir.Value, ir.Value]) -> None:
    """Redirect all uses of each key to its replacement, the graph's outputs included."""
    rewiring = Rewiring()
    for old, new in replacements.items():
        rewiring.redirect(old, new)
    rewiring.finish()
    for index, output in enumerate(graph.outputs):
        if output in replacements:
            graph.outputs[index] = replacements[output]


def write_scopes(model: ir.Model, scopes: Mapping[ir.Node, Scope]) -> None:
    """Record the nodes' module scopes, and raise the IR version to one that can store them."""
    for node, scope in scopes.items():
        set_scope(node, scope)
    if scopes:
        model.ir_version = max(model.ir_version, METADATA_IR_VERSION)


def forget_axis_names(value: ir.Value) -> None:
    """Erase the names of the value's dynamic axes. In another graph they may stand for other sizes."""
    if value.shape is not None and not value.shape.is_static():
        value.shape = ir.Shape([dim if isinstance(dim, int) else None for dim in value.shape])


def common_shape(values: Sequence[ir.Value]) -> ir.Shape | None:
    """Return the most exact shape that is true of all the values."""
    shapes = [value.shape for value in values if value.shape is not None]
    if len(shapes) < len(values) or len({len(shape) for shape in shapes}) != 1:
        return None
    return ir.Shape([d[0] if d.count(d[0]) == len(d) else None for d in zip(*shapes, strict=True)])


def generalize(target: ir.Value, values: Sequence[ir.Value]) -> None:
    """Give `target`, a value of a shared body, only the type and shape that all of `values` have."""
    first = values[0].type
    same_type = all(value.type == first for value in values)
    target.type, target.shape = (first, common_shape(values)) if same_type else (None, None)
