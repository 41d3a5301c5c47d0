"""The driver: running steps over a model, on a worklist, until nothing changes.

A round visits each node once, after its producers. It infers the node's facts and offers the node to each
step. A node that a step changes or makes goes back on the worklist, and a node without consumers is removed
at once. Rounds repeat until one changes nothing, which takes two or three whatever the model's size.
"""

import contextlib
import dataclasses
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Literal

import onnx_ir as ir

from onnxpass.errors import OnnxPassError, PassError, explain
from onnxpass.framework.base import Report, Result
from onnxpass.graph.calls import referenced_names
from onnxpass.graph.dead_code import remove_uncalled
from onnxpass.graph.values import is_needed
from onnxpass.graph.walking import (
    called_functions,
    callees_first,
    check_limits,
    count_nodes,
    describe,
    is_pinned,
    subgraphs,
)
from onnxpass.ops.shapes.facts import UnknownError
from onnxpass.rewrite.full_rewriter import FullRewriter
from onnxpass.rewrite.functions.signatures import drop_attributes, drop_inputs
from onnxpass.rewrite.preparing import prepare
from onnxpass.rewrite.sliced_axes import name_sliced_axes

Rule = Callable[[FullRewriter, ir.Node], bool]

_MAX_ROUNDS = 32
# A sweep that makes more changes than this for each operand and result will never end.
_MAX_CHANGES = 100


@dataclasses.dataclass(frozen=True, kw_only=True)
class RewriteReport(Report):
    """Nodes are counted in all graphs, each body once. `rewrites` counts the changes of each step."""

    nodes_before: int
    nodes_after: int
    rewrites: dict[str, int]


class RewriteStep:
    """One kind of rewrite, which the driver calls at each stage of a round.

    An instance serves one run. Each method returns how much it changed.
    """

    name: str
    notes: tuple[str, ...] = ()

    def start_round(self, rewriter: FullRewriter) -> int:
        return 0

    def rewrite(self, rewriter: FullRewriter, node: ir.Node) -> bool:
        """Try to rewrite one node, whose facts are known by now."""
        return False

    def end_round(self, rewriter: FullRewriter) -> int:
        return 0

    def conclude(self, rewriter: FullRewriter) -> int:
        """Called after a round that changed nothing, when the facts describe the final model."""
        return 0


class RuleStep(RewriteStep):
    """A step that tries the `rules` for a node's op in order. A custom op's key is `domain.Name`."""

    rules: Mapping[str, tuple[Rule, ...]]

    def rewrite(self, rewriter: FullRewriter, node: ir.Node) -> bool:
        domain = node.domain
        rules = self.rules.get(f"{domain}.{node.op_type}" if domain else node.op_type)
        if not rules or not (domain or rewriter.understands(node)):
            return False
        for rule in rules:  # noqa: SIM110 (A generator costs more than most rules do.)
            if attempt(rewriter, rule, rewriter, node):
                return True
        return False


def attempt(rewriter: FullRewriter, work: Callable[..., object], *arguments: object) -> bool:
    """Call a rule, and return whether it applied. New nodes that nothing consumes are removed again.

    A rule that raises `UnknownError` has not applied.
    """
    start = len(rewriter.added)
    try:
        is_applied = bool(work(*arguments))
    except UnknownError:
        is_applied = False
    if len(rewriter.added) == start:
        return is_applied
    for node in reversed(rewriter.added[start:]):
        if node not in rewriter.pruner.removed and not any(map(is_needed, node.outputs)):
            rewriter.pruner.remove(node)
    return is_applied


def run_steps(
    model: ir.Model, steps: Sequence[RewriteStep], *, rounds: int = _MAX_ROUNDS
) -> Result[RewriteReport]:
    """Run the steps to a fixed point. Call it inside a pass, which undoes the changes if a step fails."""
    check_limits(model)
    nodes_before = count_nodes(model)
    notes = prepare(model)
    driver = _Driver(model, steps)
    try:
        is_settled = driver.run(rounds)
    except OnnxPassError:
        raise
    except Exception as error:  # A bug in a rule, perhaps a user's. The message says where.
        raise PassError(f"{driver.position()}: {explain(error)}; the model is unchanged") from error
    report = RewriteReport(
        nodes_before=nodes_before,
        nodes_after=count_nodes(model),
        rewrites={step.name: driver.counts[step.name] for step in steps if driver.counts[step.name]},
        notes=(*notes, *(note for step in steps for note in step.notes)),
        warnings=() if is_settled else (f"still changing after {rounds} rounds; run the pass again",),
    )
    return Result(model, bool(report.rewrites or notes), report)


