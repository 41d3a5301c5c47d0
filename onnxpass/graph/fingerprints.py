"""Keys that are equal exactly when attributes, nodes or graphs are, whatever their names and node order."""

import struct
from collections.abc import Hashable, Iterator, Sequence

import onnx_ir as ir

from onnxpass.graph.constants import tensor_key
from onnxpass.graph.walking import captures, graphs_in, operands, sorted_nodes, subgraphs
from onnxpass.tensors.tiles import SMALL_ELEMENTS

_TENSORS = (ir.AttributeType.TENSOR, ir.AttributeType.TENSORS)
_FLOATS = (ir.AttributeType.FLOAT, ir.AttributeType.FLOATS)
_PLAIN = frozenset(ir.AttributeType[name] for name in ("INT", "INTS", "FLOAT", "FLOATS", "STRING", "STRINGS"))
_TYPES = (ir.AttributeType.TYPE_PROTO, ir.AttributeType.TYPE_PROTOS)


def attribute_key(attribute: ir.Attr, captured: Sequence[ir.Value] = ()) -> Hashable:
    """Return the key of an attribute's value. That of a graph depends on the order of `captured`."""
    kind, value = attribute.type, attribute.value
    if attribute.is_ref() or value is None:
        return kind, "@", attribute.ref_attr_name
    if graphs := graphs_in(attribute):
        return kind, tuple(graph_key(graph, captured) for graph in graphs)
    items = tuple(value) if isinstance(value, list | tuple) else (value,)
    if kind in _TENSORS:
        return kind, tuple(map(tensor_key, items))
    if kind in _FLOATS:  # By their bits, since 0.0 == -0.0 and NaN != NaN.
        return kind, struct.pack(f"{len(items)}d", *items)
    return kind, repr(items) if kind in _TYPES else items


def op_key(node: ir.Node) -> Hashable:
    """Return a key for the node's op, its number of inputs, and which outputs it has."""
    return node.op_identifier(), len(node.inputs), tuple([bool(value.name) for value in node.outputs])


def node_key(node: ir.Node) -> Hashable:
    """Return a key for everything about a node but its operands."""
    if not node.attributes.data:
        return op_key(node), ()
    captured = captures(node) if subgraphs(node) else ()
    attributes = sorted(node.attributes.data.items())
    return op_key(node), tuple([(name, attribute_key(attribute, captured)) for name, attribute in attributes])


def form_key(node: ir.Node) -> Hashable:
    """Return a key like `node_key`, in which attributes that a call could supply count only by their type."""
    attributes = node.attributes.data
    if not all(map(_can_be_parameter, attributes.values())):
        return node_key(node)
    return op_key(node), tuple(sorted([(name, a.type) for name, a in attributes.items()]))


def _can_be_parameter(attribute: ir.Attr) -> bool:
    if attribute.type == ir.AttributeType.TENSOR:
        return attribute.is_ref() or attribute.as_tensor().size <= SMALL_ELEMENTS
    return attribute.type in _PLAIN


def graph_key(graph: ir.Graph, captured: Sequence[ir.Value] = ()) -> Hashable:
    """Return a key for what the graph computes. Outer values count by their position in `captured`."""
    places: dict[ir.Value | None, Hashable] = {None: None}
    places |= {value: ("capture", index) for index, value in enumerate(captured)}
    for value in graph.initializers.values():
        places[value] = id(value) if value.const_value is None else tensor_key(value.const_value)
    places |= {value: ("input", index) for index, value in enumerate(graph.inputs)}
    steps = []
    for index, node in enumerate(_canonical_nodes(graph)):
        steps.append((node_key(node), tuple(places[value] for value in operands(node))))
        places |= {value: ("node", index, position) for position, value in enumerate(node.outputs)}
    return len(graph.inputs), tuple(steps), tuple(places.get(value, value) for value in graph.outputs)


def matching_values(graph: ir.Graph) -> Iterator[ir.Value]:
    """Yield the inputs and computed values, in an order that pairs up those of graphs with equal keys."""
    yield from graph.inputs
    for node in _canonical_nodes(graph):
        yield from values_made_by(node)


def values_made_by(node: ir.Node) -> Iterator[ir.Value]:
    """Yield the node's outputs and the values in its subgraphs, in the order of `matching_values`."""
    yield from node.outputs
    for _, attribute in sorted(node.attributes.data.items()):
        for graph in graphs_in(attribute):
            yield from matching_values(graph)


def _canonical_nodes(graph: ir.Graph) -> list[ir.Node]:
    """Return the nodes in an order that follows from the wiring, and not from the stored order."""
    last = [node for value in graph.outputs if (node := value.producer()) is not None and node.graph is graph]
    return sorted_nodes(graph, (*last, *graph))
