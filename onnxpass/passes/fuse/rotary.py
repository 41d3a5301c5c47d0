"""RotaryEmbedding, from lanes that rotate in pairs.

    y[a] = x[a] cos[k] - x[b] sin[k]         b = a + half, or b = a + 1 if interleaved
    y[b] = x[b] cos[k] + x[a] sin[k]         the lanes after the pairs are x's own

`lanes.py` finds these formulas in any spelling. Where the two lines read different lanes of a table, it must
show that they hold the same numbers, as after `Cos(Concat(angles, angles))` outside the function.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import onnx_ir as ir

from onnxpass.framework.consumer import Consumer, OpForm
from onnxpass.ops.faulty_kernels import PARTIAL_ROTATION
from onnxpass.ops.shapes.dims import Dims
from onnxpass.ops.shapes.facts import UnknownError, known, require
from onnxpass.ops.traits import VIEWS
from onnxpass.passes.fuse.heads import SWAP, View, merged, split
from onnxpass.passes.fuse.invariants import Invariants, Literal, Term, apply, sizes
from onnxpass.passes.fuse.lanes import Atom, Formulas, Labels, Lanes
from onnxpass.passes.fuse.matching import (
    NearMissError,
    float_type,
    insist,
    insist_on_kernel,
    only_reader,
    operands_of,
    shape_of,
)
from onnxpass.rewrite.full_rewriter import FullRewriter

_MOST_JOINS = 5


class Table(NamedTuple):
    """The lanes of a value that hold the cosines or the sines, one for each pair."""

    value: ir.Value
    lead: Dims
    tail: tuple[int, ...]
    lanes: tuple[int, ...]
    is_negated: bool


class Rotation(NamedTuple):
    """`order` is that in which the lanes of `x` are taken, if it is not their own."""

    x: ir.Value
    cos: Table
    sin: Table
    is_interleaved: bool
    order: Sequence[int] | None


def mixes_lanes(rewriter: FullRewriter, node: ir.Node) -> bool:
    """Whether this sum of two products takes two different lanes of one value."""
    if not all(rewriter.made_by(value, "Mul") for value in node.inputs):
        return False
    try:
        lane = Formulas(rewriter).of(node.outputs[0], 1).flat[0]
    except UnknownError:
        lane = ()
    factors = (factor for value in operands_of(node) for factor in known(value.producer()).inputs)
    joins = filter(None, (rewriter.made_by(factor, "Concat") for factor in factors))
    if any(rewriter.made_by(join.inputs[0], "Neg") for join in joins):
        return True  # The usual spelling, even if a size is unknown.
    if [len(atoms) for _, atoms in lane] != [2, 2]:
        return False
    return any(a[0] is b[0] and a[1] != b[1] for a in lane[0][1] for b in lane[1][1])


def fuse_rotary(
    rewriter: FullRewriter, seed: ir.Node, labels: Labels, invariants: Invariants, consumer: Consumer
) -> bool:
    """Try the widest result first: the lanes may be joined with those that do not rotate."""
    results = [seed]
    while len(results) <= _MOST_JOINS and (
        join := only_reader(rewriter, results[-1].outputs[0], "Concat", *VIEWS)
    ):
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
    formulas = Formulas(rewriter)
    lanes, shape = formulas.of(result, 1), shape_of(rewriter, result)
    for x, own in reversed(formulas.lanes.items()):
        is_plain = all(len(lane) == 1 and lane[0][0] == 1 and len(lane[0][1]) == 1 for lane in own.flat)
        if is_plain and own.shape == lanes.shape and len(shape_of(rewriter, x)) == len(shape):
            atoms = [lane[0][1][0] for lane in own]
            evens_first = [*range(0, len(atoms), 2), *range(1, len(atoms), 2)]
            for is_interleaved, order in ((False, None), (True, None), (False, evens_first)):
                try:
                    taken = atoms if order is None else [atoms[lane] for lane in order]
                    factors = list(_factors(lanes, taken, is_interleaved))
                except UnknownError:
                    continue
                cos, sin = _tables(rewriter, formulas, labels, factors)
                return Rotation(x, cos, sin, is_interleaved, order)
    raise UnknownError


def _factors(lanes: Lanes, x: Sequence[Atom], is_interleaved: bool) -> Iterator[list[tuple[int, Atom]]]:
    """For each pair, the signed table lanes that stand for cos, cos, sin and sin."""
    half = sum(len(lane) > 1 for lane in lanes) // 2
    require(half and all(lanes[at] == ((1, (x[at],)),) for at in range(2 * half, len(x))))

    def factor(lane: int, source: int, sign: int) -> tuple[int, Atom]:
        require(len(lanes[lane]) == 2)
        (own_sign, atoms), *others = [term for term in lanes[lane] if x[source] in term[1]] or [(0, ())]
        require(len(atoms) == 2 and not others)
        return sign * own_sign, atoms[atoms[0] == x[source]]

    for pair in range(half):
        a, b = (2 * pair, 2 * pair + 1) if is_interleaved else (pair, pair + half)
        require(not any(x[a] in atoms and x[b] in atoms for _, atoms in (*lanes[a], *lanes[b])))
        yield [factor(a, a, 1), factor(b, b, 1), factor(a, b, -1), factor(b, a, 1)]


def _tables(
    rewriter: FullRewriter, formulas: Formulas, labels: Labels, factors: Sequence[Sequence[tuple[int, Atom]]]
) -> Iterator[Table]:
    for first in (0, 2):
        pairs = [row[first : first + 2] for row in factors]
        kinds = {(sign, atom[0]) for pair in pairs for sign, atom in pair}
        insist(len(kinds) == 1, "its signs or tables differ from lane to lane")
        ((sign, value),) = kinds
        lanes = [(a[1][1], b[1][1]) for a, b in pairs]
        shape, tail = shape_of(rewriter, value), formulas.lanes[value].shape
        require(len(shape) >= len(tail))
        if any(a != b for a, b in lanes):
            found = labels.of(value, len(tail)).ravel()
            insist(all(found[a] == found[b] for a, b in lanes), "a pair may turn by two different angles")
        yield Table(value, shape[: len(shape) - len(tail)], tail, tuple(a for a, _ in lanes), sign < 0)


def _emit(rewriter: FullRewriter, rotation: Rotation, invariants: Invariants, consumer: Consumer) -> ir.Value:
    x, tables = rotation.x, (rotation.cos, rotation.sin)
    float_type(rewriter, x)
    shape, half = shape_of(rewriter, x), len(rotation.cos.lanes)
    insist(len(shape) in (3, 4), f"it has {len(shape)} axes")
    insist(isinstance(shape[-1], int) and shape[-1] % 2 == 0, "its heads have an odd size")
    features = () if 2 * half == shape[-1] else (PARTIAL_ROTATION,)
    insist_on_kernel(consumer, OpForm("RotaryEmbedding", features=features))
    lead = (1, *shape)[-4:-1]
    table_leads = [(1, 1, 1, *table.lead)[-3:] for table in tables]
    differing = {axis for t in table_leads for axis in range(3) if t[axis] not in (1, lead[axis])}
    is_larger = any(lead[axis] == 1 or invariants.is_ever_one(x, axis - 4) for axis in differing)
    insist(not is_larger, "a table is larger than what it rotates")
    head_axes = [axis for axis in (1, 2) if all(table_lead[axis] == 1 for table_lead in table_leads)]
    insist(head_axes, "each head has a table of its own")
    head_axis, position_axis = (1, 2) if head_axes[0] == 1 else (2, 1)

    def prepared(table: Table, table_lead: Sequence[object], name: str) -> ir.Value:
        term = _half_table(invariants, table, head_axis)
        wanted = [
            1 if table_lead[axis] == lead[axis] else invariants.size(x, axis - 4)
            for axis in (0, position_axis)
        ]
        return invariants.build(term if wanted == [1, 1] else apply("Expand", term, sizes(*wanted, 1)), name)

    caches = list(map(prepared, tables, table_leads, ("cos", "sin")))
    settings = {
        "interleaved": int(rotation.is_interleaved) or None,
        "rotary_embedding_dim": 2 * half if 2 * half != shape[-1] else None,
    }
    if rotation.order is not None:
        x = rewriter.op("Gather", x, rewriter.constant(rotation.order), axis=len(shape) - 1)
    if len(shape) == 3:
        x = rewriter.op("Unsqueeze", x, rewriter.constant([0]))
    view = View(x, SWAP if head_axis == 2 else (0, 1, 2, 3)).peeled(rewriter)
    heads = lead[head_axis]
    if consumer.merges_heads and view.perm == SWAP and isinstance(heads, int):
        flat = rewriter.op("RotaryEmbedding", merged(rewriter, view), *caches, num_heads=heads, **settings)
        result = View(split(rewriter, flat, heads, shape[-1]), SWAP)
    else:
        result = View(rewriter.op("RotaryEmbedding", view.built(rewriter), *caches, **settings), (0, 1, 2, 3))
    y = (result.swapped(1, 2) if head_axis == 2 else result).built(rewriter)
    return y if len(shape) == 4 else rewriter.op("Squeeze", y, rewriter.constant([0]))


def _half_table(invariants: Invariants, table: Table, head_axis: int) -> Term:
    """As `[batch, positions, pairs]`, where the first two may still be 1."""
    term, rank, lanes = invariants.lift(table.value), len(table.lead) + 1, table.lanes
    insist(rank <= 4, "a table has more axes than what it rotates")
    if len(table.tail) != 1:
        term = apply("Reshape", term, sizes(*[0] * len(table.lead), math.prod(table.tail)))
    if rank < 4:
        term = apply("Unsqueeze", term, Literal(tuple(range(4 - rank))))
    term = apply("Squeeze", term, Literal((head_axis,)))
    step = lanes[1] - lanes[0] if lanes[1:] else 1
    if step <= 0 or lanes != tuple(range(lanes[0], lanes[-1] + 1, step)):
        term = apply("Gather", term, Literal(lanes), axis=2)
    elif len(lanes) != math.prod(table.tail):
        term = apply("Slice", term, *(Literal((bound,)) for bound in (lanes[0], lanes[-1] + 1, 2, step)))
    return apply("Neg", term) if table.is_negated else term
