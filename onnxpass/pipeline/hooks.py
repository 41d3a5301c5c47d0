"""Hooks that record, dump and verify what a run goes through."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import onnx_ir as ir

from onnxpass.pipeline.runner import Hook, Step
from onnxpass.storage import save

if TYPE_CHECKING:
    from onnxpass.verifier import Verification

_CHANGE_THE_INTERFACE = frozenset({"rename", "set-dims"})


class Trail(Hook):
    """The passes that finished, and the text of all that started, which reproduces a failure."""

    def __init__(self) -> None:
        self.texts: list[str] = []
        self.steps: list[Step] = []

    def before(self, name: str, text: str) -> None:
        self.texts.append(text)

    def after(self, step: Step, model: ir.Model) -> None:
        self.steps.append(step)


class Dump(Hook):
    """Saves the model after each pass, as `01-name.onnx` and so on."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._count = folder, 0

    def after(self, step: Step, model: ir.Model) -> None:
        self._count += 1
        save(model, self._folder / f"{self._count:02}-{step.name}.onnx")


class Unverified(Exception):
    """Stops a run whose results are not known to be equal. The `Verifier` holds the details."""


class Verifier(Hook):
    """Compares the model with the file that it came from, at the end or after every pass."""

    def __init__(self, source: Path, options: dict[str, Any], *, after_each: bool) -> None:
        from onnxpass.verifier import Baseline

        self._baseline, self._after_each, self._same_interface = Baseline(source, **options), after_each, True
        self.verification: Verification | None = None
        self.culprit: str | None = None

    def after(self, step: Step, model: ir.Model) -> None:
        self._same_interface &= step.name not in _CHANGE_THE_INTERFACE
        if self._after_each:  # Also if the pass says that it changed nothing: it may be wrong about that too.
            self._check(model, step.text)

    def finish(self, model: ir.Model) -> None:
        if self.verification is None:
            self._check(model, None)

    def _check(self, model: ir.Model, suspect: str | None) -> None:
        self.verification = self._baseline.check(model, same_interface=self._same_interface)
        if self.verification.verdict != "equal":
            self.culprit = suspect if self.verification.verdict == "different" else None
            raise Unverified
