"""Recognizing SwiGLU in the form that onnxruntime's MoE computes it, from one joint projection:

gate, linear = min(gate, limit), clip(linear, -limit, limit)
gate * sigmoid(alpha * gate) * (linear + beta)
"""

import math
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from onnxpass.ops.shapes.dims import as_ints
from onnxpass.ops.shapes.facts import UnknownError, known, normal_axes, require
from onnxpass.passes.fuse.matching import Numbers, either_way, operands_of, scalar, shape_of
from onnxpass.rewrite.full_rewriter import FullRewriter


class SwiGlu(NamedTuple):
    """A match. Its numbers have an entry for each call of the function at hand.

    Attributes:
        projection: The matrix that holds the gates and the linear parts.
        is_interleaved: Whether its columns alternate between them. Otherwise the gates are its first half.
    """

    projection: ir.Value
    is_interleaved: bool
    alpha: Numbers
    beta: Numbers
    limit: Numbers


def match_swiglu(rewriter: FullRewriter, result: ir.Value) -> SwiGlu:
    """Return how the matrix is computed, or raise `UnknownError` if that is no SwiGLU."""
    for activated, shifted in either_way(known(rewriter.made_by(result, "Mul"))):
        if swish := _swish(rewriter, activated):
            gate, alpha = swish
            linear, beta = _with_number(rewriter, shifted, "Add", 0.0)
            gate, floor, limit = _clipped(rewriter, gate)
            linear, low, high = _clipped(rewriter, linear)
            require(np.all(floor == -math.inf) and np.all(high == limit) and np.all(low == -limit))
            return SwiGlu(*_projection(rewriter, gate, linear), alpha, beta, limit)
    raise UnknownError


def _swish(rewriter: FullRewriter, value: ir.Value) -> tuple[ir.Value, Numbers] | None:
    """Return x and alpha if the value is `x * sigmoid(alpha * x)`."""
    product = rewriter.made_by(value, "Mul")
    for x, curve in either_way(product) if product else ():
        if sigmoid := rewriter.made_by(curve, "Sigmoid"):
            operand, alpha = _with_number(rewriter, operands_of(sigmoid)[0], "Mul", 1.0)
            if operand is x:
                return x, alpha
    return None


def _with_number(
    rewriter: FullRewriter, value: ir.Value, op_type: str, neutral: float
) -> tuple[ir.Value, Numbers]:
    """Return x and c if the value is `op_type(x, c)` with a constant c, or else the value and `neutral`."""
    node = rewriter.made_by(value, op_type)
    for operand, other in either_way(node) if node else ():
        if (number := scalar(rewriter, other)) is not None:
            return operand, number
    return value, np.full(rewriter.count_calls(), neutral)


def _clipped(rewriter: FullRewriter, value: ir.Value) -> tuple[ir.Value, Numbers, Numbers]:
    """Return the operand of a Clip and its bounds, or else the value itself and infinite ones."""
    clip = rewriter.made_by(value, "Clip")
    operand, low, high, *_ = [*(clip.inputs if clip else [value]), None, None]
    infinity = np.full(rewriter.count_calls(), math.inf)
    return (
        known(operand),
        -infinity if low is None else rewriter.numbers(low),
        infinity if high is None else rewriter.numbers(high),
    )


def _projection(rewriter: FullRewriter, gate: ir.Value, linear: ir.Value) -> tuple[ir.Value, bool]:
    """Return the matrix whose columns are `gate` and `linear`, and whether they are interleaved in it."""
    (whole, gates), (other, linears) = (_columns(rewriter, part) for part in (gate, linear))
    columns = range(2 * len(gates))
    require(whole is other and shape_of(rewriter, whole)[1] == len(columns))
    is_interleaved = (gates, linears) == (columns[::2], columns[1::2])
    require(is_interleaved or (gates, linears) == (columns[: len(gates)], columns[len(gates) :]))
    return whole, is_interleaved


def _columns(rewriter: FullRewriter, part: ir.Value) -> tuple[ir.Value, range]:
    """Return the matrix that a Split or a Slice cuts the part from, and the part's columns in it."""
    cut = known(rewriter.made_by(part, "Split", "Slice"))
    op = rewriter.operation(cut)
    require(len(op.shape()) == 2)
    whole = operands_of(cut)[0]
    if cut.op_type == "Split":
        require(op.axis(0) == 1)
        widths = known(as_ints(shape_of(rewriter, value)[1] for value in cut.outputs))
        start = sum(widths[: part.index()])
        return whole, range(start, start + widths[known(part.index())])
    require(normal_axes(known(op.ints(3, "axes")), 2) == [1])
    (width,) = known(as_ints(op.shape()[1:]))
    (start,), (end,) = known(op.ints(1, "starts")), known(op.ints(2, "ends"))
    (step,) = op.ints(4, "steps") or (1,)
    require(step > 0)
    return whole, range(width)[start:end:step]
