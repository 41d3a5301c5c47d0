"""The `optimize` pass, which runs the steps of the small passes together on one worklist."""

import dataclasses
from typing import Annotated, Any

import onnx_ir as ir

from onnxpass.errors import InputError
from onnxpass.framework.base import Pass, Result
from onnxpass.framework.options import Reader, read_list
from onnxpass.framework.traits import Goal, goal_of
from onnxpass.passes.fold_constants import DEFAULT_MAX_GROWTH, FoldReport, MaxGrowth, run_with_folding
from onnxpass.passes.fuse_chains import Chains
from onnxpass.passes.fuse_convolutions import Convolutions
from onnxpass.passes.infer_shapes import Annotate
from onnxpass.passes.merge_duplicates import Duplicates
from onnxpass.passes.remove_dead_code import DeadCode
from onnxpass.passes.remove_no_ops import NoOps
from onnxpass.rewrite.rules import UserRule


def _read_rules(value: Any) -> tuple[UserRule, ...]:
    rules = (value,) if isinstance(value, UserRule) else tuple(read_list(value))
    if wrong := [rule for rule in rules if not isinstance(rule, UserRule)]:
        raise InputError(
            f"{wrong[0]!r} is no rule; decorate a function with @rewrite.rule, and --load its file"
        )
    return rules


class Optimize(Pass, built_in=True, is_optimizer=True):
    """Fold constants and simplify the graph, keeping its functions and module scopes.

    It repeats `remove-dead-code`, `remove-no-ops`, `fold-constants`, your rules, `fuse-chains`,
    `fuse-convolutions` and `merge-duplicates` until nothing changes, and ends with `infer-shapes`.

    Example:
        report = passes.Optimize()(model).report
        print(report.nodes_before, report.nodes_after)
    """

    exact: Annotated[bool, "leave out the fusions into convolutions, which change rounding"] = False
    max_growth: MaxGrowth = DEFAULT_MAX_GROWTH
    rules: Annotated[
        Any, Reader("list of rules", _read_rules, takes_objects=True), "your own, from onnxpass.rewrite.rule"
    ] = ()

    def declared_goal(self) -> Goal:
        return Goal(runs_users_code=bool(self.rules))

    def call(self, model: ir.Model) -> Result[FoldReport]:
        rounding = [] if self.exact else [Convolutions()]
        after = [*(rule.step() for rule in self.rules), Chains(), *rounding, Duplicates(), Annotate()]
        result = run_with_folding(model, self.max_growth, before=[DeadCode(), NoOps()], after=after)
        if self.rules:  # Only a user's rule can make an op from a newer opset.
            from onnxpass.opsets.conversion import raise_to_fit
            from onnxpass.targets.registry import consumer_of

            raised = raise_to_fit(model, goal_of(model).opset, consumer_of(model))
            warnings = (*result.report.warnings, *raised)
            result.report = dataclasses.replace(result.report, warnings=warnings)
        return result
