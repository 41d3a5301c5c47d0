"""Repairing and checking a model after a user's pass: node order, names, module scopes and opsets."""

import contextlib
from collections.abc import Iterator

import onnx_ir as ir

from onnxpass.errors import InputError, PassError
from onnxpass.framework.rollback import restored_on_error
from onnxpass.framework.traits import goal_of
from onnxpass.graph.inference import opset_of
from onnxpass.graph.scopes import PATHS, inherit_origin
from onnxpass.graph.state import following_state
from onnxpass.graph.validity import objection_to
from onnxpass.graph.walking import all_graphs, nested_nodes, root_graphs, sorted_nodes
from onnxpass.opsets.conversion import raise_to_fit
from onnxpass.targets.registry import consumer_of

# For each node and each graph, the producers of its inputs, or of its outputs.
_Wiring = dict[ir.Node | ir.Graph, list[ir.Node | None]]


@contextlib.contextmanager
def guaranteed(model: ir.Model) -> Iterator[list[str]]:
    """After the block the model is valid, or else as it was and an error is raised. Yields the warnings."""
    wiring, was_valid, warnings = _wiring_of(model), objection_to(model) is None, list[str]()
    # Going down to an opset that the user named is left to its own pass: others may first clear the path.
    named = goal_of(model).opset
    limit = named and max(named, *map(opset_of, root_graphs(model)))
    with restored_on_error(model), following_state(model):
        yield warnings
        _tidy(model)
        _give_provenance(model, wiring)
        warnings += raise_to_fit(model, limit, consumer_of(model))
        if was_valid and (objection := objection_to(model)):
            raise PassError(f"it left a model that the ONNX checker rejects, so it is undone: {objection}")


def _wiring_of(model: ir.Model) -> _Wiring:
    wiring: _Wiring = {}
    for graph in all_graphs(model):
        wiring[graph] = [value.producer() for value in graph.outputs]
        wiring.update({node: list(map(_producer, node.inputs)) for node in graph})
    return wiring


def _tidy(model: ir.Model) -> None:
    """Sort the graphs, import new domains and make names unique. Raise on a cycle or a dangling value."""
    from onnx_ir.passes.common import NameFixPass

    for graph in list(all_graphs(model)):
        try:
            graph.extend(sorted_nodes(graph))
        except InputError:
            raise PassError(
                "it left a cycle in the graph; do not replace the uses inside the new nodes"
            ) from None
        for value in (*graph.outputs, *(value for node in graph for value in node.inputs)):
            producer = _producer(value)
            if value is not None and (value.graph if producer is None else producer.graph) is None:
                raise PassError(f"it left {value.name!r} in use but in no graph; add its node or initializer")
    for root in root_graphs(model):
        for domain in sorted({node.domain for node in nested_nodes(root)} - {""}):
            version = model.opset_imports.setdefault(domain, root.opset_imports.get(domain, 1))
            root.opset_imports.setdefault(domain, version)
    NameFixPass()(model)


def _give_provenance(model: ir.Model, before: _Wiring) -> None:
    """Give each new node the module and source line of the node that it replaces, or else of its consumer."""
    for graph in filter(before.__contains__, all_graphs(model)):
        origins: dict[ir.Node | None, ir.Node | None] = {}
        origins.update(zip((value.producer() for value in graph.outputs), before[graph], strict=False))
        for node in reversed(graph):
            origin = origins.get(node) if node not in before else node
            if node not in before and origin is not None and PATHS not in node.metadata_props:
                own = dict(node.metadata_props)
                inherit_origin(node, origin)
                node.metadata_props.update(own)
            replaced = before.get(node, [])
            for index, value in enumerate(node.inputs):
                producer = _producer(value)
                earlier = replaced[index] if index < len(replaced) else None
                origins[producer] = earlier or origins.get(producer) or origin


def _producer(value: ir.Value | None) -> ir.Node | None:
    return None if value is None else value.producer()
