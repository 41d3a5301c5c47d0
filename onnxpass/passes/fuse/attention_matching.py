"""Matching an attention: from its Softmax back to queries times keys, and on to the values' product."""

import functools

import numpy as np
import onnx_ir as ir

from onnxpass.graph.ir_private import uses_of
from onnxpass.ops.shapes.facts import known
from onnxpass.ops.traits import VIEWS
from onnxpass.passes.fuse.heads import View
from onnxpass.passes.fuse.invariants import Invariants
from onnxpass.passes.fuse.matching import (
    FLOATS,
    NearMissError,
    consumers_of,
    float_dtype,
    insist,
    is_number,
    operands_of,
    other_operand,
    shape_of,
)
from onnxpass.passes.fuse.scores import MatchedAttention, OpChain, ScoreFolder
from onnxpass.rewrite.full_rewriter import FullRewriter

_PRODUCTS = ("MatMul", "Einsum")
_ON_SCORES = ("Add", "Cast", "Clip", "Div", "Max", "Mul", "Sub", "Tanh", "Where", *VIEWS)
# These end a match, and what lies behind them is still reported.
_IN_THE_WAY = ("Concat", "DequantizeLinear", "QuantizeLinear", "Slice", "Transpose")
# Which operands may hold the scores, if not only the first.
_SCORE_OPERANDS = {"Add": slice(2), "Mul": slice(2), "Max": slice(2), "Where": slice(1, 3)}
_NO_MATMUL = "its Einsum is no plain matrix product"
_MOST_STEPS = 14


def is_between_products(rewriter: FullRewriter, softmax: ir.Node) -> bool:
    """Whether the Softmax looks like an attention's, and not like a classifier's or a router's.

    A product must lead to it. That has operands of over two axes or of unknown rank; or else its last operand
    is transposed, and another product follows the Softmax.
    """

    @functools.cache
    def leads_here(value: ir.Value, steps: int) -> bool:
        node = value.producer()
        if node is None or not steps or node.op_type not in (*_PRODUCTS, *_ON_SCORES, *_IN_THE_WAY):
            return False
        if node.op_type not in _PRODUCTS:
            return any(leads_here(operand, steps - 1) for operand in operands_of(node)[:3])
        shapes = (rewriter.fact(each).shape for each in operands_of(node))
        if all(not shape or len(shape) > 2 for shape in shapes):
            return True
        is_transposed = rewriter.made_by(node.inputs[-1], "Transpose")
        return bool(is_transposed and consumers_of(rewriter, softmax.outputs[0], *_PRODUCTS))

    return leads_here(operands_of(softmax)[0], _MOST_STEPS)


def match_attention(
    rewriter: FullRewriter, softmax: ir.Node, invariants: Invariants, *, trust_fill: bool
) -> MatchedAttention:
    """Return the attention around this Softmax, or raise `NearMissError` with the reason why it is none."""
    rank = len(shape_of(rewriter, softmax.outputs[0]))
    axes = rewriter.settings(softmax, "axis", -1 if rewriter.opset >= 13 else 1)
    insist(all(axis in (-1, rank - 1) for axis in axes), "its Softmax is not over the keys")
    found = _back_to_product(rewriter, operands_of(softmax)[0], _MOST_STEPS)
    insist(found, "its scores pass through an op that is no scale, mask or bias")
    first, before = known(found)
    last, weights, after = _on_to_product(rewriter, softmax.outputs[0])
    insist(all(node.inputs.count(value) == 1 for node, value in before), "its scores are read elsewhere too")
    _insist_on_no_other_use([*before, *after, (softmax, operands_of(softmax)[0]), (last, weights)])

    q, k, perm = _factors(rewriter, first, operands_of(first)[0], is_first=True)
    insist(list(perm) == sorted(perm), "its scores are stored with the keys first")
    _, v, result_perm = _factors(rewriter, last, weights, is_first=False)
    insist(
        len(q.perm) == len(k.perm) == len(v.perm) == len(result_perm),
        "its queries, keys, values and weights differ in rank",
    )
    insist(len(q.perm) <= 4, f"its products have {len(q.perm)} axes")
    is_regrouped = any(node.op_type in VIEWS for node, _ in (*before, *after))
    is_grouped_alike = shape_of(rewriter, first.outputs[0])[1:-2] == shape_of(rewriter, weights)[1:-2]
    insist(is_grouped_alike or not is_regrouped, "its two products group the heads differently")
    dtypes = {float_dtype(rewriter, view.value) for view in (q, k, v)}
    insist(len(dtypes) == 1, "its two products differ in type")

    scale = np.ones(rewriter.count_calls())
    attention = MatchedAttention(q, k.swapped(-1, -2), v, last.outputs[0], result_perm, scale)
    ScoreFolder(rewriter, invariants, attention, first.outputs[0], trust_fill=trust_fill).follow(before)
    _follow_weights(rewriter, attention, after)
    return attention


