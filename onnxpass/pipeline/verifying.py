"""Verifying what a pipeline makes of a model. `run`, `export` and `onnxpass.export` all use this hook."""

import dataclasses
from pathlib import Path
from typing import TYPE_CHECKING

import onnx_ir as ir

from onnxpass.framework.base import declared_goal
from onnxpass.framework.traits import Goal, goal_of
from onnxpass.measure.interface import Interface
from onnxpass.measure.settings import Settings
from onnxpass.pipeline.hooks import InterfaceTracker
from onnxpass.pipeline.runner import Hook, PassRun

if TYPE_CHECKING:
    from onnxpass.measure import Baseline, Verification


class Unverified(Exception):
    """Stops a run whose results are not known to be equal. The `Verifier` holds the details."""


class Verifier(Hook):
    """Compares a model with its reference, allowing for what the passes since then say that they change.

    The reference is the file that the model came from. An export has none: PyTorch judges its last exact
    form, which is copied before the first pass that loses precision or changes the interface.

    Args:
        source: The file, if there is one.
        after_each: Compare after every pass, and raise `Unverified` at the first difference.

    Attributes:
        exact: The model before the first lossy or interface-changing pass. It may be the model itself.
        goal: The joint goal of the passes that have run.
        verification: The last result.
        culprit: The text of the pass after which the results first differed.
    """

    def __init__(
        self, model: ir.Model, settings: Settings, source: Path | None = None, *, after_each: bool = False
    ) -> None:
        self.exact = model
        self.goal = Goal()
        self.verification: Verification | None = None
        self.culprit: str | None = None
        self._source = source
        self._settings = settings
        self._after_each = after_each
        self._ports = InterfaceTracker(model)
        self._interface = Interface.of(model)
        self._baseline: Baseline | None = None

    def prepare(self, step: ir.passes.PassBase, model: ir.Model) -> ir.passes.PassBase:
        if self._source is None and self.exact is model and not declared_goal(step).is_exact:
            self.exact = model.clone()
        if self._baseline is None and (self._source is not None or self.exact is not model):
            self._baseline = self._new_baseline(goal_of(model), model)
        return step

    def after(self, step: PassRun, model: ir.Model, goal: Goal) -> None:
        self.goal = Goal.of_all([self.goal, goal])
        if goal.changes_interface:
            self._ports.follow(model)
        # Also if the pass says that it changed nothing: it may be wrong about that too.
        if self._after_each and not (found := self._compare(model)):
            self.culprit = step.text if found.verdict == "different" else None
            raise Unverified

    def finish(self, model: ir.Model | Path) -> "Verification | None":
        """Compare the model, or its file, after the last change. An export that is still exact gives None."""
        if self.verification is None and (self._source is not None or self._baseline is not None):
            self._compare(model)
        return self.verification

    def _compare(self, model: ir.Model | Path) -> "Verification":
        self._baseline = self._baseline or self._new_baseline(self.goal)
        # The inputs suit the whole pipeline's loss, and the limits grow with each pass.
        self._baseline.settings = self._settings.allowing(*self.goal.loss)
        self.verification = self._baseline.check(model, names=self._ports.names)
        return self.verification

    def _new_baseline(self, whole: Goal, model: ir.Model | None = None) -> "Baseline":
        from onnxpass.measure import Baseline
        from onnxpass.measure.calibrate.calibrating import held_back_samples

        # Scales that were calibrated on real data say nothing about noise.
        if model is not None and self._settings.inputs is None and whole.calibrates:
            self._settings = dataclasses.replace(self._settings, inputs=held_back_samples(model))
        dims = self._interface.own_sizes(dict(whole.sizes)) | dict(self._settings.dims or {})
        settings = dataclasses.replace(self._settings, dims=dims or None)
        return Baseline(self._source or self.exact, settings.allowing(*whole.loss))
