"""Exact rewrites of what OpenVINO gets wrong."""

import onnx_ir as ir

from onnxpass.ops.shapes.dims import as_ints
from onnxpass.ops.shapes.facts import known, require
from onnxpass.rewrite.driver import RuleStep
from onnxpass.rewrite.full_rewriter import FullRewriter

_FIRST_OPSET_WITH_EXPAND = 8


def _rows_for_each_matrix(rewriter: FullRewriter, node: ir.Node) -> bool:
    """Its CPU plugin does not broadcast the rows over a stack of weights, such as a layer's experts.

    It then fails, or gives an empty result.
    """
    op = rewriter.operation(node)
    require(len(op.shape(1)) == 3 and rewriter.opset >= _FIRST_OPSET_WITH_EXPAND)
    count, *_ = known(as_ints(op.shape(1)))
    if count == 1 or len(op.shape()) not in (2, 3) or op.shape()[:-2] == (count,):
        return False
    rows = rewriter.op("Expand", node.inputs[0], rewriter.constant([count, 1, 1]))
    return rewriter.change(node, "MatMul", [rows, node.inputs[1]])


class OpenVinoLowering(RuleStep):
    name = "lower-for-openvino"

    def __init__(self) -> None:
        self.rules = {"MatMul": (_rows_for_each_matrix,)}
