"""The standard ops that TensorRT takes, and the forms of them that it does not."""

import contextlib
from collections.abc import Callable, Container

import onnx_ir as ir

from onnxpass.ops.shapes.facts import INDEX_TYPES, Operation, UnknownError, known

SUPPORTED = frozenset(
    """Abs Acos Acosh Add And ArgMax ArgMin Asin Asinh Atan Atanh Attention AveragePool BatchNormalization
    BlackmanWindow Cast CastLike Ceil Celu Clip Concat Constant ConstantOfShape Conv ConvTranspose Cos Cosh
    CumSum DepthToSpace DequantizeLinear Div Dropout Einsum Elu Equal Erf Exp Expand EyeLike Flatten Floor GRU
    Gather GatherElements GatherND Gelu Gemm GlobalAveragePool GlobalLpPool GlobalMaxPool Greater
    GreaterOrEqual GridSample GroupNormalization HammingWindow HannWindow HardSigmoid HardSwish Hardmax
    Identity If InstanceNormalization IsInf IsNaN LRN LSTM LayerNormalization LeakyRelu Less LessOrEqual Log
    LogSoftmax Loop LpNormalization LpPool MatMul Max MaxPool Mean MeanVarianceNormalization Min Mish Mod Mul
    Neg NonMaxSuppression Not OneHot Or PRelu Pad Pow QuantizeLinear RMSNormalization RNN RandomNormal
    RandomNormalLike RandomUniform RandomUniformLike Range Reciprocal ReduceL1 ReduceL2 ReduceLogSum
    ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum ReduceSumSquare Relu Reshape Resize
    ReverseSequence RotaryEmbedding Round STFT Scan Scatter ScatterElements ScatterND Selu Shape Shrink
    Sigmoid Sign Sin Sinh Size Slice Softmax Softplus Softsign SpaceToDepth Split Sqrt Squeeze Sub Sum Swish
    Tan Tanh TensorScatter ThresholdedRelu Tile TopK Transpose Trilu Unsqueeze Upsample Where Xor""".split()
)
# The parser hands these to plugins of NVIDIA's, which TensorRT-RTX does not ship.
BY_PLUGIN = frozenset({"CausalConvWithState", "LinearAttention", "NonZero", "RoiAlign"})
# The operands that must be stored in the file, and not computed.
CONSTANT_OPERANDS = {
    **{op: (1,) for op in SUPPORTED if op.startswith("Reduce")},
    "STFT": (1, 2, 3),
}
_T = ir.DataType
_TYPES = frozenset(
    {_T.BOOL, _T.INT4, _T.INT8, _T.UINT8, _T.INT32, _T.INT64}
    | {_T.FLOAT4E2M1, _T.FLOAT8E4M3FN, _T.FLOAT8E8M0, _T.FLOAT16, _T.BFLOAT16, _T.FLOAT, _T.DOUBLE}
)
_ONE_OUTPUT = ("Attention", "BatchNormalization", "LayerNormalization", "MaxPool")
_RESIZE_MODES = ("align_corners", "asymmetric", "half_pixel", "pytorch_half_pixel", "tf_half_pixel_for_nn")
# Attributes that must have one of these values. The first is the default.
_SETTINGS: dict[str, dict[str, tuple[object, ...]]] = {
    "Attention": {"softcap": (0,), "softmax_precision": (None,)},
    "BatchNormalization": {"spatial": (1,), "training_mode": (0,)},
    **{f"{kind}Window": {"output_datatype": (1,)} for kind in ("Blackman", "Hamming", "Hann")},
    "LSTM": {"input_forget": (0,)},
    "LpPool": {"p": (2, 1)},
    "Resize": {
        "antialias": (0,),
        "coordinate_transformation_mode": _RESIZE_MODES,
        "keep_aspect_ratio_policy": ("stretch",),
    },
    "ScatterElements": {"reduction": ("none",)},
    "ScatterND": {"reduction": ("none",)},
    "TensorScatter": {"axis": (-2, 2), "mode": ("linear",)},
}


