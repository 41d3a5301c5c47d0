"""Fusing RotaryEmbedding, from elements of the last axis (lanes) that rotate in pairs.

    y[a] = x[a] cos[k] - x[b] sin[k]         b = a + half, or b = a + 1 if interleaved
    y[b] = x[b] cos[k] + x[a] sin[k]         the lanes after the pairs are x's own

`lanes.py` finds these formulas in any spelling. Where the two lines read different lanes of a table, it must
show that they hold the same numbers, as after `Cos(Concat(angles, angles))` outside the function.
"""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import onnx_ir as ir

from onnxpass.framework.consumer import Consumer, OpForm
from onnxpass.ops.faulty_kernels import PARTIAL_ROTATION
from onnxpass.ops.shapes.dims import Dim, Dims
from onnxpass.ops.shapes.facts import UnknownError, known, require
from onnxpass.ops.traits import VIEWS
from onnxpass.passes.fuse.heads import SWAP, View, merged, split
from onnxpass.passes.fuse.invariants import ConstantTerm, Invariants, Term, apply, sizes
from onnxpass.passes.fuse.lanes import Atom, Labels, Lanes, LaneTracer, Product
from onnxpass.passes.fuse.matching import (
    NearMissError,
    float_dtype,
    insist,
    insist_on_kernel,
    only_consumer,
    shape_of,
)
from onnxpass.rewrite.full_rewriter import FullRewriter

_MOST_JOINS = 5


class AngleTable(NamedTuple):
    """Where the cosines or the sines are: a value, its shape, and its lane for each pair."""

    value: ir.Value
    lead: Dims
    tail: tuple[int, ...]
    lanes: tuple[int, ...]
    is_negated: bool

    @property
    def padded_lead(self) -> Dims:
        """The last three sizes of `lead`, with ones in front if it has fewer."""
        return (1, 1, 1, *self.lead)[-3:]


class Rotation(NamedTuple):
    """A matched rotation of `x`. `order` is that in which its lanes are taken, if it is not their own."""

    x: ir.Value
    cos: AngleTable
    sin: AngleTable
    is_interleaved: bool
    order: Sequence[int] | None


def mixes_lanes(rewriter: FullRewriter, node: ir.Node) -> bool:
    """Whether the node is a sum of two products that take two different lanes of one value."""
    products = [rewriter.made_by(value, "Mul") for value in node.inputs]
    if not all(products):
        return False
    if any(_joins_negated_half(rewriter, factor) for each in products for factor in known(each).inputs):
        return True  # The usual spelling, even if a size is unknown.
    try:
        lane = LaneTracer(rewriter).of(node.outputs[0], 1).flat[0]
    except UnknownError:
        return False
    if [len(atoms) for _, atoms in lane] != [2, 2]:
        return False
    return any(a[0] is b[0] and a[1] != b[1] for a, b in itertools.product(lane[0][1], lane[1][1]))


def _joins_negated_half(rewriter: FullRewriter, value: ir.Value | None) -> bool:
    join = rewriter.made_by(value, "Concat")
    return join is not None and rewriter.made_by(join.inputs[0], "Neg") is not None


def fuse_rotary(
    rewriter: FullRewriter, seed: ir.Node, labels: Labels, invariants: Invariants, consumer: Consumer
) -> bool:
    """Replace the rotation that the sum `seed` belongs to by one op, or raise `NearMissError`.

    The widest result is tried first, since the lanes may be joined with those that do not rotate.
    """
    results = [seed]
    for _ in range(_MOST_JOINS):
        join = only_consumer(rewriter, results[-1].outputs[0], "Concat", *VIEWS)
        if join is None:
            break
        results.append(join)
    reason = "its lanes are not known to rotate in pairs"
    for last in reversed(results):
        try:
            rotation = _match(rewriter, last.outputs[0], labels)
        except UnknownError as error:
            reason = str(error) or reason
        else:
            return rewriter.replace(last, _emit(rewriter.before(last), rotation, invariants, consumer))
    raise NearMissError(reason)


