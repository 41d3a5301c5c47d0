"""Classifying a model's floats, so that the lossy passes round only what is known to bear it.

A *layer* is a matrix product, a convolution, an attention or a lookup in a table. Its results, and what is
computed from them, are *learned*. Every table in this file is an allowlist: an op that it does not name gives
results of any magnitude, and needs exact operands.
"""

import functools
from collections.abc import Iterable

import numpy as np
import onnx_ir as ir

from onnxpass.analysis.dataflow import OUTSIDE, Dataflow, Op
from onnxpass.analysis.ops import PRODUCTS, declaration_of, is_random
from onnxpass.analysis.shapes.dims import as_ints
from onnxpass.analysis.shapes.facts import UnknownError, known, require
from onnxpass.analysis.weights import stored_tensors
from onnxpass.rewrite.rewriter import Rewriter

SHAPE_OPS = ("Shape", "Size")
NORMS = frozenset(
    """GroupNormalization InstanceNormalization LayerNormalization RMSNormalization
    SimplifiedLayerNormalization""".split()
)
# Their results lie between -1 and 1, whatever they are given.
BOUNDED = frozenset("Cos Erf HardSigmoid Sigmoid Sign Sin Softmax Softsign Tanh".split())
# Their results are no larger than their largest operand.
NOT_GROWING = frozenset(
    """Abs AveragePool Clip Dropout Gelu GlobalAveragePool GlobalMaxPool HardSwish LeakyRelu Max MaxPool Mean
    Min Mish Neg Pad ReduceMax ReduceMean ReduceMin Relu Swish TensorScatter Trilu""".split()
)
# What networks put between their layers. Rounded operands give rounded results of a like magnitude.
_BETWEEN_LAYERS = NOT_GROWING | NORMS | set(
    """Add BatchNormalization Celu Elu Erf HardSigmoid IsNaN LogSoftmax Mul PRelu Resize RotaryEmbedding
    ScatterElements ScatterND Selu Sigmoid Softmax Softplus Softsign Sub Sum Tanh""".split()
)  # fmt: skip
# They have to compute in full precision, but these operands may be rounded. None stands for all.
_TAKE_ROUNDED: dict[str, int | None] = dict.fromkeys(
    """ArgMax ArgMin DeformConv Div DynamicQuantizeLinear Exp GridSample Hardmax IsInf LRN LpNormalization
    QuantizeLinear ReduceL1 ReduceL2 ReduceLogSumExp ReduceSum ReduceSumSquare RoiAlign Shape Size
    TopK""".split(),
    0,
) | dict.fromkeys(("GRU", "LSTM", "RNN", OUTSIDE))
# An operand near zero matters to them, but not its last digits.
_NEED_RANGE = frozenset("Div Greater GreaterOrEqual Less LessOrEqual Pow Reciprocal Sqrt".split())
_SMALL_INTEGERS = (ir.DataType.BOOL, ir.DataType.INT8, ir.DataType.UINT8)
_LEAVES = ("Constant", "ConstantOfShape")
_MOST_FOLDED_ELEMENTS = 16384
_LONGEST_NORM = 12


def is_matrix(tensor: ir.TensorProtocol) -> bool:
    return sum(size > 1 for size in tensor.shape.numpy()) > 1


