"""Corrections for views, indexing and scattering."""

import functools
from collections.abc import Sequence
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols, statically_known_true

from onnxpass.errors import ExportError
from onnxpass.exporter import torch_private
from onnxpass.exporter.translate.operators import registry
from onnxpass.exporter.translate.operators.registry import aten, corrects, corrects_each, is_same, op

Indices = Sequence[Tensor | None]
_MASKS = (torch.bool, torch.uint8)


@corrects(aten.copy.default, when=lambda call: not registry.is_same_shape(call.x.shape, call.src.shape))
def _copy(x: Tensor, source: Tensor, non_blocking: bool) -> Any:
    return aten.copy(x, source.expand(x.shape))


def _is_legacy_empty(x: Tensor) -> bool:
    """Whether the tensor has the shape (0,), which `cat` skips whatever the rank of the others."""
    return registry.is_same_shape(x.shape, [0])


@corrects(aten.cat.default, when=lambda call: any(map(_is_legacy_empty, call.x)))
def _cat(tensors: Sequence[Tensor], dim: int) -> Tensor:
    dtype = functools.reduce(torch.promote_types, [x.dtype for x in tensors])
    kept = [x.to(dtype) for x in tensors if not _is_legacy_empty(x)]
    return torch.cat(kept, dim) if kept else tensors[0].to(dtype, copy=True)


registry.refuses(
    aten.squeeze.dim,
    when=lambda call: call.x.ndim and free_unbacked_symbols(call.x.shape[call.dim]),
    because="the size of the squeezed axis depends on data, and so would the rank",
    way_out="index it with 0, or keep it",
)


@corrects(aten.squeeze.dim, when=lambda call: not (call.x.ndim and is_same(call.x.shape[call.dim], 1)))
def _squeeze_nothing(x: Tensor, dim: int) -> Any:
    """Leave an axis whose size is not 1, as PyTorch does. ONNX fails on it."""
    return aten.alias(x)


@corrects(aten.squeeze.dims)
def _squeeze_axes(x: Tensor, dims: Sequence[int]) -> Any:
    return functools.reduce(
        aten.squeeze.dim, sorted(dim % x.ndim for dim in dims if x.ndim)[::-1], aten.alias(x)
    )


registry.decomposes(
    aten.roll.default, when=lambda call: not all(isinstance(shift, int) for shift in call.shifts)
)


@corrects(aten.diagonal.default)
def _diagonal(x: Tensor, offset: int, dim1: int, dim2: int) -> Tensor:
    """Gather the diagonal. The translation multiplies by a mask, so one infinity anywhere gives NaN."""
    x = x.movedim((dim1, dim2), (-2, -1))[..., max(-offset, 0) :, max(offset, 0) :]
    steps = torch.arange(torch.sym_min(*x.shape[-2:]), device=x.device)
    return x.flatten(-2).index_select(-1, steps * (x.shape[-1] + 1))


def _starts_its_storage(x: Tensor) -> bool:
    return is_same(x.storage_offset(), 0) and x.is_contiguous()


def _leaves_its_input(call: Any) -> bool:
    """Whether a strided view surely reads past the last element of its input."""
    last = (call.storage_offset or 0) + sum(
        (n - 1) * step for n, step in zip(call.size, call.stride, strict=True)
    )
    return bool(statically_known_true(last >= call.x.numel()))


@corrects(
    aten.as_strided.default, when=lambda call: not _starts_its_storage(call.x) or _leaves_its_input(call)
)
def _as_strided(x: Tensor, size: Any, stride: Any, offset: Any) -> Any:
    """Take the view of a flat copy in storage order, since the translation counts x's elements in order."""
    stored = x.permute(x.dim_order())
    offset = 0 if offset is None else offset - x.storage_offset()
    last = offset + sum((n - 1) * step for n, step in zip(size, stride, strict=True))
    if not stored.is_contiguous() or offset < 0 or last >= x.numel():
        raise ExportError(
            "as_strided may read memory that is not its input's", way_out="call it on a contiguous copy"
        )
    return stored.flatten().clone().as_strided(size, stride, offset)


