"""Finding the small products that give a recurrence its decay and its update rate."""

from collections.abc import Sequence

import onnx_ir as ir

from onnxpass.graph.dataflow import Op
from onnxpass.ops import recurrences
from onnxpass.passes.rounding_safety.activations import Activations

# The decay and the rate are the operands from this position on, of the kernel and of the functions alike.
_FIRST_GATE = 4
# A gate has one number for each head. A wider product also computes other things.
_MOST_HEADS = 256


def find_gates(activations: Activations) -> set[Op]:
    """Return the products that compute a recurrence's gates. Their errors would add up over the tokens."""
    flow = activations.flow
    functions = activations.rewriter.model.functions.values()
    operands: list[Sequence[ir.Value | None]] = [
        *(list(op.inputs) for op in flow.ops if op.op_type == "com.microsoft.LinearAttention"),
        *(list(function.inputs) for function in functions if function.domain == recurrences.DOMAIN),
    ]
    gates = [value for values in operands for value in values[_FIRST_GATE:] if value is not None]
    products = activations.layers - activations.lookups
    sources = flow.upstream(gates, lambda op, at: op not in products and activations.carries(op, at))

    def width(value: ir.Value) -> object:
        return (activations.rewriter.fact(value).shape or (None,))[-1]

    widths = {count for count in map(width, gates) if isinstance(count, int) and count <= _MOST_HEADS}
    return {op for op in products if op.outputs[0] in sources and width(op.outputs[0]) in widths}
