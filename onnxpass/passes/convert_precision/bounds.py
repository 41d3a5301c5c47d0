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
from onnxpass.ops.traits import MOVES
from onnxpass.passes.activations import BOUNDED, NOT_GROWING
from onnxpass.passes.convert_precision.constants import Scanner
from onnxpass.tensors import recipes, tiles
from onnxpass.tensors.layouts import transposed
from onnxpass.tensors.recipes import Tensor

_OF_TYPES = {ir.DataType.BOOL: 1.0, ir.DataType.INT8: 128.0, ir.DataType.UINT8: 255.0, ir.DataType.INT4: 8.0}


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
    def __init__(
        self,
        model: ir.Model,
        measured: Mapping[ir.Value, float],
        normalizers: Container[ir.Node],
        scanner: Scanner,
    ) -> None:
        self._normalizers, self._scanner = normalizers, scanner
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
        dtype = self._fact(value).dtype
        if dtype is not None and not dtype.is_floating_point():
            return _OF_TYPES.get(dtype, math.inf)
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
        if node.op_type in ("Cast", "CastLike"):
            return [node.inputs[0]]
        operands = [value for at, value in enumerate(node.inputs) if (node.op_type, at) != ("Attention", 3)]
        return [
            v for v in operands if v and ((dtype := self._fact(v).dtype) is None or dtype.is_floating_point())
        ]

    def _of_arithmetic(self, node: ir.Node) -> float:
        if node.op_type in ("Add", "Sub", "Sum"):
            return sum(map(self._of, node.inputs))
        if node.op_type in ("DequantizeLinear", "Mul") and len(node.inputs) == 2:
            return math.prod(map(self._of, node.inputs))
        if node.op_type == "RotaryEmbedding":
            return self._of(node.inputs[0]) * sum(map(self._of, node.inputs[1:3]))
        if (
            node.op_type == "Div"
            and node.inputs[1]
            and (divisor := constant_value(node.inputs[1])) is not None
        ):
            low, high = self._scanner.extremes(divisor)
            return self._of(node.inputs[0]) / max(low, -high) if max(low, -high) > 0 else math.inf
        return math.inf

    def _of_norm(self, node: ir.Node) -> float:
        """No element of n normalized ones exceeds the root of n."""
        gain, shift = 1.0, 0.0
        if node.op_type.endswith("Normalization"):
            gain, shift = self._of(node.inputs[1]), sum(map(self._of, node.inputs[2:]))
        shape = self._fact(node.outputs[0]).shape or ()
        if node.op_type in ("GroupNormalization", "InstanceNormalization"):
            sizes = shape[1:]
        elif node.op_type.endswith("Normalization"):
            sizes = shape[node.attributes.get_int("axis", -1) :]
        else:  # The axes that one operand lacks.
            rows = [(self._fact(value).shape or ())[::-1] for value in node.inputs if value]
            sizes = tuple(a if b == 1 else b for a, b in zip(*rows, strict=False) if a != b and 1 in (a, b))
        numbers = [size for size in sizes if isinstance(size, int)]
        return (
            math.sqrt(math.prod(numbers)) * gain + shift if sizes and len(numbers) == len(sizes) else math.inf
        )

    def _of_product(self, node: ir.Node) -> float:
        x, other = node.inputs[:2]
        bias = abs(node.attributes.get_float("beta", 1)) * sum(map(self._of, node.inputs[2:]))
        weight, shape = _stored(other), self._fact(other).shape if other else None
        if node.op_type == "Conv":
            axes = list(range(1, len(shape or ())))
        else:
            axes = [-1 if node.attributes.get_int("transB") or len(shape or ()) == 1 else -2]
        if weight is not None:
            gain = _largest_sum(weight, axes)
        elif x and node.op_type == "MatMul" and _is_distribution(x):
            return self._of(other)
        elif shape and all(isinstance(shape[axis], int) for axis in axes):
            gain = self._of(other) * math.prod(shape[axis] for axis in axes)  # type: ignore[operator]
        else:
            return math.inf
        return abs(node.attributes.get_float("alpha", 1)) * self._of(x) * gain + bias


def _stored(value: ir.Value | None) -> Tensor | None:
    """Return the weight that a value holds, also behind a Transpose."""
    node = value.producer() if value else None
    if node is None or node.op_type != "Transpose" or node.domain:
        return constant_value(value) if value else None
    source = _stored(node.inputs[0])
    return source and transposed(source, node.attributes.get_ints("perm") or range(len(source.shape))[::-1])


def _is_distribution(value: ir.Value) -> bool:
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
