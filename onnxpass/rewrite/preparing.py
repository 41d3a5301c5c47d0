"""Putting a model into the form that the steps assume."""

import onnx_ir as ir

from onnxpass.analysis.graphs import all_graphs, root_graphs, sorted_nodes, subgraphs, values_of
from onnxpass.rewrite.names import Names

_FIRST_IR_WITH_CONSTANT_INITIALIZERS = 4


def prepare(model: ir.Model) -> tuple[str, ...]:
    """Returns a note for each kind of change."""
    notes = []
    if _sort(model):
        notes.append("sorted nodes that came before their operands")
    # Such a value would capture a reader that a rewrite points at the outer one.
    if hiding := [value for root in root_graphs(model) for value in _hiding_values(root, [])]:
        names = Names.of_values(model)
        for value in hiding:
            value.name = names.fresh(value.name or "")
        notes.append("renamed values in subgraphs that had the name of an outer value")
    if model.ir_version < _FIRST_IR_WITH_CONSTANT_INITIALIZERS:
        # Such a file has to list its weights as inputs, though no caller may override them.
        model.ir_version = _FIRST_IR_WITH_CONSTANT_INITIALIZERS
        inputs = [value for value in model.graph.inputs if not value.is_initializer()]
        model.graph.inputs.clear()
        model.graph.inputs.extend(inputs)
        notes.append(f"raised the IR version to {model.ir_version}, in which weights need not be inputs")
    return tuple(notes)


def _sort(model: ir.Model) -> bool:
    was_sorted = True
    for graph in list(all_graphs(model)):
        if (order := sorted_nodes(graph)) != list(graph):
            graph.extend(order)
            was_sorted = False
    return not was_sorted


def _hiding_values(graph: ir.Graph, outer: list[set[str]]) -> list[ir.Value]:
    nested = [inner for node in graph for inner in subgraphs(node)]
    values = dict.fromkeys(values_of(graph) if nested or outer else ())
    scopes = [*outer, {value.name for value in values if value.name}]
    own = [value for value in values if any(value.name in names for names in outer)]
    return own + [value for inner in nested for value in _hiding_values(inner, scopes)]