@corrects_each(aten.diagonal_scatter.default)
@corrects_each(aten.as_strided_scatter.default, when=lambda call: _starts_its_storage(call.x))
def _scatter_into_view(scatter: Any, x: Tensor, src: Tensor, **options: Any) -> Tensor:
    """Scatter to the places that the same view picks from a tensor of indices."""
    view = aten.diagonal if scatter is aten.diagonal_scatter.default else aten.as_strided
    places = view(torch.arange(x.numel(), device=x.device).reshape(x.shape), **options)
    return x.flatten().index_put([places], src.to(x.dtype)).reshape(x.shape)


@registry.translates(aten.masked_select.default)
def _masked_select(standard: None, x: ir.Value, mask: ir.Value) -> Any:
    x, mask = (op.Reshape(op.Expand(a, op.Shape(b)), [-1]) for a, b in ((x, mask), (mask, x)))
    return op.Gather(x, op.Squeeze(op.NonZero(mask), [0]))


@registry.translates(aten.reshape.default)
def _reshape(standard: Any, x: ir.Value, shape: Any) -> Any:
    """Translate `reshape` like `view`, since its own translation takes a size of 0 to mean "as before"."""
    return torch_private.standard_translation(aten.view.default)(x, shape)


@registry.translates(aten.sym_numel.default)
def _numel(standard: None, x: ir.Value) -> Any:
    return op.Size(x)


@corrects(aten.take.default)
def _take(x: Tensor, index: Tensor) -> Any:
    return aten.index(x.flatten(), [index])


def _is_one_mask(indices: Indices) -> bool:
    return [index.dtype for index in indices if index is not None] == [torch.bool]


def _needs_int64(indices: Indices) -> bool:
    return any(index is not None and index.dtype != torch.int64 for index in indices)


def _as_int64(indices: Indices) -> list[Tensor | None]:
    """Convert the indices to int64. A mask becomes the coordinates of its true elements."""
    converted: list[Tensor | None] = []
    for index in indices:
        if index is None:
            converted.append(None)
        elif index.dtype in _MASKS:
            converted += index.nonzero().unbind(1)
        else:
            converted.append(index.long())
    return converted


@corrects(aten.index.Tensor, when=lambda call: _needs_int64(call.indices) and not _is_one_mask(call.indices))
def _index(x: Tensor, indices: Indices) -> Any:
    return aten.index(x, _as_int64(indices))


@corrects(aten.index_put.default, when=lambda call: _is_one_mask(call.indices) and not call.values.ndim)
def _fill_where(x: Tensor, indices: Indices, value: Tensor, accumulate: bool) -> Tensor:
    axis, mask = next((axis, index) for axis, index in enumerate(indices) if index is not None)
    mask = mask.reshape([*mask.shape, *[1] * (x.ndim - axis - mask.ndim)])
    return torch.where(mask, x + value.to(x.dtype) if accumulate else value.to(x.dtype), x)


@corrects(
    aten.index_put.default,
    when=lambda call: (
        _needs_int64(call.indices) and not (len(call.indices) == 1 and _is_one_mask(call.indices))
    ),
)
def _index_put(x: Tensor, indices: Indices, values: Tensor, accumulate: bool) -> Any:
    return aten.index_put(x, _as_int64(indices), values, accumulate)


@corrects_each(
    *(aten.scatter.src, aten.scatter.value, aten.scatter_add.default, aten.scatter_reduce.two),
    aten.index_reduce.default,
    when=lambda call: not (call.x.ndim and call.index.ndim),
)
def _scatter_scalars(scatter: Any, x: Tensor, **options: Any) -> Any:
    """Give scalars an axis, since ONNX scatters only along one."""
    options = {name: torch.atleast_1d(v) if isinstance(v, Tensor) else v for name, v in options.items()}
    return scatter(torch.atleast_1d(x), **options).reshape(x.shape)


