"""Computes with numpy what the layers that TensorRT's parser made of a model stand for.

The parser spells many ops out in plain layers, and this shows whether it spelled them right. A layer that
stands for a whole op, such as a convolution or a resize, raises `NotImplementedError`.
"""

import functools
import itertools
import math

import numpy as np

from tests.targets.tensorrt.network import trt

_ERF = np.vectorize(math.erf, otypes=[float])
_IN_NUMPY = """exp log sqrt abs sin cos tan sinh cosh ceil floor asin acos atan asinh acosh atanh sign isinf
    isnan"""
_UNARY = {
    **{name.upper(): getattr(np, name) for name in _IN_NUMPY.split()},
    "RECIP": lambda x: 1 / x, "NEG": np.negative, "ERF": _ERF, "NOT": np.logical_not, "ROUND": np.rint,
}  # fmt: skip
_BINARY = {
    "SUM": np.add, "PROD": np.multiply, "MAX": np.maximum, "MIN": np.minimum, "SUB": np.subtract,
    "DIV": np.true_divide, "POW": np.float_power, "FLOOR_DIV": np.floor_divide, "AND": np.logical_and,
    "OR": np.logical_or, "XOR": np.logical_xor, "EQUAL": np.equal, "GREATER": np.greater, "LESS": np.less,
}  # fmt: skip
_ACTIVATIONS = {
    "RELU": lambda x, a, b: np.maximum(x, 0),
    "SIGMOID": lambda x, a, b: 1 / (1 + np.exp(-x)),
    "TANH": lambda x, a, b: np.tanh(x),
    "LEAKY_RELU": lambda x, a, b: np.where(x >= 0, x, a * x),
    "ELU": lambda x, a, b: np.where(x >= 0, x, a * np.expm1(x)),
    "SELU": lambda x, a, b: b * np.where(x > 0, x, a * np.expm1(x)),
    "SOFTSIGN": lambda x, a, b: x / (1 + abs(x)),
    "SOFTPLUS": lambda x, a, b: a * np.logaddexp(b * x, 0),
    "CLIP": lambda x, a, b: np.maximum(a, np.minimum(b, x)),
    "HARD_SIGMOID": lambda x, a, b: np.clip(a * x + b, 0, 1),
    "SCALED_TANH": lambda x, a, b: a * np.tanh(b * x),
    "THRESHOLDED_RELU": lambda x, a, b: np.where(x > a, x, 0),
    "GELU_ERF": lambda x, a, b: x * (1 + _ERF(x / 2**0.5)) / 2,
    "GELU_TANH": lambda x, a, b: x * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3))) / 2,
}
_REDUCTIONS = {"SUM": np.sum, "PROD": np.prod, "MAX": np.max, "MIN": np.min, "AVG": np.mean}


def _axes(mask):
    return tuple(axis for axis in range(8) if mask >> axis & 1)


def _permuted(x, permutation):
    order = [permutation[axis] for axis in range(x.ndim)]
    return x.transpose(order)


def _shuffle(layer, x, sizes=None):
    x = _permuted(x, layer.first_transpose)
    if sizes is None:
        try:
            sizes = list(layer.reshape_dims)
        except (TypeError, ValueError):  # It is not set.
            sizes = x.shape
    sizes = [x.shape[at] if not size and layer.zero_is_placeholder else size for at, size in enumerate(sizes)]
    return _permuted(x.reshape(sizes), layer.second_transpose)


def _slice(layer, x, start=None, count=None, stride=None, fill=None, axes=None):
    given = zip((start, count, stride), ("start", "shape", "stride"), strict=True)
    start, count, stride = (list(getattr(layer, name) if value is None else value) for value, name in given)
    if axes is None:
        axes = range(x.ndim) if str(layer.axes) in ("None", "()") else layer.axes
    for axis, first, length, step in zip(axes, start, count, stride, strict=True):
        at, size = first + step * np.arange(length), x.shape[axis]
        period = max(2 * size - 2, 1)
        inside = {
            "WRAP": at % max(size, 1),
            "REFLECT": np.minimum(at % period, period - at % period),
            "STRICT_BOUNDS": at,
        }.get(layer.mode.name, np.clip(at, 0, size - 1))
        x = np.take(x, inside, axis)
        if layer.mode.name == "FILL":
            np.moveaxis(x, axis, 0)[at != inside] = 0 if fill is None else fill
    return x


def _fill(layer, shape=None, start=None, step=None):
    if layer.operation.name != "LINSPACE":
        raise NotImplementedError(layer.operation.name)
    places = np.indices(list(layer.shape if shape is None else shape))
    return (layer.alpha if start is None else start) + np.tensordot(
        np.ravel(layer.beta if step is None else step), places, 1
    )


def _gather(layer, x, indices):
    if layer.mode.name != "DEFAULT" or layer.num_elementwise_dims:
        raise NotImplementedError(layer.mode.name)
    return np.take(x, indices, layer.axis)


def _product(layer, a, b):
    a, b = (
        np.swapaxes(x, -1, -2) if op.name == "TRANSPOSE" else x for x, op in ((a, layer.op0), (b, layer.op1))
    )
    return a @ b


