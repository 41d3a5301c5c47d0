"""Converting a ModelProto to onnx-ir, without the losses of onnx-ir's own conversion.

A tensor that onnx-ir would mishandle (external or sparse) is built here, and a numbered stand-in takes its
place in the proto. After the conversion, each stand-in is swapped for its tensor.
"""

import math

import onnx
import onnx_ir as ir
from onnx import AttributeProto, TensorProto

from onnxpass.errors import InputError, one_line
from onnxpass.graph.walking import MAX_INLINED_NODES, all_graphs, check_limits, sorted_nodes
from onnxpass.storage.map_types import hide_maps
from onnxpass.storage.read.references import ReferenceChecker
from onnxpass.storage.read.ssa import check_wiring
from onnxpass.storage.slots import ProtoParts, is_constant_proto, tensor_slots
from onnxpass.tensors.files import FileTensor, SparseTensor

# Measuring a tensor in protobuf copies it, so larger ones are checked only when they are written out.
_MEASURED_ELEMENTS = 1 << 16


def decode(proto: onnx.ModelProto, references: ReferenceChecker) -> tuple[ir.Model, list[FileTensor]]:
    """Return the model, and its tensors that lie in data files. The proto is changed, and of no use after."""
    parts = ProtoParts.of(proto)
    stand_ins = _StandIns(references)
    stand_ins.take(parts)
    in_order = check_wiring(proto, has_subgraphs=len(parts.graphs) > 1)
    try:
        model = ir.serde.deserialize_model(proto)
    except ir.serde.SerdeError:  # Rare enough that looking for map types first would only slow others down.
        hide_maps(proto, parts)
        model = ir.serde.deserialize_model(proto)
    stand_ins.give_back(model)
    _restore_function_inputs(proto, model)
    for imports in (model.opset_imports, *(function.opset_imports for function in model.functions.values())):
        if "ai.onnx" in imports:  # onnx-ir renames this domain in nodes, but not here.
            imports.setdefault("", imports.pop("ai.onnx"))
    for graph in () if in_order else list(all_graphs(model)):
        nodes = sorted_nodes(graph)
        graph.remove(nodes)
        graph.extend(nodes)
    if proto.functions or len(parts.graphs) > 1 or len(model.graph) > MAX_INLINED_NODES:
        check_limits(model)
    return model, stand_ins.in_files


def root_cause(error: BaseException) -> str:
    """Return an error's innermost cause as one line. onnx-ir wraps it in a dump of each level."""
    while error.__cause__ is not None:
        error = error.__cause__
    return one_line(error, 200)


class _StandIns:
    """Takes external and sparse tensors out of a proto, and gives them back to the converted model."""

    def __init__(self, references: ReferenceChecker) -> None:
        self._references = references
        self._tensors: list[ir.TensorProtocol] = []
        self.in_files: list[FileTensor] = []

    def take(self, parts: ProtoParts) -> None:
        for proto, node in parts.tensors():
            name = node.output[0] if node is not None and node.output else proto.name
            _check_tensor(proto, name)
            if proto.data_location == TensorProto.EXTERNAL:
                self._stand_in(proto, self._from_file(proto, name))
        for graph in parts.graphs:
            for sparse in graph.sparse_initializer:
                self._stand_in(graph.initializer.add(), self._sparse(sparse, is_attribute=False))
        for node, attribute in parts.attributes:
            if not attribute.ref_attr_name and (attribute.type or node is not None):
                self._take_attribute(attribute, in_constant=is_constant_proto(node))

    def give_back(self, model: ir.Model) -> None:
        for slot in tensor_slots(model) if self._tensors else ():
            if type(slot.tensor) is ir.ExternalTensor:
                slot.put(self._tensors[int(str(slot.tensor.location))])

    def _take_attribute(self, attribute: AttributeProto, *, in_constant: bool) -> None:
        if attribute.type == AttributeProto.SPARSE_TENSOR:
            self._stand_in(attribute.t, self._sparse(attribute.sparse_tensor, is_attribute=not in_constant))
            attribute.type = AttributeProto.TENSOR
            if in_constant:
                attribute.name = "value"
        elif attribute.type == AttributeProto.SPARSE_TENSORS:
            raise InputError(
                f"attribute {attribute.name!r} is a list of sparse tensors, which onnxpass cannot keep; "
                "pass them as inputs"
            )
        elif attribute.type == AttributeProto.UNDEFINED:
            raise InputError(f"attribute {attribute.name!r} has no type; export the model again")

    def _from_file(self, proto: TensorProto, name: str) -> FileTensor:
        self.in_files.append(self._references.from_proto(proto, name))
        return self.in_files[-1]

    def _sparse(self, proto: onnx.SparseTensorProto, *, is_attribute: bool) -> SparseTensor:
        def part(dense: TensorProto) -> ir.TensorProtocol:
            _check_tensor(dense, proto.values.name)
            if dense.data_location == TensorProto.EXTERNAL:
                return self._from_file(dense, proto.values.name)
            return ir.serde.deserialize_tensor(dense)

        no_indices = TensorProto(data_type=TensorProto.INT64, dims=[0])
        indices = part(proto.indices if proto.HasField("indices") else no_indices)
        return SparseTensor(part(proto.values), indices, ir.Shape(proto.dims), is_attribute=is_attribute)

    def _stand_in(self, proto: TensorProto, tensor: ir.TensorProtocol) -> None:
        """Turn `proto` into an external tensor whose location is the number of `tensor`."""
        proto.CopyFrom(TensorProto(name=tensor.name, data_type=tensor.dtype, dims=tensor.shape.numpy()))
        proto.data_location = TensorProto.EXTERNAL
        proto.external_data.add(key="location", value=str(len(self._tensors)))
        self._tensors.append(tensor)


def _check_tensor(proto: TensorProto, name: str) -> None:
    """Refuse a tensor that is a segment, has no dtype, or has more or less data than its shape takes."""
    dims = proto.dims[:]
    if proto.HasField("segment"):
        raise InputError(
            f"tensor {name!r} is a segment of a larger one, which onnxpass cannot keep; join them"
        )
    if not proto.data_type or min(dims, default=0) < 0:
        raise InputError(f"tensor {name!r} has no type or a negative size; export the model again")
    dtype = ir.DataType(proto.data_type)
    size = math.prod(dims)
    if proto.data_location == TensorProto.EXTERNAL:
        return
    if proto.HasField("raw_data") and dtype != ir.DataType.STRING:
        whole = size > _MEASURED_ELEMENTS or len(proto.raw_data) == (size * dtype.bitwidth + 7) // 8
    else:
        stored = len(getattr(proto, onnx.helper.tensor_dtype_to_field(proto.data_type)))
        if dtype in (ir.DataType.COMPLEX64, ir.DataType.COMPLEX128):
            size *= 2
        elif dtype != ir.DataType.STRING and dtype.bitwidth in (2, 4):
            size = (size * dtype.bitwidth + 7) // 8
        whole = stored == size
    if not whole:
        raise InputError(f"the data of tensor {name!r} does not fit its shape {dims}; export the model again")


def _restore_function_inputs(proto: onnx.ModelProto, model: ir.Model) -> None:
    """Give functions' inputs their declared types, which onnx-ir reads only for other values."""
    for function_proto, function in zip(proto.functions, model.functions.values(), strict=True):
        inputs = {value.name: value for value in function.inputs}
        for info in function_proto.value_info:
            if info.name in inputs:
                ir.serde.deserialize_value_info_proto(info, inputs[info.name])
