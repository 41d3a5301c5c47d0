"""Reading an attention from its Softmax: back to the product of queries and keys, on to that with the values.

Each op between the first product and the Softmax changes one of `scale`, `softcap` and `bias`:

    Softmax(Where(mask, (q @ k) / 8 + b, -inf)) @ v        scale = 1 / 8,  bias = Where(mask, b, -inf)
"""

import dataclasses
import math

import numpy as np
import onnx_ir as ir

from onnxpass.analysis.ops import VIEWS
from onnxpass.analysis.shapes.dims import Dims
from onnxpass.analysis.shapes.facts import known
from onnxpass.passes.fuse.heads import View
from onnxpass.passes.fuse.invariants import Invariants, Literal, Size, Term, apply, sizes
from onnxpass.passes.fuse.matching import (
    FLOATS,
    NearMissError,
    Numbers,
    either_way,
    float_type,
    insist,
    is_number,
    operands_of,
    readers,
    scalar,
    scaling,
    shape_of,
)
from onnxpass.rewrite.rewriter import Rewriter
from onnxpass.rewrite.values import uses_of

_PRODUCTS = ("MatMul", "Einsum")
_ON_SCORES = ("Add", "Cast", "Clip", "Div", "Max", "Mul", "Sub", "Tanh", "Where", *VIEWS)
_MOST_STEPS = 14
# A fill as low as the first absorbs a score that is added to it. One as low as the second hides a score.
_ABSORBING, _HIDING = -1e30, -1e4

Path = list[tuple[ir.Node, ir.Value]]


@dataclasses.dataclass
class Attention:
    """`result` is `Softmax(softcap * Tanh(scale * q @ kᵀ / softcap) + bias) @ v`, then `result_perm`.

    Attributes:
        heads: For products of rank 3, how many of the first axis are heads.
        bias_shape: As it lines up with `[batch, heads, queries, keys]`.
        query_factors: What else multiplies each row of scores, and so can multiply the queries.
        is_guarded: Whether rows of NaN are replaced by zeros.
        row_edits: The ops that zero or scale whole rows of weights, and so can do that to the result.
    """

    q: View
    k: View
    v: View
    result: ir.Value
    result_perm: tuple[int, ...]
    scale: Numbers
    heads: int = 1
    softcap: Numbers | None = None
    bias: "Term | None" = None
    bias_shape: Dims = (1, 1, 1, 1)
    query_factors: Path = dataclasses.field(default_factory=list)
    is_guarded: bool = False
    row_edits: Path = dataclasses.field(default_factory=list)


def is_between_products(rewriter: Rewriter, softmax: ir.Node) -> bool:
    """Whether a product of two activations leads to this Softmax, unlike that of a classifier or a router."""

    def leads_here(value: ir.Value, steps: int) -> bool:
        node = value.producer()
        if (
            node is None
            or not steps
            or node.op_type not in (*_PRODUCTS, *_ON_SCORES, "Concat", "Transpose", "Slice")
        ):
            return False
        if node.op_type not in _PRODUCTS:
            return any(leads_here(operand, steps - 1) for operand in operands_of(node)[:3])
        return all(len(rewriter.fact(each).shape or "any") > 2 for each in operands_of(node)) or (
            node.inputs[-1] is not None
            and bool(rewriter.made_by(node.inputs[-1], "Transpose"))
            and bool(readers(rewriter, softmax.outputs[0], *_PRODUCTS))
        )

    return leads_here(operands_of(softmax)[0], _MOST_STEPS)


