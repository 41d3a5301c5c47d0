"""Making the magnitudes of values inside If, Loop and Scan visible in the main graph."""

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
    """Give the node a further output for each value in its subgraphs, and return the scalar peaks."""
    graphs = () if node.domain or node.op_type not in ("If", "Loop", "Scan") else subgraphs(node)
    if "scan_output_axes" in node.attributes or "scan_output_directions" in node.attributes:
        return []
    lifted = []
    for graph in graphs:
        peaks = [pair for inner in list(graph) for pair in _lift_out_of(inner, inside, build)]
        build.into(graph.append)
        peaks += [
            (build.op("ReduceMax", build.op("Abs", value), keepdims=0), value) for value in inside[graph]
        ]
        for peak, value in peaks:
            for branch in graphs:
                result = peak if branch is graph else build.into(branch.append).constant(_NOT_RUN)
                result.type, result.shape = ir.TensorType(ir.DataType.FLOAT), ir.Shape([])
                branch.outputs.append(result)
            node.resize_outputs(len(graph.outputs) - (node.op_type == "Loop"))
            node.outputs[-1].name = build.fresh_name("peaks")
            row = build.after(node).op("Reshape", node.outputs[-1], build.constant([-1]))
            padded = build.op("Concat", row, build.constant([_NOT_RUN]), axis=0)
            lifted.append((build.op("ReduceMax", padded, keepdims=0), value))
    return lifted
