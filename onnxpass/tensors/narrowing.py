"""Converting to float16 and packing 4-bit integers, faster than numpy and onnx-ir, with the same bits."""

import numpy as np

from onnxpass.tensors.tiles import Array

# So many elements, with their temporaries, stay in the cache.
_CHUNK = 1 << 15
_FIRST_TO_OVERFLOW = 65520
# In the exponent field of a float32: that of the least normal float16, and the 13 bits that float16 lacks.
_LEAST_EXPONENT, _LOST_BITS = np.uint32(113 << 23), np.uint32(13 << 23)


def to_float16(array: Array) -> Array:
    """Convert float32 to float16, exactly as numpy does.

    Adding a power of two 2¹³ times as large rounds a number, and leaves its float16 digits in the sum's low
    bits.
    """
    if array.flags.f_contiguous and not array.flags.c_contiguous:
        return to_float16(array.T).T
    numbers = array.reshape(-1)
    result = np.empty(array.size, np.float16)
    for start in range(0, numbers.size, _CHUNK):
        chunk, target = numbers[start : start + _CHUNK], result[start : start + _CHUNK]
        sizes = np.abs(chunk)
        if not sizes.max() < _FIRST_TO_OVERFLOW:
            target[...] = chunk
            continue
        bits = sizes.view(np.uint32)
        power = np.maximum(bits & np.uint32(0xFF << 23), _LEAST_EXPONENT)
        power += _LOST_BITS
        sizes += power.view(np.float32)
        power -= _LEAST_EXPONENT + _LOST_BITS
        bits += np.right_shift(power, 13, power)
        signs = np.right_shift(chunk.view(np.uint32), 16, power)
        bits |= np.bitwise_and(signs, 0x8000, signs)
        target.view(np.uint16)[...] = bits
    return result.reshape(array.shape)


def packed_pairs(nibbles: Array) -> Array:
    """Pack contiguous bytes under 16 two to a byte, with the first in the low half."""
    pairs = nibbles.reshape(-1).view("<u2")
    result = np.empty(nibbles.size // 2, np.uint8)
    for start in range(0, pairs.size, 4 * _CHUNK):
        chunk = pairs[start : start + 4 * _CHUNK]
        result[start : start + 4 * _CHUNK] = chunk | chunk >> 4
    return result
