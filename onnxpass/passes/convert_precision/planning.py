"""Choosing each value's type, so that few casts are needed.

An op that computes takes half precision unless something speaks against it. An op that only moves elements,
and a port of a function or a subgraph, stays in float32 only between a source and a reader that do.
"""

from collections.abc import Collection, Container

import onnx_ir as ir

from onnxpass.analysis.dataflow import OUTSIDE, Op
from onnxpass.passes.convert_precision.floats import FLOAT, SHAPE_OPS, Floats
from onnxpass.passes.convert_precision.hazards import LEAVES, hazards
from onnxpass.passes.convert_precision.ranges import Ranges

ASKED = "keep"


class Plan:
    """The types.

    Attributes:
        reasons: The ops that stay in float32, and why.
        halved: The ops that change type.
    """

    def __init__(
        self, floats: Floats, ranges: Ranges, kept: Container[ir.Node], half_ports: Collection[ir.Value]
    ) -> None:
        self._floats, self._half_ports = floats, half_ports
        ops = [op for op in floats.flow.ops if FLOAT in map(floats.dtype, (*op.inputs, *op.outputs))]
        unfit = {op: obstacle for op in ops if (obstacle := floats.obstacle(op))}
        self.reasons = {op: ASKED for op in ops if op.node in kept and op.op_type != "Constant"} | unfit
        for op, reason in hazards(floats, ranges, unfit):
            self.reasons.setdefault(op, reason)
        free = [op for op in ops if op not in self.reasons and op.op_type not in SHAPE_OPS]
        # A cast from float32 to another type has nothing to change.
        self.halved = {op for op in free if op.op_type != "Cast" or FLOAT in map(floats.dtype, op.outputs)}
        self.halved -= self._following_float32(ops)

    def wanted(self, op: Op, index: int) -> ir.DataType:
        """The type in which the op reads an operand that was float32."""
        if op.op_type == OUTSIDE:
            is_half = op.inputs[index] in self._half_ports
        else:
            is_half = op in self.halved and index not in self._floats.fixed(op)
        return self._floats.half if is_half else FLOAT

    def _following_float32(self, ops: Collection[Op]) -> set[Op]:
        floats, flow = self._floats, self._floats.flow
        movers = {
            op
            for op in self.halved - floats.lookups
            if op.moves or op.op_type in (*LEAVES, "DequantizeLinear")
        }

        def moves(op: Op, index: int) -> bool:
            return op in movers and floats.dtype(op.inputs[index]) == FLOAT

        halves = (value for op in self.halved - movers for value in op.outputs)
        from_half = flow.downstream([*halves, *(v for v in self._half_ports if v.is_graph_input())], moves)
        from_float = flow.downstream(
            (v for op in self.reasons if op.op_type not in LEAVES for v in op.outputs), moves
        )
        able = {
            op for op in movers if from_half.isdisjoint(op.outputs) or not from_float.isdisjoint(op.outputs)
        }
        read = (
            value
            for op in ops
            if op.op_type not in SHAPE_OPS
            for at, value in enumerate(op.inputs)
            if value is not None and floats.dtype(value) == FLOAT == self.wanted(op, at)
        )
        needed = flow.upstream(read, lambda op, at: op in able and moves(op, at))
        # A table that stays in float32 for its other readers is not worth a cast of the whole.
        lookups = {op for op in floats.lookups if op.inputs[0] in needed}
        return lookups | {op for op in able if not needed.isdisjoint(op.outputs)}
