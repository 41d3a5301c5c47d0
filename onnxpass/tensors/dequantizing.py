"""Weights that a checkpoint has quantized: floats to every pass, which still know their codes and scales.

    weight = Dequantized(Quantized(UINT4, codes, scales, zeros, groups))
    quantized_behind(cast(transposed(weight, (1, 0)), FLOAT16))      # the same codes, transposed

So a model is loaded, captured and fused like any other, and its weights are packed again at the end.
"""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from onnxpass.tensors import layouts
from onnxpass.tensors.recipes import Recipe, Tensor, elementwise, read, tile_of, uncast
from onnxpass.tensors.tiles import Array, Box


class Quantized(NamedTuple):
    """A tensor whose elements are `(code - zero) * scale`.

    Attributes:
        element: The codes' dtype: UINT4, UINT8, or a float of 4 or 8 bits.
        codes: A byte for each element, which holds the bits of its code.
        scales: In float32, with as many axes as the codes.
        zeros: Bytes, in the scales' shape. None means `middle`.
        groups: For each axis, the index of the scale at each position.
    """

    element: ir.DataType
    codes: Tensor
    scales: Tensor
    zeros: Tensor | None
    groups: tuple[Array, ...]

    @property
    def middle(self) -> int:
        """The code that stands for zero, if the quantization is symmetric."""
        return 0 if self.element.is_floating_point() else 1 << self.element.bitwidth - 1

    def regrouped(self, axis: int, size: int) -> "Quantized":
        """Return the same numbers with a scale for each block of `size` along the axis.

        No block may cross the edge of a group; see `block_size`.
        """
        firsts = self.groups[axis][::size]
        zeros = None if self.zeros is None else layouts.taken(self.zeros, firsts, axis)
        scales = layouts.taken(self.scales, firsts, axis)
        return self._replace(scales=scales, zeros=zeros)._grouped(axis, blocks(len(self.groups[axis]), size))

    def block_size(self, axis: int) -> int:
        """Return the size of the largest equal blocks along the axis that each lie within one group."""
        groups = self.groups[axis]
        return int(np.gcd.reduce(np.flatnonzero(np.diff(groups)) + 1)) or len(groups)

    def order(self, axis: int) -> Array | None:
        """Return the permutation that makes each group of the axis contiguous, or None if they are."""
        groups = self.groups[axis]
        return None if (np.diff(groups) >= 0).all() else np.argsort(groups, kind="stable")

    def reordered(self, axis: int, order: Array) -> "Quantized":
        codes = layouts.taken(self.codes, order, axis)
        return self._replace(codes=codes)._grouped(axis, self.groups[axis][order])

    def _grouped(self, axis: int, groups: Array) -> "Quantized":
        return self._replace(groups=(*self.groups[:axis], groups, *self.groups[axis + 1 :]))


@functools.lru_cache(maxsize=256)  # Thousands of experts then share a few arrays.
def blocks(length: int, size: int) -> Array:
    """Return the groups of an axis that is cut into blocks of this size."""
    groups = np.arange(length) // size
    groups.flags.writeable = False
    return groups


def code_values(element: ir.DataType) -> Array:
    """Return the number that each code of a narrow float dtype stands for."""
    return np.arange(1 << element.bitwidth, dtype=np.uint8).view(element.numpy()).astype(np.float32)


class Dequantized(Recipe):
    """The numbers that a `Quantized` stands for, in float32."""

    def __init__(self, quantized: Quantized) -> None:
        self.quantized = quantized
        codes, zeros = quantized.codes, quantized.zeros
        sources = [codes, quantized.scales, *([] if zeros is None else [zeros])]
        super().__init__(self._compute, ir.DataType.FLOAT, codes.shape.numpy(), sources, tile_of(codes))

    def _compute(self, box: Box) -> Array:
        quantized = self.quantized
        codes = read(quantized.codes, box)
        if quantized.element.is_floating_point():
            numbers: Array = code_values(quantized.element)[codes]
        else:
            numbers = codes.astype(np.float32)
            numbers -= quantized.middle if quantized.zeros is None else self._spread(quantized.zeros, box)
        numbers *= self._spread(quantized.scales, box)
        return numbers

    def _spread(self, tensor: Tensor, box: Box) -> Array:
        """Return the scale or zero point of each element in the box."""
        for axis, groups in enumerate(self.quantized.groups):
            tensor = layouts.taken(tensor, groups, axis)
        return read(tensor, box)


def has_dequantized(tensor: Tensor) -> bool:
    """Whether the tensor is computed from a quantized weight, in any way."""
    return isinstance(tensor, Dequantized) or any(map(has_dequantized, getattr(tensor, "sources", ())))


