"""Finding which sizes must be equal in every run that succeeds, so that their tensors can be stacked.

Exporters give each layer's cache an axis of its own. But a product needs its operands' inner sizes to agree,
and one mask has to fit the scores of every layer. Those equations tie the axes together.
"""

from collections.abc import Iterator

import onnx_ir as ir

from onnxpass.graph.axes import names_tie_axes
from onnxpass.graph.inference import Inference
from onnxpass.graph.walking import operands, root_graphs
from onnxpass.ops.shapes.dims import Dim, Dims, Polynomial, Symbol, at_least, symbols_in
from onnxpass.ops.shapes.facts import Fact


class Sizes(Inference):
    """The facts of a model's values, with the equations between sizes that its ops enforce."""

    def __init__(self, model: ir.Model) -> None:
        super().__init__(model, as_intended=True)
        self._roots, self._conditional = set(root_graphs(model)), 0
        self._solutions: dict[Symbol, Dim] = {}
        if not names_tie_axes(model):
            self._untie_layers(model)
        self.walk(model.graph, model.opset_imports.get("", 0))

    def shape(self, value: ir.Value) -> Dims | None:
        """Return the value's shape, in a form that is equal for all shapes that must be."""
        shape = self.fact(value).shape
        return None if shape is None else tuple(map(self._solved, shape))

    def items(self, value: ir.Value) -> Dims | None:
        """Return the elements of a short vector of integers, in that same form."""
        items = self.fact(value).items
        return None if items is None else tuple(map(self._solved, items))

    def surely_differ(self, a: Dim, b: Dim) -> bool:
        """Whether one size exceeds the other, or is a multiple of it, as when a carried value grows."""
        return a != b and (at_least(a - b, 0) or at_least(b - a, 0))

    def walk(self, graph: ir.Graph, opset: int) -> None:
        is_conditional = graph not in self._roots
        self._conditional += is_conditional
        super().walk(graph, opset)
        self._conditional -= is_conditional

    def visit(self, node: ir.Node, opset: int) -> None:
        super().visit(node, opset)
        if not self._conditional and self.understands(node, opset):
            for left, right in self._equations(node):
                self._solve(self._solved(left) - self._solved(right))

    def _untie_layers(self, model: ir.Model) -> None:
        """Believe an axis's name only among the inputs that enter at the same call.

        Many files give one name to axes that need not be equal, such as the lengths of all layers' caches.
        """
        entries = _first_calls(model)
        for value in model.graph.inputs:
            dtype, shape = self.fact(value)[:2]
            if shape and not all(isinstance(size, int) for size in shape):
                entry = entries.get(value)
                sizes = (s if isinstance(s, int) else self.symbols.derived("input", s, entry) for s in shape)
                self.assume(value, Fact(dtype, tuple(sizes)))

    def _equations(self, node: ir.Node) -> Iterator[tuple[Dim, Dim]]:
        shapes = [None if value is None else self.fact(value).shape for value in node.inputs]
        first, second = [*shapes, None, None][:2]
        if not first:
            return
        if node.op_type == "MatMul" and second:
            yield first[-1], second[-2 if len(second) > 1 else 0]
        elif node.op_type == "Concat" and (axis := node.attributes.get("axis")) and not axis.is_ref():
            for other in filter(None, (*shapes[1:], self.fact(node.outputs[0]).shape)):
                pairs = enumerate(zip(first, other, strict=False))
                yield from (pair for at, pair in pairs if at != axis.as_int() % len(first))
        elif node.op_type == "Softmax" and _is_over_last_axis(node, len(first)):
            # A mask of one key would hide all or nothing.
            yield from ((first[-1], size) for size in self.symbols.broadcast_from(first[-1]))
        elif node.op_type == "Attention":
            yield from _attention_equations(shapes)

    def _solve(self, zero: Dim) -> None:
        """Express the newest symbol that stands alone in the equation by the others."""
        if not isinstance(zero, Polynomial):
            return
        symbols = [symbol for monomial, _ in zero.terms for symbol in monomial]
        alone = [(m[0], f) for m, f in zero.terms if len(m) == 1 and abs(f) == 1 and symbols.count(m[0]) == 1]
        if alone:
            symbol, factor = max(alone, key=lambda entry: entry[0].serial)
            self._solutions[symbol] = Polynomial((((symbol,), 1),)) - zero * factor

    def _solved(self, size: Dim) -> Dim:
        if not isinstance(size, Polynomial) or self._solutions.keys().isdisjoint(symbols_in(size)):
            return size
        total: Dim = 0
        for monomial, factor in size.terms:
            total = total + self.symbols.product(map(self._solution, monomial)) * factor
        return total

    def _solution(self, symbol: Symbol) -> Dim:
        if symbol not in self._solutions:
            return Polynomial((((symbol,), 1),))
        self._solutions[symbol] = self._solved(self._solutions[symbol])
        return self._solutions[symbol]


def _first_calls(model: ir.Model) -> dict[ir.Value | None, int]:
    """Return, for each value that a call depends on, the position of the first such call."""
    entries: dict[ir.Value | None, int] = {}
    for position, node in reversed(list(enumerate(model.graph))):
        later = [entries[value] for value in node.outputs if value in entries]
        reached = [position] if node.op_identifier() in model.functions else later
        for value in operands(node) if reached else ():
            entries[value] = min(*reached, entries.get(value, reached[0]))
    return entries


def _is_over_last_axis(softmax: ir.Node, rank: int) -> bool:
    axis = softmax.attributes.get("axis")
    return axis is None or (not axis.is_ref() and axis.as_int() in (-1, rank - 1))


def _attention_equations(shapes: list[Dims | None]) -> Iterator[tuple[Dim, Dim]]:
    queries, keys, values, mask, past_keys, past_values = [*shapes, None, None, None, None][:6]
    for other in (keys, values, past_keys, past_values):
        if queries and other:
            yield queries[0], other[0]
    if keys and values:
        yield keys[-2], values[-2]
    if past_keys and past_values:
        yield past_keys[-2], past_values[-2]
    if keys and mask and not isinstance(mask[-1], int):
        yield mask[-1], keys[-2] + (past_keys[-2] if past_keys else 0)
