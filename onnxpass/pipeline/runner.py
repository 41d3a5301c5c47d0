"""Running passes in order, with hooks around each."""

import dataclasses
import re
import time
import traceback
from collections.abc import Iterable, Iterator, Sequence
from typing import TypeAlias

import onnx_ir as ir

from onnxpass.analysis.graphs import all_graphs, count_nodes, nested_nodes, root_graphs, sorted_nodes
from onnxpass.errors import InputError, OnnxPassError, PassError, one_line
from onnxpass.framework.adapters import as_pass_class
from onnxpass.framework.base import Report, Result
from onnxpass.framework.options import Option, reader_for
from onnxpass.pipeline import registry
from onnxpass.pipeline.building import build_pass, read_arguments, text_of
from onnxpass.pipeline.text import Invocation, Source

MAX_ROUNDS = 1000
_REPEAT_OPTIONS = {"max": Option("max", reader_for(int), 10, "the most rounds")}

_Item: TypeAlias = "str | Source | ir.passes.PassBase | Iterable[_Item] | object"


@dataclasses.dataclass(frozen=True)
class Step:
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
    steps: tuple[Step, ...]


class Hook:
    """Watches a pipeline run. It may raise to stop the run."""

    def before(self, name: str, text: str) -> None:
        """A pass is about to run."""

    def after(self, step: Step, model: ir.Model) -> None:
        """A pass has run."""


class Pipeline(ir.passes.InPlacePass):
    """Passes that run in order. `str(pipeline)` is text that parses back to the same pipeline.

    Args:
        passes: Passes, pipeline text, pass classes, onnxscript rewrite rules, or lists of those.
        repeat: Run them all again while any changes the model, at most this many times in all.
    """

    def __init__(self, *passes: _Item, repeat: int = 1) -> None:
        self.repeat = repeat
        self.passes = tuple(_flatten(passes))
        inner_rounds = max((step._rounds for step in self.passes if isinstance(step, Pipeline)), default=1)
        self._rounds: int = repeat * inner_rounds
        if not 1 <= self._rounds <= MAX_ROUNDS:
            raise InputError(
                f"a pass may repeat from 1 to {MAX_ROUNDS} times, not {self._rounds}; change the bound"
            )

    def __str__(self) -> str:
        text = ",".join(str(step) if isinstance(step, Pipeline) else text_of(step) for step in self.passes)
        return text if self.repeat == 1 else f"repeat{{max={self.repeat}}}({text})"

    def __repr__(self) -> str:
        return f"Pipeline({str(self)!r})"

    def call(self, model: ir.Model) -> Result[PipelineReport]:
        return run(self, model)


def run(pipeline: Pipeline, model: ir.Model, hooks: Sequence[Hook] = ()) -> Result[PipelineReport]:
    steps: list[Step] = []
    warnings: list[str] = []
    for _ in range(pipeline.repeat):
        start = len(steps)
        for step in pipeline.passes:
            if isinstance(step, Pipeline):
                inner = run(step, model, hooks).report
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


def _run_pass(step: ir.passes.PassBase, model: ir.Model, hooks: Sequence[Hook]) -> Step:
    name, text = registry.name_of(type(step)), text_of(step)
    for hook in hooks:
        hook.before(name, text)
    nodes_before, start = count_nodes(model), time.perf_counter()
    try:
        result = step(model)
        if result.model is not model:
            _take_over(model, result.model)
        if registry.origin(name) != "onnxpass":
            _tidy(model)
    except OnnxPassError as error:
        raise type(error)(f"{name}: {error}") from error
    except (Exception, SystemExit) as error:
        raise PassError(f"pass {name} failed: {_explain(error)}") from error
    report = result.report if isinstance(result, Result) else Report()
    seconds = time.perf_counter() - start
    record = Step(name, text, seconds, nodes_before, count_nodes(model), bool(result.modified), report)
    for hook in hooks:
        hook.after(record, model)
    return record


def _take_over(model: ir.Model, new: ir.Model) -> None:
    """Move a functional pass's result into the caller's model, so that a pipeline always works in place."""
    for field in (
        "graph",
        "ir_version",
        "producer_name",
        "producer_version",
        "domain",
        "model_version",
        "doc_string",
    ):
        setattr(model, field, getattr(new, field))
    model.device_configurations = new.device_configurations
    functions, metadata = dict(new.functions), dict(new.metadata_props)
    model.functions.clear()
    model.functions.update(functions)
    model.metadata_props.clear()
    model.metadata_props.update(metadata)


def _tidy(model: ir.Model) -> None:
    """Spare a pass's author the order of nodes, unique names and opset imports, and catch a dangling read."""
    from onnx_ir.passes.common import NameFixPass

    for graph in list(all_graphs(model)):
        try:
            graph.extend(sorted_nodes(graph))
        except InputError:
            raise PassError(
                "it left a cycle in the graph; do not replace the uses inside the new nodes"
            ) from None
        for value in (*graph.outputs, *(value for node in graph for value in node.inputs)):
            maker = None if value is None else value.producer()
            if value is not None and (value.graph if maker is None else maker.graph) is None:
                raise PassError(f"it left {value.name!r} in use but in no graph; add its node or initializer")
    for root in root_graphs(model):
        for domain in sorted({node.domain for node in nested_nodes(root)} - {""}):
            version = model.opset_imports.setdefault(domain, root.opset_imports.get(domain, 1))
            root.opset_imports.setdefault(domain, version)
    NameFixPass()(model)


def _explain(error: BaseException) -> str:
    frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames[1:] if not re.search("site-packages|^<", frame.filename)] or frames
    text = f"{type(error).__name__}: {one_line(error)} ({own[-1].filename}:{own[-1].lineno})"
    is_frozen = isinstance(error, dataclasses.FrozenInstanceError)
    return f"{text}; a Pass is frozen, so keep state in local variables" if is_frozen else text


def _flatten(items: Iterable[_Item]) -> Iterator[ir.passes.PassBase]:
    for item in items:
        if isinstance(item, str | Source):
            source = Source(item) if isinstance(item, str) else item
            yield from _flatten(_build(invocation, source) for invocation in source.parse())
        elif isinstance(item, Pipeline):
            yield from item.passes if item.repeat == 1 else (item,)
        elif isinstance(item, ir.passes.Sequential):
            rounds = item.steps if isinstance(item, ir.passes.PassManager) else 1
            yield from _flatten([Pipeline(item.passes, repeat=rounds)])
        elif isinstance(item, ir.passes.PassBase):
            registry.name_of(type(item))  # From here on, text can name it.
            yield item
        elif isinstance(item, list | tuple | Iterator):
            yield from _flatten(item)
        else:
            yield from _flatten([as_pass_class(item)()])


def _build(invocation: Invocation, source: Source) -> ir.passes.PassBase:
    if invocation.name.lower() != "repeat":
        return build_pass(invocation, source)
    if invocation.group is None:
        raise source.error(invocation.position, "repeat needs passes in parentheses: repeat{max=10}(a, b)")
    rounds = read_arguments(invocation, _REPEAT_OPTIONS, source).get("max", _REPEAT_OPTIONS["max"].default)
    assert isinstance(rounds, int)
    return Pipeline([_build(inner, source) for inner in invocation.group], repeat=rounds)