def has_integers(tensor: Tensor, bits: int) -> bool:
    """Whether the tensor's codes are known, and are integers of at most so many bits."""
    quantized = quantized_behind(tensor)
    return quantized is not None and quantized.element.is_integer() and quantized.element.bitwidth <= bits


def keeps_codes(joined: Tensor, parts: Sequence[Tensor]) -> bool:
    """Whether a tensor that is made of these parts still has the codes of any that are quantized."""
    return quantized_behind(joined) is not None or not any(map(quantized_behind, parts))


def quantized_behind(tensor: Tensor) -> Quantized | None:
    """Return the codes and scales of a tensor that is only moved or cast from quantized ones, else None."""
    if isinstance(tensor, Dequantized):
        return tensor.quantized
    source, permutation = layouts.untransposed(tensor)
    is_moved = isinstance(tensor, layouts.Sliced | layouts.Reshaped | layouts.Concatenated)
    if not isinstance(tensor, Recipe) or not (is_moved or uncast(source) is not tensor):
        return None
    parts = [part for part in map(quantized_behind, tensor.sources) if part is not None]
    if len(parts) < len(tensor.sources) or not tensor.dtype.is_floating_point():
        return None
    if isinstance(tensor, layouts.Sliced):
        groups = tuple(own[window] for own, window in zip(parts[0].groups, tensor.window, strict=True))
        return parts[0]._replace(codes=layouts.sliced(parts[0].codes, tensor.window), groups=groups)
    if isinstance(tensor, layouts.Reshaped):
        return _reshaped(parts[0], tensor.shape.numpy())
    if isinstance(tensor, layouts.Concatenated):
        return _concatenated(parts, tensor.axis)
    return _transposed(parts[0], permutation)


def _transposed(quantized: Quantized, permutation: Sequence[int]) -> Quantized:
    element, codes, scales, zeros, groups = quantized
    return Quantized(
        element,
        layouts.transposed(codes, permutation),
        layouts.transposed(scales, permutation),
        None if zeros is None else layouts.transposed(zeros, permutation),
        tuple(groups[axis] for axis in permutation),
    )


def _reshaped(quantized: Quantized, shape: Sequence[int]) -> Quantized:
    """An axis that stays whole keeps its groups. Along any other, each position gets a scale of its own."""
    old = quantized.codes.shape.numpy()
    new_axes = {(size, math.prod(shape[axis + 1 :])): axis for axis, size in enumerate(shape) if size > 1}
    groups = [blocks(size, 1) for size in shape]
    counts = list(shape)
    for axis, size in enumerate(old):
        kept = new_axes.get((size, math.prod(old[axis + 1 :])))
        if kept is None:
            quantized = quantized.regrouped(axis, 1)
        else:
            groups[kept] = quantized.groups[axis]
            counts[kept] = quantized.scales.shape.numpy()[axis]
    element, codes, scales, zeros, _ = quantized
    return Quantized(
        element,
        layouts.reshaped(codes, shape),
        layouts.reshaped(scales, counts),
        None if zeros is None else layouts.reshaped(zeros, counts),
        tuple(groups),
    )


def _concatenated(parts: Sequence[Quantized], axis: int) -> Quantized | None:
    """Join tensors whose codes have one dtype, and whose groups agree along the other axes."""
    first = parts[0]
    for part, other in itertools.product(parts, set(range(len(first.groups))) - {axis}):
        is_alike = np.array_equal(part.groups[other], first.groups[other])
        if not is_alike or part.scales.shape[other] != first.scales.shape[other]:
            return None
    if any(part.element != first.element for part in parts):
        return None
    starts = itertools.accumulate((part.scales.shape.numpy()[axis] for part in parts), initial=0)
    groups = np.concatenate([part.groups[axis] + start for part, start in zip(parts, starts, strict=False)])
    is_symmetric = all(part.zeros is None for part in parts)
    return Quantized(
        first.element,
        layouts.concatenated([part.codes for part in parts], axis),
        layouts.concatenated([part.scales for part in parts], axis),
        None if is_symmetric else layouts.concatenated([zeros_of(part) for part in parts], axis),
        (*first.groups[:axis], groups, *first.groups[axis + 1 :]),
    )


def zeros_of(quantized: Quantized) -> Tensor:
    """Return the zero points, also of a symmetric quantization."""
    if quantized.zeros is not None:
        return quantized.zeros
    fill = functools.partial(np.full_like, fill_value=quantized.middle, dtype=np.uint8)
    return elementwise(fill, ir.DataType.UINT8, quantized.scales)
