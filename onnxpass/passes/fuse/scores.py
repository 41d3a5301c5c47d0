"""What an attention does to its scores. Each op before the Softmax changes `scale`, `softcap` or `bias`:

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
from onnxpass.passes.fuse.invariants import Invariants, Literal, Size, Term, apply, sizes
from onnxpass.passes.fuse.matching import (
    Numbers,
    float_type,
    insist,
    operands_of,
    other_operand,
    scalar,
    scaling,
    shape_of,
)
from onnxpass.rewrite.full_rewriter import FullRewriter

# A fill as low as the first absorbs a score that is added to it. One as low as the second hides only the
# usual scores: beside one that is lower still, it gets all the weight.
ABSORBING, HIDING = -1e30, -1e4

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


class Scores:
    """Folds the ops on the scores into an `Attention`, in running order."""

    def __init__(
        self,
        rewriter: FullRewriter,
        invariants: Invariants,
        attention: Attention,
        product: ir.Value,
        *,
        trust_fill: bool,
    ) -> None:
        self._trust_fill = trust_fill
        self._rewriter, self._invariants, self._attention = rewriter, invariants, attention
        self._lead, self._dtype = shape_of(rewriter, product)[:-2], float_type(rewriter, product)
        self._lowest = float(self._dtype.min)
        # A fill that is too high to absorb a score is exact only as the one mask.
        self._has_high_fill = False
        # Taking off each row's peak changes no weight, unless a later op depends on the scores' level.
        self._is_shifted = False

    def follow(self, path: Path) -> None:
        rewriter, attention = self._rewriter, self._attention
        for _, scores in path if len(self._lead) == 1 else ():
            lead = shape_of(rewriter, scores)[:-2]
            if len(lead) == 2 and isinstance(lead[1], int) and attention.heads == 1:
                attention.heads = lead[1]
        for node, scores in path:
            is_linear = node.op_type in ("Mul", "Div") and attention.bias is None
            insist(
                not self._is_shifted or is_linear or node.op_type in ("Cast", *VIEWS),
                "its scores are changed after their peak is taken off",
            )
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
            elif node.op_type == "Cast" and attention.bias is not None:
                lowest = float(float_type(rewriter, node.outputs[0]).min)
                insist(lowest <= self._lowest, "a Cast of its scores may turn its mask into minus infinity")

    def _scale(self, node: ir.Node, scores: ir.Value, factor: Numbers | None) -> None:
        attention = self._attention
        if factor is not None and (factor > 0).all():
            attention.scale = attention.scale * factor
            attention.softcap = None if attention.softcap is None else attention.softcap * factor
            if attention.bias is not None:
                insist(len(set(factor)) == 1 and not self._has_high_fill, "its mask is scaled")
                attention.bias = apply("Mul", attention.bias, Literal(float(factor[0]), self._dtype))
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

    def _aligned(self, value: ir.Value, scores: ir.Value) -> Term:
        """A mask or bias of these scores, with four axes that line up with batch, heads, queries and keys."""
        rewriter, attention, size = self._rewriter, self._attention, self._invariants.size
        stage, own, term = shape_of(rewriter, scores), shape_of(rewriter, value), self._invariants.lift(value)
        insist(len(own) <= len(stage), "its mask has more axes than its scores")
        shape: Dims = (1,) * (len(stage) - len(own)) + own
        differing = [axis for axis, dim in enumerate(shape) if dim not in (1, stage[axis])]
        is_ever_one = self._invariants.is_ever_one
        insist(not any(is_ever_one(scores, axis) for axis in differing), "its mask is larger than its scores")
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
        if len(stage) - 1 in differing and is_ever_one(value, -1):
            shape = (*shape[:-1], 1)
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
