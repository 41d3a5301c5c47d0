"""Counting the multiply-adds that each module takes in one run, from shapes alone.

Shape inference walks the model with a number for each dynamic axis, and enters a body anew for each call,
since calls differ in their sizes. A node in a branch or a loop counts once.
"""

import contextlib
import math
from collections.abc import Callable, Mapping

import numpy as np
import onnx_ir as ir

from onnxpass.errors import OnnxPassError
from onnxpass.graph.axes import ValueAxis, chosen_sizes, dynamic_axes
from onnxpass.graph.calls import references_of
from onnxpass.graph.formulas import evaluate_formula
from onnxpass.graph.inference import Inference, opset_of
from onnxpass.graph.scopes import Frame, Scope, absolute_scope
from onnxpass.graph.walking import subgraphs
from onnxpass.measure.inputs.sizes import SizePlanner
from onnxpass.measure.inputs.usage import usages
from onnxpass.measure.interface import Axis
from onnxpass.measure.run.flattening import flattened
from onnxpass.measure.run.subject import takes_lengths
from onnxpass.ops.shapes.dims import as_ints
from onnxpass.ops.shapes.facts import INDEX_TYPES, Fact, UnknownError, is_short, known, require

_ROOT = (Frame("", ""),)


def assumed_sizes(model: ir.Model, dims: Mapping[str, int]) -> dict[ValueAxis, int]:
    """Return a size for each dynamic axis: the one in `dims`, or else the one that `verify` tries first."""
    labels = dynamic_axes(model)
    sizes = chosen_sizes(model, dims)
    if labels.keys() <= sizes.keys():
        return sizes
    flat = flattened(model) if model.functions else model
    pins = {Axis(value.name or "", axis): size for (value, axis), size in sizes.items()}
    planner = SizePlanner(flat, usages(flat), pins)
    if takes_lengths(flat):
        planner.restrict_batches()
    shapes = planner.shapes(next(planner.plans()))
    planned = {(value, axis): shapes[value.name][axis] for value, axis in labels if value.name in shapes}
    return dict.fromkeys(labels, 1) | planned | sizes


def _size_of(label: str, named: Mapping[str, int]) -> int | None:
    """Return the size of an axis whose label is a formula, or one of the named axes."""
    size = evaluate_formula(label, named)
    return named.get(label) if size is None else max(size, 0)


def count_multiply_adds(
    model: ir.Model, sizes: Mapping[ValueAxis, int], scope_of: Callable[[ir.Node], Scope]
) -> dict[Scope, int | None]:
    """Return the multiply-adds of each module's own nodes, by scope without the root. None if unknown."""
    counter = _Counter(model, {label: sizes[axis] for axis, label in dynamic_axes(model).items()}, scope_of)
    for (value, axis), size in sizes.items():
        if (shape := (fact := counter.fact(value)).shape) is not None:
            counter.assume(value, fact._replace(shape=(*shape[:axis], size, *shape[axis + 1 :])))
    counter.walk(model.graph, opset_of(model.graph))
    return counter.totals


class _Counter(Inference):
    """Shape inference that adds each node's multiply-adds to its module's total."""

    def __init__(
        self, model: ir.Model, named: Mapping[str, int], scope_of: Callable[[ir.Node], Scope]
    ) -> None:
        super().__init__(model)
        self._named = named
        self._scope_of = scope_of
        self.totals: dict[Scope, int | None] = {}
        # The scope of the call whose body is being walked, and that of the enclosing node.
        self._call_scope: Scope | None = None
        self._outer: Scope = ()

    def fact(self, value: ir.Value) -> Fact:
        try:
            return super().fact(value)
        except (OSError, OnnxPassError):  # A short vector of sizes is in a data file that is missing.
            return Fact()

    def walk(self, graph: ir.Graph, opset: int) -> None:
        call = self._call_scope
        outer = self._outer
        for node in graph:
            self._outer = local = self._scope_of(node) or outer
            for inner in subgraphs(node):
                self.walk(inner, opset)
            scope = local if call is None else absolute_scope(local, call)
            self._call_scope = scope or _ROOT
            self._outer = ()
            cost = self._cost_of(node, opset, in_body=call is not None)
            self._call_scope = call
            self._outer = outer
            if cost != 0:
                before = self.totals.get(scope[1:], 0)
                self.totals[scope[1:]] = None if cost is None or before is None else before + cost

    def _cost_of(self, node: ir.Node, opset: int, *, in_body: bool) -> int | None:
        """Infer a node's outputs and return its multiply-adds. A call has none: its body is walked."""
        function = self._functions.get(node.op_identifier())
        if function is not None:
            self._arguments.pop(function, None)
        try:
            self.visit(node, opset)
            with contextlib.suppress(UnknownError):
                self._compute_sizes(node, opset)
            if not in_body:  # What a body declares may hold of one call only.
                for value in node.outputs:
                    self._fall_back_on_declared(value)
            return 0 if function is not None else multiply_adds(node, self)
        except (OSError, OnnxPassError):
            return None

    def _fall_back_on_declared(self, value: ir.Value) -> None:
        """Take the shape that the file declares for a value whose shape inference did not find."""
        if value.shape is not None and as_ints((fact := self.fact(value)).shape) is None:
            dims = [d if isinstance(d, int) else _size_of(d.value or "", self._named) for d in value.shape]
            if len(sizes := tuple(d for d in dims if d is not None and d >= 0)) == len(dims):
                self._facts[value] = Fact(fact.dtype, sizes)

    def _compute_sizes(self, node: ir.Node, opset: int) -> None:
        """Evaluate a node that gives a scalar or a few integers.

        Raw exports pass sizes through floats, and axes through Range, which inference loses.
        """
        result = self.fact(node.outputs[0]) if len(node.outputs) == 1 else Fact()
        require(_may_be_sizes(result) and result.tensor is None and as_ints(result.items) is None)
        require(node.inputs and self.understands(node, opset) and not references_of(node))
        op = self.operation(node, opset)
        read = 1 if node.op_type == "CastLike" else len(op.operands)
        op = op._replace(operands=[*(f and _as_constant(f) for f in op.operands[:read]), *op.operands[read:]])
        # Imported here, since every run of the command imports this file.
        from onnxpass.ops.evaluation.evaluate import evaluate
        from onnxpass.ops.evaluation.kernels.kernel import SkippedError
        from onnxpass.ops.evaluation.limits import check_operation

        with contextlib.suppress(SkippedError):
            check_operation(op, [result])
            self._facts[node.outputs[0]] = Fact.of_tensor(evaluate(op, [result])[0])


