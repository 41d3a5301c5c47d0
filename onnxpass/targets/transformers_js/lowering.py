"""Replacing the ops that the browser lacks, gets wrong, or runs off the GPU."""

import numpy as np
import onnx_ir as ir

from onnxpass.graph.walking import all_nodes
from onnxpass.ops.shapes.dims import as_ints
from onnxpass.ops.shapes.facts import known, require
from onnxpass.rewrite.driver import RuleStep
from onnxpass.rewrite.full_rewriter import FullRewriter
from onnxpass.targets.decomposing import decompose

GROUPED_QUERY = "com.microsoft.GroupQueryAttention"
LOOKUP = "com.microsoft.GatherBlockQuantized"
_SINK = 11  # The position of GroupQueryAttention's input head_sink.
_FIRST_OPSET_WITH_AXES_INPUTS = 13


def _setting(rewriter: FullRewriter, node: ir.Node, name: str, default: int | None = None) -> int:
    """Return an integer attribute that is the same in all calls."""
    first, *others = rewriter.settings(node, name, default)
    require(all(other == first for other in others))
    return int(known(first))


def _spell_out_lookup(rewriter: FullRewriter, node: ir.Node) -> bool:
    """Replace GatherBlockQuantized by lookups of the rows' bytes, their codes, and their scales."""
    op, constant = rewriter.op, rewriter.constant
    table, ids, scales = map(known, node.inputs[:3])
    zero_points = next(iter(node.inputs[3:]), None)
    bits = _setting(rewriter, node, "bits", 4)
    block = _setting(rewriter, node, "block_size", 128)
    require(
        rewriter.opset >= _FIRST_OPSET_WITH_AXES_INPUTS and rewriter.fact(table).dtype == ir.DataType.UINT8
    )
    require(_setting(rewriter, node, "gather_axis", 0) == 0 and _setting(rewriter, node, "quantize_axis", 1))
    shape = known(as_ints(rewriter.fact(table).shape))
    require(len(shape) == 2)
    blocks, rest = divmod(shape[1] * 8 // bits, block)
    require(blocks and not rest)
    leading = [0] * len(known(rewriter.fact(ids).shape))
    dtype = known(rewriter.fact(scales).dtype)
    # For each byte, the codes that it holds, from its lowest bits up.
    codes = np.arange(256)[:, None] >> np.arange(0, 8, bits) & (1 << bits) - 1
    numbers = constant(codes - (0 if zero_points else 1 << bits - 1), dtype)

    def unpacked(packed: ir.Value, *row_shape: int) -> ir.Value:
        rows = op("Cast", op("Gather", packed, ids), to=ir.DataType.INT32)
        return op("Reshape", op("Gather", numbers, rows), constant([*leading, *row_shape]))

    rows = unpacked(table, blocks, block)
    if zero_points is not None:
        per_byte = 8 // bits
        offsets = unpacked(zero_points, -(-blocks // per_byte) * per_byte, 1)
        rows = op("Sub", rows, op("Slice", offsets, constant([0]), constant([blocks]), constant([-2])))
    rows = op("Mul", rows, op("Unsqueeze", op("Gather", scales, ids), constant([-1])))
    return rewriter.replace(node, op("Reshape", rows, constant([*leading, blocks * block])))


def _avoid_flash_attention(rewriter: FullRewriter, node: ir.Node) -> bool:
    """Give GroupQueryAttention a smooth softmax whose extra score has no weight.

    WebGPU then takes its plain kernels. Its flash kernel is silently wrong from 32 queries on where the
    GPU's subgroups have 4 lanes.
    """
    require(not _setting(rewriter, node, "smooth_softmax", 0) > 0)
    inputs = [*node.inputs, *[None] * (_SINK + 1 - len(node.inputs))]
    if inputs[_SINK] is None:
        dtype = known(rewriter.fact(known(inputs[0])).dtype)
        sinks = [np.full(heads, dtype.min, dtype.numpy()) for heads in rewriter.settings(node, "num_heads")]
        is_shared = len(set(map(len, sinks))) == 1
        inputs[_SINK] = (
            rewriter.constant(sinks[0]) if is_shared else rewriter.constant_per_call(sinks, "sinks")
        )
    return rewriter.change(node, node.op_type, inputs, {**node.attributes, "smooth_softmax": 1})


def quantizes_activations(model: ir.Model) -> bool:
    """Whether the model has integer products, which only the CPU runs."""
    return any(node.op_type in ("DynamicQuantizeLinear", "QuantizeLinear") for node in all_nodes(model))


class Lowering(RuleStep):
    name = "lower-for-the-browser"

    def start_round(self, rewriter: FullRewriter) -> int:
        self.rules = {
            # Between integer products it is on the CPU anyway, and is the faster form there.
            "Attention": () if quantizes_activations(rewriter.model) else (decompose,),
            LOOKUP: (_spell_out_lookup,),
            GROUPED_QUERY: (_avoid_flash_attention,),
        }
        return 0
