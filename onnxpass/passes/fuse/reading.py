"""From a Softmax back to the product of queries and keys, and on to the product with the values."""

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
    float_type,
    insist,
    is_number,
    operands_of,
    readers,
    shape_of,
)
from onnxpass.passes.fuse.scores import Attention, Path, Scores
from onnxpass.rewrite.full_rewriter import FullRewriter

_PRODUCTS = ("MatMul", "Einsum")
_ON_SCORES = ("Add", "Cast", "Clip", "Div", "Max", "Mul", "Sub", "Tanh", "Where", *VIEWS)
# These end a match, and what lies behind them is still reported.
_IN_THE_WAY = ("Concat", "DequantizeLinear", "QuantizeLinear", "Slice", "Transpose")
_MOST_STEPS = 14


def is_between_products(rewriter: FullRewriter, softmax: ir.Node) -> bool:
    """Whether a product of two activations leads to this Softmax, unlike that of a classifier or a router."""

    @functools.cache
    def leads_here(value: ir.Value, steps: int) -> bool:
        node = value.producer()
        if node is None or not steps or node.op_type not in (*_PRODUCTS, *_ON_SCORES, *_IN_THE_WAY):
            return False
        if node.op_type not in _PRODUCTS:
            return any(leads_here(operand, steps - 1) for operand in operands_of(node)[:3])
        return all(len(rewriter.fact(each).shape or "any") > 2 for each in operands_of(node)) or (
            node.inputs[-1] is not None
            and bool(rewriter.made_by(node.inputs[-1], "Transpose"))
            and bool(readers(rewriter, softmax.outputs[0], *_PRODUCTS))
        )

    return leads_here(operands_of(softmax)[0], _MOST_STEPS)


def read_attention(
    rewriter: FullRewriter, softmax: ir.Node, invariants: Invariants, *, trust_fill: bool
) -> Attention:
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
    ranks = {len(perm) for perm in (q.perm, k.perm, v.perm, result_perm)}
    insist(len(ranks) == 1, "its queries, keys, values and weights differ in rank")
    insist(len(q.perm) <= 4, f"its products have {len(q.perm)} axes")
    is_regrouped = any(node.op_type in VIEWS for node, _ in (*path, *after))
    before, later = (shape_of(rewriter, value) for value in (first.outputs[0], weights))
    insist(not is_regrouped or before[1:-2] == later[1:-2], "its two products group the heads differently")
    insist(
        len({float_type(rewriter, view.value) for view in (q, k, v)}) == 1, "its two products differ in type"
    )
    Scores(rewriter, invariants, attention, first.outputs[0], trust_fill=trust_fill).follow(path)
    for node, value in after:
        if node.op_type in VIEWS:
            insist(not attention.row_edits, "its weights are masked in another layout")
        elif node.op_type == "Where" and rewriter.made_by(node.inputs[0], "IsNaN"):
            attention.is_guarded = True
        elif node.op_type != "Cast":
            attention.row_edits.append((node, value))
    return attention


def _keeps_matrices(rewriter: FullRewriter, node: ir.Node) -> bool:
    before, after = (rewriter.fact(value) for value in (operands_of(node)[0], node.outputs[0]))
    if node.op_type == "Cast":
        return before.dtype in FLOATS and after.dtype in FLOATS
    return before.shape is not None and after.shape is not None and before.shape[-2:] == after.shape[-2:]


def _back_to_product(rewriter: FullRewriter, value: ir.Value, steps: int) -> tuple[ir.Node, Path] | None:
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


def _on_to_product(rewriter: FullRewriter, weights: ir.Value) -> tuple[ir.Node, ir.Value, Path]:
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
    rewriter: FullRewriter, product: ir.Node, left: ir.Value, *, is_first: bool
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
    is_matmul = is_matmul and summed[0] in b and {*own[0], *own[1]} <= set(out)
    insist(
        is_matmul and len(b) == len(shape_of(rewriter, operands[1])), "its Einsum is no plain matrix product"
    )
    shared = [label for label in (out if is_first else a) if label in a and label in b and label in out]
    layouts = ([*shared, *own[0], *summed], [*shared, *summed, *own[1]], [*shared, *own[0], *own[1]])
    first, second = (
        View(v, tuple(map(term.index, layout)))
        for v, term, layout in zip(operands, (a, b), layouts, strict=False)
    )
    is_broadcast = (first.shape(rewriter)[-1] == 1) != (second.shape(rewriter)[-2] == 1)
    insist(not is_broadcast, "its Einsum broadcasts the axis that it sums")
    insist(is_first or first.is_plain, "its weights are transposed")
    return first, second, tuple(map(layouts[2].index, out))
