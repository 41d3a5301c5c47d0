"""ONNX's own inference, asked about one node at a time, where no rule here applies.

Its types are believed, since runtimes choose their kernels by them. Its ranks and sizes are often guesses,
and are believed only for the ops below, which the tests compare with onnxruntime.
"""

import numpy as np
import onnx
import onnx_ir as ir

from onnxpass.ops.shapes.dims import Dim, Dims, as_ints
from onnxpass.ops.shapes.facts import DATA_TYPES, UNKNOWN, Fact, Operation
from onnxpass.tensors.tiles import SMALL_ELEMENTS

# Enough for the sizes, scales and axes that decide a shape.
_MAX_ARGUMENT_ELEMENTS = SMALL_ELEMENTS // 16
# How ONNX rejects a node: its own two classes, and those that the bindings make of C++'s standard exceptions.
_REJECTIONS = (
    onnx.shape_inference.InferenceError,
    onnx.checker.ValidationError,
    IndexError,
    MemoryError,
    OverflowError,
    RuntimeError,
    ValueError,
)

SIZES_BELIEVED = frozenset(
    """ArgMax ArgMin BitCast DepthToSpace EyeLike GRU GlobalAveragePool GlobalMaxPool GridSample LSTM
    NegativeLogLikelihoodLoss OneHot RNN RandomNormal RandomNormalLike RandomUniform RandomUniformLike
    SoftmaxCrossEntropyLoss SpaceToDepth""".split()
)
# Most of these have a rule, which declines when an operand that decides the sizes is unknown.
RANKS_BELIEVED = frozenset(
    """Compress Concat ConstantOfShape DFT Expand Flatten Gemm NonMaxSuppression NonZero Pad Range Reshape
    Resize RoiAlign STFT Slice Split Tile Unique Upsample""".split()
)


def _node_proto(op: Operation) -> onnx.NodeProto:
    """Return the op as a node with the inputs `in0`, `in1`... and the outputs `out0`, `out1`..."""
    return onnx.NodeProto(
        op_type=op.op_type,
        input=["" if fact is None else f"in{index}" for index, fact in enumerate(op.operands)],
        output=[f"out{index}" for index in range(op.output_count)],
        attribute=[ir.serde.serialize_attribute(attribute) for attribute in op.attributes.values()],
    )


def infer_by_schema(op: Operation) -> list[Fact]:
    """Return the facts of the outputs, as far as ONNX's own inference is believed."""
    schema = onnx.defs.get_schema(op.op_type, op.opset)
    if any(fact is not None and fact.dtype is None for fact in op.operands):
        return [UNKNOWN] * op.output_count
    if any(attribute.is_ref() for attribute in op.attributes.values()):
        return _dtypes_by_type_parameter(op, schema)
    # ONNX can only hand a symbol through, so each goes in under a name of its own.
    names: dict[Dim, str] = {}
    types, data = _operand_protos(op, names)
    imports = [onnx.helper.make_opsetid("", op.opset)]
    node = _node_proto(op)
    try:
        found = onnx.shape_inference.infer_node_outputs(schema, node, types, data, None, imports)
    except _REJECTIONS:
        return [UNKNOWN] * op.output_count
    dims = {name: dim for dim, name in names.items()}
    return [_read(op, found.get(f"out{index}"), dims) for index in range(op.output_count)]


def _dtypes_by_type_parameter(op: Operation, schema: onnx.defs.OpSchema) -> list[Fact]:
    """Give each output the dtype of the operand that shares its type parameter, whatever the attributes."""
    bound = {formal.type_str: f.dtype for formal, f in zip(schema.inputs, op.operands, strict=False) if f}
    return [Fact(bound.get(formal.type_str)) for formal in schema.outputs[: op.output_count]]


def _operand_protos(
    op: Operation, names: dict[Dim, str]
) -> tuple[dict[str, onnx.TypeProto], dict[str, onnx.TensorProto]]:
    """Return the operands' types and known contents. `names` receives a name for each symbolic size."""
    types, data = {}, {}
    is_shape_wanted = op.op_type in SIZES_BELIEVED or op.op_type in RANKS_BELIEVED
    for index, fact in enumerate(op.operands):
        if fact is None:
            continue
        shape = None
        if is_shape_wanted and fact.shape is not None:
            shape = [d if isinstance(d, int) else names.setdefault(d, f"d{len(names)}") for d in fact.shape]
        types[f"in{index}"] = onnx.helper.make_tensor_type_proto(int(fact.dtype or 0), shape)
        if is_shape_wanted and (array := _argument(fact)) is not None:
            data[f"in{index}"] = onnx.numpy_helper.from_array(array)
    return types, data


def _argument(fact: Fact) -> np.ndarray | None:
    """Return the operand's content, if it is known and small enough to be one that decides a shape."""
    if fact.dtype is None or fact.dtype == ir.DataType.STRING:
        return None
    if fact.tensor is not None:
        return fact.tensor.numpy() if fact.tensor.size <= _MAX_ARGUMENT_ELEMENTS else None
    items = as_ints(fact.items)
    return None if items is None else np.array(items, fact.dtype.numpy()).reshape(as_ints(fact.shape) or ())


def _read(op: Operation, found: onnx.TypeProto | None, symbols: dict[str, Dim]) -> Fact:
    if found is None or not found.tensor_type.elem_type:
        return UNKNOWN
    tensor = found.tensor_type
    shape = _believed_shape(op, tensor.shape, symbols) if tensor.HasField("shape") else None
    return Fact(DATA_TYPES.get(tensor.elem_type), shape)


def _believed_shape(op: Operation, shape: onnx.TensorShapeProto, symbols: dict[str, Dim]) -> Dims | None:
    if op.op_type not in SIZES_BELIEVED:
        return tuple(op.symbols.fresh() for _ in shape.dim) if op.op_type in RANKS_BELIEVED else None
    dims = (d.dim_value if d.HasField("dim_value") else symbols.get(d.dim_param, -1) for d in shape.dim)
    return tuple(op.symbols.fresh() if isinstance(dim, int) and dim < 0 else dim for dim in dims)
