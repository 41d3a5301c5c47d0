"""Hooks that record, dump and adjust what a run goes through."""

import dataclasses
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import onnx_ir as ir

from onnxpass.framework.base import Pass, declared_goal, traits_of
from onnxpass.framework.options import options_of, read_selectors
from onnxpass.framework.traits import Goal
from onnxpass.graph.constants import HELD_BECAUSE
from onnxpass.graph.stacked_ports import StackedPorts
from onnxpass.modules.selectors import names_a_module
from onnxpass.modules.tree import module_tree
from onnxpass.pipeline.runner import Hook, PassRun, Pipeline
from onnxpass.storage import save
from onnxpass.tensors.files import FileTensor

if TYPE_CHECKING:
    from onnxpass.measure.calibrate.observing import Calibration


class Trail(Hook):
    """Records the passes that finished, and the text of all that started, which reproduces a failure."""

    def __init__(self) -> None:
        self.texts: list[str] = []
        self.steps: list[PassRun] = []

    def before(self, name: str, text: str) -> None:
        self.texts.append(text)

    def after(self, step: PassRun, model: ir.Model, goal: Goal) -> None:
        self.steps.append(step)


class Dump(Hook):
    """Saves the model after each pass, as `01-name.onnx` and so on."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._count = 0

    def after(self, step: PassRun, model: ir.Model, goal: Goal) -> None:
        self._count += 1
        save(model, self._folder / f"{self._count:02}-{step.name}.onnx")


class Calibrator(Hook):
    """Tells the passes that measure the model which inputs to run it on."""

    def __init__(self, calibration: "Calibration") -> None:
        self._calibration = calibration

    def prepare(self, step: ir.passes.PassBase, model: ir.Model) -> ir.passes.PassBase:
        self._calibration.attach(model)
        return step


class SharedWeights(Hook):
    """Keeps the exact passes from folding or joining weights in data files, which would then be written anew.

    While such a pass runs the matrices are inputs too, which a caller could replace. It must be the first
    hook, so that the others see the model without those inputs after the pass.
    """

    def prepare(self, step: ir.passes.PassBase, model: ir.Model) -> ir.passes.PassBase:
        goal = declared_goal(step)
        asks_for_weights = goal.loss.error or goal.runs_users_code or not traits_of(step).built_in
        if not (asks_for_weights or goal.changes_interface):
            for value in model.graph.initializers.values():
                tensor = value.const_value
                if isinstance(tensor, FileTensor) and len(tensor.shape) > 1 and not value.is_graph_input():
                    value.meta[HELD_BECAUSE] = "its weight stays in the checkpoint"
                    model.graph.inputs.append(value)
        return step

    def after(self, step: PassRun, model: ir.Model, goal: Goal) -> None:
        graph = model.graph
        held = [value for value in graph.inputs if HELD_BECAUSE in value.meta]
        inputs = [value for value in graph.inputs if HELD_BECAUSE not in value.meta]
        graph.inputs.clear()
        graph.inputs.extend(inputs)
        for value in held:
            del value.meta[HELD_BECAUSE]
            if not value.uses() and not value.is_graph_output():
                graph.initializers.pop(value.name or "", None)


class FoldedModules(Hook):
    """Removes from later passes the selectors of modules that the optimizer has folded into constants.

    Such a selector was right for the model that the user knows, so it must not be refused as a mistake.
    """

    def __init__(self, pipeline: Pipeline) -> None:
        self._selectors = set(_selectors_of(pipeline))
        self._before_optimizer: set[str] = set()
        self._folded: set[str] = set()

    def prepare(self, step: ir.passes.PassBase, model: ir.Model) -> ir.passes.PassBase:
        self._before_optimizer = self._matching(model) if traits_of(step).is_optimizer else set()
        changes: dict[str, Any] = {
            name: [selector for selector in selectors if selector not in self._folded]
            for name, selectors in _optional_selectors(step).items()
            if self._folded.intersection(selectors)
        }
        return dataclasses.replace(step, **changes) if changes else step  # type: ignore[type-var]

    def after(self, step: PassRun, model: ir.Model, goal: Goal) -> None:
        if self._before_optimizer:
            self._folded |= self._before_optimizer - self._matching(model)

    def _matching(self, model: ir.Model) -> set[str]:
        """Return those of the pipeline's selectors that name a module of the model."""
        if not self._selectors:
            return set()
        root = module_tree(model)
        return {selector for selector in self._selectors if names_a_module(root, selector)}


def _selectors_of(step: ir.passes.PassBase) -> Iterator[str]:
    for inner in step.passes if isinstance(step, Pipeline) else ():
        yield from _selectors_of(inner)
    for selectors in _optional_selectors(step).values():
        yield from selectors


def _optional_selectors(step: ir.passes.PassBase) -> dict[str, tuple[str, ...]]:
    """Return the pass's options that make exceptions, such as `skip`. Those that select work must match."""
    options = options_of(type(step)) if isinstance(step, Pass) else {}
    return {
        name: getattr(step, name)
        for name, option in options.items()
        if option.reader.read is read_selectors and not option.required and name != "select"
    }


class InterfaceTracker:
    """Follows a model's inputs and outputs through the passes that rename, add or drop some.

    Attributes:
        names: Maps each original name to the present one, unless it was dropped. None until `follow` runs.
    """

    def __init__(self, model: ir.Model) -> None:
        self._present = _port_names(model)
        self.names: dict[str, str] | None = None

    def follow(self, model: ir.Model) -> None:
        """Update `names` after a pass: by position if their number is the same, and otherwise by name."""
        old, new = self._present, _port_names(model)
        step = dict(zip(old, new, strict=True)) if len(old) == len(new) else {name: name for name in new}
        earlier = {name: name for name in old} if self.names is None else self.names
        self.names = {first: step[name] for first, name in earlier.items() if name in step}
        self._present = new


def _port_names(model: ir.Model) -> list[str]:
    """Return the names of the inputs and outputs. Stacked ones count as their rows, as in verifying."""
    graph, record = model.graph, StackedPorts.of(model)
    names = (
        [*record.inputs, *record.outputs]
        if record
        else [v.name or "" for v in (*graph.inputs, *graph.outputs)]
    )
    count = len(record.inputs if record else graph.inputs)
    return [name for at, name in enumerate(names) if at >= count or name not in graph.initializers]
