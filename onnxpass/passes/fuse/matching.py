"""Helpers that all fusions share: declining with a reason, and finding operands, consumers and scalars."""

from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from onnxpass.framework.consumer import Consumer, OpForm
from onnxpass.graph.ir_private import uses_of
from onnxpass.ops.shapes.dims import Dims
from onnxpass.ops.shapes.facts import UnknownError, known
from onnxpass.rewrite.full_rewriter import FullRewriter

# One number for each call of the function at hand.
Numbers = np.ndarray
HALVES = (ir.DataType.FLOAT16, ir.DataType.BFLOAT16)
FLOATS = (ir.DataType.FLOAT, *HALVES)


class NearMissError(UnknownError):
    """Declines a candidate that only resembles the pattern. The message is the reason in the report."""


def insist(condition: object, reason: str) -> None:
    """Decline the fusion with this reason unless the condition holds."""
    if not condition:
        raise NearMissError(reason)


def shape_of(rewriter: FullRewriter, value: ir.Value) -> Dims:
    return known(rewriter.fact(value).shape)


def float_dtype(rewriter: FullRewriter, value: ir.Value) -> ir.DataType:
    """Return the value's dtype. Decline the fusion if the fused ops do not take it."""
    dtype = known(rewriter.fact(value).dtype)
    insist(dtype in FLOATS, f"it computes in {dtype.name.lower()}")
    return dtype


def operands_of(node: ir.Node) -> list[ir.Value]:
    return [value for value in node.inputs if value is not None]


def either_way(node: ir.Node) -> Iterator[tuple[ir.Value, ir.Value]]:
    """Yield the two operands in order and then, if the op commutes, swapped."""
    first, second = operands_of(node)
    yield first, second
    if node.op_type in ("Add", "Mul", "Max"):
        yield second, first


def scalar(rewriter: FullRewriter, value: ir.Value) -> Numbers | None:
    """Return a constant scalar's number in each call, or None if the value is no such constant."""
    try:
        return rewriter.numbers(value)
    except UnknownError:
        return None


def is_number(rewriter: FullRewriter, value: ir.Value, number: float) -> bool:
    """Whether the value is this constant in every call."""
    found = scalar(rewriter, value)
    return found is not None and bool((found == number).all())


def scaling(rewriter: FullRewriter, node: ir.Node | None) -> tuple[ir.Value, Numbers] | None:
    """Return the operand and the factor if the node multiplies or divides by a number and keeps the rank."""
    if node is None or node.op_type not in ("Mul", "Div") or not rewriter.understands(node):
        return None
    for value, other in either_way(node):
        factor = scalar(rewriter, other)
        keeps_rank = len(rewriter.fact(other).shape or ()) <= len(rewriter.fact(value).shape or ())
        if factor is not None and keeps_rank and factor.all() and np.isfinite(factor).all():
            return value, factor if node.op_type == "Mul" else 1 / factor
    return None


def consumers_of(rewriter: FullRewriter, value: ir.Value, *op_types: str) -> list[ir.Node]:
    """Return the value's consumers that are one of these ops and lie in its own graph."""
    found = dict.fromkeys(node for node, _ in uses_of(value) if node.op_type in op_types)
    return [node for node in found if node.graph is value.graph and rewriter.understands(node)]


def only_consumer(rewriter: FullRewriter, value: ir.Value, *op_types: str) -> ir.Node | None:
    """Return the value's consumer if it has just one, and that is one of these ops."""
    if value.is_graph_output() or len(uses_of(value)) > 2 or len({node for node, _ in uses_of(value)}) != 1:
        return None
    return next(iter(consumers_of(rewriter, value, *op_types)), None)


def other_operand(node: ir.Node, value: ir.Value) -> ir.Value:
    first, second = operands_of(node)
    return second if first is value else first


def insist_on_kernel(consumer: Consumer, form: OpForm) -> None:
    """Decline the fusion, with the consumer's reason, unless that runs the op rightly in this form."""
    if reason := consumer.objection(form):
        raise NearMissError(reason)
