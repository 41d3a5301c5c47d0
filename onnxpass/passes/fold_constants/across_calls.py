"""Folding a Transpose or a view in a function's body into the constant that each call passes.

    F(x, w0)  F(h, w1)   with   F(x, w) { MatMul(x, Transpose(w)) }

becomes a body without the Transpose, whose calls pass the transposed `w0` and `w1`.
"""

from collections.abc import Callable
from typing import NamedTuple

import onnx_ir as ir

from onnxpass.graph.constants import constant_value
from onnxpass.graph.editing import generalize
from onnxpass.graph.inference import infer_operation, opset_of
from onnxpass.graph.ir_private import uses_of
from onnxpass.graph.walking import callees_first, is_pinned, nested_nodes, root_graphs
from onnxpass.ops.evaluation.evaluate import evaluate
from onnxpass.ops.evaluation.kernels.kernel import SkippedError
from onnxpass.ops.evaluation.limits import check_operation
from onnxpass.ops.shapes.facts import Fact, known
from onnxpass.ops.traits import VIEWS
from onnxpass.passes.fold_constants.growth import GrowthBudget, constant_bytes, rearrangement_key
from onnxpass.rewrite.full_rewriter import FullRewriter


class _CallOperand(NamedTuple):
    """An operand of a call. `root` is the main graph or the body in which the call stands."""

    call: ir.Node
    position: int
    root: ir.Graph

    @property
    def value(self) -> ir.Value | None:
        return self.call.inputs[self.position] if self.position < len(self.call.inputs) else None


class CallFolding:
    """Folds across function boundaries for one round. `skip` is told of each node that stays, and why."""

    def __init__(
        self,
        rewriter: FullRewriter,
        budget: GrowthBudget,
        name_after: Callable[[ir.Value, ir.Node], str],
        skip: Callable[[ir.Node, str], None],
    ) -> None:
        self._rewriter = rewriter
        self._budget = budget
        self._name_after = name_after
        self._skip = skip
        model = rewriter.model
        self._owners = {value: (f, at) for f in model.functions.values() for at, value in enumerate(f.inputs)}
        self._calls: dict[ir.Function, list[tuple[ir.Node, ir.Graph]]] = {}
        for root in root_graphs(model):
            for node in nested_nodes(root):
                if (function := model.functions.get(node.op_identifier())) is not None:
                    self._calls.setdefault(function, []).append((node, root))

    def fold(self) -> int:
        """Fold what can be folded into any function's arguments, and return the number of folds."""
        count = 0
        for function in callees_first(self._rewriter.model):
            for weight in function.inputs if function in self._calls else ():
                while self._fold(function, weight):
                    count += 1
        self._rewriter.finish()
        return count

    def _rearranging_consumers(self, weight: ir.Value) -> list[ir.Node]:
        """Return the weight's consumers, if they all rearrange it alike and none gives an output."""
        consumers = [node for node, _ in uses_of(weight)]
        if weight.is_graph_output() or not all(map(self._is_foldable, consumers)):
            return []
        keys = set(map(rearrangement_key, consumers))
        return consumers if len(keys) == 1 and None not in keys else []

    def _is_foldable(self, node: ir.Node) -> bool:
        is_understood = node.op_type in (*VIEWS, "Transpose") and self._rewriter.understands(node)
        return is_understood and not node.outputs[0].is_graph_output()

    def _fold(self, function: ir.Function, weight: ir.Value) -> bool:
        """Fold the consumers of one input of the function into its arguments, if that is possible."""
        self._rewriter.enter(function.graph)
        consumers = self._rearranging_consumers(weight)
        traced = self._trace(weight) if consumers else None
        if traced is None:
            return False
        formals, arguments = traced
        try:
            if any(is_pinned(self._owners[formal][0]) for formal in formals):
                raise SkippedError("the function is pinned")
            tensors = self._evaluate(function, consumers[0], arguments)
        except SkippedError as reason:
            self._skip(consumers[0], str(reason))
            return False
        stored: dict[ir.Value, ir.Value] = {}
        for argument in arguments:
            old = known(argument.value)
            self._rewriter.enter(argument.root)
            if old not in stored:
                name = self._name_after(old, consumers[0])
                stored[old] = self._rewriter.before(argument.call).constant(tensors[old], name=name)
            self._rewriter.rewiring.set_input(argument.call, argument.position, stored[old])
            self._rewriter.pruner.release([old])
        for formal in formals:
            self._rewriter.enter(self._owners[formal][0].graph)
            formal.name = self._rewriter.fresh_name(self._name_after(formal, consumers[0]))
            generalize(formal, list(stored.values()))
        self._rewriter.enter(function.graph)
        for consumer in consumers:
            self._rewriter.before(consumer).replace(consumer, [weight])
        return True

    def _trace(self, weight: ir.Value) -> tuple[list[ir.Value], list[_CallOperand]] | None:
        """Return the function inputs through which a weight is passed down, and the constants at the top.

        It is None if some call passes no constant, or an outer function has another use for the weight.
        """
        formals = {weight}
        pending = [weight]
        constants = []
        passed = set()
        for formal in pending:
            function, position = self._owners[formal]
            for call, root in self._calls.get(function, ()):
                argument = _CallOperand(call, position, root)
                passed.add((call, position))
                value = argument.value
                if value is not None and self._is_constant(value, root):
                    constants.append(argument)
                elif value not in self._owners or self._owners[value][0] not in self._calls:
                    return None
                elif value not in formals:
                    formals.add(value)
                    pending.append(value)
        only_handed_down = all(
            not formal.is_graph_output() and all(use in passed for use in uses_of(formal))
            for formal in pending[1:]
        )
        return (pending, constants) if only_handed_down else None

    def _is_constant(self, value: ir.Value, root: ir.Graph) -> bool:
        """Whether the value is a constant that can be replaced where it stands.

        An initializer of a subgraph in a body is not: nothing can be stored beside it.
        """
        is_placed = root is self._rewriter.model.graph or value.producer() is not None
        return is_placed and constant_value(value) is not None

    def _evaluate(
        self, function: ir.Function, node: ir.Node, arguments: list[_CallOperand]
    ) -> dict[ir.Value, ir.TensorProtocol]:
        """Apply the node to each argument's constant, and charge the budget for the growth."""
        template = self._rewriter.inference.operation(node, opset_of(function.graph))
        passed = {(argument.call, argument.position) for argument in arguments}
        operations = {}
        growth = 0
        for value in dict.fromkeys(known(argument.value) for argument in arguments):
            source = Fact.of_tensor(known(constant_value(value)))
            op = template._replace(operands=[source, *template.operands[1:]])
            operations[value] = (op, infer_operation(op))
            check_operation(*operations[value])
            is_freed = not value.is_graph_output() and all(use in passed for use in uses_of(value))
            growth += (source.nbytes or 0) - (constant_bytes(source) if is_freed else 0)
        self._budget.check(growth)
        tensors = {value: evaluate(*operation)[0] for value, operation in operations.items()}
        self._budget.spend(growth)
        return tensors
