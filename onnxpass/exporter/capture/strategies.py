"""The order of attempts: torch.export, again without the plugins' bodies, then TorchScript if allowed."""

import dataclasses
import logging
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from onnxpass.errors import ExportError, InputError, one_line
from onnxpass.exporter import torch_private
from onnxpass.exporter.blocks.candidates import likely_blocks, reusing
from onnxpass.exporter.blocks.unrolling import unroll
from onnxpass.exporter.capture import torchscript
from onnxpass.exporter.capture.module_state import preserved
from onnxpass.exporter.capture.narrowed_axes import size_conditions
from onnxpass.exporter.capture.placeholders import Placeholders
from onnxpass.exporter.capture.torch_export import Captured, capture
from onnxpass.exporter.functions.markers import record_calls
from onnxpass.exporter.inputs import trees
from onnxpass.exporter.inputs.example import DynamicAxis, Example, ExampleInput, name_arguments
from onnxpass.exporter.inputs.example_sizes import Resizer
from onnxpass.exporter.inputs.request import Request, TracedModel
from onnxpass.exporter.messages import export_error, warn
from onnxpass.exporter.translate import to_onnx, user_names
from onnxpass.exporter.verify.onnx_checker import require_valid_translation

logger = logging.getLogger(__name__)


def trace(request: Request, recorded: Mapping[str, torch.nn.Module]) -> TracedModel:
    """`recorded` has the modules whose calls get markers."""
    if not request.dynamo:
        return torchscript.trace(request, recorded)
    if isinstance(request.model, torch.export.ExportedProgram):
        return _convert(request, _as_captured(request), Placeholders())
    bodiless = [selected.module for selected in request.selected.values() if selected.is_bodiless]
    if not request.in_training and torch_private.IS_KNOWN and (blocks := likely_blocks(request.model)):
        try:
            return _capture_and_convert(request, recorded, [], blocks)
        except Exception as error:  # A fault of the model's own comes again below, with its module and line.
            logger.info("capturing every block, since reusing them failed: %s", one_line(error))
    try:
        try:
            return _capture_and_convert(request, recorded, [])
        except ExportError as error:
            if not bodiless:
                raise
            logger.info("trying again without the plugins' bodies, since %s", error)
            return _capture_and_convert(request, recorded, bodiless)
    except ExportError as error:
        if not request.fallback:
            raise
        try:
            traced = torchscript.trace(request, recorded)
        except ExportError as last:
            raise ExportError(f"{error}; the fallback failed too: {last}") from error
        warn(f"exported with TorchScript, whose file takes only one side of a branch on data, since {error}")
        return traced


def _capture_and_convert(
    request: Request,
    recorded: Mapping[str, torch.nn.Module],
    opaque: list[torch.nn.Module],
    blocks: Sequence[torch.nn.Module] = (),
) -> TracedModel:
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


def _as_captured(request: Request) -> Captured:
    """Match a given program's inputs with the example's leaves, and take its dynamic axes from it."""
    program, example = request.model, request.example
    values = torch_private.user_inputs(program)
    leaves = _in_program_order(program, example)
    leaves = leaves if len(leaves) == len(values) else [leaf for leaf in leaves if leaf.is_tensor]
    values = values if len(leaves) == len(values) else [v for v in values if isinstance(v, torch.Tensor)]
    if len(leaves) != len(values):
        raise InputError(f"the example has {len(leaves)} tensors and the ExportedProgram takes {len(values)}")
    pairs = [
        (leaf, v)
        for leaf, v in zip(leaves, values, strict=True)
        if isinstance(v, torch.Tensor | torch.SymInt)
    ]
    sizes = [
        (leaf, index, torch_private.expression(size))
        for leaf, value in pairs
        for index, size in enumerate(getattr(value, "shape", ()))
        if isinstance(size, torch.SymInt) and not torch_private.expression(size).is_number
    ]
    names = {size: leaf.axes[index].name for leaf, index, size in sizes if index in leaf.axes}
    for leaf, index, size in sizes:
        axis = leaf.axes.get(index) or DynamicAxis(names.get(size, str(size)), required=False)
        if (bounds := program.range_constraints.get(size)) is not None:
            most = int(bounds.upper) if bounds.upper.is_Integer else None
            axis = dataclasses.replace(axis, least=int(bounds.lower), most=most)
        leaf.axes[index] = axis
    return Captured(program, "exported-program", [leaf for leaf, _ in pairs], Resizer(example).sizes)


def _in_program_order(program: Any, example: Example) -> list[ExampleInput]:
    """The example may list a dict's items in another order than the one that the program was made with."""
    if program.example_inputs is None:
        return example.inputs
    arguments, _ = name_arguments(example.signature, *program.example_inputs)
    places = {leaf.path: place for place, leaf in enumerate(trees.leaves(arguments))}
    if not all(leaf.path in places for leaf in example.inputs):
        return example.inputs
    return sorted(example.inputs, key=lambda leaf: places[leaf.path])
