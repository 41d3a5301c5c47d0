"""From an ExportedProgram to an unoptimized ONNX model in the opset that was asked for."""

import contextlib
import logging
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import onnx_ir as ir
import onnxscript
import torch
from onnx_ir.passes.common import InlinePass, RemoveUnusedFunctionsPass

from onnxpass.analysis.graphs import PINNED, all_nodes, nested_graphs
from onnxpass.analysis.shapes.schemas import schema_of
from onnxpass.errors import ExportError
from onnxpass.exporter import torch_private
from onnxpass.exporter.capture.flat_module import ROOT, Flat, without_root
from onnxpass.exporter.errors import warn
from onnxpass.exporter.functions import markers
from onnxpass.exporter.functions.local_sizes import localize_sizes
from onnxpass.exporter.inputs.request import Request
from onnxpass.exporter.translate import older_opsets
from onnxpass.exporter.translate.custom_ops import declared_functions
from onnxpass.exporter.translate.decomposition import decompose
from onnxpass.exporter.translate.operators import Operators
from onnxpass.exporter.translate.symbolic_methods import add_function

logger = logging.getLogger(__name__)

Translations = Mapping[Any, Callable[..., Any]]


def convert(program: Any, request: Request) -> tuple[ir.Model, Any]:
    """The model, in torch's own opset, and the decomposed program that it was translated from."""
    translations = {markers.mark: markers.translate_mark, **request.translations}
    operators = Operators(request.opset, translations, in_training=request.in_training)
    logger.info("decomposing")
    program = decompose(program, operators)
    _drop_root_from_scopes(program.graph_module)
    localize_sizes(program.graph_module)
    logger.info("translating")
    model = torch_private.translate(program, operators.registry)
    # Those that torch made for the branches of a `cond`, or took from its own library, are not the user's.
    InlinePass(lambda function: function.domain.startswith(("pkg.torch", "pkg.onnxscript")))(model)
    for node in all_nodes(model):
        node.meta.pop("node", None)
        if not node.outputs:
            raise ExportError(f"torch sees no outputs of {node.op_type}, which needs a return annotation")
    return model, program


def set_opset(model: ir.Model, opset: int) -> None:
    """Convert the model and keep its functions, which onnxscript's converter would inline."""
    native = model.opset_imports.setdefault("", opset)
    if opset < native:
        try:
            older_opsets.lower(model, opset)
        except older_opsets.NotExpressible as error:
            warn(
                f"the model has opset {native} and not opset_version={opset}: {error}; "
                "ask for a later opset, or pass dynamo=False"
            )
    elif opset > native:
        functions, imports = dict(model.functions), dict(model.opset_imports)
        model.functions.clear()
        with _marks_kept(model):
            onnxscript.version_converter.convert_version(model, opset, fallback=True)
        model.functions.update(functions)
        model.opset_imports.update(imports | model.opset_imports)
        if (reached := model.opset_imports[""]) != opset:
            warn(f"the model has opset {reached}: onnxscript could not convert it to opset_version={opset}")
    for node in all_nodes(model):
        node.version = None


def adopt_functions(model: ir.Model, translations: Translations) -> None:
    """Pin the user's onnxscript functions, and give them the model's opset."""
    for given in (*declared_functions(), *translations.values()):
        if isinstance(given, onnxscript.OnnxFunction):
            add_function(model, given)  # torch leaves out the functions that one calls.
    RemoveUnusedFunctionsPass()(model)  # type: ignore[no-untyped-call]
    opset = model.opset_imports[""]
    for function in model.functions.values():
        function.metadata_props[PINNED] = "true"
        # The converter refuses reference attributes, and most ops do not change between opsets.
        has_references = any(a.is_ref() for node in function.all_nodes() for a in node.attributes.values())
        if function.opset_imports.get("", opset) < opset and not has_references:
            onnxscript.version_converter.convert_version(ir.Model(function.graph, ir_version=10), opset)
        _require_unchanged_ops(function, opset)
        function.opset_imports[""] = opset
        for domain, version in {function.domain: 1, **function.opset_imports}.items():
            model.opset_imports.setdefault(domain, version)


def _require_unchanged_ops(function: ir.Function, opset: int) -> None:
    written_in = function.opset_imports.get("", opset)
    for op_type in sorted({node.op_type for node in function.all_nodes() if node.domain == ""}):
        if _interface(op_type, written_in) != _interface(op_type, opset):
            raise ExportError(
                f"function {function.name} uses {op_type} of opset {written_in}, which differs in "
                f"opset {opset}; write the function in opset {opset}, or pass opset_version={written_in}"
            )


def _interface(op_type: str, opset: int) -> object:
    """The parts of an op's schema whose change would alter a node's meaning: inputs and default axis."""
    if (schema := schema_of(op_type, opset)) is None:
        return None
    axis = schema.attributes["axis"].default_value.i if "axis" in schema.attributes else None
    return "axes" in schema.attributes, "split" in schema.attributes, schema.min_input, axis


@contextlib.contextmanager
def _marks_kept(model: ir.Model) -> Iterator[None]:
    """The converter removes dead nodes, so the marks are outputs while it runs."""
    for graph in nested_graphs(model.graph):
        graph.outputs.extend([node.outputs[0] for node in graph if markers.is_mark(node)])
    yield
    drop_mark_outputs(model)


def drop_mark_outputs(model: ir.Model) -> None:
    for graph in nested_graphs(model.graph):
        marks = {node.outputs[0] for node in graph if markers.is_mark(node)}
        kept = [value for value in graph.outputs if value not in marks]
        graph.outputs.clear()
        graph.outputs.extend(kept)


def _drop_root_from_scopes(module: torch.fx.GraphModule) -> None:
    for node in (node for inner in module.modules() for node in inner.graph.nodes):
        stack = node.meta.get("nn_module_stack", {})
        inside = {
            key: (without_root(path), kind) for key, (path, kind) in stack.items() if path.startswith(ROOT)
        }
        if inside:
            node.meta["nn_module_stack"] = inside
        elif any(kind == f"{Flat.__module__}.{Flat.__name__}" for _, kind in stack.values()):
            node.meta["nn_module_stack"] = {}