def _insist_on_no_other_use(chain: OpChain) -> None:
    """Decline if the scores or weights are needed outside these ops, since the fused op gives neither."""
    inside = {node for node, _ in chain}
    for _, value in chain:
        others = {node.op_type for node, _ in uses_of(value) if node not in inside}
        is_internal = others <= {"IsNaN", "ReduceMax"} and not value.is_graph_output()
        insist(is_internal, "its scores or weights are read elsewhere too")


def _follow_weights(rewriter: FullRewriter, attention: MatchedAttention, chain: OpChain) -> None:
    """Record the ops after the Softmax in `attention`: a guard against NaN, and those that edit rows.

    Casts and views are passed over, but a view after such an edit declines the fusion.
    """
    for node, weights in chain:
        if node.op_type in VIEWS:
            insist(not attention.row_edits, "its weights are masked in another layout")
        elif node.op_type == "Where" and rewriter.made_by(node.inputs[0], "IsNaN"):
            attention.is_guarded = True
        elif node.op_type != "Cast":
            attention.row_edits.append((node, weights))


def _keeps_matrices(rewriter: FullRewriter, node: ir.Node) -> bool:
    """Whether a Cast or a reshaping op leaves each matrix of scores as it is."""
    before, after = (rewriter.fact(value) for value in (operands_of(node)[0], node.outputs[0]))
    if node.op_type == "Cast":
        return before.dtype in FLOATS and after.dtype in FLOATS
    return before.shape is not None and after.shape is not None and before.shape[-2:] == after.shape[-2:]


def _back_to_product(rewriter: FullRewriter, value: ir.Value, steps: int) -> tuple[ir.Node, OpChain] | None:
    """Return the product that the scores come from, and each later op with its operand of scores."""
    if product := rewriter.made_by(value, *_PRODUCTS):
        return (product, []) if len(product.inputs) == 2 else None
    if not steps or (node := rewriter.made_by(value, *_ON_SCORES)) is None:
        return None
    if node.op_type in ("Cast", *VIEWS) and not _keeps_matrices(rewriter, node):
        return None
    for scores in operands_of(node)[_SCORE_OPERANDS.get(node.op_type, slice(1))]:
        if found := _back_to_product(rewriter, scores, steps - 1):
            return found[0], [*found[1], (node, scores)]
    return None


def _on_to_product(rewriter: FullRewriter, weights: ir.Value) -> tuple[ir.Node, ir.Value, OpChain]:
    """Return the product with the values, its operand of weights, and the ops on the way there."""
    chain: OpChain = []
    for _ in range(_MOST_STEPS):
        found = consumers_of(rewriter, weights, *_PRODUCTS, *VIEWS, "Cast", "Where", "Mul")
        if not found:
            break
        node = found[0]
        if node.op_type in _PRODUCTS:
            operands = operands_of(node)
            insist(len(operands) == 2 and operands.count(weights) == 1, "its weights do not multiply values")
            return node, weights, chain
        if node.op_type in ("Where", "Mul"):
            insist(_edits_whole_rows(rewriter, node, weights), "its weights are masked again")
        elif not _keeps_matrices(rewriter, node):
            break
        chain.append((node, weights))
        weights = node.outputs[0]
    raise NearMissError("its weights do not go straight to a product with the values")


