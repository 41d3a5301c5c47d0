"""What a model's consumers would reject or misread."""

import onnx_ir as ir

from onnxpass.analysis.effects import is_standard_op
from onnxpass.analysis.graphs import all_nodes, callees_first, nested_nodes


def tensorrt_hazards(function: ir.Function, model: ir.Model) -> list[str]:
    """The ways in which TensorRT, by its parser's source, would mishandle this function."""
    hazards = []
    if is_standard_op("", function.name):
        hazards.append(
            f"function {function.name!r} has the name of a standard op, which TensorRT runs in its place; "
            f"name it with --to-functions SELECTOR=My{function.name}"
        )
    handed_down = [a.ref_attr_name for call in calls_in(function, model) for a in references_of(call)]
    if handed_down:
        hazards.append(
            f"function {function.name!r} hands its attribute {handed_down[0]!r} down to another function, "
            "which TensorRT cannot resolve; use share=exact"
        )
    return hazards


def calls_in(function: ir.Function, model: ir.Model) -> list[ir.Node]:
    return [n for n in nested_nodes(function.graph) if n.op_identifier() in model.functions]


def references_of(node: ir.Node) -> list[ir.Attr]:
    return [attribute for attribute in node.attributes.values() if attribute.is_ref()]


def call_depths(model: ir.Model) -> dict[ir.Function, int]:
    """How many bodies deep each function can be called: 1 if only the main graph calls it."""
    depths = dict.fromkeys(model.functions.values(), 1)
    for function in reversed(callees_first(model)):
        for call in calls_in(function, model):
            callee = model.functions[call.op_identifier()]
            depths[callee] = max(depths[callee], depths[function] + 1)
    return depths


def bodiless_ops(model: ir.Model) -> list[tuple[str, str]]:
    """The domain and name of each op that is neither standard nor defined in the model."""
    custom = (node for node in all_nodes(model) if node.op_identifier() not in model.functions)
    return sorted({(n.domain, n.op_type) for n in custom if not is_standard_op(n.domain, n.op_type)})
