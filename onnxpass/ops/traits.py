"""The traits of standard ops: which only move data, which are products, and which are heavy.

Their reviewed versions are in `versions.py`, their shape rules in `shapes/`, and their kernels in
`evaluation/`. Users declare their own ops through `declarations.py`.
"""

import functools

import onnx
import onnx_ir as ir

# They keep all elements and their order, and change only the shape.
VIEWS = ("Flatten", "Reshape", "Squeeze", "Unsqueeze")
# They keep each element exactly once.
PERMUTES = (*VIEWS, "Identity", "Transpose")
# They pick elements of their first operand by position along its axes.
SELECTS = ("Gather", "Slice", "Split")
REPEATS = ("Expand", "Tile")
# All ops that only move data: each element of a result is an element of an operand, perhaps in another dtype.
MOVES = frozenset((*PERMUTES, *SELECTS, *REPEATS)).union(
    "Cast CastLike Concat DepthToSpace GatherElements GatherND SpaceToDepth Where".split()
)
# They sum products of their operands.
PRODUCTS = frozenset({"Conv", "ConvTranspose", "Gemm", "MatMul"})
_HEAVY = PRODUCTS | set(
    """Attention BatchNormalization ConvInteger DeformConv Einsum GroupNormalization GRU InstanceNormalization
    LayerNormalization LogSoftmax LSTM MatMulInteger QLinearConv QLinearMatMul RMSNormalization RNN
    Softmax""".split()
)


@functools.cache
def is_standard_op(domain: str, op_type: str) -> bool:
    return bool(onnx.defs.has(op_type, domain))


def is_heavy(node: ir.Node) -> bool:
    """Whether the node is a product, a convolution, a norm, a softmax or a recurrent layer."""
    return node.op_type in _HEAVY


def is_product(node: ir.Node) -> bool:
    """Whether the node multiplies matrices in any form. A custom op counts if it consumes a stored matrix."""
    if node.domain:
        return any(v is not None and v.is_initializer() and len(v.shape or ()) > 1 for v in node.inputs)
    return node.op_type in _HEAVY and not node.op_type.endswith(("Normalization", "Softmax"))
