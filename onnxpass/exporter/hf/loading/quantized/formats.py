"""Each format's tensors as codes, scales and zero points. A matrix has N outputs and K inputs.

    GPTQ     qweight [K * bits / 32, N], scales [groups, N], qzeros [groups, N * bits / 32], g_idx [K]
    AWQ      qweight [K, N / 8], scales and qzeros as for GPTQ, with each word's fields interleaved
    scaled   weight or weight_packed [N, ...], weight_scale: compressed-tensors, FP8 and NVFP4
    MXFP4    blocks [experts, N, K / 32, 16], scales [experts, N, K / 32]

Only zero points, group indices and shapes are read here.
"""

import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from onnxpass.exporter.hf.loading.quantized import plain_decoding
from onnxpass.exporter.hf.loading.quantized.settings import AWQ, GPTQ, MXFP4, Quantization
from onnxpass.tensors import layouts, recipes
from onnxpass.tensors.dequantizing import Quantized, blocks
from onnxpass.tensors.recipes import Tensor, elementwise
from onnxpass.tensors.tiles import Array
from onnxpass.tensors.unpacking import unpacked

_T = ir.DataType
_WORD = 32
_FLOAT8 = (_T.FLOAT8E4M3FN, _T.FLOAT8E5M2)
# The field of an AWQ word that holds each of its eight outputs.
_AWQ_FIELDS = np.array([0, 4, 1, 5, 2, 6, 3, 7])
_EXPONENT_BIAS = 127
_MX_BLOCK, _NV_BLOCK = 32, 16

Parts = Mapping[str, Tensor]


class Malformed(Exception):
    """A weight's tensors do not fit each other or the settings. The message says how."""


class Weight(NamedTuple):
    """A quantized weight, and the function of `plain_decoding` that computes it from the same tensors."""

    quantized: Quantized
    decode: Callable[..., Any]


class StoredFormat(NamedTuple):
    """How the tensors of one weight are named and read.

    Attributes:
        endings: For each tensor that a weight can have, what its name ends in after their common stem.
        marks: The tensors whose presence shows a quantized weight.
        ending: What the float weight's name ends in.
    """

    endings: Mapping[str, str]
    marks: Collection[str]
    ending: str
    read: Callable[[Parts, Quantization], Weight]


def format_of(quantization: Quantization) -> StoredFormat:
    if quantization.method in (GPTQ, AWQ):
        endings = {part: f".{part}" for part in ("qweight", "qzeros", "scales", "g_idx")}
        return StoredFormat(endings, ["qweight"], ".weight", _gptq if quantization.method == GPTQ else _awq)
    if quantization.method == MXFP4:
        return StoredFormat({"blocks": "_blocks", "scales": "_scales"}, ["blocks"], "", _mxfp4)
    parts = "packed scale scale_inv scale_2 global_scale zero_point g_idx shape".split()
    return StoredFormat(
        {"codes": ""} | {part: f"_{part}" for part in parts}, ["scale", "scale_inv"], "", _scaled
    )


def _gptq(parts: Parts, quantization: Quantization) -> Weight:
    settings = quantization.settings
    words, zero_words, scales = _matrices(parts, "qweight", "qzeros", "scales")
    length, outputs = words.shape.numpy()
    bits = zero_words.shape.numpy()[1] * _WORD // outputs
    # With `dynamic`, layers have settings of their own, which their shapes show.
    is_declared = bits == settings.get("bits", bits) or bool(settings.get("dynamic"))
    _require(is_declared and bits in (2, 3, 4, 8), f"its qzeros have {bits} bits")
    inputs = length * _WORD // bits
    groups = _groups(parts, quantization, inputs, scales.shape.numpy()[0], [settings.get("group_size")])
    is_offset = str(settings.get("format", GPTQ)).lower() == GPTQ
    zeros = _gptq_zeros(zero_words, bits, outputs, is_offset=is_offset)
    codes = unpacked(_swapped(words), bits, inputs)
    quantized = _integers(bits, codes, _swapped(scales), _swapped(zeros), (blocks(outputs, 1), groups))
    decode = functools.partial(
        plain_decoding.gptq, bits=bits, group_size=settings.get("group_size"), is_offset=is_offset
    )
    return Weight(quantized, decode)