def _match(rewriter: FullRewriter, result: ir.Value, labels: Labels) -> Rotation:
    """Find the value of which `result` is a rotation, or raise `UnknownError`."""
    tracer = LaneTracer(rewriter)
    lanes = tracer.of(result, 1)
    rank = len(shape_of(rewriter, result))
    for x, own in reversed(tracer.lanes.items()):
        if not (
            all(map(_is_atom, own.flat)) and own.shape == lanes.shape and len(shape_of(rewriter, x)) == rank
        ):
            continue
        atoms = [lane[0][1][0] for lane in own]
        evens_first = [*range(0, len(atoms), 2), *range(1, len(atoms), 2)]
        for is_interleaved, order in ((False, None), (True, None), (False, evens_first)):
            taken = atoms if order is None else [atoms[lane] for lane in order]
            try:
                factors = list(_factors(lanes, taken, is_interleaved))
            except UnknownError:
                continue
            cos, sin = _tables(rewriter, tracer, labels, factors)
            return Rotation(x, cos, sin, is_interleaved, order)
    raise UnknownError


def _is_atom(lane: Sequence[Product]) -> bool:
    """Whether the lane is one element of a value, with no sign, factor or addend."""
    return len(lane) == 1 and lane[0][0] == 1 and len(lane[0][1]) == 1


def _factors(lanes: Lanes, x: Sequence[Atom], is_interleaved: bool) -> Iterator[list[tuple[int, Atom]]]:
    """Yield, for each pair, the signed lanes of the tables that stand for cos, cos, sin and sin."""
    half = sum(len(lane) > 1 for lane in lanes) // 2
    require(half and all(lanes[at] == ((1, (x[at],)),) for at in range(2 * half, len(x))))

    def factor(lane: int, source: int, sign: int) -> tuple[int, Atom]:
        require(len(lanes[lane]) == 2)
        products = [product for product in lanes[lane] if x[source] in product[1]]
        require(len(products) == 1 and len(products[0][1]) == 2)
        own_sign, (first, second) = products[0]
        return sign * own_sign, second if first == x[source] else first

    for pair in range(half):
        a, b = (2 * pair, 2 * pair + 1) if is_interleaved else (pair, pair + half)
        require(not any(x[a] in atoms and x[b] in atoms for _, atoms in (*lanes[a], *lanes[b])))
        yield [factor(a, a, 1), factor(b, b, 1), factor(a, b, -1), factor(b, a, 1)]


def _tables(
    rewriter: FullRewriter, tracer: LaneTracer, labels: Labels, factors: Sequence[Sequence[tuple[int, Atom]]]
) -> Iterator[AngleTable]:
    """Yield the table of cosines and then that of sines. Both lanes of a pair must turn by one angle."""
    for first in (0, 2):
        pairs = [row[first : first + 2] for row in factors]
        kinds = {(sign, atom[0]) for pair in pairs for sign, atom in pair}
        insist(len(kinds) == 1, "its signs or tables differ from lane to lane")
        ((sign, value),) = kinds
        lanes = [(a[1][1], b[1][1]) for a, b in pairs]
        shape = shape_of(rewriter, value)
        tail = tracer.lanes[value].shape
        require(len(shape) >= len(tail))
        if any(a != b for a, b in lanes):
            found = labels.of(value, len(tail)).ravel()
            insist(all(found[a] == found[b] for a, b in lanes), "a pair may turn by two different angles")
        yield AngleTable(value, shape[: len(shape) - len(tail)], tail, tuple(a for a, _ in lanes), sign < 0)


