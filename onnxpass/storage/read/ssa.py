"""Checking that each value in a file is defined once. onnx-ir would log a warning and invent the value."""

import collections
import dataclasses
from collections.abc import Iterable

import onnx

from onnxpass.errors import InputError
from onnxpass.storage.slots import graph_protos_in

_NESTING = frozenset({onnx.AttributeProto.GRAPH, onnx.AttributeProto.GRAPHS})


@dataclasses.dataclass(slots=True)
class _Namespace:
    """One graph's names, each with the index of the node that defines it, and the node being checked."""

    defined_at: dict[str, int]
    position: int = 0


def check_wiring(model: onnx.ModelProto, *, has_subgraphs: bool) -> bool:
    """Refuse undefined and repeated names. Return whether every node comes after those that it reads."""
    _refuse_repeats("function", (f"{f.domain}::{f.name}:{f.overload}".rstrip(":") for f in model.functions))
    in_order = [_check(root, [], has_subgraphs) for root in (model.graph, *model.functions)]
    return all(in_order)


def _check(graph: onnx.GraphProto | onnx.FunctionProto, outer: list[_Namespace], has_subgraphs: bool) -> bool:
    """Check one graph and its subgraphs, which may read from `outer`. Return whether they are sorted."""
    given, results = _interface(graph)
    nodes = graph.node[:]
    own = _namespace_of(given, nodes)
    namespaces = [own, *outer]
    in_order = True
    for position, node in enumerate(nodes):
        own.position = position
        for name in filter(None, node.input[:]):
            for home in namespaces:
                if name in home.defined_at:
                    in_order &= home.defined_at[name] < home.position
                    break
            else:
                consumer = f"{node.op_type} {node.name or next(iter(node.output), '')!r}"
                raise InputError(f"{consumer} reads {name!r}, which nothing defines; export the model again")
        for inner in _subgraphs(node) if has_subgraphs else ():
            in_order &= _check(inner, namespaces, has_subgraphs)
    for name in results:
        if name not in own.defined_at:
            raise InputError(f"nothing in {graph.name!r} defines its output {name!r}; export the model again")
    return in_order


def _namespace_of(given: list[str], nodes: list[onnx.NodeProto]) -> _Namespace:
    made = [(name, index) for index, node in enumerate(nodes) for name in node.output[:] if name]
    defined_at = dict.fromkeys(given, -1) | dict(made)
    if len(defined_at) < len(given) + len(made):
        _refuse_repeats("value", [*given, *(name for name, _ in made)])
    return _Namespace(defined_at)


def _subgraphs(node: onnx.NodeProto) -> list[onnx.GraphProto]:
    return [graph for a in node.attribute if a.type in _NESTING for graph in graph_protos_in(a)]


def _interface(graph: onnx.GraphProto | onnx.FunctionProto) -> tuple[list[str], list[str]]:
    """Return the names that are defined before the first node, and the names of the outputs."""
    if isinstance(graph, onnx.FunctionProto):
        return [name for name in graph.input if name], graph.output[:]
    inputs = [value.name for value in graph.input]
    initializers = [tensor.name for tensor in graph.initializer]
    if not all(initializers):
        raise InputError(f"an initializer of {graph.name!r} has no name; export the model again")
    _refuse_repeats("initializer", initializers)
    return [*inputs, *sorted(set(initializers).difference(inputs))], [v.name for v in graph.output]


def _refuse_repeats(kind: str, names: Iterable[str]) -> None:
    for name, count in collections.Counter(names).items():
        if count > 1:
            raise InputError(f"{kind} {name!r} is defined {count} times; export the model again")