def _may_be_sizes(fact: Fact) -> bool:
    if fact.dtype in INDEX_TYPES:
        return is_short(fact.shape)
    return fact.dtype is not None and fact.shape in ((), (1,))


def _as_constant(fact: Fact) -> Fact:
    require(_may_be_sizes(fact))
    if fact.tensor is not None:
        return fact
    array = np.array(known(as_ints(fact.items)), known(fact.dtype).numpy())
    return Fact.of_tensor(ir.Tensor(array.reshape(known(as_ints(fact.shape)))))


def multiply_adds(node: ir.Node, inference: Inference) -> int | None:
    """Return the multiply-adds of a product, convolution, recurrence or attention, and 0 for other ops.

    The result is None if a size is unknown.
    """

    def shape(value: ir.Value | None) -> tuple[int, ...]:
        return known(as_ints(inference.fact(known(value)).shape))

    try:
        return _by_op(node, shape)
    except (UnknownError, LookupError, ValueError):
        return None


def _by_op(node: ir.Node, shape: Callable[[ir.Value | None], tuple[int, ...]]) -> int:
    def size(value: ir.Value | None) -> int:
        return math.prod(shape(value))

    inputs = node.inputs
    match node.domain, node.op_type:
        case ("", "MatMul" | "MatMulInteger" | "QLinearMatMul") | ("com.microsoft", "MatMulNBits"):
            return size(node.outputs[0]) * shape(inputs[0])[-1]
        case "", "Gemm":
            return size(inputs[0]) * shape(node.outputs[0])[-1]
        case "", "Conv" | "ConvInteger" | "DeformConv" | "QLinearConv":
            kernel = inputs[3 if node.op_type == "QLinearConv" else 1]
            return size(node.outputs[0]) * math.prod(shape(kernel)[1:])
        case "", "ConvTranspose":
            return size(inputs[0]) * math.prod(shape(inputs[1])[1:])
        case "", "RNN" | "GRU" | "LSTM":
            return math.prod(shape(inputs[0])[:2]) * (size(inputs[1]) + size(inputs[2]))
        case "", "Attention":
            keys = sum(shape(value)[-2] for value in inputs[1:5:3] if value is not None)
            return (size(inputs[0]) + size(node.outputs[0])) * keys
        case "com.microsoft", "GroupQueryAttention":
            keys = sum(shape(value)[-2] for value in inputs[0:4:3] if value is not None)
            return 2 * size(node.outputs[0]) * keys
        case "", "Einsum" if len(inputs) > 1:
            equation = str(node.attributes["equation"].value).replace(" ", "")
            return _einsum(equation.partition("->")[0].split(","), list(map(shape, inputs)))
    return 0


def _einsum(terms: list[str], shapes: list[tuple[int, ...]]) -> int:
    """Return the product of the sizes of all distinct axes in an Einsum's operands."""
    sizes: dict[str | int, int] = {}
    for term, shape in zip(terms, shapes, strict=True):
        before, dots, after = term.partition("...")
        unnamed = range(len(before + after) - len(shape), 0) if dots else ()
        labels: list[str | int] = [*before, *unnamed, *after]
        for label, size in zip(labels, shape, strict=True):
            sizes[label] = max(size, sizes.get(label, 0))
    return math.prod(sizes.values())
