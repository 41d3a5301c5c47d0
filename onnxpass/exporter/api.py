"""`onnxpass.export`: capture, translate, optimize, run the passes, save and verify."""

import contextlib
import dataclasses
import functools
import os
import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import onnx
import onnx_ir as ir
import torch

from onnxpass.errors import InputError
from onnxpass.exporter import finishing, torch_private
from onnxpass.exporter.capture.strategies import trace
from onnxpass.exporter.diagnostics import with_diagnostics
from onnxpass.exporter.functions import selection
from onnxpass.exporter.ignored_names import Ignored
from onnxpass.exporter.inputs import dynamic_dims
from onnxpass.exporter.inputs.example import Example
from onnxpass.exporter.inputs.request import Request, TracedModel
from onnxpass.exporter.messages import warn
from onnxpass.exporter.program import Destination, ONNXProgram, check_destination
from onnxpass.exporter.translate.custom_ops import declared_translations
from onnxpass.exporter.verify.onnx_checker import warn_if_invalid
from onnxpass.exporter.weights import checkpoint
from onnxpass.gc_pause import collection_paused
from onnxpass.graph.roles import Roles
from onnxpass.modules.tree import ModuleIndex
from onnxpass.outlining.auto import repeated_blocks
from onnxpass.passes.remove_dead_code import RemoveDeadCode
from onnxpass.passes.to_functions import ToFunctions
from onnxpass.pipeline.runner import Pipeline

if TYPE_CHECKING:
    from onnxpass.exporter.verify.against_pytorch import PyTorchComparison

_MODES = {"EVAL": False, "TRAINING": True, "PRESERVE": None}
_OLDEST_OPSET = 7
_WITHOUT_FOLDING = "remove-no-ops,fuse-chains,merge-duplicates,remove-dead-code,infer-shapes"


def export(
    model: torch.nn.Module | torch.export.ExportedProgram,
    args: Any = (),
    f: Destination | None = None,
    *,
    kwargs: Mapping[str, Any] | None = None,
    input_names: Sequence[str] | None = None,
    output_names: Sequence[str] | None = None,
    dynamic_shapes: Any = None,
    dynamic_axes: dynamic_dims.DynamicAxes | None = None,
    export_modules_as_functions: bool | str | Collection[type | str] = False,
    passes: Any = None,
    weights: checkpoint.Checkpoint | None = None,
    ignore_weights: str | Collection[str] = (),
    optimize: bool = True,
    verify: bool = False,
    fallback: bool = False,
    dynamo: bool = True,
    opset_version: int | None = None,
    custom_opsets: Mapping[str, int] | None = None,
    custom_translation_table: Mapping[Any, Callable[..., Any]] | None = None,
    do_constant_folding: bool = True,
    export_params: bool = True,
    keep_initializers_as_inputs: bool | None = False,
    external_data: bool | None = None,
    training: torch.onnx.TrainingMode = torch.onnx.TrainingMode.EVAL,
    operator_export_type: torch.onnx.OperatorExportTypes = torch.onnx.OperatorExportTypes.ONNX,
    autograd_inlining: bool = True,
    verbose: bool | None = None,
    report: bool = False,
    profile: bool = False,
    dump_exported_program: bool = False,
    artifacts_dir: str | os.PathLike[str] = ".",
) -> ONNXProgram:
    """Export a module as `torch.onnx.export` does, with every one of its arguments in force.

    docs/guides/migration.md says what each does. These are new, or do more:

    Args:
        export_modules_as_functions: True, or classes and selectors. Each call of such a module becomes a
            call of a pinned function that takes `forward`'s tensors in their order.
        passes: Pipeline text, a pass or a list of either, to run after the optimizer.
        weights: A safetensors file, a folder of them, their index or a list. The module, which may be on the
            meta device, is exported with these values, and they stay on disk until they are written.
        ignore_weights: Names or globs of the tensors that only one of `weights` and the module may have.
        verify: Compare the saved model with the module, on the example, at a larger size and at size 1.
        fallback: If torch.export fails, trace with TorchScript.

    Raises:
        InputError: An argument cannot be used. It is a ValueError.
        ExportError: The module could not be captured or converted.
        VerificationError: `verify` found a difference.

    Example:
        onnxpass.export(torch.nn.Linear(4, 2), (torch.randn(3, 4),), "linear.onnx", verify=True)
    """
    _check_model(model)
    if f is not None:
        check_destination(f, external_data)
    if weights is not None:
        _check_takes_weights(model, dynamo, fallback)
        args, kwargs = checkpoint.example_on_cpu((args, kwargs), needs_values=verify)
    ignored = Ignored.read(ignore_weights, 'ignore_weights="{}"')
    example = _example(model, args, kwargs, input_names, output_names)
    output_axes = dynamic_dims.read_both(example, dynamic_axes, dynamic_shapes, model)
    dynamic_dims.separate_unequal_axes(example)

    request = Request(
        model=model,
        example=example,
        output_axes=output_axes,
        selected={},
        opset=checked_opset(opset_version, "opset_version"),
        names_opset=opset_version is not None,
        custom_opsets=_custom_opsets(custom_opsets),
        translations=declared_translations() | _translations(custom_translation_table),
        training=_mode(training),
        dynamo=_uses_dynamo(model, dynamo, fallback),
        fallback=fallback,
        script_options={"operator_export_type": operator_export_type, "autograd_inlining": autograd_inlining},
        from_metadata=_from_metadata(model, export_modules_as_functions),
        weights_are_inputs=bool(keep_initializers_as_inputs) or not export_params,
        optimizer=_optimizer(folds=do_constant_folding) if optimize else None,
        pipeline=Pipeline(passes or ()),
    )

    folder = Path(artifacts_dir)
    with (
        with_diagnostics(folder, verbose=bool(verbose), report=report, profile=profile),
        torch_private.patching,
        contextlib.nullcontext() if weights is None else checkpoint.with_weights(model, weights, ignored),
    ):
        with collection_paused():
            request = _with_selection(request, export_modules_as_functions)
            traced, comparison = _build(request, has_checkpoint=weights is not None, verify=verify)
        warn_if_invalid(traced.model)
        program = ONNXProgram(traced, example)
        _warn_of_unused_arguments(
            request, traced.capture, has_table=bool(custom_translation_table), dumps=dump_exported_program
        )
        if dump_exported_program:
            _dump(program, folder)
        saved = _save(program, f, export_params, external_data)
        if comparison is not None:
            comparison.verify(saved)
    return program


