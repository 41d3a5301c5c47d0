"""Running the optimizer and the user's passes on each part of a model."""

import dataclasses
import fnmatch
import itertools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import onnx_ir as ir

from onnxpass.exporter.verify.onnx_checker import warn_if_invalid
from onnxpass.framework.base import Pass, declared_goal, traits_of
from onnxpass.framework.export_folder import ExportFolder
from onnxpass.framework.options import options_of
from onnxpass.framework.traits import Goal, aiming
from onnxpass.graph.inference import opset_of
from onnxpass.graph.walking import all_graphs, values_of
from onnxpass.measure.settings import Settings
from onnxpass.modules.selectors import means_auto, names_a_module
from onnxpass.modules.tree import module_tree
from onnxpass.passes.optimize import Optimize
from onnxpass.passes.repack import FAST_LOSS, Repack, quantized_floats
from onnxpass.pipeline.hooks import FoldedModules, InterfaceTracker, SharedWeights
from onnxpass.pipeline.runner import Hook, PassRun, Pipeline, run
from onnxpass.pipeline.verifying import Verifier
from onnxpass.pipeline.weight_types import is_finishing


class RewrittenPart(Hook):
    """One part's model, and the hook that records the passes on it.

    Attributes:
        steps: The passes that have run.
        verifier: If the export is verified, it keeps the model's last exact form.
    """

    def __init__(
        self, name: str, model: ir.Model, announce: Callable[[str], None], verify: Settings | None
    ) -> None:
        self.model = model
        self.steps: list[PassRun] = []
        self.verifier = None if verify is None else Verifier(model, verify)
        self._ports = InterfaceTracker(model)
        self._name = name
        self._announce = announce

    def run(self, pipeline: Pipeline, hooks: Sequence[Hook], *, keeps_opset: bool, shares_data: bool) -> None:
        """Run the passes, under the caller's hooks too.

        Args:
            keeps_opset: The user chose the opset, so no pass may raise it.
            shares_data: The weights must stay ranges of the checkpoint's files.
        """
        own = [SharedWeights() if shares_data else None, FoldedModules(pipeline), *hooks, self, self.verifier]
        with aiming(self.model, Goal(opset=opset_of(self.model.graph) if keeps_opset else None)):
            run(pipeline, self.model, [hook for hook in own if hook])
        warn_if_invalid(self.model, f"{self._name}.onnx")

    def before(self, name: str, text: str) -> None:
        self._announce(f"{self._name}.onnx: {text}")

    def after(self, step: PassRun, model: ir.Model, goal: Goal) -> None:
        self.steps.append(step)
        if goal.changes_interface:
            self._ports.follow(model)

    def values_by_first_name(self) -> dict[str, ir.Value]:
        """Return the inputs and outputs that are left, by the names that they had before the passes."""
        graph, renamed = self.model.graph, self._ports.names
        values = {value.name or "": value for value in (*graph.inputs, *graph.outputs)}
        return values if renamed is None else {first: values[now] for first, now in renamed.items()}


def finish_for_target(parts: Mapping[str, RewrittenPart], folder: ExportFolder) -> list[str]:
    """Let the target make the last changes to each part, and return its notes for the user."""
    notes: list[str] = []
    for name, part in parts.items():
        notes += folder.finish(name, part.model, part.values_by_first_name())
    return notes


def with_optimizer(pipeline: Pipeline) -> Pipeline:
    """Insert the optimizer after the leading passes that form functions, so that it works on one body."""
    steps = Pipeline(pipeline).passes
    outlining = list(itertools.takewhile(lambda step: traits_of(step).before_optimizer, steps))
    rest = steps[len(outlining) :]
    return Pipeline(outlining, [] if rest and traits_of(rest[0]).is_optimizer else Optimize(), rest)


def with_repacking(pipeline: Pipeline, model: ir.Model) -> Pipeline:
    """Insert `repack` if the model has quantized weights and the user has not named it.

    It follows the lossy passes, which work on floats, and precedes those that must see the final form.
    """
    steps = pipeline.passes
    if not quantized_floats(model) or any(traits_of(step).is_repacker for step in steps):
        return pipeline
    goals = list(map(declared_goal, steps))
    start = max((at + 1 for at, goal in enumerate(goals) if goal.loss.error), default=0)
    finishing = (at for at in range(start, len(steps)) if is_finishing(steps[at]))
    place = next(finishing, len(steps))
    # A user who quantizes has accepted the rounding of activations that comes with it.
    form: Any = "fast" if any(goal.loss.error >= FAST_LOSS.error for goal in goals) else "exact"
    return Pipeline(steps[:place], Repack(form), steps[place:])


def for_each_part(pipeline: Pipeline, models: Mapping[str, ir.Model]) -> dict[str, Pipeline]:
    """Return each part's pipeline, without the modules, tensors and axes that only other parts have.

    A name that no part has stays, so that the pass refuses it.
    """
    steps: dict[str, list[ir.passes.PassBase]] = {name: [] for name in models}
    for step in Pipeline(pipeline).passes:
        for name, model in models.items():
            steps[name] += _restricted_to_part(step, model, models.values()) if len(models) > 1 else [step]
    return {name: Pipeline(own) for name, own in steps.items()}


def _restricted_to_part(
    step: ir.passes.PassBase, model: ir.Model, models: Collection[ir.Model]
) -> list[ir.passes.PassBase]:
    """Return the pass without the names of other parts, or no pass if it then selects nothing."""
    if not isinstance(step, Pass):
        return [step]
    changes: dict[str, Any] = {}
    for name, option in options_of(type(step)).items():
        if option.reader.names_parts and (given := getattr(step, name)):
            own = [key for key in given if not _is_only_elsewhere(key, model, models)]
            if not own and (option.required or name == "select"):
                return []
            changes[name] = {key: given[key] for key in own} if isinstance(given, Mapping) else own
    return [dataclasses.replace(step, **changes)]  # type: ignore[type-var]


def _is_only_elsewhere(key: str, model: ir.Model, models: Collection[ir.Model]) -> bool:
    return not _has(model, key) and any(_has(other, key) for other in models)


def _has(model: ir.Model, key: str) -> bool:
    """Whether the key names an axis, a tensor or a module of the model."""
    graph = model.graph
    root = module_tree(model)
    if any(key in (value.shape or ()) or key.startswith(f"{value.name}[") for value in graph.inputs):
        return True
    if any(value.name == key for inner in all_graphs(model) for value in values_of(inner)):
        return True
    if means_auto(key.partition("=")[0].strip(), root) or names_a_module(root, key):
        return True
    return any(fnmatch.fnmatchcase(value.name or "", key) for value in (*graph.inputs, *graph.outputs))
