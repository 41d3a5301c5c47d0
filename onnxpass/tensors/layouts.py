"""Recipes that only move elements: transposing, reshaping, slicing, picking and joining."""

import itertools
import math
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from onnxpass.tensors import tiles
from onnxpass.tensors.files import FileTensor
from onnxpass.tensors.recipes import Recipe, Tensor, cast, read, tile_of, uncast
from onnxpass.tensors.tiles import Array, Box

# A transposed tile is read and written in short runs, so it is larger than others.
_TRANSPOSED_TILES = 4


class _Transposed(Recipe):
    def __init__(self, source: Tensor, permutation: Sequence[int]) -> None:
        self.permutation = tuple(permutation)
        shape = [source.shape.numpy()[axis] for axis in permutation]
        inverse = np.argsort(permutation)

        def compute(box: Box) -> Array:
            return read(source, tuple(box[axis] for axis in inverse)).transpose(permutation)

        super().__init__(compute, source.dtype, shape, [source], _transposed_tile(shape, int(inverse[-1])))


def _transposed_tile(shape: Sequence[int], dense: int) -> tiles.Shape:
    """Return a tile that is about square on the last axis and on `dense`, the source's contiguous axis."""
    if dense == len(shape) - 1:
        return tiles.band(shape)
    room = _TRANSPOSED_TILES * tiles.TILE_ELEMENTS
    last = max(1, min(shape[-1], max(math.isqrt(room), room // max(shape[dense], 1))))
    others = [size for axis, size in enumerate(shape[:-1]) if axis != dense]
    *tile, rows, _ = tiles.band([*others, shape[dense], last], room)
    tile.insert(dense, rows)
    return (*tile, last)


def transposed(tensor: Tensor, permutation: Sequence[int]) -> Tensor:
    """Return a recipe for `tensor.transpose(permutation)`. Two that undo each other give the source back."""
    tensor, earlier = untransposed(tensor)
    permutation = [earlier[axis] for axis in permutation]
    return tensor if list(permutation) == sorted(permutation) else _Transposed(tensor, permutation)


def untransposed(tensor: Tensor) -> tuple[Tensor, tuple[int, ...]]:
    """Return the source and the permutation of a `transposed` tensor. Any other is its own source."""
    if isinstance(tensor, _Transposed):
        return tensor.sources[0], tensor.permutation
    return tensor, tuple(range(len(tensor.shape)))


def original(tensor: Tensor) -> tuple[Tensor, tuple[int, ...]]:
    """Return the tensor behind all transposes and casts, and the permutation that they amount to."""
    source, outer = untransposed(tensor)
    if (plain := uncast(source)) is source:
        return source, outer
    source, inner = original(plain)
    return source, tuple(inner[axis] for axis in outer)


class Reshaped(Recipe):
    """The elements of its one source, in another shape."""


class Sliced(Recipe):
    """The `window` of its one source."""

    window: Box


class Concatenated(Recipe):
    """Its sources, joined along `axis`."""

    axis: int


def reshaped(tensor: Tensor, shape: Sequence[int]) -> Tensor:
    """Return the tensor in another shape. A tensor in a file stays the same range of that file."""
    old = tensor.shape.numpy()
    if tuple(shape) == old:
        return tensor
    if isinstance(tensor, Reshaped):
        return reshaped(tensor.sources[0], shape)
    if isinstance(tensor, FileTensor):
        return FileTensor(_like(tensor, shape), tensor.source)
    if not (old and tensor.size):
        return Recipe(lambda box: tensor.numpy().reshape(shape)[box], tensor.dtype, shape, [tensor])

    def compute(box: Box) -> Array:
        # The contiguous stretch that holds the box, and then the least box of the source that holds that.
        stretch, start = _stretch(shape, [part.start for part in box], [part.stop - 1 for part in box])
        count = math.prod(tiles.shape_of(stretch))
        source_box, source_start = _stretch(
            old, *(np.unravel_index(i, old) for i in (start, start + count - 1))
        )
        flat = read(tensor, source_box).reshape(-1)[start - source_start :][:count]
        inner = (slice(b.start - s.start, b.stop - s.start) for b, s in zip(box, stretch, strict=True))
        return flat.reshape(tiles.shape_of(stretch))[tuple(inner)]

    return Reshaped(compute, tensor.dtype, shape, [tensor], tiles.band(shape))


def _stretch(
    shape: Sequence[int], first: Sequence[int | np.intp], last: Sequence[int | np.intp]
) -> tuple[Box, int]:
    """Return the least contiguous box that holds two elements, and its start in the flattened tensor."""
    split = next((axis for axis in range(len(shape)) if first[axis] != last[axis]), len(shape))
    ends = (slice(int(a), int(b) + 1) for a, b in zip(first[: split + 1], last, strict=False))
    box = (*ends, *tiles.whole(shape[split + 1 :]))
    return box, sum(part.start * math.prod(shape[axis + 1 :]) for axis, part in enumerate(box))


def sliced(tensor: Tensor, window: Box) -> Tensor:
    """Return `tensor[window]` lazily. Whole rows of a tensor in a file become a range of that file."""
    shape = tiles.shape_of(window)
    if isinstance(tensor, FileTensor) and tensor.dtype.bitwidth >= 8:
        starts, length = tiles.runs(tensor.shape.numpy(), window)
        if len(starts) == 1:
            width = tensor.dtype.bitwidth // 8
            source = tensor.source
            part = source._replace(offset=source.offset + starts[0] * width, length=length * width)
            return FileTensor(_like(tensor, shape), part)

    def compute(box: Box) -> Array:
        moved = (slice(w.start + b.start, w.start + b.stop) for w, b in zip(window, box, strict=True))
        return read(tensor, tuple(moved))

    tile = tuple(max(1, min(pair)) for pair in zip(tile_of(tensor), shape, strict=True))
    result = Sliced(compute, tensor.dtype, shape, [tensor], tile)
    result.window = window
    return result


def taken(tensor: Tensor, indices: Array, axis: int) -> Tensor:
    """Return a recipe for `np.take(tensor, indices, axis)`. A tile reads the whole span of its indices."""
    shape = list(tensor.shape.numpy())
    if len(indices) == shape[axis] and (indices == np.arange(len(indices))).all():
        return tensor
    shape[axis] = len(indices)

    def compute(box: Box) -> Array:
        wanted = indices[box[axis]]
        span = slice(int(wanted.min()), int(wanted.max()) + 1) if len(wanted) else slice(0, 0)
        return np.take(read(tensor, (*box[:axis], span, *box[axis + 1 :])), wanted - span.start, axis)

    return Recipe(compute, tensor.dtype, shape, [tensor], tiles.band(shape))


def concatenated(parts: Sequence[Tensor], axis: int) -> Tensor:
    """Return a recipe for `np.concatenate(parts, axis)`. The axis must not be negative."""
    edges = [0, *itertools.accumulate(part.shape.numpy()[axis] for part in parts)]
    shape = [edges[-1] if at == axis else size for at, size in enumerate(parts[0].shape.numpy())]

    def compute(box: Box) -> Array:
        found = []
        for part, (low, high) in zip(parts, itertools.pairwise(edges), strict=True):
            start, stop = max(box[axis].start, low) - low, min(box[axis].stop, high) - low
            if start < stop:
                found.append(read(part, (*box[:axis], slice(start, stop), *box[axis + 1 :])))
        if not found:
            return np.empty(tiles.shape_of(box), parts[0].dtype.numpy())
        return found[0] if len(found) == 1 else np.concatenate(found, axis)

    joined = Concatenated(compute, parts[0].dtype, shape, parts, max(map(tile_of, parts), key=math.prod))
    joined.axis = axis
    return joined


def unstacked(stack: Tensor) -> list[Tensor]:
    """Return `stack[0]`, `stack[1]` and so on, lazily. Each has only the sources that it reads.

    So tensors that were stacked come back as they were, apart from the casts and transposes since.
    """
    count, *shape = stack.shape.numpy()
    source, permutation = untransposed(stack)
    if source is not stack and permutation[0] == 0:
        return [transposed(part, [axis - 1 for axis in permutation[1:]]) for part in unstacked(source)]
    if uncast(stack) is not stack:
        return [cast(part, stack.dtype) for part in unstacked(uncast(stack))]
    if isinstance(stack, Concatenated):
        columns = list(map(unstacked, stack.sources))
        if stack.axis == 0:
            return list(itertools.chain(*columns))
        return [concatenated(parts, stack.axis - 1) for parts in zip(*columns, strict=True)]
    if count == 1:
        return [reshaped(stack, shape)]
    return [reshaped(sliced(stack, (slice(at, at + 1), *tiles.whole(shape))), shape) for at in range(count)]


def _like(tensor: Tensor, shape: Sequence[int]) -> Tensor:
    return ir.LazyTensor(lambda: tensor, tensor.dtype, ir.Shape(shape))
