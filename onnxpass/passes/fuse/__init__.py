"""The `fuse` pass, which replaces the chain of ops for an attention, a norm and the like by one op.

Each fusion starts at an anchor (a Softmax, a mean of squares, a sum of two products, an Erf or a Tanh) and
follows the meaning of the ops around it. The optimizer runs first, so that shapes are known and equal values
are one, and afterwards, to join the layout ops at the seams. A body is matched once for all its calls.

A new fusion is a module here, a row and two branches in `fuser.py`, and a name in `FusionKind`. One that
only some consumers gain from goes into `extra_fusions.py`.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Annotated, Literal, get_args

import onnx_ir as ir

from onnxpass.errors import InputError
from onnxpass.framework.base import Pass, Report, Result
from onnxpass.framework.rollback import restored_on_error
from onnxpass.framework.traits import goal_of
from onnxpass.graph.inference import opset_of
from onnxpass.graph.walking import all_graphs, sorted_nodes
from onnxpass.opsets.conversion import OpsetError, kernels_at_risk, raise_to_fit
from onnxpass.passes.fuse.extra_fusions import apply_extra_fusions
from onnxpass.passes.fuse.fuser import Fuser, OpsetLimit
from onnxpass.passes.fuse.grouped_query_checks import reject_other_padding, reject_other_positions
from onnxpass.passes.optimize import Optimize
from onnxpass.rewrite.driver import analyzed
from onnxpass.targets.registry import consumer_of

FusionKind = Literal["rms-norm", "layer-norm", "gelu", "rotary", "attention"]
_MOST_NOTES = 8


@dataclasses.dataclass(frozen=True)
class Unfused:
    """`count` candidates, in the modules that match `module`, that were left as they were."""

    kind: str
    module: str
    reason: str
    count: int


@dataclasses.dataclass(frozen=True, kw_only=True)
class FuseReport(Report):
    """What was fused and what was left. What is in a function's body counts once for each call."""

    fused: Mapping[str, int]
    skipped: tuple[Unfused, ...]

    def summary(self) -> dict[str, object]:
        return {"fused": self.fused}  # The notes tell of the rest.


class Fuse(Pass, built_in=True, needs_layers=True):
    """Make single ops of attention, norms, rotary embeddings and Gelu.

    Raises:
        InputError: `kinds` is empty.

    Example:
        report = passes.Fuse(["rms-norm", "gelu"])(model).report
        print(report.fused, report.skipped)
    """

    kinds: Annotated[Sequence[FusionKind], "what to fuse"] = get_args(FusionKind)
    trust_fill: Annotated[bool, "take a mask's fill from -1e4 to -1e30 to be far below every score"] = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.kinds:
            raise InputError(f"fuse needs something to fuse; choose among {', '.join(get_args(FusionKind))}")

    def call(self, model: ir.Model) -> Result[FuseReport]:
        is_optimized = Optimize(exact=True)(model).modified
        try:
            with restored_on_error(model):
                fuser, warnings = self._fuse(model, _opset_limit(model))
        except OpsetError as error:
            fuser, warnings = self._fuse(model, OpsetLimit(opset_of(model.graph)))
            warnings.append(f"the opset cannot be raised: {error}")
        if fuser.fused:
            Optimize(exact=True)(model)
        extras = apply_extra_fusions(model, consumer_of(model).extra_fusions)
        if extras:
            _sort(model)
            Optimize(exact=True)(model)
        if fuser.takes_lengths:
            reject_other_padding(model)
        if "rotary-in-attention" in extras:
            reject_other_positions(model)
        skipped = tuple(Unfused(*miss, count) for miss, count in fuser.misses.items())
        report = FuseReport(
            fused={**fuser.fused, **extras},
            skipped=skipped,
            notes=(*_notes_on(skipped), *fuser.notes),
            warnings=tuple(warnings),
        )
        return Result(model, is_optimized or bool(report.fused), report)

    def _fuse(self, model: ir.Model, limit: OpsetLimit) -> tuple[Fuser, list[str]]:
        """Make the fusions and raise the opset for them. Return the fuser and the conversion's warnings."""
        consumer = consumer_of(model)
        with analyzed(model, as_intended=True) as rewriter:
            fuser = Fuser(rewriter, consumer, limit, trust_fill=self.trust_fill)
            for kind in get_args(FusionKind):
                if kind in self.kinds:
                    fuser.run(kind)
            fuser.finish()
        if not fuser.fused:
            return fuser, []
        _sort(model)
        return fuser, raise_to_fit(model, limit.opset, consumer)


def _opset_limit(model: ir.Model) -> OpsetLimit:
    """Return the opset that the user named, or else the last in which the consumer runs the model's ops."""
    named = goal_of(model).opset
    at_risk = kernels_at_risk(model, consumer_of(model))
    if named or not at_risk:
        return OpsetLimit(named)
    op_type = min(at_risk, key=at_risk.__getitem__)
    cause = f" or below, since the runtime has no newer {op_type}; --opset or another --target lifts that"
    return OpsetLimit(at_risk[op_type] - 1, cause)


def _notes_on(skipped: Sequence[Unfused]) -> list[str]:
    notes = [f"{s.kind} in {s.module} is left (x{s.count:,}): {s.reason}" for s in skipped[:_MOST_NOTES]]
    if len(skipped) > _MOST_NOTES:
        notes.append(f"and {len(skipped) - _MOST_NOTES:,} more; --json lists all")
    return notes


def _sort(model: ir.Model) -> None:
    for graph in list(all_graphs(model)):
        graph.extend(sorted_nodes(graph))
