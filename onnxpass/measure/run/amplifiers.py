"""Finding the *amplifiers*: ops whose result can change much when their operand changes by one bit."""

import onnx_ir as ir

from onnxpass.graph.walking import operands
from onnxpass.measure.run.rounding import is_rounded

# A last bit of their first operand is worth more in their result, but means no more.
_AMPLIFIERS = frozenset(
    """DynamicQuantizeLinear DynamicQuantizeLSTM DynamicQuantizeMatMul Erf FastGelu Gelu QuantizeLinear
    Sigmoid Tanh""".split()
)
# These count only for activations. In a size or a position, a last bit is a real fault.
_ROUNDING = ("Cast", "Ceil", "Floor", "Round")
_EXACT_CASTS = (ir.DataType.BOOL, ir.DataType.DOUBLE, ir.DataType.FLOAT)


def is_amplifier(node: ir.Node) -> bool:
    if node.op_type == "Cast":  # Not those that `round_each_op` adds.
        is_added = any(map(is_rounded, node.predecessors()))
        return not is_added and getattr(node.attributes.get("to"), "value", None) not in _EXACT_CASTS
    return node.op_type in _AMPLIFIERS or node.op_type in _ROUNDING


def amplified_operands(model: ir.Model) -> dict[ir.Value, str]:
    """Map the operand of each amplifier in the main graph to the amplifier's op type."""
    activations = _float_inputs_and_matrices(model.graph)
    found: dict[ir.Value, str] = {}
    for node in model.graph:
        if node.op_type not in ("Shape", "Size") and not activations.isdisjoint(operands(node)):
            activations.update(node.outputs)
        value = node.inputs[0] if is_amplifier(node) and node.inputs else None
        if value is not None and (node.op_type not in _ROUNDING or value in activations):
            found[value] = node.op_type
    return found


def _float_inputs_and_matrices(graph: ir.Graph) -> set[ir.Value]:
    matrices = (v for v in graph.initializers.values() if v.const_value and len(v.const_value.shape) > 1)
    return {value for value in (*graph.inputs, *matrices) if value.dtype and value.dtype.is_floating_point()}
