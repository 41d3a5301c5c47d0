"""Exact rewrites of the nodes that TensorRT would misread, into nodes that it reads rightly."""

import onnx_ir as ir

from onnxpass.ops.shapes.dims import as_ints
from onnxpass.ops.shapes.facts import known, require
from onnxpass.ops.shapes.windows import last_window_starts_inside, windows_of
from onnxpass.ops.versions import default_of
from onnxpass.rewrite.driver import Rule
from onnxpass.rewrite.full_rewriter import FullRewriter
from onnxpass.targets.decomposing import decompose
from onnxpass.targets.tensorrt.ops import objection
from onnxpass.targets.tensorrt.reading import OTHER_DEFAULTS, WITHOUT_AXES, misreading

_STATES = (5, 6)  # The inputs of a recurrent op that hold its first state.


def _is_misread(rewriter: FullRewriter, node: ir.Node) -> bool:
    return misreading(rewriter.operation(node), rewriter.fact(node.outputs[0]).dtype) is not None


def _write_defaults(rewriter: FullRewriter, node: ir.Node) -> bool:
    """Set the attributes for which the parser has other defaults than ONNX."""
    names = [name for name in OTHER_DEFAULTS[node.op_type] if name not in node.attributes]
    defaults = {name: default_of(node.op_type, rewriter.opset, name) for name in names}
    return bool(defaults) and rewriter.change(
        node, node.op_type, node.inputs, {**node.attributes, **defaults}
    )


def _attention(rewriter: FullRewriter, node: ir.Node) -> bool:
    """Decompose an Attention that TensorRT would reject or misread."""
    is_rejected = objection(rewriter.operation(node), rewriter.fact(node.outputs[0]).dtype)
    return bool(is_rejected or _is_misread(rewriter, node)) and decompose(rewriter, node)


def _one_group(rewriter: FullRewriter, node: ir.Node) -> bool:
    """Decompose a GroupNormalization with one group, which the parser applies to each channel."""
    return rewriter.operation(node).attribute("num_groups") == 1 and decompose(rewriter, node)


def _time_first(rewriter: FullRewriter, node: ir.Node) -> bool:
    """Transpose around a recurrent op with `layout=1`, whose inputs and results have the batch first."""
    if not rewriter.operation(node).attribute("layout"):
        return False
    inputs = [
        rewriter.op("Transpose", value, perm=[1, 0, 2]) if value and index in (0, *_STATES) else value
        for index, value in enumerate(node.inputs)
    ]
    require(not any(rewriter.may_be_omitted(value) for value in node.inputs if value))
    inner = rewriter.node(
        node.op_type, *inputs, outputs=len(node.outputs), **{**node.attributes, "layout": None}
    )
    orders = ([2, 0, 1, 3], [1, 0, 2], [1, 0, 2])
    results = [
        rewriter.op("Transpose", value, perm=perm) for value, perm in zip(inner.outputs, orders, strict=False)
    ]
    return rewriter.replace(node, results)


def _depth_last(rewriter: FullRewriter, node: ir.Node) -> bool:
    """Replace SpaceToDepth in the mode CRD by the mode DCR and a Gather that reorders the channels."""
    op = rewriter.operation(node)
    if op.attribute("mode") != "CRD":
        return False
    (channels,) = known(as_ints(op.shape()[1:2]))
    size = op.attribute("blocksize")
    order = [place * channels + channel for channel in range(channels) for place in range(size * size)]
    blocks = rewriter.op("SpaceToDepth", node.inputs[0], blocksize=size)
    return rewriter.change(node, "Gather", [blocks, rewriter.constant(order)], {"axis": 1})


def _rounded_down(rewriter: FullRewriter, node: ir.Node) -> bool:
    """Drop a `ceil_mode` that adds only windows which start in the padding, and so do not count."""
    op = rewriter.operation(node)
    require(_is_misread(rewriter, node) and op.attribute("auto_pad", "NOTSET") == "NOTSET")
    for size, window in zip(known(as_ints(op.shape()[2:])), windows_of(op), strict=True):
        (room,) = known(as_ints([size + window.before + window.after - window.extent]))
        is_even = room % window.stride == 0
        require(is_even == last_window_starts_inside(size, window))
    return rewriter.change(node, node.op_type, node.inputs, {**node.attributes, "ceil_mode": None})


def _elementwise(rewriter: FullRewriter, node: ir.Node) -> bool:
    """Replace a reduction over no axis by what it does to each element."""
    op = rewriter.operation(node)
    op_type = WITHOUT_AXES[node.op_type]
    require(op.attribute("noop_with_empty_axes") and not op.ints(1, "axes"))
    return rewriter.change(node, op_type, [node.inputs[0]] * (2 if op_type == "Mul" else 1), {})


RULES: dict[str, tuple[Rule, ...]] = {
    **dict.fromkeys(OTHER_DEFAULTS, (_write_defaults,)),
    **dict.fromkeys(WITHOUT_AXES, (_elementwise,)),
    **dict.fromkeys(("AveragePool", "MaxPool"), (_rounded_down,)),
    **dict.fromkeys(("GRU", "LSTM", "RNN"), (_time_first,)),
    "Attention": (_attention,),
    "GroupNormalization": (_one_group,),
    "SpaceToDepth": (_depth_last,),
}
