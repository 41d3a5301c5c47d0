"""Adapting a model's functions to TensorRT's parser."""

from collections.abc import Iterator

import onnx_ir as ir

from onnxpass.graph.calls import call_depths, calls_by_function, calls_in, references_of
from onnxpass.graph.constants import is_constant_node
from onnxpass.graph.names import Names
from onnxpass.graph.walking import is_pinned, nested_nodes
from onnxpass.rewrite.functions.inlining import inline
from onnxpass.targets.function_fixes import give_unique_names, separate_input_names, separate_outputs
from onnxpass.targets.tensorrt.functions import MAX_DEPTH, misread_references
from onnxpass.targets.tensorrt.ops import CONSTANT_OPERANDS
from onnxpass.targets.tensorrt.quantizers import dequantize_before_calls, with_repeated_quantizers
from onnxpass.targets.tensorrt.specializing import specialize


def adapt(model: ir.Model) -> Iterator[str]:
    """Inline, rename and split functions until the parser reads them rightly. Yield each change."""
    yield from dequantize_before_calls(model)
    while unreadable := _to_inline(model):
        inline(model, unreadable)
        yield from (f"inlined {function.name}" for function in unreadable)
    yield from give_unique_names(model, avoid_standard_ops=True)
    yield from separate_outputs(model)
    yield from specialize(model, lambda f: {*misread_references(f, model), *_steering_attributes(f)})
    yield from _name_all_outputs(model)
    yield from separate_input_names(model)


def _to_inline(model: ir.Model) -> list[ir.Function]:
    """Return the functions that are nested too deep, quantize, or get a reference from their caller."""
    calls = (call for function in model.functions.values() for call in calls_in(function, model))
    handed_down = {model.functions[call.op_identifier()] for call in calls if references_of(call)}
    depths = call_depths(model)
    unreadable = handed_down.union(with_repeated_quantizers(model))
    return [f for f, depth in depths.items() if (f in unreadable or depth > MAX_DEPTH) and not is_pinned(f)]


def computed_operands(node: ir.Node) -> list[ir.Node]:
    """Return the producers of those operands of the node that TensorRT needs as constants."""
    operands = (v for at, v in enumerate(node.inputs) if v and at in CONSTANT_OPERANDS.get(node.op_type, ()))
    return [
        producer for value in operands if (producer := value.producer()) and not is_constant_node(producer)
    ]


def _steering_attributes(function: ir.Function) -> set[str]:
    """Return the function's attributes from which an operand is computed that TensorRT needs constant.

    Once their values are written into the body, that operand can be folded.
    """
    pending = [producer for node in nested_nodes(function.graph) for producer in computed_operands(node)]
    seen = set(pending)
    for node in pending:
        producers = set(() if node.op_type in ("Shape", "Size") else node.predecessors()) - seen
        pending += producers
        seen |= producers
    return {str(reference.ref_attr_name) for node in seen for reference in references_of(node)}


def _name_all_outputs(model: ir.Model) -> Iterator[str]:
    """Name the unused outputs of each call, since TensorRT rejects a call that leaves one out."""
    names = Names.of_values(model)
    for function, calls in calls_by_function(model).items():
        count = len(function.outputs)
        lacking = [call for call in calls if sum(bool(value.name) for value in call.outputs) < count]
        for call in lacking:
            call.resize_outputs(count)
            for value in call.outputs:
                value.name = value.name or names.fresh(f"{call.name or function.name}.unused")
        if lacking:
            yield f"named the unused outputs of {function.name}"
