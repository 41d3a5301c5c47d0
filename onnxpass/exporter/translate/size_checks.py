"""Computing capture's conditions in the graph, so that it fails at sizes for which it was not captured."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import onnx_ir as ir
import sympy

from onnxpass.errors import ExportError
from onnxpass.exporter.inputs.request import TracedModel
from onnxpass.graph.assertions import assert_before, assert_before_outputs, size_of
from onnxpass.graph.builder import Builder
from onnxpass.ops.shapes.facts import known

_INT, _REAL = ir.DataType.INT64, ir.DataType.DOUBLE
# By the name of sympy's or torch's class. Only ops that every opset from 11 on has for both types are used.
_CHAINS = {"Add": "Add", "Mul": "Mul", "And": "And", "Or": "Or"}
_RELATIONS = {"==": "Equal", "<": "Less", ">": "Greater"}
_OPPOSITES = {"!=": "Equal", ">=": "Less", "<=": "Greater"}
_EXTREMES = {"Min": "Less", "Max": "Greater"}
_ROUNDINGS = {
    **dict.fromkeys(("floor", "FloorToInt"), "Floor"),
    **dict.fromkeys(("ceiling", "CeilToInt"), "Ceil"),
    "RoundToInt": "Round",
    "TruncToInt": "Identity",
}


def add_size_checks(traced: TracedModel) -> None:
    """Make the model fail at run time where one of the capture's conditions on sizes is false."""
    if not traced.conditions:
        return
    places: dict[str, tuple[ir.Value, int | None]] = {}
    for value, leaf in zip(traced.model.graph.inputs, traced.inputs, strict=False):
        for index, axis in leaf.axes.items():
            places.setdefault(axis.name, (value, index))
        if leaf.is_dynamic_int:
            places[leaf.name] = value, None
    condition = sympy.And(*traced.conditions)

    def violations(build: Builder) -> ir.Value:
        return build.op("Not", _ExpressionBuilder(build, places).of(condition))

    model = traced.model
    rule = f"the model was exported only for {condition}"
    # Token ids are far smaller than the outputs, which may include a cache.
    integers = (value for value in model.graph.inputs if value.dtype in (_INT, ir.DataType.INT32))
    if (gate := next(filter(_feeds_every_output, integers), None)) is not None:
        assert_before(model, gate, violations, rule)
    else:
        assert_before_outputs(model, violations, rule)


def _feeds_every_output(value: ir.Value) -> bool:
    """Whether each output of its graph is computed from the value's elements, and not just from its shape."""
    graph = known(value.graph)
    reached = {value}
    for node in graph:
        if node.op_type not in ("Shape", "Size", "CastLike") and not reached.isdisjoint(node.inputs):
            reached.update(node.outputs)
    return reached.issuperset(graph.outputs)


class _ExpressionBuilder:
    """Builds the nodes of a sympy expression. Integers are int64, and other numbers double, as in Python."""

    def __init__(self, build: Builder, places: Mapping[str, tuple[ir.Value, int | None]]) -> None:
        self._build = build
        self._places = places

    def of(self, expression: Any) -> ir.Value:
        kind = type(expression).__name__
        if expression.is_Symbol:
            value, axis = self._places[expression.name]
            return value if axis is None else size_of(self._build, value, axis)
        if expression.is_Number:
            number = int(expression) if expression.is_integer else float(expression)
            return self._build.constant(number, _dtype_of(expression))
        if expression.is_Relational:
            return self._relation(expression)
        if kind in _CHAINS or kind in _EXTREMES:
            operands = (self._as(_dtype_of(expression), operand) for operand in expression.args)
            return functools.reduce(functools.partial(self._joined, kind), operands)
        if kind in _ROUNDINGS:
            rounded = self._build.op(_ROUNDINGS[kind], self._as(_REAL, expression.args[0]))
            return self._build.op("Cast", rounded, to=_INT)
        return self._function(kind, expression)

    def _function(self, kind: str, expression: Any) -> ir.Value:
        """Build a negation, an integer division or a function of reals. Raises for any other kind."""
        op: Callable[..., ir.Value] = self._build.op
        if kind == "Not":
            return op("Not", self.of(expression.args[0]))
        if kind in ("Mod", "PythonMod", "FloorDiv", "CleanDiv") and expression.is_integer:
            dividend, divisor = map(self.of, expression.args)
            rest = op("Mod", dividend, divisor)
            return rest if kind.endswith("Mod") else op("Div", op("Sub", dividend, rest), divisor)
        real = {"ToFloat": "Identity", "IntTrueDiv": "Div", "FloatTrueDiv": "Div", "Abs": "Abs"}
        real |= dict.fromkeys(("Pow", "PowByNatural", "FloatPow"), "Pow") | {"OpaqueUnaryFn_sqrt": "Sqrt"}
        if kind not in real:
            raise ExportError(
                f"the model branches on {expression}, which the file cannot check",
                way_out="use torch.cond, or make that axis static",
            )
        result = op(real[kind], *(self._as(_REAL, operand) for operand in expression.args))
        return op("Cast", op("Round", result), to=_INT) if expression.is_integer else result

    def _relation(self, relation: Any) -> ir.Value:
        dtype = _INT if all(side.is_integer for side in relation.args) else _REAL
        sides = [self._as(dtype, side) for side in relation.args]
        if relation.rel_op in _RELATIONS:
            return self._build.op(_RELATIONS[relation.rel_op], *sides)
        return self._build.op("Not", self._build.op(_OPPOSITES[relation.rel_op], *sides))

    def _joined(self, kind: str, first: ir.Value, second: ir.Value) -> ir.Value:
        if kind in _CHAINS:
            return self._build.op(_CHAINS[kind], first, second)
        return self._build.op("Where", self._build.op(_EXTREMES[kind], first, second), first, second)

    def _as(self, dtype: ir.DataType, expression: Any) -> ir.Value:
        """Build the expression, cast to the dtype."""
        value = self.of(expression)
        return value if _dtype_of(expression) == dtype else self._build.op("Cast", value, to=dtype)


def _dtype_of(expression: Any) -> ir.DataType:
    if not isinstance(expression, sympy.Expr):
        return ir.DataType.BOOL
    return _INT if expression.is_integer else _REAL
