"""Let a convolution do the work of its neighbours: the Pad before it, and a scale and shift after it."""

import numpy as np
import onnx_ir as ir

from onnxpass.framework.base import Pass, Result
from onnxpass.graph.walking import is_pinned, nested_nodes
from onnxpass.ops.shapes.facts import known
from onnxpass.passes.fuse_convolutions.affine import CONVOLUTIONS, fold_arithmetic, fold_batch_norm
from onnxpass.rewrite.driver import RewriteReport, RuleStep, run_steps
from onnxpass.rewrite.full_rewriter import FullRewriter
from onnxpass.rewrite.peers import fusable_producer


class FuseConvolutions(Pass, built_in=True):
    """Fuse a Pad into the Conv after it, and a BatchNormalization or a scale and shift into the one before.

    The results change by rounding.
    """

    def call(self, model: ir.Model) -> Result[RewriteReport]:
        return run_steps(model, [Convolutions()])


class Convolutions(RuleStep):
    name = "fuse-convolutions"

    def __init__(self) -> None:
        self.rules = {
            **dict.fromkeys(("Add", "Div", "Mul", "Sub"), (fold_arithmetic,)),
            "BatchNormalization": (fold_batch_norm,),
            "Conv": (_padding, _zero_bias),
        }

    def conclude(self, rewriter: FullRewriter) -> int:
        count = 0
        for function in filter(is_pinned, rewriter.model.functions.values()):
            rewriter.enter(function.graph)
            count += sum(_is_norm_after_layer(rewriter, node) for node in nested_nodes(function.graph))
        if count:
            self.notes = (f"left {count} BatchNormalization in pinned functions, which keep their inputs",)
        return 0


def _is_norm_after_layer(rewriter: FullRewriter, node: ir.Node) -> bool:
    is_norm = node.op_type == "BatchNormalization" and rewriter.understands(node)
    return is_norm and rewriter.made_by(node.inputs[0], *CONVOLUTIONS, "Gemm") is not None


def _padding(rewriter: FullRewriter, node: ir.Node) -> bool:
    pad = fusable_producer(rewriter, node, "Pad")
    padding, conv = rewriter.operation(pad), rewriter.operation(node)
    pads = known(padding.ints(1, "pads"))
    fill = (
        known(known(padding.operands[2]).tensor).numpy() if padding.has(2) else padding.attribute("value", 0)
    )
    is_plain = padding.attribute("mode", "constant") == "constant" and not np.any(fill) and not padding.has(3)
    rank = len(pads) // 2
    if not is_plain or conv.attribute("auto_pad", "NOTSET") != "NOTSET" or rank < 3 or min(pads) < 0:
        return False
    spatial = (*pads[2:rank], *pads[rank + 2 :])
    own = conv.attribute("pads", [0] * len(spatial))
    if sum(spatial) != sum(pads) or len(own) != len(spatial):
        return False
    attributes = {**node.attributes, "pads": [a + b for a, b in zip(own, spatial, strict=True)]}
    return rewriter.change(node, "Conv", [pad.inputs[0], *node.inputs[1:]], attributes)


def _zero_bias(rewriter: FullRewriter, node: ir.Node) -> bool:
    """The dynamo exporter expands a zero for a missing bias, which no fold removes from a shared body."""
    expand = known(rewriter.made_by(node.inputs[2] if len(node.inputs) > 2 else None, "Expand"))
    fill = known(rewriter.fact(known(expand.inputs[0])).tensor)
    return fill.size == 1 and not fill.numpy().any() and rewriter.change(node, "Conv", node.inputs[:2])
