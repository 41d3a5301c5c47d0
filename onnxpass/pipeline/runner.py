"""Running passes in order, with hooks around each."""

import contextlib
import dataclasses
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import TypeAlias

import onnx_ir as ir

from onnxpass.errors import InputError, OnnxPassError, PassError, explain
from onnxpass.framework.adapters import as_pass_class
from onnxpass.framework.base import Report, Result, declared_goal, traits_of
from onnxpass.framework.options import Option, reader_for
from onnxpass.framework.rollback import MODEL_FIELDS
from onnxpass.framework.traits import Goal, aiming
from onnxpass.graph.walking import count_nodes
from onnxpass.pipeline.building import build_pass, read_arguments, register
from onnxpass.pipeline.text import Invocation, PipelineText

MAX_ROUNDS = 1000
_REPEAT_OPTIONS = {"max": Option("max", reader_for(int), 10, "the most rounds")}

_Item: TypeAlias = "str | PipelineText | ir.passes.PassBase | Iterable[_Item] | object"


@dataclasses.dataclass(frozen=True)
class PassRun:
    """One run of one pass. Nodes are counted as stored: a function's body counts once."""

    name: str
    text: str
    seconds: float
    nodes_before: int
    nodes_after: int
    modified: bool
    report: Report


@dataclasses.dataclass(frozen=True, kw_only=True)
class PipelineReport(Report):
    steps: tuple[PassRun, ...]


class Hook:
    """Watches a pipeline run. It may raise to stop the run."""

    def prepare(self, step: ir.passes.PassBase, model: ir.Model) -> ir.passes.PassBase:
        """Return the pass to run in place of this one."""
        return step

    def before(self, name: str, text: str) -> None:
        """Called when a pass is about to run."""

    def after(self, step: PassRun, model: ir.Model, goal: Goal) -> None:
        """Called when a pass with this goal has run."""


class Pipeline(ir.passes.InPlacePass):
    """Passes that run in order. `str(pipeline)` is text that parses back to the same pipeline.

    Calling it on a model changes the model in place, and returns a result whose report has each pass's
    `steps`. A pass that fails is undone, and raises `PassError` or `InputError`.

    Args:
        passes: Passes, pipeline text, pass classes, rules of ours or of onnxscript, or lists of those.
        repeat: Run them all again while any changes the model, at most this many times in all.

    Raises:
        InputError: The text does not parse, an item is no pass, or `repeat` is out of range.

    Example:
        model = onnxpass.load("model.onnx")
        onnxpass.Pipeline("to-functions{auto}", onnxpass.passes.Optimize())(model)
    """

    def __init__(self, *passes: _Item, repeat: int = 1) -> None:
        self.repeat = repeat
        # The texts are made now, so that printing registers nothing, and ignores a pass's later state.
        self._texts: list[str] = []
        self.passes = tuple(map(self._enlist, _flatten(passes)))
        inner_rounds = max((step._rounds for step in self.passes if isinstance(step, Pipeline)), default=1)
        self._rounds: int = repeat * inner_rounds
        if not 1 <= self._rounds <= MAX_ROUNDS:
            raise InputError(
                f"a pass may repeat from 1 to {MAX_ROUNDS} times, not {self._rounds}; change the bound"
            )

    def _enlist(self, step: ir.passes.PassBase) -> ir.passes.PassBase:
        self._texts.append(str(step) if isinstance(step, Pipeline) else register(step)[1])
        return step

    def __str__(self) -> str:
        text = ",".join(self._texts)
        return text if self.repeat == 1 else f"repeat{{max={self.repeat}}}({text})"

    def __repr__(self) -> str:
        return f"Pipeline({str(self)!r})"

    def declared_goal(self) -> Goal:
        return Goal.of_all(map(declared_goal, self.passes))

    def call(self, model: ir.Model) -> Result[PipelineReport]:
        return run(self, model)


def run(pipeline: Pipeline, model: ir.Model, hooks: Sequence[Hook] = ()) -> Result[PipelineReport]:
    """Run the pipeline on the model in place, calling the hooks around each pass."""
    with aiming(model, pipeline.declared_goal()):
        return _run_rounds(pipeline, model, hooks)


