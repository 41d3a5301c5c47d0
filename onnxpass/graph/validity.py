"""Running the ONNX checker on a model of any size, without reading its weights."""

import bisect
import copy

import onnx
import onnx_ir as ir

from onnxpass.errors import one_line
from onnxpass.graph.walking import all_graphs
from onnxpass.tensors.tiles import SMALL_ELEMENTS

# The checker does not look for the data of a tensor whose location starts with this.
_IN_MEMORY = "#"
# Shape inference reads lists of integers, such as the sizes of a Split.
_LONGEST_LIST = 2**16


def without_weights(model: ir.Model) -> ir.Model:
    """Return a copy of the model in which each large tensor has only its dtype and shape."""
    light = model.clone()
    for graph in all_graphs(light):
        for value in graph.initializers.values():
            if value.const_value is not None:
                value.const_value = _without_data(value.const_value)
        for node in graph:
            for name, attribute in list(node.attributes.items()):
                if attribute.type == ir.AttributeType.TENSOR and not attribute.is_ref():
                    node.attributes[name] = ir.AttrTensor(name, _without_data(attribute.as_tensor()))
    return light


def objection_to(model: ir.Model, *, full: bool = True) -> str | None:
    """Return why the checker rejects the model, or None. `full` adds strict type and shape inference."""
    try:
        return _objection(ir.to_proto(without_weights(model)), full=full)
    except ir.serde.SerdeError as error:
        return one_line(error, 300)
    except RuntimeError:  # From copying it.
        return "a node of the model reads a value before it is computed; sort the graph"


def first_rejected_node(light: ir.Model) -> tuple[ir.Node, str] | None:
    """Find by bisection the first node that the full checker rejects, and why.

    `light` is a model from `without_weights`.
    """
    proto = ir.to_proto(light)
    proto.graph.value_info.extend(proto.graph.output)
    del proto.graph.output[:]

    def objection_to_first(count: int) -> str:
        prefix = copy.deepcopy(proto)
        del prefix.graph.node[count:]
        return _objection(prefix) or ""

    if not _objection(proto):
        return None
    count = bisect.bisect(range(len(light.graph)), False, key=lambda count: bool(objection_to_first(count)))
    return (light.graph[count - 1], objection_to_first(count)) if count else None


def _objection(proto: onnx.ModelProto, *, full: bool = True) -> str | None:
    try:
        onnx.checker.check_model(proto, full_check=full)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
        return one_line(error, 300)
    return None


def _without_data(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
    is_list = tensor.dtype == ir.DataType.INT64 and len(tensor.shape) == 1
    most = _LONGEST_LIST if is_list else SMALL_ELEMENTS
    if tensor.size <= most and not isinstance(tensor, ir.ExternalTensor):
        return tensor
    shape = ir.Shape(tensor.shape.numpy())
    return ir.ExternalTensor(_IN_MEMORY, None, None, tensor.dtype, shape=shape, name=tensor.name or "")
