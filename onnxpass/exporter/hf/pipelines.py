"""The user's passes on each part, with the optimizer after those that form functions."""

import dataclasses
import fnmatch
import itertools
from collections.abc import Callable, Collection, Mapping
from typing import Any

import onnx_ir as ir

from onnxpass.framework.base import Pass, traits_of
from onnxpass.framework.options import options_of
from onnxpass.framework.traits import Goal
from onnxpass.graph.walking import all_graphs, values_of
from onnxpass.modules.selectors import means_auto, names_a_module
from onnxpass.modules.tree import module_tree
from onnxpass.passes.optimize import Optimize
from onnxpass.pipeline.hooks import InterfaceTracker
from onnxpass.pipeline.runner import Hook, PassRun, Pipeline


class Rewritten(Hook):
    """Records the passes on one part, and what they call its inputs and outputs."""

    def __init__(self, model: ir.Model, name: str, announce: Callable[[str], None]) -> None:
        self.model, self.steps, self.ports = model, list[PassRun](), InterfaceTracker(model)
        self._name, self._announce = name, announce

    def before(self, name: str, text: str) -> None:
        self._announce(f"{self._name}.onnx: {text}")

    def after(self, step: PassRun, model: ir.Model, goal: Goal) -> None:
        self.steps.append(step)
        if goal.changes_interface:
            self.ports.follow(model)

    def values_by_first_name(self) -> dict[str, ir.Value]:
        """Return the inputs and outputs that are left, by the names that they had before the passes."""
        graph, renamed = self.model.graph, self.ports.names
        values = {value.name or "": value for value in (*graph.inputs, *graph.outputs)}
        return values if renamed is None else {first: values[now] for first, now in renamed.items()}


def with_optimizer(pipeline: Pipeline) -> Pipeline:
    """Functions come first, so that the optimizer works on one body and not on every layer."""
    steps = Pipeline(pipeline).passes
    outlining = list(itertools.takewhile(lambda step: traits_of(step).before_optimizer, steps))
    rest = steps[len(outlining) :]
    return Pipeline(outlining, [] if rest and traits_of(rest[0]).is_optimizer else Optimize(), rest)


def for_each_part(pipeline: Pipeline, models: Mapping[str, ir.Model]) -> dict[str, Pipeline]:
    """A module, a tensor or an axis that only some parts have is left out for the others.

    One that no part has stays, so that the pass refuses it.
    """
    steps: dict[str, list[ir.passes.PassBase]] = {name: [] for name in models}
    for step in Pipeline(pipeline).passes:
        for name, model in models.items():
            steps[name] += _restricted_to_part(step, model, models.values()) if len(models) > 1 else [step]
    return {name: Pipeline(own) for name, own in steps.items()}


def _restricted_to_part(
    step: ir.passes.PassBase, model: ir.Model, models: Collection[ir.Model]
) -> list[ir.passes.PassBase]:
    if not isinstance(step, Pass):
        return [step]
    changes: dict[str, Any] = {}
    for name, option in options_of(type(step)).items():
        if option.reader.names_parts and (given := getattr(step, name)):
            own = [key for key in given if _has(model, key) or not any(_has(other, key) for other in models)]
            if not own and (option.required or name == "select"):
                return []
            changes[name] = {key: given[key] for key in own} if isinstance(given, Mapping) else own
    return [dataclasses.replace(step, **changes)]  # type: ignore[type-var]


def _has(model: ir.Model, key: str) -> bool:
    """Whether this names an axis, a tensor or a module of the model."""
    graph, root = model.graph, module_tree(model)
    if any(key in (value.shape or ()) or key.startswith(f"{value.name}[") for value in graph.inputs):
        return True
    if any(value.name == key for inner in all_graphs(model) for value in values_of(inner)):
        return True
    if means_auto(key.partition("=")[0].strip(), root) or names_a_module(root, key):
        return True
    return any(fnmatch.fnmatchcase(value.name or "", key) for value in (*graph.inputs, *graph.outputs))
