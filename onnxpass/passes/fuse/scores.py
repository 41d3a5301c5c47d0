"""Folding the ops on an attention's scores into a scale, a soft cap and a bias.

Softmax(Where(mask, (q @ k) / 8 + b, -inf)) @ v        scale = 1 / 8,  bias = Where(mask, b, -inf)
"""

import dataclasses
import math

import numpy as np
import onnx_ir as ir

from onnxpass.ops.shapes.dims import Dims
from onnxpass.ops.shapes.facts import known
from onnxpass.ops.traits import VIEWS
from onnxpass.passes.fuse.heads import View
from onnxpass.passes.fuse.invariants import AxisSize, ConstantTerm, Invariants, Term, apply, sizes
from onnxpass.passes.fuse.matching import (
    Numbers,
    float_dtype,
    insist,
    operands_of,
    other_operand,
    scalar,
    scaling,
    shape_of,
)
from onnxpass.rewrite.full_rewriter import FullRewriter

# A mask's fill this low absorbs any score that is added to it.
ABSORBING = -1e30
# A fill this low hides only the usual scores: beside a score that is lower still, it gets all the weight.
HIDING = -1e4

# Ops in running order, each with its operand that holds the scores or the weights.
OpChain = list[tuple[ir.Node, ir.Value]]