def _build(
    request: Request, *, has_checkpoint: bool, verify: bool
) -> tuple[TracedModel, "PyTorchComparison | None"]:
    """Capture, translate and rewrite the model. With `verify`, also return what compares it with PyTorch."""
    traced = trace(request, {path: selected.module for path, selected in request.selected.items()})
    if has_checkpoint:
        checkpoint.require_values(traced.model)
    finishing.apply_names(traced, request)
    folded = finishing.finish(traced, request)
    if not verify:
        finishing.run_passes(traced.model, request, folded)
        return traced, None

    from onnxpass.exporter.verify.against_pytorch import PyTorchComparison  # It needs onnxruntime.

    comparison = PyTorchComparison(traced, request)
    finishing.run_passes(traced.model, request, folded, comparison.verifier)
    return traced, comparison


def _dump(program: ONNXProgram, folder: Path) -> None:
    """Save the ExportedProgram, which every capture but TorchScript's has."""
    if program.capture != "torchscript":
        folder.mkdir(parents=True, exist_ok=True)
        torch.export.save(program.exported_program, folder / "onnx_export.pt2")


def _save(
    program: ONNXProgram, f: Destination | None, export_params: bool, external_data: bool | None
) -> ir.Model | Path:
    """Save the model if `f` is given. Return what to verify: the file if it is complete, else the model."""
    if f is not None:
        program.save(f, include_initializers=export_params, external_data=external_data)
    elif not export_params or external_data is not None:
        warn("export_params and external_data need `f`; or pass them to `save`")
    return Path(f) if isinstance(f, str | os.PathLike) and export_params else program.model


def _with_selection(request: Request, wanted: Any) -> Request:
    """Return the request with the modules that become functions: the `wanted` ones and the plugins."""
    if isinstance(request.model, torch.export.ExportedProgram):
        return request
    plugins = request.pipeline.declared_goal().plugins

    @functools.cache
    def repeated() -> set[str]:
        """Return the paths that `auto` selects. Only a graph shows them, so this costs a capture."""
        with warnings.catch_warnings(action="ignore"):
            bare = dataclasses.replace(request, selected=selection.select(request.model, False, plugins))
            model = trace(bare, {}).model
        RemoveDeadCode()(model)
        return {block.path for block in repeated_blocks(ModuleIndex(model), Roles(model), exact=False)}

    return dataclasses.replace(request, selected=selection.select(request.model, wanted, plugins, repeated))


def _check_takes_weights(model: Any, dynamo: bool, fallback: bool) -> None:
    is_program = isinstance(model, torch.export.ExportedProgram)
    if is_program or fallback or not _uses_dynamo(model, dynamo, fallback):
        raise InputError("weights needs a module and torch.export; leave out fallback and dynamo=False")


