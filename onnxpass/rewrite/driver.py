"""Running steps over a model until nothing changes."""

import dataclasses
from collections import Counter
from collections.abc import Sequence
from typing import Literal

import onnx_ir as ir

from onnxpass.analysis.graphs import (
    called_functions,
    callees_first,
    check_limits,
    count_nodes,
    describe,
    is_pinned,
    subgraphs,
)
from onnxpass.collector import collection_paused
from onnxpass.errors import OnnxPassError, PassError, one_line
from onnxpass.framework.base import Report, Result
from onnxpass.framework.rollback import restored_on_error
from onnxpass.rewrite.preparing import prepare
from onnxpass.rewrite.rewriter import Rewriter
from onnxpass.rewrite.steps import Step

_MAX_ROUNDS = 32


@dataclasses.dataclass(frozen=True, kw_only=True)
class RewriteReport(Report):
    """Nodes are counted in all graphs, each body once. `rewrites` counts the changes of each step."""

    nodes_before: int
    nodes_after: int
    rewrites: dict[str, int]


def run_steps(model: ir.Model, steps: Sequence[Step]) -> Result[RewriteReport]:
    """Run the steps to a fixed point. If one fails, the model is put back as it was."""
    check_limits(model)
    nodes_before, driver = count_nodes(model), _Driver(model, steps)
    with collection_paused(), restored_on_error(model):
        notes = prepare(model)
        try:
            is_settled = driver.run()
        except OnnxPassError:
            raise
        except Exception as error:
            raise PassError(f"{driver.position()}: {one_line(error)}; the model is unchanged") from error
    for value in model.graph.initializers.values():
        if value.const_value is not None:  # Only now, since a rollback would not undo it.
            value.const_value.name = value.name
    report = RewriteReport(
        nodes_before=nodes_before,
        nodes_after=count_nodes(model),
        rewrites={step.name: driver.counts[step.name] for step in steps if driver.counts[step.name]},
        notes=(*notes, *(note for step in steps for note in step.notes)),
        warnings=() if is_settled else (f"still changing after {_MAX_ROUNDS} rounds; run the pass again",),
    )
    return Result(model, bool(report.rewrites or notes), report)


def _drop_abandoned(model: ir.Model, called: set[ir.OperatorIdentifier]) -> None:
    """Remove the functions that have lost their last call."""
    while abandoned := called - called_functions(model):
        called = called - abandoned
        for identifier in abandoned:
            if not is_pinned(model.functions[identifier]):
                del model.functions[identifier]


class _Driver:
    def __init__(self, model: ir.Model, steps: Sequence[Step]) -> None:
        self.counts: Counter[str] = Counter()
        self._model, self._steps = model, steps
        self._step: Step | None = None
        self._node: ir.Node | None = None
        self._swept: set[ir.Graph] = set()

    def position(self) -> str:
        step = self._step.name if self._step else "infer-shapes"
        return f"step {step} failed" + (f" at {describe(self._node)}" if self._node else "")

    def run(self) -> bool:
        """Whether the model stopped changing."""
        for _ in range(_MAX_ROUNDS):
            changes, rewriter = self.counts.total(), Rewriter(self._model)
            self._round(rewriter)
            if self.counts.total() == changes:
                self._each_step(rewriter, "conclude")
                return True
        return False

    def _round(self, rewriter: Rewriter) -> None:
        called = called_functions(self._model)
        self._swept.clear()
        self._each_step(rewriter, "start_round")
        self._sweep(rewriter, self._model.graph)
        rewriter.finish()
        # Callers come first, so that a body is rewritten with what holds in all of its calls.
        for function in reversed(callees_first(self._model)):
            rewriter.inference.enter(function)
            rewriter.enter(function.graph)
            self._sweep(rewriter, function.graph)
            rewriter.finish()
        self._each_step(rewriter, "end_round")
        _drop_abandoned(self._model, called)

    def _each_step(self, rewriter: Rewriter, stage: Literal["start_round", "end_round", "conclude"]) -> None:
        for step in self._steps:
            self._step, self._node = step, None
            self.counts[step.name] += getattr(step, stage)(rewriter)

    def _sweep(self, rewriter: Rewriter, graph: ir.Graph) -> None:
        self._swept.add(graph)
        worklist = list(graph)[::-1]
        while worklist:
            node = worklist.pop()
            if node not in rewriter.removed and self._visit(rewriter, node):
                worklist.extend((node, *reversed(rewriter.added)))
                rewriter.added.clear()

    def _visit(self, rewriter: Rewriter, node: ir.Node) -> bool:
        for inner in subgraphs(node):
            if inner not in self._swept:  # Its node is visited again when it moves out of an If.
                self._sweep(rewriter, inner)
        self._step, self._node = None, node
        rewriter.inference.visit(node, rewriter.opset)
        for step in self._steps:
            self._step = step
            if step.rewrite(rewriter, node):
                self.counts[step.name] += 1
                return True
        return False
