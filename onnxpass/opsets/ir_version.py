"""Finding the oldest version of the file format that holds a model. A runtime rejects any newer."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import onnx
import onnx_ir as ir

from onnxpass.graph.editing import METADATA_IR_VERSION
from onnxpass.graph.walking import all_graphs, values_of

# The newest version whose additions are listed here. A newer file may hold what is not.
_NEWEST_REVIEWED = 14
# Element types are numbered in the order in which they arrived. For each version, its last type.
_LAST_TYPES = {4: 16, 9: 20, 10: 22, 11: 23, 12: 24, 13: 26}


class Need(NamedTuple):
    """A feature of a model, and the first IR version that has it."""

    version: int
    feature: str


METADATA = Need(METADATA_IR_VERSION, "metadata on nodes and values")


def version_for_opsets(model: ir.Model) -> int:
    """Return the oldest IR version that allows the model's opsets."""
    imports = [onnx.helper.make_opsetid(*entry) for entry in model.opset_imports.items()]
    return int(onnx.helper.find_min_ir_version_for(imports, ignore_unknown=True))


def greatest_need(model: ir.Model) -> Need | None:
    """Return the feature of the model that needs the newest IR version, leaving its opsets aside."""
    if model.ir_version > _NEWEST_REVIEWED:
        return Need(model.ir_version, "what onnxpass does not know of that version")
    return max(_needs(model), default=None)


def _needs(model: ir.Model) -> Iterator[Need]:
    if model.device_configurations:
        yield Need(11, "device configurations")
    for function in model.functions.values():
        yield from _needs_of_function(function)
    for graph in all_graphs(model):
        values = values_of(graph)
        tensors = [tensor for value in values if (tensor := value.const_value) is not None]
        tensors += (tensor for node in graph for tensor in _tensors_in(node))
        if any(getattr(owner, "metadata_props", None) for owner in (graph, *graph, *values, *tensors)):
            yield METADATA
        yield from _needs_of_types(values, tensors)


def _needs_of_types(values: Iterable[ir.Value], tensors: Iterable[ir.TensorProtocol]) -> Iterator[Need]:
    types = [value.type for value in values if value.type is not None]
    if not all(isinstance(each, ir.TensorType | ir.SequenceType) for each in types):
        yield Need(8, "types other than tensors and sequences")
    dtypes = {tensor.dtype for tensor in tensors}
    dtypes |= {each.dtype for each in types if isinstance(each, ir.TensorType)}
    yield from map(_need_of_dtype, dtypes)


def _needs_of_function(function: ir.Function) -> Iterator[Need]:
    yield Need(8, "functions")
    if any(attribute.value is not None for attribute in function.attributes.values()):
        yield Need(9, "defaults of functions' attributes")
    if function.overload or function.metadata_props:
        yield Need(10, "functions with an overload or metadata")
    if any(value.type is not None for value in values_of(function.graph)):
        yield Need(10, "shapes inside functions")


def _tensors_in(node: ir.Node) -> list[ir.TensorProtocol]:
    attributes = (attribute for attribute in node.attributes.values() if not attribute.is_ref())
    return [attribute.as_tensor() for attribute in attributes if attribute.type == ir.AttributeType.TENSOR]


def _need_of_dtype(dtype: ir.DataType) -> Need:
    version = next((version for version, last in _LAST_TYPES.items() if dtype <= last), _NEWEST_REVIEWED)
    return Need(version, f"the type {dtype.name.lower()}")
