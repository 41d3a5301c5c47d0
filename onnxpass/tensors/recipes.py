"""Recipes: tensors that are computed from other tensors when they are read, one tile at a time.

    weight = cast(transposed(table, (1, 0)), FLOAT16)      # reads nothing
    read(weight, (slice(0, 64), slice(0, 2048)))           # reads table[0:2048, 0:64]

A recipe maps a box of its result to boxes of its sources, so recipes compose, and the writer never holds
more than a tile. One that cannot work on a part has a single tile, which is the whole.
"""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import ClassVar

import numpy as np
import onnx_ir as ir

from onnxpass.tensors import tiles
from onnxpass.tensors.files import FileTensor, SparseTensor, is_in_memory
from onnxpass.tensors.narrowing import to_float16
from onnxpass.tensors.tiles import Array, Box, Shape
from onnxpass.tensors.transposing import contiguous

Tensor = ir.TensorProtocol


class Recipe(ir.LazyTensor):
    """A tensor whose elements in any box `compute` gives.

    Attributes:
        sources: The tensors that it reads.
        tile: The shape of the boxes that it is best read in.
        steps: How many recipes run when it is read.
        job: Shared by the recipes whose tiles come from one computation, which the writer reads in step.
    """

    def __init__(
        self,
        compute: Callable[[Box], Array],
        dtype: ir.DataType,
        shape: Sequence[int],
        sources: Sequence[Tensor],
        tile: Shape | None = None,
        job: "SharedComputation | None" = None,
    ) -> None:
        all_of_it = tiles.whole(shape)
        super().__init__(lambda: ir.Tensor(_dense(compute(all_of_it), dtype), dtype), dtype, ir.Shape(shape))
        self.compute = compute
        self.sources = tuple(sources)
        self.job = job
        self.steps: int = 1 + sum(source.steps for source in sources if isinstance(source, Recipe))
        self.is_divisible = tile is not None and all(map(is_divisible, sources))
        self.tile = tile if tile is not None and self.is_divisible else tuple(max(1, size) for size in shape)


class SharedComputation:
    """A computation whose results feed several recipes. It runs once for a box, if they are read in turn."""

    # The unread results of the last run. All instances share it, so that none holds memory for long.
    _latest: ClassVar[tuple[object, dict[int, Array]]] = (None, {})

    def __init__(self, compute: Callable[[Box], Sequence[Array]]) -> None:
        self._compute = compute

    def result(self, index: int, box: Box) -> Array:
        """Return one result for the box, and keep the others until they are asked for."""
        key, unread = SharedComputation._latest
        if key != (self, box) or index not in unread:
            SharedComputation._latest = None, {}
            unread = dict(enumerate(self._compute(box)))
        array = unread.pop(index)
        SharedComputation._latest = (self, box) if unread else None, unread
        return array


def read(tensor: Tensor, box: Box) -> Array:
    """Return a tensor's elements in a box. The array may be a view, in any memory order; do not change it."""
    if isinstance(tensor, Recipe):
        return np.asarray(tensor.compute(box)).astype(tensor.dtype.numpy(), copy=False)
    if isinstance(tensor, FileTensor) and tensor.dtype.bitwidth >= 8:
        return tensor.read(box)
    return np.asarray(tensor.numpy()[box])


def pieces(tensor: Tensor) -> Iterator[Array]:
    """Yield all the elements, a tile at a time."""
    return (read(tensor, box) for box in tiles.boxes(tensor.shape.numpy(), tile_of(tensor)))


def is_divisible(tensor: Tensor) -> bool:
    """Whether a part of the tensor can be read without computing or decoding the whole."""
    if isinstance(tensor, Recipe):
        return tensor.is_divisible
    if isinstance(tensor, ir.serde.TensorProtoTensor | SparseTensor):  # These are decoded whole on each read.
        return False
    is_ranged = isinstance(tensor, ir.ExternalTensor) and tensor.dtype.bitwidth >= 8
    return is_ranged or is_in_memory(tensor)


def tile_of(tensor: Tensor) -> Shape:
    """Return the shape of the boxes that the tensor is best read in."""
    shape = tensor.shape.numpy()
    if isinstance(tensor, Recipe):
        return tensor.tile
    return tiles.band(shape, None if is_divisible(tensor) else math.prod(shape))


def leaves(tensor: Tensor) -> Iterator[Tensor]:
    """Yield the stored tensors that reading this one reads, through any recipes."""
    if isinstance(tensor, Recipe):
        for source in tensor.sources:
            yield from leaves(source)
    else:
        yield tensor


def computed(
    function: Callable[[], Sequence[Array]],
    results: Sequence[tuple[ir.DataType, Shape]],
    sources: Sequence[Tensor],
) -> list[Recipe]:
    """Return a recipe for each result of a function that needs its sources whole.

    `results` gives the dtype and shape of each.
    """
    job = SharedComputation(lambda _: function())

    def part(index: int, box: Box) -> Array:
        return np.asarray(job.result(index, ())[box])

    return [
        Recipe(functools.partial(part, index), dtype, shape, sources, job=job)
        for index, (dtype, shape) in enumerate(results)
    ]


def elementwise(function: Callable[..., Array], dtype: ir.DataType, *sources: Tensor) -> Recipe:
    """Return a recipe that applies an elementwise function to the sources, with broadcasting."""
    shape = np.broadcast_shapes(*(source.shape.numpy() for source in sources))
    leader = next((source for source in sources if source.shape.numpy() == shape), None)

    def part_of(source: Tensor, box: Box) -> Array:
        sizes = source.shape.numpy()
        own = box[len(box) - len(sizes) :]
        return read(source, tuple(slice(0, 1) if n == 1 else s for n, s in zip(sizes, own, strict=True)))

    def compute(box: Box) -> Array:
        with np.errstate(all="ignore"):
            return function(*(part_of(source, box) for source in sources))

    tile = tiles.band(shape) if leader is None else tile_of(leader)
    return Recipe(compute, dtype, shape, sources, tile, leader.job if isinstance(leader, Recipe) else None)


class _Cast(Recipe):
    def __init__(self, source: Tensor, dtype: ir.DataType) -> None:
        def compute(box: Box) -> Array:
            with np.errstate(all="ignore"):
                array = read(source, box)
                is_halving = dtype == ir.DataType.FLOAT16 and array.dtype == np.float32
                return to_float16(array) if is_halving else array.astype(dtype.numpy())

        job = source.job if isinstance(source, Recipe) else None
        super().__init__(compute, dtype, source.shape.numpy(), [source], tile_of(source), job)


def cast(tensor: Tensor, dtype: ir.DataType) -> Tensor:
    """Return a recipe that converts the tensor as numpy does, or the tensor if it has that dtype."""
    return tensor if tensor.dtype == dtype else _Cast(tensor, dtype)


def uncast(tensor: Tensor) -> Tensor:
    """Return the source of a `cast`, or any other tensor as it is."""
    return tensor.sources[0] if isinstance(tensor, _Cast) else tensor


def _dense(array: Array, dtype: ir.DataType) -> Array:
    with np.errstate(all="ignore"):
        return contiguous(np.asarray(array).astype(dtype.numpy(), copy=False))
