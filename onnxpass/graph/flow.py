"""Data flow across function calls, with all the calls of a function taken together."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator

import onnx_ir as ir

from onnxpass.graph.walking import all_nodes

Use = tuple[ir.Node, int]


class Flow:
    """Links each argument to its function's input, and each result of a body to its calls' outputs."""

    def __init__(self, model: ir.Model) -> None:
        self._functions = model.functions
        self._onward: dict[ir.Value, list[ir.Value]] = defaultdict(list)
        self._back: dict[ir.Value, list[ir.Value]] = defaultdict(list)
        for call in all_nodes(model) if model.functions else ():
            if (function := model.functions.get(call.op_identifier())) is not None:
                passed = zip(call.inputs, function.inputs, strict=False)
                for source, target in (*passed, *zip(function.outputs, call.outputs, strict=False)):
                    if source is not None:
                        self._onward[source].append(target)
                        self._back[target].append(source)

    def is_call(self, node: ir.Node) -> bool:
        return node.op_identifier() in self._functions

    def aliases(self, value: ir.Value) -> list[ir.Value]:
        """The value, and the names that it goes by inside and after the calls that it is passed to."""
        return _closure([value], lambda each: self._onward.get(each, ()))

    def readers(self, value: ir.Value) -> Iterator[Use]:
        """The ops, none of them a call, that read the value, and as which operand."""
        uses = (use for alias in self.aliases(value) for use in alias.uses())
        return ((node, index) for node, index in uses if not self.is_call(node))

    def sources(self, value: ir.Value) -> list[ir.Value]:
        """The arguments for a function's input, or the body's result for a call's output."""
        return self._back.get(value, [])

    def origins(self, value: ir.Value) -> list[ir.Value]:
        """What the value may be: results of ops, constants, and inputs of the model or of a subgraph."""
        reached = _closure([value], lambda each: self._back.get(each, ()))
        return [each for each in reached if each not in self._back]

    def downstream(self, seeds: Iterable[ir.Value], carries: Callable[[ir.Node, int], bool]) -> set[ir.Value]:
        """The seeds, and the outputs of each op that reads one of these as an operand that `carries`."""

        def successors(value: ir.Value) -> Iterator[ir.Value]:
            yield from self._onward.get(value, ())
            for node, index in value.uses():
                if node not in passed and not self.is_call(node) and carries(node, index):
                    passed.add(node)
                    yield from node.outputs

        passed: set[ir.Node] = set()
        return set(_closure(seeds, successors))


def _closure(
    seeds: Iterable[ir.Value], neighbours: Callable[[ir.Value], Iterable[ir.Value]]
) -> list[ir.Value]:
    reached = list(seen := dict.fromkeys(seeds))
    for value in reached:
        for other in neighbours(value):
            if other not in seen:
                seen[other] = None
                reached.append(other)
    return reached
