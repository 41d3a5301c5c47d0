"""OpenVINO as a target. The facts are those of its CPU plugin."""

from collections.abc import Iterable, Sequence
from typing import Any

import onnx_ir as ir

from onnxpass.framework.consumer import Consumer
from onnxpass.ops.shapes.dims import as_ints
from onnxpass.ops.shapes.facts import known, require
from onnxpass.rewrite.driver import RuleStep
from onnxpass.rewrite.full_rewriter import FullRewriter
from onnxpass.rewrite.functions.inlining import inline

_FIRST_OPSET_WITH_EXPAND = 8


class OpenVINO(Consumer):
    """The target `openvino`."""

    needs_whole_blocks = True
    flattens_references = True

    def adapt(self, model: ir.Model) -> Iterable[str]:
        """Inline all functions, since OpenVINO rejects them."""
        functions = list(model.functions.values())
        inline(model, functions)
        return [f"inlined {function.name}" for function in functions]

    def rules(self) -> Sequence[Any]:
        return [_Lowering()]


def _expand_rows(rewriter: FullRewriter, node: ir.Node) -> bool:
    """Repeat a MatMul's left operand for each matrix of a stack of weights, such as a layer's experts.

    OpenVINO does not broadcast it, and then fails or gives an empty result.
    """
    op = rewriter.operation(node)
    require(len(op.shape(1)) == 3 and rewriter.opset >= _FIRST_OPSET_WITH_EXPAND)
    count, *_ = known(as_ints(op.shape(1)))
    if count == 1 or len(op.shape()) not in (2, 3) or op.shape()[:-2] == (count,):
        return False
    rows = rewriter.op("Expand", node.inputs[0], rewriter.constant([count, 1, 1]))
    return rewriter.change(node, "MatMul", [rows, node.inputs[1]])


class _Lowering(RuleStep):
    name = "lower-for-openvino"

    def __init__(self) -> None:
        self.rules = {"MatMul": (_expand_rows,)}