def read_attention(rewriter: Rewriter, softmax: ir.Node, invariants: Invariants) -> Attention:
    rank = len(shape_of(rewriter, softmax.outputs[0]))
    axes = rewriter.settings(softmax, "axis", -1 if rewriter.opset >= 13 else 1)
    insist(all(axis in (-1, rank - 1) for axis in axes), "its Softmax is not over the keys")
    found = _back_to_product(rewriter, operands_of(softmax)[0], _MOST_STEPS)
    insist(found, "its scores pass through an op that is no scale, mask or bias")
    first, path = known(found)
    last, weights, after = _on_to_product(rewriter, softmax.outputs[0])
    inside = {softmax, last, *(node for node, _ in (*path, *after))}
    insist(all(node.inputs.count(value) == 1 for node, value in path), "its scores are read elsewhere too")
    for value in (*(value for _, value in (*path, *after)), operands_of(softmax)[0], weights):
        strangers = {node.op_type for node, _ in uses_of(value) if node not in inside} - {
            "IsNaN",
            "ReduceMax",
        }
        insist(not strangers and not value.is_graph_output(), "its scores or weights are read elsewhere too")
    q, k, perm = _factors(rewriter, first, operands_of(first)[0], is_first=True)
    insist(list(perm) == sorted(perm), "its scores are stored with the keys first")
    _, v, result_perm = _factors(rewriter, last, weights, is_first=False)
    attention = Attention(
        q, k.swapped(-1, -2), v, last.outputs[0], result_perm, np.ones(rewriter.count_calls())
    )
    insist(len({len(view.perm) for view in (q, k, v)}) == 1, "its queries, keys and values differ in rank")
    insist(len(q.perm) <= 4, f"its products have {len(q.perm)} axes")
    is_regrouped = any(node.op_type in VIEWS for node, _ in (*path, *after))
    before, later = (shape_of(rewriter, value) for value in (first.outputs[0], weights))
    insist(not is_regrouped or before[1:-2] == later[1:-2], "its two products group the heads differently")
    insist(
        len({float_type(rewriter, view.value) for view in (q, k, v)}) == 1, "its two products differ in type"
    )
    _Scores(rewriter, invariants, attention, first.outputs[0]).follow(path)
    for node, value in after:
        if node.op_type in ("Where", "Mul"):
            is_guard = bool(rewriter.made_by(node.inputs[0], "IsNaN"))
            insist(
                is_guard or len(shape_of(rewriter, value)) == len(q.perm),
                "its weights are masked in another layout",
            )
            attention.is_guarded |= is_guard
            attention.row_edits += [] if is_guard else [(node, value)]
    return attention


def _keeps_matrices(rewriter: Rewriter, node: ir.Node) -> bool:
    before, after = (rewriter.fact(value) for value in (operands_of(node)[0], node.outputs[0]))
    if node.op_type == "Cast":
        return before.dtype in FLOATS and after.dtype in FLOATS
    return before.shape is not None and after.shape is not None and before.shape[-2:] == after.shape[-2:]


def _back_to_product(rewriter: Rewriter, value: ir.Value, steps: int) -> tuple[ir.Node, Path] | None:
    """The product, and each op after it with the operand that holds the scores."""
    if product := rewriter.made_by(value, *_PRODUCTS):
        return (product, []) if len(product.inputs) == 2 else None
    if not steps or (node := rewriter.made_by(value, *_ON_SCORES)) is None:
        return None
    if node.op_type in ("Cast", *VIEWS) and not _keeps_matrices(rewriter, node):
        return None
    options = {"Add": slice(2), "Mul": slice(2), "Max": slice(2), "Where": slice(1, 3)}.get(
        node.op_type, slice(1)
    )
    for scores in operands_of(node)[options]:
        if found := _back_to_product(rewriter, scores, steps - 1):
            return found[0], [*found[1], (node, scores)]
    return None


def _on_to_product(rewriter: Rewriter, weights: ir.Value) -> tuple[ir.Node, ir.Value, Path]:
    path: Path = []
    while len(path) < _MOST_STEPS and (
        found := readers(rewriter, weights, *_PRODUCTS, *VIEWS, "Cast", "Where", "Mul")
    ):
        node, operands = found[0], operands_of(found[0])
        if node.op_type in _PRODUCTS:
            insist(len(operands) == 2 and operands.count(weights) == 1, "its weights do not multiply values")
            return node, weights, path
        if node.op_type in ("Where", "Mul"):
            test = rewriter.made_by(operands[0], "IsNaN")
            others = [operand for operand in operands if operand is not weights]
            is_by_row = all(shape_of(rewriter, other)[-1:] in ((), (1,)) for other in others)
            is_guard = test is not None and test.inputs[0] is weights and operands[2] is weights
            zeroes = node.op_type == "Mul" or is_number(rewriter, others[-1], 0)
            insist(
                len(others) == len(operands) - 1 and zeroes and (is_guard or (is_by_row and not test)),
                "its weights are masked again",
            )
        elif not _keeps_matrices(rewriter, node):
            break
        path.append((node, weights))
        weights = node.outputs[0]
    raise NearMissError("its weights do not go straight to a product with the values")


