"""Fusing RMSNormalization and LayerNormalization, starting from a mean of squares.

    x * Reciprocal(Sqrt(ReduceMean(x ** 2) + eps)) * w      ->   RMSNormalization<epsilon = eps>(x, w)

If `x` is `y - ReduceMean(y)`, or the mean's square is taken from the mean of squares, it is a layer norm.
"""

from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from onnxpass.ops.shapes.dims import as_ints
from onnxpass.ops.shapes.facts import UnknownError, known, normal_axes, require
from onnxpass.passes.fuse.heads import SWAP, View
from onnxpass.passes.fuse.matching import (
    HALVES,
    NearMissError,
    Numbers,
    consumers_of,
    either_way,
    float_dtype,
    insist,
    is_number,
    only_consumer,
    operands_of,
    other_operand,
    scalar,
    scaling,
    shape_of,
)
from onnxpass.rewrite.full_rewriter import FullRewriter


class Norm(NamedTuple):
    """A matched norm: `result` is `x` normalized over its last `rank` axes, times `weight`, plus `bias`."""

    x: ir.Value
    rank: int
    epsilon: Numbers
    is_centred: bool
    result: ir.Value
    weight: ir.Value | None = None
    bias: ir.Value | None = None


def squared(rewriter: FullRewriter, value: ir.Value | None) -> ir.Value | None:
    """Return `x` if the value is `x * x` or `x ** 2`."""
    if (node := rewriter.made_by(value, "Pow", "Mul")) is None:
        return None
    base, other = operands_of(node)
    is_square = other is base if node.op_type == "Mul" else is_number(rewriter, other, 2)
    return base if is_square else None


def is_centred(rewriter: FullRewriter, reduction: ir.Node) -> bool:
    """Whether this reduction of squares computes a variance, as in a layer norm."""
    difference = rewriter.made_by(squared(rewriter, reduction.inputs[0]), "Sub")
    subtracts_mean = difference and _is_mean(rewriter, difference.inputs[1], difference.inputs[0], reduction)
    return bool(subtracts_mean or consumers_of(rewriter, reduction.outputs[0], "Sub"))


def fuse_norm(rewriter: FullRewriter, reduction: ir.Node) -> bool:
    """Replace the norm around this reduction of squares by one op, or raise `NearMissError`."""
    norm = _with_weights(rewriter, _without_casts(rewriter, _match(rewriter, reduction)))
    dtype = float_dtype(rewriter, norm.x)
    last = known(norm.result.producer())
    rewriter.before(last)
    # A norm of each head goes before the heads are moved, so that later ops can take them side by side.
    view = View.of(rewriter, norm.x)
    if norm.rank == 1 and view.peeled(rewriter).perm == SWAP:
        view = view.peeled(rewriter)
    fused = rewriter.op(
        "LayerNormalization" if norm.is_centred else "RMSNormalization",
        view.value,
        norm.weight or _ones(rewriter, norm, dtype),
        *filter(None, [norm.bias]),
        axis=-norm.rank,
        epsilon=rewriter.attribute_per_call(list(norm.epsilon), "epsilon"),
    )
    return rewriter.replace(last, View(fused, view.perm).built(rewriter))


def _match(rewriter: FullRewriter, reduction: ir.Node) -> Norm:
    """Follow the reduction through the epsilon and the root to the normalized value."""
    x = known(squared(rewriter, reduction.inputs[0]))
    rank = _trailing_axes(rewriter, reduction)
    spread = _as_mean(rewriter, reduction, rank)
    source = _before_centring(rewriter, x, reduction)
    if source is None and (subtraction := only_consumer(rewriter, spread, "Sub")):
        source = x
        x, spread = _variance_by_moments(rewriter, subtraction, x, reduction)
    epsilon = np.zeros(rewriter.count_calls())
    if addition := only_consumer(rewriter, spread, "Add"):
        found = scalar(rewriter, other_operand(addition, spread))
        insist(found is not None, "its epsilon is not one fixed number")
        epsilon = known(found)
        insist((epsilon >= 0).all(), "its epsilon is negative")
        spread = addition.outputs[0]
    result, weight = _divided_by_root(rewriter, x, spread)
    insist(len(shape_of(rewriter, result)) == len(shape_of(rewriter, x)), "its constants add axes")
    norm = Norm(source or x, rank, epsilon, source is not None, result, weight)
    insist(
        weight is None or _is_per_feature(rewriter, norm, weight), "its weight is not one for each feature"
    )
    return norm


