"""Corrections for whole kinds of argument, which come before those of each op."""

import math
from typing import Any

import torch
from torch import Tensor

from onnxpass.exporter.translate.operators.registry import aten, corrects_each, refuses

_PER_AXIS = ("kernel_size", "stride", "padding", "dilation", "output_padding")
_SHORT_INTEGERS = (torch.uint8, torch.int8, torch.int16)
_RANKS = {
    op: rank
    for rank in (2, 3)
    for name in ("avg_pool{}d", "max_pool{}d", "max_pool{}d_with_indices", "conv{}d")
    for op in [getattr(aten, name.format(rank)).default]
}


def _spread(op: Any, options: dict[str, Any]) -> dict[str, Any]:
    """Return the options that give one number for all spatial axes, with it repeated for each."""
    rank = _RANKS.get(op) or options["weight"].ndim - 2
    return {name: [*options[name]] * rank for name in _PER_AXIS if len(options.get(name, ())) == 1 < rank}


@corrects_each(*_RANKS, aten.convolution.default, when=lambda call: _spread(call.op, dict(vars(call))))
def _with_one_number_for_each_axis(op: Any, x: Tensor, **options: Any) -> Any:
    """Spell out options such as `stride=[2]`, which PyTorch takes for `[2, 2]`."""
    return op(x, **options | _spread(op, options))


def _is_scalar(call: Any) -> bool:
    return not call.x.ndim


@corrects_each(
    *(aten.all.dim, aten.amax.default, aten.amin.default, aten.linalg_vector_norm.default),
    *(aten.max.dim, aten.min.dim, aten.prod.dim_int, aten.topk.default),
    when=_is_scalar,
)
def _along_the_axis_of_a_scalar(op: Any, x: Tensor, **options: Any) -> Any:
    """Reduce a scalar as a vector of one. PyTorch lets it have the axes 0 and -1, and ONNX does not."""
    result = op(x.reshape(1), **options)
    return result.reshape(()) if isinstance(result, Tensor) else tuple(y.reshape(()) for y in result)


refuses(
    aten.nonzero.default,
    when=_is_scalar,
    because="ONNX's NonZero needs an axis",
    way_out="call it on `x.reshape(1)`",
)


def _computes_in_bool(call: Any) -> bool:
    operands = [getattr(call, name, call.x) for name in ("other", "min", "max")]
    return all(torch.result_type(call.x, operand) is torch.bool for operand in operands)


@corrects_each(
    *(aten.add.Tensor, aten.clamp_max.Tensor, aten.clamp_min.Tensor, aten.isclose.default, aten.sort.default),
    *(aten.amax.default, aten.amin.default, aten.max.default, aten.min.default, aten.max.dim, aten.min.dim),
    *(aten.scatter_add.default, aten.scatter_reduce.two),
    when=_computes_in_bool,
)
def _in_integers(op: Any, x: Tensor, **options: Any) -> Any:
    """Compute in int32, since ONNX neither adds nor orders booleans."""

    def widened(value: Any) -> Any:
        is_flags = isinstance(value, Tensor) and value.dtype is torch.bool
        return value.int() if is_flags else value

    result = op(x.int(), **{name: widened(value) for name, value in options.items()})
    return result.bool() if isinstance(result, Tensor) else (result[0].bool(), result[1])


@corrects_each(aten.tril.default, aten.triu.default, when=lambda call: call.x.dtype in _SHORT_INTEGERS)
def _triangle_in_int64(op: Any, x: Tensor, **options: Any) -> Any:
    """Compute in int64. onnxruntime's Trilu takes no short integers, and older masks are uint8."""
    return op(x.long(), **options).to(x.dtype)


@corrects_each(
    *(aten.add.Scalar, aten.sub.Scalar, aten.mul.Scalar),
    when=lambda call: isinstance(call.other, torch.SymInt | torch.SymFloat),
)
def _with_a_dynamic_number(op: Any, x: Tensor, other: Any, **options: Any) -> Any:
    """Use the Tensor overload, since the Scalar one's translation makes a constant of the number."""
    return op.overloadpacket.Tensor(x, other, **options)


def _number_is_beyond_float16(call: Any) -> bool:
    """Whether a float16 tensor meets a number too large for it, or a factor or divisor too small."""
    operands = (call.x, call.other)
    sizes = [abs(x) for x in operands if isinstance(x, int | float) and x and math.isfinite(x)]
    if not sizes or not any(isinstance(x, Tensor) and x.dtype is torch.float16 for x in operands):
        return False
    limits = torch.finfo(torch.float16)
    is_sum = hasattr(call, "alpha")
    return bool(sizes[0] > limits.max or (sizes[0] < limits.smallest_normal and not is_sum))


@corrects_each(
    *(form for op in (aten.add, aten.sub, aten.mul, aten.div) for form in (op.Tensor, op.Scalar)),
    when=_number_is_beyond_float16,
)
def _with_the_number_in_float32(op: Any, x: Any, other: Any, **options: Any) -> Any:
    """Compute in float32, as PyTorch does. In float16 the number would be infinite or 0."""
    x, other = (side.float() if isinstance(side, Tensor) else side for side in (x, other))
    return op(x, other, **options).half()


@corrects_each(
    *(aten.scatter_add.default, aten.scatter_reduce.two, aten.index_put.default),
    when=lambda call: call.x.dtype in (torch.float16, torch.bfloat16) and getattr(call, "accumulate", True),
)
def _accumulating_in_float32(op: Any, x: Tensor, **options: Any) -> Any:
    """Scatter in float32, since onnxruntime cannot combine half-precision numbers there."""
    sources = {name: options[name].float() for name in ("src", "values") if name in options}
    return op(x.float(), **options | sources).to(x.dtype)