def _run_rounds(pipeline: Pipeline, model: ir.Model, hooks: Sequence[Hook]) -> Result[PipelineReport]:
    steps: list[PassRun] = []
    warnings: list[str] = []
    for _ in range(pipeline.repeat):
        start = len(steps)
        for step in pipeline.passes:
            if isinstance(step, Pipeline):
                inner = _run_rounds(step, model, hooks).report
                steps += inner.steps
                warnings += inner.warnings
            else:
                steps.append(_run_pass(step, model, hooks))
        if not any(step.modified for step in steps[start:]):
            break
    else:
        if pipeline.repeat > 1:
            warnings.append(f"{pipeline} was still changing the model when it reached its bound")
    report = PipelineReport(steps=tuple(steps), warnings=tuple(warnings))
    return Result(model, any(step.modified for step in steps), report)


def _run_pass(step: ir.passes.PassBase, model: ir.Model, hooks: Sequence[Hook]) -> PassRun:
    for hook in hooks:
        step = hook.prepare(step, model)
    name, text = register(step)
    goal = declared_goal(step)
    for hook in hooks:
        hook.before(name, text)
    nodes_before = count_nodes(model)
    start = time.perf_counter()
    try:
        with _guard(step, goal, model) as warnings:
            result = step(model)
            if result.model is not model:
                _take_over(model, result.model)
    except OnnxPassError as error:
        raise type(error)(f"{name}: {error}") from error
    except (Exception, SystemExit) as error:
        is_frozen = isinstance(error, dataclasses.FrozenInstanceError)
        hint = "; a Pass is frozen, so keep state in local variables" if is_frozen else ""
        raise PassError(f"pass {name} failed: {explain(error)}{hint}") from error
    report = result.report if isinstance(result, Result) else Report()
    report = dataclasses.replace(report, warnings=(*report.warnings, *warnings)) if warnings else report
    if isinstance(result, Result) and result.replay is not None:
        text = register(result.replay)[1]
        # What the pass has chosen may lose more than its options alone do.
        goal = dataclasses.replace(goal, loss=max(goal.loss, declared_goal(result.replay).loss))
    seconds = time.perf_counter() - start
    record = PassRun(name, text, seconds, nodes_before, count_nodes(model), bool(result.modified), report)
    for hook in hooks:
        hook.after(record, model, goal)
    return record


def _guard(
    step: ir.passes.PassBase, goal: Goal, model: ir.Model
) -> contextlib.AbstractContextManager[list[str]]:
    """Return the context that checks and repairs the model after a user's pass.

    Built-in passes are checked by their tests, and pay neither for this nor for its imports.
    """
    if traits_of(step).built_in and not goal.runs_users_code:
        return contextlib.nullcontext([])
    from onnxpass.pipeline.guarantees import guaranteed

    return guaranteed(model)


def _take_over(model: ir.Model, new: ir.Model) -> None:
    """Move a functional pass's result into the caller's model, so that a pipeline always works in place."""
    for field in MODEL_FIELDS:
        setattr(model, field, getattr(new, field))
    model.device_configurations = new.device_configurations
    functions, metadata = dict(new.functions), dict(new.metadata_props)
    model.functions.clear()
    model.functions.update(functions)
    model.metadata_props.clear()
    model.metadata_props.update(metadata)


def _flatten(items: Iterable[_Item]) -> Iterator[ir.passes.PassBase]:
    """Turn everything that `Pipeline` takes into passes. Only a group that repeats stays a `Pipeline`."""
    for item in items:
        if isinstance(item, str | PipelineText):
            source = PipelineText(item) if isinstance(item, str) else item
            yield from _flatten(_build(invocation, source) for invocation in source.parse())
        elif isinstance(item, Pipeline):
            yield from item.passes if item.repeat == 1 else (item,)
        elif isinstance(item, ir.passes.Sequential):
            rounds = item.steps if isinstance(item, ir.passes.PassManager) else 1
            yield from _flatten([Pipeline(item.passes, repeat=rounds)])
        elif isinstance(item, ir.passes.PassBase):
            yield item
        elif isinstance(item, list | tuple | Iterator):
            yield from _flatten(item)
        else:
            yield from _flatten([as_pass_class(item)()])


def _build(invocation: Invocation, source: PipelineText) -> ir.passes.PassBase:
    if invocation.name.lower() != "repeat":
        return build_pass(invocation, source)
    if invocation.group is None:
        raise source.error(invocation.position, "repeat needs passes in parentheses: repeat{max=10}(a, b)")
    rounds = read_arguments(invocation, _REPEAT_OPTIONS, source).get("max", _REPEAT_OPTIONS["max"].default)
    assert isinstance(rounds, int)
    return Pipeline([_build(inner, source) for inner in invocation.group], repeat=rounds)
