"""The `rule` decorator, and the driver's steps that apply a user's rule to nodes or to modules."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import onnx_ir as ir

from onnxpass.errors import InputError, PassError
from onnxpass.framework.base import Pass
from onnxpass.framework.options import read_selectors
from onnxpass.framework.traits import canonical
from onnxpass.graph.scopes import set_scope
from onnxpass.graph.walking import sorted_nodes
from onnxpass.modules.selectors import selected_modules
from onnxpass.modules.tree import Module, module_tree
from onnxpass.ops.traits import is_standard_op
from onnxpass.rewrite.driver import RewriteStep, RuleStep, attempt, run_steps
from onnxpass.rewrite.full_rewriter import FullRewriter
from onnxpass.rewrite.rewriter import Rewriter

RuleFunction = Callable[[Rewriter, Any], object]


@dataclasses.dataclass(frozen=True, eq=False)
class UserRule:
    """A user's function, with the ops or the modules that it applies to."""

    name: str
    function: RuleFunction
    op_types: tuple[str, ...]
    modules: tuple[str, ...]

    @functools.cached_property
    def as_pass_class(self) -> type[Pass]:
        """A pass that runs only this rule."""
        body = {
            "call": lambda _, model: run_steps(model, [self.step()]),
            "__doc__": self.function.__doc__ or "A rule.",
        }
        return type(self.name, (Pass,), body | {"__module__": __name__})

    def step(self) -> RewriteStep:
        step = _ModuleStep(self) if self.modules else _NodeStep(self)
        step.name = canonical(self.name)
        return step


def rule(*op_types: str, modules: str | type | None = None) -> Callable[[RuleFunction], UserRule]:
    """Make a rule of `function(rewriter, node)`, or of `function(rewriter, module)`.

    The function returns whether it changed the model. It runs in a `Pipeline` or in `Optimize(rules=...)`.

    Args:
        op_types: The ops whose nodes it is offered, until it changes none: `"Relu"`, `"com.example.Swish"`.
        modules: Selectors, in place of ops. It is offered each call of these modules once, and a shared body
            once for all its calls, which must all be selected.

    Raises:
        InputError: Both or neither are given, or an op without a domain is no standard op.

    Example:
        @rule("Neg")
        def double_negation(rewriter, node):
            inner = rewriter.made_by(node.inputs[0], "Neg")
            return inner is not None and rewriter.replace(node, inner.inputs)
    """
    if bool(op_types) == bool(modules) or not all(isinstance(op, str) for op in op_types):
        raise InputError('a rule takes ops or modules: @rule("Relu") or @rule(modules="RMSNorm")')
    for op in op_types:
        if "." not in op and not is_standard_op("", op):
            raise InputError(
                f"{op!r} is no standard op; give another op with its domain, as in com.example.{op}"
            )
    return lambda function: UserRule(function.__name__, function, op_types, read_selectors(modules or ()))


class _NodeStep(RuleStep):
    def __init__(self, user_rule: UserRule) -> None:
        self._function = user_rule.function
        self.rules = dict.fromkeys(user_rule.op_types, (self._apply,))

    def _apply(self, rewriter: FullRewriter, node: ir.Node) -> bool:
        """Call the rule. One that has replaced its node has applied, even if it forgets to return True."""
        return bool(self._function(Rewriter(rewriter), node)) or node in rewriter.pruner.removed


class _ModuleStep(RewriteStep):
    def __init__(self, user_rule: UserRule) -> None:
        self._rule = user_rule
        self._is_done = False

    def end_round(self, rewriter: FullRewriter) -> int:
        """Apply the rule to each selected module, in the first round only.

        The new nodes keep the module's scope, so a later round would match them again.
        """
        if self._is_done:
            return 0
        self._is_done = True
        found = selected_modules(rewriter.model, self._rule.modules)
        calls = {call.region.nodes[-1]: call for module in found for call in module.calls}
        others = _other_owners(rewriter.model, found)
        applied = [last for last, call in calls.items() if self._apply(rewriter, call)]
        if (last := next(filter(others.__contains__, applied), None)) is not None:
            raise PassError(
                f"{calls[last].path} shares its body with {others[last]}, which the rule would change too; "
                "select both, or run the rule before to-functions or after inline-functions"
            )
        rewriter.finish()
        # New nodes stand before the module's last node, and a result may be read earlier than that.
        for graph in {call.region.graph for call in calls.values()}:
            graph.extend(sorted_nodes(graph))
        return len(applied)

    def _apply(self, rewriter: FullRewriter, module: Module) -> bool:
        last: ir.Node = module.region.nodes[-1]
        removed = rewriter.pruner.removed
        with rewriter.at(last):
            rewriter.added.clear()
            is_applied = attempt(rewriter, lambda: self._rule.function(Rewriter(rewriter), module))
            made = [node for node in rewriter.added if node not in removed]
            for node in made:
                set_scope(node, module.region.scope)
        return is_applied or last in removed or bool(made)


def _other_owners(model: ir.Model, selected: list[Module]) -> dict[ir.Node, str]:
    """Map each node that also runs outside the selected modules to the path of such a module."""
    if not model.functions:
        return {}
    inside = {inner.path for module in selected for inner in module.walk()}
    others = (module for module in module_tree(model).walk() if module.path not in inside)
    return {node: module.path for module in others for node in module.own_nodes}
