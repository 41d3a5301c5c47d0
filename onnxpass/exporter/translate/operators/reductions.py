"""Corrections for reductions, scans, sorting and searching."""

import math
from collections.abc import Callable
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from onnxpass.exporter.translate.operators.registry import (
    aten,
    corrects,
    corrects_each,
    op,
    refuses,
    translates,
)
from onnxpass.ops.shapes.facts import known

# A scan over a dynamic axis without an upper bound has enough steps for 2**31 elements.
_SCAN_STEPS = 31


@corrects_each(
    *(aten.mean.dim, aten.softmax.int, aten.log_softmax.int),
    when=lambda call: call.dtype not in (None, call.x.dtype),
)
def _cast_first(reduce: Any, x: Tensor, dtype: torch.dtype, **options: Any) -> Any:
    """Cast before reducing.

    The translations cast the result, so they take the mean of integers in integers.
    """
    return reduce(x.to(dtype), **options)


@corrects_each(aten.mean.dim, aten.logsumexp.default, when=lambda call: call.x.ndim and not call.dim)
@corrects_each(
    aten.linalg_vector_norm.default, when=lambda call: call.x.ndim and not call.dim and call.keepdim
)
def _over_all_axes(reduce: Any, x: Tensor, dim: Any, **options: Any) -> Any:
    return reduce(x, dim=list(range(x.ndim)), **options)


@corrects_each(aten.argmax.default, aten.argmin.default, when=lambda call: call.dim is None and call.keepdim)
def _flat_index_keeping_axes(find: Any, x: Tensor, **_: Any) -> Any:
    return find(x).reshape([1] * x.ndim)


@translates(aten.amax.default, aten.amin.default)
def _extreme(standard: Any, x: ir.Value, dim: Any = (), keepdim: bool = False) -> Any:
    """Translate `amax` or `amin`, with NaN and with the default for `dim` that the translation lacks."""
    axes = list(dim or range(len(x.shape or ())))
    return _with_nan(standard(x, axes, keepdim), x, axes, keepdim)


@translates(aten.max.default, aten.min.default)
def _extreme_of_all(standard: Any, x: ir.Value) -> Any:
    return _with_nan(standard(x), x, None, False)


@translates(aten.argmax.default, aten.argmin.default)
def _index_of_extreme(standard: Any, x: ir.Value, dim: int | None = None, keepdim: bool = False) -> Any:
    return _or_first_nan(standard(x, dim, keepdim), x, dim, keepdim)


@translates(aten.max.dim, aten.min.dim)
def _extreme_and_index(standard: Any, x: ir.Value, dim: int, keepdim: bool = False) -> Any:
    extreme, index = standard(x, dim, keepdim)
    return _with_nan(extreme, x, [dim], keepdim), _or_first_nan(index, x, dim, keepdim)


def _may_hold_nan(x: ir.Value) -> bool:
    return bool(x.shape and x.dtype and x.dtype.is_floating_point())


def _with_nan(extreme: Any, x: ir.Value, axes: list[int] | None, keepdim: bool) -> Any:
    """Make an extreme NaN where `x` has one, as in PyTorch.

    ONNX leaves that open, and onnxruntime skips most.
    """
    if not _may_hold_nan(x):
        return extreme
    return op.Add(extreme, op.ReduceSum(op.Where(op.IsNaN(x), x, 0.0), axes, keepdims=keepdim))


def _or_first_nan(index: Any, x: Any, axis: int | None, keepdim: bool) -> Any:
    """Replace the index of an extreme by that of the first NaN, where there is one."""
    if not _may_hold_nan(x):
        return index
    if axis is None:
        x = op.Reshape(x, [-1])
        axis = 0
    flags = op.Cast(op.IsNaN(x), to=ir.DataType.FLOAT)
    has_nan = op.Cast(op.ReduceMax(flags, [axis], keepdims=keepdim), to=ir.DataType.BOOL)
    return op.Where(has_nan, op.ArgMax(flags, axis=axis, keepdims=keepdim), index)


