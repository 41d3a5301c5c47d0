"""Classifying a model's floats, so that the lossy passes round only what is known to bear it.

A *layer* is a matrix product, a convolution, an attention or a lookup in a table. Its results, and what is
computed from them, are *learned*. An *activation* is a learned float, or one computed from a float input.
"""

import functools
import math
from collections import Counter
from collections.abc import Iterable

import numpy as np
import onnx_ir as ir

from onnxpass.graph.dataflow import Dataflow, Op
from onnxpass.graph.purity import is_random
from onnxpass.graph.weights import stored_tensors
from onnxpass.ops.declarations import declaration_of
from onnxpass.ops.shapes.dims import as_ints
from onnxpass.ops.shapes.facts import UnknownError, known, require
from onnxpass.ops.traits import PRODUCTS
from onnxpass.passes.rounding_safety.matrices import is_matrix
from onnxpass.passes.rounding_safety.op_kinds import (
    ACCUMULATION_OFF,
    BETWEEN_LAYERS,
    BOUNDED,
    CASTS,
    CONSTANT_OPS,
    MASK_OPERANDS,
    NEED_RANGE,
    NORMS,
    ON_SEQUENCES,
    SHAPE_OPS,
    TAKE_ROUNDED,
)
from onnxpass.passes.rounding_safety.written_norms import NormFinder
from onnxpass.rewrite.full_rewriter import FullRewriter

_SMALL_INTEGERS = (ir.DataType.BOOL, ir.DataType.INT8, ir.DataType.UINT8)
_MOST_FOLDED_ELEMENTS = 16384
# A ReduceSum of more terms stays in float32.
_MOST_TERMS = 256

# float16's least normal number. A positive constant below it keeps a later divisor or logarithm from zero.
_LARGEST_GUARD = 2.0**-14


