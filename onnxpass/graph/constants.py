"""Which values are constant, and what they hold."""

import math
from collections.abc import Hashable
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxpass.tensors.tiles import SMALL_ELEMENTS

# A key in the `meta` of a weight that was made a graph input to keep it from being folded. It holds why.
HELD_BECAUSE = "onnxpass.held_because"

_MOST_LITERAL_ELEMENTS = 16
_INPUT_KIND = "pkg.torch.export.graph_signature.InputSpec.kind"
_PLAIN_TYPES = tuple(ir.DataType[name] for name in ("FLOAT", "FLOAT16", "DOUBLE", "INT32", "INT64"))
_QUANTIZED_BIASES = {("DequantizeLinear", 0), ("QLinearConv", 8), ("QGemm", 6)}
_SHORTHANDS = {
    "value_float": np.float32,
    "value_floats": np.float32,
    "value_int": np.int64,
    "value_ints": np.int64,
}


def is_constant_node(node: ir.Node) -> bool:
    return node.op_type == "Constant" and node.domain == ""


def constant_value(value: ir.Value) -> ir.TensorProtocol | None:
    """Return the tensor that `value` holds on every run, or None. Its data is not read.

    An initializer that is also a graph input is not constant, since a caller can override it; nor is a
    Constant that refers to an attribute of its function.

    Example:
        weight = onnxpass.constant_value(node.inputs[1])
        if weight is not None:
            print(weight.shape, weight.numpy().max())
    """
    node = value.producer()
    if node is None:
        return value.const_value if value.is_initializer() and not value.is_graph_input() else None
    if not is_constant_node(node) or len(node.attributes) != 1:
        return None
    (attribute,) = node.attributes.data.values()
    return None if attribute.is_ref() else attribute_tensor(attribute.name, attribute.value)


def attribute_tensor(name: str, value: Any) -> ir.TensorProtocol | None:
    """Return the tensor that a Constant with this attribute holds, or None for strings and sparse ones."""
    if name in _SHORTHANDS:
        return ir.Tensor(np.array(value, _SHORTHANDS[name]))
    return value if name == "value" else None


def tensor_key(tensor: ir.TensorProtocol) -> Hashable:
    """Return a key that only equal tensors share: a small one's content, or a large one's identity."""
    dtype, dims = tensor.dtype, tensor.shape.numpy()
    if math.prod(dims) > SMALL_ELEMENTS:
        return id(tensor)
    return dtype, dims, tuple(tensor.numpy().flat) if dtype == ir.DataType.STRING else tensor.tobytes()


def exact_cast(tensor: ir.TensorProtocol, to: int) -> ir.TensorProtocol | None:
    """Cast a small tensor to the dtype `to`. Return None if a number changes, or a dtype is unusual."""
    if tensor.dtype not in _PLAIN_TYPES or to not in _PLAIN_TYPES:
        return None
    with np.errstate(all="ignore"):
        cast = tensor.numpy().astype(ir.DataType(to).numpy())
    return ir.Tensor(cast) if cast.tolist() == tensor.numpy().tolist() else None


def is_literal(value: ir.Value, tensor: ir.TensorProtocol) -> bool:
    """Whether a constant is a small setting of an op, which a body may hold itself, and no weight.

    Those are a few integers other than a quantized bias, a single number that is no parameter, and the
    operands that steer a Resize.
    """
    if tensor.size > _MOST_LITERAL_ELEMENTS or tensor.dtype == ir.DataType.STRING:
        return False
    if tensor.dtype == ir.DataType.INT32 and tensor.size > 1:
        return not any((use.node.op_type, use.idx) in _QUANTIZED_BIASES for use in value.uses())
    if tensor.dtype in (ir.DataType.INT64, ir.DataType.INT32):
        return True
    if tensor.size <= 1:
        return value.metadata_props.get(_INPUT_KIND) != "PARAMETER"
    return any(use.idx > 0 and use.node.op_type in ("Resize", "Upsample") for use in value.uses())
