"""Making onnxruntime's kernels of the recurrent layers and of the convolutions that carry a state."""

import onnx_ir as ir

from onnxpass.framework.consumer import OpForm
from onnxpass.graph.ir_private import uses_of
from onnxpass.ops import recurrences
from onnxpass.ops.shapes.dims import as_ints
from onnxpass.ops.shapes.facts import UnknownError, known, require
from onnxpass.passes.fuse.matching import consumers_of, either_way, insist_on_kernel, operands_of, shape_of
from onnxpass.rewrite.full_rewriter import FullRewriter
from onnxpass.targets.registry import consumer_of

LINEAR_RULE = f"{recurrences.DOMAIN}.{recurrences.LINEAR_RULE}"
DELTA_RULE = f"{recurrences.DOMAIN}.{recurrences.DELTA_RULE}"
_UPDATE_RULES = {recurrences.LINEAR_RULE: "gated", recurrences.DELTA_RULE: "gated_delta"}
LINEAR_ATTENTION = "com.microsoft.LinearAttention"
_GATES = "com.microsoft.LinearAttentionGate"
_CAUSAL_CONVOLUTION = "com.microsoft.CausalConvWithState"
# Above this, Softplus rounds to its operand in float32.
_SOFTPLUS_IS_LINEAR = 20


def fuse_rule(rewriter: FullRewriter, call: ir.Node) -> bool:
    """Replace a call of a gated rule by LinearAttention, which takes the same operands."""
    body = known(rewriter.model.functions.get(call.op_identifier()))
    require(any(node.op_type == "Scan" for node in body))  # Else the user has replaced the function.
    operands = operands_of(call)
    _insist_on_float_kernel(rewriter, LINEAR_ATTENTION, operands)
    query, _, _, state, *_ = operands
    width, heads, key_size = known(as_ints([shape_of(rewriter, query)[2], *shape_of(rewriter, state)[1:3]]))
    kernel = rewriter.node(
        LINEAR_ATTENTION,
        *operands,
        outputs=2,
        q_num_heads=width // key_size,
        kv_num_heads=heads,
        update_rule=_UPDATE_RULES[call.op_type],
        scale=1.0,
    )
    return rewriter.replace(call, kernel)


def fuse_convolution(rewriter: FullRewriter, convolution: ir.Node) -> bool:
    """Replace a depthwise Conv over a state and the new tokens, and the Slice that gives the next state.

    The activation stays apart, since the kernel's own is slower than onnxruntime's op for it.
    """
    extended, weight = operands_of(convolution)[:2]
    joining = known(rewriter.made_by(extended, "Concat"))
    op = rewriter.operation(convolution)
    require(len(op.shape(1)) == 3 and len(joining.inputs) == 2 and rewriter.operation(joining).axis() == 2)
    channels, per_group, taps = known(as_ints(op.shape(1)))
    require(per_group == 1 and op.attribute("group", 1) == channels and taps > 1)
    require(op.attribute("auto_pad", "NOTSET") in ("NOTSET", "VALID") and not any(op.attribute("pads", ())))
    require(all(size == 1 for name in ("strides", "dilations") for size in op.attribute(name, ())))
    state, tokens = operands_of(joining)
    require(shape_of(rewriter, state)[2] == taps - 1)
    cut = _cut_of_last(rewriter, extended, taps - 1)
    _insist_on_float_kernel(rewriter, _CAUSAL_CONVOLUTION, [extended])
    require(joining.graph is convolution.graph)
    bias = next(iter(convolution.inputs[2:]), None)
    kernel = rewriter.node(_CAUSAL_CONVOLUTION, tokens, weight, bias, state, outputs=2)
    return rewriter.replace(cut, kernel.outputs[1]) and rewriter.replace(convolution, kernel.outputs[0])


def fuse_gates(rewriter: FullRewriter, attention: ir.Node) -> bool:
    """Compute LinearAttention's decay `scale * Softplus(a + bias)` and its rate `Sigmoid(b)` in one op."""
    require(len(attention.inputs) == 6)
    decay, rate = operands_of(attention)[4:]
    shape = shape_of(rewriter, decay)
    require(shape_of(rewriter, rate) == shape and len(shape) == 3)

    def per_token_and_head(node: ir.Node | None) -> tuple[ir.Value, ir.Value]:
        for x, vector in either_way(known(node)):
            if shape_of(rewriter, x) == shape and shape_of(rewriter, vector) == shape[2:]:
                return x, vector
        raise UnknownError

    smooth, scale = per_token_and_head(rewriter.made_by(decay, "Mul"))
    (shifted,) = operands_of(known(rewriter.made_by(smooth, "Softplus")))
    a, bias = per_token_and_head(rewriter.made_by(shifted, "Add"))
    (b,) = operands_of(known(rewriter.made_by(rate, "Sigmoid")))
    _insist_on_float_kernel(rewriter, _GATES, [a, b])
    gates = rewriter.node(_GATES, a, bias, scale, b, outputs=2)
    return rewriter.change(attention, attention.op_type, [*attention.inputs[:4], *gates.outputs])


def drop_softplus_guard(rewriter: FullRewriter, choice: ir.Node) -> bool:
    """Replace `Where(x > 20, x, Softplus(x))` by the Softplus, whose kernel does not overflow."""
    condition, x, smooth = operands_of(choice)
    test = known(rewriter.made_by(condition, "Greater"))
    require(test.inputs[0] is x and known(rewriter.made_by(smooth, "Softplus")).inputs[0] is x)
    require(
        rewriter.fact(x).dtype == ir.DataType.FLOAT and shape_of(rewriter, condition) == shape_of(rewriter, x)
    )
    require((rewriter.numbers(known(test.inputs[1])) >= _SOFTPLUS_IS_LINEAR).all())
    return rewriter.replace(choice, smooth)


def _cut_of_last(rewriter: FullRewriter, extended: ir.Value, count: int) -> ir.Node:
    """Return the Slice that takes the last `count` positions. It and the Conv must be the only consumers."""
    cuts = consumers_of(rewriter, extended, "Slice")
    require(len(cuts) == 1 and len(uses_of(extended)) == 2 and not extended.is_graph_output())
    op = rewriter.operation(cuts[0])
    require(op.ints(1, "starts") == (-count,) and known(op.ints(2, "ends"))[0] >= 2**31 - 1)
    require(op.ints(3, "axes") in ((2,), (-1,)) and op.ints(4, "steps") in (None, (1,)))
    return cuts[0]


def _insist_on_float_kernel(rewriter: FullRewriter, op_type: str, operands: list[ir.Value]) -> None:
    require(all(rewriter.fact(value).dtype == ir.DataType.FLOAT for value in operands))
    insist_on_kernel(consumer_of(rewriter.model), OpForm(op_type, ir.DataType.FLOAT))
