"""For each op, a function that draws operands and attributes which fit together."""

import math

import numpy as np
import onnx_ir as ir

T = ir.DataType
SAMPLES = {}
FAR = [2**31 - 1, -(2**31), 2**63 - 1, -(2**63)]


def sample(op_types):
    def register(function):
        SAMPLES.update(dict.fromkeys(op_types.split(), function))
        return function

    return register


@sample(
    """Abs Acos Acosh Asin Asinh Atan Atanh BitwiseNot Ceil Celu Cos Cosh Elu Erf Exp Floor Gelu HardSigmoid
    HardSwish Identity IsInf IsNaN LeakyRelu Log Mish Neg NonZero Not Reciprocal Relu Round Selu Shrink
    Sigmoid Sign Sin Sinh Size Softplus Softsign Sqrt Swish Tan Tanh ThresholdedRelu"""
)
def unary(d):
    return [d.tensor(d.shape())]


@sample("BitCast")
def bit_cast(d):
    alike = [dtype for dtype in (d.dtype, *sorted(d.other_types)) if dtype.bitwidth == d.dtype.bitwidth]
    d.attributes["to"] = int(d.choice(alike))
    return [d.tensor(d.shape())]


@sample("Cast CastLike")
def cast(d):
    target = d.other_type(0, "outputs")
    d.maybe("to", int(target), 1)
    if "FLOAT8" not in target.name:
        d.attributes.pop("saturate", None)
    return [d.tensor(d.shape(0, 3)), *[d.tensor([1], target)] * (d.op_type == "CastLike")]


@sample(
    """Add And BitShift BitwiseAnd BitwiseOr BitwiseXor Div Equal Greater GreaterOrEqual Less LessOrEqual Mod
    Mul Or Pow Sub Xor"""
)
def binary(d):
    shape = d.shape(0, 3)
    other = d.other_type(1) if d.op_type == "Pow" and d.opset >= 12 else d.dtype
    second = d.tensor(d.narrowed(shape), other)
    if d.op_type == "Pow" and d.dtype.is_integer() and d.chance():
        second = d.numbers.integers(0, 4, second.shape).astype(second.dtype)
    return [d.tensor(d.narrowed(shape)), second]


@sample("Max Mean Min Sum")
def variadic(d):
    shape = d.shape(0, 3)
    return [d.tensor(d.narrowed(shape) if d.opset >= 8 else shape) for _ in range(d.between(1, 3))]


@sample("PRelu")
def prelu(d):
    shape = d.shape()
    return [d.tensor(shape), d.tensor(d.narrowed(shape))]


@sample("Where")
def where(d):
    shape = d.shape(0, 3)
    return [d.tensor(d.narrowed(shape), T.BOOL), d.tensor(d.narrowed(shape)), d.tensor(d.narrowed(shape))]


@sample("Clip")
def clip(d):
    bounds = [d.tensor([]) if d.chance(0.7) else None for _ in range(2 * (d.opset >= 11))]
    return [d.tensor(d.shape()), *bounds]


@sample("Dropout")
def dropout(d):
    d.outputs = d.between(1, 2)
    d.attributes.pop("ratio", None)
    d.maybe("ratio", d.choice([0.0, 0.5]))
    d.maybe("seed", d.between(0, 9))
    return [d.tensor(d.shape()), *[np.float32(0.5), np.array(False)][: d.between(0, 2) * (d.opset >= 12)]]


@sample("Shape")
def shape_of(d):
    d.maybe("start", d.between(-5, 5))
    d.maybe("end", d.between(-5, 5))
    return [d.tensor(d.shape())]


@sample("Reshape")
def reshape(d):
    shape = d.shape()
    start = d.between(0, len(shape))
    end = d.between(start, len(shape))
    target = [*shape[:start], math.prod(shape[start:end]), *shape[end:]]
    if d.chance(0.3):
        d.random.shuffle(target)
    elif start and not d.attributes.get("allowzero"):
        target[0] = 0
    if d.chance():
        target[d.between(0, len(target) - 1)] = -1
    return [d.tensor(shape), np.int64(target)]


