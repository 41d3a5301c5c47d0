"""Kernels for arithmetic, comparisons and activations."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from onnxpass.ops.evaluation.kernels.kernel import (
    ANY,
    BOOL,
    FLAG,
    FLOATS,
    INDICES,
    INTEGERS,
    MOVABLE,
    NUMBERS,
    SIGNED,
    SINGLE,
    Kernel,
    T,
    Types,
    finite,
    larger_than,
    moderate,
    only_if,
    ordered,
)
from onnxpass.ops.shapes.facts import Fact, Operation, known

_FIRST_OPSET_WITH_ANY_SHIFT = 28
_FIRST_OPSET_WITH_FLOORED_FLOATS = 28
_ORDERED = NUMBERS - {T.INT16, T.UINT16}

# numpy has no error function, so it is computed element by element.
_erf = np.vectorize(math.erf, otypes=[np.float64])
_TOO_MANY_FOR_ERF = larger_than(1 << 22)


def _plain(
    function: Callable[..., Any], types: Types, other_types: Types = frozenset(), **limits: Any
) -> Kernel:
    """Declare a kernel whose function needs only the operands."""
    return Kernel(lambda op, results, *operands: function(*operands), types, other_types, **limits)


def _variadic(function: np.ufunc) -> Callable[..., Any]:
    return lambda *operands: functools.reduce(function, operands)


def _activation(function: Callable[..., Any], **defaults: float) -> Kernel:
    """Declare a kernel for a function of a tensor and float attributes, computed in double precision."""

    def compute(op: Operation, results: Sequence[Fact], data: np.ndarray) -> Any:
        return function(data.astype(np.float64), *(op.attribute(*item) for item in defaults.items()))

    return Kernel(compute, SINGLE, attributes=dict.fromkeys(defaults, ANY), values=moderate)


def _sigmoid(x: np.ndarray) -> Any:
    return 1 / (1 + np.exp(-x))


def _celu(x: np.ndarray, alpha: float) -> Any:
    only_if(alpha > 0)
    return np.where(x > 0, x, alpha * np.expm1(x / alpha))


def _gelu(op: Operation, results: Sequence[Fact], data: np.ndarray) -> Any:
    x = data.astype(np.float64)
    if op.attribute("approximate") == "tanh":
        return x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))
    return x / 2 * (1 + _erf(x / math.sqrt(2)))


def _check_divisor(a: np.ndarray, b: np.ndarray) -> None:
    """Decline a division by zero, or of the least integer by -1, which crashes some runtimes."""
    only_if(b.all() and not (b.dtype.kind == "i" and ((a == np.iinfo(a.dtype).min) & (b == -1)).any()))


def _divide(a: np.ndarray, b: np.ndarray) -> Any:
    if a.dtype.kind == "f":
        return a / b
    _check_divisor(a, b)
    return (a - np.fmod(a, b)) // b  # It rounds towards zero.


def _remainder(op: Operation, results: Sequence[Fact], a: np.ndarray, b: np.ndarray) -> Any:
    if a.dtype.kind != "f":
        _check_divisor(a, b)
    if op.attribute("fmod"):
        # Some runtimes take the remainder of integers in double precision.
        only_if(a.dtype.kind == "f" or all((abs(x.astype(np.float64)) < 2**53).all() for x in (a, b)))
        return np.fmod(a, b)
    only_if(a.dtype.kind != "f" or op.opset >= _FIRST_OPSET_WITH_FLOORED_FLOATS)
    return np.mod(a, b)


def _power(base: np.ndarray, exponent: np.ndarray) -> Any:
    result = np.power(base.astype(np.float64), exponent.astype(np.float64))
    if base.dtype.kind == "f":
        # numpy takes a square root for 0.5, which differs at -0.0 and -inf.
        only_if(not ((exponent == 0.5) & np.signbit(base)).any())
        return result
    is_whole = (exponent >= 0) & (exponent == np.trunc(exponent))
    only_if(is_whole.all() and (abs(result) < min(np.iinfo(base.dtype).max, 2**53)).all())
    return np.round(result)


def _shift(op: Operation, results: Sequence[Fact], data: np.ndarray, bits: np.ndarray) -> Any:
    only_if(op.opset >= _FIRST_OPSET_WITH_ANY_SHIFT or (bits < 8 * data.itemsize).all())
    return data << bits if op.attribute("direction") == "LEFT" else data >> bits


def _clip(op: Operation, results: Sequence[Fact], data: np.ndarray, *bounds: np.ndarray | None) -> Any:
    """Compute Clip. An omitted bound is the end of the dtype's finite range, so it clips an infinity."""
    low, high, *_ = (*bounds, None, None)
    dtype = known(op.dtype())
    only_if(dtype != T.FLOAT16 or (low is not None and high is not None) or finite(data))
    low = np.array(op.attribute("min", dtype.min) if low is None else low, data.dtype)
    high = np.array(op.attribute("max", dtype.max) if high is None else high, data.dtype)
    only_if(ordered(low) and ordered(high) and (bounds or low <= high))
    return np.minimum(np.maximum(data, low.reshape(())), high.reshape(()))


