"""Wrapping a graph for one image in a Loop over a padded batch.

encode(image)   ->   Concat(encode(pixel_values[i, :, :h, :w]) for i, (h, w) in enumerate(image_sizes))
"""

import numpy as np
import onnx_ir as ir

from onnxpass.graph.builder import Builder
from onnxpass.graph.names import Names
from onnxpass.graph.walking import nested_values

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
    names = Names.of_values(model)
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
    build = Builder(names).into(body.append)
    op, constant = build.op, build.constant
    one = op("Gather", pixels, op("Reshape", index, constant([1])))
    image.replace_all_uses_with(
        op("Slice", one, constant([0, 0]), op("Gather", sizes, index), constant([2, 3]))
    )
    body.extend(nodes)
    results = op("Identity", going), op("Concat", earlier, features, axis=0)
    for result, like in zip(results, (going, earlier), strict=True):
        result.type = like.type
        result.shape = like.shape and like.shape.copy()
    body.outputs.extend(results)

    graph.inputs.clear()
    graph.inputs.extend([pixels, sizes])
    build.into(graph.append)
    count = op("Gather", op("Shape", sizes), constant(0))
    op(
        "Loop",
        count,
        constant(True),
        constant(np.zeros((0, width)), features.dtype),
        body=body,
        outputs=[joined],
    )
    graph.outputs.append(joined)
