"""Recipes that merge a low-rank update, such as a LoRA adapter's, into a matrix. They compute in float32."""

import functools

import numpy as np
import onnx_ir as ir

from onnxpass.tensors import tiles
from onnxpass.tensors.recipes import Recipe, Tensor, read, tile_of
from onnxpass.tensors.tiles import Array, Box


def plus_product(matrix: Tensor, left: Tensor, right: Tensor, scale: float) -> Recipe:
    """Return a recipe for `matrix + scale * left @ right`."""
    rank = slice(0, left.shape.numpy()[1])

    def compute(box: Box) -> Array:
        rows, columns = box
        result: Array = (_floats(left, (rows, rank)) * np.float32(scale)) @ _floats(right, (rank, columns))
        result += _floats(matrix, box)
        return result

    return Recipe(compute, ir.DataType.FLOAT, matrix.shape.numpy(), [matrix, left, right], tile_of(matrix))


def with_row_norms(matrix: Tensor, norms: Tensor) -> Recipe:
    """Return a recipe for the matrix with each row scaled to its entry of `norms`, as DoRA does."""
    height, width = shape = matrix.shape.numpy()

    @functools.cache
    def factors() -> Array:
        bands = tiles.boxes(shape, (tiles.band(shape)[0], width))
        present = np.concatenate([np.linalg.norm(_floats(matrix, band), axis=1) for band in bands])
        return np.asarray(_floats(norms, (slice(0, height),)) / present)

    def compute(box: Box) -> Array:
        return np.asarray(_floats(matrix, box) * factors()[box[0], None])

    return Recipe(compute, ir.DataType.FLOAT, shape, [matrix, norms], tile_of(matrix))


def _floats(tensor: Tensor, box: Box) -> Array:
    return read(tensor, box).astype(np.float32, copy=False)