def _check_model(model: Any) -> None:
    """Refuse what is neither a module nor a program, and a module whose weights are still lazy."""
    if isinstance(model, torch.export.ExportedProgram):
        return
    if not isinstance(model, torch.nn.Module | torch.jit.ScriptFunction):
        raise InputError(
            f"export takes a torch.nn.Module or an ExportedProgram, not a {type(model).__name__}"
        )
    weights = (
        [*model.named_parameters(), *model.named_buffers()] if isinstance(model, torch.nn.Module) else []
    )
    if lazy := [name for name, weight in weights if torch.nn.parameter.is_lazy(weight)]:
        raise InputError(f"{lazy[0]} is lazy and has no value yet; run the module once before you export it")


def _example(model: Any, args: Any, kwargs: Any, input_names: Any, output_names: Any) -> Example:
    """Bind the example to `forward`. An ExportedProgram's own inputs serve if none are given."""
    if isinstance(model, torch.export.ExportedProgram):
        if (args is None or (isinstance(args, tuple) and not args)) and not kwargs:
            if model.example_inputs is None:
                raise InputError("this ExportedProgram holds no example inputs; pass some as `args`")
            args, kwargs = model.example_inputs
        model = model.module()
    return Example(model, args, kwargs, input_names, output_names)


def _optimizer(*, folds: bool) -> Pipeline:
    return Pipeline("optimize" if folds else _WITHOUT_FOLDING)


def _from_metadata(program: Any, wanted: Any) -> ToFunctions | None:
    """Return the pass that forms an ExportedProgram's functions, since its calls cannot be hooked."""
    if not wanted or not isinstance(program, torch.export.ExportedProgram):
        return None
    warn(
        "an ExportedProgram does not record its modules' signatures, so the functions' inputs are in the "
        "order of their use; pass the module itself for exact ones"
    )
    if wanted is True:
        stacks = (node.meta.get("nn_module_stack", {}) for node in program.graph.nodes)
        wanted = {kind for stack in stacks for _, kind in stack.values() if "." in kind}
    return ToFunctions(wanted)


def checked_opset(version: int | None, argument: str) -> int:
    """Return the opset to export in, or PyTorch's default for None. `argument` is the name for errors."""
    newest = onnx.defs.onnx_opset_version()
    if version is not None and (not isinstance(version, int) or not _OLDEST_OPSET <= version <= newest):
        raise InputError(f"{argument} takes a number from {_OLDEST_OPSET} to {newest}, not {version!r}")
    return version or torch_private.DEFAULT_OPSET


def _custom_opsets(versions: Any) -> Mapping[str, int]:
    if not versions:
        return {}
    if not isinstance(versions, Mapping) or not all(type(v) is int and v > 0 for v in versions.values()):
        raise InputError(f"custom_opsets takes a dict from domains to versions, not {versions!r}")
    if {"", "ai.onnx"} & set(versions):
        raise InputError("custom_opsets cannot set the version of ONNX's own ops; use opset_version")
    return versions


def _mode(training: Any) -> bool | None:
    """Return whether to export in training mode, or None to keep each module's mode."""
    if isinstance(training, bool):
        return training
    if not isinstance(training, torch.onnx.TrainingMode):
        raise InputError(f"training takes a torch.onnx.TrainingMode, not {training!r}")
    return _MODES[training.name]


def _uses_dynamo(model: Any, dynamo: bool, fallback: bool) -> bool:
    """Whether to capture with torch.export. Raises if the model cannot be captured as asked."""
    if isinstance(model, torch.export.ExportedProgram):
        if not dynamo:
            raise InputError("TorchScript cannot export an ExportedProgram; leave out dynamo=False")
        return True
    if not isinstance(model, torch.jit.ScriptModule | torch.jit.ScriptFunction):
        return dynamo
    if dynamo and not fallback:
        raise InputError("only TorchScript can export a scripted module; pass fallback=True or dynamo=False")
    return False


def _translations(table: Mapping[Any, Any] | None) -> dict[Any, Callable[..., Any]]:
    """Check `custom_translation_table`, and key it by overload."""
    if not table:
        return {}
    if wrong := [op for op, translation in table.items() if not callable(translation)]:
        raise InputError(
            f"custom_translation_table needs one function for {wrong[0]}, not {table[wrong[0]]!r}"
        )
    return {torch_private.overload_of(op): translation for op, translation in table.items()}


def _warn_of_unused_arguments(request: Request, capture: str, *, has_table: bool, dumps: bool) -> None:
    """Warn of each argument that only another kind of capture would have used."""
    if capture == "torchscript":
        given = {"custom_translation_table": has_table, "dump_exported_program": dumps}
    else:
        options = request.script_options
        given = {
            "operator_export_type": options["operator_export_type"] != torch.onnx.OperatorExportTypes.ONNX,
            "autograd_inlining": not options["autograd_inlining"],
            "training": capture == "exported-program" and request.training is True,
        }
    for argument, is_given in given.items():
        if is_given:
            warn(f"{argument} has no effect on an export by {capture} capture")