def _gptq_zeros(words: Tensor, bits: int, count: int, *, is_offset: bool) -> Tensor:
    """Unpack the zero points. The first version of the format stores each less one."""
    if not is_offset:
        return unpacked(words, bits, count)
    if _WORD % bits:
        return elementwise(lambda zeros: (zeros + 1) % (1 << bits), _T.UINT8, unpacked(words, bits, count))
    # GPTQModel subtracts from whole words, so a zero point of 0 has borrowed from its neighbor.
    ones = np.uint32(sum(1 << shift for shift in range(0, _WORD, bits)))
    return unpacked(elementwise(lambda word: word.view(np.uint32) + ones, _T.UINT32, words), bits, count)


def _awq(parts: Parts, quantization: Quantization) -> Weight:
    words, zero_words, scales = _matrices(parts, "qweight", "qzeros", "scales")
    inputs = words.shape.numpy()[0]
    count, outputs = scales.shape.numpy()
    is_whole = words.shape[1] == zero_words.shape[1] == outputs / len(_AWQ_FIELDS)
    _require(is_whole and "g_idx" not in parts, "its tensors are not in AWQ's gemm layout")
    places = np.add.outer(np.arange(0, outputs, len(_AWQ_FIELDS)), _AWQ_FIELDS).ravel()
    codes, zeros = (_swapped(layouts.taken(unpacked(w, 4, outputs), places, 1)) for w in (words, zero_words))
    groups = _groups(parts, quantization, inputs, count, [quantization.settings.get("group_size")])
    quantized = _integers(4, codes, _swapped(scales), zeros, (blocks(outputs, 1), groups))
    return Weight(quantized, plain_decoding.awq)


def _mxfp4(parts: Parts, quantization: Quantization) -> Weight:
    packed, scales = parts["blocks"], parts.get("scales")
    _require(scales is not None and packed.dtype == _T.UINT8, "it needs bytes as blocks, and scales")
    *leading, count, length = packed.shape.numpy()
    is_fitting = parts["scales"].shape == (*leading, count) and 2 * length == _MX_BLOCK
    _require(is_fitting and len(leading) == 2, "its blocks and scales are not those of a stack of experts")
    inputs = count * _MX_BLOCK
    rows = unpacked(layouts.reshaped(packed, (*leading, count * length)), 4, inputs)
    # The model keeps each expert as [K, N].
    codes, factors = (layouts.transposed(part, (0, 2, 1)) for part in (rows, _factors(parts["scales"])))
    groups = (blocks(leading[0], 1), blocks(inputs, _MX_BLOCK), blocks(leading[1], 1))
    return Weight(Quantized(_T.FLOAT4E2M1, codes, factors, None, groups), plain_decoding.mxfp4)


def _scaled(parts: Parts, quantization: Quantization) -> Weight:
    _require(("codes" in parts) != ("packed" in parts), "it has scales and no codes")
    _require(("scale" in parts) != ("scale_inv" in parts), "it has two kinds of scales")
    stored = parts["codes" if "codes" in parts else "packed"]
    bits, codes = _scaled_codes(stored, parts, quantization)
    shape = codes.shape.numpy()
    scales = _all_factors(parts, len(shape))
    counts = scales.shape.numpy()
    heights, widths = _declared_blocks(quantization)
    sizes = [_block(*pair, heights) for pair in zip(shape[:-1], counts, strict=False)]
    groups = (*map(blocks, shape, sizes), _groups(parts, quantization, shape[-1], counts[-1], widths))
    if stored.dtype in (_T.INT8, _T.INT32):
        is_complete = "zero_point" in parts or not quantization.needs_zero_points
        _require(is_complete, "it is asymmetric and lacks its zero points")
        quantized = _integers(bits, codes, scales, _scaled_zeros(parts, bits, counts), groups)
    else:
        has_offset = "zero_point" in parts and parts["zero_point"].numpy().astype(np.float32).any()
        _require(not has_offset, "its floats have zero points")
        quantized = Quantized(stored.dtype if bits == 8 else _T.FLOAT4E2M1, codes, scales, None, groups)
    width = quantized.block_size(len(shape) - 1)
    return Weight(quantized, functools.partial(plain_decoding.scaled, bits=bits, block=(*sizes, width)))


