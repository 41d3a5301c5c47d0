"""The tensors that a model stores."""

from collections.abc import Iterator

import onnx_ir as ir

from onnxpass.graph.constants import constant_value
from onnxpass.graph.walking import all_graphs


def stored_tensors(model: ir.Model) -> Iterator[tuple[ir.Value, ir.TensorProtocol]]:
    """Yield every initializer and every Constant's output with its tensor, in all graphs."""
    for graph in all_graphs(model):
        yield from ((v, v.const_value) for v in graph.initializers.values() if v.const_value is not None)
        constants = (node.outputs[0] for node in graph if node.op_type == "Constant")
        yield from ((v, tensor) for v in constants if (tensor := constant_value(v)) is not None)


def stored_bytes(model: ir.Model) -> int:
    """Return the size of all stored tensors, counting a shared one once."""
    return sum(tensor.nbytes for tensor in {id(t): t for _, t in stored_tensors(model)}.values())