def objection(op: Operation, result_type: ir.DataType | None) -> str | None:
    """Return why TensorRT rejects the node, in words that follow the op's name, or None."""
    if op.op_type not in SUPPORTED:
        return "without NVIDIA's plugin for it" if op.op_type in BY_PLUGIN else "in any form"
    types = {result_type, *(fact.dtype for fact in op.operands if fact is not None)}
    if foreign := sorted(dtype.name.lower() for dtype in types - _TYPES if dtype is not None):
        return f"on {foreign[0]}"
    if op.op_type in _ONE_OUTPUT and op.output_count > 1:
        return "with more than one output"
    for name, allowed in _SETTINGS.get(op.op_type, {}).items():
        with contextlib.suppress(UnknownError):
            if (value := op.attribute(name, allowed[0])) not in allowed:
                return f"with {name}={value}"
    return _special_objection(op)


def _special_objection(op: Operation) -> str | None:
    for ops, is_rejected, why in _SPECIAL:
        with contextlib.suppress(UnknownError):
            if op.op_type in ops and is_rejected(op):
                return why
    return None


def has_zero_point(op: Operation) -> bool:
    """Whether a QuantizeLinear or DequantizeLinear is known to have one other than 0."""
    tensor = op.operand(2).tensor if op.has(2) else None
    return tensor is not None and bool(tensor.numpy().any())


_POOLS = ("AveragePool", "LpPool", "MaxPool")
_ON_FLOATS = ("Einsum", "Gemm", "MatMul", "PRelu", "ReduceL2", "ReduceLogSum", "ReduceLogSumExp")
_COMPUTING = SUPPORTED - {"Cast", "CastLike", "Constant", "Identity"}
# Ops, a test of a node, and words for the form that it finds.
Forms = list[tuple[Container[str], Callable[[Operation], object], str]]
_SPECIAL: Forms = [
    (_POOLS, lambda op: any(step != 1 for step in op.attribute("dilations", ())), "with dilations"),
    (("Attention",), lambda op: op.has(4), "with a past"),
    (("Attention",), lambda op: op.has(3) and op.attribute("is_causal"), "with both a mask and is_causal"),
    (("Attention",), lambda op: op.dtype() == _T.FLOAT and op.shape()[-2] != 1, "in float32"),
    (("DequantizeLinear", "QuantizeLinear"), has_zero_point, "with a zero point other than 0"),
    (("Dropout",), lambda op: op.has(2) and op.operand(2).items != (0,), "in training mode"),
    (("Einsum",), lambda op: any(map(str.isupper, op.attribute("equation", ""))), "with capital letters"),
    (("Gemm",), lambda op: len(op.shape()) != 2, "on other than matrices"),
    (
        ("LRN",),
        lambda op: op.attribute("size") not in range(1, 16, 2),
        "with a size that is even or above 15",
    ),
    (
        ("Loop",),
        lambda op: not op.has(1) and op.attribute("body").inputs[1].uses(),
        "without the condition that its body reads",
    ),
    (
        ("Loop",),
        lambda op: not op.has(0) and len(op.attribute("body").outputs) >= len(op.attribute("body").inputs),
        "with scan outputs and no trip count",
    ),
    (
        ("Mod",),
        lambda op: not op.attribute("fmod") and known(op.dtype()) not in INDEX_TYPES,
        "with fmod=0 on other than int32 and int64",
    ),
    (("Range",), lambda op: op.dtype() in (_T.FLOAT16, _T.BFLOAT16), "in half precision"),
    (("ReduceMax", "ReduceMin"), lambda op: op.dtype() == _T.BOOL, "on bool"),
    (("TensorScatter",), lambda op: len(op.shape()) != 4, "on other than four axes"),
    (_ON_FLOATS, lambda op: op.dtype() == _T.INT64, "on int64"),
    (_COMPUTING, lambda op: op.has(0) and op.dtype() == _T.UINT8, "on uint8"),
]
