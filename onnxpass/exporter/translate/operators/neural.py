"""Corrections for matrix products, convolutions, padding, normalization, recurrent layers and losses."""

import collections
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from onnxpass.exporter.translate.operators.registry import (
    aten,
    corrects,
    corrects_each,
    decomposes,
    is_same,
    op,
    translates,
)


@corrects_each(
    aten.addmm.default, aten.baddbmm.default, aten.addbmm.default, when=lambda call: call.beta == 0
)
def _product_alone(add: Any, ignored: Tensor, beta: Any, alpha: Any, **factors: Tensor) -> Tensor:
    """Compute only the product. With `beta=0` PyTorch does not read the addend, which may hold NaN."""
    product = torch.matmul(*factors.values())
    product = product.sum(0, dtype=product.dtype) if add is aten.addbmm.default else product
    return product if alpha == 1 else product * alpha


def _einsum_broadcasts(call: Any) -> bool:
    """Whether Einsum cannot take the call.

    It needs lower-case labels of one size, and ellipses of one rank.
    """
    equation = call.equation.replace(" ", "")
    sizes = collections.defaultdict(list)
    ranks = set()
    terms, arrow, result = equation.partition("->")
    for term, x in zip(terms.split(","), call.tensors, strict=True):
        head, ellipsis, tail = term.partition("...")
        rank = x.ndim - len(head + tail)
        if ellipsis:
            ranks.add(rank)
        for label, size in zip([*head, *range(rank), *tail], x.shape, strict=True):
            sizes[label].append(size)
    has_stretched_axis = any(len({is_same(size, 1) for size in same}) > 1 for same in sizes.values())
    sums_the_ellipsis = ranks and arrow and "..." not in result
    return bool(has_stretched_axis or sums_the_ellipsis or len(ranks) > 1 or equation != equation.lower())


decomposes(aten.einsum.default, when=_einsum_broadcasts)


def _pads_past_its_stride(call: Any) -> bool:
    return bool(call.transposed and any(map(int.__ge__, call.output_padding, call.stride)))


@corrects(aten.convolution.default, when=_pads_past_its_stride)
def _transposed_convolution(x: Tensor, weight: Tensor, bias: Tensor | None, *options: Any) -> Tensor:
    """Crop the unpadded result. onnxruntime rejects an output padding as large as the stride."""
    stride, padding, dilation, _, extra, groups = options
    full = aten.convolution(
        x, weight, None, stride, [0] * len(stride), dilation, True, [0] * len(stride), groups
    )
    pairs = reversed(list(zip(padding, extra, strict=True)))
    cropped = functional.pad(full, [side for pad, more in pairs for side in (-pad, more - pad)])
    return cropped if bias is None else cropped + bias.reshape(-1, *[1] * len(stride))


def _pad_by_index(x: Tensor, pads: Any, mode: str) -> Tensor:
    """Pad by gathering, in "replicate" mode or else in "reflect" mode."""
    for axis, before, after in zip(range(-1, -x.ndim, -1), pads[::2], pads[1::2], strict=False):
        last = x.shape[axis] - 1
        places = torch.arange(-before, x.shape[axis] + after, device=x.device)
        x = x.index_select(
            axis, places.clamp(0, last) if mode == "replicate" else last - (last - places.abs()).abs()
        )
    return x


def _may_crop(pads: Any) -> bool:
    return any(isinstance(pad, int) and pad < 0 for pad in pads)


# ONNX can wrap only from opset 19, and it crops before it pads, where PyTorch pads first.
decomposes(aten.pad.default, when=lambda call: call.mode == "circular")
corrects(aten.pad.default, when=lambda call: call.mode != "constant" and _may_crop(call.pad))(
    lambda x, pads, mode, value: _pad_by_index(x, pads, mode)
)


@corrects_each(
    aten.im2col.default,
    aten.col2im.default,
    when=lambda call: call.x.ndim == (3 if call.op is aten.im2col.default else 2),
)
def _without_a_batch(function: Any, x: Tensor, **options: Any) -> Any:
    return function(x.unsqueeze(0), **options).squeeze(0)


@translates(aten._native_batch_norm_legit_functional.default)
def _batch_norm(
    standard: Any, x: Any, weight: Any, bias: Any, mean: Any, variance: Any, *options: Any
) -> Any:
    """Translate a batch norm that updates its statistics.

    The standard translation uses the running ones even in training mode. Given none, it takes the batch's.
    """
    training, momentum, eps = options
    if not training:
        return standard(x, weight, bias, mean, variance, False, momentum, eps)
    *results, batch_mean, batch_variance = standard(x, weight, bias, None, None, False, momentum, eps)

    def moved(running: Any, new: Any) -> Any:
        change = op.Sub(op.CastLike(new, running), running)
        return op.Add(running, op.Mul(change, op.CastLike(momentum, running)))

    count = op.CastLike(op.Div(op.Size(x), op.Size(mean)), x)
    unbiased = op.Mul(batch_variance, op.Div(count, op.Sub(count, op.CastLike(1.0, x))))
    return *results, moved(mean, batch_mean), moved(variance, unbiased)


@corrects(aten._fft_c2r.default, when=lambda call: not isinstance(call.last_dim_size, int))
def _inverse_real_fft(x: Tensor, dims: list[int], normalization: int, length: Any) -> Tensor:
    """Invert a mirrored spectrum, since ONNX infers a wrong shape for a one-sided one of dynamic length."""
    x = aten._fft_c2c(x, dims[:-1], normalization, False) if dims[:-1] else x
    bins = torch.arange(length, device=x.device)
    real, imaginary = torch.view_as_real(x).index_select(dims[-1], bins.minimum(length - bins)).unbind(-1)
    is_mirrored = (2 * bins > length).reshape(-1, *[1] * (x.ndim - 1 - dims[-1]))
    whole = torch.stack([real, torch.where(is_mirrored, -imaginary, imaginary)], -1)
    signal = aten._fft_c2c(torch.view_as_complex(whole), dims[-1:], normalization, False)
    return torch.view_as_real(signal)[..., 0]


# ONNX's LSTM has no projection.
decomposes(aten.lstm.input, when=lambda call: not is_same(call.hx[0].shape[-1], call.hx[1].shape[-1]))
decomposes(
    aten.cross_entropy_loss.default,
    when=lambda call: call.label_smoothing or call.target.dtype != torch.int64 or call.x.ndim == 1,
)