def _trailing_axes(rewriter: FullRewriter, reduction: ir.Node) -> int:
    """Return how many of the last axes are reduced. Decline any other reduction."""
    axes, keeps_axes = _reduced(rewriter, reduction)
    insist(axes and axes == list(range(-len(axes), 0)), "it does not reduce the last axes")
    insist(keeps_axes, "it drops the reduced axes")
    return len(axes)


def _reduced(rewriter: FullRewriter, reduction: ir.Node) -> tuple[list[int], bool]:
    """Return the reduced axes, counted from the end, and whether they are kept."""
    op = rewriter.operation(reduction)
    rank = len(op.shape())
    axes = sorted(axis - rank for axis in normal_axes(op.ints(1, "axes") or (), rank))
    return axes, bool(op.attribute("keepdims", 1))


def _as_mean(rewriter: FullRewriter, reduction: ir.Node, rank: int) -> ir.Value:
    """Return the mean: a ReduceMean's result, or a ReduceSum's after its division."""
    if reduction.op_type == "ReduceMean":
        return reduction.outputs[0]
    division = only_consumer(rewriter, reduction.outputs[0], "Div", "Mul")
    found = scaling(rewriter, division)
    features = as_ints(shape_of(rewriter, operands_of(reduction)[0])[-rank:])
    insist(
        found and features and np.allclose(found[1] * np.prod(features), 1, rtol=1e-6, atol=0),
        "its sum is not divided by the number of features",
    )
    return known(division).outputs[0]


def _is_mean(rewriter: FullRewriter, value: ir.Value | None, x: ir.Value | None, reduction: ir.Node) -> bool:
    """Whether the value is the mean of `x` over the axes of this reduction."""
    if (mean := rewriter.made_by(value, "ReduceMean")) is None or mean.inputs[0] is not x:
        return False
    try:
        return _reduced(rewriter, mean) == _reduced(rewriter, reduction)
    except UnknownError:
        return False


def _before_centring(rewriter: FullRewriter, value: ir.Value, reduction: ir.Node) -> ir.Value | None:
    """Return `x` if the value is `x - mean(x)`."""
    if (difference := rewriter.made_by(value, "Sub")) is None:
        return None
    x, mean = operands_of(difference)
    return x if _is_mean(rewriter, mean, x, reduction) else None


def _variance_by_moments(
    rewriter: FullRewriter, subtraction: ir.Node, x: ir.Value, reduction: ir.Node
) -> tuple[ir.Value, ir.Value]:
    """Match a variance written as `Max(mean(x ** 2) - mean ** 2, 0)`. Return `x - mean` and the variance."""
    mean = squared(rewriter, subtraction.inputs[1])
    variance = subtraction.outputs[0]
    insist(
        _is_mean(rewriter, mean, x, reduction), "what it takes from the mean of squares is no squared mean"
    )
    if floor := only_consumer(rewriter, variance, "Max"):
        require(len(floor.inputs) == 2 and is_number(rewriter, other_operand(floor, variance), 0))
        variance = floor.outputs[0]
    centring = (node for node in consumers_of(rewriter, x, "Sub") if tuple(node.inputs) == (x, mean))
    return known(next(centring, None)).outputs[0], variance


def _divided_by_root(
    rewriter: FullRewriter, x: ir.Value, spread: ir.Value
) -> tuple[ir.Value, ir.Value | None]:
    """Find `x / Sqrt(spread)` in any spelling.

    Returns:
        That value, and the weight if the inverse root is multiplied by it first.
    """
    root, power, node = _powers_of(rewriter, spread)
    insist(node is None or node.op_type != "Add", "its epsilon is outside the root")
    if node is not None and (node.op_type, power) in (("Div", 0.5), ("Mul", -0.5)):
        if any(_is_same(rewriter, a, x) and b is root for a, b in either_way(node)):
            return node.outputs[0], None
        product = only_consumer(rewriter, node.outputs[0], "Mul") if node.op_type == "Mul" else None
        if product and other_operand(product, node.outputs[0]) is x:
            return product.outputs[0], other_operand(node, root)
    raise NearMissError("its root does not divide what was squared")


