"""Recipes that stack the experts' tensors as a kernel for a mixture of experts takes them."""

import functools
import math
from collections.abc import Sequence

import numpy as np

from onnxpass.tensors import tiles
from onnxpass.tensors.recipes import Recipe, SharedComputation, Tensor, read
from onnxpass.tensors.tiles import Array, Box


def stacked_by_expert(experts: Sequence[Sequence[Tensor]], interleaves: bool) -> list[Recipe]:
    """Return a lazy stack over all experts for each tensor that an expert has.

    An expert's tensors, such as codes, scales and biases, all have a row for each output. A row is flattened
    to one axis. With `interleaves`, the rows of the first half alternate with those of the second.
    The stacks are computed in step, so that a matrix is quantized only once.
    """
    rows = experts[0][0].shape.numpy()[0]
    read_rows = _interleaved_rows if interleaves else _rows

    def compute_all(box: Box) -> list[Array]:
        columns = zip(*(read_rows(tensors, box[1]) for tensors in experts[box[0]]), strict=True)
        return list(map(np.stack, columns))

    job = SharedComputation(compute_all)

    def compute(index: int, box: Box) -> Array:
        return job.result(index, box[:2])[:, :, *box[2:]]

    height = min(rows, 2 * max(1, tiles.TILE_ELEMENTS * rows // (4 * experts[0][0].size)))
    stacks = []
    for index, parts in enumerate(zip(*experts, strict=True)):
        row = _row_shape(parts[0])
        stack = functools.partial(compute, index)
        stacks.append(Recipe(stack, parts[0].dtype, (len(parts), rows, *row), parts, (1, height, *row), job))
    return stacks


def _row_shape(tensor: Tensor) -> tiles.Shape:
    sizes = tensor.shape.numpy()[1:]
    return (math.prod(sizes),) if sizes else ()


def _rows(tensors: Sequence[Tensor], window: slice) -> list[Array]:
    arrays = (read(tensor, (window, *tiles.whole(tensor.shape.numpy()[1:]))) for tensor in tensors)
    return [array.reshape(-1, *_row_shape(tensor)) for array, tensor in zip(arrays, tensors, strict=True)]


def _interleaved_rows(tensors: Sequence[Tensor], window: slice) -> list[Array]:
    half = tensors[0].shape.numpy()[0] // 2
    start, stop = window.start // 2, -(-window.stop // 2)
    halves = (_rows(tensors, slice(offset + start, offset + stop)) for offset in (0, half))
    pairs = (np.stack(both, 1) for both in zip(*halves, strict=True))
    return [
        both.reshape(-1, *both.shape[2:])[window.start - 2 * start : window.stop - 2 * start]
        for both in pairs
    ]
