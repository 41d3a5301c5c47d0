"""Making single ops of what exporters spell out.

Each fusion starts at an anchor (a Softmax, a mean of squares, a sum of two products, an Erf or a Tanh) and
follows the meaning of the ops around it. The optimizer runs first, so that shapes are known and equal values
are one, and afterwards, to join the layout ops at the seams. A body is matched once for all its calls.
"""

import collections
import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Annotated, Literal, NamedTuple, get_args

import onnx_ir as ir

from onnxpass.errors import InputError
from onnxpass.framework.base import Pass, Report, Result
from onnxpass.framework.consumer import Consumer, OpForm
from onnxpass.framework.rollback import restored_on_error
from onnxpass.framework.traits import goal_of
from onnxpass.graph.inference import opset_of
from onnxpass.graph.scopes import module_of, without_indices
from onnxpass.graph.walking import all_graphs, all_nodes, sorted_nodes
from onnxpass.ops.shapes.facts import UnknownError, known
from onnxpass.opsets.conversion import OpsetError, kernels_at_risk, raise_to_fit
from onnxpass.passes.fuse import gelu, norms, rotary
from onnxpass.passes.fuse.attention import emit_attention, find_operands
from onnxpass.passes.fuse.grouped_query import GroupedQueries
from onnxpass.passes.fuse.grouped_query_checks import reject_other_padding, reject_other_positions
from onnxpass.passes.fuse.invariants import Invariants
from onnxpass.passes.fuse.lanes import Labels
from onnxpass.passes.fuse.matching import insist, insist_on_kernel
from onnxpass.passes.fuse.nan_checks import checked_values
from onnxpass.passes.fuse.reading import is_between_products, read_attention
from onnxpass.passes.fuse.tuning import tune
from onnxpass.passes.optimize import Optimize
from onnxpass.rewrite.driver import analyzed, attempt
from onnxpass.rewrite.full_rewriter import FullRewriter
from onnxpass.targets.registry import consumer_of

Kind = Literal["rms-norm", "layer-norm", "gelu", "rotary", "attention"]
_FIRST_OPSETS = {"layer-norm": 17, "gelu": 20, "rms-norm": 23, "rotary": 23, "attention": 23}
_ANCHORS = {
    "layer-norm": ("ReduceMean", "ReduceSum"),
    "rms-norm": ("ReduceMean", "ReduceSum"),
    "gelu": ("Erf", "Tanh"),
    "rotary": ("Add", "Sub"),
    "attention": ("Softmax",),
}
_OP_TYPES = {"layer-norm": "LayerNormalization", "rms-norm": "RMSNormalization", "gelu": "Gelu"}
_MOST_NOTES = 8


class Skipped(NamedTuple):
    kind: str
    module: str
    reason: str


@dataclasses.dataclass(frozen=True)
class Unfused:
    """`count` candidates, in the modules that match `module`, were left as they were."""

    kind: str
    module: str
    reason: str
    count: int


@dataclasses.dataclass(frozen=True, kw_only=True)
class FuseReport(Report):
    """What is in a body counts once for each call."""

    fused: Mapping[str, int]
    skipped: tuple[Unfused, ...]

    def summary(self) -> dict[str, object]:
        return {"fused": self.fused}  # The notes tell of the rest.


class _Limit(NamedTuple):
    """The newest opset that the model may get. `cause` ends the sentence that tells of it."""

    opset: int | None
    cause: str = ""


class Fuse(Pass, built_in=True):
    """Make single ops of attention, norms, rotary embeddings and Gelu."""

    kinds: Annotated[Sequence[Kind], "what to fuse"] = get_args(Kind)
    trust_fill: Annotated[bool, "take a mask's fill from -1e4 to -1e30 to be far below every score"] = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.kinds:
            raise InputError(f"fuse needs something to fuse; choose among {', '.join(get_args(Kind))}")

    def call(self, model: ir.Model) -> Result[FuseReport]:
        is_optimized, limit = Optimize(exact=True)(model).modified, _limit(model)
        try:
            with restored_on_error(model):
                sweep = self._fuse(model, limit)
        except OpsetError as error:
            sweep = self._fuse(model, _Limit(opset_of(model.graph)))
            sweep.warnings.append(f"the opset cannot be raised: {error}")
        if sweep.is_changed:
            Optimize(exact=True)(model)
        tuned = tune(model, consumer_of(model).extra_fusions)
        if tuned:
            _sort(model)
            Optimize(exact=True)(model)
        if sweep.has_grouped:
            reject_other_padding(model)
        if "rotary-in-attention" in tuned:
            reject_other_positions(model)
        skipped = tuple(Unfused(*key, count) for key, count in sweep.skipped.items())
        notes = [f"{s.kind} in {s.module} is left (x{s.count:,}): {s.reason}" for s in skipped]
        more = [f"and {len(notes) - _MOST_NOTES:,} more; --json lists all"] if notes[_MOST_NOTES:] else []
        report = FuseReport(
            fused={**sweep.fused, **tuned},
            skipped=skipped,
            notes=(*notes[:_MOST_NOTES], *more, *sweep.notes),
            warnings=tuple(sweep.warnings),
        )
        return Result(model, is_optimized or bool(report.fused), report)

    def _fuse(self, model: ir.Model, limit: _Limit) -> "_Sweep":
        with analyzed(model, as_intended=True) as rewriter:
            sweep = _Sweep(rewriter, consumer_of(model), limit, self.trust_fill)
            for kind in get_args(Kind):
                if kind in self.kinds:
                    sweep.run(kind)
            sweep.finish()
        if sweep.is_changed:
            _sort(model)
            sweep.warnings += raise_to_fit(model, limit.opset, consumer_of(model))
        return sweep


