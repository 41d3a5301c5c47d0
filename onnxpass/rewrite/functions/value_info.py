"""Reducing a function's value_info to what is sure to hold once the body is inlined.

Runtimes ignore a function's declarations, so they can be false without harm: `N` may stand for another size
in each call, and a type may be that of one call only. In the main graph a runtime checks them, and gives
values whose axes have the same names one buffer.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import onnx_ir as ir

from onnxpass.graph.inference import Inference, infer_model
from onnxpass.graph.walking import nested_graphs, values_of
from onnxpass.ops.shapes.dims import Dim, Dims, at_least, dim_text, symbols_in
from onnxpass.ops.shapes.facts import Fact


class ValueInfo(NamedTuple):
    type: ir.TypeProtocol | None
    shape: ir.Shape | None


def sure_declarations(model: ir.Model, functions: Sequence[ir.Function]) -> dict[ir.Value, ValueInfo]:
    """Return, for each declared value inside the functions, what inference confirms for all calls."""
    declared = {
        value: graph is not function.graph
        for function in functions
        for graph in nested_graphs(function.graph)
        for value in values_of(graph)
        if (value.type is not None or value.shape is not None)
        and not (graph is function.graph and value.is_graph_input())
    }
    if not declared:
        return {}
    inference = infer_model(model, _Widening(model))
    return {
        value: _confirmed(value, inference.fact(value), is_checked=flag) for value, flag in declared.items()
    }


class _Pattern(NamedTuple):
    """The result of one walk of a body. Symbols in `arguments` made after `older` stand for any size."""

    arguments: tuple[Fact, ...]
    results: list[Fact]
    older: int

    def is_general(self, dim: Dim) -> bool:
        return any(symbol.serial > self.older for symbol in symbols_in(dim))

    def match(self, arguments: Sequence[Fact]) -> dict[Dim, Dim] | None:
        """Return the size that these arguments give each free symbol, or None if they do not fit."""
        sizes: dict[Dim, Dim] = {}
        for symbol, dim in zip(_dims(self.arguments), _dims(arguments), strict=True):
            is_free = self.is_general(symbol) and (at_least(dim, 0) or not at_least(symbol, 0))
            if (sizes.setdefault(symbol, dim) if is_free else symbol) != dim:
                return None
        return sizes


class _Widening(Inference):
    """Walks a body a few times, and not once for each call, since only what holds in all calls is wanted.

    Layers often differ only in the symbols for their caches' lengths. The body is then walked with a new
    symbol wherever two calls differ, and that walk serves each later call that fits it.
    """

    def __init__(self, model: ir.Model) -> None:
        super().__init__(model)
        self._patterns: dict[Hashable, _Pattern] = {}
        self._any = self.symbols.fresh()

    def _results(self, function: ir.Function, arguments: tuple[Fact, ...]) -> list[Fact]:
        arguments = tuple(fact._replace(tensor=None) for fact in arguments)  # A pattern serves any setting.
        key = (
            function,
            *(_with_dims(fact, lambda d: d if isinstance(d, int) else self._any) for fact in arguments),
        )
        pattern = self._patterns.get(key)
        if pattern is None or pattern.match(arguments) is None:
            older = self.symbols.count
            shared: dict[Dims, Dim] = {}
            general = arguments
            if pattern is not None:
                general = tuple(
                    self.join(pair, shared) for pair in zip(pattern.arguments, arguments, strict=True)
                )
            pattern = self._patterns[key] = _Pattern(general, super()._results(function, general), older)
        self._arguments[function].setdefault(arguments, None)
        sizes = pattern.match(arguments) or {}

        def own(dim: Dim) -> Dim:
            if dim not in sizes and pattern.is_general(dim):
                sizes[dim] = self.symbols.fresh(signed=not at_least(dim, 0))
            return sizes.get(dim, dim)

        return [_with_dims(fact, own) for fact in pattern.results]


def _dims(facts: Sequence[Fact]) -> list[Dim]:
    return [dim for fact in facts for dim in (*(fact.shape or ()), *(fact.items or ()))]


def _with_dims(fact: Fact, change: Callable[[Dim], Dim]) -> Fact:
    shape, items = (dims and tuple(map(change, dims)) for dims in (fact.shape, fact.items))
    return Fact(fact.dtype, shape, items)


def _confirmed(value: ir.Value, fact: Fact, *, is_checked: bool) -> ValueInfo:
    """Return the part of the value's declaration that the fact confirms.

    With `is_checked`, as in a subgraph, runtimes have checked the type, the rank and the fixed sizes all
    along, so those stay.
    """
    if not is_checked and (fact.dtype is None or value.type != ir.TensorType(fact.dtype)):
        return ValueInfo(None, None)
    if value.shape is None:
        return ValueInfo(value.type, None)
    found: Sequence[Dim | None] | None = fact.shape
    if found is None or len(found) != len(value.shape):
        if not is_checked:
            return ValueInfo(value.type, None)
        found = [None] * len(value.shape)
    sure = [dim if dim is None or isinstance(dim, int) else dim_text(dim) for dim in found]
    dims = [
        declared if is_checked and isinstance(declared, int) else size
        for declared, size in zip(value.shape, sure, strict=True)
    ]
    return ValueInfo(value.type, ir.Shape(dims))
