"""The order of attempts at capturing and translating a model.

1. torch.export, with each kind of block traced once and copied.
2. torch.export, with every block traced.
3. The same without the bodies of the plugins that need none.
4. TorchScript, if the user allows it.
"""

import dataclasses
import logging
from collections.abc import Mapping, Sequence

import torch

from onnxpass.errors import ExportError, one_line
from onnxpass.exporter import torch_private
from onnxpass.exporter.blocks.candidates import likely_blocks, reusing
from onnxpass.exporter.blocks.repeat_ops import CannotCopy
from onnxpass.exporter.blocks.unrolling import unroll
from onnxpass.exporter.capture import torchscript
from onnxpass.exporter.capture.given_program import as_captured
from onnxpass.exporter.capture.module_state import preserved
from onnxpass.exporter.capture.narrowed_axes import size_conditions
from onnxpass.exporter.capture.placeholders import Placeholders
from onnxpass.exporter.capture.torch_export import Captured, capture
from onnxpass.exporter.functions.markers import record_calls
from onnxpass.exporter.inputs.request import Request, TracedModel
from onnxpass.exporter.messages import ExportWarning, export_error, is_caused_by, warn
from onnxpass.exporter.translate import to_onnx, user_names
from onnxpass.exporter.verify.onnx_checker import require_valid_translation

logger = logging.getLogger(__name__)


class CopyingFailed(ExportWarning):
    """Copying blocks failed on a model that exports without it. That is a bug, though it costs only time."""


def trace(request: Request, recorded: Mapping[str, torch.nn.Module]) -> TracedModel:
    """Capture and translate the model. `recorded` has the modules whose calls get markers."""
    if not request.dynamo:
        return torchscript.trace(request, recorded)
    if isinstance(request.model, torch.export.ExportedProgram):
        return _convert(request, as_captured(request.model, request.example), Placeholders())
    try:
        return _with_plugins(request, recorded)
    except ExportError as error:
        if not request.fallback:
            raise
        try:
            traced = torchscript.trace(request, recorded)
        except ExportError as last:
            raise ExportError(f"{error}; the fallback failed too: {last}") from error
        warn(f"exported with TorchScript, whose file takes only one side of a branch on data, since {error}")
        return traced


def _with_plugins(request: Request, recorded: Mapping[str, torch.nn.Module]) -> TracedModel:
    """Export with the plugins' bodies, or else without those that the user does not need."""
    bodiless = [selected.module for selected in request.selected.values() if selected.is_bodiless]
    try:
        return _copying_blocks(request, recorded)
    except ExportError as error:
        if not bodiless:
            raise
        logger.info("trying again without the plugins' bodies, since %s", error)
        return _capture_and_convert(request, recorded, opaque=bodiless)


def _copying_blocks(request: Request, recorded: Mapping[str, torch.nn.Module]) -> TracedModel:
    """Export with repeated blocks copied, or else with every block traced.

    A fault of the model's own comes again in the second attempt, and is raised from there. If only copying
    fails, and not by declining with `CannotCopy`, the fault is ours, and a warning shows it.
    """
    may_copy = not request.in_training and torch_private.is_tested_release()
    blocks = likely_blocks(request.model) if may_copy else []
    if not blocks:
        return _capture_and_convert(request, recorded)
    try:
        return _capture_and_convert(request, recorded, blocks=blocks)
    except ExportError as error:
        logger.info("capturing every block, since copying them failed: %s", one_line(error))
        fault = None if is_caused_by(error, CannotCopy) else error.problem
    traced = _capture_and_convert(request, recorded)
    if fault and traced.capture != "strict":  # Blocks are copied only under non-strict capture.
        warn(CopyingFailed(f"every block was traced, which is slower, since copying them failed: {fault}"))
    return traced


def _capture_and_convert(
    request: Request,
    recorded: Mapping[str, torch.nn.Module],
    *,
    opaque: Sequence[torch.nn.Module] = (),
    blocks: Sequence[torch.nn.Module] = (),
) -> TracedModel:
    """Make one attempt. The `opaque` modules get no body, and `blocks` are copied where they repeat."""
    placeholders = Placeholders()
    with preserved(request.model, training=request.training), placeholders.for_symbolic_functions():
        for module in opaque:
            placeholders.make_opaque(module)
        record_calls(recorded, request.plugins)
        try:
            with reusing(blocks):
                captured = capture(request.model, request.example, is_reusing=bool(blocks))
        except Exception as error:
            way_out = "change that line" + (
                "" if request.fallback else ", or pass fallback=True to try TorchScript"
            )
            raise export_error(error, request.model, "captured", way_out) from error
    return _convert(request, captured, placeholders)


def _convert(request: Request, captured: Captured, placeholders: Placeholders) -> TracedModel:
    """Translate a captured program, expand its placeholders and repeats, and find its size conditions."""
    try:
        model, program = to_onnx.convert(captured.program, request, captured.lenders)
    except Exception as error:
        way_out = "change that line, or declare its op with onnxpass.custom_op"
        raise export_error(error, request.model, "converted to ONNX", way_out) from error
    captured = dataclasses.replace(captured)  # Decomposing can add assumptions, so forget the cached ones.
    to_onnx.set_opset(model, request.opset)
    placeholders.expand(model)
    to_onnx.adopt_functions(model, request.translations)
    user_names.drop_root(model)
    require_valid_translation(model, request.translations)
    unroll(model)
    conditions = size_conditions(request, captured, program)
    return TracedModel(model, list(captured.inputs), captured.strategy, program, captured.fixed, conditions)
