"""Choosing the form in which a consumer gets a weight that the checkpoint has quantized."""

import enum
import math
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from onnxpass.framework.consumer import Consumer
from onnxpass.passes.quantize.sites import Matrix
from onnxpass.tensors import recipes
from onnxpass.tensors.dequantizing import Quantized, quantized_behind
from onnxpass.tensors.repacking import as_bytes, standard_dtype
from onnxpass.tensors.tiles import Array

_T = ir.DataType
# The sizes that the fast kernels of every consumer take, the best first.
BLOCKS = (128, 64, 32, 16)
_SMALLEST_BLOCK = 8
_FIRST_OPSETS = {_T.INT8: 13, _T.FLOAT8E4M3FN: 19, _T.FLOAT8E5M2: 19, _T.INT4: 21, _T.FLOAT4E2M1: 23}
_FIRST_OPSET_WITH_BLOCKS = 21
_FIRST_OPSET_WITH_HALF_SCALES = 19
_FLOAT16 = np.finfo(np.float16)


class Form(enum.Enum):
    """How the graph computes the floats."""

    DEQUANTIZE = "DequantizeLinear(codes, scales, zeros)"
    SUBTRACT = "DequantizeLinear(codes, scales) - zeros * scales"
    CAST = "Cast(codes) * scales"


class Packing(NamedTuple):
    """A matrix [N, K] with a scale for each row and each block along it.

    Attributes:
        order: With act-order, the columns of the weight that those of the codes stand for.
        scale_dtype: That of the weight, unless it cannot hold the scales.
    """

    quantized: Quantized
    block: int
    order: Array | None
    scale_dtype: ir.DataType
    form: Form = Form.DEQUANTIZE

    @property
    def is_per_row(self) -> bool:
        return self.quantized.scales.shape[1] == 1 and self.quantized.element.bitwidth == 8

    @property
    def first_opset(self) -> int:
        """The first in which the form's ops take its dtypes."""
        for_scales = 0 if self.scale_dtype == _T.FLOAT else _FIRST_OPSET_WITH_HALF_SCALES
        return max(_FIRST_OPSETS[standard_dtype(self.quantized.element)], for_scales)


def for_own_op(matrix: Matrix, dtype: ir.DataType, *, block: int | None = None) -> Packing | None:
    """Return the matrix as MatMulNBits takes it, or None if it cannot. `block` is the largest to use."""
    found = _in_order(matrix, dtype)
    if found is None or found.scale_dtype != dtype:
        return None
    if found.quantized.element == _T.FLOAT4E2M1:
        found = found._replace(quantized=as_bytes(found.quantized))
    sizes = [size for size in _fitting_blocks(found) if size <= (block or size)]
    if found.quantized.element.is_floating_point() or not sizes:
        return None
    return _in_blocks(found, sizes[0])


def for_standard_ops(matrix: Matrix, dtype: ir.DataType, consumer: Consumer, opset: int) -> Packing | None:
    """Return the matrix in a form that the consumer runs in this opset, or None if there is none."""
    found = _in_order(matrix, dtype)
    if found is None:
        return None
    if opset < _FIRST_OPSET_WITH_HALF_SCALES:
        found = found._replace(scale_dtype=_T.FLOAT)
    if found.quantized.element.bitwidth == 4 and not _dequantizes(found.quantized, consumer, opset):
        found = found._replace(quantized=as_bytes(found.quantized))
    form = _form(found, consumer, opset)
    block = form and _block(found, needs_whole=consumer.needs_whole_blocks or form is not Form.DEQUANTIZE)
    return _in_blocks(found, block)._replace(form=form) if form and block else None


def _dequantizes(quantized: Quantized, consumer: Consumer, opset: int) -> bool:
    dtype = standard_dtype(quantized.element)
    return dtype in consumer.code_dtypes and opset >= _FIRST_OPSETS[dtype]


def _form(packing: Packing, consumer: Consumer, opset: int) -> Form | None:
    quantized = packing.quantized
    if _dequantizes(quantized, consumer, opset) and (packing.is_per_row or opset >= _FIRST_OPSET_WITH_BLOCKS):
        return Form.DEQUANTIZE if quantized.zeros is None or consumer.takes_zero_points else Form.SUBTRACT
    has_cast = opset >= _FIRST_OPSETS[standard_dtype(quantized.element)]
    return Form.CAST if has_cast and consumer.folds_cast_codes else None


def _block(packing: Packing, *, needs_whole: bool) -> int | None:
    depth = packing.quantized.codes.shape.numpy()[1]
    if packing.is_per_row:
        return depth
    usual = (size for size in _fitting_blocks(packing) if not (needs_whole and depth % size))
    size = next(usual, math.gcd(packing.block, depth) if needs_whole else packing.block)
    return size if size >= _SMALLEST_BLOCK else None


def _fitting_blocks(packing: Packing) -> list[int]:
    """Return the usual sizes whose blocks each lie in one group. Those that need no padding come first."""
    depth = packing.quantized.codes.shape.numpy()[1]
    sizes = [size for size in BLOCKS if packing.block == depth or not packing.block % size]
    return sorted(sizes, key=lambda size: bool(depth % size))


def _in_order(matrix: Matrix, dtype: ir.DataType) -> Packing | None:
    """Return the matrix with its groups made contiguous, or None if the checkpoint has not quantized it."""
    quantized = quantized_behind(matrix.by_rows)
    if quantized is None:
        return None
    order = quantized.order(1)
    if order is not None:
        quantized = quantized.reordered(1, order)
    block = quantized.block_size(1)
    quantized = quantized.regrouped(0, 1).regrouped(1, block)
    return Packing(quantized, block, order, dtype if _holds(dtype, quantized.scales) else _T.FLOAT)


def _in_blocks(packing: Packing, block: int) -> Packing:
    return packing._replace(quantized=packing.quantized.regrouped(1, block), block=block)


def _holds(dtype: ir.DataType, scales: recipes.Tensor) -> bool:
    """Whether the largest scale is a normal number of the dtype. The others then lose no more than it."""
    if dtype != _T.FLOAT16:
        return True
    peak = max(float(np.abs(piece).max()) for piece in recipes.pieces(scales))
    return float(_FLOAT16.tiny) <= peak <= float(_FLOAT16.max)