@sample("Flatten")
def flatten(d):
    shape = d.shape(1)
    d.maybe("axis", d.spelled(d.between(0, len(shape)), len(shape)), 0.8)
    return [d.tensor(shape)]


@sample("Squeeze")
def squeeze(d):
    shape = d.shape(1)
    for axis in (axes := d.axes(len(shape))):
        shape[axis] = 1
    return [d.tensor(shape), *(d.argument("axes", axes) if d.chance(0.8) else [])]


@sample("Unsqueeze")
def unsqueeze(d):
    rank = d.between(1, 5)
    axes = d.axes(rank, 1)
    return [d.tensor(d.shape(rank - len(axes), rank - len(axes))), *d.argument("axes", axes)]


@sample("Transpose")
def transpose(d):
    shape = d.shape(1)
    d.maybe("perm", d.random.sample(range(len(shape)), len(shape)), 0.8)
    return [d.tensor(shape)]


@sample("Concat")
def concat(d):
    shape = d.shape(1)
    axis = d.axis(len(shape))
    return [d.tensor([*shape[:axis], d.between(0, 3), *shape[axis + 1 :]]) for _ in range(d.between(1, 3))]


@sample("Split")
def split(d):
    shape, d.outputs = d.shape(1, 3), d.between(1, 3)
    axis, sizes = d.axis(len(shape), 0), [d.between(0, 3) for _ in range(d.outputs)]
    if d.chance():
        shape[axis] = sum(sizes)
        return [d.tensor(shape), *d.argument("split", sizes)]
    shape[axis] = d.between(0, 7) if d.opset >= 18 else sizes[0] * d.outputs
    d.maybe("num_outputs", d.outputs, 1)
    return [d.tensor(shape)]


@sample("Slice")
def slice_(d):
    shape = d.shape(1, 3)
    axes, dtype = d.axes(len(shape), 1), d.other_type(1).numpy() if d.opset >= 10 else np.int64
    bounds = [*range(-5, 6), 0, 0, *FAR[: 2 if dtype == np.int32 else 4]]
    lists = {name: [d.choice(bounds) for _ in axes] for name in ("starts", "ends")}
    lists |= {"axes": axes, "steps": [d.choice([1, 1, 2, -1, -2, 9]) for _ in axes]}
    given = list(lists.items())[: d.between(2, 4 if d.opset >= 10 else 3)]
    return [d.tensor(shape), *(a for name, numbers in given for a in d.argument(name, numbers, dtype))]


@sample("Expand")
def expand(d):
    shape = d.shape()
    return [d.tensor(d.narrowed(shape)), np.array(d.narrowed(shape), np.int64)]


@sample("Tile")
def tile(d):
    shape = d.shape(1, 3)
    return [d.tensor(shape), np.int64(d.shape(len(shape), len(shape)))]


@sample("Pad")
def pad(d):
    shape = d.shape(1, 3)
    if d.attributes.get("mode") == "wrap" and d.opset < 19:
        del d.attributes["mode"]
    axes = d.axes(len(shape), 1) if d.opset >= 18 and d.chance() else None
    least, most = d.choice([(0, 1), (0, 2), (-1, 4)])
    pads = d.argument("pads", [d.between(least, most) for _ in 2 * (axes or shape)])
    fill = [d.tensor([]) if d.chance() else None] if pads else []
    return [d.tensor(shape), *pads, *fill, *([np.int64(axes)] if axes else [])]


@sample("Trilu")
def trilu(d):
    return [d.tensor(d.shape(2)), *([np.int64(d.choice([*range(-4, 5), *FAR]))] if d.chance(0.7) else [])]


@sample("ConstantOfShape")
def constant_of_shape(d):
    d.maybe("value", ir.Tensor(d.tensor([1], d.other_type(0, "outputs"))), 0.9)
    return [np.array(d.shape(), np.int64)]


