"""`logdet` as a sum of logarithms. A determinant itself leaves the range of floats at a few dozen rows."""

from typing import Any

import onnx_ir as ir
import onnxscript

from onnxpass.exporter import torch_private
from onnxpass.exporter.translate.operators.registry import aten, op, translates


@translates(aten.logdet.default)
def _logdet(standard: Any, x: ir.Value) -> Any:
    """Inline the nodes of `_eliminated`."""
    body = ir.serde.deserialize_function(_eliminated.to_function_proto())
    body.inputs[0].replace_all_uses_with(x)
    (result,) = body.outputs
    nodes = list(body)
    body.outputs.clear()
    body.remove(nodes)
    for node in nodes:
        node.name = None  # The graph gives fresh names.
        for value in torch_private.emit(node):
            value.name = None
    return result


@onnxscript.script(default_opset=op)
def _eliminated(x):  # type: ignore[no-untyped-def]  # onnxscript would read an annotation as an ONNX type.
    """Compute `logdet` by Gaussian elimination with partial pivoting.

    A pivot's row stays, and becomes zeros.
    """
    size = op.Squeeze(op.Shape(x, start=-1))
    rows = op.Unsqueeze(op.Range(0, size, 1), [-1])
    zero, one = op.CastLike(0.0, x), op.CastLike(1.0, x)
    total = zero * op.CastLike(op.ConstantOfShape(op.Concat(op.Shape(x, end=-2), [1, 1], axis=0)), x)
    sign = total + one
    unused = total + op.CastLike(rows >= 0, x)
    rest = op.Identity(x)
    for step in range(size):
        column = op.Gather(rest, op.Unsqueeze(step, [0]), axis=-1)
        chosen = op.ArgMax(op.Abs(column), axis=-2)
        is_chosen = op.Equal(rows, chosen)
        pivot = op.ReduceSum(op.Where(is_chosen, column, zero), [-2])
        row = op.ReduceSum(op.Where(is_chosen, rest, zero), [-2])
        rest = op.Where(is_chosen, zero, rest - column / op.Where(op.Equal(pivot, zero), one, pivot) * row)
        # Moving the row up past the unused ones takes one swap for each.
        swaps = op.ReduceSum(op.Where(rows < chosen, unused, zero), [-2])
        sign = sign * op.Sign(pivot) * op.Pow(-one, swaps)
        unused = op.Where(is_chosen, zero, unused)
        total = total + op.Log(op.Abs(pivot))
    return op.Squeeze(total + op.Log(sign), [-2, -1])
