"""Classifying a model's floats, so that the lossy passes round only what is known to bear it.

A *layer* is a matrix product, a convolution, an attention or a lookup in a table. Its results, and what is
computed from them, are *learned*. Every table in this file is an allowlist: an op that it does not name gives
results of any magnitude, and needs exact operands.
"""

import contextlib
import functools
import math
from collections import Counter
from collections.abc import Iterable

import numpy as np
import onnx_ir as ir

from onnxpass.graph.dataflow import OUTSIDE, Dataflow, Op
from onnxpass.graph.purity import is_random
from onnxpass.graph.weights import stored_tensors
from onnxpass.ops.declarations import declaration_of
from onnxpass.ops.shapes.dims import as_ints
from onnxpass.ops.shapes.facts import UnknownError, known, require
from onnxpass.ops.traits import PRODUCTS
from onnxpass.passes.written_norms import NormFinder
from onnxpass.rewrite.full_rewriter import FullRewriter
from onnxpass.tensors.recipes import read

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
# They hand on elements, in float32, since the type of a sequence is never changed.
_ON_SEQUENCES = frozenset("ConcatFromSequence SequenceAt SequenceConstruct SplitToSequence".split())
# With one of these attributes set, an op sums any number of elements in its own type.
_ACCUMULATING = {"reduction": "none", "training_mode": 0}
# They have to compute in full precision, but these operands may be rounded. None stands for all.
_TAKE_ROUNDED: dict[str, int | None] = dict.fromkeys(
    """ArgMax ArgMin DeformConv Div DynamicQuantizeLinear Exp GridSample Hardmax IsInf LRN LpNormalization
    QuantizeLinear ReduceL1 ReduceL2 ReduceLogSumExp ReduceSum ReduceSumSquare RoiAlign Shape Size
    TopK""".split(),
    0,
) | dict.fromkeys(("GRU", "LSTM", "RNN", OUTSIDE, *_ON_SEQUENCES))
# An operand near zero matters to them, but not its last digits.
_NEED_RANGE = frozenset("Div Greater GreaterOrEqual Less LessOrEqual Pow Reciprocal Sqrt".split())
MASK_OPERANDS = {"Attention": 3, "com.microsoft.GroupQueryAttention": 10}
_SMALL_INTEGERS = (ir.DataType.BOOL, ir.DataType.INT8, ir.DataType.UINT8)
_CASTS = ("Cast", "CastLike")
_LEAVES = ("Constant", "ConstantOfShape")
_MOST_FOLDED_ELEMENTS = 16384
_MOST_TERMS = 256
_SAMPLE_SIDE = 64
# float16's least normal number. A positive constant below it keeps a later divisor or logarithm from zero.
_LARGEST_GUARD = 2.0**-14


def is_matrix(tensor: ir.TensorProtocol) -> bool:
    return sum(size > 1 for size in tensor.shape.numpy()) > 1


