"""Corrections for elementwise ops: signed zeros, tails, exact division, and dtypes that ONNX's ops lack."""

import math
from typing import Any

import torch
from torch import Tensor

from onnxpass.exporter.translate.operators.registry import aten, corrects, corrects_each, decomposes

# Numerical Recipes' Chebyshev fit of log(erfcx(x) / t) in t = 2 / (2 + x), with a relative error of 1.2e-7.
_ERFCX_FIT = (
    *(0.17087277, -0.82215223, 1.48851587, -1.13520398, 0.27886807),
    *(-0.18628806, 0.09678418, 0.37409196, 1.00002368, -1.26551223),
)


def _promoted(*operands: Any, to_float: bool = False) -> list[Tensor]:
    """Return one or two operands as tensors of the dtype that PyTorch computes in."""
    dtype = torch.result_type(operands[0], operands[-1])
    if to_float and not (dtype.is_floating_point or dtype.is_complex):
        dtype = torch.get_default_dtype()
    return [x.to(dtype) if isinstance(x, Tensor) else torch.scalar_tensor(x, dtype=dtype) for x in operands]


def _is_integral(call: Any) -> bool:
    return not (call.x.is_floating_point() or call.x.is_complex())


def _has_float(call: Any) -> bool:
    return bool(torch.result_type(call.x, call.other).is_floating_point)


@corrects(aten.ceil.default, aten.floor.default, aten.round.default, aten.trunc.default, when=_is_integral)
def _round_integer(x: Tensor) -> Tensor:
    return x.clone()


@corrects_each(aten.isnan.default, aten.isinf.default, aten.isfinite.default, when=_is_integral)
def _classify_integer(op: Any, x: Tensor) -> Tensor:
    return torch.full_like(x, op is aten.isfinite.default, dtype=torch.bool)


@corrects(aten.isinf.default, when=lambda call: call.x.dtype == torch.float64)
def _isinf(x: Tensor) -> Tensor:
    """Compare with infinity. The translation casts to float32 first, where a large double is infinite."""
    return x.abs() == math.inf


@corrects(aten.relu.default, when=_is_integral)
def _relu_of_integers(x: Tensor) -> Tensor:
    """Clamp instead, since onnxruntime has no Relu for int64."""
    return x.clamp(min=0)


@corrects(aten.sign.default, when=lambda call: call.x.is_floating_point())
def _sign(x: Tensor) -> Tensor:
    """Compute the sign by comparisons, so that NaN gives 0 as in PyTorch."""
    return (x > 0).to(x.dtype) - (x < 0).to(x.dtype)


@corrects(aten.angle.default, when=lambda call: call.x.is_floating_point())
def _angle_of_reals(x: Tensor) -> Tensor:
    return torch.where(x.isnan(), x, (x < 0).to(x.dtype) * math.pi)


@corrects(aten.signbit.default)
def _signbit(x: Tensor) -> Tensor:
    """Test the reciprocal too, since only that tells -0 from 0."""
    return (x < 0) | (x.reciprocal() < 0) if x.is_floating_point() else x.long() < 0


@corrects(aten.copysign.Tensor, aten.copysign.Scalar)
def _copysign(x: Any, sign: Any) -> Tensor:
    x, sign = _promoted(x, sign, to_float=True)
    return x.abs() * (1 - 2 * sign.signbit().to(x.dtype))


@corrects(aten.atan2.default)
def _atan2(y: Tensor, x: Tensor) -> Tensor:
    y, x = _promoted(y, x, to_float=True)
    rise, run = y.abs(), x.abs()
    angle = torch.where(rise == run, rise.sign(), rise / run).atan()  # 0 / 0 is flat, and inf / inf diagonal.
    return torch.where(x.signbit(), math.pi - angle, angle).copysign(y)


