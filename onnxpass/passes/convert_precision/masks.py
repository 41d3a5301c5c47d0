"""Finding the attention masks, whose fill may be clipped to fit half precision.

    Softmax(scores + mask)      mask in {0, -3e38}      ->      mask in {0, -20000}

The *fill* is the large negative number that hides a position, and the *levels* are all numbers that a mask
can hold. Clipping keeps the result only if the levels are few and known, and only softmaxes see the sum.
"""

import itertools
import math
import operator
from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from onnxpass.graph.dataflow import Op
from onnxpass.ops.shapes.facts import known
from onnxpass.passes.convert_precision.floats import Floats
from onnxpass.passes.convert_precision.magnitudes import LIMITS
from onnxpass.passes.convert_precision.unfit_constants import Constants
from onnxpass.passes.rounding_safety.op_kinds import MASK_OPERANDS, SHAPE_OPS
from onnxpass.tensors import recipes
from onnxpass.tensors.recipes import Tensor

# All the numbers that a value can hold, or None if there are many or they are unknown.
Levels = frozenset[float] | None

_BINARY = frozenset((0.0, 1.0))
_ARITHMETIC: dict[str, Callable[[np.float32, np.float32], np.float32]] = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Max": np.maximum,
    "Min": np.minimum,
}
_MOST_LEVELS = 8
_LONGEST_CHAIN = 64
# What a mask that comes from the model's caller may hold.
_GIVEN_LEVELS = frozenset((0.0, -math.inf, float(np.finfo(np.float32).min)))
# A positive number in a mask has to leave room for the scores.
_HIGHEST_LEVEL = 32


