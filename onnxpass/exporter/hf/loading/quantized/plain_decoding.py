"""A second decoder of each format, which `--verify` runs in PyTorch.

Each takes a weight's tensors whole and follows the format's definition with shifts and products. They share
no code with the recipes that write the model, so that a mistake in either shows as a difference.
"""

from collections.abc import Mapping, Sequence

import torch
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

Parts = Mapping[str, torch.Tensor]

_AWQ_SHIFTS = (0, 16, 4, 20, 8, 24, 12, 28)
_FLOAT4_SIZES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


def gptq(parts: Parts, *, bits: int, group_size: int | None, is_offset: bool) -> torch.Tensor:
    codes = _fields(parts["qweight"].T, bits)
    scales = parts["scales"].float().T
    zeros = _fields(parts["qzeros"], bits)
    if is_offset:
        zeros += 1
        for place in range(1, 32 // bits) if 32 % bits == 0 else ():  # The carry within a word.
            zeros[:, place :: 32 // bits] += zeros[:, place - 1 :: 32 // bits] >> bits
        zeros %= 1 << bits
    inputs = codes.shape[1]
    size = group_size if group_size and scales.shape[1] > 1 else inputs
    groups = parts.get("g_idx", torch.arange(inputs) // size).long()
    return (codes - zeros.T[:, groups]) * scales[:, groups]


def awq(parts: Parts) -> torch.Tensor:
    shifts = torch.tensor(_AWQ_SHIFTS, dtype=torch.int32)
    codes, zeros = ((parts[name][..., None] >> shifts & 15).flatten(1) for name in ("qweight", "qzeros"))
    grouped = codes.unflatten(0, (len(zeros), -1))
    return ((grouped - zeros[:, None]) * parts["scales"].float()[:, None]).flatten(0, 1).T


def mxfp4(parts: Parts) -> torch.Tensor:
    return convert_moe_packed_tensors(parts["blocks"], parts["scales"], dtype=torch.float32)


def scaled(parts: Parts, *, bits: int, block: Sequence[int]) -> torch.Tensor:
    numbers = _numbers(parts, bits)
    stored = parts.get("scale", parts.get("scale_inv"))
    scales = torch.exp2(stored.float() - 127) if stored.dtype == torch.uint8 else stored.float()
    scales = scales.reshape(scales.shape + (1,) * (numbers.ndim - scales.ndim))
    scales = scales / parts.get("global_scale", 1) * parts.get("scale_2", 1)
    zeros = parts.get("zero_point", torch.zeros_like(scales))
    if zeros.dtype == torch.int32:
        zeros = _fields(zeros.T, bits).T[: len(scales)] - (1 << bits - 1)
    zeros = zeros.float().reshape(scales.shape)
    groups = [torch.arange(length) // size for length, size in zip(numbers.shape, block, strict=True)]
    if "g_idx" in parts and parts["g_idx"].min() >= 0:
        groups[-1] = parts["g_idx"].long()
    for axis, indices in enumerate(groups):
        scales, zeros = (part.index_select(axis, indices) for part in (scales, zeros))
    return (numbers - zeros) * scales


def _numbers(parts: Parts, bits: int) -> torch.Tensor:
    """Return the codes as the signed numbers that they are."""
    stored = parts.get("packed", parts.get("codes"))
    if stored.dtype == torch.int32:
        return _fields(stored, bits)[:, : int(parts["shape"][1])] - (1 << bits - 1)
    if stored.dtype != torch.uint8:
        return stored.float()
    nibbles = torch.stack([stored % 16, stored // 16], -1).flatten(-2).int()
    return torch.tensor(_FLOAT4_SIZES)[nibbles % 8] * (1 - 2 * (nibbles // 8))


def _fields(words: torch.Tensor, bits: int) -> torch.Tensor:
    """Return the unsigned fields of each row of 32-bit words. One may continue in the next word."""
    mask = (1 << bits) - 1
    if 32 % bits == 0:
        return (words[..., None] >> torch.arange(0, 32, bits, dtype=torch.int32) & mask).flatten(1)
    starts = torch.arange(words.shape[1] * 32 // bits) * bits
    pairs = words.long() & 0xFFFFFFFF | words.long().roll(-1, 1) << 32
    return (pairs[:, starts // 32] >> starts % 32 & mask).int()
