"""Adding to a pipeline the lossy passes that make one of a target's types of weights."""

from collections.abc import Iterable

import onnx_ir as ir

from onnxpass.errors import InputError
from onnxpass.framework.base import declared_goal, traits_of
from onnxpass.pipeline.runner import Pipeline


def for_each_type(pipeline: Pipeline, types: str | Iterable[str]) -> dict[str, Pipeline]:
    """Return a pipeline for each of the target's types that are named.

    Raises:
        InputError: The target has no such type, or the pipeline is lossy already.
    """
    words = types.replace(",", " ").split() if isinstance(types, str) else types
    names = [word.strip().lower() for word in words]
    if not names:
        return {}
    goal = pipeline.declared_goal()
    recipes = goal.target.folder.types if goal.target else {}
    if not recipes:
        raise InputError("--types needs a target whose folder holds several; add --target transformers.js")
    if unknown := [name for name in names if name not in recipes]:
        raise InputError(f"there is no type {unknown[0]!r}; choose from {', '.join(recipes)}")
    if goal.calibrates:
        raise InputError("--types adds the lossy passes itself; leave out --precision and --quantize")
    steps = Pipeline(pipeline).passes
    place = next(at for at, step in enumerate(steps) if is_finishing(step))
    return {name: Pipeline(steps[:place], recipes[name], steps[place:]) for name in names}


def is_finishing(step: ir.passes.PassBase) -> bool:
    """Whether the pass must see the weights in their final form."""
    traits = traits_of(step)
    return traits.runs_late or traits.runs_last or bool(declared_goal(step).opset)