def _limit(model: ir.Model) -> _Limit:
    """The opset that the user named, or else the last in which the consumer has all the model's ops."""
    goal = goal_of(model)
    at_risk = kernels_at_risk(model, consumer_of(model))
    if goal.opset or not at_risk:
        return _Limit(goal.opset)
    op_type = min(at_risk, key=at_risk.__getitem__)
    cause = f" or below, since the runtime has no newer {op_type}; --opset or another --target lifts that"
    return _Limit(at_risk[op_type] - 1, cause)


def _sort(model: ir.Model) -> None:
    for graph in list(all_graphs(model)):
        graph.extend(sorted_nodes(graph))


class _Sweep:
    def __init__(self, rewriter: FullRewriter, consumer: Consumer, limit: _Limit, trust_fill: bool) -> None:
        self._rewriter, self._consumer, self._limit = rewriter, consumer, limit
        self._trust_fill = trust_fill
        self._invariants, self._labels = Invariants(rewriter), Labels(rewriter)
        self._grouped = (
            GroupedQueries(rewriter, self._invariants, trust_fill=trust_fill)
            if "grouped-query-attention" in consumer.extra_fusions
            else None
        )
        self.has_grouped = False
        # For each reason why an attention is no GroupQueryAttention, its places.
        self._ungrouped: dict[str, dict[str, None]] = {}
        self.fused, self.skipped = collections.Counter[str](), collections.Counter[Skipped]()
        self.notes, self.warnings = list[str](), list[str]()

    @property
    def is_changed(self) -> bool:
        return bool(self.fused)

    @functools.cached_property
    def _checked_for_nan(self) -> set[ir.Value]:
        """As the model was before its first attention was fused."""
        return checked_values(self._rewriter)

    def run(self, kind: str) -> None:
        rewriter = self._rewriter
        for node in [node for node in all_nodes(rewriter.model) if node.op_type in _ANCHORS[kind]]:
            if node in rewriter.pruner.removed:
                continue
            with rewriter.at(node):
                if rewriter.understands(node) and self._is_candidate(kind, node):
                    self._try(kind, node)

    def finish(self) -> None:
        for reason, (place, *others) in self._ungrouped.items():
            more = f" and {len(others):,} more" if others else ""
            self.notes.append(f"attention in {place}{more} is no GroupQueryAttention: {reason}")
        if self._grouped and self.has_grouped:
            self._grouped.read_past_length_from_mask()
            self.notes.append("the model now fails on what genai never gives it, such as padding on the left")

    def _is_candidate(self, kind: str, node: ir.Node) -> bool:
        """A candidate is either fused or reported."""
        rewriter = self._rewriter
        if kind == "gelu":
            return gelu.is_gate(rewriter, node)
        if kind == "rotary":
            return rotary.mixes_lanes(rewriter, node)
        if kind == "attention":
            return is_between_products(rewriter, node)
        is_norm = norms.squared(rewriter, node.inputs[0]) is not None
        return is_norm and norms.is_centred(rewriter, node) == (kind == "layer-norm")

    def _fuse(self, kind: str, node: ir.Node) -> bool:
        rewriter = self._rewriter
        if kind in _OP_TYPES:
            insist_on_kernel(self._consumer, OpForm(_OP_TYPES[kind]))
        if kind == "gelu":
            return gelu.fuse_gelu(rewriter, node)
        if kind == "rotary":
            return rotary.fuse_rotary(rewriter, node, self._labels, self._invariants, self._consumer)
        return self._fuse_attention(node) if kind == "attention" else norms.fuse_norm(rewriter, node)

    def _fuse_attention(self, softmax: ir.Node) -> bool:
        rewriter, invariants, place = self._rewriter, self._invariants, _place(self._rewriter, softmax)
        attention = read_attention(rewriter, softmax, invariants, trust_fill=self._trust_fill)
        insist(
            attention.result not in self._checked_for_nan or attention.bias is None or attention.is_guarded,
            "a later op may test for the NaNs of a row that its mask hides wholly",
        )
        rewriter.before(known(attention.result.producer()))
        operands = find_operands(rewriter, attention, invariants)
        if self._grouped:
            try:
                self.has_grouped = self._grouped.emit(attention, operands)
                return True
            except UnknownError as error:
                self._ungrouped.setdefault(_reason(error), {})[place] = None
        return emit_attention(rewriter, attention, operands, invariants, self._consumer)

    def _try(self, kind: str, node: ir.Node) -> None:
        rewriter, place = self._rewriter, _place(self._rewriter, node)

        def work() -> bool:
            try:
                needed = _FIRST_OPSETS[kind]
                limit, cause = self._limit
                insist(
                    needed <= (limit or needed),
                    f"it needs opset {needed}, and the model stays at {limit}{cause}",
                )
                return self._fuse(kind, node)
            except UnknownError as error:
                self.skipped[Skipped(kind, place, _reason(error))] += rewriter.count_calls()
                return False

        if attempt(rewriter, work):
            self.fused[kind] += rewriter.count_calls()


def _place(rewriter: FullRewriter, node: ir.Node) -> str:
    module = without_indices(module_of(node) or "")
    parts = [rewriter.function.name if rewriter.function else "", module]
    return ".".join(filter(None, parts)) or f"node {node.name or node.outputs[0].name!r}"


def _reason(error: UnknownError) -> str:
    return str(error) or "a shape, a type or a constant of it is not known before the model runs"