@sample("EyeLike")
def eye_like(d):
    d.maybe("k", d.between(-4, 4))
    return [d.tensor(d.shape(2, 2))]


@sample("Range")
def range_(d):
    if d.dtype.is_integer():
        numbers = [d.between(-5, 5), d.between(-9, 20), d.choice([1, 2, 3, -1, -2])]
    else:
        numbers = [
            d.choice([0, 0, -2, 0.3]),
            d.choice([1, 7.5, -3, 0.9, 100]),
            d.choice([1, 0.1, 0.25, -0.5, 0.3]),
        ]
    return [np.array(number, d.dtype.numpy()) for number in numbers]


@sample("DepthToSpace SpaceToDepth")
def blocks(d):
    block, (batch, channels, height, width) = d.between(1, 3), d.shape(4, 4)
    d.attributes["blocksize"] = block
    is_deep = d.op_type == "DepthToSpace"
    return [
        d.tensor(
            [batch, channels * block**2, height, width]
            if is_deep
            else [batch, channels, height * block, width * block]
        )
    ]


@sample("Gather")
def gather(d):
    shape = d.shape(1, 3)
    return [d.tensor(shape), d.indices(d.shape(0, 2), shape[d.axis(len(shape), 0)], d.other_type(1).numpy())]


@sample("GatherElements Scatter ScatterElements")
def by_elements(d):
    shape = d.shape(1, 3)
    size, places = shape[d.axis(len(shape), 0)], [d.between(min(size, 1), size) for size in shape]
    updates = [] if d.op_type == "GatherElements" else [d.tensor(places)]
    return [d.tensor(shape), d.indices(places, size, d.other_type(1).numpy()), *updates]


@sample("GatherND ScatterND")
def by_coordinates(d):
    shape = [size or 1 for size in d.shape(1)]
    d.maybe("batch_dims", d.between(0, len(shape) - 1))
    start = d.attributes.get("batch_dims", 0)
    end, places = d.between(start + 1, len(shape)), [*shape[:start], *d.shape(0, 2)]
    indices = np.stack([d.indices(places, size) for size in shape[start:end]], -1)
    return [d.tensor(shape), indices, *([d.tensor([*places, *shape[end:]])] * (d.op_type == "ScatterND"))]


@sample("OneHot")
def one_hot(d):
    shape, depth = d.shape(0, 2), d.between(1, 4)
    d.axis(len(shape) + 1, -1)
    kinds = [d.choice([d.dtype, T.INT64, d.other_type(index)]).numpy() for index in (0, 1)]
    return [d.indices(shape, depth + 1, kinds[0]), np.array(depth, kinds[1]), d.tensor([2])]


@sample("Compress")
def compress(d):
    shape = d.shape(1, 3)
    size = shape[d.axis(len(shape))] if d.chance(0.7) else math.prod(shape)
    return [d.tensor(shape), d.tensor([d.between(0, size)], T.BOOL)]


@sample("TopK")
def top_k(d):
    shape, d.outputs = d.shape(1, 3), 2
    k = d.between(0, shape[d.axis(len(shape), -1)])
    d.maybe("k", k, 1)
    return [d.tensor(shape), *[np.int64([k])] * (d.opset >= 10)]


@sample(" ".join(f"Reduce{k}" for k in "L1 L2 LogSum LogSumExp Max Mean Min Prod Sum SumSquare".split()))
def reduce(d):
    shape = d.shape()
    axes = d.axes(len(shape))
    is_given = d.chance(0.8) and (axes or "axes" not in d.schema.attributes)
    return [d.tensor(shape), *(d.argument("axes", axes) if is_given else [])]


@sample("ArgMax ArgMin Hardmax LogSoftmax LpNormalization Softmax")
def along_an_axis(d):
    shape = d.shape(1)
    d.axis(len(shape), d.schema.attributes["axis"].default_value.i)
    return [d.tensor(shape)]