def _scaled_codes(stored: Tensor, parts: Parts, quantization: Quantization) -> tuple[int, Tensor]:
    """Return the bits of a code, and a byte for each. Integers are made unsigned."""
    if stored.dtype in _FLOAT8:
        return 8, elementwise(lambda codes: codes.view(np.uint8), _T.UINT8, stored)
    if stored.dtype == _T.INT8 and quantization.weight_schemes:
        return 8, _unsigned(stored, 8)
    is_packed = stored.dtype in (_T.UINT8, _T.INT32) and len(stored.shape) == 2
    _require(is_packed, f"it has scales, and is stored as {stored.dtype.name.lower()}")
    rows, length = stored.shape.numpy()
    if stored.dtype == _T.UINT8:
        _require(quantization.method == "modelopt" or "packed" in parts, "it is stored as bytes")
        return 4, unpacked(stored, 4, 2 * length)
    _require("shape" in parts and parts["shape"].size == 2, "it lacks its weight_shape")
    outputs, inputs = map(int, parts["shape"].numpy())
    declared = {scheme.get("num_bits", 8) for scheme in quantization.weight_schemes}
    fitting = [bits for bits in declared if -(-inputs * bits // _WORD) == length and 0 < bits <= 8]
    _require(len(fitting) == 1 and outputs == rows, "its weight_packed does not fit its shape and num_bits")
    return fitting[0], unpacked(stored, fitting[0], inputs)


def _scaled_zeros(parts: Parts, bits: int, counts: Sequence[int]) -> Tensor | None:
    zeros = parts.get("zero_point")
    if zeros is None:
        return None
    if zeros.dtype == _T.INT8 and zeros.size == np.prod(counts):
        return layouts.reshaped(_unsigned(zeros, bits), counts)
    is_packed = zeros.dtype == _T.INT32 and zeros.shape == (-(-counts[0] * bits // _WORD), *counts[1:])
    _require(is_packed, "its zero points do not fit its scales")
    return _swapped(unpacked(_swapped(zeros), bits, counts[0]))


def _all_factors(parts: Parts, rank: int) -> Tensor:
    """Return the scales in float32 with `rank` axes, and with the whole tensor's scale applied."""
    scales = parts["scale" if "scale" in parts else "scale_inv"]
    shape = scales.shape.numpy()
    _require(len(shape) <= rank, "its scales have too many axes")
    factors = _factors(layouts.reshaped(scales, (*shape, *[1] * (rank - len(shape)))))
    for name, function in (("global_scale", np.divide), ("scale_2", np.multiply)):
        if name in parts:
            _require(parts[name].size == 1, f"its {name} is no single number")
            factors = elementwise(function, _T.FLOAT, factors, recipes.cast(parts[name], _T.FLOAT))
    return factors


def _factors(scales: Tensor) -> Tensor:
    """Return scales in float32. Bytes are exponents of two."""
    if scales.dtype == _T.UINT8:
        return elementwise(lambda e: np.ldexp(np.float32(1), e - np.int32(_EXPONENT_BIAS)), _T.FLOAT, scales)
    _require(scales.dtype.is_floating_point(), "its scales are integers")
    return recipes.cast(scales, _T.FLOAT)


def _declared_blocks(quantization: Quantization) -> tuple[list[Any], list[Any]]:
    """Return the heights and the widths of the blocks that the settings name."""
    settings, schemes = quantization.settings, quantization.weight_schemes
    tiles = [settings.get("weight_block_size"), *(scheme.get("block_structure") for scheme in schemes)]
    pairs = [tuple(map(int, tile.split("x") if isinstance(tile, str) else tile)) for tile in tiles if tile]
    widths = [owner.get("group_size") for owner in (settings, *schemes)]
    if str(settings.get("quant_algo")).lower() == "nvfp4":
        widths.append(_NV_BLOCK)
    return [height for height, _ in pairs], [*widths, *(width for _, width in pairs)]


def _groups(
    parts: Parts, quantization: Quantization, inputs: int, count: int, declared: Sequence[Any]
) -> Array:
    """Return the group of each input, of `count` groups. With act-order they are scattered."""
    # compressed-tensors fills an index that it does not use with -1.
    indices = parts["g_idx"].numpy() if "g_idx" in parts else None
    if indices is None or (indices == -1).all():
        _require(count == 1 or not quantization.needs_group_indices, "it has act-order and lacks g_idx")
        return blocks(inputs, _block(inputs, count, declared))
    is_fitting = indices.shape == (inputs,) and indices.dtype.kind in "iu"
    _require(is_fitting and indices.min() == 0 and indices.max() == count - 1, "its g_idx does not fit")
    regular = blocks(inputs, np.count_nonzero(indices == 0))
    return regular if np.array_equal(indices, regular) else indices.astype(np.int32)


def _block(length: int, count: int, declared: Sequence[Any]) -> int:
    """Return the size of the blocks of an axis that has `count` scales."""
    if count in (1, length):
        return length // count
    sizes = {size for size in declared if isinstance(size, int) and size > 0 and -(-length // size) == count}
    _require(len(sizes) == 1, f"its {count} scales for {length} weights do not fit the settings' blocks")
    return sizes.pop()


def _integers(
    bits: int, codes: Tensor, scales: Tensor, zeros: Tensor | None, groups: tuple[Array, ...]
) -> Quantized:
    """Describe unsigned codes. Those of another width move to the middle of 4 or 8 bits."""
    shape = scales.shape.numpy()
    is_fitting = shape == tuple(int(own.max()) + 1 for own in groups)
    _require(is_fitting and (zeros is None or zeros.shape == shape), "its scales or zero points do not fit")
    element = _T.UINT4 if bits <= 4 else _T.UINT8
    middle = 1 << bits - 1
    if zeros is not None and all((piece == middle).all() for piece in recipes.pieces(zeros)):
        zeros = None
    if offset := np.uint8((1 << element.bitwidth - 1) - middle):
        codes = elementwise(lambda own: own + offset, _T.UINT8, codes)
        zeros = None if zeros is None else elementwise(lambda own: own + offset, _T.UINT8, zeros)
    return Quantized(element, codes, _factors(scales), zeros, groups)


def _unsigned(signed: Tensor, bits: int) -> Tensor:
    return elementwise(lambda codes: codes.view(np.uint8) + np.uint8(1 << bits - 1), _T.UINT8, signed)


def _matrices(parts: Parts, *names: str) -> list[Tensor]:
    """Return these tensors, which must be matrices. All but the scales are words."""
    for name in names:
        _require(name in parts and len(parts[name].shape) == 2 and parts[name].size > 0, f"it lacks {name}")
        _require(name == "scales" or parts[name].dtype == _T.INT32, f"its {name} is not int32")
    return [parts[name] for name in names]


def _swapped(matrix: Tensor) -> Tensor:
    return layouts.transposed(matrix, (1, 0))


def _require(condition: bool, problem: str) -> None:
    if not condition:
        raise Malformed(problem)
