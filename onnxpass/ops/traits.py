"""What an op is: pure or not, heavy or light. Users declare their own ops here too.

The standard ops' reviewed versions are in `versions.py`, their shape rules in `shapes/`, and their kernels
in `evaluation/`.
"""

import functools

import onnx
import onnx_ir as ir

# They keep the elements and their order.
VIEWS = ("Flatten", "Reshape", "Squeeze", "Unsqueeze")
# Each element of their result is an element of an operand.
MOVES = frozenset(
    """Cast CastLike Concat DepthToSpace Expand Gather GatherElements GatherND Identity Slice SpaceToDepth
    Split Tile Transpose Where""".split()
) | {*VIEWS}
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
    return node.op_type in _HEAVY


def is_product(node: ir.Node) -> bool:
    """Whether it multiplies matrices in any form. A custom op is taken to if it reads a stored one."""
    if node.domain:
        return any(v is not None and v.is_initializer() and len(v.shape or ()) > 1 for v in node.inputs)
    return node.op_type in _HEAVY and not node.op_type.endswith(("Normalization", "Softmax"))
