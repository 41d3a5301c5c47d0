"""Dropping the optional outputs of a standard op that nothing reads. TensorRT rejects most of them."""

import onnx_ir as ir

from onnxpass.graph.values import is_needed

# These compute their first output alike whatever others they have. That is not so for a Split or a
# BatchNormalization, whose number of outputs says what they compute.
WITH_OPTIONAL_OUTPUTS = frozenset(
    "Attention Dropout GRU LSTM LayerNormalization MaxPool RNN SoftmaxCrossEntropyLoss Unique".split()
)
_PAST_KEY = 4


def drop_unread_outputs(node: ir.Node) -> bool:
    """Cut the unread optional outputs off the end of a standard op's node. Return whether there were any."""
    if node.op_type not in WITH_OPTIONAL_OUTPUTS:
        return False
    count = len(node.outputs)
    while count > 1 and not is_needed(node.outputs[count - 1]):
        count -= 1
    if node.op_type == "Attention" and (count > 1 or any(node.inputs[_PAST_KEY : _PAST_KEY + 1])):
        count = max(count, 3)  # The present keys and values come together, and with any past.
    if count >= len(node.outputs):
        return False
    node.resize_outputs(count)
    return True