@dataclasses.dataclass
class MatchedAttention:
    """A matched attention.

    `result` is `Softmax(softcap * Tanh(scale * q @ kᵀ / softcap) + bias) @ v`, transposed by `result_perm`.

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
    query_factors: OpChain = dataclasses.field(default_factory=list)
    is_guarded: bool = False
    row_edits: OpChain = dataclasses.field(default_factory=list)


class ScoreFolder:
    """Folds the ops on the scores into an `Attention`, in running order."""

    def __init__(
        self,
        rewriter: FullRewriter,
        invariants: Invariants,
        attention: MatchedAttention,
        product: ir.Value,
        *,
        trust_fill: bool,
    ) -> None:
        self._trust_fill = trust_fill
        self._rewriter = rewriter
        self._invariants = invariants
        self._attention = attention
        self._lead = shape_of(rewriter, product)[:-2]  # The axes before queries and keys.
        self._dtype = float_dtype(rewriter, product)
        self._lowest = float(self._dtype.min)
        # A fill that is too high to absorb a score is exact only as the one mask.
        self._has_high_fill = False
        # Taking off each row's peak changes no weight, unless a later op depends on the scores' level.
        self._is_shifted = False

    def follow(self, chain: OpChain) -> None:
        """Fold each op of the chain, or decline the fusion."""
        if len(self._lead) == 1:
            self._attention.heads = self._heads_in(chain)
        for node, scores in chain:
            is_linear = node.op_type in ("Mul", "Div") and self._attention.bias is None
            insist(
                not self._is_shifted or is_linear or node.op_type in ("Cast", *VIEWS),
                "its scores are changed after their peak is taken off",
            )
            self._fold(node, scores)

    def _heads_in(self, chain: OpChain) -> int:
        """Return the number of heads, if the product merges them with the batch and a Reshape does not."""
        for _, scores in chain:
            lead = shape_of(self._rewriter, scores)[:-2]
            if len(lead) == 2 and isinstance(lead[1], int) and lead[1] != 1:
                return lead[1]
        return 1

    def _fold(self, node: ir.Node, scores: ir.Value) -> None:
        attention = self._attention
        if node.op_type in ("Mul", "Div"):
            found = scaling(self._rewriter, node)
            self._scale(node, scores, found[1] if found else None)
        elif node.op_type == "Tanh":
            insist(attention.bias is None and attention.softcap is None, "its soft cap follows a mask")
            attention.softcap = np.ones_like(attention.scale)
        elif node.op_type in ("Add", "Sub"):
            self._add(node, scores)
        elif node.op_type == "Where":
            self._fill(node, scores)
        elif node.op_type in ("Max", "Clip"):
            self._floor(node, scores)
        elif node.op_type == "Cast" and attention.bias is not None:
            lowest = float(float_dtype(self._rewriter, node.outputs[0]).min)
            insist(lowest <= self._lowest, "a Cast of its scores may turn its mask into minus infinity")

    def _scale(self, node: ir.Node, scores: ir.Value, factor: Numbers | None) -> None:
        """Fold a Mul or Div. `factor` is None if it is no constant, and then it must suit the queries."""
        attention = self._attention
        if factor is not None and (factor > 0).all():
            attention.scale = attention.scale * factor
            attention.softcap = None if attention.softcap is None else attention.softcap * factor
            if attention.bias is not None:
                insist(len(set(factor)) == 1 and not self._has_high_fill, "its mask is scaled")
                attention.bias = apply("Mul", attention.bias, ConstantTerm(float(factor[0]), self._dtype))
            return
        rewriter, other = self._rewriter, other_operand(node, scores)
        shape = shape_of(rewriter, other)
        insist(shape[-1:] in ((), (1,)), "its scale is not one for each row")
        insist(
            attention.bias is None and attention.softcap is None,
            "a scale that is no positive number follows its mask or soft cap",
        )
        fits_queries = shape_of(rewriter, scores)[:-2] == self._lead and len(shape) <= len(self._lead) + 2
        insist(
            fits_queries and rewriter.fact(other).dtype == self._dtype,
            "its scale has another layout or type than its queries",
        )
        attention.query_factors.append((node, scores))

    def _add(self, node: ir.Node, scores: ir.Value) -> None:
        """Fold an Add or Sub: a bias, or the subtraction of each row's largest score."""
        rewriter, attention = self._rewriter, self._attention
        other = other_operand(node, scores)
        peak = rewriter.made_by(other, "ReduceMax")
        if peak is not None and peak.inputs[0] is scores:
            op, rank = rewriter.operation(peak), len(shape_of(rewriter, scores))
            is_by_row = op.ints(1, "axes") in ((-1,), (rank - 1,)) and op.attribute("keepdims", 1)
            insist(is_by_row and node.op_type == "Sub", "its scores are shifted by their own peak")
            self._is_shifted = True
            return
        insist(rewriter.fact(other).dtype == self._dtype, "its mask has another type than its queries")
        insist(not self._has_high_fill, "a mask or bias follows a fill that may not hide")
        term = self._aligned(other, scores)
        term = term if node.op_type == "Add" else apply("Neg", term)
        attention.bias = term if attention.bias is None else apply("Add", attention.bias, term)

    def _fill(self, node: ir.Node, scores: ir.Value) -> None:
        """Fold a Where that puts a very low number in place of the hidden scores."""
        rewriter, attention = self._rewriter, self._attention
        condition, kept, otherwise = operands_of(node)
        fill = scalar(rewriter, otherwise if kept is scores else kept)
        insist(fill is not None and len(set(fill)) == 1, "its mask fills in more than one number")
        number = float(known(fill)[0])
        insist(number <= HIDING and not self._has_high_fill, "its mask's fill is too high to hide a score")
        if math.isfinite(number):
            insist(self._lowest < ABSORBING, "float16 has no fill that hides a whole row alike")
            self._has_high_fill = number > ABSORBING
            insist(
                self._trust_fill or not self._has_high_fill,
                f"its mask's fill of {number:g} hides only scores above it; if all are, "
                "use fuse{trust_fill=true}",
            )
            insist(
                attention.bias is None or not self._has_high_fill,
                "its mask's fill is too high to hide a bias",
            )
            number = min(max(number, self._lowest), ABSORBING)
        shown = attention.bias or ConstantTerm(0.0, self._dtype)
        hidden = ConstantTerm(number, self._dtype)
        branches = (shown, hidden) if kept is scores else (hidden, shown)
        attention.bias = apply("Where", self._aligned(condition, scores), *branches)

    def _floor(self, node: ir.Node, scores: ir.Value) -> None:
        """Fold a Max or Clip, which may only raise minus infinity to the lowest finite number."""
        others = [value for value in operands_of(node) if value is not scores]
        floor = scalar(self._rewriter, others[0]) if len(others) == 1 and node.inputs[1] is not None else None
        insist(floor is not None and (floor == self._lowest).all(), "its scores are clamped")
        if self._attention.bias is not None:
            self._attention.bias = apply("Max", self._attention.bias, ConstantTerm(self._lowest, self._dtype))

    def _aligned(self, mask: ir.Value, scores: ir.Value) -> Term:
        """Return a mask or bias of these scores with four axes: batch, heads, queries and keys."""
        rewriter, attention = self._rewriter, self._attention
        scores_shape, own = shape_of(rewriter, scores), shape_of(rewriter, mask)
        insist(len(own) <= len(scores_shape), "its mask has more axes than its scores")
        shape: Dims = (1,) * (len(scores_shape) - len(own)) + own
        differing = [axis for axis, dim in enumerate(shape) if dim not in (1, scores_shape[axis])]
        is_ever_one = self._invariants.is_ever_one
        insist(not any(is_ever_one(scores, axis) for axis in differing), "its mask is larger than its scores")
        term, shape = self._with_four_axes(mask, shape, scores_shape)
        if len(scores_shape) - 1 in differing and is_ever_one(mask, -1):
            shape = (*shape[:-1], 1)
        attention.bias_shape = tuple(map(rewriter.inference.symbols.broadcast, attention.bias_shape, shape))
        return term

    def _with_four_axes(self, mask: ir.Value, shape: Dims, scores_shape: Dims) -> tuple[Term, Dims]:
        """Return the mask and its shape at rank 4. `shape` is padded with ones to the scores' rank."""
        term = self._invariants.lift(mask)
        heads = self._lead[1] if len(self._lead) == 2 else self._attention.heads
        matrix = [1 if shape[axis] == 1 else self._invariants.size(mask, axis) for axis in (-2, -1)]
        if len(shape) == 3 and shape[0] != 1:
            insist(isinstance(heads, int), "the number of its heads is not known")
            term = apply("Reshape", term, sizes(-1, heads, *matrix))  # type: ignore[arg-type]
            return term, (self._rewriter.inference.symbols.fresh(), heads, *shape[1:])
        if len(shape) == 5:
            return self._windows_as_batch(term, shape, scores_shape, matrix)
        has_same_heads = len(shape) < 4 or (len(shape) == 4 and scores_shape[1] == heads)
        insist(has_same_heads, "its mask groups the heads another way")
        if missing := 4 - len(shape_of(self._rewriter, mask)):
            term = apply("Unsqueeze", term, ConstantTerm(tuple(range(missing))))
        return term, (1, 1, *shape)[-4:]

    def _windows_as_batch(
        self, term: Term, shape: Dims, scores_shape: Dims, matrix: "list[int | AxisSize]"
    ) -> tuple[Term, Dims]:
        """Tile a mask `[1, windows, ...]` for scores whose batch is the images times their windows."""
        windows = scores_shape[1]
        heads = shape[2]
        q = self._attention.q
        is_tiled = len(self._lead) == 2 and shape[:2] == (1, windows) and scores_shape[2] == self._lead[1]
        insist(is_tiled and isinstance(windows, int) and isinstance(heads, int), "its mask has five axes")
        batch = sizes(self._invariants.size(q.value, q.perm[0]))
        repeats = sizes(apply("Div", batch, sizes(windows)), 1, 1, 1)  # type: ignore[arg-type]
        flat = apply("Reshape", term, sizes(windows, heads, *matrix))  # type: ignore[arg-type]
        return apply("Tile", flat, repeats), (self._lead[0], *shape[2:])
