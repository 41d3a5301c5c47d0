"""The `fuse-convolutions` pass, with its rules for padding and for a bias of zeros."""

import numpy as np
import onnx_ir as ir

from onnxpass.framework.base import Pass, Result
from onnxpass.graph.walking import is_pinned, nested_nodes
from onnxpass.ops.shapes.facts import Operation, known
from onnxpass.passes.fuse_convolutions.affine import CONVOLUTIONS, fold_arithmetic, fold_batch_norm
from onnxpass.rewrite.driver import RewriteReport, RuleStep, run_steps
from onnxpass.rewrite.full_rewriter import FullRewriter
from onnxpass.rewrite.peers import fusable_producer


class FuseConvolutions(Pass, built_in=True):
    """Fuse a Pad into the Conv after it, and a BatchNormalization or a scale and shift into the one before.

    The results change by rounding.

    Example:
        passes.FuseConvolutions()(model)  # BatchNormalization(Conv(x)) becomes one Conv.
    """

    def call(self, model: ir.Model) -> Result[RewriteReport]:
        return run_steps(model, [Convolutions()])


class Convolutions(RuleStep):
    """The step that applies this package's rules, and notes the norms that pinned functions keep."""

    name = "fuse-convolutions"

    def __init__(self) -> None:
        self.rules = {
            **dict.fromkeys(("Add", "Div", "Mul", "Sub"), (fold_arithmetic,)),
            "BatchNormalization": (fold_batch_norm,),
            "Conv": (_fuse_pad, _drop_zero_bias),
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


def _fuse_pad(rewriter: FullRewriter, node: ir.Node) -> bool:
    """Move a Pad of zeros around the spatial axes into the Conv's `pads`."""
    pad = fusable_producer(rewriter, node, "Pad")
    padding = rewriter.operation(pad)
    conv = rewriter.operation(node)
    pads = known(padding.ints(1, "pads"))
    rank = len(pads) // 2
    if not _pads_with_zeros(padding) or conv.attribute("auto_pad", "NOTSET") != "NOTSET":
        return False
    if rank < 3 or min(pads) < 0:
        return False
    spatial = (*pads[2:rank], *pads[rank + 2 :])
    own = conv.attribute("pads", [0] * len(spatial))
    if sum(spatial) != sum(pads) or len(own) != len(spatial):
        return False
    attributes = {**node.attributes, "pads": [a + b for a, b in zip(own, spatial, strict=True)]}
    return rewriter.change(node, "Conv", [pad.inputs[0], *node.inputs[1:]], attributes)


def _pads_with_zeros(pad: Operation) -> bool:
    """Whether a Pad fills with zeros, and has no `axes` operand."""
    fill = known(known(pad.operands[2]).tensor).numpy() if pad.has(2) else pad.attribute("value", 0)
    return pad.attribute("mode", "constant") == "constant" and not np.any(fill) and not pad.has(3)


def _drop_zero_bias(rewriter: FullRewriter, node: ir.Node) -> bool:
    """Drop a bias that is an Expand of zero.

    The dynamo exporter writes one where a convolution has no bias, and folding leaves it in a shared body.
    """
    expand = known(rewriter.made_by(node.inputs[2] if len(node.inputs) > 2 else None, "Expand"))
    fill = known(rewriter.fact(known(expand.inputs[0])).tensor)
    return fill.size == 1 and not fill.numpy().any() and rewriter.change(node, "Conv", node.inputs[:2])
