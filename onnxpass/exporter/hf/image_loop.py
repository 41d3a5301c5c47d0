"""Wrapping a graph for one image in a Loop over a padded batch.

encode(image)   ->   Concat(encode(pixel_values[i, :, :h, :w]) for i, (h, w) in enumerate(image_sizes))
"""

import numpy as np
import onnx_ir as ir

from onnxpass.analysis.graphs import nested_values

_INT = ir.TensorType(ir.DataType.INT64)
_BOOL = ir.TensorType(ir.DataType.BOOL)


def loop_over_images(model: ir.Model, count_axis: str) -> None:
    """Run the graph on each image, cut to its row of `image_sizes`, and join the rows of the results."""
    graph = model.graph
    (image,), (features,) = graph.inputs, graph.outputs
    assert image.shape and features.shape and features.dtype
    pixels = ir.Value(name=image.name, type=image.type, shape=ir.Shape([count_axis, *image.shape[1:]]))
    sizes = ir.Value(name="image_sizes", type=_INT, shape=ir.Shape([count_axis, 2]))
    width = features.shape[1]
    assert isinstance(width, int)
    joined = ir.Value(name=features.name, type=features.type, shape=ir.Shape(["num_image_tokens", width]))
    features.name = "loop.features"
    nodes = list(graph)
    # Inside the loop, "height" and "width" would name other sizes than outside.
    for value in nested_values(graph):
        if value.shape is not None and not value.is_initializer():
            value.shape = ir.Shape([size if isinstance(size, int) else None for size in value.shape])
    graph.outputs.clear()
    graph.remove(nodes)

    index = ir.Value(name="loop.index", type=_INT, shape=ir.Shape([]))
    going = ir.Value(name="loop.going", type=_BOOL, shape=ir.Shape([]))
    earlier = ir.Value(name="loop.earlier", type=features.type, shape=ir.Shape([None, width]))
    body = ir.Graph([index, going, earlier], [], nodes=[], name="one_image")
    one = _add(body, "Gather", "padded", pixels, _add(body, "Reshape", "row", index, _ints(body, "flat", 1)))
    ends = _add(body, "Gather", "size", sizes, index)
    cut = _add(body, "Slice", "image", one, _ints(body, "starts", 0, 0), ends, _ints(body, "axes", 2, 3))
    image.replace_all_uses_with(cut)
    body.extend(nodes)
    results = _add(body, "Identity", "still", going), _add(body, "Concat", "all", earlier, features, axis=0)
    for result, like in zip(results, (going, earlier), strict=True):
        result.type, result.shape = like.type, like.shape and like.shape.copy()
    body.outputs.extend(results)

    graph.inputs.clear()
    graph.inputs.extend([pixels, sizes])
    first = _add(graph, "Constant", "first", value=ir.tensor(np.array(0, np.int64)))
    count = _add(graph, "Gather", "count", _add(graph, "Shape", "shape", sizes), first)
    always = _add(graph, "Constant", "always", value=ir.tensor(np.array(True)))
    none = _add(graph, "Constant", "none", value=ir.tensor(np.zeros((0, width), features.dtype.numpy())))
    graph.append(ir.node("Loop", [count, always, none], {"body": body}, outputs=[joined], name="loop"))
    graph.outputs.append(joined)


def _add(graph: ir.Graph, op_type: str, name: str, *inputs: ir.Value, **attributes: object) -> ir.Value:
    output = ir.Value(name=f"loop.{name}")
    graph.append(ir.node(op_type, inputs, attributes, outputs=[output], name=output.name))  # type: ignore[arg-type]
    return output


def _ints(graph: ir.Graph, name: str, *numbers: int) -> ir.Value:
    return _add(graph, "Constant", name, value=ir.tensor(np.array(numbers, np.int64)))
