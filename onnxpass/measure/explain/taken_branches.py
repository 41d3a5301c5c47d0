"""Replacing each If by the branch that given inputs take, so that the values inside it can be watched."""

from typing import Any

import numpy as np
import onnx_ir as ir

from onnxpass.graph.branches import hoist_branch, taken_branch
from onnxpass.graph.editing import detach, replace_values
from onnxpass.graph.names import Names
from onnxpass.graph.scopes import scope_of, set_scope
from onnxpass.measure.run.runtime import Runtime
from onnxpass.measure.settings import Feeds
from onnxpass.ops.shapes.facts import known


def take_branches(runtime: Runtime, model: ir.Model, feeds: Feeds) -> None:
    """Replace each If of the main graph, and each nested in one, by the branch that these inputs take."""
    while branching := [node for node in model.graph if node.op_type == "If" and not node.domain]:
        conditions = _fetch(runtime, model, feeds, [known(node.inputs[0]) for node in branching])
        names = Names.of_values(model)
        for node, condition in zip(branching, conditions, strict=True):
            _take_branch(model.graph, node, known(taken_branch(node, bool(np.all(condition)))), names)


def _fetch(runtime: Runtime, model: ir.Model, feeds: Feeds, values: list[ir.Value]) -> list[Any]:
    """Run the model, and return the arrays of these values."""
    outputs = model.graph.outputs
    count = len(outputs)
    outputs.extend(v for v in dict.fromkeys(values) if not v.is_graph_output() and v.name not in feeds)
    (results,) = runtime.run(model, [feeds])
    while len(outputs) > count:
        outputs.pop()
    return [(feeds if value.name in feeds else results)[value.name or ""] for value in values]


def _take_branch(graph: ir.Graph, node: ir.Node, branch: ir.Graph, names: Names) -> None:
    def move_weight(weight: ir.Value) -> ir.Value:
        del branch.initializers[weight.name or ""]
        weight.name = names.fresh(weight.name or "")
        graph.register_initializer(weight)
        return weight

    for inner in branch:
        for value in inner.outputs:
            value.name = value.name and names.fresh(value.name)
        if len(scope_of(inner)) < len(scope_of(node)):
            set_scope(inner, scope_of(node))
    _, results = hoist_branch(node, branch, move_weight)
    copies = {}
    for value, result in zip(node.outputs, results, strict=True):
        copy = ir.Node("", "Identity", [result], metadata_props=dict(node.metadata_props))
        graph.insert_before(node, copy)
        copy.outputs[0].name = value.name
        copy.outputs[0].type = value.type
        copies[value] = copy.outputs[0]
    replace_values(graph, copies)
    detach([node])
    graph.remove(node)
