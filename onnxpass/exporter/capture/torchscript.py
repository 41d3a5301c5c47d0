"""The TorchScript exporter, for `fallback=True` and `dynamo=False`."""

import contextlib
import tempfile
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import onnx_ir as ir
import torch

from onnxpass.exporter import torch_private
from onnxpass.exporter.capture.flat_module import ROOT, FlatModule, as_tensor, without_root
from onnxpass.exporter.capture.module_state import preserved
from onnxpass.exporter.capture.torch_export import model_inputs
from onnxpass.exporter.capture.traced_values import PythonRead, PythonReads, ReadCheck, add_checks, may_fail
from onnxpass.exporter.functions import markers
from onnxpass.exporter.inputs import trees
from onnxpass.exporter.inputs.example import ExampleInput
from onnxpass.exporter.inputs.example_sizes import Resizer, varied
from onnxpass.exporter.inputs.request import Request, TracedModel
from onnxpass.exporter.messages import export_error
from onnxpass.exporter.translate import to_onnx, user_names
from onnxpass.exporter.translate.custom_ops import declared_symbolics
from onnxpass.exporter.verify.eager import as_array, run_eagerly
from onnxpass.graph.names import rename_values
from onnxpass.graph.scopes import Frame, scope_of, set_scope
from onnxpass.graph.walking import all_nodes
from onnxpass.measure.compare import compare
from onnxpass.passes import RemoveDeadCode

# A symbolic registered for this opset serves all others.
_FIRST_OPSET = 9


class _WithMarks(FlatModule):
    """Also returns the markers and the reads' flags, since TorchScript drops whatever no output needs."""

    marks: list[torch.Tensor]
    reads: list[PythonRead]

    def forward(self, *inputs: Any) -> tuple[Any, ...]:
        self.marks.clear()
        with PythonReads() as reads:
            results = super().forward(*inputs)
        self.reads[:] = reads.found
        return (*results, *self.marks, *(read.differs for read in self.reads))


def trace(request: Request, recorded: Mapping[str, torch.nn.Module]) -> TracedModel:
    """Export with TorchScript. `recorded` has the modules whose calls get markers."""
    example = request.example
    inputs = model_inputs(request.example)
    values = _tensors(inputs, Resizer(example).values({}))
    names = [f"{ROOT}:{index}" for index in range(len(inputs))]
    axes = {
        name: {i: axis.name for i, axis in leaf.axes.items()}
        for name, leaf in zip(names, inputs, strict=True)
    }
    flat = _WithMarks(request.model, example, inputs, ties_axes=False)
    flat.marks, flat.reads = [], []
    with (
        preserved(flat, training=request.training, runs=True),
        _registered({"onnxpass::mark": _mark, **declared_symbolics()}),
        tempfile.TemporaryDirectory() as folder,
        warnings.catch_warnings(),
    ):
        warnings.simplefilter("ignore", DeprecationWarning)
        warnings.filterwarnings("ignore", "no signature found")
        markers.record_calls(recorded, request.plugins, flat.marks)
        is_scripted = isinstance(request.model, torch.jit.ScriptModule)
        try:
            torch.onnx.export(
                torch.jit.trace(flat, values, check_trace=False) if is_scripted else flat,
                values,
                str(Path(folder, "model.onnx")),
                dynamo=False,
                input_names=names,
                dynamic_axes=axes,
                opset_version=request.opset,
                training=torch.onnx.TrainingMode.PRESERVE,
                do_constant_folding=False,
                **request.script_options,
            )
        except Exception as error:
            raise export_error(error, request.model, "traced by TorchScript", "change that line") from error
        places = [read.place for read in flat.reads]
        model = ir.external_data.load_to_model(ir.load(Path(folder, "model.onnx")))

    _remove_wrapper(model, request.model)
    kept = {value.name for value in model.graph.inputs}
    traced = TracedModel(
        model, [leaf for name, leaf in zip(names, inputs, strict=True) if name in kept], "torchscript"
    )
    if places:
        _check_reads(traced, request, flat, places)
    return traced


def _remove_wrapper(model: ir.Model, root: Any) -> None:
    """Take out what `_WithMarks` left in the outputs, names and scopes, and adopt the user's functions."""
    to_onnx.drop_mark_outputs(model)
    to_onnx.adopt_functions(model, {})
    user_names.drop_root(model)
    marked = [(i, v) for i, v in enumerate(model.graph.outputs) if markers.DOMAIN in (v.name or "")]
    rename_values(model.graph, {value: f"output_{index}" for index, value in marked})
    _write_scopes(model, root)


