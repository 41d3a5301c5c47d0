"""The versions of the standard ops that shape rules, rewrites and folds have been reviewed against.

A new version can change anything: Gemm-29 takes operands of any rank. So the table is frozen, and does not
follow the installed onnx. To move an op, read its changelog, and check each rule and kernel that names it.
"""

import functools

import onnx

# onnxruntime, the judge of every rule, runs nothing older.
OLDEST_OPSET = 7

_OPS_BY_NEWEST_VERSION = {
    1: "Not",
    7: "And Or Xor",
    9: "Shrink TfIdfVectorizer",
    10: "ConvInteger MatMulInteger QLinearConv StringNormalizer Upsample",
    11: """ConcatFromSequence DynamicQuantizeLinear NonMaxSuppression Scatter SequenceAt SequenceConstruct
        SequenceEmpty SequenceErase SequenceInsert SequenceLength""",
    13: """Abs ArgMax ArgMin Ceil Clip Concat Erf Exp Expand Floor Gather GatherElements Gemm Greater Hardmax
        LRN Less Log LogSoftmax MatMul Max Mean Min Neg NonZero Reciprocal ReduceSum Sigmoid Sign Slice
        Softmax SoftmaxCrossEntropyLoss Sqrt Sum Tanh Tile""",
    14: "Add CumSum Div Mul Relu Sub Trilu",
    15: "BatchNormalization Pow",
    16: "GreaterOrEqual LeakyRelu LessOrEqual PRelu Where",
    17: "BlackmanWindow HannWindow LayerNormalization MelWeightMatrix STFT SequenceMap",
    18: """BitwiseAnd BitwiseNot BitwiseOr BitwiseXor CenterCropPad Col2Im ReduceL1 ReduceL2 ReduceMean
        ReduceProd ReduceSumSquare Split""",
    19: "Equal Resize",
    20: """AffineGrid DFT Gelu ImageDecoder IsInf IsNaN ReduceMax ReduceMin RegexFullMatch StringConcat
        StringSplit""",
    21: "GroupNormalization QLinearMatMul",
    22: """Acos Acosh Asin Asinh Atan Atanh AveragePool Bernoulli Conv ConvTranspose Cos Cosh DeformConv Det
        Dropout Elu EyeLike GRU GlobalAveragePool GlobalLpPool GlobalMaxPool GridSample HardSigmoid HardSwish
        InstanceNormalization LSTM LpNormalization LpPool MaxPool MaxRoiPool MaxUnpool Mish Multinomial
        NegativeLogLikelihoodLoss RNN RandomNormal RandomNormalLike RandomUniform RandomUniformLike RoiAlign
        Round Selu Sin Sinh Softplus Softsign Tan ThresholdedRelu""",
    23: "RMSNormalization RotaryEmbedding",
    24: "SplitToSequence Swish TensorScatter TopK",
    25: """Attention CastLike Constant ConstantOfShape Flatten Identity If Loop Pad Reshape Scan Shape Size
        Squeeze Transpose Unsqueeze""",
    26: "BitCast CumProd",
    27: "CausalConvWithState LinearAttention Range",
    28: """BitShift Cast Celu Compress DepthToSpace DequantizeLinear Einsum Mod OneHot Optional
        OptionalGetElement OptionalHasElement QuantizeLinear ReduceLogSum ReduceLogSumExp ReverseSequence
        SpaceToDepth SwiGLU Unique""",
    29: "GatherND HammingWindow MeanVarianceNormalization ScatterElements ScatterND",
}
NEWEST_VERSIONS = {op: version for version, ops in _OPS_BY_NEWEST_VERSION.items() for op in ops.split()}


@functools.cache
def is_known(op_type: str, opset: int) -> bool:
    """Whether the opset selects a reviewed version of this standard op.

    An opset that the installed onnx does not define may have changed any op.
    """
    if op_type not in NEWEST_VERSIONS or not OLDEST_OPSET <= opset <= onnx.defs.onnx_opset_version():
        return False
    if not onnx.defs.has(op_type, opset, ""):
        return False
    return bool(onnx.defs.get_schema(op_type, opset).since_version <= NEWEST_VERSIONS[op_type])


@functools.cache
def schema_of(op_type: str, opset: int) -> onnx.defs.OpSchema | None:
    try:
        return onnx.defs.get_schema(op_type, opset)
    except onnx.defs.SchemaError:
        return None


@functools.cache
def versions_of(op_type: str) -> tuple[int, ...]:
    """Return the opsets that changed the op, in rising order."""
    opsets = range(1, onnx.defs.onnx_opset_version() + 1)
    return tuple(opset for opset in opsets if version_at(op_type, opset) == opset)


def version_at(op_type: str, opset: int) -> int | None:
    """Return the version of the op that an opset selects, or None if it lacks the op."""
    schema = schema_of(op_type, opset)
    return None if schema is None else int(schema.since_version)


def default_of(op_type: str, opset: int, name: str) -> object:
    """Return the default of an op's attribute, or None if its schema gives none."""
    schema = schema_of(op_type, opset)
    if schema is None or name not in schema.attributes or not schema.attributes[name].default_value.type:
        return None
    value = onnx.helper.get_attribute_value(schema.attributes[name].default_value)
    return value.decode() if isinstance(value, bytes) else value
