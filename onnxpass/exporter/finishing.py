"""The steps after translation: names, functions, the optimizer, and the user's passes."""

import logging

import onnx_ir as ir

from onnxpass.errors import ExportError, OnnxPassError, one_line
from onnxpass.exporter.functions.from_markers import form_functions
from onnxpass.exporter.inputs.request import Request, TracedModel
from onnxpass.exporter.messages import warn
from onnxpass.exporter.translate import user_names
from onnxpass.exporter.translate.size_checks import add_size_checks
from onnxpass.framework.traits import Goal, aiming
from onnxpass.graph.inference import opset_of
from onnxpass.pipeline.hooks import FoldedModules
from onnxpass.pipeline.runner import Hook, Pipeline, run

logger = logging.getLogger(__name__)


def apply_names(traced: TracedModel, request: Request) -> None:
    """Give the model's inputs, its outputs and the inputs' axes the user's names."""
    if not traced.model.graph.outputs:
        raise ExportError(f"{type(request.model).__name__} returns no tensor; return those that you need")
    user_names.name_interface(
        traced.model, [leaf.name for leaf in traced.inputs], request.example.output_names
    )
    axes = [
        {index: traced.fixed.get(axis.name, axis.name) for index, axis in leaf.axes.items()}
        for leaf in traced.inputs
    ]
    user_names.name_input_axes(traced.model, axes)


def finish(traced: TracedModel, request: Request) -> FoldedModules:
    """Form the functions, add the size checks and optimize.

    Return the hook that knows which modules were folded away.
    """
    model = traced.model
    logger.info("forming functions")
    formed = form_functions(model, request.selected)
    named = {selected.name for selected in request.selected.values() if selected.is_named}
    for missing in sorted(named - {request.selected[path].name for path in formed}):
        warn(f"{missing} is not a function: the example never calls it, or it does nothing")
    if request.from_metadata is not None:
        _run(Pipeline(request.from_metadata), model)
    add_size_checks(traced)
    _set_custom_opsets(model, request)
    if request.weights_are_inputs:  # Before the optimizer, which then leaves them alone.
        model.graph.inputs.extend(list(model.graph.initializers.values()))
    folded = FoldedModules(request.pipeline)
    if request.optimizer is not None:
        logger.info("optimizing")
        try:
            _run(request.optimizer, model, folded)
        except OnnxPassError as error:
            warn(f"the optimizer failed, so the model is not optimized: {one_line(error)}")
    # Only now, since the optimizer takes axes with equal names to have equal sizes.
    user_names.name_output_axes(model, request.output_axes)
    return folded


def run_passes(model: ir.Model, request: Request, *hooks: Hook) -> None:
    """Run the user's passes. If the user chose the opset, none may raise it."""
    with aiming(model, Goal(opset=opset_of(model.graph) if request.names_opset else None)):
        _run(request.pipeline, model, *hooks)


def _run(pipeline: Pipeline, model: ir.Model, *hooks: Hook) -> None:
    """Run a pipeline, and issue its warnings as export warnings."""
    whole = run(pipeline, model, hooks).report
    for report in (whole, *(step.report for step in whole.steps)):
        for text in report.warnings:
            warn(text)


def _set_custom_opsets(model: ir.Model, request: Request) -> None:
    """Apply `custom_opsets` to the model and to each function that imports the domain."""
    tables = [model.opset_imports, *(function.opset_imports for function in model.functions.values())]
    for domain, version in request.custom_opsets.items():
        if domain not in model.opset_imports:
            warn(f"custom_opsets names {domain!r}, a domain that the model does not use")
        for imports in tables:
            if domain in imports:
                imports[domain] = version
