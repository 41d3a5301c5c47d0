"""Passing the peaks (largest magnitudes) of values inside If, Loop and Scan out to the main graph."""

from collections import defaultdict
from collections.abc import Iterable

import onnx_ir as ir

from onnxpass.graph.builder import Builder
from onnxpass.graph.names import Names
from onnxpass.graph.walking import all_nodes, subgraphs

# What a branch gives for a value of the other branch.
_NOT_RUN = -1.0


def lift_peaks(model: ir.Model, values: Iterable[ir.Value]) -> dict[ir.Value, ir.Value]:
    """Add an output for the peak of each float32 value that lies in a subgraph, and map it to that value.

    The output is negative if the subgraph did not run. The model has no functions.
    """
    inside: dict[ir.Graph | None, list[ir.Value]] = defaultdict(list)
    for value in dict.fromkeys(values):
        inside[value.graph].append(value)
    if inside.keys() <= {model.graph}:
        return {}
    build = Builder(Names.of_values(model), Names(node.name for node in all_nodes(model)))
    lifted = {peak: value for node in list(model.graph) for peak, value in _lift_out_of(node, inside, build)}
    model.graph.outputs.extend(lifted)
    return lifted


def _lift_out_of(
    node: ir.Node, inside: dict[ir.Graph | None, list[ir.Value]], build: Builder
) -> list[tuple[ir.Value, ir.Value]]:
    """Give the node an output for each wanted value in its subgraphs. Return each scalar peak and value."""
    if node.domain or node.op_type not in ("If", "Loop", "Scan"):
        return []
    if "scan_output_axes" in node.attributes or "scan_output_directions" in node.attributes:
        return []
    lifted = []
    for graph in subgraphs(node):
        peaks = [pair for inner in list(graph) for pair in _lift_out_of(inner, inside, build)]
        build.into(graph.append)
        peaks += [
            (build.op("ReduceMax", build.op("Abs", value), keepdims=0), value) for value in inside[graph]
        ]
        lifted += [(_pass_out(peak, graph, node, build), value) for peak, value in peaks]
    return lifted


def _pass_out(peak: ir.Value, graph: ir.Graph, node: ir.Node, build: Builder) -> ir.Value:
    """Make a subgraph's peak an output of its node, and return the maximum over all iterations."""
    for branch in subgraphs(node):
        result = peak if branch is graph else build.into(branch.append).constant(_NOT_RUN)
        result.type = ir.TensorType(ir.DataType.FLOAT)
        result.shape = ir.Shape([])
        branch.outputs.append(result)
    node.resize_outputs(len(graph.outputs) - (node.op_type == "Loop"))
    node.outputs[-1].name = build.fresh_name("peaks")
    row = build.after(node).op("Reshape", node.outputs[-1], build.constant([-1]))
    padded = build.op("Concat", row, build.constant([_NOT_RUN]), axis=0)
    return build.op("ReduceMax", padded, keepdims=0)