def _factors(
    rewriter: Rewriter, product: ir.Node, left: ir.Value, *, is_first: bool
) -> tuple[View, View, tuple[int, ...]]:
    """The operands as MatMul would take them, and the permutation from its result to this node's."""
    operands = operands_of(product)
    views = [View.of(rewriter, value) for value in operands]
    insist(min(len(view.perm) for view in views) >= 2, "a factor is a vector")
    if product.op_type == "MatMul":
        insist(operands[0] is left, "its weights are the second factor")
        return views[0], views[1], views[0].perm
    terms, _, out = str(rewriter.operation(product).attribute("equation")).replace(" ", "").partition("->")
    order = 1 if operands[0] is left else -1
    (a, b), operands = terms.replace("...", "*").split(",")[::order], operands[::order]
    out = out.replace("...", "*")
    spare = "0123"[: len(shape_of(rewriter, left)) - len(a) + 1]
    a, b, out = (term.replace("*", spare) for term in (a, b, out))
    summed = [label for label in a if label not in out]
    own = [[label for label in term if label not in other] for term, other in ((a, b), (b, a))]
    is_matmul = len(summed) == len(own[0]) == len(own[1]) == 1 and len(set(a)) == len(a) == len(b) == len(out)
    insist(
        is_matmul and len(b) == len(shape_of(rewriter, operands[1])), "its Einsum is no plain matrix product"
    )
    shared = [label for label in (out if is_first else a) if label in a and label in b and label in out]
    layouts = ([*shared, *own[0], *summed], [*shared, *summed, *own[1]], [*shared, *own[0], *own[1]])
    first, second = (
        View(v, tuple(map(term.index, layout)))
        for v, term, layout in zip(operands, (a, b), layouts, strict=False)
    )
    insist(is_first or first.is_plain, "its weights are transposed")
    return first, second, tuple(map(layouts[2].index, out))


