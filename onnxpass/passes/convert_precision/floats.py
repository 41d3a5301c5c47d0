"""Which ops and operands can have a half-precision dtype at all, by their schemas and by the consumer."""

import functools

import onnx
import onnx_ir as ir

from onnxpass.graph.calls import references_of
from onnxpass.graph.dataflow import OUTSIDE, PORT, Op
from onnxpass.graph.inference import opset_of
from onnxpass.graph.walking import root_graphs
from onnxpass.ops.shapes.facts import known
from onnxpass.ops.versions import schema_of
from onnxpass.opsets.schemas import formals
from onnxpass.passes.rounding_safety.activations import Activations
from onnxpass.passes.rounding_safety.op_kinds import SHAPE_OPS
from onnxpass.rewrite.full_rewriter import FullRewriter
from onnxpass.targets.registry import consumer_of

FLOAT = ir.DataType.FLOAT
# For each dequantizing op, the position of its scales.
DEQUANTIZERS = {
    "DequantizeLinear": 1,
    "com.microsoft.MatMulNBits": 2,
    "com.microsoft.GatherBlockQuantized": 2,
}
# Operands that are coordinates, although the schema lets them be of any float type.
_COORDINATES = {("Resize", 1)}


class Floats(Activations):
    """A model's classified floats, and the obstacles to giving them the dtype `half`."""

    def __init__(self, rewriter: FullRewriter, half: ir.DataType) -> None:
        super().__init__(rewriter)
        self.half = half
        self._consumer = consumer_of(rewriter.model)
        self._opset = min(filter(None, map(opset_of, root_graphs(rewriter.model))), default=0)
        self._fixed: dict[Op, set[int]] = {}

    def operands(self, op: Op) -> list[ir.Value]:
        """Return the op's operands of type float32."""
        return [value for value in op.inputs if value is not None and self.dtype(value) == FLOAT]

    def obstacle(self, op: Op) -> str | None:
        """Return why the op cannot have the half dtype, in the report's words, or None if it can."""
        if op.op_type in SHAPE_OPS:
            return None
        dtypes = {self.dtype(value) for value in (*op.inputs, *op.outputs) if value is not None}
        if op.node is None:
            return None if op.op_type != OUTSIDE and dtypes <= {FLOAT} else "other types"
        return "unknown types" if None in dtypes else self._obstacle_of_node(op, op.node)

    def _obstacle_of_node(self, op: Op, node: ir.Node) -> str | None:
        if not (node.domain or self.rewriter.inference.understands(node, self._opset)):
            return f"{node.op_type} of an unknown version"
        if node.op_type in ("Cast", "Constant", "ConstantOfShape") and references_of(node):
            return "constants that differ between calls"
        if node.op_type == "DequantizeLinear" and self._is_activation_or_bias(op):
            return "quantized activations"
        if self._is_fused_wrongly(op):
            return "what onnxruntime would fuse wrongly"
        first_input_and_output = {0, len(op.inputs)}
        if first_input_and_output & self.fixed(op):
            return f"{node.op_type} without {self.half.name.lower()}"
        return None

    def fixed(self, op: Op) -> set[int]:
        """Return the positions, among its inputs and then its outputs, of floats that cannot change type."""
        node = op.node
        if node is None or node.domain:
            return set()
        if op not in self._fixed:
            allowed = _takes_half(node.op_type, self._opset, len(node.inputs), len(node.outputs), self.half)
            values = enumerate((*node.inputs, *node.outputs))
            self._fixed[op] = {at for at, value in values if not allowed[at] and self.dtype(value) == FLOAT}
        return self._fixed[op]

    def _is_activation_or_bias(self, op: Op) -> bool:
        """Whether a DequantizeLinear's scale has to match a QuantizeLinear's, which stays in float32."""
        return op.inputs[0] in self._quantized_here or self.dtype(op.inputs[0]) == ir.DataType.INT32

    def _is_fused_wrongly(self, op: Op) -> bool:
        """Whether an optimization of onnxruntime's would break on the op in float16."""
        if self.half != ir.DataType.FLOAT16 or not self._consumer.fuses_float16_wrongly:
            return False
        if op.op_type == "Transpose":
            return self._moves_batch_for_a_product(op)
        return op.op_type == "DequantizeLinear" and op.outputs[0] in self._fused_weights

    def _moves_batch_for_a_product(self, op: Op) -> bool:
        """Whether a Transpose moves the batch axis before a MatMul with an activation of another rank.

        onnxruntime 1.32 crashes on that in float16.
        """
        order = list(getattr(known(op.node).attributes.get("perm"), "value", None) or ())
        if len(order) < 3 or order[0] == 0:
            return False
        uses = self.flow.consumers.get(op.outputs[0], ())
        others = (consumer.inputs[1 - at] for consumer, at in uses if consumer.op_type == "MatMul")
        shapes = (self.rewriter.fact(known(value)).shape for value in others if value not in self.weights)
        return any(shape is None or len(shape) != len(order) for shape in shapes)

    @functools.cached_property
    def _fused_weights(self) -> set[ir.Value]:
        """The values that become a product's [K, N] operand, through casts and calls.

        onnxruntime fuses their dequantizer with the product, which can give zeros in float16.
        """
        products = (op.node for op in self.flow.ops if op.node and op.op_type in ("Gemm", "MatMul"))
        weights = (
            node.inputs[1] for node in products if not getattr(node.attributes.get("transB"), "value", 0)
        )
        return self.flow.upstream(
            filter(None, weights), lambda op, at: op.op_type in (PORT, "Cast", "Identity")
        )

    @functools.cached_property
    def _quantized_here(self) -> set[ir.Value]:
        """The values of other dtypes, such as quantized activations, that the model computes from float32."""
        codes = (value for op in self.flow.ops if self.operands(op) for value in op.outputs)
        return self.flow.downstream((v for v in codes if self.dtype(v) != FLOAT), lambda op, at: op.moves)


@functools.cache
def _takes_half(op_type: str, opset: int, inputs: int, outputs: int, half: ir.DataType) -> list[bool]:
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
