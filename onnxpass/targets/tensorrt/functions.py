"""How TensorRT reads functions and plugin calls.

Its parser resolves a reference attribute only where the op's importer asks for that. Elsewhere it reads 0
or an empty list without a word, so that `Conv<strides = @s>` gets strides of 1. It resolves none inside an
If or a Loop, none that is handed down to another function, and it ignores a function's defaults.
"""

from collections.abc import Iterator

import onnx_ir as ir

from onnxpass.graph.calls import references_of
from onnxpass.graph.plugins import is_plugin
from onnxpass.graph.walking import nested_nodes
from onnxpass.ops.traits import is_standard_op
from onnxpass.targets.tensorrt.ops import BY_PLUGIN, SUPPORTED

MAX_DEPTH = 24

# The references that the parser was seen to resolve. Any other counts as misread.
_RESOLVED = {
    "ArgMax ArgMin": "axis keepdims select_last_index",
    "Attention": "is_causal scale",
    "AveragePool MaxPool": "auto_pad ceil_mode pads",
    "BatchNormalization InstanceNormalization": "epsilon",
    "Cast": "to",
    "Concat Flatten Gather GatherElements Hardmax LogSoftmax OneHot ScatterElements Softmax Split": "axis",
    "Constant": "value value_float value_floats value_int value_ints",
    "ConstantOfShape": "value",
    "Conv ConvTranspose": "auto_pad group pads",
    "CumSum": "exclusive reverse",
    "DepthToSpace": "blocksize mode",
    "DequantizeLinear QuantizeLinear": "axis",
    "Einsum": "equation",
    "Elu LeakyRelu ThresholdedRelu": "alpha",
    "Gelu": "approximate",
    "Gemm": "alpha beta transA transB",
    "GridSample": "align_corners mode padding_mode",
    "GroupNormalization": "epsilon num_groups",
    "HardSigmoid": "alpha beta",
    "LayerNormalization RMSNormalization": "axis epsilon",
    "LpNormalization": "axis p",
    "Pad": "mode",
    "ReduceL1 ReduceL2 ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum ReduceSumSquare": "keepdims",
    "Reshape": "allowzero",
    "Resize": "axes coordinate_transformation_mode cubic_coeff_a mode nearest_mode",
    "RotaryEmbedding": "interleaved num_heads rotary_embedding_dim",
    "Shape": "end start",
    "SpaceToDepth": "blocksize",
    "Transpose": "perm",
}
RESOLVED = frozenset(
    (op, name) for ops, names in _RESOLVED.items() for op in ops.split() for name in names.split()
)
_T = ir.DataType
_FIELD_TYPES = (_T.FLOAT, _T.FLOAT16, _T.INT8, _T.INT32)


def is_parser_op(name: str) -> bool:
    """Whether the parser takes a node of this name for its own op, whatever its domain."""
    return name in SUPPORTED or name in BY_PLUGIN


def misread_references(function: ir.Function, model: ir.Model) -> dict[str, str]:
    """Map each attribute of the function that the parser misreads to a use of it: `Conv's strides`."""
    uses: dict[str, str] = {}
    for node in nested_nodes(function.graph):
        for attribute in references_of(node):
            if node.graph is not function.graph or not _resolves(node, attribute, model):
                uses.setdefault(str(attribute.ref_attr_name), f"{node.op_type}'s {attribute.name}")
    return uses


def _resolves(node: ir.Node, attribute: ir.Attr, model: ir.Model) -> bool:
    """Whether the parser finds the value of this reference attribute."""
    if (callee := model.functions.get(node.op_identifier())) is not None and not is_plugin(callee):
        return False
    if is_standard_op("", node.op_type):
        return (node.op_type, attribute.name) in RESOLVED
    return attribute.type != ir.AttributeType.STRINGS  # A plugin's field.


def hazards(function: ir.Function, model: ir.Model) -> Iterator[str]:
    """Yield what TensorRT would silently get wrong about a function, each with the way out."""
    if is_parser_op(function.name):
        yield (
            f"function {function.name!r} has the name of a standard op, which TensorRT runs in its place; "
            f"name it with --to-functions SELECTOR=My{function.name}"
        )
    if uses := misread_references(function, model):
        way_out = (
            "set keep_body=false" if is_plugin(function) else "add --target tensorrt, or use share=exact"
        )
        yield (
            f"TensorRT would misread {', '.join(dict.fromkeys(uses.values()))} in the body of "
            f"{function.name!r}, which each call sets; for TensorRT, {way_out}"
        )


def field_problem(attribute: ir.Attr) -> str | None:
    """Return how a plugin's field would differ from the attribute, or None if it arrives whole."""
    kind = attribute.type.name
    value = attribute.value
    if attribute.is_ref():
        return "is a list of strings set by a function, and arrives empty" if kind == "STRINGS" else None
    if kind in ("INT", "INTS"):
        fits = all(-(2**31) <= number < 2**31 for number in ([value] if kind == "INT" else value))
        return None if fits else "is cut to 32 bits"
    if kind == "TENSOR" and value.dtype == _T.DOUBLE:
        return "is narrowed to float32"
    if kind == "TENSOR":
        return None if value.dtype in _FIELD_TYPES else f"cannot be a tensor of {value.dtype.name.lower()}"
    return None if kind in ("FLOAT", "FLOATS", "STRING", "STRINGS") else f"cannot be a {kind.lower()}"
