"""Recipes that stack tensors along a new first axis, and take one out again.

The prover knows them by the attributes `parts` and `row_of`, so that it need not read a weight.
"""

from collections.abc import Sequence

import numpy as np

from onnxpass.tensors import tiles
from onnxpass.tensors.recipes import Recipe, Tensor, is_divisible, read, tile_of
from onnxpass.tensors.tiles import Array, Box


class Stack(Recipe):
    """`np.stack(parts)`, which is read and written a tile of one part at a time."""

    def __init__(self, parts: Sequence[Tensor]) -> None:
        self.parts = tuple(parts)
        super().__init__(self._compute, parts[0].dtype, (len(parts), *parts[0].shape.numpy()), parts)
        self.is_divisible = all(map(is_divisible, parts))
        self.tile = (1, *max(map(tile_of, parts), key=np.prod))

    def _compute(self, box: Box) -> Array:
        rows = [read(part, box[1:]) for part in self.parts[box[0]]]
        if len(rows) == 1:
            return rows[0][None]
        return np.stack(rows) if rows else np.empty(tiles.shape_of(box), self.dtype.numpy())


class Row(Recipe):
    """`stack[index]`."""

    def __init__(self, stack: Tensor, index: int) -> None:
        self.row_of = stack, index
        shape = stack.shape.numpy()[1:]
        super().__init__(self._compute, stack.dtype, shape, [stack], tiles.band(shape))

    def _compute(self, box: Box) -> Array:
        stack, index = self.row_of
        return np.asarray(read(stack, (slice(index, index + 1), *box))[0])


def row(stack: Tensor, index: int) -> Tensor:
    """Return one row of a stack, without reading it."""
    return stack.parts[index] if isinstance(stack, Stack) else Row(stack, index)
