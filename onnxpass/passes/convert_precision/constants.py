"""Finding the constants that half precision cannot hold."""

import functools
import math
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from onnxpass.graph.weights import stored_tensors
from onnxpass.ops.shapes.facts import known
from onnxpass.ops.traits import PRODUCTS
from onnxpass.passes.activations import NORMS, are_whole_numbers, is_matrix, sample_of
from onnxpass.passes.convert_precision.floats import DEQUANTIZERS, Floats
from onnxpass.tensors import recipes
from onnxpass.tensors.layouts import original
from onnxpass.tensors.quantizing import Scales
from onnxpass.tensors.recipes import Tensor
from onnxpass.tensors.tiles import SMALL_ELEMENTS

# Adding a constant this large to an activation costs five of its bits.
_LARGEST_OFFSET = 32
_LARGEST_CODE = 128


class Limits(NamedTuple):
    """The magnitudes of a type. Three masks of the size `fill`, and a score, add up to a finite number."""

    least_normal: float
    last_exact_integer: int
    largest: float
    fill: float


LIMITS = {
    ir.DataType.FLOAT16: Limits(2.0**-14, 2048, 65504.0, 20000.0),
    ir.DataType.BFLOAT16: Limits(0.0, 256, 3.38e38, 1e38),
}


class Extremes(NamedTuple):
    """The least and the greatest finite element. Without any, `low` is above `high`."""

    low: float = math.inf
    high: float = -math.inf

    @classmethod
    def of(cls, array: np.ndarray) -> "Extremes":
        numbers = array.astype(np.float32) if array.itemsize < 4 else array
        ends = numbers.min(initial=np.inf), numbers.max(initial=-np.inf)
        if not np.isfinite(ends).all():
            numbers = numbers[np.isfinite(numbers)]
            ends = numbers.min(initial=np.inf), numbers.max(initial=-np.inf)
        return cls(*map(float, ends))

    @property
    def peak(self) -> float:
        return max(-self.low, self.high, 0.0)


class Scanner:
    """Finds the extremes of tensors, and reads each weight at most once."""

    def __init__(self) -> None:
        self._found: dict[Tensor, Extremes] = {}

    def extremes(self, tensor: Tensor) -> Extremes:
        """For the scales of a quantized matrix, these are the matrix's."""
        source = original(tensor.sources[0] if isinstance(tensor, Scales) else tensor)[0]
        if source not in self._found:
            lows, highs = zip(Extremes(), *map(Extremes.of, recipes.pieces(source)), strict=True)
            self._found[source] = Extremes(min(lows), max(highs))
        return self._found[source]