@translates(aten.sort.default)
def _sort(standard: Any, x: ir.Value, dim: int = -1, *args: Any, **options: Any) -> Any:
    return _ranked_with_nan(lambda key: standard(key, dim, *args, **options), x, dim)


@translates(aten.topk.default)
def _topk(standard: Any, x: ir.Value, k: Any, dim: int = -1, *args: Any, **options: Any) -> Any:
    return _ranked_with_nan(lambda key: standard(key, k, dim, *args, **options), x, dim)


def _ranked_with_nan(rank: Callable[[Any], Any], x: ir.Value, axis: int) -> Any:
    """Sort with NaN above infinity, as PyTorch does. In onnxruntime one NaN disorders the numbers too."""
    if not _may_hold_nan(x):
        return rank(x)
    infinity, largest = (ir.tensor(number, x.dtype) for number in (math.inf, known(x.dtype).max))
    key = op.Where(op.IsNaN(x), op.Constant(value=infinity), op.Min(x, op.Constant(value=largest)))
    key.type, key.shape = x.type, x.shape
    _, indices = rank(key)
    return op.GatherElements(x, indices, axis=axis), indices


@corrects(aten.aminmax.default)
def _aminmax(x: Tensor, dim: int | None, keepdim: bool) -> tuple[Tensor, Tensor]:
    axes = [] if dim is None else [dim]
    return x.amin(axes, keepdim), x.amax(axes, keepdim)


@translates(aten.any.default, aten.any.dim)
def _any(standard: Any, x: ir.Value, dim: int | None = None, keepdim: bool = False) -> Any:
    """Translate `any` as a maximum above 0.

    That of no elements is the lowest integer, which casts to true.
    """
    flags = op.Cast(op.Cast(x, to=ir.DataType.BOOL), to=ir.DataType.INT64)
    axes = None if dim is None or not x.shape else [dim]
    return op.Greater(op.ReduceMax(flags, axes, keepdims=keepdim), 0)


corrects(aten._is_all_true.default)(torch.all)


@corrects_each(aten.any.dims, aten.all.dims)
def _logical_over_axes(reduce: Any, x: Tensor, dim: list[int] | None, keepdim: bool) -> Tensor:
    flags = x.bool()
    for axis in sorted(axis % x.ndim for axis in (range(x.ndim) if dim is None else dim) if x.ndim)[::-1]:
        flags = reduce.overloadpacket.dim(flags, axis, keepdim)
    return flags.to(torch.uint8 if x.dtype == torch.uint8 else torch.bool, copy=True)


def _scan(combine: Callable[..., Any], dim: int, *state: Tensor) -> Any:
    """Run Hillis and Steele's inclusive scan: step k combines each element with the one 2**k before it."""
    if not state[0].ndim:
        return tuple(x.clone() for x in state)
    length = state[0].shape[dim]
    places = _places(state[0], dim)
    for step in range(_SCAN_STEPS):
        if statically_known_true(length <= 2**step):
            break
        sources = (places - 2**step).clamp(min=0).flatten()
        combined = combine(*(x.index_select(dim, sources) for x in state), *state)
        state = tuple(
            torch.where(places >= 2**step, new, old) for new, old in zip(combined, state, strict=True)
        )
    return state


def _places(x: Tensor, dim: int) -> Tensor:
    """Return the index along the axis, in a shape that broadcasts to x's."""
    shape = [size if axis == dim % x.ndim else 1 for axis, size in enumerate(x.shape)]
    return torch.arange(x.shape[dim] if x.ndim else 1, device=x.device).reshape(shape)


@corrects(aten.cumprod.default)
def _cumprod(x: Tensor, dim: int, dtype: torch.dtype | None) -> Any:
    x = x.to(dtype or (x.dtype if x.is_floating_point() or x.is_complex() else torch.int64))
    return _scan(lambda a, b: [a * b], dim, x)[0]


