"""Following single elements of the last axis, its lanes, through slices, joins, reshapes and arithmetic.

A lane is a sum of signed products of atoms, and an atom is one lane of a value that is not looked into:

    Concat(-x[..., 2:], x[..., :2]) * s      has the lanes      -x2 s0,  -x3 s1,  x0 s2,  x1 s3

A value's axes are a `lead`, which no op here touches, and a tail of fixed sizes, which holds the lanes.
"""

import itertools
import math
from collections.abc import Callable, Hashable, Sequence

import numpy as np
import onnx_ir as ir

from onnxpass.ops.shapes.dims import as_ints
from onnxpass.ops.shapes.facts import Operation, UnknownError, known, normal_axes, require
from onnxpass.ops.traits import REPEATS, SELECTS, VIEWS
from onnxpass.passes.fuse.matching import is_number, operands_of, shape_of
from onnxpass.rewrite.full_rewriter import FullRewriter

Atom = tuple[ir.Value, int]
Product = tuple[int, tuple[Atom, ...]]
# An array of Python objects, with the shape of a value's tail.
Lanes = np.ndarray

_MOVES_KEEPING_AXIS_ORDER = (*VIEWS, *SELECTS, *REPEATS, "Concat")
_POINTWISE = ("Add", "Cast", "Cos", "Div", "Identity", "Mul", "Neg", "Sin", "Sub")
_MOST_LANES = 4096
_MOST_STEPS = 12


def tail_of(rewriter: FullRewriter, value: ir.Value, rank: int) -> tuple[int, ...]:
    """Return the fixed sizes of the value's last `rank` axes, or raise `UnknownError`."""
    tail = known(as_ints(((1,) * rank + shape_of(rewriter, value))[-rank:] if rank else ()))
    require(0 < math.prod(tail) <= _MOST_LANES)
    return tail


def _filled(items: Sequence[object], shape: Sequence[int]) -> Lanes:
    """Return an object array of these items, which numpy would otherwise unpack if they are tuples."""
    return np.fromiter(items, object, len(items)).reshape(shape)