@corrects_each(
    *(aten.scatter.src, aten.scatter_add.default, aten.scatter_reduce.two),
    when=lambda call: not registry.is_same_shape(call.src.shape, call.index.shape),
)
def _scatter_a_corner(scatter: Any, x: Tensor, src: Tensor, index: Tensor, **options: Any) -> Any:
    """Cut the source to the index's shape. PyTorch reads only that much, and ONNX wants equal shapes."""
    for axis, size in enumerate(index.shape):
        src = src.index_select(axis, torch.arange(size, device=x.device))
    return scatter(x, index=index, src=src, **options)


@corrects(aten.scatter.reduce, aten.scatter.value_reduce)
def _scatter_combining(x: Tensor, dim: int, index: Tensor, source: Any, reduce: str) -> Tensor:
    source = source if isinstance(source, Tensor) else x.new_full(index.shape, source)
    return x.scatter_reduce(dim, index, source, {"add": "sum", "multiply": "prod"}[reduce])


@corrects(aten.scatter_reduce.two, when=lambda call: call.reduce == "mean")
def _scatter_mean(x: Tensor, dim: int, index: Tensor, source: Tensor, _: str, include_self: bool) -> Tensor:
    total = x.scatter_reduce(dim, index, source, "sum", include_self=include_self)
    count = torch.ones_like(x).scatter_reduce(
        dim, index, torch.ones_like(source), "sum", include_self=include_self
    )
    return total.div(count, rounding_mode=None if x.is_floating_point() else "floor")


@corrects(
    aten.scatter_reduce.two, when=lambda call: call.reduce in ("amax", "amin") and not call.include_self
)
def _scatter_extreme(x: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, _: bool) -> Tensor:
    """Start each group from one of its own elements, which is right also if all are infinite."""
    return x.scatter(dim, index, source).scatter_reduce(dim, index, source, reduce)


@corrects(aten.index_reduce.default)
def _index_reduce(
    x: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, include_self: bool
) -> Tensor:
    index = index.reshape([-1 if axis == dim % x.ndim else 1 for axis in range(x.ndim)]).expand(source.shape)
    return x.scatter_reduce(dim, index.long(), source, reduce, include_self=include_self)


@corrects(aten.put.default)
def _put(x: Tensor, index: Tensor, source: Tensor, accumulate: bool) -> Tensor:
    return x.flatten().index_put([index.flatten()], source.flatten(), accumulate).reshape(x.shape)


@registry.translates(aten.repeat_interleave.Tensor)
def _repeat_interleave(standard: Any, repeats: ir.Value, output_size: Any = None) -> Any:
    """Drop the hint of the result's size, which the translation does not take."""
    return standard(repeats)


@corrects(aten._embedding_bag.default, aten._embedding_bag_forward_only.default)
def _embedding_bag(weight: Tensor, indices: Tensor, offsets: Tensor, *options: Any) -> Any:
    """Scatter the rows into their bags, with a spare bag for padding.

    The other results serve only gradients.
    """
    _, mode, _, factors, include_last_offset, padding_index = options
    count = offsets.shape[0] - int(include_last_offset)
    offsets = offsets.long()
    starts = offsets.new_zeros(indices.shape[0] + 1).scatter_add(0, offsets[:count], offsets.new_ones(count))
    bags = torch.where(indices == padding_index, count, starts.cumsum(0)[:-1] - 1)
    rows = aten.embedding(weight, indices)
    rows = rows if factors is None else rows * factors[:, None]
    reduced = weight.new_zeros(count + 1, weight.shape[1]).scatter_reduce(
        0, bags[:, None].expand(rows.shape), rows, ("sum", "mean", "amax")[mode], include_self=False
    )
    return reduced[:count], bags, bags.new_zeros(count), bags.new_zeros(count)
