"""Ops, sorted by what they do to the magnitude and the rounding errors of their operands.

Every table is an allowlist: an op that none names gives results of any magnitude, and needs exact operands.
"""

from onnxpass.graph.dataflow import OUTSIDE

SHAPE_OPS = ("Shape", "Size")
CASTS = ("Cast", "CastLike")
CONSTANT_OPS = ("Constant", "ConstantOfShape")
NORMS = frozenset(
    """GroupNormalization InstanceNormalization LayerNormalization RMSNormalization
    SimplifiedLayerNormalization""".split()
)
# Their results lie between -1 and 1, whatever they are given.
BOUNDED = frozenset("Cos Erf HardSigmoid Sigmoid Sign Sin Softmax Softsign Tanh".split())
# Their results are no larger than their largest operand.
NOT_GROWING = frozenset(
    """Abs AveragePool Clip Dropout Gelu GlobalAveragePool GlobalMaxPool HardSwish LeakyRelu Max MaxPool Mean
    Min Mish Neg Pad ReduceMax ReduceMean ReduceMin Relu Swish TensorScatter Trilu""".split()
)
# What networks put between their layers. Rounded operands give rounded results of a like magnitude.
BETWEEN_LAYERS = NOT_GROWING | NORMS | set(
    """Add BatchNormalization Celu Elu Erf HardSigmoid IsNaN LogSoftmax Mul PRelu Resize RotaryEmbedding
    ScatterElements ScatterND Selu Sigmoid Softmax Softplus Softsign Sub Sum Tanh""".split()
)  # fmt: skip
# They only move elements, and do so in float32, since a sequence's dtype is never changed.
ON_SEQUENCES = frozenset("ConcatFromSequence SequenceAt SequenceConstruct SplitToSequence".split())
# With one of these attributes at another value, an op sums any number of elements in its own dtype.
ACCUMULATION_OFF = {"reduction": "none", "training_mode": 0}
# They have to compute in full precision, but the operand at this position may be rounded. None means all.
TAKE_ROUNDED: dict[str, int | None] = dict.fromkeys(
    """ArgMax ArgMin DeformConv Div DynamicQuantizeLinear Exp GridSample Hardmax IsInf LRN LpNormalization
    QuantizeLinear ReduceL1 ReduceL2 ReduceLogSumExp ReduceSum ReduceSumSquare RoiAlign Shape Size
    TopK""".split(),
    0,
) | dict.fromkeys(("GRU", "LSTM", "RNN", OUTSIDE, *ON_SEQUENCES))
# An operand that underflows to zero harms them, but one that loses its last digits does not.
NEED_RANGE = frozenset("Div Greater GreaterOrEqual Less LessOrEqual Pow Reciprocal Sqrt".split())
# The position of the operand that is added to the attention scores.
MASK_OPERANDS = {"Attention": 3, "com.microsoft.GroupQueryAttention": 10}
