"""Folding across a function's boundary: what a body does to a weight is done to each call's constant."""

from collections.abc import Callable
from typing import NamedTuple

import onnx_ir as ir

from onnxpass.graph.constants import constant_value
from onnxpass.graph.editing import generalize
from onnxpass.graph.inference import infer_operation, opset_of
from onnxpass.graph.values import uses_of
from onnxpass.graph.walking import callees_first, is_pinned, nested_nodes, root_graphs
from onnxpass.ops.evaluation.evaluate import evaluate
from onnxpass.ops.evaluation.kernels.kernel import SkippedError
from onnxpass.ops.evaluation.limits import check_operation
from onnxpass.ops.shapes.facts import Fact, known
from onnxpass.ops.traits import VIEWS
from onnxpass.passes.fold_constants.growth import Budget, signature_of, stored_bytes
from onnxpass.rewrite.full_rewriter import FullRewriter


class _Argument(NamedTuple):
    """An operand of a call, in the main graph or in the body `root`."""

    call: ir.Node
    position: int
    root: ir.Graph

    @property
    def value(self) -> ir.Value | None:
        return self.call.inputs[self.position] if self.position < len(self.call.inputs) else None


class Boundaries:
    """One round's folds across boundaries. `skip` is told of each node that stays, and why."""

    def __init__(
        self,
        rewriter: FullRewriter,
        budget: Budget,
        name_after: Callable[[ir.Value, ir.Node], str],
        skip: Callable[[ir.Node, str], None],
    ) -> None:
        self._rewriter, self._budget, self._name_after, self._skip = rewriter, budget, name_after, skip
        model = rewriter.model
        self._owners = {value: (f, at) for f in model.functions.values() for at, value in enumerate(f.inputs)}
        self._calls: dict[ir.Function, list[tuple[ir.Node, ir.Graph]]] = {}
        for root in root_graphs(model):
            for node in nested_nodes(root):
                if (function := model.functions.get(node.op_identifier())) is not None:
                    self._calls.setdefault(function, []).append((node, root))

    def fold(self) -> int:
        count = 0
        for function in callees_first(self._rewriter.model):
            for weight in function.inputs if function in self._calls else ():
                while (readers := self._readers(function, weight)) and self._fold(function, weight, readers):
                    count += 1
        self._rewriter.finish()
        return count

    def _readers(self, function: ir.Function, weight: ir.Value) -> list[ir.Node]:
        self._rewriter.enter(function.graph)
        is_understood = all(
            node.op_type in (*VIEWS, "Transpose") and self._rewriter.understands(node)
            for node, _ in uses_of(weight)
        )
        return _rearranging_readers(weight) if is_understood else []

    def _fold(self, function: ir.Function, weight: ir.Value, readers: list[ir.Node]) -> bool:
        if (traced := self._trace(weight)) is None:
            return False
        formals, arguments = traced
        try:
            if any(is_pinned(self._owners[formal][0]) for formal in formals):
                raise SkippedError("the function is pinned")
            tensors = self._evaluate(function, readers[0], arguments)
        except SkippedError as reason:
            self._skip(readers[0], str(reason))
            return False
        stored: dict[ir.Value, ir.Value] = {}
        for argument in arguments:
            old = known(argument.value)
            self._rewriter.enter(argument.root)
            if old not in stored:
                name = self._name_after(old, readers[0])
                stored[old] = self._rewriter.before(argument.call).constant(tensors[old], name=name)
            self._rewriter.rewiring.set_input(argument.call, argument.position, stored[old])
            self._rewriter.pruner.release([old])
        for formal in formals:
            self._rewriter.enter(self._owners[formal][0].graph)
            formal.name = self._rewriter.fresh_name(self._name_after(formal, readers[0]))
            generalize(formal, list(stored.values()))
        self._rewriter.enter(function.graph)
        for reader in readers:
            self._rewriter.before(reader).replace(reader, [weight])
        return True

    def _trace(self, weight: ir.Value) -> tuple[list[ir.Value], list[_Argument]] | None:
        """The inputs through which a weight is handed down, and the constants passed at the top."""
        formals, constants, passed = {weight: None}, [], set()
        pending = [weight]
        for formal in pending:
            function, position = self._owners[formal]
            for call, root in self._calls.get(function, ()):
                argument = _Argument(call, position, root)
                passed.add((call, position))
                if (value := argument.value) is not None and self._is_constant(value, root):
                    constants.append(argument)
                elif value not in self._owners or self._owners[value][0] not in self._calls:
                    return None
                elif value not in formals:
                    formals[value] = None
                    pending.append(value)
        only_handed_down = all(
            not formal.is_graph_output() and all(use in passed for use in uses_of(formal))
            for formal in pending[1:]
        )
        return (pending, constants) if only_handed_down else None

    def _is_constant(self, value: ir.Value, root: ir.Graph) -> bool:
        """An initializer of a subgraph in a body does not count: nothing can be stored beside it."""
        is_placed = root is self._rewriter.model.graph or value.producer() is not None
        return is_placed and constant_value(value) is not None

    def _evaluate(
        self, function: ir.Function, node: ir.Node, arguments: list[_Argument]
    ) -> dict[ir.Value, ir.TensorProtocol]:
        template = self._rewriter.inference.operation(node, opset_of(function.graph))
        passed = {(argument.call, argument.position) for argument in arguments}
        plans, growth = {}, 0
        for value in dict.fromkeys(known(argument.value) for argument in arguments):
            source = Fact.of_tensor(known(constant_value(value)))
            op = template._replace(operands=[source, *template.operands[1:]])
            plans[value] = (op, infer_operation(op))
            check_operation(*plans[value])
            is_freed = not value.is_graph_output() and all(use in passed for use in uses_of(value))
            growth += (source.nbytes or 0) - (stored_bytes(source) if is_freed else 0)
        self._budget.check(growth)
        tensors = {value: evaluate(*plan)[0] for value, plan in plans.items()}
        self._budget.spend(growth)
        return tensors


def _rearranging_readers(weight: ir.Value) -> list[ir.Node]:
    """The weight's readers, if they all rearrange it alike."""
    readers = [node for node, _ in uses_of(weight)]
    if weight.is_graph_output():
        return []
    signatures = set(map(signature_of, readers))
    is_inside = not any(node.outputs[0].is_graph_output() for node in readers)
    return readers if len(signatures) == 1 and None not in signatures and is_inside else []
