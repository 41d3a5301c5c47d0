"""Which attributes and inputs of each standard op TensorRT reads, and the nodes that it would misread.

Its parser skips what it does not know, without a word. So a node counts as misread unless all that it sets is
listed here. The tests try each entry in the parser, and compute what the layers that it makes stand for.
"""

from collections.abc import Iterator, Mapping

import numpy as np
import onnx
import onnx_ir as ir

from onnxpass.graph.constants import constant_value
from onnxpass.ops.shapes.dims import at_least
from onnxpass.ops.shapes.facts import Operation, UnknownError, known
from onnxpass.ops.shapes.windows import last_window_starts_inside, windows_of
from onnxpass.ops.versions import OLDEST_OPSET, default_of, is_known, schema_of, version_at
from onnxpass.targets.tensorrt.ops import SUPPORTED, Forms, has_zero_point

_T = ir.DataType
_OPTIONAL = onnx.defs.OpSchema.FormalParameterOption.Optional
_REDUCTIONS = " ".join(sorted(op for op in SUPPORTED if op.startswith("Reduce")))
_RECURRENT = "#B #initial_h #sequence_lens activation_alpha activation_beta activations clip direction"


def _pairs(table: Mapping[str, str]) -> frozenset[tuple[str, str]]:
    """Expand a table whose keys and values are lists of words into pairs of an op and a name."""
    return frozenset(
        (op, name) for ops, names in table.items() for op in ops.split() for name in names.split()
    )


# Attributes, and optional inputs after a `#`, whose value changes the layers that the parser makes.
READ = _pairs(
    {
        "ArgMax ArgMin": "axis keepdims select_last_index",
        "Attention": "#attn_mask is_causal kv_num_heads q_num_heads scale",
        "AveragePool": "count_include_pad",
        "AveragePool LpPool MaxPool": "auto_pad ceil_mode kernel_shape pads strides",
        "BatchNormalization GroupNormalization InstanceNormalization": "epsilon",
        "BlackmanWindow HammingWindow HannWindow": "periodic",
        "Cast": "to",
        "Celu Elu LeakyRelu Swish ThresholdedRelu": "alpha",
        "Clip": "#max #min max min",
        "Concat Flatten Gather GatherElements Hardmax LogSoftmax OneHot Scatter ScatterElements": "axis",
        "Constant": "value value_float value_floats value_int value_ints",
        "ConstantOfShape": "value",
        "Conv ConvTranspose": "#B auto_pad dilations group pads strides",
        "ConvTranspose": "output_padding output_shape",
        "CumSum": "exclusive reverse",
        "DepthToSpace": "blocksize mode",
        "DequantizeLinear QuantizeLinear": "axis output_dtype",
        "Einsum": "equation",
        "EyeLike": "dtype k",
        "GRU LSTM RNN": f"{_RECURRENT} hidden_size",
        "GRU": "linear_before_reset",
        "GatherND": "batch_dims",
        "Gelu": "approximate",
        "Gemm": "#C alpha beta transA transB",
        "GlobalLpPool LpNormalization LpPool": "p",
        "GridSample": "align_corners mode padding_mode",
        "GroupNormalization": "num_groups",
        "HardSigmoid": "alpha beta",
        "If": "else_branch then_branch",
        "IsInf": "detect_negative detect_positive",
        "LRN": "alpha beta bias size",
        "LSTM": "#P #initial_c",
        "LayerNormalization": "#B axis epsilon",
        "Loop": "#M #cond body",
        "LpNormalization Softmax": "axis",
        "MeanVarianceNormalization Unsqueeze": "axes",
        "Mod": "fmod",
        "NonMaxSuppression": "#iou_threshold #max_output_boxes_per_class #score_threshold center_point_box",
        "Pad": "#axes #constant_value mode pads value",
        "QuantizeLinear": "#y_zero_point",
        "RMSNormalization": "axis epsilon stash_type",
        "RandomNormal RandomNormalLike": "dtype mean scale",
        "RandomNormal RandomUniform": "shape",
        "RandomUniform RandomUniformLike": "dtype high low",
        _REDUCTIONS: "#axes axes keepdims noop_with_empty_axes",
        "Reshape": "allowzero",
        "Resize": """#scales #sizes axes coordinate_transformation_mode cubic_coeff_a exclude_outside mode
            nearest_mode""",
        "ReverseSequence": "batch_axis time_axis",
        "RotaryEmbedding": "#position_ids interleaved num_heads rotary_embedding_dim",
        "STFT": "#frame_length #window onesided",
        "Scan": """body num_scan_inputs scan_input_axes scan_input_directions scan_output_axes
            scan_output_directions""",
        "Selu": "alpha gamma",
        "Shape": "end start",
        "Shrink": "bias lambd",
        "Slice": "#axes #steps axes ends starts",
        "SpaceToDepth": "blocksize",
        "Split": "#split axis split",
        "Squeeze": "#axes axes",
        "TensorScatter": "#write_indices",
        "TopK": "axis k largest",
        "Transpose": "perm",
        "Trilu": "#k upper",
        "Upsample": "mode scales",
    }
)
# The parser fails aloud on those values of these that it does not implement.
CHECKED = _pairs(
    {
        "Attention": "#past_key #past_value softcap softmax_precision",
        "AveragePool LpPool MaxPool": "dilations",
        "BatchNormalization": "spatial training_mode",
        "BlackmanWindow HammingWindow HannWindow": "output_datatype",
        "Constant": "value_string value_strings",
        "DequantizeLinear": "#x_zero_point",
        "Dropout": "#training_mode",
        "LSTM": "input_forget",
        "Resize": "antialias keep_aspect_ratio_policy",
        "ScatterElements ScatterND": "reduction",
        "TensorScatter": "axis mode",
    }
)
# These repeat a shape, choose a precision or a seed, or matter only in a form that the parser rejects.
_WITHOUT_EFFECT = _pairs(
    {
        "Attention": "qk_matmul_output_mode",
        "BatchNormalization": "momentum",
        "Conv ConvTranspose": "kernel_shape",
        "DequantizeLinear QuantizeLinear": "block_size",
        "Dropout": "#ratio ratio",
        "Dropout RandomNormal RandomNormalLike RandomUniform RandomUniformLike": "seed",
        "GroupNormalization LayerNormalization Range": "stash_type",
        "MaxPool": "storage_order",
        "Resize": "#roi extrapolation_value",
        "Split": "num_outputs",
        "TopK": "sorted",
    }
)
_ALLOWED = READ | CHECKED | _WITHOUT_EFFECT
_FOR_FLOAT8 = ("round_mode", "saturate")
# Where these are left out, the parser takes another value than ONNX does.
OTHER_DEFAULTS = {"Selu": ("alpha", "gamma"), "Trilu": ("upper",)}
# What a reduction over no axis still does to each element. The parser hands the operand on.
WITHOUT_AXES = {"ReduceL1": "Abs", "ReduceL2": "Abs", "ReduceLogSum": "Log", "ReduceSumSquare": "Mul"}
_FIRST_OPSET_WITH_SHORT_MASKS = 24
_GEMM_OF_ANY_RANK = 29


