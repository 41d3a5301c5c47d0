"""Recipes that round a matrix to integers, in symmetric blocks along its rows.

The matrix is given as [N, K], where K is the axis that a product sums over. A block has one scale:

    int4   its signed peak over -8, so that the peak gets the code -8, since there is no +8
    int8   its magnitude over 127, since TensorRT takes only positive scales for int8
    fp8    its magnitude over 448

The codes and the scales of a tile come from one read of it.
"""

import enum
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import numpy as np
import onnx_ir as ir

from onnxpass.errors import InputError
from onnxpass.tensors import tiles
from onnxpass.tensors.layouts import original, transposed
from onnxpass.tensors.recipes import Recipe, SharedComputation, Tensor, read, tile_of
from onnxpass.tensors.tiles import Array, Box
from onnxpass.tensors.transposing import contiguous

T = TypeVar("T")

LEAST_FLOAT16 = 2.0**-24
LARGEST_FLOAT8 = 448
# x86 without VNNI adds two products of uint8 and int8 in 16 bits, and saturates. 255 times this still fits.
LARGEST_PAIR = 128
# So many elements, with their temporaries, stay in the cache.
_CHUNK = 1 << 17
_CHUNK_ROWS = 256


class CodeLayout(enum.Enum):
    """How the quantized integers (the codes) are stored. The scales have two axes, in the same order."""

    ROWS = "[N, K]"
    COLUMNS = "[K, N]"
    PACKED = "[N, blocks, bytes], unsigned, as MatMulNBits takes them"

    def ordered(self, pair: Sequence[T]) -> tuple[T, T]:
        """Reorder a pair from (N, K) to this layout's order of axes, or back."""
        return (pair[1], pair[0]) if self is CodeLayout.COLUMNS else (pair[0], pair[1])


class Format(NamedTuple):
    """How a matrix is quantized.

    The scales are stored as `scale_type`, and rounded so that a later cast to `precision` changes nothing.

    Attributes:
        is_float: The codes are float8 (e4m3), and no integers.
        limits_pairs: The sum of each two adjacent codes fits in 8 bits too; see `LARGEST_PAIR`.
    """

    bits: int
    block: int
    layout: CodeLayout
    scale_type: ir.DataType
    precision: ir.DataType
    is_float: bool = False
    limits_pairs: bool = False

    @property
    def code_type(self) -> ir.DataType:
        return ir.DataType.FLOAT8E4M3FN if self.is_float else ir.DataType[f"INT{self.bits}"]


class Scales(Recipe):
    """The scales of the matrix that is its one source."""


class Rounded(Recipe):
    """A matrix whose codes and scales are chosen already, and which `quantized` only lays out.

    Args:
        rows: Returns the codes (as int8) and the scales of a range of rows.
    """

    def __init__(
        self, rows: Callable[[slice], tuple[Array, Array]], shape: tuple[int, int], form: Format
    ) -> None:
        self.rows = rows

        def compute(box: Box) -> Array:
            return dequantize(*rows(box[0]), form)[:, box[1]]

        super().__init__(compute, ir.DataType.FLOAT, shape, [], tiles.band(shape))


def round_to_nearest(weights: Array, form: Format) -> tuple[Array, Array]:
    """Return the codes (as int8) and the scales of rows that are in memory."""
    depth = weights.shape[1]
    padding = -depth % form.block
    codes, scales = _quantize_tile(np.pad(weights, ((0, 0), (0, padding))) if padding else weights, form)
    return codes[:, :depth], scales


def dequantize(codes: Array, scales: Array, form: Format) -> Array:
    """Return the weights that the results of `round_to_nearest` stand for."""
    numbers = codes.view(form.code_type.numpy()) if form.is_float else codes
    return np.asarray(numbers.astype(np.float32) * scales.repeat(form.block, 1)[:, : codes.shape[1]])