def _is_infinite(op: Operation, results: Sequence[Fact], data: np.ndarray) -> Any:
    signs = (("detect_negative", -np.inf), ("detect_positive", np.inf))
    return np.isin(data, [infinity for name, infinity in signs if op.attribute(name, 1)])


_TRIGONOMETRY = {
    "Acos": np.arccos,
    "Acosh": np.arccosh,
    "Asin": np.arcsin,
    "Asinh": np.arcsinh,
    "Atan": np.arctan,
    "Atanh": np.arctanh,
    "Cosh": np.cosh,
    "Sinh": np.sinh,
    "Tan": np.tan,
}
_OF_FLOATS: dict[str, Callable[..., Any]] = {
    "Ceil": np.ceil,
    "Cos": np.cos,
    "Exp": np.exp,
    "Floor": np.floor,
    "Log": np.log,
    "Reciprocal": np.reciprocal,
    "Round": np.rint,
    "Sigmoid": _sigmoid,
    "Sin": np.sin,
    "Sqrt": np.sqrt,
    "Tanh": np.tanh,
}
_COMPARISONS = {
    "Greater": np.greater,
    "GreaterOrEqual": np.greater_equal,
    "Less": np.less,
    "LessOrEqual": np.less_equal,
}
_BITWISE = {"And": np.bitwise_and, "Not": np.invert, "Or": np.bitwise_or, "Xor": np.bitwise_xor}

KERNELS = {
    **{name: _plain(function, SINGLE) for name, function in _TRIGONOMETRY.items()},
    **{name: _plain(function, FLOATS) for name, function in _OF_FLOATS.items()},
    **{name: _plain(function, NUMBERS, BOOL) for name, function in _COMPARISONS.items()},
    **{name: _plain(function, BOOL) for name, function in _BITWISE.items()},
    **{f"Bitwise{name}": _plain(function, INTEGERS) for name, function in _BITWISE.items()},
    "Abs": _plain(np.abs, NUMBERS),
    "Add": _plain(np.add, NUMBERS),
    "BitShift": Kernel(_shift, INTEGERS, attributes={"direction": ("LEFT", "RIGHT")}),
    "Celu": _activation(_celu, alpha=1),
    "Clip": Kernel(_clip, _ORDERED, attributes={"min": ANY, "max": ANY}),
    "Div": _plain(_divide, NUMBERS),
    "Elu": _activation(lambda x, alpha: np.where(x >= 0, x, alpha * np.expm1(x)), alpha=1),
    "Equal": _plain(np.equal, NUMBERS | BOOL, BOOL),
    "Erf": _plain(_erf, SINGLE, is_slow=_TOO_MANY_FOR_ERF),
    "Gelu": Kernel(
        _gelu,
        SINGLE,
        attributes={"approximate": ("none", "tanh")},
        values=moderate,
        is_slow=_TOO_MANY_FOR_ERF,
    ),
    "HardSigmoid": _activation(lambda x, alpha, beta: np.clip(alpha * x + beta, 0, 1), alpha=0.2, beta=0.5),
    "HardSwish": _activation(lambda x: x * np.clip(x / 6 + 0.5, 0, 1)),
    "IsInf": Kernel(_is_infinite, FLOATS, BOOL, {"detect_negative": FLAG, "detect_positive": FLAG}),
    "IsNaN": _plain(np.isnan, FLOATS, BOOL),
    "LeakyRelu": _activation(lambda x, alpha: np.where(x >= 0, x, alpha * x), alpha=0.01),
    "Max": _plain(_variadic(np.maximum), _ORDERED, values=ordered),
    "Mean": _plain(lambda *operands: _variadic(np.add)(*operands) / len(operands), SINGLE),
    "Min": _plain(_variadic(np.minimum), _ORDERED, values=ordered),
    "Mish": _activation(lambda x: x * np.tanh(np.logaddexp(x, 0))),
    "Mod": Kernel(_remainder, NUMBERS, attributes={"fmod": FLAG}),
    "Mul": _plain(np.multiply, NUMBERS),
    "Neg": _plain(np.negative, FLOATS | SIGNED),
    "PRelu": _plain(lambda x, slope: np.where(x > 0, x, x * slope), SINGLE, values=moderate),
    "Pow": _plain(_power, FLOATS | INDICES, FLOATS | INDICES),
    "Relu": _plain(lambda x: np.maximum(x, 0), FLOATS | {T.INT8, T.INT32}, values=ordered),
    "Selu": _activation(
        lambda x, alpha, gamma: gamma * np.where(x > 0, x, alpha * np.expm1(x)),
        alpha=1.6732632,
        gamma=1.050701,
    ),
    "Sign": _plain(np.sign, NUMBERS, values=ordered),
    "Softplus": _activation(lambda x: np.logaddexp(x, 0)),
    "Softsign": _activation(lambda x: x / (1 + abs(x))),
    "Sub": _plain(np.subtract, NUMBERS),
    "Sum": _plain(_variadic(np.add), FLOATS),
    "ThresholdedRelu": _activation(lambda x, alpha: np.where(x > alpha, x, 0), alpha=1),
    "Where": _plain(np.where, MOVABLE, BOOL, data=1, moves=True),
}
