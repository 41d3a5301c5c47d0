"""The call graph: who calls which function, and with what attributes."""

import onnx_ir as ir

from onnxpass.graph.walking import all_nodes, callees_first, nested_nodes, subgraphs
from onnxpass.ops.traits import is_standard_op


def calls_in(function: ir.Function, model: ir.Model) -> list[ir.Node]:
    """Return the nodes in the function's body that call functions of the model."""
    return [n for n in nested_nodes(function.graph) if n.op_identifier() in model.functions]


def calls_by_function(model: ir.Model) -> dict[ir.Function, list[ir.Node]]:
    calls: dict[ir.Function, list[ir.Node]] = {function: [] for function in model.functions.values()}
    for node in all_nodes(model) if calls else ():
        if (function := model.functions.get(node.op_identifier())) is not None:
            calls[function].append(node)
    return calls


def references_of(node: ir.Node) -> list[ir.Attr]:
    """Return the node's attributes that refer to an attribute of its function."""
    return [attribute for attribute in node.attributes.values() if attribute.is_ref()]


def referenced_names(function: ir.Function) -> set[str]:
    """Return the names of the function's attributes that its body refers to."""
    return {str(a.ref_attr_name) for node in nested_nodes(function.graph) for a in references_of(node)}


def setting(call: ir.Node, function: ir.Function, name: str) -> ir.Attr | None:
    """Return the attribute as a call sets it: its own value or reference, else the default, else None."""
    attribute = call.attributes.get(name) or function.attributes.get(name)
    return (
        attribute if attribute is not None and (attribute.value is not None or attribute.is_ref()) else None
    )


def call_depths(model: ir.Model) -> dict[ir.Function, int]:
    """Return how many bodies and subgraphs at most enclose each function's nodes: 1 under the main graph."""
    depths = dict.fromkeys(model.functions.values(), 1)

    def visit(graph: ir.Graph, depth: int) -> None:
        for node in graph:
            if (callee := model.functions.get(node.op_identifier())) is not None:
                depths[callee] = max(depths[callee], depth + 1)
            for inner in subgraphs(node):
                visit(inner, depth + 1)

    visit(model.graph, 0)
    for function in reversed(callees_first(model)):
        visit(function.graph, depths[function])
    return depths


def bodiless_ops(model: ir.Model) -> list[tuple[str, str]]:
    """Return the domain and name of each op that is neither standard nor defined in the model."""
    custom = (node for node in all_nodes(model) if node.op_identifier() not in model.functions)
    return sorted({(n.domain, n.op_type) for n in custom if not is_standard_op(n.domain, n.op_type)})


def nodes_under_control_flow(model: ir.Model) -> list[ir.Node]:
    """Return the nodes that run in a Loop, Scan or If, also those of the functions that are called there."""
    graphs = dict.fromkeys(graph for node in all_nodes(model) for graph in subgraphs(node))
    found = [node for graph in graphs for node in graph]
    for node in found:  # It grows as bodies are reached.
        callee = model.functions.get(node.op_identifier())
        if callee is not None and callee.graph not in graphs:
            graphs[callee.graph] = None
            found += callee.graph
    return found
