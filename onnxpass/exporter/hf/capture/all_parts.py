"""The capture stage: make a plan for the model, and capture each of its parts as an unoptimized graph."""

import contextlib
import copy
import warnings
from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple

import onnx_ir as ir

from onnxpass.errors import ExportError, InputError, one_line
from onnxpass.exporter.api import export
from onnxpass.exporter.capture.narrowed_axes import NarrowedAxis
from onnxpass.exporter.hf.capture import recurrent_ops, rope
from onnxpass.exporter.hf.capture.input_specs import HEIGHT, WIDTH
from onnxpass.exporter.hf.capture.missing_weights import check_missing
from onnxpass.exporter.hf.capture.parts import ExportPlan, Part
from onnxpass.exporter.hf.capture.patches import symbolic_builtins
from onnxpass.exporter.hf.capture.plans import plan_for
from onnxpass.exporter.hf.loading.source import ModelSource
from onnxpass.exporter.verify.onnx_checker import checked_later
from onnxpass.exporter.weights.stored import dry_run
from onnxpass.graph.state import WINDOW_KINDS, record_state


class CapturedParts(NamedTuple):
    """The plan that was captured in the end, each part's model by name, and notes for the user."""

    plan: ExportPlan
    models: dict[str, ir.Model]
    notes: list[str]


def make_plan(
    source: ModelSource, *, uniform_cache: bool, window_cache: bool = False, left_out: Collection[str] = ()
) -> ExportPlan:
    """Make the model's plan. That runs the model to find its inputs, but reads no weight from disk."""
    try:
        with dry_run():
            plan = plan_for(source, uniform_cache=uniform_cache, window_cache=window_cache, left_out=left_out)
    except ExportError:
        raise
    except Exception as error:  # The model's own code may fail in any way.
        raise ExportError(
            f"{type(source.model).__name__} does not run on the inputs that its config suggests "
            f"({type(error).__name__}: {one_line(error, 200)}); use onnxpass.export with an example"
        ) from error
    if window_cache and not any(piece.kind in WINDOW_KINDS for part in plan.parts for piece in part.state):
        raise InputError(
            f"{type(source.model).__name__} masks no layer with a sliding window; leave out --window-cache"
        )
    return plan


def capture_parts(plan: ExportPlan, opset: int | None, announce: Callable[[str], None]) -> CapturedParts:
    """Capture every part. If the image's size cannot be dynamic, capture again at a fixed size."""

    def capture_each(plan: ExportPlan) -> dict[str, ir.Model]:
        models = {}
        for part in plan.parts:
            announce(f"exporting {part.name}.onnx")
            try:
                models[part.name] = _capture_part(plan.model, part, opset)
            except ExportError as error:  # Its way out names arguments that only `export` has.
                raise ExportError(f"{part.name}.onnx: {error.problem}; try onnxpass.export") from error
        return models

    if not plan.has_dynamic_image:
        return _checked(plan, capture_each(plan))
    try:
        with _requiring_dynamic_image():
            models = capture_each(plan)
    except ExportError as error:
        note = f"the image has a fixed size: {one_line(error, 300)}"
    else:
        return _checked(plan, models)
    with dry_run():
        fixed = plan.with_fixed_image_size()
    return _checked(fixed, capture_each(fixed), note)


def _checked(plan: ExportPlan, models: dict[str, ir.Model], *notes: str) -> CapturedParts:
    return CapturedParts(plan, models, [*notes, *check_missing(plan, models)])


@contextlib.contextmanager
def _requiring_dynamic_image() -> Iterator[None]:
    """Raise `ExportError` if the block narrows the image's axes. Its warnings are issued only if it holds."""
    with warnings.catch_warnings(record=True, action="always", category=NarrowedAxis) as caught:
        yield
    for warning in caught:
        if isinstance(warning.message, NarrowedAxis) and warning.message.axis in (HEIGHT, WIDTH):
            raise ExportError(str(warning.message))
    for warning in caught:
        warnings.warn_explicit(warning.message, warning.category, warning.filename, warning.lineno)


def _capture_part(model: Any, part: Part, opset: int | None) -> ir.Model:
    try:
        with dry_run():
            outputs = list(part.call(part.example))
    except ExportError:
        raise
    except Exception as error:  # The model's own code may fail in any way.
        raise ExportError(f"PyTorch cannot run it on the inputs made for it: {one_line(error)}") from error
    # A shallow copy and not a wrapper, so that weights and scopes keep their paths in the model.
    view = copy.copy(model)
    view.forward = lambda **inputs: tuple(part.call(inputs).values())
    with symbolic_builtins(model), rope.capturable(model), checked_later():
        exported: ir.Model = export(
            view,
            kwargs=part.example,
            input_names=list(part.example),
            output_names=outputs,
            dynamic_shapes={spec.name: spec.axes for spec in part.inputs},
            opset_version=opset,
            custom_translation_table=recurrent_ops.TRANSLATIONS,
            optimize=False,
        ).model
    recurrent_ops.add_bodies(exported)
    for value, spec in list(zip(exported.graph.inputs, part.inputs, strict=True)):
        if spec.optional and not value.uses():
            exported.graph.inputs.remove(value)
    part.finish(exported)
    record_state(exported, part.state)
    return exported
