"""Choosing which ops compute in half precision.

Layers do, and so do the usual ops between them if their operands are known to be of an activation's size.
Everything else stays in float32. A *mover* is an op that only moves elements, or a port of a function or a
subgraph. It stays in float32 only between a producer and a consumer that do, so that few casts are needed.
"""

from collections.abc import Callable, Collection, Container, Sequence

import onnx_ir as ir

from onnxpass.graph.dataflow import OUTSIDE, Op
from onnxpass.passes.convert_precision.floats import FLOAT, Floats
from onnxpass.passes.convert_precision.masks import Masks
from onnxpass.passes.convert_precision.unfit_constants import Constants
from onnxpass.passes.rounding_safety.op_kinds import SHAPE_OPS
from onnxpass.rewrite.peers import peer_key

# They produce the dtype that their consumers want.
_SOURCES = ("Constant", "ConstantOfShape", "DequantizeLinear")
_OUT_OF_RANGE = "constants out of range"
_UNKNOWN_RANGE = "operands of unknown range"


class PrecisionPlan:
    """The dtype of each op.

    Attributes:
        reasons: The ops that have to stay in float32, and why, in the report's words.
        halved: The ops that get the half dtype.
    """

    def __init__(
        self, floats: Floats, constants: Constants, kept: Container[ir.Node], half_io: Collection[ir.Value]
    ) -> None:
        self.floats = floats
        self.constants = constants
        self.masks = Masks(floats, constants)
        self._kept = kept
        self._half_io = half_io
        self._find_hazards()
        ops = list(filter(self._has_floats, floats.flow.ops))
        self.reasons = {op: reason for op in ops if (reason := self._reason(op))}
        self._follow_peers(ops)
        free = (op for op in ops if op not in self.reasons)
        # A cast from float32 to another dtype has nothing to change.
        self.halved = {op for op in free if op.op_type != "Cast" or FLOAT in map(floats.dtype, op.outputs)}
        self.halved -= self._between_float32(ops)

    def wanted(self, op: Op, index: int) -> ir.DataType:
        """Return the dtype in which the op consumes an operand that was float32."""
        if op.op_type == OUTSIDE:
            is_half = op.inputs[index] in self._half_io
        else:
            is_half = op in self.halved and index not in self.floats.fixed(op)
        return self.floats.half if is_half else FLOAT

    def _find_hazards(self) -> None:
        """Find the ops and values that `_reason` looks out for."""
        floats = self.floats
        flow = floats.flow
        unfit = self.constants.unfit
        self._iterated = self._iterated_ops()
        sums = (value for op in self._iterated for value in op.outputs)
        # The values that hold the elements of a constant that does not fit.
        self._unfit = flow.downstream(unfit, self._hands_on)
        # Those of any magnitude. `_unsafe` adds what is computed from inputs of unknown magnitude.
        self._unbounded = flow.downstream([*floats.unbounded_results, *unfit, *sums], self._passes_range)
        self._unsafe = self._unbounded | flow.downstream(self._loose_inputs(), self._passes_range)
        # The first block of a stack gets an input, not a learned value, and has to stay like the others.
        self._learned_peers = {peer_key(op.node) for op in flow.ops if op.node and self._is_learned(op)} - {
            None
        }

    def _has_floats(self, op: Op) -> bool:
        return op.op_type not in SHAPE_OPS and FLOAT in map(self.floats.dtype, (*op.inputs, *op.outputs))

    def _reason(self, op: Op) -> str | None:
        """Return why the op stays in float32, if it has to."""
        if op.node in self._kept and op.op_type != "Constant":
            return "keep"
        if reason := self._reason_of_op(op):
            return reason
        if not self._is_neutral(op):
            return self._reason_of_operands(op)
        makes_floats = op.op_type == "Cast" and self.floats.dtype(op.inputs[0]) != FLOAT
        return "masks" if makes_floats and op.outputs[0] in self.masks.clipped else None

    def _is_neutral(self, op: Op) -> bool:
        """Whether the op only moves data, holds a constant or dequantizes, and so can have either dtype."""
        return op not in self.floats.lookups and (op.moves or op.op_type in _SOURCES)

    def _reason_of_op(self, op: Op) -> str | None:
        floats = self.floats
        if not (self._is_neutral(op) or op in floats.layers or floats.is_between_layers(op)):
            return op.op_type.rpartition(".")[2]
        if obstacle := floats.obstacle(op):
            return obstacle
        if op in floats.guards:
            return _OUT_OF_RANGE
        if op in floats.exact and op.op_type != "Constant":
            return "what feeds angles, indices or divisors"
        return "sums in loops" if op in self._iterated else None

    def _reason_of_operands(self, op: Op) -> str | None:
        floats = self.floats
        operands = {value for at, value in enumerate(op.inputs) if (op, at) not in self.masks.operands}
        if not self._unfit.isdisjoint(operands):
            return _OUT_OF_RANGE
        if op in floats.layers:
            is_measured = all(value in floats.learned for value in operands & self._unbounded)
            return None if is_measured and floats.counts.isdisjoint(operands) else _UNKNOWN_RANGE
        if not (self._is_learned(op) or (op.node and peer_key(op.node) in self._learned_peers)):
            return "what comes before the layers"
        return None if self._unsafe.isdisjoint(operands) else _UNKNOWN_RANGE

    def _follow_peers(self, ops: Sequence[Op]) -> None:
        """Keep an op in all layers if its range is unknown in one, so that they can still share a body."""
        unknown = {peer_key(op.node) for op, why in self.reasons.items() if op.node and why == _UNKNOWN_RANGE}
        unknown.discard(None)
        if not unknown:
            return
        for op in ops:
            if op.node and op not in self.floats.layers and peer_key(op.node) in unknown:
                self.reasons.setdefault(op, _UNKNOWN_RANGE)

    def _is_learned(self, op: Op) -> bool:
        """Whether the op consumes a weight or a learned value."""
        return not (self.floats.learned.isdisjoint(op.inputs) and self.floats.weights.isdisjoint(op.inputs))

    def _hands_on(self, op: Op, index: int) -> bool:
        """Whether the op's result holds the elements of this operand, other than as a mask."""
        is_mover = op.moves or op.op_type == "DequantizeLinear"
        return is_mover and self.floats.carries(op, index) and (op, index) not in self.masks.operands

    def _passes_range(self, op: Op, index: int) -> bool:
        return self.floats.passes_range(op, index) and (op, index) not in self.masks.operands

    def _loose_inputs(self) -> list[ir.Value]:
        """Return the float inputs that feed no layer. Nothing says that they are of an activation's size."""
        floats = self.floats
        consumers = (*floats.layers, *floats.normalizers)
        fed = floats.flow.upstream(
            (value for op in consumers for value in op.inputs if value is not None),
            lambda op, at: op.moves and floats.carries(op, at),
        )
        return [v for v in floats.inputs if floats.is_real(v) and v not in fed and v not in self._half_io]

    def _iterated_ops(self) -> set[Op]:
        """Return the ops that update a loop's state such that their rounding errors would add up.

        That is so on a path that passes no layer, and on one that passes no op with a bounded result.
        """
        floats = self.floats
        return self._updating_state(floats.layers.__contains__) | self._updating_state(floats.resets_range)

    def _updating_state(self, stops: Callable[[Op], bool]) -> set[Op]:
        """Return the ops on the ways from a loop's state to its next value that avoid the stops."""
        floats = self.floats
        flow = floats.flow

        def passes(op: Op, index: int) -> bool:
            return floats.carries(op, index) and not stops(op)

        from_state = flow.downstream((port.outputs[-1] for port in flow.carried), passes)
        to_state = flow.upstream(
            (value for port in flow.carried for value in port.inputs[:1] if value), passes
        )
        producers = (flow.producers[value] for value in from_state & to_state)
        return {op for op in producers if not op.moves}

    def _between_float32(self, ops: Sequence[Op]) -> set[Op]:
        """Return the movers, lookups and sources that lie between a producer and a consumer in float32."""
        floats = self.floats
        followers = self._fed_in_float32()
        consumed = (
            value
            for op in ops
            for at, value in enumerate(op.inputs)
            if value is not None and floats.dtype(value) == FLOAT == self.wanted(op, at)
        )
        needed = floats.flow.upstream(
            consumed, lambda op, at: op in followers and floats.dtype(op.inputs[at]) == FLOAT
        )
        # A table that stays in float32 for its other consumers is not worth a cast of the whole.
        lookups = {op for op in floats.lookups if op.inputs[0] in needed}
        return lookups | {op for op in followers if not needed.isdisjoint(op.outputs)}

    def _fed_in_float32(self) -> set[Op]:
        """Return the neutral ops whose elements come from a float32 op, or at least from no narrowed one."""
        flow = self.floats.flow
        movers = set(filter(self._is_neutral, self.halved))

        def moves(op: Op, index: int) -> bool:
            return op in movers and self.floats.dtype(op.inputs[index]) == FLOAT

        halves = (value for op in self.halved - movers for value in op.outputs)
        from_half = flow.downstream([*halves, *(v for v in self._half_io if v.is_graph_input())], moves)
        results = (value for op in self.reasons if op.op_type not in _SOURCES for value in op.outputs)
        from_float = flow.downstream([*results, *self._unsafe], moves)
        return {
            op for op in movers if from_half.isdisjoint(op.outputs) or not from_float.isdisjoint(op.outputs)
        }
