"""Operators that make a tensor: ranges, fills, windows and random numbers."""

import math
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor

from onnxpass.exporter.translate.operators.registry import aten, corrects, corrects_each, op, translates


@translates(aten.scalar_tensor.default)
def _scalar(standard: Any, number: Any, dtype: int = -1, **options: Any) -> Any:
    """Build a float64 scalar exactly. The standard translation passes every Python float through float32."""
    if isinstance(number, float) and dtype == ir.DataType.DOUBLE:
        return op.Constant(value=ir.tensor(number, dtype=ir.DataType.DOUBLE))
    return standard(number, dtype, **options)


def _double(number: Any) -> Tensor:
    return torch.scalar_tensor(number, dtype=torch.float64)


def _fills_doubles(call: Any) -> bool:
    return (getattr(call, "dtype", None) or getattr(call.x, "dtype", None)) is torch.float64


@corrects_each(aten.full.default, aten.full_like.default, aten.new_full.default, when=_fills_doubles)
def _full_of_doubles(fill: Any, x: Any, fill_value: Any, size: Any = None, **_: Any) -> Tensor:
    return _double(fill_value).expand(getattr(x, "shape", x) if size is None else size).clone()


@corrects(aten.masked_fill.Scalar, when=_fills_doubles)
def _masked_fill_of_doubles(x: Tensor, mask: Tensor, value: Any) -> Tensor:
    return torch.where(mask, _double(value), x)


def _has_fractions(call: Any) -> bool:
    bounds = (call.start, call.end, call.step)
    is_static = all(isinstance(number, int | float) for number in bounds)
    is_float = call.dtype is None or call.dtype.is_floating_point
    return is_static and is_float and not all(float(number).is_integer() for number in bounds)


@corrects(aten.arange.start_step, when=_has_fractions)
def _arange(start: float, end: float, step: float, dtype: Any, layout: Any, device: Any, _: Any) -> Tensor:
    """Compute a fractional range from integer steps, in double.

    In float32 the count can be off by one, and onnxruntime's sum of steps drifts.
    """
    steps = torch.arange(math.ceil((end - start) / step), device=device).double()
    return (start + steps * step).to(dtype or torch.get_default_dtype())


_WINDOWS = {
    aten.hann_window: (0.5, 0.5),
    aten.hamming_window: (0.54, 0.46),
    aten.blackman_window: (0.42, 0.5, 0.08),
}


@corrects_each(
    *(getattr(window, name) for window in _WINDOWS for name in window.overloads() if "out" not in name)
)
def _cosine_window(
    window: Any, length: Any, dtype: Any, device: Any, periodic: bool = True, **options: Any
) -> Any:
    """Compute a window from its cosines. ONNX's Hamming window has other coefficients than PyTorch's."""
    alpha, beta, *gamma = _WINDOWS[window.overloadpacket]
    dtype = dtype or torch.get_default_dtype()
    steps = torch.arange(length, device=device).to(torch.promote_types(dtype, torch.float32))
    angles = steps * (2 * math.pi) / torch.sym_max(length if periodic else length - 1, 1)
    values = options.get("alpha", alpha) - options.get("beta", beta) * angles.cos()
    values = values + gamma[0] * (2 * angles).cos() if gamma else values
    return (torch.ones_like(values) if isinstance(length, int) and length == 1 else values).to(dtype)


@corrects(aten.normal.Tensor_Tensor, aten.normal.Tensor_float, aten.normal.float_Tensor)
def _normal(mean: Any, deviation: Any, generator: Any) -> Any:
    """Draw a number for each element of the broadcast shape. The translations draw one for each mean."""
    return mean + deviation * torch.randn_like(mean + deviation)


@corrects(aten.multinomial.default, when=lambda call: call.x.ndim == 1)
def _sample_one_row(weights: Tensor, count: int, replacement: bool, generator: Any) -> Tensor:
    return weights.unsqueeze(0).multinomial(count, replacement).squeeze(0)


@corrects(aten.multinomial.default, when=lambda call: call.num_samples > 1 and not call.replacement)
def _sample_without_replacement(weights: Tensor, count: int, replacement: bool, generator: Any) -> Any:
    """Sample as the TopK of the weights over exponential noise, since ONNX's Multinomial always replaces."""
    return (weights / -(1 - torch.rand_like(weights)).log()).topk(count).indices
