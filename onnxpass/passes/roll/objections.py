"""The reasons for which a run stays as calls."""

import onnx_ir as ir

from onnxpass.framework.consumer import BIAS_ON_ONE_AXIS, IN_SUBGRAPH, Consumer, OpForm
from onnxpass.graph.constants import constant_value
from onnxpass.graph.inference import opset_of
from onnxpass.graph.plugins import is_plugin
from onnxpass.graph.purity import is_random
from onnxpass.graph.walking import callees_first, nested_nodes, qualified_op
from onnxpass.passes.roll.columns import Columns
from onnxpass.passes.roll.runs import Chain
from onnxpass.passes.roll.sizes import Sizes

_FIRST_OPSET = 11
# The types that a Gather takes in every runtime and opset that has loops.
_ROW_TYPES = frozenset(
    ir.DataType[name] for name in "BOOL BFLOAT16 DOUBLE FLOAT FLOAT16 INT8 INT16 INT32 INT64 UINT8".split()
)
_FIRST_OPSET_WITH_BFLOAT16_LOOPS = 16
# Runtimes turn these into fast products only if their weights and scales are constant.
_QUANTIZED_OPS = frozenset(
    """ConvInteger DynamicQuantizeLinear DynamicQuantizeMatMul GatherBlockQuantized MatMulBnb4 MatMulInteger
    MatMulIntegerToFloat MatMulNBits QGemm QLinearConv QLinearMatMul QMoE QuantizeLinear""".split()
)


class Objections:
    """Judges runs for one model and its consumer."""

    def __init__(self, model: ir.Model, sizes: Sizes, consumer: Consumer) -> None:
        self._model, self._sizes, self._consumer = model, sizes, consumer
        self._of_functions: dict[ir.OperatorIdentifier, str | None] = {}
        for function in callees_first(model):
            reasons = filter(None, map(self._to_node, nested_nodes(function.graph)))
            own = "it is a plugin, whose weights have to be constant" if is_plugin(function) else None
            self._of_functions[function.identifier()] = own or next(reasons, None)

    def to(self, run: Columns) -> str | None:
        """Return why the run cannot be rolled, or None if it can."""
        opset = opset_of(self._model.graph)
        if opset < _FIRST_OPSET:
            return f"opset {opset} has no loop that every runtime takes; add --opset {_FIRST_OPSET} first"
        if not run.carried and not run.results:
            return "nothing reads its results"
        if reason := next(filter(None, (self._to_node(row[0]) for row in run.nodes)), None):
            return reason
        if self._consumer.shares_cache and any(column[0].is_graph_input() for column in run.stacked):
            return f"{self._consumer.name} keeps each layer's cache in a buffer of its own"
        return self._to_types(run, opset) or self._to_shapes(run)

    def keeps_shapes(self, run: Columns) -> bool:
        """Whether each carried value is sure to have one shape throughout, as a Scan demands."""
        return all(self._has_one_shape((first[0], *results)) for first, results in run.carried.items())

    def _to_node(self, node: ir.Node) -> str | None:
        if node.op_identifier() in self._model.functions:
            return self._of_functions[node.op_identifier()]
        if is_random(node):
            return f"its {node.op_type} would draw other numbers in a loop"
        if node.op_type in _QUANTIZED_OPS:
            return f"{node.op_type} is several times slower on weights that a loop picks"
        op_type = qualified_op(node)
        if self._consumer.takes(op_type):
            return self._consumer.objection(OpForm(op_type, features=self._features(node)))
        return None

    def _features(self, node: ir.Node) -> list[str]:
        _, weight, bias = [*node.inputs, None, None, None][:3]
        if node.op_type in ("Conv", "ConvTranspose") and weight is not None and bias is not None:
            kernel = (self._sizes.fact(weight).shape or ())[2:]
            if len(kernel) == 1:
                return [IN_SUBGRAPH, BIAS_ON_ONE_AXIS]
        return [IN_SUBGRAPH]

    def _to_types(self, run: Columns, opset: int) -> str | None:
        for column in (*run.carried, *run.weights, *run.stacked, *run.results):
            tensor = constant_value(column[0])
            dtype = self._sizes.fact(column[0]).dtype if tensor is None else tensor.dtype
            if dtype not in _ROW_TYPES:
                kind = dtype.name.lower() if dtype else "unknown type"
                return f"a loop cannot hand on {column[0].name!r}, which is of {kind}"
            if dtype == ir.DataType.BFLOAT16 and opset < _FIRST_OPSET_WITH_BFLOAT16_LOOPS:
                return f"the loops of opset {opset} take no bfloat16"
        return None

    def _to_shapes(self, run: Columns) -> str | None:
        for column in run.results:
            if not self._has_one_shape(column):
                name = next(value.name for value in column if run.is_read_outside(value))
                return f"the rest of the model reads results such as {name!r}, whose shapes may differ"
        if not self._consumer.needs_fixed_loops:
            return None
        varying = (*run.stacked, *run.carried)
        sizes = (column[0] for column in varying if self._sizes.items(column[0]) is not None)
        if size := next(sizes, None):
            return f"{self._consumer.name} needs equal sizes in each iteration, and {size.name!r} may differ"
        unranked = (results[0] for results in run.carried.values() if self._sizes.shape(results[0]) is None)
        return next((f"the rank of {value.name!r} is unknown" for value in unranked), None)

    def _has_one_shape(self, values: tuple[ir.Value, ...]) -> bool:
        shapes = set(map(self._sizes.shape, values))
        return len(shapes) == 1 and None not in shapes


def why_unlike(chain: Chain, call: ir.Node, neighbour: ir.Node) -> str:
    """Return what sets a call that is in no run apart from another call of its function."""
    (_, attributes, operands), (_, other_attributes, other_operands) = chain.key(call), chain.key(neighbour)
    if attributes != other_attributes:
        name = min(name for name, _ in set(attributes) ^ set(other_attributes))
        return f"its attribute {name} differs from its neighbour's, and a loop cannot vary that"
    untyped = (key for key in operands if isinstance(key, ir.Value) and key not in other_operands)
    if (value := next(untyped, None)) is not None:
        return f"a loop cannot hand on {value.name!r}, which is no tensor of a known type"
    if operands != other_operands:
        return "its weights or sizes differ from its neighbour's"
    if not chain.can_stack_inputs(call, neighbour):
        return "its inputs need not have the shapes of its neighbour's"
    return "it is wired differently from its neighbours, or other work lies between them"
