"""Bounding the magnitude of a model's values without running it.

The bounds hold for every input, so nothing is known of a float input, and they start again after each norm
or bounded op. A product's result is at most its operand's bound times the largest sum of a column's weights.
"""

import math
from collections.abc import Container, Mapping

import numpy as np
import onnx_ir as ir

from onnxpass.graph.constants import constant_value
from onnxpass.graph.inference import infer_model
from onnxpass.graph.walking import subgraphs
from onnxpass.ops.shapes.dims import Dim, as_ints
from onnxpass.ops.shapes.facts import known
from onnxpass.ops.traits import MOVES
from onnxpass.passes.convert_precision.magnitudes import Scanner
from onnxpass.passes.rounding_safety.op_kinds import BOUNDED, NOT_GROWING
from onnxpass.tensors import recipes, tiles
from onnxpass.tensors.layouts import transposed
from onnxpass.tensors.recipes import Tensor

_DTYPE_BOUNDS = {
    ir.DataType.BOOL: 1.0,
    ir.DataType.INT8: 128.0,
    ir.DataType.UINT8: 255.0,
    ir.DataType.INT4: 8.0,
}


def bounds(
    model: ir.Model, measured: Mapping[ir.Value, float], normalizers: Container[ir.Node], scanner: Scanner
) -> dict[ir.Value, float]:
    """Return a bound for each value of a model without functions. What was measured is taken as it is.

    A result that stayed empty or zero shows no range, so it gets a bound too, if there is one.
    """
    bounder = _Bounder(model, measured, normalizers, scanner)
    bounder.walk(model.graph)
    return bounder.found


