"""Recipes that put a checkpoint's codes into the layouts of ONNX's and onnxruntime's ops, unchanged."""

import numpy as np
import onnx_ir as ir

from onnxpass.tensors import tiles
from onnxpass.tensors.dequantizing import Quantized, code_values
from onnxpass.tensors.narrowing import packed_pairs
from onnxpass.tensors.recipes import Recipe, Tensor, elementwise, read
from onnxpass.tensors.tiles import Array, Box
from onnxpass.tensors.transposing import contiguous

_SIGNED = {ir.DataType.UINT4: ir.DataType.INT4, ir.DataType.UINT8: ir.DataType.INT8}


def standard_dtype(element: ir.DataType) -> ir.DataType:
    """Return the dtype in which DequantizeLinear gets such codes. Integers are signed there."""
    return _SIGNED.get(element, element)


def as_standard(codes: Tensor, quantized: Quantized) -> Recipe:
    """Return codes or zero points in their `standard_dtype`. Flipping the top bit subtracts the middle."""
    dtype = standard_dtype(quantized.element)
    middle = np.uint8(quantized.middle)
    return elementwise(lambda own: (own ^ middle).view(dtype.numpy()), dtype, codes)


def as_bytes(quantized: Quantized) -> Quantized:
    """Return the same numbers with 8-bit integers for codes of 4 bits. A doubled float4 is a whole number."""
    if quantized.element == ir.DataType.UINT4:
        numbers = np.arange(16) - quantized.middle
        scales = quantized.scales
    else:
        numbers = 2 * code_values(quantized.element)
        scales = elementwise(lambda own: own / 2, ir.DataType.FLOAT, quantized.scales)
    table = (numbers + 128).astype(np.uint8)
    codes = elementwise(table.take, ir.DataType.UINT8, quantized.codes)
    zeros = None if quantized.zeros is None else elementwise(table.take, ir.DataType.UINT8, quantized.zeros)
    return Quantized(ir.DataType.UINT8, codes, scales, zeros, quantized.groups)


def packed_rows(codes: Tensor, bits: int, length: int) -> Recipe:
    """Return each row padded to at least `length` codes, and packed: of two in a byte, the first is low."""
    rows, count = codes.shape.numpy()
    per_byte = 8 // bits
    width = -(-length // per_byte)

    def compute(box: Box) -> Array:
        found = read(codes, (box[0], slice(0, count)))
        if padding := width * per_byte - count:
            found = np.pad(found, ((0, 0), (0, padding)))
        packed = packed_pairs(contiguous(found)).reshape(-1, width) if bits == 4 else found
        return packed[:, box[1]]

    height = tiles.band((rows, count))[0]
    return Recipe(compute, ir.DataType.UINT8, (rows, width), [codes], (height, width))