@sample("CumProd CumSum")
def accumulate(d):
    shape = d.shape(1, 3)
    return [d.tensor(shape), np.array(d.axes(len(shape), 1)[0], d.other_type(1).numpy())]


@sample("MatMul MatMulInteger QLinearMatMul")
def matmul(d):
    batch, (rows, depth, columns) = d.shape(0, 2), d.shape(3, 3)
    a = d.tensor([depth] if d.chance(0.2) else [*d.narrowed(batch), rows, depth])
    b = d.tensor([depth] if d.chance(0.2) else [*d.narrowed(batch), depth, columns])
    scaling = [np.float32(0.5), d.tensor([])]
    return [a, *scaling, b, *scaling, *scaling] if d.op_type == "QLinearMatMul" else [a, b]


@sample("Gemm")
def gemm(d):
    rows, depth, columns = d.shape(3, 3)
    a, b = d.tensor([rows, depth]), d.tensor([depth, columns])
    bias = [d.tensor(d.narrowed([rows, columns]))] if d.opset < 11 or d.chance() else []
    return [
        a.T.copy() if d.attributes.get("transA") else a,
        b.T.copy() if d.attributes.get("transB") else b,
        *bias,
    ]


@sample("Einsum")
def einsum(d):
    sizes, batch = dict(zip("ijkL", d.shape(4, 4), strict=True)), d.shape(0, 2) if d.chance(0.3) else None
    terms = [d.random.choices("ijkL", k=d.between(0, 3)) for _ in range(d.between(1, 3))]
    if any(len(set(term)) < len(term) for term in terms):  # An empty diagonal crashes onnxruntime.
        sizes, batch = {label: size or 1 for label, size in sizes.items()}, None
    labels, dots = sorted({label for term in terms for label in term}), "" if batch is None else "..."
    result = "".join(d.random.sample(labels, d.between(0, len(labels))))
    left = d.choice([",", ", "]).join(dots + "".join(term) for term in terms)
    d.attributes["equation"] = f"{left}->{dots}{result}" if d.chance(0.7) or not left else left
    shapes = [[*(batch or []), *map(sizes.get, term)] for term in terms]
    return [d.tensor([1 if d.chance(0.1) else size for size in shape]) for shape in shapes]


@sample("BatchNormalization InstanceNormalization GroupNormalization")
def channel_norm(d):
    # An empty InstanceNormalization crashes onnxruntime.
    shape = d.shape(2) if d.op_type == "BatchNormalization" else [size or 1 for size in d.shape(3)]
    d.maybe("num_groups", 1, 1)
    count = 4 if d.op_type == "BatchNormalization" else 2
    return [d.tensor(shape), *(d.tensor(shape[1:2]) for _ in range(count - 1)), abs(d.tensor(shape[1:2]))]


@sample("LayerNormalization RMSNormalization")
def layer_norm(d):
    shape, is_centred = d.shape(1), d.op_type == "LayerNormalization"
    axis, d.outputs = d.axis(len(shape), -1), d.choice([1, 3]) if is_centred else 1
    weights = [d.tensor(d.narrowed(shape[axis:])) for _ in range(d.between(1, 1 + is_centred))]
    return [d.tensor(shape), *weights]


@sample("NegativeLogLikelihoodLoss SoftmaxCrossEntropyLoss")
def loss(d):
    batch, classes, *rest = shape = d.shape(2)
    labels = d.numbers.integers(0, classes or 1, [batch, *rest])
    d.maybe("ignore_index", d.choice([-100, 0, 1, 10]))
    labels[d.numbers.random(labels.shape) < 0.2] = d.attributes.get("ignore_index", 0)
    d.outputs = d.between(1, len(d.schema.outputs))
    weights = [abs(d.tensor([classes]))] if d.chance() else []
    return [d.tensor(shape), labels.astype(d.other_type(1).numpy()), *weights]