class Activations:
    """The sets of values and ops that `convert-precision` and `quantize` decide by. A body counts once.

    Attributes:
        inputs: The values that nothing in the model produces or stores.
        varying: The values that may differ between runs.
        weights: The stored matrices, and what is computed from them before the model runs.
        data: The float inputs, and the floats that are computed from them.
        lookups: The ops that take rows from a weight.
        layers: The lookups and products, and the ops that were declared safe in half precision.
        learned: The results of layers, and the floats that are computed from them.
        normalizers: The norms, and the last Mul or Div of each norm that is written out.
    """

    def __init__(self, rewriter: FullRewriter) -> None:
        self.rewriter = rewriter
        self.flow = flow = Dataflow(rewriter.model)
        stored = dict(stored_tensors(rewriter.model))
        self.inputs = [v for v in flow.consumers if v not in flow.producers and v not in stored]
        drawn = (value for op in flow.ops if op.node and is_random(op.node) for value in op.outputs)
        self.varying = flow.downstream([*self.inputs, *drawn], lambda op, at: True)
        matrices = (value for value, tensor in stored.items() if is_matrix(tensor))
        self.weights = flow.downstream(matrices, lambda op, at: self.varying.isdisjoint(op.outputs))
        self.data = flow.downstream(filter(self.is_real, self.inputs), self.carries)
        self._find_layers()
        self._norms = NormFinder(flow, set(filter(self.is_real, self.varying)), self.elements)
        self.normalizers = set(filter(self._is_normalizer, flow.ops))

    def _find_layers(self) -> None:
        """Set `lookups`, `learned` and `layers`. A product counts if it gets a weight or an activation."""
        flow = self.flow
        self.lookups = {op for op in flow.ops if op.op_type == "Gather" and op.inputs[0] in self.weights}
        products = list(filter(self._is_product, flow.ops))
        sources = self.weights | self.data
        firsts = [*self.lookups, *(op for op in products if not sources.isdisjoint(op.inputs))]
        results = (value for op in firsts for value in op.outputs)
        self.learned = flow.downstream(filter(self.is_real, results), self.carries)
        self.layers = {*firsts, *(op for op in products if not self.learned.isdisjoint(op.inputs))}

    def _is_normalizer(self, op: Op) -> bool:
        return op.op_type in NORMS or self._norms.ends_a_norm(op)

    def dtype(self, value: ir.Value | None) -> ir.DataType | None:
        return None if value is None else self.rewriter.fact(value).dtype

    def is_real(self, value: ir.Value | None) -> bool:
        """Whether the value has a floating-point dtype, or an unknown one."""
        dtype = self.dtype(value)
        return value is not None and (dtype is None or dtype.is_floating_point())

    def is_activation(self, value: ir.Value | None) -> bool:
        return value in self.learned or value in self.data

    def carries(self, op: Op, index: int) -> bool:
        """Whether the op computes floats from the floats of this operand."""
        if op.op_type in SHAPE_OPS or (op.op_type == "CastLike" and index):
            return False
        return self.is_real(op.inputs[index]) and any(map(self.is_real, op.outputs))

    def elements(self, op: Op, value: ir.Value | None) -> np.ndarray | None:
        """Return the elements, over all calls, of an op's operand or result if that is a small constant."""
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
        node = known(op.node)
        try:
            with self.rewriter.at(node):
                return self.rewriter.settings(node, name, default)
        except UnknownError:  # Nothing calls the function.
            return [default]

    def is_between_layers(self, op: Op) -> bool:
        """Whether the op is of a kind that may compute in half precision, given operands that fit."""
        if op.op_type == "Div":
            return op.inputs[1] not in self.varying or op.inputs[1] in self.folded
        if op.op_type == "ReduceSum":
            return self._count_terms(op) <= _MOST_TERMS
        return op.op_type in BETWEEN_LAYERS and not (self._norms.is_square(op) or _accumulates(op))

    def resets_range(self, op: Op) -> bool:
        """Whether the op's result is small, however large its operands are."""
        return op.op_type in BOUNDED or op in self.normalizers or self._divides_by_own_sum(op)

    @functools.cached_property
    def folded(self) -> dict[ir.Value, np.ndarray]:
        """The small floats that could be computed ahead, such as a scale from a size, with their elements."""
        found = {}
        for op in self.flow.ops:
            is_computed = op.op_type not in CONSTANT_OPS and (not op.moves or op.op_type == "Cast")
            for value in filter(self.is_real, op.outputs if is_computed else ()):
                if not self.is_activation(value) and (elements := self.elements(op, value)) is not None:
                    found[value] = elements
        return found

    @functools.cached_property
    def unbounded_results(self) -> list[ir.Value]:
        """The floats whose magnitude may be far from an activation's: sizes, sums, powers and integers."""
        producers = (op for op in self.flow.ops if self._is_unbounded(op) or op in self.guards)
        return [v for op in producers for v in op.outputs if self.is_real(v) and v not in self.folded]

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

        def crossable(op: Op, index: int) -> bool:
            others = (value for at, value in enumerate(op.inputs) if at != index)
            is_factor = op.op_type in ("Div", "Mul") and any(map(self.is_activation, others))
            return self.passes_range(op, index) and not is_factor  # A factor is a mask, or a scale.

        casts = (op for op in self.flow.ops if op.op_type in CASTS and self._is_unbounded(op))
        results = (value for op in casts for value in op.outputs if self.is_real(value))
        return self.flow.downstream((v for v in results if v in self.varying), crossable)

    def passes_range(self, op: Op, index: int) -> bool:
        """Whether the op's result may be out of range if this operand is."""
        is_measured = op in self.layers and op.inputs[index] in self.learned
        is_folded = any(value in self.folded for value in op.outputs[:1])
        is_small = self.resets_range(op) or index == MASK_OPERANDS.get(op.op_type)
        return self.carries(op, index) and not (is_measured or is_folded or is_small)

    @functools.cached_property
    def exact(self) -> set[Op]:
        """The ops that must not round, since their results become angles, indices, coordinates or divisors.

        The search goes back from each such use to the last layer.
        """
        need_range: list[ir.Value] = []
        need_digits: list[ir.Value] = []
        for value, uses in self.flow.consumers.items():
            for op, at in uses:
                if self.is_real(value) and self._needs_exact(op, at):
                    (need_range if op.op_type in NEED_RANGE else need_digits).append(value)
        for_range = self._back_to_layers(need_range, through_first_layers=False)
        return for_range | self._back_to_layers(need_digits, through_first_layers=True)

    def _back_to_layers(self, values: Iterable[ir.Value], *, through_first_layers: bool) -> set[Op]:
        """Return the ops that compute these values, back to the last layer or norm.

        With `through_first_layers`, a layer that gets no learned value is no boundary: it may be a fixed
        transform, such as positions times frequencies.
        """
        unbounded = self.flow.downstream(self.unbounded_results, self.passes_range)

        @functools.cache
        def is_boundary(op: Op) -> bool:
            operands = [value for value in op.inputs if value in self.varying and self.is_real(value)]
            if op in self.normalizers:
                return not self.learned.isdisjoint(operands)
            if op not in self.layers or op in self.lookups or not unbounded.isdisjoint(operands):
                return False
            is_weighted = op.op_type.endswith("Attention") or not self.weights.isdisjoint(op.inputs)
            return is_weighted and not (through_first_layers and self.learned.isdisjoint(operands))

        def crossable(op: Op, index: int) -> bool:
            is_harmless = op.op_type == "Exp" or self._norms.sums_squares(op)
            return self.carries(op, index) and not (is_harmless or is_boundary(op))

        producers = (self.flow.producers.get(value) for value in self.flow.upstream(values, crossable))
        return {op for op in producers if op is not None and not is_boundary(op)}

    def _needs_exact(self, op: Op, index: int) -> bool:
        """Whether the op may go wrong if this operand is rounded."""
        if op.op_type in CASTS:
            return index == 0 and not any(map(self.is_real, op.outputs))
        if op.op_type in ("Dropout", "Resize"):
            return index > 0
        if op.op_type == "Pow":
            return index > 0 or not (self._norms.exponent(op) or 0) >= 1
        if op.moves or op in self.layers or op.op_type in BETWEEN_LAYERS or self.is_between_layers(op):
            return False
        is_custom = op.node is not None and bool(op.node.domain)
        return not is_custom and TAKE_ROUNDED.get(op.op_type, -1) not in (None, index)

    def _is_product(self, op: Op) -> bool:
        """Whether the op is a product, a convolution, an attention, or declared safe in half precision."""
        if op.node is None:
            return False
        if declared := declaration_of(op.node, self.rewriter.model.opset_imports):
            return declared.half_precision
        return op.op_type in PRODUCTS or op.op_type in ("Attention", "Einsum")

    def _is_unbounded(self, op: Op) -> bool:
        """Whether the op's result may have any magnitude, even if its operands are activations."""
        if op.op_type in CASTS:
            return not self.is_real(op.inputs[0]) and self.dtype(op.inputs[0]) not in _SMALL_INTEGERS
        if op.op_type == "DequantizeLinear":
            return op.inputs[0] in self.varying
        is_usual = op.moves or op.op_type in ("TopK", *CONSTANT_OPS, *ON_SEQUENCES) or self._is_product(op)
        return not (is_usual or self.is_between_layers(op) or self.resets_range(op))

    def _count_terms(self, op: Op) -> float:
        """Return how many elements a reduction adds up, or infinity if that is not fixed."""
        before, after = (self.rewriter.fact(known(values[0])).shape for values in (op.inputs, op.outputs))
        if before is None or after is None:
            return math.inf
        sizes = as_ints(tuple((Counter(before) - Counter(after)).elements()))
        return math.inf if sizes is None else math.prod(sizes)

    def _divides_by_own_sum(self, op: Op) -> bool:
        """Whether the op divides a value by its own sum, as a router does with its experts' weights."""
        total = self.flow.producers.get(known(op.inputs[1])) if op.op_type == "Div" else None
        return total is not None and total.op_type == "ReduceSum" and total.inputs[0] is op.inputs[0]


def _accumulates(op: Op) -> bool:
    """Whether an attribute makes the op sum any number of elements, as in a scatter that adds."""
    attributes = op.node.attributes if op.node else {}
    return any(name in attributes and attributes[name].value != off for name, off in ACCUMULATION_OFF.items())