class Masks:
    """The masks of a model.

    Attributes:
        operands: Each place, as an op and a position, where a mask is combined with scores.
        clipped: The values that may hold a finite fill that is too large. They are clipped when narrowed.
        infinite: The values that may hold minus infinity, which clipping has to keep.
        masked: The values that may hold any fill.
    """

    def __init__(self, floats: Floats, constants: Constants) -> None:
        self._floats = floats
        self._constants = constants
        self._found: dict[tuple[ir.Value, bool], Levels] = {}
        exposed = (
            value
            for value, uses in floats.flow.consumers.items()
            if not all(self._keeps_fill(op, at) or _hides_fill(op, at) for op, at in uses)
        )
        # The values whose fill, if they had one, would reach an op other than a softmax.
        self._exposed = floats.flow.upstream(exposed, self._keeps_fill)
        masks = self._find_masks()
        fill = LIMITS[floats.half].fill
        self.operands = set(masks)
        self.clipped = self._holding(masks, lambda level: -math.inf < level < -fill)
        self.infinite = self._holding(masks, math.isinf)
        self.masked = self._holding(masks, lambda level: level < -_HIGHEST_LEVEL)

    def _find_masks(self) -> dict[tuple[Op, int], frozenset[float]]:
        """Return the levels of each operand that is a mask."""
        floats = self._floats
        from_inputs = floats.flow.downstream(
            filter(floats.is_real, floats.inputs),
            lambda op, at: floats.carries(op, at) and op not in floats.layers,
        )
        masks = {}
        for op, at in itertools.chain.from_iterable(floats.flow.consumers.values()):
            value = known(op.inputs[at])
            is_declared = at == MASK_OPERANDS.get(op.op_type)
            if floats.is_real(value) and (is_declared or self._is_hidden_step(op, at)):
                levels = self._levels(value, False, _LONGEST_CHAIN)
                if levels is None and is_declared and value in from_inputs:
                    levels = _GIVEN_LEVELS
                if levels and max(levels) <= _HIGHEST_LEVEL:
                    masks[op, at] = levels
        return masks

    def _holding(
        self, masks: dict[tuple[Op, int], frozenset[float]], test: Callable[[float], bool]
    ) -> set[ir.Value]:
        """Return the values that carry a mask with a level that passes `test`.

        These are the mask, what data-moving ops make it from, and the scores that it is added to.
        """
        flow = self._floats.flow
        values = [known(op.inputs[at]) for (op, at), levels in masks.items() if any(map(test, levels))]
        sources = flow.upstream(values, lambda op, at: op.moves and self._floats.carries(op, at))
        return sources | flow.downstream(values, self._is_hidden_step)

    def _keeps_fill(self, op: Op, index: int) -> bool:
        """Whether a fill in this operand is still about as large in the op's result."""
        if op.op_type == "Mul" and op.inputs[1 - index] not in self._floats.varying:
            factors = self._floats.elements(op, op.inputs[1 - index])
            return factors is not None and bool(np.all((factors >= 0.5) & (factors <= 1)))
        return (op.moves or op.op_type in ("Add", "Max", "Sum")) and self._floats.carries(op, index)

    def _is_hidden_step(self, op: Op, index: int) -> bool:
        """Whether this operand's fill reaches the op's result, and from there only softmaxes."""
        return self._keeps_fill(op, index) and not any(value in self._exposed for value in op.outputs[:1])

    def _levels(self, value: ir.Value, is_flag: bool, steps: int) -> Levels:
        """Return the numbers that the value can hold, looking back at most `steps` ops.

        With `is_flag`, the value is multiplied by a fill, so an input is taken to hold zeros and ones.
        """
        if (value, is_flag) not in self._found:
            self._found[value, is_flag] = None  # The calls of a body can form a cycle.
            levels = self._find_levels(value, is_flag, steps) if steps else None
            self._found[value, is_flag] = levels if levels and len(levels) <= _MOST_LEVELS else None
        return self._found[value, is_flag]

    def _find_levels(self, value: ir.Value, is_flag: bool, steps: int) -> Levels:
        floats = self._floats
        op = floats.flow.producers.get(value)
        if floats.dtype(value) == ir.DataType.BOOL:
            return _BINARY
        if value in self._constants.tensors:
            return _levels_of(self._constants.tensors[value])
        if value in floats.folded:
            return _levels_of(ir.Tensor(floats.folded[value]))
        if op is None:
            return _BINARY if is_flag and value.const_value is None else None
        if op.op_type in _ARITHMETIC and len(op.inputs) == 2:
            return self._combined_levels(op, is_flag, steps - 1)
        if op.op_type == "ConstantOfShape":  # One with a float `value` is among the constants.
            return frozenset((0.0,))
        if op.op_type == "Trilu":
            rest = self._levels(known(op.inputs[0]), is_flag, steps - 1)
            return None if rest is None else rest | {0.0}
        return self._moved_levels(op, is_flag, steps - 1) if op.moves else None

    def _moved_levels(self, op: Op, is_flag: bool, steps: int) -> Levels:
        if op.op_type == "Where":
            sources = op.inputs[1:]
        else:
            sources = op.inputs if op.node is None or op.op_type == "Concat" else op.inputs[:1]
        levels = frozenset[float]()
        for source in sources:
            if (more := self._levels(known(source), is_flag, steps)) is None:
                return None
            levels |= more
        return levels

    def _combined_levels(self, op: Op, is_flag: bool, steps: int) -> Levels:
        left, right = (self._levels(known(value), is_flag, steps) for value in op.inputs)
        if op.op_type == "Mul" and left is None and _is_fill(right):
            left = self._levels(known(op.inputs[0]), True, steps)
        if op.op_type == "Mul" and right is None and _is_fill(left):
            right = self._levels(known(op.inputs[1]), True, steps)
        if left is None or right is None:
            return None
        with np.errstate(all="ignore"):
            pairs = itertools.product(map(np.float32, left), map(np.float32, right))
            levels = frozenset(float(_ARITHMETIC[op.op_type](*pair)) for pair in pairs)
        return None if any(map(math.isnan, levels)) else levels


def _hides_fill(op: Op, index: int) -> bool:
    """Whether the op's result is the same for any large fill in this operand."""
    return op.op_type in ("Softmax", *SHAPE_OPS) or index == MASK_OPERANDS.get(op.op_type)


def _is_fill(levels: Levels) -> bool:
    return levels is not None and all(abs(level) >= 1e4 for level in levels)


def _levels_of(tensor: Tensor) -> Levels:
    """Return a tensor's distinct elements, or None if they are too many or include NaN."""
    levels: set[float] = set()
    for piece in recipes.pieces(tensor):
        levels.update(np.unique(piece).astype(np.float64)[: _MOST_LEVELS + 1].tolist())
        if len(levels) > _MOST_LEVELS or any(map(math.isnan, levels)):
            return None
    return frozenset(levels)


def clipped(tensor: Tensor, half: ir.DataType) -> Tensor:
    """Return a mask whose finite elements are no lower than the fill of this type."""
    fill = LIMITS[half].fill
    return recipes.elementwise(lambda a: np.where(np.isinf(a), a, a.clip(-fill, None)), tensor.dtype, tensor)
