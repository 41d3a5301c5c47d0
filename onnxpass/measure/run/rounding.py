"""Making the CPU provider round as a half-precision model says.

It has few kernels for bfloat16. It computes most float16 ops in float32, and drops the casts between them,
which hides overflow. So each such op is given casts of its own, which it keeps:

    y = Op(x)      →      y = Cast<to = float16>(Op(Cast<to = float32>(x)))
"""

import onnx_ir as ir

from onnxpass.graph.builder import Builder
from onnxpass.graph.editing import replace_values, successor_of
from onnxpass.graph.inference import Inference, opset_of
from onnxpass.graph.names import Names
from onnxpass.graph.walking import all_graphs, nested_nodes, subgraphs, values_of

HALVES = (ir.DataType.FLOAT16, ir.DataType.BFLOAT16)
_ROUNDED = "onnxpass.measure.rounded"
_AS_THEY_ARE = ("BitCast", "Cast", "CastLike", "Constant", "Shape", "Size")
_DOMAINS = ("", "com.microsoft")
_TYPE_ATTRIBUTES = ("dtype", "output_dtype", "to")


def has_halves(model: ir.Model) -> bool:
    for graph in all_graphs(model):
        tensors = (value.const_value for value in graph.initializers.values())
        if any(item and item.dtype in HALVES for item in (*values_of(graph), *tensors)):
            return True
        if any(_half_attributes(node) for node in graph):
            return True
    return False


def is_rounded(node: ir.Node) -> bool:
    """Whether the node worked in half precision before `round_each_op`."""
    return _ROUNDED in node.meta


def round_each_op(model: ir.Model) -> None:
    """Change a model without functions. Every value keeps its name and its type."""
    inference, names = Inference(model), Names.of_values(model)
    build = Builder(names, Names(node.name for node in nested_nodes(model.graph)))
    inference.walk(model.graph, opset_of(model.graph))
    successors: dict[ir.Graph, dict[ir.Value, ir.Value]] = {}
    for node in list(nested_nodes(model.graph)):
        inputs = [None if value is None else inference.fact(value).dtype for value in node.inputs]
        outputs = {value: inference.fact(value).dtype for value in node.outputs if value.name}
        is_half = any(dtype in HALVES for dtype in (*inputs, *outputs.values()))
        is_typed = None not in outputs.values() and inputs.count(None) == node.inputs.count(None)
        if not (is_half and is_typed) or node.op_type in _AS_THEY_ARE or node.domain not in _DOMAINS:
            continue
        is_lookup = node.op_type == "Gather" and node.inputs[0] and node.inputs[0].is_initializer()
        if is_lookup or subgraphs(node) or node.graph is None:  # A table is too large to widen for that.
            continue
        node.meta[_ROUNDED] = True
        for index, (value, dtype) in enumerate(zip(node.inputs, inputs, strict=True)):
            if value is not None and dtype in HALVES:
                node.replace_input_with(index, build.before(node).op("Cast", value, to=ir.DataType.FLOAT))
        for attribute in _half_attributes(node):
            wide_value = (
                ir.tensor(attribute.value.numpy().astype("float32")) if attribute.name == "value" else 1
            )
            node.attributes[attribute.name] = ir.Attr(attribute.name, attribute.type, wide_value)
        for value, dtype in outputs.items():
            if dtype in HALVES:
                successors.setdefault(node.graph, {})[value] = rounded = successor_of(value)
                rounded.type = ir.TensorType(dtype)
    for graph, replacements in successors.items():
        replace_values(graph, replacements)
        for value, rounded in replacements.items():
            value.name, value.type = names.fresh(f"{value.name}.unrounded"), ir.TensorType(ir.DataType.FLOAT)
            if (maker := value.producer()) is not None and rounded.dtype is not None:
                build.after(maker).node("Cast", value, to=rounded.dtype, outputs=[rounded])


def _half_attributes(node: ir.Node) -> list[ir.Attr]:
    return [
        attribute
        for name, attribute in node.attributes.data.items()
        if (name in _TYPE_ATTRIBUTES and attribute.value in HALVES)
        or (name == "value" and getattr(attribute.value, "dtype", None) in HALVES)
    ]
