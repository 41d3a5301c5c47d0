"""Hooks that record, dump and verify what a run goes through."""

from pathlib import Path
from typing import TYPE_CHECKING

import onnx_ir as ir

from onnxpass.framework.base import Pass
from onnxpass.framework.traits import Goal, Loss
from onnxpass.pipeline.runner import Hook, Step
from onnxpass.storage import save
from onnxpass.verifier.settings import Settings

if TYPE_CHECKING:
    from onnxpass.verifier import Verification


class Trail(Hook):
    """The passes that finished, and the text of all that started, which reproduces a failure."""

    def __init__(self) -> None:
        self.texts: list[str] = []
        self.steps: list[Step] = []

    def before(self, name: str, text: str) -> None:
        self.texts.append(text)

    def after(self, step: Step, model: ir.Model, goal: Goal) -> None:
        self.steps.append(step)


class Dump(Hook):
    """Saves the model after each pass, as `01-name.onnx` and so on."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._count = folder, 0

    def after(self, step: Step, model: ir.Model, goal: Goal) -> None:
        self._count += 1
        save(model, self._folder / f"{self._count:02}-{step.name}.onnx")


class Unverified(Exception):
    """Stops a run whose results are not known to be equal. The `Verifier` holds the details."""


class Verifier(Hook):
    """Compares the model with the file that it came from, at the end or after every pass."""

    def __init__(
        self, source: Path, model: ir.Model, settings: Settings, loss: Loss, *, after_each: bool
    ) -> None:
        from onnxpass.verifier import Baseline

        # The inputs suit the whole pipeline's loss, and the limits grow with each pass.
        self.baseline = Baseline(source, settings.allowing(*loss))
        self._after_each, self._ports = after_each, Ports(model)
        self._settings, self._goals = settings, list[Goal]()
        self.verification: Verification | None = None
        self.culprit: str | None = None

    def after(self, step: Step, model: ir.Model, goal: Goal) -> None:
        self._goals.append(goal)
        self.baseline.settings = self._settings.allowing(*Goal.of_all(self._goals).loss)
        if goal.changes_interface:
            self._ports.follow(model)
        if self._after_each:  # Also if the pass says that it changed nothing: it may be wrong about that too.
            self._check(model, step.text)

    def finish(self, model: ir.Model) -> None:
        if self.verification is None:
            self._check(model, None)

    def _check(self, model: ir.Model, suspect: str | None) -> None:
        self.verification = self.baseline.check(model, names=self._ports.names)
        if self.verification.verdict != "equal":
            self.culprit = suspect if self.verification.verdict == "different" else None
            raise Unverified


class Calibrator(Hook):
    """Lets each pass that can keep modules in float32 keep those that overflow on the settings' inputs.

    Args:
        of_parts: The inputs are those of a whole of several models. A part that lacks some gets made ones.

    Attributes:
        kept: What was added.
    """

    def __init__(self, settings: Settings, *, of_parts: bool) -> None:
        self._settings, self._of_parts = settings, of_parts
        self.kept: list[str] = []

    def prepare(self, step: ir.passes.PassBase, model: ir.Model) -> ir.passes.PassBase:
        if not isinstance(step, Pass) or step.calibrated(()) is None:
            return step
        from onnxpass.verifier.calibration import for_part, overflowing

        found = overflowing(
            step, model, for_part(self._settings, model) if self._of_parts else self._settings
        )
        self.kept += found
        return step.calibrated(found) or step


class Ports:
    """Follows a model's inputs and outputs through the passes that rename, add or drop some.

    Attributes:
        names: What each of the first ones is called now, if it is still there. None until one changes.
    """

    def __init__(self, model: ir.Model) -> None:
        self._present = _port_names(model)
        self.names: dict[str, str] | None = None

    def follow(self, model: ir.Model) -> None:
        """A pass that keeps their number may rename them. One that changes it keeps their names."""
        old, new = self._present, _port_names(model)
        step = dict(zip(old, new, strict=True)) if len(old) == len(new) else {name: name for name in new}
        earlier = {name: name for name in old} if self.names is None else self.names
        self.names, self._present = {first: step[n] for first, n in earlier.items() if n in step}, new


def _port_names(model: ir.Model) -> list[str]:
    inputs = (value for value in model.graph.inputs if not value.is_initializer())
    return [value.name or "" for value in (*inputs, *model.graph.outputs)]
