"""Normalizing a model before it is rewritten: sorted nodes, no shadowed names, and IR version 4 or later."""

import onnx_ir as ir

from onnxpass.graph.names import Names
from onnxpass.graph.walking import all_graphs, operands, root_graphs, sorted_nodes, subgraphs, values_of

_FIRST_IR_WITH_CONSTANT_INITIALIZERS = 4


def prepare(model: ir.Model) -> tuple[str, ...]:
    """Normalize the model, and return a note for each kind of change."""
    notes = []
    graphs = list(all_graphs(model))
    roots = root_graphs(model)
    has_subgraphs = len(graphs) > len(roots)
    if unsorted := [graph for graph in graphs if not _is_sorted(graph, has_subgraphs)]:
        for graph in unsorted:
            graph.extend(sorted_nodes(graph))
        notes.append("sorted nodes that came before their operands")
    # A rewrite may point a node at an outer value, and the saved file would then mean the inner one.
    hiding = [value for root in roots for value in _hiding_values(root, [])] if has_subgraphs else []
    if hiding:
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


def _is_sorted(graph: ir.Graph, has_subgraphs: bool) -> bool:
    made_later: set[ir.Value | None] = set()
    for node in reversed(graph):
        made_later.update(node.outputs)
        if not made_later.isdisjoint(operands(node) if has_subgraphs else node.inputs):
            return False
    return True


def _hiding_values(graph: ir.Graph, outer: list[set[str]]) -> list[ir.Value]:
    """Return the values, here and in subgraphs, that have the name of a value in an enclosing graph."""
    nested = [inner for node in graph for inner in subgraphs(node)]
    values = dict.fromkeys(values_of(graph) if nested or outer else ())
    scopes = [*outer, {value.name for value in values if value.name}]
    own = [value for value in values if any(value.name in names for names in outer)]
    return own + [value for inner in nested for value in _hiding_values(inner, scopes)]
