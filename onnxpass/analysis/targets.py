"""What a model's consumers would reject or misread."""

import onnx_ir as ir

from onnxpass.analysis.effects import is_standard_op
from onnxpass.analysis.graphs import nested_graphs


def tensorrt_hazards(function: ir.Function, model: ir.Model) -> list[str]:
    """The ways in which TensorRT, by its parser's source, would mishandle this function."""
    hazards = []
    if is_standard_op("", function.name):
        hazards.append(
            f"function {function.name!r} has the name of a standard op, which TensorRT runs in its place; "
            f"name it with --to-functions SELECTOR=My{function.name}"
        )
    calls = (
        n for graph in nested_graphs(function.graph) for n in graph if n.op_identifier() in model.functions
    )
    handed_down = [a.ref_attr_name for call in calls for a in call.attributes.values() if a.is_ref()]
    if handed_down:
        hazards.append(
            f"function {function.name!r} hands its attribute {handed_down[0]!r} down to another function, "
            "which TensorRT cannot resolve; use share=exact"
        )
    return hazards
