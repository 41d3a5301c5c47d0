"""The `target` pass: adapt a model to one consumer, and report what that would still get wrong."""

import dataclasses
import re
from typing import Annotated

import onnx_ir as ir

from onnxpass.errors import InputError, PassError
from onnxpass.framework.base import Pass, Result
from onnxpass.framework.consumer import Consumer, OpForm
from onnxpass.framework.options import Reader
from onnxpass.framework.proof import ProvedReport, proved
from onnxpass.framework.traits import Goal
from onnxpass.graph.experts import routes_experts
from onnxpass.opsets.conversion import align
from onnxpass.passes.fuse.experts import MOE, use_expert_kernels
from onnxpass.passes.roll.loops import scans_as_loops
from onnxpass.rewrite.driver import run_steps
from onnxpass.rewrite.rules import UserRule
from onnxpass.targets.catalog import TARGETS
from onnxpass.targets.default import NO_TARGET
from onnxpass.targets.registry import find_consumer, is_built_in, is_consumer_class

_VERSION = re.compile(r"v?(\d{1,4})\.(\d{1,4})(\.\w+)*", re.ASCII | re.IGNORECASE)
_DATA_DEPENDENT = "the experts' shapes depend on data, which {} may reject; export with --dense-experts"
_OUTSIDE_THE_PROOF = "the rewrites of single nodes are exact, but outside the proof"


def _dotted(version: tuple[int, int]) -> str:
    return ".".join(map(str, version))


def _read_consumer(value: str | type[Consumer]) -> str | type[Consumer]:
    """Return the usual spelling of a target's name, or a user's class as it is."""
    if isinstance(value, str):
        return find_consumer(value)[0]
    if not is_consumer_class(value):
        raise TypeError(value)
    if is_built_in(value):
        return value.name
    if value.name in TARGETS:
        raise InputError(f"{value.name} is a built-in target; give {value.__name__} another `name`")
    return value


_CONSUMER = Reader(f"{', '.join(TARGETS)} or your own", _read_consumer, takes_objects=True)


@dataclasses.dataclass(frozen=True, kw_only=True)
class TargetReport(ProvedReport):
    """The warnings are what the consumer would still reject."""

    changes: tuple[str, ...]


class Target(Pass, built_in=True, runs_last=True):
    """Adapt the model to a consumer. Refuse what it would misread, and warn of what it would reject.

    In a pipeline, the earlier passes also choose their ops by this consumer.

    Raises:
        InputError: There is no such consumer, or it takes no such version.
        PassError: It would misread the model.

    Example:
        Pipeline(passes.Fuse(), passes.Target("onnxruntime", version="1.27"))(model)
    """

    consumer: Annotated[str | type[Consumer], _CONSUMER, "who will load the model"]
    allow_misreading: Annotated[bool, "only warn of what the tested version of it would misread"] = False
    version: Annotated[
        str | None,
        f"the version of onnxruntime that will serve the model; by default {_dotted(NO_TARGET.version)}",
    ] = None
    moe: Annotated[bool, "make MoE of experts in floats; on a CPU it is slower than the standard ops"] = False

    def __post_init__(self) -> None:
        super().__post_init__()
        consumer = self._consumer()  # A bad version is refused now, before any work.
        if self.moe and (objection := consumer.objection(OpForm(MOE))):
            raise InputError(f"{objection}; leave out moe=true")

    def declared_goal(self) -> Goal:
        consumer = self._consumer()
        return Goal(target=consumer, runs_users_code=not is_built_in(type(consumer)))

    def call(self, model: ir.Model) -> Result[TargetReport]:
        consumer = self._consumer()
        warnings = align(model)
        with proved(model) as proof:
            scans = 0 if consumer.prefers_scan else scans_as_loops(model)
            changes = tuple(consumer.adapt(model))
        if scans:
            changes += (f"made Loops of {scans:,} rolled Scans",)
        notes: tuple[str, ...] = ()
        if count := use_expert_kernels(model, consumer, in_floats=self.moe):
            changes += (f"gave {count:,} mixtures of experts to its own kernel",)
            notes = (_OUTSIDE_THE_PROOF,)
        if count := _apply_rules(consumer, model):
            changes += (f"rewrote {count:,} nodes that it would reject or misread",)
            notes = (_OUTSIDE_THE_PROOF,)
        misread, rejected = consumer.faults(model)
        if not consumer.takes_data_dependent_shapes and routes_experts(model):
            rejected += (_DATA_DEPENDENT.format(consumer.name),)
        if misread and not self.allow_misreading:
            more = f" (and {len(misread) - 1:,} other such)" if misread[1:] else ""
            raise PassError(
                f"{misread[0]}{more}; if your version reads it rightly, use "
                f"target{{{consumer.name},allow_misreading=true}}"
            )
        report = TargetReport(
            changes=changes,
            notes=(*notes, *consumer.notes(model)),
            warnings=(*warnings, *misread, *rejected),
            proof=proof,
        )
        return Result(model, bool(changes), report)

    def _consumer(self) -> Consumer:
        cls = find_consumer(self.consumer)[1] if isinstance(self.consumer, str) else self.consumer
        if self.version is None:
            return cls(cls.default_version) if cls.default_version else cls()
        if cls.default_version is None:
            raise InputError(f"nothing that is known of {cls.name} depends on its version; leave that out")
        match = _VERSION.fullmatch(self.version.strip())
        if match is None or (version := (int(match[1]), int(match[2]))) < cls.oldest_version:
            raise InputError(
                f"option version takes a release from {_dotted(cls.oldest_version)} on, "
                f"such as {_dotted(cls.default_version)}, not {self.version!r}"
            )
        return cls(version)


def _apply_rules(consumer: Consumer, model: ir.Model) -> int:
    """Run the consumer's rules, and return the number of rewrites."""
    steps = [rule.step() if isinstance(rule, UserRule) else rule for rule in consumer.rules()]
    return sum(run_steps(model, steps).report.rewrites.values()) if steps else 0