class Activations:
    """The sets of values and ops that `convert-precision` and `quantize` decide by. A body counts once.

    Attributes:
        varying: The values that may differ between runs.
        weights: The stored matrices, and what is computed from them before the model runs.
        data: The float inputs, and the floats that are computed from them.
        lookups: The ops that take rows from a weight.
        layers: The lookups and products, and the ops that were declared safe in half precision.
        learned: The results of layers, and the floats that are computed from them.
        normalizers: The norms, and the last Mul or Div of each norm that is written out.
    """

    def __init__(self, rewriter: Rewriter) -> None:
        self.rewriter, model = rewriter, rewriter.model
        self.flow = flow = Dataflow(model)
        stored = dict(stored_tensors(model))
        self.inputs = [value for value in flow.readers if value not in flow.makers and value not in stored]
        drawn = (value for op in flow.ops if op.node and is_random(op.node) for value in op.outputs)
        self.varying = flow.downstream([*self.inputs, *drawn], lambda op, at: True)
        matrices = (value for value, tensor in stored.items() if is_matrix(tensor))
        self.weights = flow.downstream(matrices, lambda op, at: self.varying.isdisjoint(op.outputs))
        self.data = flow.downstream(filter(self.is_real, self.inputs), self.carries)
        self.lookups = {op for op in flow.ops if op.op_type == "Gather" and op.inputs[0] in self.weights}
        products = list(filter(self._is_product, flow.ops))
        sources = self.weights | self.data
        firsts = [*self.lookups, *(op for op in products if not sources.isdisjoint(op.inputs))]
        self.learned = flow.downstream(
            filter(self.is_real, (v for op in firsts for v in op.outputs)), self.carries
        )
        self.layers = {*firsts, *(op for op in products if not self.learned.isdisjoint(op.inputs))}
        self.normalizers = {op for op in flow.ops if op.op_type in NORMS or self._ends_a_norm(op)}

    def dtype(self, value: ir.Value | None) -> ir.DataType | None:
        return None if value is None else self.rewriter.fact(value).dtype

    def is_real(self, value: ir.Value | None) -> bool:
        """Whether the value may be of a float type."""
        return value is not None and ((dtype := self.dtype(value)) is None or dtype.is_floating_point())

    def carries(self, op: Op, index: int) -> bool:
        """Whether the op computes floats from the floats of this operand."""
        if op.op_type in SHAPE_OPS or (op.op_type == "CastLike" and index):
            return False
        return self.is_real(op.inputs[index]) and any(map(self.is_real, op.outputs))

    def elements(self, op: Op, value: ir.Value | None) -> np.ndarray | None:
        """Return what a small constant that the op reads or makes holds in all calls, or None."""
        try:
            with self.rewriter.at(known(op.node)):
                shape = as_ints(self.rewriter.fact(known(value)).shape)
                require(np.prod(known(shape)) <= _MOST_FOLDED_ELEMENTS)
                tensors = self.rewriter.constants(known(value))
        except UnknownError:
            return None
        return np.concatenate([tensor.numpy().astype(np.float64).ravel() for tensor in tensors])

    def is_between_layers(self, op: Op) -> bool:
        """Whether the op is of a kind that may compute in half precision, given operands that fit."""
        if op.op_type == "Div":
            return op.inputs[1] not in self.varying or op.inputs[1] in self.folded
        return op.op_type in _BETWEEN_LAYERS and not self._is_square(op)

    def resets_range(self, op: Op) -> bool:
        """Whether the op's result is small, however large its operands are."""
        return op.op_type in BOUNDED or op in self.normalizers

    @functools.cached_property
    def folded(self) -> dict[ir.Value, np.ndarray]:
        """The small floats that could be computed ahead, such as a scale from a size, with their elements."""
        found = {}
        for op in self.flow.ops:
            is_computed = op.op_type not in _LEAVES and (not op.moves or op.op_type == "Cast")
            for value in filter(self.is_real, op.outputs if is_computed else ()):
                is_activation = value in self.learned or value in self.data
                if not is_activation and (elements := self.elements(op, value)) is not None:
                    found[value] = elements
        return found

    @functools.cached_property
    def unbounded_results(self) -> list[ir.Value]:
        """The floats whose magnitude has nothing to do with a layer's: sizes, sums, powers, integers."""
        makers = (op for op in self.flow.ops if self._is_unbounded(op))
        return [v for op in makers for v in op.outputs if self.is_real(v) and v not in self.folded]

    def passes_range(self, op: Op, index: int) -> bool:
        """Whether the op's result may be out of range if this operand is."""
        is_measured = op in self.layers and op.inputs[index] in self.learned
        is_folded = any(value in self.folded for value in op.outputs[:1])
        return self.carries(op, index) and not (is_measured or is_folded or self.resets_range(op))

    @functools.cached_property
    def exact(self) -> set[Op]:
        """The ops whose results become angles, indices, coordinates or divisors, back to the last layer."""
        demands = [(op, at) for readers in self.flow.readers.values() for op, at in readers]
        demands = [(op, at) for op, at in demands if self.is_real(op.inputs[at]) and self._demands(op, at)]
        of_range = (known(op.inputs[at]) for op, at in demands if op.op_type in _NEED_RANGE)
        of_digits = (known(op.inputs[at]) for op, at in demands if op.op_type not in _NEED_RANGE)
        return self._back_to_layers(of_range, False) | self._back_to_layers(of_digits, True)

    def _back_to_layers(self, values: Iterable[ir.Value], with_first_layers: bool) -> set[Op]:
        """A layer that reads no learned value may be a fixed transform, such as positions times rates."""
        unbounded = self.flow.downstream(self.unbounded_results, self.passes_range)

        @functools.cache
        def is_boundary(op: Op) -> bool:
            operands = [value for value in op.inputs if value in self.varying and self.is_real(value)]
            if op in self.normalizers:
                return not self.learned.isdisjoint(operands)
            if op not in self.layers or op in self.lookups or not unbounded.isdisjoint(operands):
                return False
            is_weighted = op.op_type.endswith("Attention") or not self.weights.isdisjoint(op.inputs)
            return is_weighted and not (with_first_layers and self.learned.isdisjoint(operands))

        def passes(op: Op, index: int) -> bool:
            is_harmless = op.op_type == "Exp" or self._sums_squares(op)
            return self.carries(op, index) and not (is_harmless or is_boundary(op))

        makers = (self.flow.makers.get(value) for value in self.flow.upstream(values, passes))
        return {op for op in makers if op is not None and not is_boundary(op)}

    def _demands(self, op: Op, index: int) -> bool:
        """Whether the op may go wrong if this operand is rounded."""
        if op.op_type in ("Cast", "CastLike"):
            return index == 0 and not any(map(self.is_real, op.outputs))
        if op.op_type in ("Dropout", "Resize"):
            return index > 0
        if op.op_type == "Pow":
            return index > 0 or not (self._exponent(op) or 0) >= 1
        if op.moves or op in self.layers or self.is_between_layers(op) or self._is_square(op):
            return False
        is_foreign = op.node is not None and bool(op.node.domain)
        return not is_foreign and _TAKE_ROUNDED.get(op.op_type, -1) not in (None, index)

    def _is_product(self, op: Op) -> bool:
        if op.node is None:
            return False
        if declared := declaration_of(op.node, self.rewriter.model.opset_imports):
            return declared.half_precision
        return op.op_type in PRODUCTS or op.op_type in ("Attention", "Einsum")

    def _is_unbounded(self, op: Op) -> bool:
        if op.op_type in ("Cast", "CastLike"):
            return not self.is_real(op.inputs[0]) and self.dtype(op.inputs[0]) not in _SMALL_INTEGERS
        if op.op_type == "DequantizeLinear":
            return op.inputs[0] in self.varying
        is_usual = op.moves or op.op_type in _LEAVES or self._is_product(op)
        return not (is_usual or self.is_between_layers(op) or self.resets_range(op))

    def _exponent(self, op: Op) -> float | None:
        """Return the power to which the op raises its operand, if that is the same in all calls."""
        if op.op_type == "Pow":
            elements = self.elements(op, op.inputs[1])
            return float(elements[0]) if elements is not None and len(set(elements)) == 1 else None
        if op.op_type == "Mul" and op.inputs[0] is op.inputs[1]:
            return 2
        return {"Reciprocal": -1, "ReduceSumSquare": 2, "Sqrt": 0.5}.get(op.op_type)

    def _is_square(self, op: Op) -> bool:
        return op.op_type in ("Mul", "Pow") and self._exponent(op) == 2

    def _sums_squares(self, op: Op) -> bool:
        if op.op_type not in ("ReduceMean", "ReduceSum"):
            return op.op_type in ("ReduceL2", "ReduceSumSquare")
        source = self.flow.makers.get(known(op.inputs[0]))
        return source is not None and self._is_square(source)

    def _ends_a_norm(self, op: Op) -> bool:
        """Whether the op divides a value by the root of its own squares."""
        if op.op_type not in ("Div", "Mul") or None in op.inputs:
            return False
        left, right = map(known, op.inputs)
        if op.op_type == "Div":
            return self._power_of_length(right, left) == 1
        return -1 in (self._power_of_length(right, left), self._power_of_length(left, right))

    def _power_of_length(self, value: ir.Value, of: ir.Value) -> float | None:
        """Return p if the value is the length of `of` to the power p, apart from constants."""
        power, is_summed, of = 1.0, False, self._before_casts(of)
        for _ in range(_LONGEST_NORM):
            if (value := self._before_casts(value)) is of:
                return power if is_summed else None
            if (op := self.flow.makers.get(value)) is None:
                return None
            operands = [v for v in dict.fromkeys(op.inputs) if v in self.varying and self.is_real(v)]
            is_summed = is_summed or self._sums_squares(op)
            if op.op_type == "Div":
                factor: float | None = -1 if operands == [op.inputs[1]] else 1
            elif op.op_type in ("Add", "Clip", "Expand", "Max") or self._sums_squares(op):
                factor = self._exponent(op) or 1
            else:
                factor = self._exponent(op)
            if factor is None or len(operands) != 1:
                return None
            power, value = power * factor, known(operands[0])
        return None

    def _before_casts(self, value: ir.Value) -> ir.Value:
        while (op := self.flow.makers.get(value)) and op.op_type in ("Cast", "CastLike", "Identity"):
            value = known(op.inputs[0])
        return value
