"""The user's passes on each part, with the optimizer after those that form functions."""

import dataclasses
import itertools
from collections.abc import Callable, Collection, Mapping

import onnx_ir as ir

from onnxpass.analysis.modules import module_tree
from onnxpass.analysis.selectors import AUTO, Selector, find
from onnxpass.errors import InputError
from onnxpass.framework.options import read_selectors
from onnxpass.passes.as_plugin import AsPlugin
from onnxpass.passes.optimize import Optimize
from onnxpass.passes.rename import Rename
from onnxpass.passes.set_dims import SetDims
from onnxpass.passes.to_functions import ToFunctions
from onnxpass.pipeline.runner import Pipeline


def with_optimizer(pipeline: Pipeline) -> Pipeline:
    """Functions come first, so that the optimizer works on one body and not on every layer."""
    steps = Pipeline(pipeline).passes
    outlining = list(itertools.takewhile(lambda step: isinstance(step, ToFunctions | AsPlugin), steps))
    rest = steps[len(outlining) :]
    return Pipeline(outlining, [] if rest and isinstance(rest[0], Optimize) else Optimize(), rest)


def changes_interface(step: object) -> bool:
    if isinstance(step, Pipeline):
        return any(map(changes_interface, step.passes))
    return isinstance(step, Rename | SetDims)


def for_each_part(pipeline: Pipeline, models: Mapping[str, ir.Model]) -> dict[str, Pipeline]:
    """A module, an input or an axis that only some parts have is left out for the others.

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
    def applies(key: str, has: Callable[[ir.Model, str], bool]) -> bool:
        return has(model, key) or not any(has(other, key) for other in models)

    if isinstance(step, ToFunctions):
        select = [text for text in read_selectors(step.select) if applies(text, _has_module)]
        return [dataclasses.replace(step, select=select)] if select else []
    if isinstance(step, AsPlugin):
        return [step] if any(applies(text, _has_module) for text in read_selectors(step.select)) else []
    if isinstance(step, Rename):
        names = {old: new for old, new in step.names.items() if applies(old, _has_input_or_output)}
        return [Rename(names)] if names else []
    if isinstance(step, SetDims):
        dims = {key: size for key, size in step.dims.items() if applies(key, _has_axis)}
        return [SetDims(dims)] if dims else []
    return [step]


def _has_module(model: ir.Model, selector: str) -> bool:
    pattern = Selector.parse(selector).pattern
    try:
        return pattern == AUTO or bool(find(module_tree(model), pattern))
    except InputError:
        return False


def _has_input_or_output(model: ir.Model, name: str) -> bool:
    return any(value.name == name for value in (*model.graph.inputs, *model.graph.outputs))


def _has_axis(model: ir.Model, key: str) -> bool:
    return any(key in (v.shape or ()) or key.startswith(f"{v.name}[") for v in model.graph.inputs)
