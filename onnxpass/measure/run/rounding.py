"""Making onnxruntime's CPU provider round each op of a half-precision model, as a GPU would.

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
from onnxpass.ops.shapes.facts import known

HALVES = (ir.DataType.FLOAT16, ir.DataType.BFLOAT16)
_ROUNDED = "onnxpass.measure.rounded"
_NEVER_WIDENED = ("BitCast", "Cast", "CastLike", "Constant", "Shape", "Size")
_DOMAINS = ("", "com.microsoft")
_TYPE_ATTRIBUTES = ("dtype", "output_dtype", "to")


def has_halves(model: ir.Model) -> bool:
    """Whether any value, weight or attribute has the dtype float16 or bfloat16."""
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
    """Wrap each half-precision op of a model without functions in casts. Values keep name and dtype."""
    names = Names.of_values(model)
    build = Builder(names, Names(node.name for node in nested_nodes(model.graph)))
    inference = Inference(model)
    inference.walk(model.graph, opset_of(model.graph))
    successors: dict[ir.Graph, dict[ir.Value, ir.Value]] = {}
    for node in list(nested_nodes(model.graph)):
        if node.graph is not None and _can_widen(node) and _is_in_half(node, inference):
            node.meta[_ROUNDED] = True
            _widen(node, inference, build)
            if rounded := _rounded_results(node, inference):
                successors.setdefault(node.graph, {}).update(rounded)
    for graph, replacements in successors.items():
        replace_values(graph, replacements)
        for wide, narrow in replacements.items():
            wide.name = names.fresh(f"{wide.name}.unrounded")
            wide.type = ir.TensorType(ir.DataType.FLOAT)
            build.after(known(wide.producer())).node("Cast", wide, to=narrow.dtype, outputs=[narrow])


def _can_widen(node: ir.Node) -> bool:
    if node.op_type in _NEVER_WIDENED or node.domain not in _DOMAINS or subgraphs(node):
        return False
    # A table is too large to widen for a lookup.
    return not (node.op_type == "Gather" and node.inputs[0] and node.inputs[0].is_initializer())


def _is_in_half(node: ir.Node, inference: Inference) -> bool:
    """Whether the dtypes of all operands and results are known, and one is a half."""
    values = (*filter(None, node.inputs), *(value for value in node.outputs if value.name))
    dtypes = {inference.fact(value).dtype for value in values}
    return None not in dtypes and not dtypes.isdisjoint(HALVES)


def _widen(node: ir.Node, inference: Inference, build: Builder) -> None:
    """Make the node compute in float32, by casting its operands and changing its attributes."""
    for index, value in enumerate(node.inputs):
        if value is not None and inference.fact(value).dtype in HALVES:
            node.replace_input_with(index, build.before(node).op("Cast", value, to=ir.DataType.FLOAT))
    for attribute in _half_attributes(node):
        is_tensor = attribute.name == "value"
        wide = ir.tensor(attribute.value.numpy().astype("float32")) if is_tensor else int(ir.DataType.FLOAT)
        node.attributes[attribute.name] = ir.Attr(attribute.name, attribute.type, wide)


def _rounded_results(node: ir.Node, inference: Inference) -> dict[ir.Value, ir.Value]:
    """Return, for each half-precision result, the value that its consumers will get instead."""
    rounded = {}
    for value in node.outputs:
        dtype = inference.fact(value).dtype
        if value.name and dtype in HALVES:
            rounded[value] = successor_of(value)
            rounded[value].type = ir.TensorType(dtype)
    return rounded


def _half_attributes(node: ir.Node) -> list[ir.Attr]:
    return [
        attribute
        for name, attribute in node.attributes.data.items()
        if (name in _TYPE_ATTRIBUTES and attribute.value in HALVES)
        or (name == "value" and getattr(attribute.value, "dtype", None) in HALVES)
    ]