def _softmax(layer, x):
    weights = np.exp(x - x.max(_axes(layer.axes), keepdims=True))
    return weights / weights.sum(_axes(layer.axes), keepdims=True)


def _top_k(layer, x, count=None):
    (axis,) = _axes(layer.axes)
    order = np.argsort(-x.astype(float) if layer.op.name == "MAX" else x, axis, kind="stable")
    order = np.take(order, range(layer.k if count is None else count.item()), axis)
    return [np.take_along_axis(x, order, axis), order]


def _normalize(layer, x, scale, bias):
    groups = x.reshape(len(x), layer.num_groups, -1) if layer.num_groups > 1 else x
    axes = (2,) if layer.num_groups > 1 else _axes(layer.axes)
    centred = groups - groups.mean(axes, keepdims=True)
    return (centred / np.sqrt(groups.var(axes, keepdims=True) + layer.epsilon)).reshape(
        x.shape
    ) * scale + bias


def _constant(layer):
    if not isinstance(layer.weights, np.ndarray):
        raise NotImplementedError("a type that numpy lacks")
    return layer.weights.reshape(tuple(layer.shape))


_LAYERS = {
    "ACTIVATION": lambda layer, x: _ACTIVATIONS[layer.type.name](x, layer.alpha, layer.beta),
    "CAST": lambda layer, x: x,
    "CONCATENATION": lambda layer, *parts: np.concatenate(parts, layer.axis),
    "CONDITIONAL_INPUT": lambda layer, x: x,
    "CONSTANT": _constant,
    "ELEMENTWISE": lambda layer, a, b: _BINARY[layer.op.name](a, b),
    "FILL": _fill,
    "GATHER": _gather,
    "IDENTITY": lambda layer, x: x,
    "MATRIX_MULTIPLY": _product,
    "NORMALIZATION": _normalize,
    "PARAMETRIC_RELU": lambda layer, x, slope: np.where(x >= 0, x, x * slope),
    "REDUCE": lambda layer, x: _REDUCTIONS[layer.op.name](x, _axes(layer.axes), keepdims=layer.keep_dims),
    "SELECT": lambda layer, *operands: np.where(*operands),
    "SHAPE": lambda layer, x: np.array(x.shape),
    "SHUFFLE": _shuffle,
    "SLICE": _slice,
    "SOFTMAX": _softmax,
    "SQUEEZE": lambda layer, x, axes=None: x.squeeze(None if axes is None else tuple(axes)),
    "TOPK": _top_k,
    "UNARY": lambda layer, x: _UNARY[layer.op.name](x),
    "UNSQUEEZE": lambda layer, x, axes: np.expand_dims(x, tuple(axes)),
}


def interpret(network, feeds):  # noqa: C901 - the count includes the inner functions
    """The network's outputs for these inputs."""
    layers = network.typed_layers()
    makers = {
        layer.get_output(index).name: (kind, layer, index)
        for kind, layer in layers
        for index in range(layer.num_outputs)
    }

    @functools.cache
    def value_of(name, turns):
        """`turns` has the name and the iteration of each loop that is running."""
        if name in feeds:
            return feeds[name]
        kind, layer, index = makers[name]
        with np.errstate(all="ignore"):
            result = compute(kind, layer, turns)
            dtype = layer.get_output(index).dtype
            if dtype.name not in ("FLOAT", "HALF", "INT32", "INT64", "BOOL"):
                raise NotImplementedError(dtype.name)
            return np.asarray(result[index] if isinstance(result, list) else result).astype(trt.nptype(dtype))

    def operand(layer, index, turns, turn=None):
        if turn is not None:
            turns = tuple({**dict(turns), layer.loop.name: turn}.items())
        tensor = layer.get_input(index)
        return None if tensor is None else value_of(tensor.name, turns)

    def count_turns(loop, turns):
        limits = [layer for kind, layer in layers if kind == "TRIP_LIMIT" and layer.loop.name == loop.name]
        return next(
            turn
            for turn in itertools.count()
            for limit in limits
            if not operand(limit, 0, turns, turn) > (turn if limit.kind.name == "COUNT" else 0)
        )

    def compute(kind, layer, turns):
        if kind in ("ITERATOR", "RECURRENCE"):
            turn = dict(turns)[layer.loop.name]
            if kind == "RECURRENCE":
                return operand(layer, 1, turns, turn - 1) if turn else operand(layer, 0, turns)
            return np.take(operand(layer, 0, turns), ~turn if layer.reverse else turn, layer.axis)
        if kind == "LOOP_OUTPUT":
            count = count_turns(layer.loop, turns)
            if layer.kind.name == "LAST_VALUE":
                return operand(layer, 0, turns, count)
            rows = [operand(layer, 0, turns, turn) for turn in range(count)]
            return np.stack(rows[::-1] if layer.kind.name == "REVERSE" else rows, layer.axis)
        if kind not in _LAYERS:
            raise NotImplementedError(kind)
        return _LAYERS[kind](layer, *(operand(layer, index, turns) for index in range(layer.num_inputs)))

    return [value_of(name, ()) for name in network.output_names()]
