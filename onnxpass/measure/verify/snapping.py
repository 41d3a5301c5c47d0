"""Telling whether two models differ only because an op amplifies rounding.

A quantizer flips a code if its operand moves by one bit, and a sigmoid near zero is noise. So the second
model runs again, and wherever such an op's operand is the first model's but for rounding, it is *snapped*:
replaced by the first model's. If the outputs then agree, nothing else differs.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import onnx_ir as ir

from onnxpass.measure.compare import Array, distance, is_float, rounding_distance
from onnxpass.measure.run.amplifiers import amplified_operands
from onnxpass.measure.run.pieces import observe
from onnxpass.measure.run.runtime import Runtime
from onnxpass.measure.run.spilling import Spill
from onnxpass.measure.settings import Feeds

# A rewrite may leave a few operands without a counterpart. With more, the models differ.
_MOST_UNMATCHED = 4


def snapped_outputs(
    runtime: Runtime, models: Sequence[ir.Model], feeds: Sequence[Feeds]
) -> dict[str, Any] | None:
    """Return the outputs of the second of two flattened models, with its amplifiers fed like the first's.

    It is None if several operands differ by more than rounding.
    """
    references = _ReferenceOperands(runtime, models[0], feeds[0])
    operands = amplified_operands(models[1])
    outputs = {}
    for nodes, arrays in observe(
        runtime, models[1], [feeds[1]], ends_piece=lambda node: not operands.keys().isdisjoint(node.outputs)
    ):
        for value in (value for node in nodes for value in node.outputs if value in arrays):
            if value.is_graph_output():
                outputs[value.name or ""] = arrays[value]
            if value in operands:
                arrays[value] = references.snap(arrays[value], operands[value])
        if references.unmatched > _MOST_UNMATCHED:
            return None
    return outputs


class _ReferenceOperands:
    """The float operands of the first model's amplifiers, each of which can be matched once.

    Attributes:
        unmatched: How many float arrays had candidates, but were close to none.
    """

    def __init__(self, runtime: Runtime, model: ir.Model, feeds: Feeds) -> None:
        self.unmatched = 0
        self._arrays = Spill[ir.Value]()
        self._candidates: dict[tuple[str, tuple[int, ...]], list[ir.Value]] = defaultdict(list)
        operands = amplified_operands(model)
        for nodes, arrays in observe(runtime, model, [feeds]):
            for value in (v for node in nodes for v in node.outputs if v in operands and v in arrays):
                if is_float(arrays[value]):
                    self._candidates[operands[value], arrays[value].shape].append(value)
                    self._arrays[value] = arrays[value]

    def snap(self, array: Array, op_type: str) -> Array:
        """Return the first model's operand of an `op_type` that equals the array but for rounding.

        If there is none, return the array.
        """
        candidates = self._candidates[op_type, array.shape]
        for value in candidates:
            reference: Array = self._arrays[value]
            if reference.dtype == array.dtype and distance(reference, array) <= rounding_distance(array):
                candidates.remove(value)
                return reference
        if candidates and is_float(array):
            self.unmatched += 1
        return array
