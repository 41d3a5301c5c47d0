"""Questions about one value that steps ask of every node, so each takes constant time."""

import onnx_ir as ir

from onnxpass.graph.ir_private import uses_of
from onnxpass.ops.shapes.facts import MAX_ITEMS


def is_needed(value: ir.Value) -> bool:
    return bool(uses_of(value)) or value.is_graph_output()


def has_one_consumer(value: ir.Value) -> bool:
    return len(uses_of(value)) == 1 and not value.is_graph_output()


def is_scalar_or_sizes(tensor: ir.TensorProtocol) -> bool:
    """A scalar, or a few axes or sizes. Other constants are weights, which stay apart even when equal."""
    return not tensor.shape.rank() or (tensor.dtype == ir.DataType.INT64 and tensor.size <= MAX_ITEMS)