@corrects(aten.hypot.default)
def _hypot(x: Tensor, y: Tensor) -> Tensor:
    x, y = (side.abs() for side in _promoted(x, y))
    long, short = torch.maximum(x, y), torch.minimum(x, y)
    return long * (1 + torch.where(long == short, 1.0, short / long).square()).sqrt()


@corrects_each(aten.fmax.default, aten.fmin.default)
def _extreme_ignoring_nan(op: Any, x: Tensor, other: Tensor) -> Tensor:
    x, other = _promoted(x, other)
    extreme = torch.maximum(x, other) if op is aten.fmax.default else torch.minimum(x, other)
    return torch.where(x.isnan(), other, torch.where(other.isnan(), x, extreme))


@corrects(aten.log1p.default)
def _log1p(x: Tensor) -> Tensor:
    """Compute `log(1 + x)`, with a factor that puts back the digits of a small x that the sum drops."""
    (x,) = _promoted(x, to_float=True)
    total = 1 + x
    kept = total - 1
    return torch.where(kept == 0, x, total.log() * torch.where(kept == x, 1.0, x / kept))


@corrects(aten.expm1.default)
def _expm1(x: Tensor) -> Tensor:
    (x,) = _promoted(x, to_float=True)
    half = (x / 2).tanh()
    return torch.where(x.abs() < 0.5, 2 * half / (1 - half), x.exp() - 1)


@corrects(aten.special_erfcx.default)
def _erfcx(x: Tensor) -> Tensor:
    (x,) = _promoted(x, to_float=True)
    t = 2 / (2 + x.abs())
    fit = _ERFCX_FIT[0] * t
    for coefficient in _ERFCX_FIT[1:-1]:
        fit = (fit + coefficient) * t
    tail = t * (fit + _ERFCX_FIT[-1]).exp()
    return torch.where(x < 1, x.square().exp() * (1 - x.erf()), tail)


@corrects(aten.erfc.default)
def _erfc(x: Tensor) -> Tensor:
    """Compute the tail from `erfcx`. `1 - erf(x)` is 0 from 4 on, where the true value is still e**-18."""
    (x,) = _promoted(x, to_float=True)
    return torch.where(x < 1, 1 - x.erf(), (-x.square()).exp() * _erfcx(x))


def _wraps(rest: Tensor, divisor: Tensor) -> Tensor:
    """Return where Python's remainder is `fmod`'s plus the divisor."""
    return (rest != 0) & ((rest < 0) ^ (divisor < 0))


@corrects(aten.floor_divide.default, when=_has_float)
def _floor_divide(x: Any, y: Any) -> Tensor:
    """Divide as Python does: 1.0 // 0.1 is 9, while floor(1.0 / 0.1) is 10."""
    x, y = _promoted(x, y)
    rest = torch.fmod(x, y)
    return torch.where(y == 0, x / y, ((x - rest) / y).round() - _wraps(rest, y).to(x.dtype))


@corrects(aten.div.Tensor_mode, aten.div.Scalar_mode)
def _divide(x: Any, y: Any, rounding_mode: str | None) -> Any:
    """Divide with rounding in the operands' dtype. The translation uses float32, which holds 24 bits."""
    if rounding_mode is None:
        return x / y
    x, y = _promoted(x, y)
    if rounding_mode == "floor":
        return torch.floor_divide(x, y)
    return (x / y).trunc() if x.is_floating_point() else torch.ops.prims.div(*torch.broadcast_tensors(x, y))


@corrects(aten.remainder.Tensor, aten.remainder.Scalar, aten.remainder.Scalar_Tensor, when=_has_float)
def _remainder(x: Any, y: Any) -> Tensor:
    """Compute the remainder from `fmod`, since `x - floor(x / y) * y` can land outside [0, y)."""
    x, y = _promoted(x, y)
    rest = torch.fmod(x, y)
    return torch.where(_wraps(rest, y), rest + y, rest)


