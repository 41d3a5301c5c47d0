"""Choosing which ops compute in half precision.

Layers do, and the usual ops between them if their operands are known to be of an activation's magnitude.
Everything else stays in float32. An op that only moves elements, and a port of a function or a subgraph,
stays in float32 only between a source and a reader that do, so that few casts are needed.
"""

from collections.abc import Callable, Collection, Container, Sequence

import onnx_ir as ir

from onnxpass.graph.dataflow import OUTSIDE, Op
from onnxpass.passes.activations import SHAPE_OPS
from onnxpass.passes.convert_precision.constants import Constants
from onnxpass.passes.convert_precision.floats import FLOAT, Floats
from onnxpass.passes.convert_precision.masks import Masks
from onnxpass.rewrite.peers import peer_key

# They take the type that their readers want.
_SOURCES = ("Constant", "ConstantOfShape", "DequantizeLinear")
_OUT_OF_RANGE = "constants out of range"
_UNKNOWN_RANGE = "operands of unknown range"


class Plan:
    """The type of each op.

    Attributes:
        reasons: The ops that stay in float32, and why.
        halved: The ops that change type.
    """

    def __init__(
        self, floats: Floats, constants: Constants, kept: Container[ir.Node], half_ports: Collection[ir.Value]
    ) -> None:
        self.floats, self.constants, self.masks = floats, constants, Masks(floats, constants)
        self._half_ports, flow = half_ports, floats.flow
        self._iterated = self._iterated_ops()
        self._unfit = flow.downstream(constants.unfit, self._hands_on)
        sums = (value for op in self._iterated for value in op.outputs)
        self._unbounded = flow.downstream(
            [*floats.unbounded_results, *constants.unfit, *sums], self._passes_range
        )
        self._unsafe = self._unbounded | flow.downstream(self._loose_inputs(), self._passes_range)
        # The first layer of a stack reads an input, and has to stay like the others.
        self._roles = {peer_key(op.node) for op in flow.ops if op.node and self._is_learned(op)} - {None}
        ops = [op for op in flow.ops if FLOAT in map(floats.dtype, (*op.inputs, *op.outputs))]
        ops = [op for op in ops if op.op_type not in SHAPE_OPS]
        reasons = (
            ("keep" if op.node in kept and op.op_type != "Constant" else self._reason(op)) for op in ops
        )
        self.reasons = {op: reason for op, reason in zip(ops, reasons, strict=True) if reason}
        self._follow_peers(ops)
        free = (op for op in ops if op not in self.reasons)
        # A cast from float32 to another type has nothing to change.
        self.halved = {op for op in free if op.op_type != "Cast" or FLOAT in map(floats.dtype, op.outputs)}
        self.halved -= self._following_float32(ops)

    def wanted(self, op: Op, index: int) -> ir.DataType:
        """Return the type in which the op reads an operand that was float32."""
        if op.op_type == OUTSIDE:
            is_half = op.inputs[index] in self._half_ports
        else:
            is_half = op in self.halved and index not in self.floats.fixed(op)
        return self.floats.half if is_half else FLOAT

    def _reason(self, op: Op) -> str | None:
        """Return why the op stays in float32, if it has to."""
        floats = self.floats
        is_neutral = op not in floats.lookups and (op.moves or op.op_type in _SOURCES)
        if not (is_neutral or op in floats.layers or floats.is_between_layers(op)):
            return op.op_type.rpartition(".")[2]
        if obstacle := floats.obstacle(op):
            return obstacle
        if op in floats.guards:
            return _OUT_OF_RANGE
        if op in floats.exact and op.op_type != "Constant":
            return "what feeds angles, indices or divisors"
        if op in self._iterated:
            return "sums in loops"
        if is_neutral:
            is_converted = op.op_type == "Cast" and floats.dtype(op.inputs[0]) != FLOAT
            return "masks" if is_converted and op.outputs[0] in self.masks.clipped else None
        return self._reason_of_operands(op)

    def _reason_of_operands(self, op: Op) -> str | None:
        floats = self.floats
        operands = {value for at, value in enumerate(op.inputs) if (op, at) not in self.masks.operands}
        if not self._unfit.isdisjoint(operands):
            return _OUT_OF_RANGE
        if op in floats.layers:
            is_measured = all(value in floats.learned for value in operands & self._unbounded)
            return None if is_measured and floats.counts.isdisjoint(operands) else _UNKNOWN_RANGE
        if not (self._is_learned(op) or (op.node and peer_key(op.node) in self._roles)):
            return "what comes before the layers"
        return None if self._unsafe.isdisjoint(operands) else _UNKNOWN_RANGE

    def _follow_peers(self, ops: Sequence[Op]) -> None:
        """Keep an op in all layers if its range is unknown in one, so that they can still share a body."""
        unknown = {peer_key(op.node) for op, why in self.reasons.items() if op.node and why == _UNKNOWN_RANGE}
        for op in ops if unknown - {None} else ():
            if op.node and op not in self.floats.layers and (role := peer_key(op.node)) and role in unknown:
                self.reasons.setdefault(op, _UNKNOWN_RANGE)

    def _is_learned(self, op: Op) -> bool:
        return not (self.floats.learned.isdisjoint(op.inputs) and self.floats.weights.isdisjoint(op.inputs))

    def _hands_on(self, op: Op, index: int) -> bool:
        is_mover = op.moves or op.op_type == "DequantizeLinear"
        return is_mover and self.floats.carries(op, index) and (op, index) not in self.masks.operands

    def _passes_range(self, op: Op, index: int) -> bool:
        return self.floats.passes_range(op, index) and (op, index) not in self.masks.operands

    def _loose_inputs(self) -> list[ir.Value]:
        """Return the float inputs that feed no layer. Nothing says that they are of an activation's size."""
        floats = self.floats
        takers = (*floats.layers, *floats.normalizers)
        fed = floats.flow.upstream(
            (value for op in takers for value in op.inputs if value is not None),
            lambda op, at: op.moves and floats.carries(op, at),
        )
        return [v for v in floats.inputs if floats.is_real(v) and v not in fed and v not in self._half_ports]

    def _iterated_ops(self) -> set[Op]:
        """Return the ops whose errors add up in a loop: its state passes no layer, or nothing bounds it."""
        floats = self.floats
        return self._updating_state(floats.layers.__contains__) | self._updating_state(floats.resets_range)

    def _updating_state(self, stops: Callable[[Op], bool]) -> set[Op]:
        """Return the ops on the ways from a loop's state to its next value that avoid the stops."""
        floats, flow = self.floats, self.floats.flow

        def passes(op: Op, index: int) -> bool:
            return floats.carries(op, index) and not stops(op)

        from_state = flow.downstream((port.outputs[-1] for port in flow.carried), passes)
        to_state = flow.upstream(
            (value for port in flow.carried for value in port.inputs[:1] if value), passes
        )
        makers = (flow.producers[value] for value in from_state & to_state)
        return {op for op in makers if not op.moves}

    def _following_float32(self, ops: Sequence[Op]) -> set[Op]:
        """Return the movers, lookups and sources that lie between a source and a reader in float32."""
        floats, flow = self.floats, self.floats.flow
        movers = {op for op in self.halved - floats.lookups if op.moves or op.op_type in _SOURCES}

        def moves(op: Op, index: int) -> bool:
            return op in movers and floats.dtype(op.inputs[index]) == FLOAT

        halves = (value for op in self.halved - movers for value in op.outputs)
        from_half = flow.downstream([*halves, *(v for v in self._half_ports if v.is_graph_input())], moves)
        results = (value for op in self.reasons if op.op_type not in _SOURCES for value in op.outputs)
        from_float = flow.downstream([*results, *self._unsafe], moves)
        able = {
            op for op in movers if from_half.isdisjoint(op.outputs) or not from_float.isdisjoint(op.outputs)
        }
        read = (
            value
            for op in ops
            for at, value in enumerate(op.inputs)
            if value is not None and floats.dtype(value) == FLOAT == self.wanted(op, at)
        )
        needed = flow.upstream(read, lambda op, at: op in able and moves(op, at))
        # A table that stays in float32 for its other readers is not worth a cast of the whole.
        lookups = {op for op in floats.lookups if op.inputs[0] in needed}
        return lookups | {op for op in able if not needed.isdisjoint(op.outputs)}
