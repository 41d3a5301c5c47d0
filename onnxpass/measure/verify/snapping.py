"""Telling whether two models differ only because an op amplifies rounding.

A quantizer flips a code if its operand moves by one bit, and a sigmoid near zero is noise. So the second
model runs again, and wherever such an op's operand is the first model's but for rounding, it gets exactly
that. If the outputs then agree, nothing else differs.
"""

from collections import defaultdict
from typing import Any

import onnx_ir as ir

from onnxpass.graph.walking import operands as all_operands
from onnxpass.measure.compare import Array, is_float
from onnxpass.measure.explain.traces import distance, rounding
from onnxpass.measure.run.pieces import observe
from onnxpass.measure.run.rounding import is_rounded
from onnxpass.measure.run.runtime import Runtime
from onnxpass.measure.run.spilling import Spill
from onnxpass.measure.settings import Feeds

# A last bit of their first operand is worth more in their result, but means no more.
_AMPLIFIERS = frozenset(
    """DynamicQuantizeLinear DynamicQuantizeLSTM DynamicQuantizeMatMul Erf FastGelu Gelu QuantizeLinear
    Sigmoid Tanh""".split()
)
# These count only for activations. In a size or a position, a last bit is a real fault.
_ROUNDING = ("Cast", "Ceil", "Floor", "Round")
_EXACT_CASTS = (ir.DataType.BOOL, ir.DataType.DOUBLE, ir.DataType.FLOAT)
# A rewrite may leave a few operands without a counterpart. With more, the models differ.
_MOST_UNMATCHED = 4


def is_amplifier(node: ir.Node) -> bool:
    """Whether the node can make much of a last bit."""
    if node.op_type == "Cast":  # Not those that the verifier itself adds to each half-precision op.
        is_added = any(map(is_rounded, node.predecessors()))
        return not is_added and getattr(node.attributes.get("to"), "value", None) not in _EXACT_CASTS
    return node.op_type in _AMPLIFIERS or node.op_type in _ROUNDING


def snapped_outputs(
    runtime: Runtime, models: tuple[ir.Model, ir.Model], feeds: tuple[Feeds, Feeds]
) -> dict[str, Any] | None:
    """Return the outputs of the second of two flattened models, with its amplifiers fed like the first's.

    It is None if several operands differ by more than rounding.
    """
    references: dict[tuple[str, tuple[int, ...]], list[ir.Value]] = defaultdict(list)
    stored, outputs = Spill[ir.Value](), {}
    operands = _amplified(models[0])
    for nodes, arrays in observe(runtime, models[0], [feeds[0]]):
        for value in (v for node in nodes for v in node.outputs if v in operands and v in arrays):
            if is_float(arrays[value]):
                references[operands[value], arrays[value].shape].append(value)
                stored[value] = arrays[value]
    operands, unmatched = _amplified(models[1]), 0
    for nodes, arrays in observe(
        runtime, models[1], [feeds[1]], ends_piece=lambda node: not operands.keys().isdisjoint(node.outputs)
    ):
        for value in (value for node in nodes for value in node.outputs if value in arrays):
            if value.is_graph_output():
                outputs[value.name or ""] = arrays[value]
            if value in operands and (candidates := references[operands[value], arrays[value].shape]):
                if (match := _take_match(arrays[value], candidates, stored)) is not None:
                    arrays[value] = match
                elif is_float(arrays[value]) and (unmatched := unmatched + 1) > _MOST_UNMATCHED:
                    return None
    return outputs


def _amplified(model: ir.Model) -> dict[ir.Value, str]:
    """Map the operand of each amplifier to the op's type."""
    weights = (v for v in model.graph.initializers.values() if v.const_value and len(v.const_value.shape) > 1)
    activations = {v for v in (*model.graph.inputs, *weights) if v.dtype and v.dtype.is_floating_point()}
    found: dict[ir.Value, str] = {}
    for node in model.graph:
        if node.op_type not in ("Shape", "Size") and not activations.isdisjoint(all_operands(node)):
            activations.update(node.outputs)
        value = node.inputs[0] if is_amplifier(node) and node.inputs else None
        if value is not None and (node.op_type not in _ROUNDING or value in activations):
            found[value] = node.op_type
    return found


def _take_match(array: Array, candidates: list[ir.Value], stored: Spill[ir.Value]) -> Array | None:
    """Return the first candidate that is the array but for rounding, and strike it off."""
    for value in candidates:
        reference: Array = stored[value]
        if reference.dtype == array.dtype and distance(reference, array) <= rounding(array, 0):
            candidates.remove(value)
            return reference
    return None
