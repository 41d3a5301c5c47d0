"""What a body declares about its values, cut down to what is sure to hold once it is inlined.

Runtimes ignore a function's declarations, so they can be false without harm: `N` may stand for another size
in each call, and a type may be that of one call only. In the main graph a runtime checks them, and gives
values whose axes have the same names one buffer.
"""

from collections.abc import Sequence
from typing import NamedTuple

import onnx_ir as ir

from onnxpass.analysis.graphs import nested_graphs, values_of
from onnxpass.analysis.shapes.dims import Dim, dim_text
from onnxpass.analysis.shapes.facts import Fact
from onnxpass.analysis.shapes.inference import infer_model


class Declaration(NamedTuple):
    type: ir.TypeProtocol | None
    shape: ir.Shape | None


def sure_declarations(model: ir.Model, functions: Sequence[ir.Function]) -> dict[ir.Value, Declaration]:
    """For each value that the functions make and declare, what inference confirms for all of their calls."""
    declared = {
        value: graph is not function.graph
        for function in functions
        for graph in nested_graphs(function.graph)
        for value in values_of(graph)
        if (value.type is not None or value.shape is not None)
        and not (graph is function.graph and value.is_graph_input())
    }
    if not declared:
        return {}
    inference = infer_model(model)
    return {
        value: _confirmed(value, inference.fact(value), is_checked=flag) for value, flag in declared.items()
    }


def _confirmed(value: ir.Value, fact: Fact, *, is_checked: bool) -> Declaration:
    """In a subgraph, a runtime has checked the type, the rank and the numbers all along."""
    if not is_checked and (fact.dtype is None or value.type != ir.TensorType(fact.dtype)):
        return Declaration(None, None)
    if value.shape is None:
        return Declaration(value.type, None)
    found: Sequence[Dim | None] | None = fact.shape
    if found is None or len(found) != len(value.shape):
        if not is_checked:
            return Declaration(value.type, None)
        found = [None] * len(value.shape)
    sure = [dim if dim is None or isinstance(dim, int) else dim_text(dim) for dim in found]
    dims = [
        declared if is_checked and isinstance(declared, int) else size
        for declared, size in zip(value.shape, sure, strict=True)
    ]
    return Declaration(value.type, ir.Shape(dims))
