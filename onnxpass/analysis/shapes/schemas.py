"""ONNX's own inference, asked about one node at a time, for the ops that have no rule here."""

import functools

import numpy as np
import onnx
import onnx_ir as ir

from onnxpass.analysis.constants import SMALL_ELEMENTS
from onnxpass.analysis.shapes.dims import Dim, as_ints
from onnxpass.analysis.shapes.facts import UNKNOWN, Fact, Operation

# Enough for the sizes, scales and axes that decide a shape.
_MAX_ARGUMENT_ELEMENTS = SMALL_ELEMENTS // 16


@functools.cache
def schema_of(op_type: str, opset: int) -> onnx.defs.OpSchema | None:
    try:
        return onnx.defs.get_schema(op_type, opset)
    except onnx.defs.SchemaError:
        return None


def node_proto(op: Operation) -> onnx.NodeProto:
    """The op on its own, reading `in0`, `in1`... and writing `out0`, `out1`..."""
    return onnx.NodeProto(
        op_type=op.op_type,
        input=["" if fact is None else f"in{index}" for index, fact in enumerate(op.operands)],
        output=[f"out{index}" for index in range(op.output_count)],
        attribute=[ir.serde.serialize_attribute(attribute) for attribute in op.attributes.values()],
    )


def infer_by_schema(op: Operation) -> list[Fact]:
    schema, nothing = schema_of(op.op_type, op.opset), [UNKNOWN] * op.output_count
    facts = {f"in{index}": fact for index, fact in enumerate(op.operands) if fact is not None}
    if schema is None or any(fact.dtype is None for fact in facts.values()):
        return nothing
    # ONNX can only hand a symbol through, so each goes in under a name of its own.
    names: dict[Dim, str] = {}
    types, data = {}, {}
    for name, fact in facts.items():
        shape = [d if isinstance(d, int) else names.setdefault(d, f"d{len(names)}") for d in fact.shape or ()]
        types[name] = onnx.helper.make_tensor_type_proto(
            int(fact.dtype or 0), None if fact.shape is None else shape
        )
        if (array := _argument(fact)) is not None:
            data[name] = onnx.numpy_helper.from_array(array)
    imports = [onnx.helper.make_opsetid("", op.opset)]
    try:
        found = onnx.shape_inference.infer_node_outputs(schema, node_proto(op), types, data, None, imports)
    except Exception:  # It rejects a node with any of several unrelated classes.
        return nothing
    dims = {name: dim for dim, name in names.items()}
    return [_read(op, found.get(f"out{index}"), dims) for index in range(op.output_count)]


def _argument(fact: Fact) -> np.ndarray | None:
    if fact.dtype is None or fact.dtype == ir.DataType.STRING:
        return None
    if fact.tensor is not None:
        return fact.tensor.numpy() if fact.tensor.size <= _MAX_ARGUMENT_ELEMENTS else None
    items = as_ints(fact.items)
    return None if items is None else np.array(items, fact.dtype.numpy()).reshape(as_ints(fact.shape) or ())


def _read(op: Operation, found: onnx.TypeProto | None, symbols: dict[str, Dim]) -> Fact:
    if found is None or not found.tensor_type.elem_type:
        return UNKNOWN
    dtype = ir.DataType(found.tensor_type.elem_type)
    if not found.tensor_type.HasField("shape"):
        return Fact(dtype)
    dims = []
    for axis, entry in enumerate(found.tensor_type.shape.dim):
        is_number = entry.HasField("dim_value") and entry.dim_value >= 0
        dim = entry.dim_value if is_number else symbols.get(entry.dim_param)
        dims.append(op.symbols.fresh() if dim is None or _is_disputed(op, axis, dim) else dim)
    return Fact(dtype, tuple(dims))


def _is_disputed(op: Operation, axis: int, dim: Dim) -> bool:
    """Whether runtimes can give another size here than ONNX's inference does."""
    if op.op_type == "Einsum":  # It takes a label's first size, which may be broadcast.
        return dim == 1 or not isinstance(dim, int)
    if op.op_type in ("STFT", "MaxUnpool"):
        return axis > 0
    if op.op_type == "Resize":
        return bool(op.attribute("coordinate_transformation_mode") == "tf_crop_and_resize")
    pads_itself = str(op.attribute("auto_pad")).startswith("SAME")
    is_odd = op.op_type == "ConvTranspose" or any(step > 1 for step in op.attribute("dilations", ()))
    return axis > 1 and bool(op.attribute("ceil_mode") or (pads_itself and is_odd))