@corrects(aten.logcumsumexp.default)
def _logcumsumexp(x: Tensor, dim: int) -> Any:
    """Scan with `logaddexp`. The translation subtracts the whole axis's maximum, so early sums underflow."""
    return _scan(lambda a, b: [torch.logaddexp(a, b)], dim, x)[0]


@corrects_each(aten.cummax.default, aten.cummin.default)
def _running_extreme(scan: Any, x: Tensor, dim: int) -> Any:
    def combine(earlier: Tensor, earlier_at: Tensor, later: Tensor, later_at: Tensor) -> Any:
        wins = (later >= earlier if scan is aten.cummax.default else later <= earlier) | later.isnan()
        return torch.where(wins, later, earlier), torch.where(wins, later_at, earlier_at)

    return _scan(combine, dim, x, _places(x, dim).expand(x.shape))


@corrects(aten.sort.stable)
def _stable_sort(x: Tensor, stable: bool, dim: int, descending: bool) -> Any:
    """Use the plain sort, since ONNX's TopK is stable."""
    return aten.sort.default(x, dim, descending)


@corrects(aten.kthvalue.default)
def _kthvalue(x: Tensor, k: int, dim: int, keepdim: bool) -> Any:
    ranked = x.sort(dim) if not x.ndim else (y.narrow(dim, k - 1, 1) for y in x.sort(dim))
    return tuple(y if keepdim else y.squeeze(dim) for y in ranked)


@corrects(aten.median.dim)
def _median(x: Tensor, dim: int, keepdim: bool) -> Any:
    middle, index = _kthvalue(x, (x.shape[dim] + 1) // 2 if x.ndim else 1, dim, keepdim)
    top, top_index = x.max(dim, keepdim)  # NaN, if there is one.
    return torch.where(top.isnan(), top, middle), torch.where(top.isnan(), top_index, index)


@corrects(aten.median.default)
def _median_of_all(x: Tensor) -> Any:
    return _median(x.flatten(), 0, False)[0]


@corrects(aten.isin.Tensor_Tensor)
def _isin(x: Tensor, candidates: Tensor, assume_unique: bool, invert: bool) -> Tensor:
    found = (x.unsqueeze(-1) == candidates.flatten()).any(-1)
    return ~found if invert else found


@corrects(aten.searchsorted.Tensor)
def _searchsorted(edges: Tensor, x: Tensor, out_int32: bool, right: bool, side: Any, sorter: Any) -> Tensor:
    """Count the edges before each value, which needs no `sorter`."""
    edges = edges.unsqueeze(-2) if edges.ndim > 1 else edges
    x = x.unsqueeze(-1)
    after = edges > x if right or side == "right" else edges >= x
    return (~after).sum(-1).to(torch.int32 if out_int32 else torch.int64)


@corrects(aten.bucketize.Tensor, when=lambda call: not call.x.ndim)
def _bucket_of_scalar(x: Tensor, edges: Tensor, out_int32: bool, right: bool) -> Tensor:
    return _searchsorted(edges, x, out_int32, right, None, None)


@corrects(aten._cdist_forward.default)
def _cdist(x: Tensor, y: Tensor, p: float, compute_mode: int | None) -> Any:
    return torch.linalg.vector_norm(x.unsqueeze(-2) - y.unsqueeze(-3), p, dim=-1)


@corrects(aten._pdist_forward.default)
def _pdist(x: Tensor, p: float) -> Any:
    first, second = torch.triu_indices(x.shape[0], x.shape[0], 1, device=x.device)
    return torch.linalg.vector_norm(x[first] - x[second], p, dim=-1)


refuses(
    aten.unique_consecutive.default,
    when=lambda call: call.x.dtype != torch.int64 or call.x.ndim != 1,
    because="unique_consecutive is exported only for one axis of int64",
    way_out="call it on `x.flatten().long()`, or compare neighbours",
)