def moved_lanes(
    rewriter: FullRewriter, value: ir.Value, rank: int, lanes_of: Callable[[ir.Value, int], Lanes]
) -> Lanes:
    """Return the lanes of a value whose producer only moves elements within the tail.

    `lanes_of` gives those of an operand. Any other producer raises `UnknownError`.
    """
    node = known(rewriter.made_by(value, *_MOVES_KEEPING_AXIS_ORDER))
    op = rewriter.operation(node)
    tail = tail_of(rewriter, value, rank)
    shape = shape_of(rewriter, value)
    lead = len(shape) - rank
    require(lead >= 0 and op.shape()[:lead] == shape[:lead])
    if node.op_type == "Concat":
        require(op.axis() >= lead)
        return np.concatenate([lanes_of(part, rank) for part in operands_of(node)], op.axis() - lead)
    require(node.op_type not in ("Expand", "Tile") or len(op.shape()) == len(shape))
    lanes = lanes_of(operands_of(node)[0], len(op.shape()) - lead)
    if node.op_type in VIEWS:
        require(lanes.size == math.prod(tail))
        return lanes.reshape(tail)
    if node.op_type in ("Expand", "Tile"):
        return np.tile(lanes, [new // old for new, old in zip(tail, lanes.shape, strict=True)])
    if node.op_type == "Slice":
        return _sliced(op, lanes, lead, tail)
    axis = op.axis(0) - lead
    require(axis >= 0)
    if node.op_type == "Gather":
        indices = np.reshape(known(op.ints(1, "indices")), known(as_ints(op.shape(1))))
        require(((-lanes.shape[axis] <= indices) & (indices < lanes.shape[axis])).all())
        return _filled(list(lanes.take(indices.ravel(), axis).flat), tail)
    start = sum(tail_of(rewriter, part, rank)[axis] for part in node.outputs[: value.index()])  # A Split.
    return lanes.take(range(start, start + tail[axis]), axis)


def _sliced(op: Operation, lanes: Lanes, lead: int, tail: tuple[int, ...]) -> Lanes:
    starts, ends = known(op.ints(1, "starts")), known(op.ints(2, "ends"))
    axes = normal_axes(op.ints(3, "axes") or range(len(starts)), lead + len(tail))
    steps = op.ints(4, "steps") or [1] * len(axes)
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        # Going backwards, ONNX clamps a start before the first element, and Python does not.
        require(axis >= lead and (step > 0 or lanes.shape[axis - lead] + start >= 0))
        lanes = lanes[(slice(None),) * (axis - lead) + (slice(start, end, step),)]
    require(lanes.shape == tail)
    return lanes


class LaneTracer:
    """Works out the lanes of values, as sums of products of at most two atoms."""

    def __init__(self, rewriter: FullRewriter) -> None:
        self._rewriter = rewriter
        # Every value that was looked at, the latest last.
        self.lanes: dict[ir.Value, Lanes] = {}

    def of(
        self, value: ir.Value, rank: int, sums: int = 1, products: int = 1, steps: int = _MOST_STEPS
    ) -> Lanes:
        """Return the lanes of the value's last `rank` axes.

        It expands at most `sums` levels of sums, and below them `products` levels of products.
        """
        require(value not in self.lanes or self.lanes[value].ndim == rank)  # Its atoms count within one tail.
        try:
            require(steps)
            lanes = self._look_into(value, rank, sums, products, steps - 1)
        except UnknownError:
            tail = tail_of(self._rewriter, value, rank)
            lanes = _filled([((1, ((value, lane),)),) for lane in range(math.prod(tail))], tail)
        self.lanes[value] = lanes
        return lanes

    def _look_into(self, value: ir.Value, rank: int, sums: int, products: int, steps: int) -> Lanes:
        rewriter = self._rewriter
        if (node := rewriter.made_by(value, "Add", "Sub", "Mul", "Neg")) is None:
            return moved_lanes(rewriter, value, rank, lambda each, r: self.of(each, r, sums, products, steps))
        operands = operands_of(node)
        kept = [each for each in operands if not is_number(rewriter, each, -1)]
        if node.op_type == "Neg" or (node.op_type == "Mul" and len(kept) == 1):
            return _lanewise(_negated, self.of(kept[0], rank, sums, products, steps))
        if node.op_type == "Mul":
            require(products)
            return _lanewise(_multiplied, *(self.of(each, rank, 0, 0, steps) for each in operands))
        require(sums and products)
        first, second = (self.of(each, rank, 0, products, steps) for each in operands)
        return _lanewise(
            tuple.__add__, first, second if node.op_type == "Add" else _lanewise(_negated, second)
        )


def _lanewise(function: Callable[..., object], *operands: Lanes) -> Lanes:
    """Apply the function to each lane of the broadcast operands."""
    arrays = np.broadcast_arrays(*operands)
    return _filled(list(map(function, *(array.flat for array in arrays))), arrays[0].shape)


def _negated(lane: Sequence[Product]) -> tuple[Product, ...]:
    return tuple((-sign, atoms) for sign, atoms in lane)


def _multiplied(first: Sequence[Product], second: Sequence[Product]) -> tuple[Product, ...]:
    return tuple((a * b, left + right) for (a, left), (b, right) in itertools.product(first, second))


class Labels:
    """Labels the lanes of values. Lanes with equal labels hold equal numbers, in every run and call."""

    def __init__(self, rewriter: FullRewriter) -> None:
        self._rewriter = rewriter
        self._found: dict[tuple[ir.Value, int], Lanes] = {}

    def of(self, value: ir.Value, rank: int, steps: int = _MOST_STEPS * 2) -> Lanes:
        """Return the labels of the value's last `rank` axes."""
        if (value, rank) not in self._found:
            tail = tail_of(self._rewriter, value, rank)
            try:
                require(steps)
                found = list(np.broadcast_to(self._look_into(value, rank, steps - 1), tail).flat)
            except UnknownError:
                found = list(range(math.prod(tail)))
            numbers: dict[Hashable, int] = {}
            labels = [(value, numbers.setdefault(label, len(numbers))) for label in found]
            self._found[value, rank] = _filled(labels, tail)
        return self._found[value, rank]

    def _look_into(self, value: ir.Value, rank: int, steps: int) -> Lanes:
        rewriter = self._rewriter

        def labels_of(each: ir.Value, tail_rank: int = rank) -> Lanes:
            return self.of(each, tail_rank, steps)

        def together(parts: Sequence[Lanes]) -> Lanes:
            return _lanewise(lambda *labels: labels, *parts)

        tail = tail_of(rewriter, value, rank)
        node = value.producer()
        if math.prod(tail) == 1:
            return _filled([0], tail)
        if node is None and rewriter.function is not None:
            given = dict(rewriter.at_each_argument(value, lambda each: (each, labels_of(each))))
            return together(list(given.values()))
        if node is None or node.op_type == "Constant":
            tables = {id(table): table for table in rewriter.constants(value)}.values()
            columns = (table.numpy().reshape(-1, math.prod(tail)).T for table in tables)
            return together([_filled([column.tobytes() for column in each], tail) for each in columns])
        if (function := rewriter.model.functions.get(node.op_identifier())) is not None:
            with rewriter.at(function.graph[-1]):
                return labels_of(function.outputs[known(value.index())])
        require(rewriter.understands(node))
        if node.op_type in _POINTWISE:
            return together(list(map(labels_of, operands_of(node))))
        if _keeps_rows(rewriter, node, rank):
            return labels_of(operands_of(node)[0])
        return moved_lanes(rewriter, value, rank, labels_of)


def _keeps_rows(rewriter: FullRewriter, node: ir.Node, rank: int) -> bool:
    """Whether the op only chooses, repeats or reorders whole tails."""
    if node.op_type not in (*_MOVES_KEEPING_AXIS_ORDER, "Transpose") or node.op_type == "Concat":
        return False
    op = rewriter.operation(node)
    lead = len(op.shape()) - rank
    if lead < 0 or op.shape()[lead:] != shape_of(rewriter, node.outputs[0])[-rank:]:
        return False
    if node.op_type == "Transpose":
        return list(known(op.attribute("perm"))[lead:]) == list(range(lead, lead + rank))
    if node.op_type == "Slice":
        return max(normal_axes(known(op.ints(3, "axes")), lead + rank)) < lead
    return node.op_type not in ("Gather", "Split") or op.axis(0) < lead
