"""What quantizing has to know of a mixture of experts: its stacks of matrices, and its router.

Routed experts need nothing, since each has its own Gemm. Dense ones multiply by a whole stack at once:

    MatMul(x, stack)   →   Concat(MatMul(x, stack[0]), MatMul(x, stack[1]), ...)
"""

import math
from collections.abc import Mapping

import onnx_ir as ir

from onnxpass.graph.dataflow import Dataflow, Op
from onnxpass.graph.walking import all_nodes
from onnxpass.graph.weights import stored_tensors
from onnxpass.ops.shapes.dims import as_ints
from onnxpass.ops.shapes.facts import known, require
from onnxpass.passes.rounding_safety.activations import Activations
from onnxpass.rewrite.driver import analyzed, attempt
from onnxpass.rewrite.full_rewriter import FullRewriter
from onnxpass.tensors.layouts import unstacked
from onnxpass.tensors.recipes import Tensor
from onnxpass.tensors.tiles import SMALL_ELEMENTS

_FIRST_OPSET_WITH_SPLIT_SIZES = 13
# A product that scores more candidates is a head, and too large to leave in floats.
_MOST_EXPERTS = 1024


def unstack_products(model: ir.Model, widths: Mapping[ir.Node, int]) -> bool:
    """Give each matrix of a stacked weight its own MatMul, unless `widths` has 0 for the node.

    Return whether there was such a weight.
    """
    stacks = [value for value, tensor in stored_tensors(model) if _is_stack(tensor)]
    if not stacks:
        return False
    uses = Dataflow(model).computing_uses(stacks)
    products = {known(op.node) for op, at in uses if (op.op_type, at) == ("MatMul", 1)}
    is_changed = False
    with analyzed(model) as rewriter:
        for node in [node for node in all_nodes(model) if node in products and widths.get(node) != 0]:
            with rewriter.at(node):
                is_changed |= attempt(rewriter, _unstack, rewriter, node)
    return is_changed


def _is_stack(tensor: Tensor) -> bool:
    shape = tensor.shape.numpy()
    is_float = tensor.dtype.is_floating_point() and tensor.dtype.bitwidth >= 16
    return is_float and len(shape) == 3 and math.prod(shape[1:]) >= SMALL_ELEMENTS


def _unstack(rewriter: FullRewriter, node: ir.Node) -> bool:
    require(rewriter.understands(node) and rewriter.opset >= _FIRST_OPSET_WITH_SPLIT_SIZES)
    op = rewriter.operation(node)
    require(len(op.shape(0)) >= 2 and len(op.shape(1)) == 3)
    x, weight = map(known, node.inputs)
    (count,) = known(as_ints(op.shape(1)[:1]))
    stacks = rewriter.constants(weight)
    require(rewriter.can_pass_in())
    if len(op.shape(0)) == 2:
        x = rewriter.op("Unsqueeze", x, rewriter.constant([0]))
    if op.shape(0)[-3:-2] in ((), (1,)):
        groups = [x] * count
    else:
        require(op.shape(0)[-3] == count)
        groups = [*rewriter.node("Split", x, rewriter.constant([1] * count), axis=-3, outputs=count).outputs]
    name = rewriter.weight_name(weight)
    columns = zip(
        *(rewriter.derive("unstacked", unstacked, [stack], "part") for stack in stacks), strict=True
    )
    products = [
        rewriter.op("MatMul", group, rewriter.constant_per_call(matrices, f"{name}.{at}"))
        for at, (group, matrices) in enumerate(zip(groups, columns, strict=True))
    ]
    return rewriter.replace(node, rewriter.op("Concat", *products, axis=-3))


def find_routers(activations: Activations) -> set[Op]:
    """Return the products whose few results a TopK ranks, to choose what later layers work on."""
    flow = activations.flow
    products = activations.layers - activations.lookups
    rankings = [op for op in flow.ops if op.op_type == "TopK" and op.inputs[0] in activations.learned]
    if not rankings:
        return set()
    operands = (value for op in products for value in op.inputs if value is not None)
    feeding = flow.upstream(operands, lambda op, at: op not in activations.lookups)
    scores = [known(op.inputs[0]) for op in rankings if not feeding.isdisjoint(op.outputs[1:])]

    def width(value: ir.Value) -> object:
        return (activations.rewriter.fact(value).shape or (None,))[-1]

    few = {count for count in map(width, scores) if isinstance(count, int) and count <= _MOST_EXPERTS}
    sources = flow.upstream(scores, lambda op, at: op not in products and activations.carries(op, at))
    return {op for op in products if any(value in sources and width(value) in few for value in op.outputs)}
