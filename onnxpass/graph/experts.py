"""The two local functions with which a mixture of experts runs only the experts that its router chose.

    tokens, sizes, places = SortByExpert(choices)        choices: [tokens, k], the router's indices
    rows    = Gather(x, tokens)                          a row for each choice, grouped by expert
    inner   = activation(GroupedGemm(rows, sizes, up_0, up_1, ...))
    results = Gather(GroupedGemm(inner, sizes, down_0, down_1, ...), places)        [tokens, k, width]

The router, the activation and the weighted sum are the model's own ops. Each expert's matrix is a weight of
its own, in a Gemm of its own. So passes treat it as any linear layer's, and a runtime can prepack it. An
expert that no token chose gets no rows.
"""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from onnxpass.graph.builder import Builder
from onnxpass.graph.names import Names, without_number

DOMAIN = "onnxpass.experts"
SORT, GROUPED_GEMM = "SortByExpert", "GroupedGemm"
# From here on, Split takes its sizes as an input.
FIRST_OPSET = 13


def routes_experts(model: ir.Model) -> bool:
    """Whether the model has SortByExpert or GroupedGemm, and so runs only its routed experts."""
    return any(function.domain == DOMAIN for function in model.functions.values())


def is_call_of(node: ir.Node | None, name: str) -> bool:
    """Whether the node calls `name`, SortByExpert or GroupedGemm, or a copy of it that a pass has made."""
    return node is not None and node.domain == DOMAIN and without_number(node.op_type) == name


def sort_function(name: str, count: int, chosen: int, opset: int) -> ir.Function:
    """Return SortByExpert, for tokens that each choose `chosen` of `count` experts.

    Its outputs are the token of each row, the number of rows of each expert, and the row of each choice.
    """
    graph, build = _body(name, ["choices"], opset)
    (choices,) = graph.inputs
    flat = build.op("Reshape", choices, build.constant([-1]), outputs=["flat"])
    length = build.op("Shape", flat, outputs=["length"])
    _, order = build.node("TopK", flat, length, largest=0, outputs=["sorted", "order"]).outputs
    _, inverse = build.node("TopK", order, length, largest=0, outputs=["range", "inverse"]).outputs
    matches = build.op("Equal", build.constant(np.arange(count, dtype=np.int64)[:, None]), flat)
    ones = build.op("Cast", matches, to=ir.DataType.INT64)
    graph.outputs.extend(
        [
            build.op("Div", order, build.constant(chosen), outputs=["tokens"]),
            build.op("ReduceSum", ones, build.constant([1]), keepdims=0, outputs=["sizes"]),
            build.op("Reshape", inverse, build.op("Shape", choices), outputs=["places"]),
        ]
    )
    return ir.Function(DOMAIN, name, graph=graph, attributes=[])


def grouped_gemm_function(name: str, count: int, has_bias: bool, is_by_rows: bool, opset: int) -> ir.Function:
    """Return GroupedGemm, which takes the rows, their sizes, `count` matrices, and perhaps as many biases.

    With `is_by_rows`, a matrix has a row for each output, as in a linear layer.
    """
    kinds = ("weight", "bias") if has_bias else ("weight",)
    parameters = [f"{kind}.{expert}" for kind in kinds for expert in range(count)]
    graph, build = _body(name, ["rows", "sizes", *parameters], opset)
    rows, sizes, *weights = graph.inputs
    groups = build.node("Split", rows, sizes, outputs=[f"rows.{expert}" for expert in range(count)]).outputs
    products = [
        build.op("Gemm", group, *weights[at::count], transB=int(is_by_rows), outputs=[f"product.{at}"])
        for at, group in enumerate(groups)
    ]
    graph.outputs.append(build.op("Concat", *products, axis=0, outputs=["products"]))
    return ir.Function(DOMAIN, name, graph=graph, attributes=[])


def _body(name: str, inputs: Sequence[str], opset: int) -> tuple[ir.Graph, Builder]:
    values = [ir.Value(name=text) for text in inputs]
    graph = ir.Graph(values, [], nodes=[], name=name, opset_imports={"": opset})
    return graph, Builder(Names(inputs)).into(graph.append)
