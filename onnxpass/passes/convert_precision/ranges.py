"""Constants that half precision cannot hold: the fills of masks, which shrink, and the others, which stay."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from onnxpass.analysis.constants import SMALL_ELEMENTS
from onnxpass.analysis.dataflow import Op
from onnxpass.analysis.ops import PRODUCTS
from onnxpass.analysis.shapes.facts import known
from onnxpass.passes.convert_precision.floats import DEQUANTIZERS, SHAPE_OPS, Floats, is_matrix
from onnxpass.tensors import recipes
from onnxpass.tensors.layouts import original
from onnxpass.tensors.quantizing import Scales
from onnxpass.tensors.recipes import Tensor


class Limits(NamedTuple):
    """Magnitudes. Three masks of the size `fill`, and a score, add up to a finite number."""

    least_normal: float
    largest: float
    fill: float


LIMITS = {
    ir.DataType.FLOAT16: Limits(2.0**-14, 65504.0, 20000.0),
    ir.DataType.BFLOAT16: Limits(0.0, 3.38e38, 1e38),
}
# A fill is still a fill after these.
_KEEP_FILLS = frozenset(
    "Add Clip Div Max Min Mul Neg Pad ReduceMax ScatterElements ScatterND Sub Trilu".split()
)
_COMPARISONS = ("Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual")


def _extremes(tensor: Tensor) -> tuple[float, float]:
    """The least and the greatest of zero and the finite elements."""
    low = high = 0.0
    for piece in recipes.pieces(tensor):
        numbers = piece.astype(np.float32) if piece.itemsize < 4 else piece
        ends = numbers.min(initial=0), numbers.max(initial=0)
        if not np.isfinite(ends).all():
            numbers = numbers[np.isfinite(numbers)]
            ends = numbers.min(initial=0), numbers.max(initial=0)
        low, high = min(low, float(ends[0])), max(high, float(ends[1]))
    return low, high


class Scanner:
    """Reads each weight at most once."""

    def __init__(self, half: ir.DataType) -> None:
        self._half, self._found = half, dict[Tensor, tuple[float, float]]()

    def extremes(self, tensor: Tensor) -> tuple[float, float]:
        """For scales, those of their matrix. Zeros for a tensor that is sure to fit."""
        source = original(tensor.sources[0] if isinstance(tensor, Scales) else tensor)[0]
        if source not in self._found:
            fits = source.dtype in (ir.DataType.FLOAT16, self._half)
            self._found[source] = (0.0, 0.0) if fits else _extremes(source)
        return self._found[source]


class Ranges:
    """Sorts the constants by size.

    Attributes:
        tensors: The constants, and the values of ConstantOfShape.
        fills: Those that hold a mask's fill. It only has to be far below every score.
        open_masks: The values that an input's elements reach, if that input is used as a mask.
        too_large, too_small: The other constants that do not fit, each with its largest magnitude.
    """

    def __init__(self, floats: Floats, scanner: Scanner) -> None:
        self._floats, self._scanner, self._limits = floats, scanner, LIMITS[floats.half]
        flow, limits = floats.flow, self._limits
        self.tensors = floats.constants | {
            op.outputs[0]: tensor
            for op in flow.ops
            if op.op_type == "ConstantOfShape" and op.outputs
            if (given := known(op.node).attributes.get("value")) and (tensor := given.value) is not None
            if tensor.dtype.is_floating_point()
        }
        ends = {value: self._extremes(value, tensor) for value, tensor in self.tensors.items()}
        peaks = {value: max(-low, high) for value, (low, high) in ends.items()}
        large = (value for value, peak in peaks.items() if peak > limits.fill)
        self.fills = self._masks_among(
            v for v in large if self.tensors[v].size == 1 or ends[v][1] < limits.fill
        )
        holders = flow.downstream(self.fills, self._keeps_fill)
        added = filter(self._is_only_added, floats.rewriter.model.graph.inputs)
        self.open_masks = flow.downstream(self._masks_among(added), lambda op, _: op.moves)
        for op in (op for op in flow.ops if op.node and op.outputs):  # Scalars that are computed.
            result = op.outputs[0]
            if floats.is_real(result) and not any(result in each for each in (peaks, floats.data, holders)):
                sizes = sorted(abs(n) for n in floats.numbers(op, result) if n and np.isfinite(n)) or [0.0]
                peaks[result] = sizes[-1] if sizes[-1] > limits.largest else sizes[0]
        self.too_large = {
            v: peak for v, peak in peaks.items() if peak > limits.largest and v not in self.fills
        }
        self.too_small = {
            value: peak
            for value, peak in peaks.items()
            if 0 < peak < limits.least_normal
            if (tensor := self.tensors.get(value)) is None or tensor.size == 1 or is_matrix(tensor)
        }

    def _extremes(self, value: ir.Value, tensor: Tensor) -> tuple[float, float]:
        readers = list(self._floats.flow.consumers([value])) if tensor.size >= 2 else []
        is_weight = all(op.op_type in PRODUCTS or op.op_type in DEQUANTIZERS for op, _ in readers)
        if self._floats.half == ir.DataType.BFLOAT16 and tensor.size > SMALL_ELEMENTS and is_weight:
            return 0.0, 0.0  # It has the range of float32, but for the last step.
        low, high = self._scanner.extremes(tensor)
        if not isinstance(tensor, Scales) and any(DEQUANTIZERS.get(op.op_type) == at for op, at in readers):
            high = max(-low, high)
            return 0.0, high * 128 if high >= self._limits.least_normal else high
        return low, high

    def _is_only_added(self, value: ir.Value) -> bool:
        readers = self._floats.flow.consumers([value])
        return all(op.op_type in ("Add", *SHAPE_OPS, *_MASK_OPERANDS) for op, _ in readers)

    def _masks_among(self, candidates: Iterable[ir.Value]) -> set[ir.Value]:
        """Those that end only where all very low numbers do the same. Two may be tested for equality."""
        flow, masks = self._floats.flow, set(candidates)
        while True:
            holders = flow.downstream(masks, self._keeps_fill)
            exposed = [
                value
                for value in holders
                if not all(
                    self._keeps_fill(op, at) or self._hides(op, at, holders) for op, at in flow.readers[value]
                )
            ]
            if not exposed:
                return masks
            masks -= flow.upstream(exposed, lambda op, at: op.inputs[at] in holders)  # noqa: B023

    def _keeps_fill(self, op: Op, index: int) -> bool:
        if op.op_type in ("Div", "Mul") and op.inputs[1 - index] in self._floats.learned:
            return False
        return (op.moves or op.op_type in _KEEP_FILLS) and self._floats.carries(op, index)

    def _hides(self, op: Op, index: int, holders: set[ir.Value]) -> bool:
        if op.op_type in _COMPARISONS:
            numbers = self._floats.numbers(op, other := op.inputs[1 - index])
            is_small = bool(numbers) and all(abs(n) < self._limits.fill / 2 or np.isinf(n) for n in numbers)
            return is_small or (op.op_type == "Equal" and other in holders)
        if op.op_type == "Cast":
            return self._floats.dtype(op.outputs[0]) == ir.DataType.BOOL
        is_attention_mask = index == _MASK_OPERANDS.get(op.op_type)
        return is_attention_mask or op.op_type in ("Exp", "IsInf", "IsNaN", "Softmax", *SHAPE_OPS)


_MASK_OPERANDS = {
    "Attention": 3,
    "com.microsoft.Attention": 5,
    "com.microsoft.GroupQueryAttention": 10,
    "com.microsoft.MultiHeadAttention": 5,
}


def shrunk(tensor: Tensor, half: ir.DataType) -> Tensor:
    """A mask, with its finite elements no larger than a fill."""
    fill = LIMITS[half].fill
    return recipes.elementwise(lambda a: np.where(np.isinf(a), a, a.clip(-fill, fill)), tensor.dtype, tensor)
