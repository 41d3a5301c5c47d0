"""Let a convolution do the work of its neighbours: the Pad before it and the BatchNormalization after it."""

import math
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from onnxpass.analysis.evaluation.evaluate import deferred
from onnxpass.analysis.graphs import nested_nodes
from onnxpass.analysis.shapes.facts import Fact, known
from onnxpass.framework.base import Pass, Result
from onnxpass.rewrite.driver import RewriteReport, RuleStep, run_steps
from onnxpass.rewrite.layers import fusable_producer
from onnxpass.rewrite.rewriter import Rewriter
from onnxpass.rewrite.values import has_one_reader
from onnxpass.tensors.files import SparseTensor
from onnxpass.tensors.layouts import reshaped
from onnxpass.tensors.recipes import elementwise

_LINEAR = ("Conv", "ConvTranspose", "Gemm")
_FLOATS = (ir.DataType.FLOAT, ir.DataType.DOUBLE, ir.DataType.FLOAT16, ir.DataType.BFLOAT16)


class FuseConvolutions(Pass, built_in=True):
    """Fuse a Pad into the Conv after it, and a BatchNormalization into the Conv or Gemm before it.

    The results change by rounding.
    """

    def call(self, model: ir.Model) -> Result[RewriteReport]:
        return run_steps(model, [Convolutions()])


class Convolutions(RuleStep):
    name = "fuse-convolutions"

    def __init__(self) -> None:
        self.rules = {"BatchNormalization": (_batch_norm,), "Conv": (_padding, _zero_bias)}

    def conclude(self, rewriter: Rewriter) -> int:
        count = 0
        for function in rewriter.model.functions.values():
            rewriter.enter(function.graph)
            count += sum(_follows_passed_weight(rewriter, node) for node in nested_nodes(function.graph))
        if count:
            self.notes = (
                f"left {count} BatchNormalization in function bodies whose weights are inputs; "
                "to fuse them, optimize before making the functions",
            )
        return 0


def _follows_passed_weight(rewriter: Rewriter, node: ir.Node) -> bool:
    is_norm = node.op_type == "BatchNormalization" and rewriter.understands(node)
    first = rewriter.made_by(node.inputs[0], *_LINEAR) if is_norm else None
    return first is not None and any(value and value.is_graph_input() for value in first.inputs[1:2])


def _padding(rewriter: Rewriter, node: ir.Node) -> bool:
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


def _zero_bias(rewriter: Rewriter, node: ir.Node) -> bool:
    """The dynamo exporter expands a zero for a missing bias, which no fold removes from a shared body."""
    expand = known(rewriter.made_by(node.inputs[2] if len(node.inputs) > 2 else None, "Expand"))
    fill = known(rewriter.fact(known(expand.inputs[0])).tensor)
    return fill.size == 1 and not fill.numpy().any() and rewriter.change(node, "Conv", node.inputs[:2])


def _batch_norm(rewriter: Rewriter, node: ir.Node) -> bool:
    first = known(rewriter.made_by(node.inputs[0], *_LINEAR))
    norm, op = rewriter.operation(node), rewriter.operation(first)
    is_inference = (
        len(node.outputs) == 1 and not norm.attribute("training_mode") and norm.attribute("spatial", 1)
    )
    # A weight that another node reads would be stored twice.
    is_private = has_one_reader(first.outputs[0]) and has_one_reader(known(first.inputs[1]))
    if not is_inference or not is_private or first.graph is not node.graph:
        return False
    weight = known(known(op.operands[1]).tensor)
    is_dense_float = weight.dtype in _FLOATS and not isinstance(weight, SparseTensor)
    if not is_dense_float:
        return False
    scale, shift, mean, variance = (_doubles(fact) for fact in norm.operands[1:])
    bias = _doubles(op.operands[2]) * op.attribute("beta", 1.0) if op.has(2) else np.zeros(1)
    with np.errstate(all="ignore"):
        factor = scale / np.sqrt(variance + norm.attribute("epsilon", 1e-5))
    grouped, spread = _channel_layout(rewriter, first, weight.shape.numpy())
    if factor.shape != (np.prod(spread),) or bias.shape[-1:] not in ((), (1,), factor.shape):
        return False

    wide = np.float64 if weight.dtype == ir.DataType.DOUBLE else np.float32
    factors = ir.Tensor(factor.astype(wide).reshape(spread))
    scaled = reshaped(
        elementwise(np.multiply, weight.dtype, reshaped(weight, grouped), factors), weight.shape.numpy()
    )
    with np.errstate(all="ignore"):
        new_bias = ((bias - mean) * factor + shift).astype(weight.dtype.numpy())
        # In float16 the product can overflow where the two steps did not.
        if not np.isfinite(new_bias).all() or (
            weight.dtype.itemsize < 4 and not np.isfinite(scaled.numpy()).all()
        ):
            return False
    stem = str(known(first.inputs[1]).name)
    inputs = [
        first.inputs[0],
        rewriter.constant(deferred(scaled), name=f"{stem}_fused"),
        rewriter.constant(new_bias, weight.dtype, f"{stem.removesuffix('weight')}bias_fused"),
    ]
    attributes = {**first.attributes, "beta": None}
    fused = rewriter.before(node, first).node(
        first.op_type, *inputs, outputs=[f"{node.outputs[0].name}_fused"], **attributes
    )
    return rewriter.replace(node, fused.outputs)


def _doubles(fact: Fact | None) -> np.ndarray:
    return known(known(fact).tensor).numpy().astype(np.float64)


def _channel_layout(rewriter: Rewriter, node: ir.Node, shape: Sequence[int]) -> tuple[list[int], list[int]]:
    """A shape for the weight, and one in which a factor for each output channel broadcasts against it."""
    op = rewriter.operation(node)
    if node.op_type == "ConvTranspose":
        groups = op.attribute("group", 1)
        return [groups, shape[0] // groups, shape[1], math.prod(shape[2:])], [groups, 1, shape[1], 1]
    if node.op_type == "Gemm" and not op.attribute("transB"):
        return list(shape), [1, shape[1]]
    return [shape[0], math.prod(shape[1:])], [shape[0], 1]
