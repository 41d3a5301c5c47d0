"""Comparing a result with its reference, with tolerances by type."""

import dataclasses
import math
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import numpy.typing as npt

from onnxpass.measure.report import Comparison

Array = npt.NDArray[Any]

_RTOL = {
    "float64": 1e-9,
    "complex128": 1e-9,
    "float32": 1e-4,
    "complex64": 1e-4,
    "float16": 1e-2,
    "bfloat16": 5e-2,
}
_NARROW_FLOAT_RTOL = 0.25
_LEAST_SPREAD, _LEAST_FACTOR = 1e-2, 0.1
# Masks are filled with numbers from here up, which say nothing about the size of the others.
FILL_MAGNITUDE = 9e3
STRETCH = 1 << 18


def default_rtol(dtype: np.dtype[Any]) -> float:
    """Well above what reordering a model's arithmetic does at this precision. Zero for integers."""
    return _RTOL.get(dtype.name, _NARROW_FLOAT_RTOL if dtype.name.startswith("float") else 0.0)


def is_float(array: Array) -> bool:
    return default_rtol(array.dtype) > 0


def is_text(array: Array) -> bool:
    return array.dtype.kind in "OSU"


def widened(array: Array) -> Array:
    """The numbers in a row of float64."""
    flat = array.reshape(-1)
    return flat.astype(np.complex128).view(np.float64) if array.dtype.kind == "c" else flat.astype(np.float64)


def stretches(array: Array) -> Iterator[Array]:
    """Yield the numbers in rows of float64, each short enough that its temporaries cost no memory."""
    flat = array.reshape(-1)
    return (widened(flat[start : start + STRETCH]) for start in range(0, flat.size, STRETCH))


def typical_magnitude(array: Array) -> float:
    """Return the mean size of the elements, less zeros, NaN and the fill of masks."""
    total, count, least = 0.0, 0, math.inf
    for sizes in map(np.abs, stretches(array)):
        moderate = sizes[(sizes > 0) & (sizes < FILL_MAGNITUDE)]
        total, count = total + float(moderate.sum()), count + moderate.size
        least = least if count else min(least, float(sizes[sizes > 0].min(initial=math.inf)))
    return total / count if count else least if math.isfinite(least) else 0.0


