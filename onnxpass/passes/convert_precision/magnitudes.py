"""The limits of the half-precision dtypes, and the extremes of tensors to compare with them."""

import math
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from onnxpass.tensors import recipes
from onnxpass.tensors.layouts import original
from onnxpass.tensors.quantizing import Scales
from onnxpass.tensors.recipes import Tensor


class HalfLimits(NamedTuple):
    """The magnitudes that a half-precision dtype holds.

    Attributes:
        least_normal: Zero for bfloat16, which underflows only where float32 does.
        fill: What a mask's fill is clipped to. Three such masks and a score have a finite sum.
    """

    least_normal: float
    last_exact_integer: int
    largest: float
    fill: float


LIMITS = {
    ir.DataType.FLOAT16: HalfLimits(2.0**-14, 2048, 65504.0, 20000.0),
    ir.DataType.BFLOAT16: HalfLimits(0.0, 256, 3.38e38, 1e38),
}


class Extremes(NamedTuple):
    """The least and the greatest finite element. Without any, `low` is above `high`."""

    low: float = math.inf
    high: float = -math.inf

    @classmethod
    def of(cls, array: np.ndarray) -> "Extremes":
        numbers = array if array.dtype in (np.float32, np.float64) else array.astype(np.float32)
        ends = numbers.min(initial=np.inf), numbers.max(initial=-np.inf)
        if not np.isfinite(ends).all():
            numbers = numbers[np.isfinite(numbers)]
            ends = numbers.min(initial=np.inf), numbers.max(initial=-np.inf)
        return cls(*map(float, ends))

    @property
    def peak(self) -> float:
        """The largest magnitude."""
        return max(-self.low, self.high, 0.0)


class Scanner:
    """Finds the extremes of tensors, and reads each weight at most once."""

    def __init__(self) -> None:
        self._found: dict[Tensor, Extremes] = {}

    def extremes(self, tensor: Tensor) -> Extremes:
        """Return the extremes of the tensor's `source_of`."""
        source = source_of(tensor)
        if source not in self._found:
            lows, highs = zip(Extremes(), *map(Extremes.of, recipes.pieces(source)), strict=True)
            self._found[source] = Extremes(min(lows), max(highs))
        return self._found[source]


def source_of(tensor: Tensor) -> Tensor:
    """Return the tensor before transposes and casts. For lazy scales, it is the matrix being quantized."""
    return original(tensor.sources[0] if isinstance(tensor, Scales) else tensor)[0]
