"""Corrections for `interpolate`. ONNX's Resize is kept wherever it samples at PyTorch's coordinates."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from onnxpass.exporter.translate.operators.registry import aten, corrects, corrects_each, decomposes, is_same

Scales = Sequence[float | None]


def _sizes(x: Tensor, size: Sequence[Any] | None, scales: Any) -> Sequence[Any]:
    """Return the output's spatial sizes, from `size` or else from the scales."""
    return size or [torch.sym_int(old * scale) for old, scale in zip(x.shape[2:], scales, strict=True)]


def _is_ratio(old: Any, new: Any, scale: float | None) -> bool:
    """Whether the scale, if there is one, is exactly the ratio of the sizes."""
    return scale is None or float(scale).is_integer() or (isinstance(old, int) and is_same(old * scale, new))


def _uses_its_scales(call: Any) -> bool:
    """Whether the call samples by scales that differ from the ratio of its sizes."""
    scales = [scale for name, scale in vars(call).items() if name.startswith("scales")]
    return not call.align_corners and not all(map(_is_ratio, call.x.shape[2:], call.output_size, scales))


def _resize_rounds_otherwise(call: Any) -> bool:
    """Whether Resize would give another size, or resample an axis that PyTorch copies.

    Resize multiplies size and scale in float32, and PyTorch copies an axis whose size does not change.
    """
    return any(
        isinstance(old, int)
        and (int(old * scale) != int(np.float32(old) * np.float32(scale)) or old < old * scale < old + 1)
        for old, scale in zip(call.x.shape[2:], call.scale_factors or (), strict=False)
    )


_SMOOTH = (aten.upsample_bilinear2d, aten.upsample_trilinear3d, aten.upsample_bicubic2d)
decomposes(*(op.vec for op in _SMOOTH), when=_resize_rounds_otherwise)
decomposes(*(op.default for op in (aten.upsample_linear1d, *_SMOOTH)), when=_uses_its_scales)


@corrects_each(
    *(op.vec for op in _SMOOTH),
    when=lambda call: call.align_corners and any(scale % 1 for scale in call.scale_factors or ()),
)
def _with_aligned_corners(resize: Any, x: Tensor, scale_factors: Scales, **_: Any) -> Any:
    """Resize to explicit sizes. Given scales, ONNX puts the last corner at the unrounded size."""
    return resize(x, _sizes(x, None, scale_factors), True, None)


def _step(x: Tensor, old: Any, new: Any, scale: float | None) -> Tensor:
    """Return the distance between samples, rounded as in PyTorch's kernels."""
    number = x.new_full((), 1 / scale if scale else old, dtype=torch.float32)
    return number if scale else number / x.new_full((), new, dtype=torch.float32)


def _picks_other_pixels(call: Any) -> bool:
    """Whether a nearest-neighbour Resize may pick other pixels than PyTorch does."""
    scales = call.scale_factors or [None] * (call.x.ndim - 2)
    for axis, (old, scale) in enumerate(zip(call.x.shape[2:], scales, strict=True)):
        is_exact = scale is not None and (float(scale).is_integer() or np.log2(scale).is_integer())
        if not is_exact and _may_round_apart(old, _sizes(call.x, call.output_size, scales)[axis], scale):
            return True
    return False


def _may_round_apart(old: Any, new: Any, scale: float | None) -> bool:
    """Whether multiplying by the step, as PyTorch does, may round otherwise than dividing by the scale."""
    if not isinstance(old, int) or not isinstance(new, int):
        return bool(scale) or not any(is_same(new, old * factor) for factor in (1, 2, 4, 8))
    places = np.arange(new, dtype=np.float32)
    ratio = np.float32(scale or new / old)
    theirs = np.floor(places * np.float32(1 / scale if scale else old / new))
    return bool((theirs != np.floor(places / ratio)).any() or (scale and int(np.float32(old) * ratio) != new))


def _nearest(x: Tensor, sizes: Sequence[Any], scales: Scales, offset: float) -> Tensor:
    """Gather the nearest pixels along each axis. `offset` is 0.5 to sample at the pixels' centres."""
    for axis, (new, scale) in enumerate(zip(sizes, scales, strict=True), 2):
        old = x.shape[axis]
        places = torch.arange(new, device=x.device).float() + offset
        x = x.index_select(axis, (places * _step(x, old, new, scale)).long().clamp(max=old - 1))
    return x


@corrects(
    *(aten.upsample_nearest1d.vec, aten.upsample_nearest2d.vec, aten.upsample_nearest3d.vec),
    when=_picks_other_pixels,
)
def _nearest_by_index(x: Tensor, size: Any, scales: Any) -> Tensor:
    return _nearest(x, _sizes(x, size, scales), scales or [None] * len(size), 0.0)


@corrects(
    aten._upsample_nearest_exact1d.vec, aten._upsample_nearest_exact2d.vec, aten._upsample_nearest_exact3d.vec
)
def _nearest_to_centres(x: Tensor, size: Any, scales: Any) -> Tensor:
    return _nearest(x, _sizes(x, size, scales), scales or [None] * len(size), 0.5)


@corrects_each(
    *(aten._upsample_bilinear2d_aa.default, aten._upsample_bicubic2d_aa.default),
    when=lambda call: call.align_corners or _uses_its_scales(call),
)
def _antialiased(resize: Any, x: Tensor, output_size: Any, align_corners: bool, **scales: Any) -> Tensor:
    """Resize each axis by a product with the matrix of the filter's weights."""
    for axis, new, scale in zip((2, 3), output_size, scales.values(), strict=True):
        old = x.shape[axis]
        step = (
            _step(x, old - 1, torch.sym_max(new - 1, 1), None) if align_corners else _step(x, old, new, scale)
        )
        step = step * torch.sym_min(new - 1, 1) if align_corners else step
        sources, centres = (torch.arange(size, device=x.device).float() + 0.5 for size in (old, new))
        distance = (sources[:, None] - centres * step).abs() / step.clamp(min=1)
        weights = (
            (1 - distance).clamp(min=0)
            if resize is aten._upsample_bilinear2d_aa.default
            else _cubic(distance)
        )
        x = (x.movedim(axis, -1) @ (weights / weights.sum(0)).to(x.dtype)).movedim(-1, axis)
    return x


def _cubic(d: Tensor) -> Tensor:
    """Evaluate Keys' cubic kernel with a = -0.5."""
    outer = torch.where(d < 2, ((2.5 - 0.5 * d) * d - 4) * d + 2, 0.0)
    return torch.where(d < 1, (1.5 * d - 2.5) * d * d + 1, outer)
