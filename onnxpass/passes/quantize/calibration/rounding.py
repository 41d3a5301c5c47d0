"""Rounding a matrix to suit its layers' inputs, and checking on held-back samples that this helps."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from onnxpass.errors import InputError
from onnxpass.measure.run.spilling import Spill
from onnxpass.passes.quantize.calibration.layers import Layer
from onnxpass.tensors.compensating import Compensator
from onnxpass.tensors.quantizing import Format, Rounded, choose_scales, dequantize, round_to_nearest
from onnxpass.tensors.recipes import read
from onnxpass.tensors.tiles import Array

# Rows are gathered up to this number before they are multiplied, which is slow for a few.
_BATCH_ROWS = 1024
# A matrix is rounded so many weights at a time.
_CHUNK = 1 << 22


class Moments:
    """Sums over the rows of a layer's input.

    Args:
        is_full: Keep the products of all pairs of columns, and not only the squares.
    """

    def __init__(self, columns: int, *, is_full: bool) -> None:
        self.count = 0
        self.sums = np.zeros(columns)
        self.squares = np.zeros(columns)
        self.is_full = is_full
        self._products: Array | None = None
        self._pending: list[Array] = []

    def add(self, rows: Array) -> None:
        self.count += len(rows)
        self.sums += rows.sum(0)
        self.squares += np.einsum("ij,ij->j", rows, rows)
        if self.is_full:
            self._pending.append(rows)
            if sum(map(len, self._pending)) >= _BATCH_ROWS:
                self.products()

    def products(self) -> Array:
        """Return the sum of xᵀx."""
        if self._pending or self._products is None:
            rows = np.concatenate([np.zeros((0, len(self.sums)), np.float32), *self._pending])
            self._pending = []
            product = rows.T @ rows
            self._products = product if self._products is None else np.add(self._products, product, product)
        return self._products

    def variances(self, layer: Layer, errors: Array, rows: slice) -> Array:
        """Return the mean squared error of each result, if these rows of the weights have these errors."""
        if self.is_full:
            sums = np.einsum("ij,ij->i", errors @ self.products(), errors)
        else:
            sums = (np.square(errors) * layer.for_weights(self.squares, rows)).sum(1)
        return np.asarray(np.maximum(sums, 0) / max(self.count, 1))


@dataclasses.dataclass(eq=False)
class Inputs:
    """The moments of what a matrix multiplies, on the samples that calibrate and on those held back."""

    calibrating: Moments
    held_back: Moments

    @classmethod
    def empty(cls, columns: int, *, is_full: bool) -> "Inputs":
        return cls(Moments(columns, is_full=is_full), Moments(columns, is_full=is_full))

    @functools.cached_property
    def compensator(self) -> Compensator | None:
        """None unless both kinds of sample gave rows that are not all zeros."""
        own = self.calibrating
        if not (own.is_full and own.squares.any() and self.held_back.squares.any()):
            return None
        return Compensator(own.products(), own.count)


class Rescaling(NamedTuple):
    """What smoothing multiplies a layer's input and output channels by, and the least scale of each row."""

    inputs: Array | None = None
    outputs: Array | None = None
    least_scales: Array | None = None


class Rounding(NamedTuple):
    """A rounded matrix. The arrays have a number for each row, in the units after smoothing.

    Attributes:
        scales: The scale of the first block.
        variances: The mean squared error that rounding adds to the results.
        norms: The sum of the squared weights.
        shifts: For each layer, what rounding takes from the results' mean.
    """

    rounded: Rounded
    is_compensated: bool
    scales: Array
    variances: Array
    norms: Array
    shifts: Array


def round_matrix(
    layer: Layer,
    form: Format,
    inputs: Inputs,
    rescaling: Rescaling,
    means: Sequence[Array],
    store: Spill[tuple[int, int]],
) -> Rounding:
    """Round a layer's matrix with compensation, except for rows that do no better so than rounded plainly.

    Args:
        means: The mean input row of each layer that has this matrix.
        store: Gets the codes and the scales.

    Raises:
        InputError: A weight is not finite.
    """
    count, depth = layer.matrix.shape
    judge = inputs.held_back if inputs.held_back.count else inputs.calibrating
    partners = _partners(layer) if form.limits_pairs else None
    step = max(1, _CHUNK // depth)
    chunks = []
    is_compensated = False
    for rows in (slice(start, min(start + step, count)) for start in range(0, count, step)):
        weights = _rescaled(layer, rows, rescaling)
        least = None if rescaling.least_scales is None else rescaling.least_scales[rows]
        codes, scales = _to_nearest(weights, form, partners, least)
        errors = weights - dequantize(codes, scales, form)
        variances = judge.variances(layer, errors, rows)
        if inputs.compensator is not None:
            other_scales = inputs.compensator.int4_scales(weights, form) if form.bits == 4 else scales
            other = inputs.compensator.codes(weights, other_scales, form, partners)
            other_errors = weights - dequantize(other, other_scales, form)
            other_variances = judge.variances(layer, other_errors, rows)
            if other_variances.sum() < variances.sum():
                codes, scales, errors, variances = other, other_scales, other_errors, other_variances
                is_compensated = True
        shifts = np.stack([(errors * layer.for_weights(mean, rows)).sum(1) for mean in means], 1)
        chunks.append((codes, scales, variances, np.square(weights).sum(1), shifts))
    codes, scales, variances, norms, shifts = map(np.concatenate, zip(*chunks, strict=True))
    key = len(store)
    store[key, 0] = codes
    store[key, 1] = scales
    rounded = Rounded(
        lambda rows: (store.rows((key, 0), rows), store.rows((key, 1), rows)), (count, depth), form
    )
    return Rounding(rounded, is_compensated, scales[:, 0].copy(), variances, norms, shifts.T)


def _rescaled(layer: Layer, rows: slice, rescaling: Rescaling) -> Array:
    matrix = layer.matrix
    weights = read(matrix.by_rows, (rows, slice(0, matrix.shape[1]))).astype(np.float32, order="C")
    if not np.isfinite(weights).all():
        name = matrix.tensor.name
        raise InputError(f"the weight {name!r} is not finite; leave its module out with quantize{{skip=...}}")
    if rescaling.inputs is not None:
        weights /= layer.for_weights(rescaling.inputs, rows)
    if rescaling.outputs is not None:
        weights *= rescaling.outputs[rows, None]
    return weights


def _to_nearest(
    weights: Array, form: Format, partners: Array | None, least: Array | None
) -> tuple[Array, Array]:
    """Return codes and scales. With partners or least scales, each row has one scale."""
    if partners is None and least is None:
        return round_to_nearest(weights, form)
    peaks = np.abs(weights).max(1)
    if partners is not None:
        peaks = np.maximum(peaks, np.abs(weights + weights[:, partners]).max(1))
    if least is not None:
        peaks = np.maximum(peaks, (127 * least).astype(np.float32))
    scales = choose_scales(-peaks, peaks, form)[:, None]
    return np.rint(weights / scales).clip(-127, 127).astype(np.int8), scales


def _partners(layer: Layer) -> Array | None:
    """Return the column that x86 kernels add to each in 16 bits, or itself if that varies.

    They pair adjacent input channels. Those for depthwise convolutions widen first.
    """
    count, depth = layer.matrix.shape
    window = math.prod(layer.kernel)
    channels = depth // window
    if layer.kernel and channels == 1 and layer.groups == count > 1:
        return None
    columns = np.arange(depth).reshape(channels, window)
    if layer.kernel and channels % 2:
        return columns.ravel()
    return np.ravel(columns[np.minimum(np.arange(channels) ^ 1, channels - 1)])
