"""Choosing the scale and the zero point of an activation, by the error that they would cause."""

import dataclasses
import functools
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from onnxpass.tensors.quantizing import LARGEST_FLOAT8
from onnxpass.tensors.tiles import Array

_BINS = 2048
# Each end of a range is tried at these shares of the extreme.
_SHARES = np.geomspace(1, 1 / 16, 48)
# float8 loses no digits to headroom, which saves unseen peaks from being cut off.
_FLOAT8_HEADROOM = 2
_FLOAT8_ERROR = 2.0**-10
# An activation that stays below this was dead on all samples, and gets a range up to 1.
_LEAST_PEAK = 1e-30
# A channel may pass its peak by this share of the distance from a usual sample's peak.
_GROWTH = 1.0
# A peak is rare if it is so many times the usual one. Any channel may reach a multiple of the high rare ones.
_RARE = 3
_RARE_QUANTILE = 0.99
_RARE_GROWTH = 1.5
# The histogram counts so many values at each channel's reach, but at most this share of those seen.
_VALUES_AT_REACH = 8
_SHARE_AT_REACH = 0.02


class Quantizer(NamedTuple):
    """How one activation is quantized in one call.

    Attributes:
        variance: The mean squared error that it adds, in the units of the smoothed activation.
        factors: What a Mul has to multiply the last axis by first.
    """

    scale: float
    zero_point: int
    variance: float
    factors: Array


@dataclasses.dataclass
class Extent:
    """How far each channel of an activation reaches on the samples. Its range always holds zero.

    Attributes:
        extremes: The least and the greatest value, as [2, channels].
        typical: The sums over the samples of each one's own extremes.
        squares: The sums of the squares, of `count` values each.
        is_bounded: The op that produces it allows no greater values.
    """

    extremes: Array
    typical: Array
    squares: Array
    count: int
    samples: int = 1
    is_bounded: bool = False

    @classmethod
    def of(cls, data: Array, axis: int, *, is_bounded: bool) -> "Extent":
        others = tuple(at for at in range(data.ndim) if at != axis % data.ndim)
        wide = data.astype(np.float32, copy=False)
        extremes = np.array([wide.min(others, initial=0), wide.max(others, initial=0)], np.float64)
        squares = np.square(wide).sum(others).astype(np.float64)
        return cls(extremes, extremes, squares, data.size // max(data.shape[axis], 1), 1, is_bounded)

    def joined(self, other: "Extent") -> "Extent":
        low, high = np.stack([self.extremes, other.extremes], 1)
        return Extent(
            np.array([low.min(0), high.max(0)]),
            self.typical + other.typical,
            self.squares + other.squares,
            self.count + other.count,
            self.samples + other.samples,
            self.is_bounded,
        )

    @functools.cached_property
    def reach(self) -> Array:
        """The extremes to expect of other samples.

        A channel whose peak varies between samples will go further still. And if some channels fire only on
        rare features, any other may do so as strongly. Cutting that off costs a CNN more than all rounding.
        """
        if self.is_bounded:
            return self.extremes
        peaks = np.abs(self.extremes)
        usual = np.abs(self.typical) / self.samples
        rare = np.quantile(np.where(peaks > _RARE * usual, peaks, 0), _RARE_QUANTILE, 1, keepdims=True)
        return np.asarray(np.maximum(peaks + _GROWTH * (peaks - usual), _RARE_GROWTH * rare) * [[-1], [1]])

    @property
    def is_zero(self) -> bool:
        return bool(np.abs(self.extremes).max(initial=0) < _LEAST_PEAK)

    @property
    def mean_squares(self) -> Array:
        return self.squares / max(self.count, 1)


def step_of(low: float, high: float, dtype: ir.DataType) -> float:
    """Return the distance between two codes of an integer dtype that covers this range."""
    return (high - low) / 255 if dtype == ir.DataType.UINT8 else max(high, -low) / 127


class Histogram:
    """The distribution of a smoothed activation, in which each channel counts by its importance.

    Args:
        factors: What each channel is multiplied by.
        importance: How much a unit of squared error in each channel, before that, costs its consumers.
    """

    def __init__(self, extent: Extent, axis: int, factors: Array, importance: Array) -> None:
        reach = extent.reach * factors
        self._low = float(reach.min(initial=0))
        self._high = float(reach.max(initial=0))
        if max(self._high, -self._low) < _LEAST_PEAK:
            self._low = 0.0
            self._high = 1.0
        self._axis = axis
        self._to_multiply = factors if axis == -1 else np.ones(1)  # Convolutions take their factors over.
        self._mean_square = float((extent.mean_squares * factors**2).mean())
        self._width = (self._high - self._low) / _BINS
        self._first = round(self._low / self._width) - 1
        self._to_bins = (factors / self._width).astype(np.float32)
        self._weights = importance / factors**2
        self._counts = np.zeros(_BINS + 4)
        expected = self._weights * min(_VALUES_AT_REACH, _SHARE_AT_REACH * extent.count)
        bins = np.rint(reach / self._width).astype(np.intp) - self._first
        self._expected = np.bincount(bins.ravel(), np.tile(expected, 2), len(self._counts))

    def add(self, data: Array) -> None:
        shape = [-1 if at == self._axis % data.ndim else 1 for at in range(data.ndim)]
        bins = (data * self._to_bins.reshape(shape) + np.float32(0.5 - self._first)).astype(np.intp)
        weights = np.broadcast_to(self._weights.reshape(shape), data.shape)
        self._counts += np.bincount(bins.ravel(), weights.ravel(), len(self._counts))

    def quantizer(self, dtype: ir.DataType) -> Quantizer:
        """Return the quantizer of least error. If nothing was added, it covers the whole extent."""
        if dtype.is_floating_point():
            scale = max(self._high, -self._low) * _FLOAT8_HEADROOM / LARGEST_FLOAT8
            return Quantizer(scale, 0, self._mean_square * _FLOAT8_ERROR, self._to_multiply)
        low, high = self._best_range(dtype)
        step = step_of(low, high, dtype)
        variance = self._error(low, high, dtype) / self._counts.sum() if self._counts.any() else step**2 / 12
        zero_point = round(-low / step) if dtype == ir.DataType.UINT8 else 0
        return Quantizer(step, zero_point, variance, self._to_multiply)

    def _best_range(self, dtype: ir.DataType) -> tuple[float, float]:
        if not self._counts[np.arange(len(self._counts)) != -self._first].any():
            return self._low, self._high
        if dtype != ir.DataType.UINT8:
            peak = min(max(self._high, -self._low) * _SHARES, key=lambda end: self._error(-end, end, dtype))
            return -peak, peak
        low = self._low
        for _ in range(2):
            high = min(self._high * _SHARES, key=lambda end: self._error(low, end, dtype))
            low = min(self._low * _SHARES, key=lambda end: self._error(end, high, dtype))
        return low, high

    def _error(self, low: float, high: float, dtype: ir.DataType) -> float:
        """Return the weighted sum of squared errors: of cutting off, and of rounding, at worst to zero."""
        centres = (np.arange(len(self._counts)) + self._first) * self._width
        rounding = np.minimum(step_of(low, high, dtype) ** 2 / 12, centres**2)
        return float((self._counts + self._expected) @ (rounding + (centres - centres.clip(low, high)) ** 2))
