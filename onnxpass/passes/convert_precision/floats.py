"""The floats of a model: what each derives from, and which of them an op can take in half precision."""

import functools
from collections.abc import Sequence

import onnx
import onnx_ir as ir

from onnxpass.analysis.calls import references_of
from onnxpass.analysis.dataflow import OUTSIDE, Dataflow, Op
from onnxpass.analysis.ops import PRODUCTS, is_safe_in_half
from onnxpass.analysis.shapes.facts import UnknownError, known
from onnxpass.analysis.shapes.inference import opset_of
from onnxpass.analysis.versions import schema_of
from onnxpass.analysis.weights import stored_tensors
from onnxpass.opsets.schemas import formals
from onnxpass.rewrite.rewriter import Rewriter

FLOAT = ir.DataType.FLOAT
SHAPE_OPS = ("Shape", "Size")
# The operand that holds the scales.
DEQUANTIZERS = {
    "DequantizeLinear": 1,
    "com.microsoft.MatMulNBits": 2,
    "com.microsoft.GatherBlockQuantized": 2,
}
# Operands that are coordinates, although the schema lets them be of any float type.
_COORDINATES = {("Resize", 1)}


def is_matrix(tensor: ir.TensorProtocol) -> bool:
    return sum(size > 1 for size in tensor.shape.numpy()) > 1


class Floats:
    """What the rules ask about a model.

    Attributes:
        constants: The stored tensors of any float type.
        lookups: The ops that take rows from a matrix.
        data: The values that depend on a float input or a matrix. The others are sizes, positions and masks.
        learned: Those of them that have been through a lookup or a product with a matrix.
    """

    def __init__(self, rewriter: Rewriter, half: ir.DataType) -> None:
        model = rewriter.model
        self.rewriter, self.half = rewriter, half
        self._fixed: dict[Op, set[int]] = {}
        self.flow = flow = Dataflow(model)
        self.constants = {
            value: tensor
            for value, tensor in stored_tensors(model)
            if tensor.dtype.is_floating_point() and not value.is_graph_input()
        }
        matrices = [v for v, tensor in stored_tensors(model) if self.is_real(v) and is_matrix(tensor)]
        matrices += (value for op in flow.ops if op.op_type in DEQUANTIZERS for value in op.outputs)
        moved = flow.downstream(matrices, lambda op, _: op.moves and op.op_type != "Gather")
        self.lookups = {op for op in flow.ops if op.op_type == "Gather" and op.inputs[0] in moved}
        given = (value for value in flow.readers if value not in flow.makers and value not in self.constants)
        self.data = flow.downstream([*matrices, *filter(self.is_real, given)], self.carries)
        weighted = flow.downstream(matrices, self.carries)
        layers = [
            op
            for op in flow.ops
            if (op.op_type in PRODUCTS and not weighted.isdisjoint(op.inputs))
            or (op.op_type in DEQUANTIZERS)
            or (
                op in self.lookups
                and all(o.op_type not in ("Cos", "Sin") for o, _ in flow.consumers(op.outputs))
            )
        ]
        self.learned = flow.downstream((value for op in layers for value in op.outputs), self.carries)

    def dtype(self, value: ir.Value | None) -> ir.DataType | None:
        return None if value is None else self.rewriter.fact(value).dtype

    def is_real(self, value: ir.Value | None) -> bool:
        """Whether it may be of a float type."""
        return value is not None and ((dtype := self.dtype(value)) is None or dtype.is_floating_point())

    def carries(self, op: Op, index: int) -> bool:
        """Whether the op computes floats from the floats of this operand."""
        return (
            op.op_type not in SHAPE_OPS
            and self.is_real(op.inputs[index])
            and any(map(self.is_real, op.outputs))
        )

    def operands(self, op: Op) -> list[ir.Value]:
        return [value for value in op.inputs if value is not None and self.dtype(value) == FLOAT]

    def numbers(self, op: Op, value: ir.Value | None) -> Sequence[float]:
        """What a scalar that the op reads or makes holds in each call, or nothing if that is unknown."""
        try:
            with self.rewriter.at(known(op.node)):
                known(self.rewriter.fact(known(value)).shape)
                return list(self.rewriter.numbers(known(value)))
        except UnknownError:
            return ()

    def obstacle(self, op: Op) -> str | None:
        """Why the op cannot work in half precision."""
        values, node = [value for value in (*op.inputs, *op.outputs) if value is not None], op.node
        if op.op_type in SHAPE_OPS:
            return None
        if node is None:
            is_float = op.op_type != OUTSIDE and all(self.dtype(value) == FLOAT for value in values)
            return None if is_float else "other types"
        if not is_safe_in_half(node, self.rewriter.model.opset_imports):
            return node.op_type
        if any(self.dtype(value) is None for value in values):
            return "unknown types"
        if not (node.domain or self.rewriter.inference.understands(node, self._opset)):
            return f"{node.op_type} of an unknown version"
        if node.op_type in ("Cast", "Constant", "ConstantOfShape") and references_of(node):
            return "constants that differ between calls"
        if node.op_type == "DequantizeLinear" and self._is_activation_or_bias(op):
            return "quantized activations"
        fixed = self.fixed(op)
        return f"{node.op_type} without {self.half.name.lower()}" if {0, len(op.inputs)} & fixed else None

    def fixed(self, op: Op) -> set[int]:
        """The positions, among its inputs and then its outputs, of floats that cannot change type."""
        node = op.node
        if node is None or node.domain:
            return set()
        if op in self._fixed:
            return self._fixed[op]
        allowed = _takes(node.op_type, self._opset, len(node.inputs), len(node.outputs), self.half)
        values = enumerate((*node.inputs, *node.outputs))
        self._fixed[op] = {at for at, value in values if not allowed[at] and self.dtype(value) == FLOAT}
        return self._fixed[op]

    @functools.cached_property
    def _opset(self) -> int:
        model = self.rewriter.model
        return min(
            filter(None, (opset_of(model.graph), *(opset_of(f.graph) for f in model.functions.values()))),
            default=0,
        )

    def _is_activation_or_bias(self, op: Op) -> bool:
        """Their scales must match those of a QuantizeLinear, which stays in float32."""
        sources = self.flow.upstream([known(op.inputs[0])], lambda other, _: other.moves)
        is_quantized_here = any(v in self.flow.makers and self.operands(self.flow.makers[v]) for v in sources)
        return is_quantized_here or self.dtype(op.inputs[0]) == ir.DataType.INT32


@functools.cache
def _takes(op_type: str, opset: int, inputs: int, outputs: int, half: ir.DataType) -> list[bool]:
    """For each input and then each output, whether it may have the type."""
    schema: onnx.defs.OpSchema | None = schema_of(op_type, opset)
    if schema is None:
        return [False] * (inputs + outputs)
    text = f"tensor({half.name.lower()})"
    free = {each.type_param_str for each in schema.type_constraints if text in each.allowed_type_strs}
    free -= {"U"} if op_type == "LayerNormalization" else set()  # Its statistics follow `stash_type`.
    declared = (*formals(schema.inputs, inputs), *formals(schema.outputs, outputs))
    return [
        formal is not None and formal.type_str in free and (op_type, at) not in _COORDINATES
        for at, formal in enumerate(declared)
    ]