def _edits_whole_rows(rewriter: FullRewriter, node: ir.Node, weights: ir.Value) -> bool:
    """Whether a Where or Mul only zeroes or scales whole rows of weights, as a guard against NaN does."""
    operands = operands_of(node)
    others = [operand for operand in operands if operand is not weights]
    is_by_row = all(shape_of(rewriter, other)[-1:] in ((), (1,)) for other in others)
    if len(others) != len(operands) - 1 or not (node.op_type == "Mul" or is_number(rewriter, others[-1], 0)):
        return False
    test = rewriter.made_by(operands[0], "IsNaN")
    return is_by_row if test is None else test.inputs[0] is weights and operands[2] is weights


def _factors(
    rewriter: FullRewriter, product: ir.Node, left: ir.Value, *, is_first: bool
) -> tuple[View, View, tuple[int, ...]]:
    """Return a MatMul's or an Einsum's two operands, viewed as MatMul would take them.

    The third item is the permutation that turns such a MatMul's result into the node's.
    """
    operands = operands_of(product)
    views = [View.of(rewriter, value) for value in operands]
    insist(min(len(view.perm) for view in views) >= 2, "a factor is a vector")
    if product.op_type == "MatMul":
        insist(operands[0] is left, "its weights are the second factor")
        return views[0], views[1], views[0].perm
    right = other_operand(product, left)
    a, b, out = _einsum_terms(rewriter, product, left)
    a_axes, b_axes, out_axes = _as_matmul(a, b, out, batch_order=out if is_first else a)
    insist(len(b) == len(shape_of(rewriter, right)), _NO_MATMUL)
    first = View(left, tuple(map(a.index, a_axes)))
    second = View(right, tuple(map(b.index, b_axes)))
    is_broadcast = (first.shape(rewriter)[-1] == 1) != (second.shape(rewriter)[-2] == 1)
    insist(not is_broadcast, "its Einsum broadcasts the axis that it sums")
    insist(is_first or first.is_plain, "its weights are transposed")
    return first, second, tuple(map(out_axes.index, out))


def _einsum_terms(rewriter: FullRewriter, einsum: ir.Node, left: ir.Value) -> list[str]:
    """Return the labels of `left`, of the other operand and of the result. Digits stand for an ellipsis."""
    equation = str(rewriter.operation(einsum).attribute("equation")).replace(" ", "").replace("...", "*")
    inputs, _, out = equation.partition("->")
    a, b = inputs.split(",")
    if einsum.inputs[0] is not left:
        a, b = b, a
    digits = "0123"[: len(shape_of(rewriter, left)) - len(a) + 1]
    return [term.replace("*", digits) for term in (a, b, out)]


def _as_matmul(a: str, b: str, out: str, *, batch_order: str) -> tuple[str, str, str]:
    """Return the three terms of an Einsum with their labels in the order that MatMul has them."""
    summed = set(a) - set(out)
    rows = set(a) - set(b)
    columns = set(b) - set(a)
    insist(len(summed) == len(rows) == len(columns) == 1, _NO_MATMUL)
    insist(len(set(a)) == len(set(b)) == len(a) == len(b) == len(out), _NO_MATMUL)
    insist(summed <= set(b) and rows | columns <= set(out), _NO_MATMUL)
    batch = "".join(label for label in batch_order if label in a and label in b and label in out)
    (inner,), (row,), (column,) = summed, rows, columns
    return batch + row + inner, batch + inner + column, batch + row + column
