"""From an ExportedProgram to an unoptimized ONNX model in the opset that was asked for."""

import logging
from collections.abc import Callable, Mapping
from typing import Any

import onnx_ir as ir
import onnxscript
import torch
from onnx_ir.passes.common import InlinePass, RemoveUnusedFunctionsPass

from onnxpass.errors import ExportError
from onnxpass.exporter import torch_private
from onnxpass.exporter.blocks import repeat_ops
from onnxpass.exporter.blocks.borrowed_sizes import Lenders, drop_unread_sizes, give_sizes
from onnxpass.exporter.capture.flat_module import ROOT, FlatModule, without_root
from onnxpass.exporter.functions import markers
from onnxpass.exporter.functions.local_sizes import localize_sizes
from onnxpass.exporter.inputs.request import Request
from onnxpass.exporter.messages import warn
from onnxpass.exporter.translate.custom_ops import declared_functions
from onnxpass.exporter.translate.decomposition import decompose
from onnxpass.exporter.translate.operators import Operators
from onnxpass.exporter.translate.operators.rounded_sizes import sizes_in_double
from onnxpass.exporter.weights.stored import point_at_stored
from onnxpass.framework.rollback import restored_on_error
from onnxpass.graph.walking import PINNED, all_nodes, nested_graphs
from onnxpass.opsets import conversion as opsets
from onnxpass.rewrite.functions.onnxscript_import import add_script_function, import_domains

logger = logging.getLogger(__name__)

Translations = Mapping[Any, Callable[..., Any]]


def convert(program: Any, request: Request, lenders: Lenders) -> tuple[ir.Model, Any]:
    """Return the ONNX model, in torch's own opset, and the decomposed program that it was translated from."""
    translations = {markers.mark: markers.translate_mark, **repeat_ops.TRANSLATIONS, **request.translations}
    operators = Operators(request.opset, translations, in_training=request.in_training)
    logger.info("decomposing")
    drop_unread_sizes(program)
    program = decompose(program, operators)
    give_sizes(program, lenders, to_all=True)
    _drop_root_from_scopes(program.graph_module)
    localize_sizes(program.graph_module)
    logger.info("translating")
    with sizes_in_double(program.graph_module):
        model = torch_private.translate(program, operators.registry)
    point_at_stored(model)
    # Those that torch made for the branches of a `cond`, or took from its own library, are not the user's.
    InlinePass(lambda function: function.domain.startswith(("pkg.torch", "pkg.onnxscript")))(model)
    for node in all_nodes(model):
        node.meta.pop("node", None)
        if not node.outputs:
            raise ExportError(f"torch sees no outputs of {node.op_type}, which needs a return annotation")
    return model, program


def set_opset(model: ir.Model, opset: int) -> None:
    """Convert the model to the opset, or leave it in a later one with a warning."""
    model.opset_imports.setdefault("", opset)
    for node in all_nodes(model):
        node.version = None
    _pin_functions(model)
    try:
        if opset < opsets.OLDEST_TARGET:
            raise opsets.OpsetError(f"the oldest opset that torch.export leads to is {opsets.OLDEST_TARGET}")
        with restored_on_error(model):
            opsets.convert(model, opset, opsets.newer_nodes(model))
    except opsets.OpsetError as error:
        opsets.raise_to_fit(model)
        warn(
            f"the model has opset {model.opset_imports['']} and not opset_version={opset}: "
            f"{error.problem}; ask for a later opset, or pass dynamo=False"
        )


def adopt_functions(model: ir.Model, translations: Translations) -> None:
    """Pin the user's onnxscript functions, and give them the model's opset."""
    for given in (*declared_functions(), *translations.values()):
        if isinstance(given, onnxscript.OnnxFunction):
            add_script_function(model, given)  # torch leaves out the functions that one calls.
    RemoveUnusedFunctionsPass()(model)  # type: ignore[no-untyped-call]
    _pin_functions(model)
    for function in model.functions.values():
        import_domains(model, function)
    try:
        opsets.align(model)
    except opsets.OpsetError as error:
        raise ExportError(
            f"{error.problem}; write the function in the model's opset, or pass opset_version"
        ) from None


def _pin_functions(model: ir.Model) -> None:
    for function in model.functions.values():
        function.metadata_props[PINNED] = "true"


def drop_mark_outputs(model: ir.Model) -> None:
    """Remove the markers' results from the outputs, where they kept TorchScript from dropping them."""
    for graph in nested_graphs(model.graph):
        marks = {node.outputs[0] for node in graph if markers.is_mark(node)}
        kept = [value for value in graph.outputs if value not in marks]
        graph.outputs.clear()
        graph.outputs.extend(kept)


def _drop_root_from_scopes(module: torch.fx.GraphModule) -> None:
    """Take the wrapper out of each FX node's module stack."""
    for node in (node for inner in module.modules() for node in inner.graph.nodes):
        stack = node.meta.get("nn_module_stack", {})
        inside = {
            key: (without_root(path), kind) for key, (path, kind) in stack.items() if path.startswith(ROOT)
        }
        if inside:
            node.meta["nn_module_stack"] = inside
        elif any(kind == f"{FlatModule.__module__}.{FlatModule.__name__}" for _, kind in stack.values()):
            node.meta["nn_module_stack"] = {}