def _emit(rewriter: FullRewriter, rotation: Rotation, invariants: Invariants, consumer: Consumer) -> ir.Value:
    """Build the RotaryEmbedding, and return its result in the layout of `rotation.x`."""
    x = rotation.x
    float_dtype(rewriter, x)
    shape = shape_of(rewriter, x)
    insist(len(shape) in (3, 4), f"it has {len(shape)} axes")
    insist(isinstance(shape[-1], int) and shape[-1] % 2 == 0, "its heads have an odd size")
    rotated = 2 * len(rotation.cos.lanes)
    is_partial = rotated != shape[-1]
    insist_on_kernel(consumer, OpForm("RotaryEmbedding", features=[PARTIAL_ROTATION] if is_partial else []))
    lead = (1, *shape)[-4:-1]
    head_axis = _head_axis(rotation, lead, invariants)
    caches = [
        invariants.build(_cache(invariants, table, x, lead, head_axis), name)
        for table, name in ((rotation.cos, "cos"), (rotation.sin, "sin"))
    ]
    settings = {
        "interleaved": int(rotation.is_interleaved) or None,
        "rotary_embedding_dim": rotated if is_partial else None,
    }
    if rotation.order is not None:
        x = rewriter.op("Gather", x, rewriter.constant(rotation.order), axis=len(shape) - 1)
    if len(shape) == 3:
        x = rewriter.op("Unsqueeze", x, rewriter.constant([0]))
    view = View(x, SWAP if head_axis == 2 else (0, 1, 2, 3)).peeled(rewriter)
    merged_heads = lead[head_axis] if consumer.merges_heads else None
    result = _rotated(rewriter, view, caches, settings, merged_heads, shape[-1])
    y = (result.swapped(1, 2) if head_axis == 2 else result).built(rewriter)
    return y if len(shape) == 4 else rewriter.op("Squeeze", y, rewriter.constant([0]))


def _rotated(
    rewriter: FullRewriter,
    view: View,
    caches: Sequence[ir.Value],
    settings: Mapping[str, Any],
    heads: "Dim | None",
    size: Dim,
) -> View:
    """Add a RotaryEmbedding of the view. Given a number of `heads`, merge them if that saves a Transpose."""
    if view.perm == SWAP and isinstance(heads, int):
        flat = rewriter.op("RotaryEmbedding", merged(rewriter, view), *caches, num_heads=heads, **settings)
        return View(split(rewriter, flat, heads, size), SWAP)
    return View(rewriter.op("RotaryEmbedding", view.built(rewriter), *caches, **settings), (0, 1, 2, 3))


def _head_axis(rotation: Rotation, lead: Dims, invariants: Invariants) -> int:
    """Return which axis of `x`, whose first three are `lead`, holds the heads: both tables are 1 there."""
    leads = [rotation.cos.padded_lead, rotation.sin.padded_lead]
    differing = {axis for each in leads for axis in range(3) if each[axis] not in (1, lead[axis])}
    is_larger = any(lead[axis] == 1 or invariants.is_ever_one(rotation.x, axis - 4) for axis in differing)
    insist(not is_larger, "a table is larger than what it rotates")
    for axis in (1, 2):
        if leads[0][axis] == leads[1][axis] == 1:
            return axis
    raise NearMissError("each head has a table of its own")


def _cache(invariants: Invariants, table: AngleTable, x: ir.Value, lead: Dims, head_axis: int) -> Term:
    """Return the table as the op takes it: with a row for each batch entry and position of `x`."""
    term = _half_table(invariants, table, head_axis)
    position_axis = 2 if head_axis == 1 else 1
    wanted = [
        1 if table.padded_lead[axis] == lead[axis] else invariants.size(x, axis - 4)
        for axis in (0, position_axis)
    ]
    return term if wanted == [1, 1] else apply("Expand", term, sizes(*wanted, 1))


def _half_table(invariants: Invariants, table: AngleTable, head_axis: int) -> Term:
    """Return the table as `[batch, positions, pairs]`, where the first two may still be 1."""
    term = invariants.lift(table.value)
    rank = len(table.lead) + 1
    lanes = table.lanes
    insist(rank <= 4, "a table has more axes than what it rotates")
    if len(table.tail) != 1:
        term = apply("Reshape", term, sizes(*[0] * len(table.lead), math.prod(table.tail)))
    if rank < 4:
        term = apply("Unsqueeze", term, ConstantTerm(tuple(range(4 - rank))))
    term = apply("Squeeze", term, ConstantTerm((head_axis,)))
    step = lanes[1] - lanes[0] if lanes[1:] else 1
    if step <= 0 or lanes != tuple(range(lanes[0], lanes[-1] + 1, step)):
        term = apply("Gather", term, ConstantTerm(lanes), axis=2)
    elif len(lanes) != math.prod(table.tail):
        term = apply("Slice", term, *(ConstantTerm((bound,)) for bound in (lanes[0], lanes[-1] + 1, 2, step)))
    return apply("Neg", term) if table.is_negated else term
