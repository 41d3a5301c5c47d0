"""Rules that replace two consecutive ops by one, or by none."""

import onnx_ir as ir

from onnxpass.graph.values import has_one_consumer
from onnxpass.ops.shapes.dims import as_ints
from onnxpass.ops.shapes.facts import known
from onnxpass.ops.shapes.movement import permutation_of, slices_of
from onnxpass.rewrite.driver import Rule
from onnxpass.rewrite.full_rewriter import FullRewriter
from onnxpass.rewrite.peers import fusable_producer

_T = ir.DataType
# For each dtype, those that hold all its values exactly.
_WIDER = {
    _T.BOOL: (_T.UINT8, _T.INT8, _T.INT32, _T.INT64, _T.FLOAT16, _T.BFLOAT16, _T.FLOAT, _T.DOUBLE),
    _T.INT32: (_T.INT64,),
    _T.FLOAT16: (_T.FLOAT, _T.DOUBLE),
    _T.BFLOAT16: (_T.FLOAT, _T.DOUBLE),
    _T.FLOAT: (_T.DOUBLE,),
}
_FIRST_OPSET_WITH_SLICE_OPERANDS = 10


def _transposes(rewriter: FullRewriter, node: ir.Node) -> bool:
    """Compose the permutations of two Transposes."""
    first = fusable_producer(rewriter, node, "Transpose")
    inner, outer = (permutation_of(rewriter.operation(each)) for each in (first, node))
    if len(inner) != len(outer):
        return False
    permutation = [inner[axis] for axis in outer]
    if permutation == sorted(permutation):
        return rewriter.replace(node, [known(first.inputs[0])])
    return rewriter.change(node, "Transpose", first.inputs, {"perm": permutation})


def _casts(rewriter: FullRewriter, node: ir.Node) -> bool:
    """Skip a lossless Cast that feeds another Cast."""
    first = fusable_producer(rewriter, node, "Cast")
    source = known(rewriter.operation(first).dtype())
    middle, target = (rewriter.operation(each).attribute("to") for each in (first, node))
    if middle not in _WIDER.get(source, ()):
        return False
    if target == source:
        return rewriter.replace(node, [known(first.inputs[0])])
    return (target in _WIDER or target == _T.INT64) and rewriter.change(node, "Cast", first.inputs)


def _involution(rewriter: FullRewriter, node: ir.Node) -> bool:
    """Remove an op that undoes itself: `Neg(Neg(x))` is `x`."""
    return rewriter.replace(node, [known(fusable_producer(rewriter, node, node.op_type).inputs[0])])


def _idempotent(rewriter: FullRewriter, node: ir.Node) -> bool:
    """Remove an op whose repetition changes nothing: `Relu(Relu(x))` is `Relu(x)`."""
    return rewriter.replace(node, fusable_producer(rewriter, node, node.op_type).outputs)


def _slices(rewriter: FullRewriter, node: ir.Node) -> bool:
    """Merge two Slices along different axes."""
    first = fusable_producer(rewriter, node, "Slice")
    if not has_one_consumer(first.outputs[0]) or rewriter.opset < _FIRST_OPSET_WITH_SLICE_OPERANDS:
        return False
    inner, outer = (slices_of(rewriter.operation(each)) for each in (first, node))
    if inner.keys() & outer.keys():
        return False
    axes, cuts = zip(*sorted((inner | outer).items()), strict=True)
    starts, ends, steps = zip(*(known(as_ints(cut)) for cut in cuts), strict=True)
    bounds = [rewriter.constant(numbers, ir.DataType.INT64) for numbers in (starts, ends, axes, steps)]
    return rewriter.change(node, "Slice", [first.inputs[0], *bounds])


def _expands(rewriter: FullRewriter, node: ir.Node) -> bool:
    """Skip an Expand that feeds another, whose target alone gives the result's shape."""
    first = fusable_producer(rewriter, node, "Expand")
    is_enough = known(rewriter.operation(node).argument(1, "")) == rewriter.fact(node.outputs[0]).shape
    return is_enough and rewriter.change(node, "Expand", [first.inputs[0], node.inputs[1]])


def _broadcast_anyway(rewriter: FullRewriter, node: ir.Node) -> bool:
    """Skip an Expand before a binary op whose other operand already has the result's shape."""
    for index, value in enumerate(node.inputs):
        expand = rewriter.made_by(value, "Expand")
        if expand is None:
            continue
        if rewriter.operation(node).shape(1 - index) == rewriter.fact(node.outputs[0]).shape:
            inputs = [expand.inputs[0] if at == index else other for at, other in enumerate(node.inputs)]
            return rewriter.change(node, node.op_type, inputs)
    return False


RULES: dict[str, tuple[Rule, ...]] = {
    **dict.fromkeys(("Neg", "Not"), (_involution,)),
    **dict.fromkeys(("Abs", "Relu"), (_idempotent,)),
    **dict.fromkeys(("Add", "And", "Div", "Mul", "Or", "Sub"), (_broadcast_anyway,)),
    "Cast": (_casts,),
    "Expand": (_expands,),
    "Slice": (_slices,),
    "Transpose": (_transposes,),
}
