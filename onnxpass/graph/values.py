"""Questions about one value, each answered in constant time."""

import onnx_ir as ir

from onnxpass.graph.ir_private import uses_of
from onnxpass.ops.shapes.facts import MAX_ITEMS


def is_needed(value: ir.Value) -> bool:
    """Whether a node consumes the value, or it is an output of its graph."""
    return bool(uses_of(value)) or value.is_graph_output()


def has_one_consumer(value: ir.Value) -> bool:
    """Whether the value is used exactly once, and is no output of its graph."""
    return len(uses_of(value)) == 1 and not value.is_graph_output()


def is_scalar_or_sizes(tensor: ir.TensorProtocol) -> bool:
    """Whether a tensor is a scalar, or a few axes or sizes. Others are weights, and are never merged."""
    return not tensor.shape.rank() or (tensor.dtype == ir.DataType.INT64 and tensor.size <= MAX_ITEMS)
