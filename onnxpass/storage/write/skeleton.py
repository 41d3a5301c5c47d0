"""Serializing a model in two steps: first with an empty hole for each tensor, then filling the holes.

So the layout is chosen before any weight is read, and tensors are never renamed or changed.
"""

import contextlib
import dataclasses
from collections.abc import Container, Iterator, Mapping
from typing import Any

import onnx
import onnx_ir as ir
from onnx import AttributeProto, TensorProto

from onnxpass.errors import InputError, OnnxPassError
from onnxpass.storage import map_types
from onnxpass.storage.read.decoding import root_cause
from onnxpass.storage.slots import InitializerSlot, ProtoParts, Slot, is_constant_proto, tensor_slots
from onnxpass.tensors.files import SparseTensor


@dataclasses.dataclass(eq=False, slots=True)
class Hole:
    """An empty TensorProto and the tensor that belongs there.

    Attributes:
        name: The name for messages and safetensors headers.
        stored_name: The name for the proto.
        can_leave: Whether runtimes can read this tensor from a data file.
        slot: Where the tensor is in the model. The parts of a sparse tensor have none.
    """

    proto: TensorProto
    tensor: ir.TensorProtocol
    name: str
    stored_name: str | None
    can_leave: bool
    slot: Slot | None = None

    def graph_bytes(self) -> int:
        """Return an upper bound of the bytes that `embed` adds to the model."""
        tensor = self.tensor
        if isinstance(tensor, ir.serde.TensorProtoTensor) and not tensor.raw.HasField("raw_data"):
            data = int(tensor.raw.ByteSize())
        else:
            data = tensor.nbytes + (6 * tensor.size if tensor.dtype == ir.DataType.STRING else 0)
        return data + len(self.name) + 128

    def embed(self) -> None:
        """Fill the proto with the tensor's data."""
        tensor = self.tensor
        if isinstance(tensor, ir.serde.TensorProtoTensor):
            self.proto.CopyFrom(tensor.raw)
            self._label()
            return
        self._describe()
        with reading(self.name):
            if tensor.dtype == ir.DataType.STRING:
                texts = tensor.numpy().flat
                self.proto.string_data.extend(t.encode() if isinstance(t, str) else bytes(t) for t in texts)
                return
            data = tensor.tobytes()
        check_length(self.name, len(data), tensor.nbytes)
        self.proto.raw_data = data

    def refer(self, location: str, offset: int, extras: Mapping[str, str]) -> None:
        """Fill the proto with a reference to a data file."""
        self._describe()
        self.proto.data_location = TensorProto.EXTERNAL
        entries = {"location": location, "offset": str(offset), "length": str(self.tensor.nbytes), **extras}
        for key, value in entries.items():
            self.proto.external_data.add(key=key, value=value)

    def _describe(self) -> None:
        tensor = self.tensor
        self.proto.CopyFrom(TensorProto(data_type=tensor.dtype, dims=tensor.shape.numpy()))
        if tensor.doc_string:
            self.proto.doc_string = tensor.doc_string
        self._label()

    def _label(self) -> None:
        self.proto.ClearField("name")
        if self.stored_name:
            self.proto.name = self.stored_name
        self.proto.ClearField("metadata_props")
        for key, value in sorted((self.tensor.metadata_props or {}).items()):
            self.proto.metadata_props.add(key=key, value=value)


@contextlib.contextmanager
def reading(name: str) -> Iterator[None]:
    """Report any failure to get a tensor's data as an InputError that names the tensor.

    A lazy tensor runs a user's or another library's code, which may raise anything. The cause stays attached.
    """
    try:
        yield
    except (OnnxPassError, OSError):
        raise
    except Exception as error:
        raise InputError(f"tensor {name!r} cannot give its data: {root_cause(error)}") from error


def check_length(name: str, length: int, expected: int) -> None:
    if length != expected:
        raise InputError(f"tensor {name!r} gave {length:,} bytes, but its shape and type take {expected:,}")


