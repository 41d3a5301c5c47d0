"""Fusing Gelu, starting from its Erf or Tanh, which is called the curve here.

The arithmetic around the curve is multiplied out as a polynomial in `x` and the curve's result `t`, so the
order of the factors does not matter. The curve's operand must be `x / √2`, or `√(2/π) (x + 0.044715 x³)`,
and some later value `x / 2 + x t / 2`.
"""

import collections
import itertools
import math
from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from onnxpass.ops.shapes.facts import UnknownError, known, require
from onnxpass.passes.fuse.matching import (
    NearMissError,
    Numbers,
    float_dtype,
    only_consumer,
    operands_of,
    scalar,
    shape_of,
)
from onnxpass.rewrite.full_rewriter import FullRewriter

# The coefficient of each pair of powers of x and t.
Polynomial = dict[tuple[int, int], Numbers | float]

_ARITHMETIC = ("Add", "Mul", "Div", "Pow")
_MOST_STEPS = 6
_SLOPE = math.sqrt(2 / math.pi)
_OPERANDS: dict[str, Polynomial] = {
    "Erf": {(1, 0): math.sqrt(0.5)},
    "Tanh": {(1, 0): _SLOPE, (3, 0): 0.044715 * _SLOPE},
}
_RESULT: Polynomial = {(1, 0): 0.5, (1, 1): 0.5}


def is_gate(rewriter: FullRewriter, curve: ir.Node) -> bool:
    """Whether a number is added to the curve, and the sum multiplied, unlike a soft cap's Tanh."""
    steps = itertools.pairwise(itertools.islice(_following(rewriter, curve), 3))
    sums = (first for first, second in steps if (first.op_type, second.op_type) == ("Add", "Mul"))
    return any(scalar(rewriter, value) is not None for node in sums for value in operands_of(node))


def fuse_gelu(rewriter: FullRewriter, curve: ir.Node) -> bool:
    """Replace the ops around the curve by Gelu, or raise `NearMissError`."""
    (operand,) = operands_of(curve)
    (t,) = curve.outputs
    tolerance = max(1e-5, 2 * float(float_dtype(rewriter, t).eps))  # The constants are rounded.

    def equals(value: ir.Value, x: ir.Value, expected: Polynomial) -> bool:
        try:
            found = _polynomial(rewriter, value, x, t, _MOST_STEPS)
        except UnknownError:
            return False
        return found.keys() == expected.keys() and all(
            np.allclose(found[powers], number, rtol=tolerance, atol=0) for powers, number in expected.items()
        )

    for x in _sources(rewriter, operand):
        if not equals(operand, x, _OPERANDS[curve.op_type]):
            continue
        for last in _following(rewriter, curve):
            if equals(last.outputs[0], x, _RESULT):
                require(len(shape_of(rewriter, last.outputs[0])) == len(shape_of(rewriter, x)))
                approximate = "tanh" if curve.op_type == "Tanh" else None
                return rewriter.replace(last, rewriter.before(last).op("Gelu", x, approximate=approximate))
    raise NearMissError("its constants are not those of Gelu")


def _sources(rewriter: FullRewriter, value: ir.Value) -> Iterator[ir.Value]:
    """Yield what the value is computed from by arithmetic, nearest first."""
    level = {value: None}
    for _ in range(_MOST_STEPS):
        nodes = filter(None, (rewriter.made_by(each, *_ARITHMETIC) for each in level))
        level = dict.fromkeys(each for node in nodes for each in operands_of(node))
        yield from level


def _following(rewriter: FullRewriter, node: ir.Node) -> Iterator[ir.Node]:
    """Yield the chain of arithmetic after the node, as long as each result has one consumer."""
    for _ in range(_MOST_STEPS):
        consumer = only_consumer(rewriter, node.outputs[0], *_ARITHMETIC)
        if consumer is None:
            return
        yield consumer
        node = consumer


def _polynomial(rewriter: FullRewriter, value: ir.Value, x: ir.Value, t: ir.Value, steps: int) -> Polynomial:
    """Return the value as a polynomial in `x` and `t`, or raise `UnknownError`."""
    if value is x or value is t:
        return {(int(value is x), int(value is t)): 1.0}
    if (number := scalar(rewriter, value)) is not None:
        return {(0, 0): number}
    node = known(rewriter.made_by(value, *_ARITHMETIC) if steps else None)
    first, second = (_polynomial(rewriter, each, x, t, steps - 1) for each in operands_of(node))
    if node.op_type == "Add":
        return {powers: first.get(powers, 0.0) + second.get(powers, 0.0) for powers in first | second}
    if node.op_type == "Mul":
        return _product(first, second)
    require(second.keys() == {(0, 0)} and np.all(second[0, 0]))
    if node.op_type == "Div":
        return _product(first, {(0, 0): 1 / second[0, 0]})
    square = _product(first, first)
    require(np.all(second[0, 0] == 2) or np.all(second[0, 0] == 3))
    return square if np.all(second[0, 0] == 2) else _product(square, first)


def _product(first: Polynomial, second: Polynomial) -> Polynomial:
    total: Polynomial = collections.defaultdict(float)
    for (a, left), (b, right) in itertools.product(first.items(), second.items()):
        total[a[0] + b[0], a[1] + b[1]] += left * right
    return dict(total)
