"""Making a pass of a function or of an onnxscript rewrite rule."""

import dataclasses
import inspect
import sys
import typing
from collections.abc import Callable
from typing import Any

import onnx_ir as ir

from onnxpass.errors import InputError
from onnxpass.framework.base import Pass, Report, Result


@dataclasses.dataclass(frozen=True, kw_only=True)
class RuleReport(Report):
    rewrites: int


def as_pass(function: Callable[..., object]) -> type[Pass]:
    """Turn `function(model, option=default, ...)` into a pass class with those options.

    The function changes the model in place and returns whether it did; returning nothing counts as yes.

    Example:
        @as_pass
        def sign(model, author: str = "me"):
            model.metadata_props["author"] = author

        sign(author="Team")(model)
    """
    after_the_model = list(inspect.signature(function).parameters.values())[1:]
    parameters = [p for p in after_the_model if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    hints = typing.get_type_hints(function, include_extras=True)
    defaults = {p.name: p.default for p in parameters if p.default is not p.empty}

    def call(self: Pass, model: ir.Model) -> ir.passes.PassResult:
        outcome = function(model, **{p.name: getattr(self, p.name) for p in parameters})
        if isinstance(outcome, ir.passes.PassResult):
            return outcome
        if isinstance(outcome, ir.Model):
            return ir.passes.PassResult(outcome, True)
        return ir.passes.PassResult(model, outcome is None or bool(outcome))

    fields = {p.name: hints.get(p.name, type(defaults.get(p.name, ""))) for p in parameters}
    body = {
        "__annotations__": {"_": dataclasses.KW_ONLY, **fields},
        "__doc__": function.__doc__,
        "__module__": function.__module__,
        "call": call,
        **{name: dataclasses.field(default_factory=lambda v=value: v) for name, value in defaults.items()},  # type: ignore[misc]
    }
    return type(function.__name__, (Pass,), body)


def as_pass_class(item: object, name: str | None = None) -> type[ir.passes.PassBase]:
    """Return the pass class for a pass class, a rule of ours, or an onnxscript rewrite rule."""
    if isinstance(item, type) and issubclass(item, ir.passes.PassBase):
        return item
    if is_rewrite_rule(item):
        return _rule_pass(item, name)
    if hasattr(item, "as_pass_class"):
        made: type[Pass] = item.as_pass_class
        return made
    raise InputError(
        f"{item!r} is not a pass; give a Pass, a function decorated with @passes.as_pass, or a rewrite rule"
    )


def is_rewrite_rule(item: object) -> bool:
    """Whether the item is an onnxscript rewrite rule, a set of them, or a class of one."""
    # Whoever made a rule has imported onnxscript. Nobody else should wait for it.
    rewriter = sys.modules.get("onnxscript.rewriter")
    if rewriter is None:
        return False
    if isinstance(item, type):
        return issubclass(item, rewriter.RewriteRuleClassBase) and not inspect.isabstract(item)
    return isinstance(item, rewriter.RewriteRule | rewriter.RewriteRuleSet)


def is_script_function(item: object) -> bool:
    """Whether the item is a function written with `@onnxscript.script`."""
    return "onnxscript" in sys.modules and isinstance(item, sys.modules["onnxscript"].OnnxFunction)


def _rule_pass(rule: Any, name: str | None) -> type[Pass]:
    from onnxscript import rewriter

    summary = None
    if isinstance(rule, type):
        summary = rule.__doc__
        rule = rule.rule()  # type: ignore[attr-defined]
    rules = rule if isinstance(rule, rewriter.RewriteRuleSet) else rewriter.RewriteRuleSet([rule])

    def call(self: Pass, model: ir.Model) -> Result[RuleReport]:
        count = rules.apply_to_model(model)
        return Result(model, count > 0, RuleReport(rewrites=count))

    body = {"call": call, "__doc__": summary or "An onnxscript rewrite rule.", "__module__": __name__}
    return type(name or getattr(rule, "name", None) or "rewrite", (Pass,), body)
