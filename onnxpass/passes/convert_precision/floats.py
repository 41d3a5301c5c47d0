"""Which operands of each op can have a half-precision type at all, by the op's schema."""

import functools

import onnx
import onnx_ir as ir

from onnxpass.framework.traits import goal_of
from onnxpass.graph.calls import references_of
from onnxpass.graph.dataflow import OUTSIDE, PORT, Op
from onnxpass.graph.inference import opset_of
from onnxpass.graph.walking import root_graphs
from onnxpass.ops.shapes.facts import known
from onnxpass.ops.versions import schema_of
from onnxpass.opsets.schemas import formals
from onnxpass.passes.activations import SHAPE_OPS, Activations
from onnxpass.rewrite.full_rewriter import FullRewriter
from onnxpass.targets.consumers import consumer_named

FLOAT = ir.DataType.FLOAT
# The operand that holds the scales.
DEQUANTIZERS = {
    "DequantizeLinear": 1,
    "com.microsoft.MatMulNBits": 2,
    "com.microsoft.GatherBlockQuantized": 2,
}
# Operands that are coordinates, although the schema lets them be of any float type.
_COORDINATES = {("Resize", 1)}


class Floats(Activations):
    """A model's floats, with what stands in the way of giving them the type `half`."""

    def __init__(self, rewriter: FullRewriter, half: ir.DataType) -> None:
        super().__init__(rewriter)
        self.half = half
        self._consumer = consumer_named(goal_of(rewriter.model).target)
        self._opset = min(filter(None, map(opset_of, root_graphs(rewriter.model))), default=0)
        self._fixed: dict[Op, set[int]] = {}

    def operands(self, op: Op) -> list[ir.Value]:
        """Return the op's operands of type float32."""
        return [value for value in op.inputs if value is not None and self.dtype(value) == FLOAT]

    def obstacle(self, op: Op) -> str | None:
        """Return why the op cannot have the half type, if it cannot."""
        values, node = [value for value in (*op.inputs, *op.outputs) if value is not None], op.node
        if op.op_type in SHAPE_OPS:
            return None
        if node is None:
            is_float = op.op_type != OUTSIDE and all(self.dtype(value) == FLOAT for value in values)
            return None if is_float else "other types"
        if any(self.dtype(value) is None for value in values):
            return "unknown types"
        if not (node.domain or self.rewriter.inference.understands(node, self._opset)):
            return f"{node.op_type} of an unknown version"
        if node.op_type in ("Cast", "Constant", "ConstantOfShape") and references_of(node):
            return "constants that differ between calls"
        if node.op_type == "DequantizeLinear" and self._is_activation_or_bias(op):
            return "quantized activations"
        if self._is_fused_wrongly(op):
            return "what onnxruntime would fuse wrongly"
        fixed = self.fixed(op)
        return f"{node.op_type} without {self.half.name.lower()}" if {0, len(op.inputs)} & fixed else None

    def fixed(self, op: Op) -> set[int]:
        """Return the positions, among its inputs and then its outputs, of floats that cannot change type."""
        node = op.node
        if node is None or node.domain:
            return set()
        if op not in self._fixed:
            allowed = _takes(node.op_type, self._opset, len(node.inputs), len(node.outputs), self.half)
            values = enumerate((*node.inputs, *node.outputs))
            self._fixed[op] = {at for at, value in values if not allowed[at] and self.dtype(value) == FLOAT}
        return self._fixed[op]

    def _is_activation_or_bias(self, op: Op) -> bool:
        """Their scales must match those of a QuantizeLinear, which stays in float32."""
        return op.inputs[0] in self._quantized_here or self.dtype(op.inputs[0]) == ir.DataType.INT32

    def _is_fused_wrongly(self, op: Op) -> bool:
        """Whether an optimization of onnxruntime's would break on the op in float16."""
        if self.half != ir.DataType.FLOAT16 or not self._consumer.may_be_onnxruntime:
            return False
        if op.op_type == "Transpose":
            return self._moves_batch_for_a_product(op)
        return op.op_type == "DequantizeLinear" and op.outputs[0] in self._fused_weights

    def _moves_batch_for_a_product(self, op: Op) -> bool:
        """Version 1.32 crashes on such a Transpose before a MatMul of activations of two ranks."""
        order = list(getattr(known(op.node).attributes.get("perm"), "value", None) or ())
        if len(order) < 3 or order[0] == 0:
            return False
        readers = self.flow.consumers.get(op.outputs[0], ())
        others = (reader.inputs[1 - at] for reader, at in readers if reader.op_type == "MatMul")
        shapes = (self.rewriter.fact(known(value)).shape for value in others if value not in self.weights)
        return any(shape is None or len(shape) != len(order) for shape in shapes)

    @functools.cached_property
    def _fused_weights(self) -> set[ir.Value]:
        """The operands [K, N] of products. Dequantized to float16, they can give zeros in onnxruntime."""
        products = (op.node for op in self.flow.ops if op.node and op.op_type in ("Gemm", "MatMul"))
        weights = (
            node.inputs[1] for node in products if not getattr(node.attributes.get("transB"), "value", 0)
        )
        return self.flow.upstream(
            filter(None, weights), lambda op, at: op.op_type in (PORT, "Cast", "Identity")
        )

    @functools.cached_property
    def _quantized_here(self) -> set[ir.Value]:
        codes = (value for op in self.flow.ops if self.operands(op) for value in op.outputs)
        return self.flow.downstream((v for v in codes if self.dtype(v) != FLOAT), lambda op, at: op.moves)


@functools.cache
def _takes(op_type: str, opset: int, inputs: int, outputs: int, half: ir.DataType) -> list[bool]:
    """Return, for each input and then each output, whether it may have the type."""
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
