"""Removing unused inputs, outputs and attributes from functions and from their calls."""

import itertools
from collections.abc import Container, Mapping

import onnx_ir as ir

from onnxpass.graph.calls import calls_by_function, referenced_names
from onnxpass.graph.ir_private import set_outputs
from onnxpass.graph.values import is_needed
from onnxpass.graph.walking import callees_first, is_pinned
from onnxpass.rewrite.editor import Editor


def drop_inputs(editor: Editor, keep: Container[ir.Value] = ()) -> int:
    """Drop the functions' unused inputs, except those in `keep`, and return how many.

    Callees come first, since a caller may only have handed the input on.
    """
    editor.finish()
    count = 0
    calls = None
    for function in callees_first(editor.model):
        flags = [value in keep or is_needed(value) for value in function.inputs]
        if all(flags) or is_pinned(function):
            continue
        calls = calls or calls_by_function(editor.model)
        for call in calls[function]:
            editor.change(call, call.op_type, list(itertools.compress(call.inputs, flags)))
        inputs = list(itertools.compress(function.inputs, flags))
        function.inputs.clear()
        function.inputs.extend(inputs)
        count += flags.count(False)
    editor.finish()
    return count


def drop_outputs(editor: Editor) -> None:
    """Drop the functions' outputs that are unused after every call, and what only they needed."""
    calls = calls_by_function(editor.model)
    for function in reversed(callees_first(editor.model)):
        alive = [call for call in calls[function] if call not in editor.pruner.removed]
        flags = [
            any(map(is_needed, (v for c in alive for v in c.outputs[i : i + 1])))
            for i in range(len(function.outputs))
        ]
        if all(flags) or not any(flags) or is_pinned(function):
            continue
        for call in alive:
            set_outputs(call, itertools.compress(call.outputs, flags))
        outputs = list(function.outputs)
        function.outputs.clear()
        function.outputs.extend(itertools.compress(outputs, flags))
        editor.pruner.release(outputs)


def drop_attributes(model: ir.Model, keep: Mapping[ir.Function, set[str]]) -> None:
    """Drop the unused attributes of the functions in `keep`, except those that it lists for them."""
    calls = None
    for function in callees_first(model):
        if function not in keep or not function.attributes:
            continue
        for name in function.attributes.keys() - referenced_names(function) - keep[function]:
            calls = calls or calls_by_function(model)
            for table in (function.attributes, *(call.attributes for call in calls[function])):
                table.pop(name, None)
