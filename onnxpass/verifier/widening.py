"""Computing in float32 what a model computes in bfloat16, for which the CPU provider has few kernels."""

import onnx_ir as ir

from onnxpass.analysis.graphs import all_graphs, nested_graphs, values_of
from onnxpass.passes.editing import Names, successor_of

_NARROW, _WIDE = ir.DataType.BFLOAT16, ir.DataType.FLOAT


def has_bfloat16(model: ir.Model) -> bool:
    return any(_dtype(value) == _NARROW for graph in all_graphs(model) for value in values_of(graph))


def widen(model: ir.Model) -> None:
    """Change a model without functions. Its inputs, outputs and weights keep their types."""
    main, names = model.graph, Names.of_values(model)
    narrow_outputs = [value for value in main.outputs if value.dtype == _NARROW and value.producer()]
    for graph in list(nested_graphs(main)):
        stored = dict.fromkeys((*graph.initializers.values(), *(graph.inputs if graph is main else ())))
        for value in values_of(graph):
            if value.dtype == _NARROW and value not in stored:
                value.type = ir.TensorType(_WIDE) if isinstance(value.type, ir.TensorType) else None
        for node in graph:
            _widen_attributes(node)
        for value in stored:
            if _dtype(value) == _NARROW and (uses := value.uses()):
                cast = _cast(value, _WIDE, ir.Value(name=names.fresh(f"{value.name}.float32")))
                for node, index in uses:
                    node.replace_input_with(index, cast.outputs[0])
                graph.insert_before(graph[0], cast)
    for value in dict.fromkeys(narrow_outputs):
        output = successor_of(value)
        output.type, value.name = ir.TensorType(_NARROW), names.fresh(f"{value.name}.float32")
        main.append(_cast(value, _NARROW, output))
        main.outputs[main.outputs.index(value)] = output


def _dtype(value: ir.Value) -> ir.DataType | None:
    return value.dtype if value.const_value is None else value.const_value.dtype


def _widen_attributes(node: ir.Node) -> None:
    for name, attribute in list(node.attributes.items()):
        if name in ("to", "dtype", "output_dtype") and attribute.value == _NARROW:
            node.attributes[name] = ir.AttrInt64(name, _WIDE)
        elif attribute.type == ir.AttributeType.TENSOR and attribute.as_tensor().dtype == _NARROW:
            node.attributes[name] = ir.AttrTensor(
                name, ir.tensor(attribute.as_tensor().numpy().astype("float32"))
            )


def _cast(value: ir.Value, to: ir.DataType, output: ir.Value) -> ir.Node:
    return ir.node("Cast", [value], {"to": to}, outputs=[output], name=f"{output.name}.cast")
