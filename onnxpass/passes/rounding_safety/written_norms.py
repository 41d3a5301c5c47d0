"""Recognizing squares, and norms that are written out in simple ops, such as this one:

x / Sqrt(ReduceMean(x ** 2) + epsilon)
"""

from collections.abc import Callable, Container

import numpy as np
import onnx_ir as ir

from onnxpass.graph.dataflow import Dataflow, Op
from onnxpass.ops.shapes.facts import known

_LONGEST_CHAIN = 12


class NormFinder:
    """Recognizes a norm by following the power to which each of its ops raises the input.

    Args:
        varying: The floats that may differ between runs.
        elements: Returns the elements of an op's operand if that is a small constant, else None.
    """

    def __init__(
        self,
        flow: Dataflow,
        varying: Container[ir.Value],
        elements: Callable[[Op, ir.Value | None], np.ndarray | None],
    ) -> None:
        self._flow = flow
        self._varying = varying
        self._elements = elements

    def exponent(self, op: Op) -> float | None:
        """Return the power to which the op raises its operand, if that is the same in all calls."""
        if op.op_type == "Pow":
            elements = self._elements(op, op.inputs[1])
            return float(elements[0]) if elements is not None and len(set(elements)) == 1 else None
        if op.op_type == "Mul" and op.inputs[0] is op.inputs[1]:
            return 2
        return {"Reciprocal": -1, "ReduceSumSquare": 2, "Sqrt": 0.5}.get(op.op_type)

    def is_square(self, op: Op) -> bool:
        return op.op_type in ("Mul", "Pow") and self.exponent(op) == 2

    def sums_squares(self, op: Op) -> bool:
        if op.op_type not in ("ReduceMean", "ReduceSum"):
            return op.op_type in ("ReduceL2", "ReduceSumSquare")
        source = self._flow.producers.get(known(op.inputs[0]))
        return source is not None and self.is_square(source)

    def ends_a_norm(self, op: Op) -> bool:
        """Whether the op divides a value by the root of its own squares."""
        if op.op_type not in ("Div", "Mul") or None in op.inputs:
            return False
        left, right = map(known, op.inputs)
        if op.op_type == "Div":
            return self._power_of_length(right, left) == 1
        return -1 in (self._power_of_length(right, left), self._power_of_length(left, right))

    def _power_of_length(self, value: ir.Value, of: ir.Value) -> float | None:
        """Return p if the value is the Euclidean length of `of` to the power p, apart from constants."""
        sources = self._with_uncentred(of)
        power = 1.0
        is_summed = False
        for _ in range(_LONGEST_CHAIN):
            value = self._before_casts(value)
            if value in sources:
                return power if is_summed else None
            op = self._flow.producers.get(value)
            if op is None:
                return None
            operands = self._followed_operands(op)
            factor = self._power_in_a_norm(op, operands)
            if factor is None or len(operands) != 1:
                return None
            is_summed = is_summed or self.sums_squares(op)
            power *= factor
            value = operands[0]
        return None

    def _with_uncentred(self, value: ir.Value) -> list[ir.Value]:
        """Return the value and, if it is `x - mean`, also `x`. A LayerNorm's variance may use either."""
        value = self._before_casts(value)
        centring = self._flow.producers.get(value)
        if centring is None or centring.op_type != "Sub":
            return [value]
        return [value, self._before_casts(known(centring.inputs[0]))]

    def _followed_operands(self, op: Op) -> list[ir.Value]:
        """Return the varying operands. Of a variance `mean(x**2) - mean(x)**2`, only the first counts."""
        operands = [value for value in dict.fromkeys(op.inputs) if value and value in self._varying]
        return operands[:1] if self._subtracts_a_square(op) else operands

    def _power_in_a_norm(self, op: Op, operands: list[ir.Value]) -> float | None:
        """Return the power to which a step of a norm raises its varying operand."""
        if op.op_type == "Div":
            return -1 if operands == [op.inputs[1]] else 1
        is_linear = op.op_type in ("Add", "Clip", "Expand", "Max") or self._subtracts_a_square(op)
        return self.exponent(op) or (1 if is_linear or self.sums_squares(op) else None)

    def _subtracts_a_square(self, op: Op) -> bool:
        source = self._flow.producers.get(known(op.inputs[1])) if op.op_type == "Sub" else None
        return source is not None and self.is_square(source)

    def _before_casts(self, value: ir.Value) -> ir.Value:
        for _ in range(_LONGEST_CHAIN):
            if (op := self._flow.producers.get(value)) and op.op_type in ("Cast", "CastLike", "Identity"):
                value = known(op.inputs[0])
        return value