def windows(d):
    """Set the attributes of a pool or a convolution. Returns the sizes of the image and of the kernel."""
    kernel = [d.between(1, 3) for _ in range(d.choice([1, 2, 2, 3]))]
    d.maybe("kernel_shape", kernel, 1 if "Pool" in d.op_type else 0.5)
    d.maybe("strides", [d.between(1, 3) for _ in kernel])
    d.maybe("dilations", [d.between(1, 2) for _ in kernel], 0.4)
    if d.attributes.get("auto_pad", "NOTSET") == "NOTSET":
        d.maybe("pads", [d.between(0, width - 1) for width in 2 * kernel], 0.8)
    least = 1 if d.op_type == "ConvTranspose" else min(d.sizes)  # An empty image crashes onnxruntime.
    return [d.between(least, 7) for _ in kernel], kernel


@sample("AveragePool LpPool MaxPool")
def pool(d):
    d.outputs = d.choice([1, 1, len(d.schema.outputs)])
    return [d.tensor([*d.shape(2, 2), *windows(d)[0]])]


@sample("Conv ConvInteger ConvTranspose QLinearConv")
def convolution(d):
    (image, kernel), (batch, channels, features) = (
        windows(d),
        [d.choice(d.sizes), d.between(1, 2), d.between(1, 3)],
    )
    d.maybe("group", d.between(1, 2))
    d.maybe("output_shape", [size * 2 for size in image], 0.1)
    d.maybe("output_padding", [d.between(0, s - 1) for s in d.attributes.get("strides", [1] * len(image))])
    groups = d.attributes.get("group", 1)
    sides = [groups * channels, features] if d.op_type == "ConvTranspose" else [groups * features, channels]
    data, weight = d.tensor([batch, groups * channels, *image]), d.tensor([*sides, *kernel])
    if d.op_type == "QLinearConv":
        scaling = [np.float32(0.5), d.tensor([])]
        return [data, *scaling, weight, *scaling, *scaling]
    return [
        data,
        weight,
        *([d.tensor([groups * features])] if d.op_type != "ConvInteger" and d.chance() else []),
    ]


@sample("GlobalAveragePool GlobalMaxPool LRN MeanVarianceNormalization")
def image(d):
    d.maybe("size", 3, 1)
    return [d.tensor(d.shape(3 if "Pool" in d.op_type else 4))]