class _Bounder:
    """Walks the nodes in order, and collects the bounds in `found`. Infinity stands for none."""

    def __init__(
        self,
        model: ir.Model,
        measured: Mapping[ir.Value, float],
        normalizers: Container[ir.Node],
        scanner: Scanner,
    ) -> None:
        self._normalizers = normalizers
        self._scanner = scanner
        self.found = {value: peak for value, peak in measured.items() if peak or value.producer() is None}
        self._measured = measured
        self._fact = infer_model(model).fact

    def walk(self, graph: ir.Graph) -> None:
        for node in graph:
            for inner in subgraphs(node):
                self.walk(inner)
            if any(value not in self.found for value in node.outputs):
                bound = math.inf if node.domain else self._of_results(node)
                for value in node.outputs:
                    fallback = self._measured.get(value, math.inf)
                    self.found.setdefault(value, bound if math.isfinite(bound) else fallback)

    def _of(self, value: ir.Value | None) -> float:
        if value is None:
            return 0.0
        if not self._may_be_float(value):
            return _DTYPE_BOUNDS.get(known(self._fact(value).dtype), math.inf)
        tensor = constant_value(value)
        return self.found.get(value, math.inf) if tensor is None else self._scanner.extremes(tensor).peak

    def _of_results(self, node: ir.Node) -> float:
        op_type = node.op_type
        if op_type == "Constant":
            return self._of(node.outputs[0])
        if op_type in BOUNDED:
            return 1.0
        if op_type == "If":
            return max(self._of(value) for graph in subgraphs(node) for value in graph.outputs)
        if node in self._normalizers:
            return self._of_norm(node)
        if op_type in ("Conv", "Gemm", "MatMul"):
            return self._of_product(node)
        if op_type in MOVES or op_type in NOT_GROWING or op_type in ("Attention", "Compress"):
            return max(map(self._of, self._moved_operands(node)), default=math.inf)
        return self._of_arithmetic(node)

    def _moved_operands(self, node: ir.Node) -> list[ir.Value | None]:
        """Return the operands whose elements can reach the result: no indices, and no mask."""
        if node.op_type in ("Cast", "CastLike"):
            return [node.inputs[0]]
        operands = [value for at, value in enumerate(node.inputs) if (node.op_type, at) != ("Attention", 3)]
        return [value for value in operands if value and self._may_be_float(value)]

    def _may_be_float(self, value: ir.Value) -> bool:
        dtype = self._fact(value).dtype
        return dtype is None or dtype.is_floating_point()

    def _of_arithmetic(self, node: ir.Node) -> float:
        if node.op_type in ("Add", "Sub", "Sum"):
            return sum(map(self._of, node.inputs))
        if node.op_type in ("DequantizeLinear", "Mul") and len(node.inputs) == 2:
            return math.prod(map(self._of, node.inputs))
        if node.op_type == "RotaryEmbedding":
            return self._of(node.inputs[0]) * sum(map(self._of, node.inputs[1:3]))
        divisor = constant_value(node.inputs[1]) if node.op_type == "Div" and node.inputs[1] else None
        if divisor is None:
            return math.inf
        low, high = self._scanner.extremes(divisor)
        least = max(low, -high)
        return self._of(node.inputs[0]) / least if least > 0 else math.inf

    def _of_norm(self, node: ir.Node) -> float:
        """Bound a norm's result: none of n normalized elements exceeds the square root of n."""
        sizes = as_ints(self._normalized_sizes(node))
        if not sizes:
            return math.inf
        bound = math.sqrt(math.prod(sizes))
        if not node.op_type.endswith("Normalization"):
            return bound
        return bound * self._of(node.inputs[1]) + sum(map(self._of, node.inputs[2:]))

    def _normalized_sizes(self, node: ir.Node) -> tuple[Dim, ...]:
        """Return the sizes of the axes over which a norm takes its statistics."""
        shape = self._fact(node.outputs[0]).shape or ()
        if node.op_type in ("GroupNormalization", "InstanceNormalization"):
            return shape[1:]
        if node.op_type.endswith("Normalization"):
            return shape[node.attributes.get_int("axis", -1) :]
        # The last op of a written-out norm broadcasts one operand along them.
        shapes = [(self._fact(value).shape or ())[::-1] for value in node.inputs if value]
        return tuple(a if b == 1 else b for a, b in zip(*shapes, strict=False) if a != b and 1 in (a, b))

    def _of_product(self, node: ir.Node) -> float:
        x, other = node.inputs[:2]
        weight = _stored(other)
        shape = (self._fact(other).shape if other else None) or ()
        axes = _summed_axes(node, len(shape))
        if weight is not None:
            gain = _largest_sum(weight, axes)
        elif x and node.op_type == "MatMul" and _is_distribution(x):
            return self._of(other)
        elif shape and (sizes := as_ints([shape[axis] for axis in axes])) is not None:
            gain = self._of(other) * math.prod(sizes)
        else:
            return math.inf
        bias = abs(node.attributes.get_float("beta", 1)) * sum(map(self._of, node.inputs[2:]))
        return abs(node.attributes.get_float("alpha", 1)) * self._of(x) * gain + bias


def _summed_axes(product: ir.Node, rank: int) -> list[int]:
    """Return the axes of a product's second operand that it sums over."""
    if product.op_type == "Conv":
        return list(range(1, rank))
    return [-1 if product.attributes.get_int("transB") or rank == 1 else -2]


def _stored(value: ir.Value | None) -> Tensor | None:
    """Return the weight that a value holds, also behind a Transpose."""
    node = value.producer() if value else None
    if node is None or node.op_type != "Transpose" or node.domain:
        return constant_value(value) if value else None
    source = _stored(node.inputs[0])
    return source and transposed(source, node.attributes.get_ints("perm") or range(len(source.shape))[::-1])


def _is_distribution(value: ir.Value) -> bool:
    """Whether the value's rows sum to 1, so that a product with it only averages."""
    node = value.producer()
    return node is not None and node.op_type == "Softmax" and node.attributes.get_int("axis") == -1


def _largest_sum(weight: Tensor, axes: list[int]) -> float:
    """Return the largest sum of magnitudes along these axes, reading a tile at a time."""
    shape = weight.shape.numpy()
    summed = tuple(axis % len(shape) for axis in axes)
    sums = np.zeros([1 if axis in summed else size for axis, size in enumerate(shape)])
    for box in tiles.boxes(shape, recipes.tile_of(weight)):
        place = tuple(slice(None) if axis in summed else part for axis, part in enumerate(box))
        sums[place] += np.abs(recipes.read(weight, box)).sum(summed, np.float64, keepdims=True)
    return float(sums.max(initial=0))