@np.errstate(all="ignore")
def responsiveness(result: object) -> float:
    """A factor for the tolerance: below 1 if the rows of a batch, which have other inputs, barely differ.

    A model that damps its inputs damps an early layer's fault as much, and also that layer's rounding.
    """
    if not isinstance(result, np.ndarray) or result.ndim == 0 or result.size == 0:
        return 1.0
    columns = result.reshape(len(result), -1)
    rows = widened(columns[:, :: -(-result.size // STRETCH)]).reshape(len(result), -1)
    spread = np.abs(rows - rows[0]).mean() / np.abs(rows).mean()
    return float(np.clip(spread / _LEAST_SPREAD, _LEAST_FACTOR, 1)) if spread > 0 else 1.0


def arrays_in(result: object) -> list[Array]:
    """The tensors of a result, which may also be a sequence, a map or an empty optional."""
    if result is None:
        return []
    if isinstance(result, list):
        return [array for item in result for array in arrays_in(item)]
    if isinstance(result, dict):
        return [np.array(list(result)), np.array(list(result.values()), np.float32)]
    return [np.asarray(result)]


def compare(
    expected: object, actual: object, *, atol: float | None = None, rtol: float | None = None
) -> Comparison:
    """Compare two results. `rtol` defaults by type, and `atol` to `rtol` times a typical expected element.

    So the default means the same for outputs near 1e-6 as for outputs near 1e6.
    """
    old, new = arrays_in(expected), arrays_in(actual)
    if len(old) != len(new):
        return Comparison(close=False, mismatch=f"{len(old)} tensors became {len(new)}")
    parts = [_compare_arrays(a, b, atol, rtol) for a, b in zip(old, new, strict=True)]
    return worst(parts) if parts else Comparison(close=True, identical=True)


def severity(comparison: Comparison) -> tuple[bool, bool, float, bool]:
    is_broken = bool(comparison.mismatch or comparison.nan_mismatches)
    return not comparison.close, is_broken, comparison.max_abs_error or 0.0, not comparison.identical


def worst(comparisons: Iterable[Comparison]) -> Comparison:
    return max(comparisons, key=severity)


def _compare_arrays(expected: Array, actual: Array, atol: float | None, rtol: float | None) -> Comparison:
    if expected.shape != actual.shape:
        return Comparison(close=False, mismatch=f"shape {list(expected.shape)} became {list(actual.shape)}")
    if is_text(expected) and is_text(actual):
        changed = int(np.count_nonzero(expected != actual))
        mismatch = f"{changed} of {expected.size} strings differ" if changed else None
        return Comparison(close=not changed, identical=not changed, mismatch=mismatch)
    if expected.dtype != actual.dtype:
        is_numeric = not (is_text(expected) or is_text(actual))
        errors = _compare_numbers(expected, actual, atol, rtol) if is_numeric else Comparison(close=False)
        mismatch = f"type {expected.dtype} became {actual.dtype}"
        return dataclasses.replace(errors, close=False, identical=False, mismatch=mismatch)
    return _compare_numbers(expected, actual, atol, rtol)


@np.errstate(all="ignore")
def _compare_numbers(expected: Array, actual: Array, atol: float | None, rtol: float | None) -> Comparison:
    rtol = default_rtol(expected.dtype) if rtol is None else rtol
    atol = rtol * (typical_magnitude(expected) or rtol) if atol is None else atol
    is_exact = not is_float(expected) and not is_float(actual)
    differs = bool(is_exact and np.any(expected != actual))  # float64 cannot tell large integers apart.
    close = not differs or atol >= 1 or rtol > 0
    nan_mismatches, most, most_relative, cosine = 0, 0.0, 0.0, _Cosine()
    for old, new in zip(stretches(expected), stretches(actual), strict=True):
        finite = np.isfinite(old) & np.isfinite(new)
        nan_mismatches += int(np.count_nonzero(~finite & (old != new) & ~(np.isnan(old) & np.isnan(new))))
        old, new = old[finite], new[finite]
        errors = np.abs(old - new)
        close = close and bool(np.all(errors <= atol + rtol * np.abs(old)))
        most = max(most, float(errors.max(initial=0)))
        most_relative = max(most_relative, float((errors / np.abs(old))[old != 0].max(initial=0)))
        cosine.add(old, new)
    return Comparison(
        close=close and not nan_mismatches,
        identical=not most and not differs and expected.tobytes() == actual.tobytes(),
        max_abs_error=max(most, float(differs)),
        max_rel_error=most_relative,
        cosine_similarity=cosine.result(),
        nan_mismatches=nan_mismatches,
        atol=atol,
        rtol=rtol,
    )


class _Cosine:
    """The cosine of two vectors that come in stretches. Each is scaled, so that no square overflows."""

    def __init__(self) -> None:
        self._peaks: list[tuple[float, float]] = []
        self._sums: list[tuple[float, float, float]] = []

    def add(self, old: Array, new: Array) -> None:
        peaks = float(np.abs(old).max(initial=0)), float(np.abs(new).max(initial=0))
        old, new = old / (peaks[0] or 1), new / (peaks[1] or 1)
        self._peaks.append(peaks)
        self._sums.append((float(old @ old), float(new @ new), float(old @ new)))

    def result(self) -> float:
        peaks = np.reshape(self._peaks, (-1, 2))
        if not (highest := peaks.max(0, initial=0)).all():
            return float(not highest.any())
        (old, new), (olds, news, products) = (peaks / highest).T, np.transpose(self._sums)
        return float(np.clip((old * new) @ products / np.sqrt((old**2 @ olds) * (new**2 @ news)), -1, 1))