def _tensors(inputs: Sequence[ExampleInput], values: Mapping[trees.Path, Any]) -> tuple[torch.Tensor, ...]:
    return tuple(as_tensor(values.get(leaf.path, leaf.value)) for leaf in inputs)


def _check_reads(traced: TracedModel, request: Request, flat: _WithMarks, places: Sequence[str]) -> None:
    """Make the model fail if a tensor that Python read during tracing would now be read otherwise.

    The graph's last outputs are a flag for each such read, and are removed.
    """
    model = traced.model
    flags = list(model.graph.outputs)[-len(places) :]
    # A plugin's signature has no room for a flag, and its kernel replaces the traced code.
    needed = [
        index
        for index, varies in enumerate(may_fail(model, flags))
        if varies and not _is_inside(flags[index], request.plugins)
    ]
    for _ in flags:
        model.graph.outputs.pop()
    if needed:
        shortcuts = list(_shortcuts(traced, request, flat, len(places)))
        harmless = {index: [axis for axis, flipped in shortcuts if flipped[index]] for index in needed}
        add_checks(model, [ReadCheck(flags[index], places[index], harmless[index]) for index in needed])
    RemoveDeadCode()(model)


def _is_inside(value: ir.Value, paths: Sequence[str]) -> bool:
    """Whether the value is produced inside one of these modules."""
    node = value.producer()
    return node is not None and any(frame.path in paths for frame in scope_of(node))


def _shortcuts(
    traced: TracedModel, request: Request, flat: _WithMarks, count: int
) -> Iterator[tuple[tuple[ir.Value, int], Sequence[Any]]]:
    """Yield each input axis at whose size 1 the trace still gives PyTorch's results, with the flags there.

    The model's code then only took a shortcut for that size. The flags are the last `count` outputs.
    """
    resizer, inputs = Resizer(request.example), model_inputs(request.example)
    axes = {
        axis.name: (value, index)
        for value, leaf in zip(traced.model.graph.inputs, traced.inputs, strict=False)
        for index, axis in leaf.axes.items()
    }
    script = None
    for name, axis in axes.items():
        values, copies = (varied(resizer.values(resizer.changed({name: 1}))) for _ in range(2))
        # The module or the trace may reject that size, in any way.
        with contextlib.suppress(Exception), warnings.catch_warnings(action="ignore"), torch.no_grad():
            expected = run_eagerly(request.model, request.example, values, request.training)
            with preserved(flat, training=request.training, runs=True):
                script = script or torch.jit.trace(
                    flat, _tensors(inputs, resizer.values({})), check_trace=False
                )
                results = [as_array(tensor) for tensor in script(*_tensors(inputs, copies))]
            if compare(expected, results[:-count]).close:
                yield axis, results[-count:]


@contextlib.contextmanager
def _registered(symbolics: Mapping[str, Callable[..., Any]]) -> Iterator[None]:
    """Register the symbolic functions with torch.onnx inside the block."""
    for name, symbolic in symbolics.items():
        torch.onnx.register_custom_op_symbolic(name, symbolic, _FIRST_OPSET)
    try:
        yield
    finally:
        for name in symbolics:
            torch.onnx.unregister_custom_op_symbolic(name, _FIRST_OPSET)


def _mark(g: Any, tensors: Any, path: Any, labels: Any, closes: Any) -> Any:
    """Build a marker's node. This is the symbolic function of `onnxpass::mark`."""
    tensors, path, labels, closes = map(torch_private.script_constant, (tensors, path, labels, closes))
    node = g.op(f"{markers.DOMAIN}::{markers.MARK}", *tensors, path_s=path, labels_s=labels, closes_i=closes)
    return node.setType(torch.TensorType.create_from_tensor(torch.empty(0)))


def _write_scopes(model: ir.Model, root: Any) -> None:
    """Record each node's module paths and classes as the dynamo exporter does, from its TorchScript name."""
    modules = dict(root.named_modules()) if isinstance(root, torch.nn.Module) else {}
    classes = {path: f"{type(m).__module__}.{type(m).__qualname__}" for path, m in modules.items()}
    for node in all_nodes(model):
        paths = [without_root(frame.path) for frame in scope_of(node)[1:]]
        set_scope(node, tuple(Frame(path, classes.get(path, "")) for path in paths))
        node.name = (node.name or "").removeprefix(f"/{ROOT}")
    model.ir_version = max(model.ir_version, 10)  # The first in which a node can hold metadata.
