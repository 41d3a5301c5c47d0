"""Adapting a model to one consumer, refusing what it would misread, and naming what it rejects."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Annotated, Literal, NamedTuple

import onnx_ir as ir

from onnxpass.errors import PassError
from onnxpass.framework.base import Pass, Result
from onnxpass.framework.proof import ProvedReport, proved
from onnxpass.framework.traits import Goal
from onnxpass.graph.calls import bodiless_ops
from onnxpass.opsets.conversion import align
from onnxpass.passes.target import tensorrt
from onnxpass.passes.target.functions import give_unique_names, separate_outputs
from onnxpass.passes.target.lowering import Lowering
from onnxpass.passes.target.openvino import OpenVinoLowering
from onnxpass.passes.target.tensorrt_faults import Faults, faults
from onnxpass.rewrite.driver import RewriteStep, run_steps
from onnxpass.rewrite.functions.inlining import inline

_ONNXRUNTIME_DOMAINS = ("", "com.microsoft")


@dataclasses.dataclass(frozen=True, kw_only=True)
class TargetReport(ProvedReport):
    """The warnings are what the consumer would still reject."""

    changes: tuple[str, ...]


class Target(Pass, built_in=True, runs_last=True):
    """Adapt the model to a consumer. Refuse what it would misread, and warn of what it would reject."""

    consumer: Annotated[Literal["onnxruntime", "tensorrt", "openvino", "genai"], "who will load the model"]
    allow_misreading: Annotated[bool, "only warn of what the tested version of it would misread"] = False

    def declared_goal(self) -> Goal:
        return Goal(target=self.consumer)

    def call(self, model: ir.Model) -> Result[TargetReport]:
        adapt, find_faults, lowering = _CONSUMERS[self.consumer]
        notes: tuple[str, ...] = ()
        warnings = align(model)
        with proved(model) as proof:
            changes = tuple(adapt(model))
        if lowering and (count := sum(run_steps(model, [lowering()]).report.rewrites.values())):
            changes += (f"rewrote {count:,} nodes that it would reject or misread",)
            notes = ("the rewrites of single nodes are exact, but outside the proof",)
        misread, rejected = find_faults(model)
        if misread and not self.allow_misreading:
            more = f" (and {len(misread) - 1:,} other such)" if misread[1:] else ""
            raise PassError(
                f"{misread[0]}{more}; if your version reads it rightly, use "
                f"target{{{self.consumer},allow_misreading=true}}"
            )
        report = TargetReport(
            changes=changes, notes=notes, warnings=(*warnings, *misread, *rejected), proof=proof
        )
        return Result(model, bool(changes), report)


def _adapt_to_onnxruntime(model: ir.Model) -> Iterator[str]:
    yield from give_unique_names(model, avoid_standard_ops=False)
    yield from separate_outputs(model)


def _adapt_to_openvino(model: ir.Model) -> Iterator[str]:
    functions = list(model.functions.values())
    inline(model, functions)
    yield from (f"inlined {function.name}" for function in functions)


def _faults_in_onnxruntime(model: ir.Model) -> Faults:
    custom = (f"{domain}.{op}" for domain, op in bodiless_ops(model) if domain not in _ONNXRUNTIME_DOMAINS)
    return Faults(
        rejected=tuple(f"{op} has no body, so onnxruntime needs a custom-op library for it" for op in custom)
    )


def _faults_in_openvino(model: ir.Model) -> Faults:
    custom = (f"{domain}.{op}" for domain, op in bodiless_ops(model))
    return Faults(
        rejected=tuple(
            f"{op} is not a standard op, so OpenVINO may need an extension for it" for op in custom
        )
    )


class _Consumer(NamedTuple):
    adapt: Callable[[ir.Model], Iterator[str]]
    find_faults: Callable[[ir.Model], Faults]
    lowering: type[RewriteStep] | None = None


_CONSUMERS: Mapping[str, _Consumer] = {
    "onnxruntime": _Consumer(_adapt_to_onnxruntime, _faults_in_onnxruntime),
    "genai": _Consumer(_adapt_to_onnxruntime, _faults_in_onnxruntime),
    "tensorrt": _Consumer(tensorrt.adapt, faults, Lowering),
    "openvino": _Consumer(_adapt_to_openvino, _faults_in_openvino, OpenVinoLowering),
}