def _powers_of(rewriter: FullRewriter, value: ir.Value) -> tuple[ir.Value, float, ir.Node | None]:
    """Follow the roots and reciprocals of a value. Return the last, its exponent, and the op that uses it."""
    power = 1.0
    while node := only_consumer(rewriter, value, "Sqrt", "Reciprocal", "Pow", "Div", "Mul", "Add"):
        first, last = operands_of(node)[0], operands_of(node)[-1]
        if node.op_type == "Sqrt":
            power /= 2
        elif node.op_type == "Reciprocal" or (node.op_type == "Div" and is_number(rewriter, first, 1)):
            power = -power
        elif node.op_type == "Pow" and any(is_number(rewriter, last, half) for half in (0.5, -0.5)):
            power *= rewriter.numbers(last)[0]
        else:
            break
        value = node.outputs[0]
    return value, power, node


def _is_same(rewriter: FullRewriter, a: ir.Value, b: ir.Value) -> bool:
    """Whether two values are one, or one Cast or Sub that a layer computes twice."""
    first, second = (rewriter.made_by(value, "Cast", "Sub") for value in (a, b))
    if a is b or first is None or second is None:
        return a is b
    return (
        first.op_type == second.op_type
        and first.inputs == second.inputs
        and rewriter.fact(a) == rewriter.fact(b)
    )


def _without_casts(rewriter: FullRewriter, norm: Norm) -> Norm:
    """Extend the match to the Casts to float32 and back around the norm. The fused op needs none."""
    up, down = rewriter.made_by(norm.x, "Cast"), only_consumer(rewriter, norm.result, "Cast")
    if up is None or down is None or norm.weight or rewriter.fact(norm.x).dtype != ir.DataType.FLOAT:
        return norm
    (x,) = operands_of(up)
    (result,) = down.outputs
    is_round_trip = rewriter.fact(x).dtype == rewriter.fact(result).dtype in HALVES
    return norm._replace(x=x, result=result) if is_round_trip else norm


def _with_weights(rewriter: FullRewriter, norm: Norm) -> Norm:
    """Extend the match to the Mul by a weight after the norm, and for a layer norm the Add of a bias."""
    if norm.weight is None:
        result, weight = _per_feature_op(rewriter, norm, "Mul")
        norm = norm._replace(result=result, weight=weight)
    if norm.is_centred:
        result, bias = _per_feature_op(rewriter, norm, "Add")
        norm = norm._replace(result=result, bias=bias)
    return norm


def _per_feature_op(rewriter: FullRewriter, norm: Norm, op_type: str) -> tuple[ir.Value, ir.Value | None]:
    """Match an `op_type` that applies a vector of features to the norm's result, as a weight or a bias.

    Return its result and the vector or, if there is none, the norm's result and None.
    """
    node = only_consumer(rewriter, norm.result, op_type)
    if node and _is_per_feature(rewriter, norm, operand := other_operand(node, norm.result)):
        return node.outputs[0], operand
    return norm.result, None


def _is_per_feature(rewriter: FullRewriter, norm: Norm, value: ir.Value) -> bool:
    return value is not norm.result and rewriter.fact(value).shape == shape_of(rewriter, norm.x)[-norm.rank :]


def _ones(rewriter: FullRewriter, norm: Norm, dtype: ir.DataType) -> ir.Value:
    """Return a weight of ones, for a norm that has none."""
    if (sizes := as_ints(shape_of(rewriter, norm.x)[-norm.rank :])) is not None:
        return rewriter.constant(np.ones(sizes), dtype)
    return rewriter.op("Expand", rewriter.constant(1, dtype), rewriter.op("Shape", norm.x, start=-norm.rank))
