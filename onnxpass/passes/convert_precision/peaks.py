"""The observer that a run in float32 reports to: each value's peak, and the ops that amplify rounding."""

from collections import defaultdict
from collections.abc import Iterator, Mapping

import numpy as np
import onnx_ir as ir

from onnxpass.measure.run.pieces import Arrays
from onnxpass.passes.convert_precision.magnitudes import Extremes

# An op that makes its result this much smaller than a rounded operand has lost five bits.
AMPLIFICATION = 32
SCALING = ("Div", "Mul")
# Below this, float16 keeps under five bits of a number.
_FAINT = 2.0**-19


class Peaks:
    """Observes the largest magnitude of each value, and how often an op amplifies its operands' rounding.

    Args:
        lifted: For each output that carries a peak out of a subgraph, the value whose peak it is.

    Attributes:
        found: The peaks of the values that have held a finite number.
        rounded_operands: For each op that may amplify rounding, its operands that depend on a narrowed op.
        amplified: For those ops, how many elements lost five bits, and how many there were.
    """

    def __init__(
        self, rounded_operands: Mapping[ir.Node, list[ir.Value]], lifted: Mapping[ir.Value, ir.Value]
    ) -> None:
        self.found: dict[ir.Value, float] = {}
        self.rounded_operands = rounded_operands
        self.amplified: dict[ir.Node, np.ndarray] = defaultdict(lambda: np.zeros(2, np.int64))
        self._lifted = lifted
        self._undefined: set[ir.Value] = set()
        self._scaling_up: set[ir.Node] = set()

    def see(self, nodes: list[ir.Node], arrays: Arrays) -> None:
        for value, array in arrays.items():
            if isinstance(array, np.ndarray) and array.dtype == np.float32:
                self._see_value(value, array)
        for node in filter(self.rounded_operands.__contains__, nodes):
            result = arrays.get(node.outputs[0])
            if result is not None and result.dtype == np.float32:
                for value in self.rounded_operands[node]:
                    self._see_operand(node, arrays[value], result)

    def is_satisfied(self) -> bool:
        """Whether each value that held only NaN in some run has held a number in another."""
        return self.found.keys() >= self._undefined

    def amplifiers(self) -> Iterator[ir.Node]:
        """Yield the ops that lose five bits in most elements, or that scale underflowing elements up."""
        yield from (node for node, (amplified, total) in self.amplified.items() if 2 * amplified > total)
        yield from self._scaling_up

    def _see_value(self, value: ir.Value, array: np.ndarray) -> None:
        ends = Extremes.of(array)
        if value in self._lifted and ends.high < 0:  # Its subgraph did not run, or it was not finite.
            return
        original = self._lifted.get(value, value)
        if ends.low > ends.high and np.isnan(array).any():
            self._undefined.add(original)
        else:
            self.found[original] = max(self.found.get(original, 0.0), ends.peak)

    def _see_operand(self, node: ir.Node, operand: np.ndarray, result: np.ndarray) -> None:
        if node.op_type not in SCALING:
            self.amplified[node] += _count_amplified(operand, result), result.size
        elif _scales_up_faint_elements(operand, result):
            self._scaling_up.add(node)


def _count_amplified(operand: np.ndarray, result: np.ndarray) -> int:
    """Count the elements of the result that are far smaller than the operand's, but not zero.

    A gate that is subtracted from one does not count: its error is small beside what it multiplies.
    """
    sizes = np.abs(operand)
    if not sizes.max(initial=0) > 1:
        return 0
    return int(np.count_nonzero((sizes / AMPLIFICATION > np.abs(result)) & (result != 0)))


def _scales_up_faint_elements(operand: np.ndarray, result: np.ndarray) -> bool:
    """Whether elements that would underflow, such as one channel's, are scaled up to the result's size."""
    if operand.shape != result.shape:
        return False
    faint = (np.abs(operand) < _FAINT) & (operand != 0)
    if not faint.any():
        return False
    scaled = np.abs(result[faint])
    return bool(scaled.max() > AMPLIFICATION * _FAINT and np.linalg.norm(scaled) > np.linalg.norm(result) / 8)