@contextlib.contextmanager
def analyzed(model: ir.Model, *, as_intended: bool = False) -> Iterator[FullRewriter]:
    """Give a rewriter that knows the facts of every value, for a pass that works in its own order."""
    check_limits(model)
    prepare(model)
    with _Driver(model, ()).round(as_intended=as_intended) as rewriter:
        yield rewriter


class _Driver:
    def __init__(self, model: ir.Model, steps: Sequence[RewriteStep]) -> None:
        self.counts: Counter[str] = Counter()
        self._model = model
        self._steps = steps
        self._step: RewriteStep | None = None
        self._node: ir.Node | None = None
        self._swept: set[ir.Graph] = set()

    def position(self) -> str:
        """Say which step was running, and at which node, for an error message."""
        step = self._step.name if self._step else "infer-shapes"
        return f"step {step} failed" + (f" at {describe(self._node)}" if self._node else "")

    def run(self, rounds: int) -> bool:
        """Run at most this many rounds, and return whether the model stopped changing."""
        for _ in range(rounds):
            changes = self.counts.total()
            with self.round() as rewriter:
                self._each_step(rewriter, "end_round")
            if self.counts.total() == changes:
                self._each_step(rewriter, "conclude")
                if self.counts.total():
                    name_sliced_axes(rewriter)
                return True
        return False

    @contextlib.contextmanager
    def round(self, *, as_intended: bool = False) -> Iterator[FullRewriter]:
        """Sweep the model. After the block, drop the functions, inputs and attributes that fell idle."""
        model = self._model
        rewriter = FullRewriter(model, as_intended=as_intended)
        called = called_functions(model)
        free = [function for function in model.functions.values() if not is_pinned(function)]
        idle = {value for function in free for value in function.inputs if not is_needed(value)}
        unread = {function: function.attributes.keys() - referenced_names(function) for function in free}
        self._swept.clear()
        self._each_step(rewriter, "start_round")
        # Callers come first, so that a body is rewritten with what holds in all of its calls.
        for function in (None, *reversed(callees_first(model))):
            if function is not None:
                rewriter.inference.enter(function)
            rewriter.enter(model.graph if function is None else function.graph)
            self._sweep(rewriter, rewriter.root)
            rewriter.finish()
        yield rewriter
        drop_inputs(rewriter, keep=idle)
        drop_attributes(model, keep=unread)
        remove_uncalled(model, called)

    def _each_step(
        self, rewriter: FullRewriter, stage: Literal["start_round", "end_round", "conclude"]
    ) -> None:
        for step in self._steps:
            self._step, self._node = step, None
            self.counts[step.name] += getattr(step, stage)(rewriter)

    def _sweep(self, rewriter: FullRewriter, graph: ir.Graph) -> None:
        self._swept.add(graph)
        worklist = list(graph)[::-1]
        allowance = _MAX_CHANGES * (_MAX_CHANGES + sum(len(n.inputs) + len(n.outputs) for n in worklist))
        while worklist:
            node = worklist.pop()
            if node not in rewriter.pruner.removed and self._visit(rewriter, node):
                worklist.extend((node, *reversed(rewriter.added)))
                allowance -= 1
                if not allowance:
                    raise PassError(f"{self.position()}: it keeps rewriting; return False if nothing changes")
            rewriter.added.clear()

    def _visit(self, rewriter: FullRewriter, node: ir.Node) -> bool:
        for inner in subgraphs(node):
            if inner not in self._swept:  # Its node is visited again when it moves out of an If.
                self._sweep(rewriter, inner)
        self._step, self._node = None, node
        rewriter.inference.visit(node, rewriter.opset)
        rewriter.before(node)
        for step in self._steps:
            self._step = step
            if step.rewrite(rewriter, node):
                self.counts[step.name] += 1
                return True
        return False