def misreading(op: Operation, result_type: ir.DataType | None) -> str | None:
    """Return what of the node TensorRT would silently get wrong, in words that follow the op's name."""
    if op.op_type not in SUPPORTED:
        return None
    if op.opset >= OLDEST_OPSET and not is_known(op.op_type, op.opset) and not _is_plain_gemm(op):
        return f"of opset {op.opset}, which is newer than it"
    try:
        return next(_unread(op, result_type), None) or _special_misreading(op, result_type)
    except UnknownError:
        return "in a form that is not known before the model runs"


def _is_plain_gemm(op: Operation) -> bool:
    """Whether it is a Gemm of version 29, which only added ranks that the parser rejects."""
    return op.op_type == "Gemm" and version_at("Gemm", op.opset) == _GEMM_OF_ANY_RANK


def _unread(op: Operation, result_type: ir.DataType | None) -> Iterator[str]:
    """Yield the attributes and inputs that matter in this node, and that the parser does not read."""
    for name, attribute in op.attributes.items():
        if not (_may_be_set(op.op_type, name, result_type) or _is_default(op, attribute)):
            is_short = isinstance(attribute.value, int | float | str)
            yield f"with {name}={attribute.value}" if is_short else f"with {name}"
    schema = schema_of(op.op_type, op.opset)
    for index, formal in enumerate(schema.inputs if schema else ()):
        if formal.option == _OPTIONAL and op.has(index) and (op.op_type, f"#{formal.name}") not in _ALLOWED:
            yield f"with the input {formal.name}"
    for name in OTHER_DEFAULTS.get(op.op_type, ()):
        if name not in op.attributes:
            yield f"without {name}"


def _may_be_set(op_type: str, name: str, result_type: ir.DataType | None) -> bool:
    """Whether the parser reads or checks the attribute, or it has no effect on a result of this dtype."""
    may_be_float8 = result_type is None or result_type.name.startswith("FLOAT8")
    if name in _FOR_FLOAT8 and not may_be_float8:
        return True
    return name.startswith("TRT_") or (op_type, name) in _ALLOWED


