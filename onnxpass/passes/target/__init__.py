"""Making a model acceptable to one consumer, and saying what it would still reject."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Annotated, Literal, NamedTuple

import onnx_ir as ir

from onnxpass.analysis.calls import bodiless_ops
from onnxpass.framework.base import Pass, Result
from onnxpass.framework.proof import ProvedReport, proved
from onnxpass.framework.traits import Goal
from onnxpass.opsets.conversion import align
from onnxpass.passes.target import tensorrt
from onnxpass.passes.target.functions import give_unique_names, separate_outputs
from onnxpass.passes.target.lowering import Lowering
from onnxpass.rewrite.driver import Step, run_steps
from onnxpass.rewrite.inlining import inline

_ONNXRUNTIME_DOMAINS = ("", "com.microsoft")


@dataclasses.dataclass(frozen=True, kw_only=True)
class TargetReport(ProvedReport):
    """The warnings are what the consumer would still reject."""

    changes: tuple[str, ...]


class Target(Pass, built_in=True, runs_last=True):
    """Adapt the functions to a consumer, and report what it would reject."""

    consumer: Annotated[Literal["onnxruntime", "tensorrt", "openvino", "genai"], "who will load the model"]

    def declared_goal(self) -> Goal:
        return Goal(target=self.consumer)

    def call(self, model: ir.Model) -> Result[TargetReport]:
        adapt, rejections, lowering = _CONSUMERS[self.consumer]
        notes: tuple[str, ...] = ()
        warnings = align(model)
        with proved(model) as proof:
            changes = tuple(adapt(model))
        if lowering and (count := sum(run_steps(model, [lowering()]).report.rewrites.values())):
            changes += (f"rewrote {count:,} computed axes and sequence ops",)
            notes = ("the rewrites of axes and sequences are exact, but outside the proof",)
        report = TargetReport(
            changes=changes, notes=notes, warnings=(*warnings, *rejections(model)), proof=proof
        )
        return Result(model, bool(changes), report)


def _adapt_to_onnxruntime(model: ir.Model) -> Iterator[str]:
    yield from give_unique_names(model, avoid_standard_ops=False)
    yield from separate_outputs(model)


def _adapt_to_openvino(model: ir.Model) -> Iterator[str]:
    functions = list(model.functions.values())
    inline(model, functions)
    yield from (f"inlined {function.name}" for function in functions)


def _rejected_by_onnxruntime(model: ir.Model) -> Iterator[str]:
    for domain, op in bodiless_ops(model):
        if domain not in _ONNXRUNTIME_DOMAINS:
            yield f"{domain}.{op} has no body, so onnxruntime needs a custom-op library for it"


def _rejected_by_openvino(model: ir.Model) -> Iterator[str]:
    for domain, op in bodiless_ops(model):
        yield f"{domain}.{op} is not a standard op, so OpenVINO may need an extension for it"


class _Consumer(NamedTuple):
    adapt: Callable[[ir.Model], Iterator[str]]
    rejections: Callable[[ir.Model], Iterator[str]]
    lowering: type[Step] | None = None


_CONSUMERS: Mapping[str, _Consumer] = {
    "onnxruntime": _Consumer(_adapt_to_onnxruntime, _rejected_by_onnxruntime),
    "genai": _Consumer(_adapt_to_onnxruntime, _rejected_by_onnxruntime),
    "tensorrt": _Consumer(tensorrt.adapt, tensorrt.rejections, Lowering),
    "openvino": _Consumer(_adapt_to_openvino, _rejected_by_openvino),
}
