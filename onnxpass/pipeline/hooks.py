"""Hooks that keep what a run went through."""

from pathlib import Path

import onnx_ir as ir

from onnxpass.pipeline.runner import Hook, Step
from onnxpass.storage import save


class Trail(Hook):
    """The text of each pass that was started, which run again reproduce a failure."""

    def __init__(self) -> None:
        self.texts: list[str] = []

    def before(self, name: str, text: str) -> None:
        self.texts.append(text)


class Dump(Hook):
    """Saves the model after each pass, as `01-name.onnx` and so on."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._count = folder, 0

    def after(self, step: Step, model: ir.Model) -> None:
        self._count += 1
        save(model, self._folder / f"{self._count:02}-{step.name}.onnx")