@sample("Resize Upsample")
def resize(d):
    rank = d.choice([2, 4, 4, 4, 3, 5])
    count = rank - 2 if rank > 3 else d.between(1, 2)
    shape = [*d.shape(rank - count, rank - count), *(d.between(1, 32 // count) for _ in range(count))]
    kept = shape[:-count]
    if "axes" in d.schema.attributes and d.chance(0.3):
        d.attributes["axes"], kept = [d.spelled(axis, rank) for axis in range(rank - count, rank)], []
    scales = [1.0] * len(kept) + [d.choice([0.3, 0.5, 0.7, 1, 1.5, 2, 2.4, 3]) for _ in range(count)]
    if d.opset < 11:
        d.maybe("scales", [float(scale) for scale in scales], 1)
        return [d.tensor(shape), *[np.float32(scales)] * (d.opset >= 9)]
    nothing = np.float32([]) if d.opset < 13 else None
    if d.chance(0.4):
        return [d.tensor(shape), nothing, np.float32(scales)]
    return [
        d.tensor(shape),
        nothing,
        nothing,
        np.int64(kept + [d.between(1, 40 // count) for _ in range(count)]),
    ]


# The ops below have a shape rule and no kernel.


@sample("Attention")
def attention(d):
    (batch, queries, keys, past), kv_heads, size, value_size = (
        d.shape(4, 4),
        d.between(1, 2),
        4,
        d.choice([4, 6]),
    )
    heads, has_past, is_packed = kv_heads * d.between(1, 2), d.chance(), d.chance()
    shapes = [(heads, queries or 1, size), (kv_heads, keys or 1, size), (kv_heads, keys or 1, value_size)]
    operands = [
        d.tensor([batch or 1, t, h * s] if is_packed else [batch or 1, h, t, s]) for h, t, s in shapes
    ]
    d.attributes = {"q_num_heads": heads, "kv_num_heads": kv_heads} if is_packed else {}
    d.outputs = d.choice([3, 4] if has_past else [1, 1, 4])
    return (
        operands + [None, *(d.tensor([batch or 1, kv_heads, past, s]) for s in (size, value_size))] * has_past
    )


@sample("RotaryEmbedding")
def rotary(d):
    batch, heads, tokens = d.shape(3, 3)
    d.maybe("num_heads", heads)
    data = d.tensor([batch, tokens, heads * 4] if d.attributes else [batch, heads, tokens, 4])
    return [data, d.tensor([batch, tokens, 2]), d.tensor([batch, tokens, 2])]


@sample("TensorScatter")
def tensor_scatter(d):
    batch, tokens, size = d.shape(3, 3)
    return [d.tensor([batch, tokens + 2, size]), d.tensor([batch, tokens, size])]


@sample("DequantizeLinear DynamicQuantizeLinear QuantizeLinear")
def quantization(d):
    data = d.tensor(d.shape())
    if d.op_type == "DynamicQuantizeLinear":
        d.outputs = 3
        return [data]
    if d.op_type == "DequantizeLinear":
        d.maybe("output_dtype", int(T.FLOAT16), 0.3)
        return [data, np.array(0.5, d.choice("fe"))]
    d.maybe("output_dtype", int(T.INT8))
    return [data, np.array(0.5, data.dtype), *[np.int8(0)] * d.between(0, 1)]


@sample("ReverseSequence")
def reverse_sequence(d):
    shape = d.shape(2)
    return [d.tensor(shape), np.full(shape[1], shape[0])]


@sample("GRU LSTM RNN")
def recurrence(d):
    (steps, batch, width, hidden), directions = [size or 1 for size in d.shape(4, 4)], d.between(1, 2)
    d.attributes = {"hidden_size": hidden, "direction": ["forward", "bidirectional"][directions - 1]}
    d.outputs, rows = d.between(1, len(d.schema.outputs)), hidden * {"GRU": 3, "LSTM": 4, "RNN": 1}[d.op_type]
    return [
        d.tensor([steps, batch, width]),
        *(d.tensor([directions, rows, size]) for size in (width, hidden)),
    ]


@sample("GridSample")
def grid_sample(d):
    batch, channels, rows, columns = d.shape(4, 4)
    return [d.tensor([batch, channels, 3, 2]), d.tensor([batch, rows, columns, 2])]


@sample("RandomNormal RandomNormalLike RandomUniform RandomUniformLike")
def noise(d):
    d.attributes = {}
    d.maybe("shape", d.shape(1), 1)
    d.maybe("dtype", int(T.DOUBLE))
    return [] if "shape" in d.attributes else [d.tensor(d.shape())]


@sample("DFT STFT")
def fourier(d):
    d.maybe("onesided", d.between(0, 1))
    signal = d.tensor([d.between(1, 2), d.between(4, 9), 1])
    return [signal, *[np.int64(2), None, np.int64(4)] * (d.op_type == "STFT")]


@sample("NonMaxSuppression")
def suppression(d):
    batch, classes, boxes = d.shape(3, 3)
    return [d.tensor([batch, boxes, 4]), d.tensor([batch, classes, boxes]), np.int64([2])]


@sample("RoiAlign")
def roi_align(d):
    d.attributes, (regions, channels) = {"output_height": 2}, d.shape(2, 2)
    return [d.tensor([1, channels, 4, 4]), abs(d.tensor([regions, 4])), np.zeros(regions, np.int64)]


@sample("Unique")
def unique(d):
    shape, d.outputs = [size or 1 for size in d.shape(1, 3)], d.between(1, 4)
    d.maybe("axis", d.axes(len(shape), 1)[0])
    return [d.tensor(shape)]
