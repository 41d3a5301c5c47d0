"""Finding the constants that half precision cannot hold."""

import functools
import math
from collections.abc import Iterable

import numpy as np
import onnx_ir as ir

from onnxpass.graph.weights import stored_tensors
from onnxpass.ops.shapes.facts import known
from onnxpass.ops.traits import PRODUCTS
from onnxpass.passes.convert_precision.floats import DEQUANTIZERS, Floats
from onnxpass.passes.convert_precision.magnitudes import LIMITS, Extremes, Scanner, source_of
from onnxpass.passes.rounding_safety.matrices import are_whole_numbers, is_matrix, sample_of
from onnxpass.passes.rounding_safety.op_kinds import NORMS
from onnxpass.tensors.quantizing import Scales
from onnxpass.tensors.recipes import Tensor
from onnxpass.tensors.tiles import SMALL_ELEMENTS

# Adding a constant this large to an activation costs five of its bits.
_LARGEST_OFFSET = 32
# A scale is multiplied by integers of up to this magnitude.
_LARGEST_CODE = 128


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
        self._floats = floats
        self._ops = floats.flow.ops
        self._scanner = scanner
        self._limits = LIMITS[floats.half]
        given = {v: t for v, t in stored_tensors(floats.rewriter.model) if t.dtype.is_floating_point()}
        self.stored = {value: tensor for value, tensor in given.items() if not value.is_graph_input()}
        self.tensors = self.stored | self._fills()
        dequantizers = (op for op in self._ops if op.op_type in DEQUANTIZERS)
        self.scales = self._moved_from(op.inputs[DEQUANTIZERS[op.op_type]] for op in dequantizers)
        # `given` adds the defaults of inputs.
        self._ends = {
            value: self._extremes(value, tensor) for value, tensor in (self.tensors | given).items()
        }
        self._ends |= {value: Extremes.of(elements) for value, elements in floats.folded.items()}
        self.too_large = {v: ends.peak for v, ends in self._ends.items() if ends.peak > self._limits.largest}
        addends = self._addends()
        biases = self._biases()
        self.unfit = {
            *self.too_large,
            *(self._underflowing(addends) - biases),
            *filter(self._is_offset, (addends | biases) & self._ends.keys()),
            *filter(self._has_large_integers, self.stored),
            *self._vanishing_divisors(),
        }

    def overflowing_weights(self) -> list[tuple[ir.Value, float]]:
        """Return the stored tensors that overflow, other than scalars and masks, each with its peak."""
        sizable = (v for v in self.too_large if v in self.stored and self.stored[v].size > 1)
        extremes = {value: self._scanner.extremes(self.stored[value]) for value in sizable}
        return [(v, self.too_large[v]) for v, ends in extremes.items() if ends.high > 0 or v in self.scales]

    def _moved_from(self, values: Iterable[ir.Value | None]) -> set[ir.Value]:
        """Return the values, and all that they come from through ops that only move data."""
        return self._floats.flow.upstream(filter(None, values), lambda op, at: op.moves)

    def _fills(self) -> dict[ir.Value, Tensor]:
        """Return the float `value` attribute of each ConstantOfShape, by the node's result."""
        fills = {}
        for op in self._ops:
            if op.op_type == "ConstantOfShape" and op.outputs:
                attribute = known(op.node).attributes.get("value")
                if attribute and attribute.value is not None and attribute.value.dtype.is_floating_point():
                    fills[op.outputs[0]] = attribute.value
        return fills

    def _underflowing(self, addends: set[ir.Value]) -> set[ir.Value]:
        """Return the constants that lie wholly under the least normal number, except added vectors.

        A tiny bias changes nothing, unless it is one of `Activations.guards`.
        """
        tiny = {value for value, ends in self._ends.items() if 0 < ends.peak < self._limits.least_normal}
        return tiny - {v for v in tiny & addends if v in self.tensors and not is_matrix(self.tensors[v])}

    def _has_large_integers(self, value: ir.Value) -> bool:
        """Whether a stored constant is a table of integers, some of which would be rounded."""
        tensor = self.stored[value]
        is_large = self._ends[value].high > self._limits.last_exact_integer
        return is_large and is_matrix(tensor) and are_whole_numbers(sample_of(tensor))

    def _is_offset(self, value: ir.Value) -> bool:
        """Whether adding the constant would swamp all of an activation or, for a vector, most of it."""
        ends = self._ends[value]
        tensor = self.stored.get(value)
        if tensor is None or is_matrix(tensor) or ends.peak <= _LARGEST_OFFSET:
            return math.inf > max(ends.low, -ends.high) > _LARGEST_OFFSET
        return bool(np.median(np.abs(sample_of(tensor))) > _LARGEST_OFFSET)

    def _extremes(self, value: ir.Value, tensor: Tensor) -> Extremes:
        """Return the range that has to fit. For stored scales, it is that of the dequantized weight."""
        if tensor.size > SMALL_ELEMENTS and self._is_sure_to_fit(value, tensor):
            return Extremes(-1.0, 1.0)
        found = self._scanner.extremes(tensor)
        is_stored_scale = value in self.scales and not isinstance(tensor, Scales)
        if is_stored_scale and found.peak >= self._limits.least_normal:
            return Extremes(0.0, found.peak * _LARGEST_CODE)
        return found

    def _is_sure_to_fit(self, value: ir.Value, tensor: Tensor) -> bool:
        """Whether a weight is known to fit half precision, without reading it.

        It does if it was stored in half precision, unless it holds stored scales. In bfloat16 it also does if
        it is only multiplied: that has the range of float32 but for the very ends, which only a mask holds.
        """
        if source_of(tensor).dtype in (ir.DataType.FLOAT16, self._floats.half):
            return value not in self.scales or isinstance(tensor, Scales)
        return self._floats.half == ir.DataType.BFLOAT16 and value not in self._not_only_multiplied

    def _vanishing_divisors(self) -> set[ir.Value]:
        """Return the positive divisors, and variances without much of an epsilon, that would underflow."""
        norms = (op for op in self._ops if op.op_type == "BatchNormalization")
        variances = (op.inputs[4] for op in norms if min(self._floats.settings(op, "epsilon", 1e-5)) < 1e-6)
        divisors = (op.inputs[1] for op in self._ops if op.op_type == "Div")
        constants = self._moved_from((*variances, *divisors)) & self._ends.keys()
        return {value for value in constants if 0 < self._ends[value].low < self._limits.least_normal}

    def _addends(self) -> set[ir.Value]:
        """Return the values that an Add or a Sub gets, other than through a Where."""
        added = (value for op in self._ops if op.op_type in ("Add", "Sub") for value in op.inputs)
        return self._floats.flow.upstream(
            filter(None, added), lambda op, at: op.moves and op.op_type != "Where"
        )

    def _biases(self) -> set[ir.Value]:
        """Return the biases of layers and norms."""
        ops = (op for op in self._ops if op.op_type in ("Conv", "ConvTranspose", "Gemm", *NORMS))
        return self._moved_from(value for op in ops for value in op.inputs[2:])

    @functools.cached_property
    def _not_only_multiplied(self) -> set[ir.Value]:
        """The values that some op other than a product or a dequantizer computes with."""
        ops = (
            op for op in self._ops if not (op.moves or op.op_type in PRODUCTS or op.op_type in DEQUANTIZERS)
        )
        return self._moved_from(value for op in ops for value in op.inputs)
