"""Declaring the sizes that a Slice of opset 10 gives, under names of their own.

ONNX's inference of that version hands on the name of the axis that was cut, and onnxruntime then gives
tensors of two sizes one buffer. Any rewrite can be what lets a name reach the Slice.
"""

import onnx_ir as ir

from onnxpass.graph.inference import opset_of
from onnxpass.graph.walking import nested_nodes
from onnxpass.ops.shapes.facts import Fact
from onnxpass.rewrite.editor import Editor

_OPSET = 10


def name_sliced_axes(editor: Editor) -> None:
    """In a model of opset 10, declare the shape of each Slice's result."""
    graph = editor.model.graph
    if opset_of(graph) != _OPSET:
        return
    for node in nested_nodes(graph):
        if node.op_type == "Slice" and editor.inference.understands(node, _OPSET) and node.inputs[0]:
            _declare(node.outputs[0], editor.fact(node.inputs[0]), editor.fact(node.outputs[0]))


def _declare(result: ir.Value, whole: Fact, part: Fact) -> None:
    if whole.shape is None or part.shape is None or part.dtype is None:
        return
    dims: list[int | str | None] = [None] * len(part.shape)
    if result.shape is not None and len(result.shape) == len(dims):
        dims = [dim if isinstance(dim, int) else dim.value for dim in result.shape]
    for axis, (before, after) in enumerate(zip(whole.shape, part.shape, strict=True)):
        if dims[axis] is None and before != after:
            dims[axis] = after if isinstance(after, int) else f"{result.name}_{axis}"
    result.dtype, result.shape = part.dtype, ir.Shape(dims)