class Skeleton:
    """A model as a ModelProto whose tensors are still holes."""

    def __init__(self, model: ir.Model) -> None:
        slots = tensor_slots(model)
        self.proto = _with_numbered_tensors(model, slots)
        self.parts = parts = ProtoParts.of(self.proto)
        self.holes = [_hole(proto, slots[proto.dims[0]]) for proto, _ in parts.tensors()]
        if any(type(slot.tensor) is SparseTensor for slot in slots):
            self._make_sparse(slots)

    def drop_repeated_types(self, graph: ir.Graph, keep: Container[str]) -> None:
        """Remove the `value_info` that onnx-ir writes for each weight, where it only repeats the tensor."""
        names = {name for name, value in graph.initializers.items() if name not in keep and _is_plain(value)}
        remove_named(self.proto.graph.value_info, names)

    def set_metadata(self, key: str, value: str | None) -> None:
        """Set or remove one of the model's metadata entries, in the file only."""
        entries = self.proto.metadata_props
        for entry in [entry for entry in entries if entry.key == key]:
            entries.remove(entry)
        if value is not None:
            entries.add(key=key, value=value)

    def to_bytes(self) -> bytes:
        content: bytes = self.proto.SerializeToString()
        if map_types.MARK.encode() in content:  # Searching the bytes is faster than visiting each type.
            map_types.restore_maps(self.proto, self.parts)
            content = self.proto.SerializeToString()
        return content

    def _make_sparse(self, slots: list[Slot]) -> None:
        """Give sparse tensors their own fields again. One that a pass made an op's attribute stays dense."""
        moved: set[int] = set()

        def move(dense: TensorProto, target: onnx.SparseTensorProto) -> None:
            moved.add(dense.dims[0])
            hole = _hole(dense, slots[dense.dims[0]])
            sparse = hole.tensor
            assert isinstance(sparse, SparseTensor)
            target.dims.extend(sparse.shape.numpy())
            self.holes.append(Hole(target.values, sparse.values, hole.name, hole.stored_name, hole.can_leave))
            # The ONNX checker reads the indices, and only from the graph.
            self.holes.append(Hole(target.indices, sparse.indices, hole.name, sparse.indices.name, False))

        def sparse_in(dense: TensorProto) -> SparseTensor | None:
            tensor = slots[dense.dims[0]].tensor
            return tensor if isinstance(tensor, SparseTensor) else None

        for graph in self.parts.graphs:
            names = {dense.name for dense in graph.initializer if sparse_in(dense) is not None}
            for dense in graph.initializer:
                if dense.name in names:
                    move(dense, graph.sparse_initializer.add())
            remove_named(graph.initializer, names)
            remove_named(graph.value_info, names & {v.name for v in graph.value_info if _is_dense(v)})
        for node, attribute in self.parts.attributes:
            sparse = sparse_in(attribute.t) if attribute.HasField("t") else None
            if sparse is not None and (sparse.is_attribute or is_constant_proto(node)):
                move(attribute.t, attribute.sparse_tensor)
                attribute.ClearField("t")
                attribute.type = AttributeProto.SPARSE_TENSOR
                attribute.name = "sparse_value" if is_constant_proto(node) else attribute.name
        self.holes = [hole for hole in self.holes if hole.slot is None or hole.proto.dims[0] not in moved]


def remove_named(field: Any, names: set[str]) -> None:
    """Remove entries of a repeated field, leaving the others the same objects."""
    for index in reversed(range(len(field) if names else 0)):
        if field[index].name in names:
            del field[index]


def _is_plain(weight: ir.Value) -> bool:
    """Whether a weight's value says nothing that its tensor does not."""
    tensor = weight.const_value
    if tensor is None or weight.metadata_props or weight.doc_string:
        return False
    return weight.dtype == tensor.dtype and weight.shape == tensor.shape


def _is_dense(info: onnx.ValueInfoProto) -> bool:
    return bool(info.type.HasField("tensor_type"))


def _hole(proto: TensorProto, slot: Slot) -> Hole:
    stored_name = slot.name if isinstance(slot, InitializerSlot) else slot.tensor.name
    return Hole(proto, slot.tensor, slot.name, stored_name, slot.is_constant, slot)


def _with_numbered_tensors(model: ir.Model, slots: list[Slot]) -> onnx.ModelProto:
    """Serialize the model with an empty tensor in each slot, whose only dimension is the slot's number."""
    _refuse_lost_initializers(model)
    try:
        for number, slot in enumerate(slots):
            slot.put(ir.serde.TensorProtoTensor(TensorProto(dims=(number,))))
        return ir.serde.serialize_model(model)
    except ir.serde.SerdeError as error:
        raise InputError(f"the model cannot be written as ONNX: {root_cause(error)}") from error
    finally:
        for slot in slots:
            slot.restore()


def _refuse_lost_initializers(model: ir.Model) -> None:
    for function in model.functions.values():
        if function.graph.initializers:
            name = next(iter(function.graph.initializers))
            raise InputError(
                f"function {function.name!r} has the initializer {name!r}, which ONNX cannot store; "
                "make it a Constant or an input"
            )
    for name, value in model.graph.initializers.items():
        if value.const_value is None and not value.is_graph_input():
            raise InputError(f"initializer {name!r} has no data; set its const_value")
