"""Telling whether two models differ only because an op amplifies rounding.

A quantizer flips a code if its operand moves by one bit, and a sigmoid near zero is noise. So the second
model runs again, and wherever such an op's operand is the first model's but for rounding, it gets exactly
that. If the outputs then agree, nothing else differs.
"""

from collections import defaultdict
from typing import Any

import onnx_ir as ir

from onnxpass.verifier.compare import Array
from onnxpass.verifier.pieces import observe
from onnxpass.verifier.runtime import Runtime
from onnxpass.verifier.settings import Feeds
from onnxpass.verifier.spilling import Spill
from onnxpass.verifier.traces import distance, rounding

# A last bit of their first operand is worth more in their result, but means no more. Floor is not among
# them, since it may compute a size.
AMPLIFIERS = frozenset(
    """DynamicQuantizeLinear DynamicQuantizeLSTM DynamicQuantizeMatMul Erf QuantizeLinear Sigmoid
    Tanh""".split()
)


def snapped_outputs(
    runtime: Runtime, models: tuple[ir.Model, ir.Model], feeds: tuple[Feeds, Feeds]
) -> dict[str, Any] | None:
    """Return the outputs of the second of two flattened models, with its amplifiers fed like the first's.

    It is None if an operand differs by more than rounding.
    """
    references: dict[tuple[str, tuple[int, ...]], list[ir.Value]] = defaultdict(list)
    stored, outputs = Spill[ir.Value](), {}
    operands = _amplified(models[0])
    for nodes, arrays in observe(runtime, models[0], [feeds[0]]):
        for value in (v for node in nodes for v in node.outputs if v in operands and v in arrays):
            references[operands[value], arrays[value].shape].append(value)
            stored[value] = arrays[value]
    operands = _amplified(models[1])
    for nodes, arrays in observe(
        runtime, models[1], [feeds[1]], ends_piece=lambda node: not operands.keys().isdisjoint(node.outputs)
    ):
        for value in (value for node in nodes for value in node.outputs if value in arrays):
            if value.is_graph_output():
                outputs[value.name or ""] = arrays[value]
            if value in operands and (candidates := references[operands[value], arrays[value].shape]):
                arrays[value] = _take_match(arrays[value], candidates, stored)
                if arrays[value] is None:
                    return None
    return outputs


def _amplified(model: ir.Model) -> dict[ir.Value, str]:
    """Map the operand of each amplifier to the op's type."""
    amplifiers = (node for node in model.graph if node.op_type in AMPLIFIERS and node.inputs)
    return {value: node.op_type for node in amplifiers if (value := node.inputs[0]) is not None}


def _take_match(array: Array, candidates: list[ir.Value], stored: Spill[ir.Value]) -> Array | None:
    """Return the first candidate that is the array but for rounding, and strike it off."""
    for value in candidates:
        reference: Array = stored[value]
        if reference.dtype == array.dtype and distance(reference, array) <= rounding(array, 0):
            candidates.remove(value)
            return reference
    return None