def _is_default(op: Operation, attribute: ir.Attr) -> bool:
    default = default_of(op.op_type, op.opset, attribute.name)
    if isinstance(default, float) and isinstance(attribute.value, float):
        return bool(np.float32(attribute.value) == np.float32(default))
    return default is not None and attribute.value == default


def _special_misreading(op: Operation, result_type: ir.DataType | None) -> str | None:
    """Return the form, if any, in which the parser reads all and still computes something else."""
    if op.op_type == "QuantizeLinear" and result_type == _T.UINT8 and not has_zero_point(op):
        return "to uint8, for which it takes int8"
    return next((why for ops, is_wrong, why in _SPECIAL if op.op_type in ops and is_wrong(op)), None)


def _has_last_window_in_padding(op: Operation) -> bool:
    if not op.attribute("ceil_mode"):
        return False
    is_explicit = op.attribute("auto_pad", "NOTSET") in ("NOTSET", "VALID")
    return not is_explicit or not all(map(last_window_starts_inside, op.shape()[2:], windows_of(op)))


def _has_partial_block(op: Operation) -> bool:
    """Whether the last block of scales is short. The parser divides the axis evenly among them."""
    if not (size := op.attribute("block_size")):
        return False
    axis = op.axis(1)
    return op.shape(0)[axis] != op.shape(1)[axis] * size and op.shape(1)[axis] != 1


def _reduces_no_axis(op: Operation) -> bool:
    return bool(op.attribute("noop_with_empty_axes")) and not (
        op.has(1) and all(at_least(n, 1) for n in op.shape(1))
    )


def _has_crossed_bounds(op: Operation) -> bool:
    bounds = [op.attribute("min"), op.attribute("max")]
    if op.has(1) and op.has(2):
        tensors = (op.operand(index).tensor for index in (1, 2))
        bounds = [None if tensor is None else next(tensor.numpy().flat, None) for tensor in tensors]
    return None not in bounds and bool(bounds[0] > bounds[1])


def _crops_before_repeating(op: Operation) -> bool:
    pads = op.operand(1).items if op.has(1) else op.attribute("pads")
    is_cut = any(isinstance(pad, int) and pad < 0 for pad in pads or ())
    return is_cut and op.attribute("mode") in ("reflect", "wrap")


def _has_short_mask(op: Operation) -> bool:
    """Whether the mask may end before the keys, which hides the rest. The parser broadcasts it."""
    shape = op.operand(3).shape if op.opset >= _FIRST_OPSET_WITH_SHORT_MASKS and op.has(3) else None
    return bool(shape) and isinstance(length := known(shape)[-1], int) and length != op.shape(1)[-2]


def _pads_its_rows(op: Operation) -> bool:
    """Whether a Loop with scan outputs may stop early. The parser gives each possible trip a row."""
    body = op.attribute("body")
    if not (op.has(0) and op.has(1)) or len(body.outputs) < len(body.inputs):
        return False
    condition = body.outputs[0]
    while (node := condition.producer()) is not None and node.op_type in ("Cast", "Identity"):
        condition = node.inputs[0]
    stored = constant_value(condition)
    goes_on = condition is body.inputs[1] or (stored is not None and stored.numpy().all())
    return not (goes_on and op.operand(1).items == (1,))


_SPECIAL: Forms = [
    (("Attention",), _has_short_mask, "with a mask that may be shorter than its keys"),
    (("AveragePool", "MaxPool"), _has_last_window_in_padding, "whose last window may start in the padding"),
    (("Clip",), _has_crossed_bounds, "with min above max"),
    (("DequantizeLinear", "QuantizeLinear"), _has_partial_block, "with a partial block"),
    (("GlobalLpPool",), lambda op: op.attribute("p", 2) % 2, "with an odd p"),
    (("GroupNormalization",), lambda op: op.attribute("num_groups") == 1, "with one group"),
    (
        ("HammingWindow",),
        lambda op: "alpha" in known(schema_of(op.op_type, op.opset)).attributes,
        "since opset 29",
    ),
    (("Loop",), _pads_its_rows, "that has scan outputs and may stop early"),
    (("LpPool",), lambda op: op.attribute("ceil_mode"), "with ceil_mode"),
    (("Pad",), _crops_before_repeating, "that cuts and repeats at once"),
    (WITHOUT_AXES, _reduces_no_axis, "over no axis"),
]