class Constants:
    """A model's float constants, sorted by whether they fit the half type.

    Attributes:
        stored: The initializers and the results of Constant nodes.
        tensors: Those, and the value of each ConstantOfShape.
        scales: The values that dequantizers take their scales from.
        too_large: The constants that overflow, also computed ones, each with its largest magnitude.
        unfit: Those, the ones that underflow, the offsets that would swamp an activation, and tables of
            integers that would be rounded.
    """

    def __init__(self, floats: Floats, scanner: Scanner) -> None:
        self._floats, self._scanner, self._limits = floats, scanner, LIMITS[floats.half]
        flow = floats.flow
        given = dict(stored_tensors(floats.rewriter.model))
        self.stored = {
            v: t for v, t in given.items() if t.dtype.is_floating_point() and not v.is_graph_input()
        }
        self.tensors = self.stored | {
            op.outputs[0]: attribute.value
            for op in flow.ops
            if op.op_type == "ConstantOfShape" and op.outputs
            if (attribute := known(op.node).attributes.get("value")) and attribute.value is not None
            if attribute.value.dtype.is_floating_point()
        }
        scales = (op.inputs[DEQUANTIZERS[op.op_type]] for op in flow.ops if op.op_type in DEQUANTIZERS)
        self.scales = flow.upstream(filter(None, scales), lambda op, at: op.moves)
        defaults = {v: t for v, t in given.items() if t.dtype.is_floating_point() and v.is_graph_input()}
        ends = {value: self._extremes(value, tensor) for value, tensor in (self.tensors | defaults).items()}
        ends |= {value: Extremes.of(elements) for value, elements in floats.folded.items()}
        self.too_large = {v: end.peak for v, end in ends.items() if end.peak > self._limits.largest}
        too_small = {v for v, end in ends.items() if 0 < end.peak < self._limits.least_normal}
        added = (value for op in flow.ops if op.op_type in ("Add", "Sub") for value in op.inputs)
        addends = flow.upstream(filter(None, added), lambda op, at: op.moves and op.op_type != "Where")
        biases = self._biases()
        offsets = {v for v in (addends | biases) & ends.keys() if self._is_offset(v, ends[v])}
        # A tiny bias changes nothing, unless it is one of `Activations.guards`.
        harmless = {v for v in too_small & addends if v in self.tensors and not is_matrix(self.tensors[v])}
        integers = (
            v
            for v, tensor in self.stored.items()
            if ends[v].high > self._limits.last_exact_integer and is_matrix(tensor)
            if are_whole_numbers(sample_of(tensor))
        )
        least = self._limits.least_normal
        divisors = (v for v in self._divisors() & ends.keys() if 0 < ends[v].low < least)
        self.unfit = {*self.too_large, *(too_small - harmless - biases), *offsets, *integers, *divisors}

    def overflowing_weights(self) -> list[tuple[ir.Value, float]]:
        """Return the stored tensors that overflow, other than scalars and masks, each with its peak."""
        sizable = (v for v in self.too_large if v in self.stored and self.stored[v].size > 1)
        extremes = {value: self._scanner.extremes(self.stored[value]) for value in sizable}
        return [(v, self.too_large[v]) for v, ends in extremes.items() if ends.high > 0 or v in self.scales]

    def _is_offset(self, value: ir.Value, ends: Extremes) -> bool:
        """Whether adding the constant would swamp all of an activation or, for a vector, most of it."""
        tensor = self.stored.get(value)
        if tensor is None or is_matrix(tensor) or ends.peak <= _LARGEST_OFFSET:
            return math.inf > max(ends.low, -ends.high) > _LARGEST_OFFSET
        return bool(np.median(np.abs(sample_of(tensor))) > _LARGEST_OFFSET)

    def _extremes(self, value: ir.Value, tensor: Tensor) -> Extremes:
        if tensor.size > SMALL_ELEMENTS and self._is_sure_to_fit(value, tensor):
            return Extremes(-1.0, 1.0)
        found = self._scanner.extremes(tensor)
        if (
            value in self.scales
            and not isinstance(tensor, Scales)
            and found.peak >= self._limits.least_normal
        ):
            return Extremes(0.0, found.peak * _LARGEST_CODE)
        return found

    def _is_sure_to_fit(self, value: ir.Value, tensor: Tensor) -> bool:
        """Whether a weight need not be read. bfloat16 has the range of float32, but for masks of its end."""
        source = original(tensor.sources[0] if isinstance(tensor, Scales) else tensor)[0]
        if source.dtype in (ir.DataType.FLOAT16, self._floats.half):
            return value not in self.scales or isinstance(tensor, Scales)
        return self._floats.half == ir.DataType.BFLOAT16 and value not in self._not_only_multiplied

    def _divisors(self) -> set[ir.Value]:
        """Return the values of which each element has to stay above zero."""
        flow = self._floats.flow
        norms = (op for op in flow.ops if op.op_type == "BatchNormalization")
        variances = (op.inputs[4] for op in norms if min(self._floats.settings(op, "epsilon", 1e-5)) < 1e-6)
        divisors = (op.inputs[1] for op in flow.ops if op.op_type == "Div")
        return flow.upstream(filter(None, (*variances, *divisors)), lambda op, at: op.moves)

    def _biases(self) -> set[ir.Value]:
        """Return the constants that layers and norms only add."""
        floats = self._floats
        ops = (
            op
            for op in floats.flow.ops
            if op.op_type in ("Conv", "ConvTranspose", "Gemm") or op.op_type in NORMS
        )
        return floats.flow.upstream(
            filter(None, (v for op in ops for v in op.inputs[2:])), lambda op, at: op.moves
        )

    @functools.cached_property
    def _not_only_multiplied(self) -> set[ir.Value]:
        flow = self._floats.flow
        ops = (
            op for op in flow.ops if not (op.moves or op.op_type in PRODUCTS or op.op_type in DEQUANTIZERS)
        )
        return flow.upstream((value for op in ops for value in op.inputs if value), lambda op, at: op.moves)