class _Scores:
    """Folds the ops on the scores into an `Attention`, in running order."""

    def __init__(
        self, rewriter: Rewriter, invariants: Invariants, attention: Attention, product: ir.Value
    ) -> None:
        self._rewriter, self._invariants, self._attention = rewriter, invariants, attention
        self._lead, self._dtype = shape_of(rewriter, product)[:-2], float_type(rewriter, product)
        self._lowest = float(self._dtype.min)
        # A fill that is too high to absorb a score is exact only as the one mask.
        self._has_high_fill = False

    def follow(self, path: Path) -> None:
        rewriter, attention = self._rewriter, self._attention
        for _, scores in path if len(self._lead) == 1 else ():
            lead = shape_of(rewriter, scores)[:-2]
            if len(lead) == 2 and isinstance(lead[1], int) and attention.heads == 1:
                attention.heads = lead[1]
        for node, scores in path:
            if factor := scaling(rewriter, node):
                self._scale(node, scores, factor[1])
            elif node.op_type in ("Mul", "Div"):
                self._scale(node, scores, None)
            elif node.op_type == "Tanh":
                insist(attention.bias is None and attention.softcap is None, "its soft cap follows a mask")
                attention.softcap = np.ones_like(attention.scale)
            elif node.op_type in ("Add", "Sub"):
                self._add(node, scores)
            elif node.op_type == "Where":
                self._fill(node, scores)
            elif node.op_type in ("Max", "Clip"):
                self._floor(node, scores)

    def _scale(self, node: ir.Node, scores: ir.Value, factor: Numbers | None) -> None:
        attention = self._attention
        if factor is not None and (factor > 0).all():
            attention.scale = attention.scale * factor
            attention.softcap = None if attention.softcap is None else attention.softcap * factor
            if attention.bias is not None:
                insist(len(set(factor)) == 1 and not self._has_high_fill, "its mask is scaled")
                attention.bias = apply("Mul", attention.bias, Literal(float(factor[0]), self._dtype))
            return
        other = next(b for a, b in either_way(node) if a is scores)
        is_plain = attention.bias is None and attention.softcap is None and self._is_in_frame(scores)
        is_plain &= (
            self._rewriter.fact(other).dtype == self._dtype
            and len(shape_of(self._rewriter, other)) <= len(self._lead) + 2
        )
        insist(
            is_plain and shape_of(self._rewriter, other)[-1:] in ((), (1,)),
            "its scale is not one for each row",
        )
        attention.query_factors.append((node, scores))

    def _add(self, node: ir.Node, scores: ir.Value) -> None:
        rewriter, attention = self._rewriter, self._attention
        other = next(b for a, b in either_way(node) if a is scores)
        peak = rewriter.made_by(other, "ReduceMax")
        if peak is not None and peak.inputs[0] is scores:  # It changes no weight, if it is one for each row.
            op, rank = rewriter.operation(peak), len(shape_of(rewriter, scores))
            is_by_row = op.ints(1, "axes") in ((-1,), (rank - 1,)) and op.attribute("keepdims", 1)
            insist(is_by_row and node.op_type == "Sub", "its scores are shifted by their own peak")
            self._has_high_fill = True  # Nothing that depends on the scores' level may follow.
            return
        insist(rewriter.fact(other).dtype == self._dtype, "its mask has another type than its queries")
        insist(not self._has_high_fill, "a mask or bias follows a fill that may not hide")
        term = self._aligned(other, scores)
        term = term if node.op_type == "Add" else apply("Neg", term)
        attention.bias = term if attention.bias is None else apply("Add", attention.bias, term)

    def _fill(self, node: ir.Node, scores: ir.Value) -> None:
        rewriter, attention = self._rewriter, self._attention
        condition, kept, otherwise = operands_of(node)
        fill = scalar(rewriter, otherwise if kept is scores else kept)
        insist(fill is not None and len(set(fill)) == 1, "its mask fills in more than one number")
        number = float(known(fill)[0])
        insist(number <= _HIDING and not self._has_high_fill, "its mask's fill is too high to hide a score")
        if math.isfinite(number):
            insist(self._lowest < _ABSORBING, "float16 has no fill that hides a whole row alike")
            self._has_high_fill = number > _ABSORBING
            insist(
                attention.bias is None or not self._has_high_fill,
                "its mask's fill is too high to hide a bias",
            )
            number = min(max(number, self._lowest), _ABSORBING)
        sides = [attention.bias or Literal(0.0, self._dtype), Literal(number, self._dtype)]
        attention.bias = apply(
            "Where", self._aligned(condition, scores), *sides[:: 1 if kept is scores else -1]
        )

    def _floor(self, node: ir.Node, scores: ir.Value) -> None:
        others = [value for value in operands_of(node) if value is not scores]
        floor = scalar(self._rewriter, others[0]) if len(others) == 1 and node.inputs[1] is not None else None
        insist(floor is not None and (floor == self._lowest).all(), "its scores are clamped")
        if self._attention.bias is not None:
            self._attention.bias = apply("Max", self._attention.bias, Literal(self._lowest, self._dtype))

    def _is_in_frame(self, scores: ir.Value) -> bool:
        return len(shape_of(self._rewriter, scores)) == len(self._lead) + 2

    def _aligned(self, value: ir.Value, scores: ir.Value) -> Term:
        """A mask or bias of these scores, with four axes that line up with batch, heads, queries and keys."""
        rewriter, attention, size = self._rewriter, self._attention, self._invariants.size
        stage, own, term = shape_of(rewriter, scores), shape_of(rewriter, value), self._invariants.lift(value)
        insist(len(own) <= len(stage), "its mask has more axes than its scores")
        shape: Dims = (1,) * (len(stage) - len(own)) + own
        insist(
            all(a == 1 or b != 1 for a, b in zip(shape, stage, strict=True)),
            "its mask is larger than its scores",
        )
        heads = self._lead[1] if len(self._lead) == 2 else attention.heads
        matrix = [1 if shape[axis] == 1 else size(value, axis) for axis in (-2, -1)]
        if len(stage) == 3 and shape[0] != 1:
            insist(isinstance(heads, int), "the number of its heads is not known")
            term = apply("Reshape", term, sizes(-1, heads, *matrix))  # type: ignore[arg-type]
            shape = (rewriter.inference.symbols.fresh(), heads, *shape[1:])
        elif len(stage) == 5:
            term, shape = self._windows_as_batch(term, shape, stage, matrix)
        else:
            insist(
                len(stage) < 4 or (len(stage) == 4 and stage[1] == heads),
                "its mask groups the heads another way",
            )
            term = apply("Unsqueeze", term, Literal(tuple(range(4 - len(own))))) if len(own) < 4 else term
            shape = (1, 1, *shape)[-4:]
        attention.bias_shape = tuple(map(rewriter.inference.symbols.broadcast, attention.bias_shape, shape))
        return term

    def _windows_as_batch(
        self, term: Term, shape: Dims, stage: Dims, matrix: "list[int | Size]"
    ) -> tuple[Term, Dims]:
        """A mask `[1, windows, ...]` of scores whose batch is that of the images times their windows."""
        windows, heads, q = stage[1], shape[2], self._attention.q
        is_tiled = len(self._lead) == 2 and shape[:2] == (1, windows) and stage[2] == self._lead[1]
        insist(is_tiled and isinstance(windows, int) and isinstance(heads, int), "its mask has five axes")
        batch = sizes(self._invariants.size(q.value, q.perm[0]))
        repeats = sizes(apply("Div", batch, sizes(windows)), 1, 1, 1)  # type: ignore[arg-type]
        flat = apply("Reshape", term, sizes(windows, heads, *matrix))  # type: ignore[arg-type]
        return apply("Tile", flat, repeats), (self._lead[0], *shape[2:])