def _number_widens_integers(call: Any) -> bool:
    """Whether a Python number gives the result another dtype than the integer tensor has."""
    tensors = [x for x in (call.x, call.other) if isinstance(x, Tensor)]
    if len(tensors) != 1 or tensors[0].is_floating_point() or tensors[0].is_complex():
        return False
    return bool(torch.result_type(call.x, call.other) != tensors[0].dtype)


def _is_awkward_integer(call: Any) -> bool:
    """Whether integer arithmetic has a number that comes first, is a dynamic size or widens the dtype."""
    is_awkward = not isinstance(call.x, Tensor) or isinstance(call.other, torch.SymInt)
    return not _has_float(call) and (is_awkward or _number_widens_integers(call))


@corrects_each(
    *(form for op in (aten.add, aten.sub, aten.mul) for form in (op.Tensor, op.Scalar)),
    when=_number_widens_integers,
)
@corrects_each(
    *(aten.floor_divide.default, aten.floor_divide.Scalar, aten.fmod.Scalar),
    *(
        form
        for op in (aten.remainder, aten.bitwise_and, aten.bitwise_or, aten.bitwise_xor)
        for form in (op.Scalar, op.Scalar_Tensor)
    ),
    when=_is_awkward_integer,
)
def _between_tensors(op: Any, x: Any, other: Any, **options: Any) -> Any:
    """Make both operands tensors. Type promotion fails on `1.0 - mask`, and translation on `i % len(x)`."""
    return op.overloadpacket(*_promoted(x, other), **options)


@corrects(aten.where.self, when=lambda call: call.self.dtype == call.other.dtype == torch.bool)
def _choose_flags(condition: Tensor, x: Tensor, other: Tensor) -> Tensor:
    """Choose between booleans by logic, since onnxruntime has no Where for them."""
    return (condition & x) | (~condition & other)


@corrects(aten.masked_fill.Scalar, aten.masked_fill.Tensor, when=lambda call: call.x.dtype == torch.bool)
def _fill_flags(x: Tensor, mask: Tensor, value: Any) -> Tensor:
    fill = value if isinstance(value, Tensor) else torch.scalar_tensor(value, dtype=torch.float64)
    return _choose_flags(mask, fill.bool(), x)


_SHIFTS = (aten.bitwise_left_shift, aten.bitwise_right_shift)
corrects(aten.__lshift__.Tensor)(torch.bitwise_left_shift)
corrects(aten.__rshift__.Tensor)(torch.bitwise_right_shift)


@corrects_each(
    *(aten.__lshift__.Scalar, aten.__rshift__.Scalar, *(op.Tensor for op in _SHIFTS)),
    *(op.Tensor_Scalar for op in _SHIFTS),
    when=lambda call: call.x.dtype == torch.result_type(call.x, call.other) == torch.uint8,
)
def _shift_bytes(shift: Any, x: Tensor, other: Any) -> Any:
    """Shift uint8 in int32, since the translations give a signed result."""
    return shift(x.int(), other).to(torch.uint8)


def _has_mixed_types(call: Any) -> bool:
    dtype = torch.result_type(call.x, call.exponent)
    return any(isinstance(x, Tensor) and x.dtype != dtype for x in (call.x, call.exponent))


@corrects(aten.pow.Tensor_Tensor, aten.pow.Tensor_Scalar, aten.pow.Scalar, when=_has_mixed_types)
@corrects(aten.pow.Tensor_Scalar, when=lambda call: isinstance(call.exponent, torch.SymInt | torch.SymFloat))
@corrects(aten.pow.Scalar, when=lambda call: isinstance(call.x, torch.SymInt | torch.SymFloat))
@corrects(aten.pow.Scalar, when=lambda call: call.exponent.dtype == torch.float64)
def _pow(base: Any, exponent: Any) -> Tensor:
    """Promote both operands first, since ONNX's result has the dtype of the base."""
    return torch.pow(*_promoted(base, exponent))


decomposes(aten.elu.default, when=lambda call: call.input_scale != 1)
