"""A recipe that takes narrow integers out of the wider words that a checkpoint packs them in."""

import math

import numpy as np
import onnx_ir as ir

from onnxpass.tensors import tiles
from onnxpass.tensors.recipes import Recipe, Tensor, read
from onnxpass.tensors.tiles import Array, Box
from onnxpass.tensors.transposing import contiguous


def unpacked(words: Tensor, bits: int, count: int) -> Recipe:
    """Return the first `count` fields of each row as bytes. A row is a stream of bits, the lowest first."""
    *leading, length = words.shape.numpy()
    width = words.dtype.bitwidth
    # So many fields begin and end with a word.
    unit = math.lcm(bits, width) // bits

    def compute(box: Box) -> Array:
        start = box[-1].start - box[-1].start % unit
        span = slice(start * bits // width, min(length, -(-box[-1].stop * bits // width)))
        data = contiguous(read(words, (*box[:-1], span)))
        data = data.astype(data.dtype.newbyteorder("<"), copy=False).view(np.uint8)
        return _fields(data, bits)[..., box[-1].start - start : box[-1].stop - start]

    shape = (*leading, count)
    return Recipe(compute, ir.DataType.UINT8, shape, [words], tiles.band(shape))


def _fields(data: Array, bits: int) -> Array:
    if bits == 8:
        return data
    if bits == 4:
        pairs = data.astype("<u2")
        pairs |= pairs << 4
        pairs &= 0x0F0F
        return pairs.view(np.uint8)
    count = data.shape[-1] * 8 // bits
    stream = np.unpackbits(data, axis=-1, count=count * bits, bitorder="little")
    return np.packbits(stream.reshape(*data.shape[:-1], count, bits), axis=-1, bitorder="little")[..., 0]