def sample_of(matrix: ir.TensorProtocol) -> np.ndarray:
    """Return a block from the middle of a tensor, whose first rows may be padding."""
    sizes = matrix.shape.numpy()
    starts = (max(0, (size - _SAMPLE_SIDE) // 2) for size in sizes)
    box = tuple(slice(at, min(size, at + _SAMPLE_SIDE)) for at, size in zip(starts, sizes, strict=True))
    return read(matrix, box).astype(np.float32)


def are_whole_numbers(elements: np.ndarray) -> bool:
    """Whether they are indices, counts or a mask. No learned table is."""
    return bool(elements.any() and np.array_equal(elements, np.round(elements)))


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

    def __init__(self, rewriter: FullRewriter) -> None:
        self.rewriter, model = rewriter, rewriter.model
        self.flow = flow = Dataflow(model)
        stored = dict(stored_tensors(model))
        self.inputs = [
            value for value in flow.consumers if value not in flow.producers and value not in stored
        ]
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
        self._norms = NormFinder(flow, set(filter(self.is_real, self.varying)), self.elements)
        self.normalizers = {op for op in flow.ops if op.op_type in NORMS or self._norms.ends_a_norm(op)}

    def dtype(self, value: ir.Value | None) -> ir.DataType | None:
        return None if value is None else self.rewriter.fact(value).dtype

    def is_real(self, value: ir.Value | None) -> bool:
        """Whether the value may be of a float type."""
        return value is not None and ((dtype := self.dtype(value)) is None or dtype.is_floating_point())

    def is_activation(self, value: ir.Value | None) -> bool:
        return value in self.learned or value in self.data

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

    def settings(self, op: Op, name: str, default: float) -> list[float]:
        """Return an attribute's value in each call."""
        with (
            self.rewriter.at(node := known(op.node)),
            contextlib.suppress(UnknownError),
        ):  # If nothing calls the function.
            return self.rewriter.settings(node, name, default)
        return [default]

    def is_between_layers(self, op: Op) -> bool:
        """Whether the op is of a kind that may compute in half precision, given operands that fit."""
        if op.op_type == "Div":
            return op.inputs[1] not in self.varying or op.inputs[1] in self.folded
        if op.op_type == "ReduceSum":
            return self._count_terms(op) <= _MOST_TERMS
        return op.op_type in _BETWEEN_LAYERS and not (self._norms.is_square(op) or _accumulates(op))

    def resets_range(self, op: Op) -> bool:
        """Whether the op's result is small, however large its operands are."""
        return op.op_type in BOUNDED or op in self.normalizers or self._gives_shares(op)

    @functools.cached_property
    def folded(self) -> dict[ir.Value, np.ndarray]:
        """The small floats that could be computed ahead, such as a scale from a size, with their elements."""
        found = {}
        for op in self.flow.ops:
            is_computed = op.op_type not in _LEAVES and (not op.moves or op.op_type == "Cast")
            for value in filter(self.is_real, op.outputs if is_computed else ()):
                if not self.is_activation(value) and (elements := self.elements(op, value)) is not None:
                    found[value] = elements
        return found

    @functools.cached_property
    def unbounded_results(self) -> list[ir.Value]:
        """The floats whose magnitude has nothing to do with a layer's: sizes, sums, powers, integers."""
        makers = (op for op in self.flow.ops if self._is_unbounded(op) or op in self.guards)
        return [v for op in makers for v in op.outputs if self.is_real(v) and v not in self.folded]

    @functools.cached_property
    def guards(self) -> set[Op]:
        """The ops that keep a value above zero by less than float16 holds, such as `Max(x, 1e-12)`."""

        def is_guard(op: Op) -> bool:
            floors = [np.array(self.settings(op, "min", 0.0))]
            constants = (value for value in op.inputs if self.is_real(value) and value not in self.varying)
            floors += (found for value in constants if (found := self.elements(op, value)) is not None)
            return any((floor >= 0).all() and 0 < floor.max(initial=0) < _LARGEST_GUARD for floor in floors)

        return {op for op in self.flow.ops if op.op_type in ("Add", "Clip", "Max", "Sum") and is_guard(op)}

    @functools.cached_property
    def counts(self) -> set[ir.Value]:
        """The floats that hold integers of any size, or sums with them. No trial run shows their range."""

        def passes(op: Op, index: int) -> bool:
            others = (value for at, value in enumerate(op.inputs) if at != index)
            is_factor = op.op_type in ("Div", "Mul") and any(map(self.is_activation, others))
            return self.passes_range(op, index) and not is_factor  # A factor is a mask, or a scale.

        casts = (op for op in self.flow.ops if op.op_type in _CASTS and self._is_unbounded(op))
        results = (value for op in casts for value in op.outputs if self.is_real(value))
        return self.flow.downstream((v for v in results if v in self.varying), passes)

    def passes_range(self, op: Op, index: int) -> bool:
        """Whether the op's result may be out of range if this operand is."""
        is_measured = op in self.layers and op.inputs[index] in self.learned
        is_folded = any(value in self.folded for value in op.outputs[:1])
        is_small = self.resets_range(op) or index == MASK_OPERANDS.get(op.op_type)
        return self.carries(op, index) and not (is_measured or is_folded or is_small)

    @functools.cached_property
    def exact(self) -> set[Op]:
        """The ops whose results become angles, indices, coordinates or divisors, back to the last layer."""
        demands = [(op, at) for readers in self.flow.consumers.values() for op, at in readers]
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
            is_harmless = op.op_type == "Exp" or self._norms.sums_squares(op)
            return self.carries(op, index) and not (is_harmless or is_boundary(op))

        makers = (self.flow.producers.get(value) for value in self.flow.upstream(values, passes))
        return {op for op in makers if op is not None and not is_boundary(op)}

    def _demands(self, op: Op, index: int) -> bool:
        """Whether the op may go wrong if this operand is rounded."""
        if op.op_type in _CASTS:
            return index == 0 and not any(map(self.is_real, op.outputs))
        if op.op_type in ("Dropout", "Resize"):
            return index > 0
        if op.op_type == "Pow":
            return index > 0 or not (self._norms.exponent(op) or 0) >= 1
        if op.moves or op in self.layers or op.op_type in _BETWEEN_LAYERS or self.is_between_layers(op):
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
        if op.op_type in _CASTS:
            return not self.is_real(op.inputs[0]) and self.dtype(op.inputs[0]) not in _SMALL_INTEGERS
        if op.op_type == "DequantizeLinear":
            return op.inputs[0] in self.varying
        is_usual = op.moves or op.op_type in ("TopK", *_LEAVES, *_ON_SEQUENCES) or self._is_product(op)
        return not (is_usual or self.is_between_layers(op) or self.resets_range(op))

    def _count_terms(self, op: Op) -> float:
        """Return how many elements a reduction adds up, or infinity if that is not fixed."""
        before, after = (self.rewriter.fact(known(values[0])).shape for values in (op.inputs, op.outputs))
        if before is None or after is None:
            return math.inf
        sizes = as_ints(tuple((Counter(before) - Counter(after)).elements()))
        return math.inf if sizes is None else math.prod(sizes)

    def _gives_shares(self, op: Op) -> bool:
        """Whether the op divides a value by its own sum, as a router does with its experts' weights."""
        total = self.flow.producers.get(known(op.inputs[1])) if op.op_type == "Div" else None
        return total is not None and total.op_type == "ReduceSum" and total.inputs[0] is op.inputs[0]


def _accumulates(op: Op) -> bool:
    attributes = op.node.attributes if op.node else {}
    return any(name in attributes and attributes[name].value != off for name, off in _ACCUMULATING.items())