def quantized(matrix: Tensor, form: Format) -> tuple[Recipe, Scales]:
    """Return recipes for the codes and the scales. Reading them raises `InputError` on inf or NaN."""
    rows, depth = matrix.shape.numpy()
    block, layout = form.block, form.layout
    tile = _tile(matrix, form)
    blocks = -(-depth // block)
    job = SharedComputation(lambda box: _quantize_box(matrix, box, tile, form))

    def by_block(index: int, box: Box) -> Array:
        down, across = layout.ordered(box)
        result = job.result(index, (down, across))
        return result.T if layout is CodeLayout.COLUMNS else result[:, :, *box[2:]]

    def by_element(box: Box) -> Array:
        down, along = layout.ordered(box)
        across = slice(along.start // block, -(-along.stop // block))
        codes = job.result(0, (down, across))[:, along.start % block :][:, : along.stop - along.start]
        codes = (codes & 15 if form.bits == 4 else codes).view(form.code_type.numpy())
        return codes.T if layout is CodeLayout.COLUMNS else codes

    if layout is CodeLayout.PACKED:
        length = block * form.bits // 8
        compute = functools.partial(by_block, 0)
        codes = Recipe(compute, ir.DataType.UINT8, (rows, blocks, length), [matrix], (*tile, length), job)
    else:
        dtype = form.code_type
        step = (tile[0], min(depth, tile[1] * block))
        codes = Recipe(by_element, dtype, layout.ordered((rows, depth)), [matrix], layout.ordered(step), job)
    compute = functools.partial(by_block, 1)
    return codes, Scales(
        compute, form.scale_type, layout.ordered((rows, blocks)), [matrix], layout.ordered(tile), job
    )


def quantized_by_row(matrix: Tensor, form: Format) -> tuple[Recipe, Scales]:
    """Quantize with one block for each row, whatever `form` says. The scales are a vector."""
    rows, depth = matrix.shape.numpy()
    codes, scales = quantized(matrix, form._replace(block=depth))

    def compute(box: Box) -> Array:
        return read(scales, form.layout.ordered((*box, slice(0, 1)))).reshape(-1)

    return codes, Scales(
        compute, form.scale_type, [rows], [matrix], form.layout.ordered(scales.tile)[:1], scales.job
    )


def _tile(matrix: Tensor, form: Format) -> tuple[int, int]:
    """Return a tile's size in rows and blocks. Two codes may share a byte, so no tile begins between them."""
    rows, depth = matrix.shape.numpy()
    block = form.block
    is_columns = form.layout is CodeLayout.COLUMNS
    height, width = tile_of(transposed(matrix, (1, 0)))[::-1] if is_columns else tile_of(matrix)
    if is_columns and rows % 2 and form.bits == 4:
        height, width = rows, tiles.TILE_ELEMENTS // rows
    elif (form.layout is CodeLayout.ROWS and depth % 2) or block >= depth:
        height, width = tiles.TILE_ELEMENTS // depth, depth
    return min(rows, max(2, height + height % 2)), -(-min(max(width, 1), depth) // block)


def _quantize_box(matrix: Tensor, box: Box, tile: tuple[int, int], form: Format) -> tuple[Array, Array]:
    """Return the codes and the scales of a box of rows and blocks, with the rows first."""
    down, across = box
    depth = matrix.shape.numpy()[1]
    height, width = tiles.shape_of(box)
    if height > tile[0] or width > tile[1]:
        axis = int(height <= tile[0])
        stop = box[axis].stop
        starts = range(box[axis].start, stop, tile[axis])
        cuts = (slice(start, min(start + tile[axis], stop)) for start in starts)
        parts = [_quantize_box(matrix, (down, cut) if axis else (cut, across), tile, form) for cut in cuts]
        codes, scales = (np.concatenate(results, axis) for results in zip(*parts, strict=True))
        return codes, scales
    along = slice(across.start * form.block, min(across.stop * form.block, depth))
    padding = ((0, 0), (0, across.stop * form.block - along.stop))
    if isinstance(matrix, Rounded):
        codes, scales = matrix.rows(down)
        codes, scales = np.pad(codes[:, along], padding), scales[:, across]
    else:
        weights = read(matrix, (down, along))
        codes, scales = _quantize_tile(np.pad(weights, padding) if padding[1][1] else weights, form)
    if not np.isfinite(scales).all():
        name = original(matrix)[0].name
        raise InputError(f"the weight {name!r} is not finite; leave its module out with quantize{{skip=...}}")
    return _packed(codes, form).reshape(
        height, width, -1
    ) if form.layout is CodeLayout.PACKED else codes, scales


def _quantize_tile(weights: Array, form: Format) -> tuple[Array, Array]:
    """Return the codes and the scales of whole blocks.

    It works on the transposed tile, since numpy is slow along a short contiguous axis.
    """
    height, depth = weights.shape
    block = form.block
    source = weights.T.reshape(-1, block, height)
    codes = np.empty(source.shape, np.int8)
    scales = np.empty(source.shape[::2], np.float32)
    is_by_row = abs(source.strides[1]) < abs(source.strides[2])
    columns = max(1, min(height, _CHUNK // block, _CHUNK_ROWS if is_by_row else height))
    count = min(len(source), max(1, _CHUNK // block // columns))
    # Rows whose length is a power of two evict each other, so they pass through a padded buffer.
    padded = np.empty((columns, count * block + 16), np.float32)
    for blocks, rows in tiles.boxes(scales.shape, (count, columns)):
        chunk = source[blocks, :, rows]
        if is_by_row:
            staged = padded[: chunk.shape[2], : len(chunk) * block].T.reshape(chunk.shape)
            staged[...] = chunk
            chunk = staged
        ratios = chunk.astype(np.float32, order="C")
        with np.errstate(all="ignore"):
            scales[blocks, rows] = found = choose_scales(*_extremes(ratios, form), form)
            ratios /= found[:, None]
            codes[blocks, :, rows] = _codes(ratios, form)
    return codes.reshape(depth, height).T, scales.T


def _extremes(blocks: Array, form: Format) -> tuple[Array, Array]:
    """Return the least and the greatest number along axis 1 that the codes have to reach."""
    low, high = blocks.min(1), blocks.max(1)
    if form.limits_pairs and blocks.shape[1] > 1:
        sums = blocks[:, :-1:2] + blocks[:, 1::2]
        return np.minimum(low, sums.min(1)), np.maximum(high, sums.max(1))
    return low, high


def _codes(ratios: Array, form: Format) -> Array:
    """Round weights that are divided by their scales, in place."""
    if form.is_float:
        return ratios.clip(-LARGEST_FLOAT8, LARGEST_FLOAT8).astype(form.code_type.numpy()).view(np.int8)
    limit = 1 << form.bits - 1
    return np.asarray(np.rint(ratios.clip(-limit, limit - 1, ratios), ratios))


def choose_scales(low: Array, high: Array, form: Format) -> Array:
    """Return the scale of each block, from its least and greatest element."""
    if form.bits == 4:
        exact = np.where(high > -low, high, low) / -8
    else:
        exact = np.maximum(high, -low) / (LARGEST_FLOAT8 if form.is_float else 127)
    scales = exact
    if form.precision != ir.DataType.FLOAT:
        scales = exact.astype(form.precision.numpy()).astype(np.float32)
        # A coarse scale that was rounded down would cut off the peak.
        is_short = np.abs(scales) < 0.99 * np.abs(exact)
        scales = np.where(is_short, scales + np.copysign(np.float32(LEAST_FLOAT16), exact), scales)
    if form.scale_type != form.precision:  # Weights outside the precision's range stay in float32.
        scales = np.where(np.isinf(scales) | (np.abs(exact) < LEAST_FLOAT16), exact, scales)
    return np.where(np.abs(scales) < np.finfo(np.float32).tiny, np.float32(LEAST_FLOAT16), scales)


def _packed(codes: Array, form: Format) -> Array:
    """Offset the codes to make them unsigned, and pack int4 two to a byte, the first in the low half."""
    unsigned = codes.view(np.uint8)
    unsigned += 1 << form.bits - 1
    if form.bits == 8:
        return contiguous(unsigned)
    return contiguous(unsigned[:, ::2] | unsigned[:, 1::2] * np.uint8(16))
