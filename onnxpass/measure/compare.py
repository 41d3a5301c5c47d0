"""Comparing a result with its reference element by element, with tolerances by dtype."""

import dataclasses
import math
from collections.abc import Iterator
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
# If a batch's rows differ by less than this share, the tolerance shrinks, down to this factor.
_LEAST_SPREAD = 1e-2
_LEAST_FACTOR = 0.1
# Masks are filled with numbers from here up, which say nothing about the size of the others.
FILL_MAGNITUDE = 9e3
# Large arrays are compared this many elements at a time.
CHUNK = 1 << 18


def default_rtol(dtype: np.dtype[Any]) -> float:
    """Return a tolerance well above what reordering a model's arithmetic causes. It is 0 for integers."""
    return _RTOL.get(dtype.name, _NARROW_FLOAT_RTOL if dtype.name.startswith("float") else 0.0)


def is_float(array: Array) -> bool:
    return default_rtol(array.dtype) > 0


def is_text(array: Array) -> bool:
    return array.dtype.kind in "OSU"


def widened(array: Array) -> Array:
    """Return the elements as a flat float64 array. A complex number becomes two."""
    flat = array.reshape(-1)
    return flat.astype(np.complex128).view(np.float64) if array.dtype.kind == "c" else flat.astype(np.float64)


def chunks(array: Array) -> Iterator[Array]:
    """Yield the elements as flat float64 arrays, each so short that its temporaries cost little memory."""
    flat = array.reshape(-1)
    return (widened(flat[start : start + CHUNK]) for start in range(0, flat.size, CHUNK))


def typical_magnitude(array: Array) -> float:
    """Return the mean magnitude of the elements, leaving out zeros, NaN and the fill of masks.

    If that leaves none, it is the least magnitude above zero, or else 0.
    """
    total = 0.0
    count = 0
    least = math.inf
    for sizes in map(np.abs, chunks(array)):
        moderate = sizes[(sizes > 0) & (sizes < FILL_MAGNITUDE)]
        total += float(moderate.sum())
        count += moderate.size
        if not count:
            least = min(least, float(sizes[sizes > 0].min(initial=math.inf)))
    if count:
        return total / count
    return least if math.isfinite(least) else 0.0


@np.errstate(all="ignore")
def responsiveness(result: object) -> float:
    """Return a factor for the tolerance, which is below 1 if the rows of a batch barely differ.

    The rows had different inputs. A model that damps its inputs damps an early layer's fault as much, and
    also that layer's rounding.
    """
    if not isinstance(result, np.ndarray) or result.ndim == 0 or result.size == 0:
        return 1.0
    columns = result.reshape(len(result), -1)
    rows = widened(columns[:, :: math.ceil(result.size / CHUNK)]).reshape(len(result), -1)
    spread = np.abs(rows - rows[0]).mean() / np.abs(rows).mean()
    return float(np.clip(spread / _LEAST_SPREAD, _LEAST_FACTOR, 1)) if spread > 0 else 1.0


def arrays_in(result: object) -> list[Array]:
    """Return the tensors of a result, which may also be a sequence, a map or an empty optional."""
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
    """Compare two results. `rtol` defaults by dtype, and `atol` to `rtol` times a typical expected element.

    So the default means the same for outputs near 1e-6 as for outputs near 1e6.
    """
    old, new = arrays_in(expected), arrays_in(actual)
    if len(old) != len(new):
        return Comparison(close=False, mismatch=f"{len(old)} tensors became {len(new)}")
    parts = [_compare_arrays(a, b, atol, rtol) for a, b in zip(old, new, strict=True)]
    return max(parts, key=severity, default=Comparison(close=True, identical=True))


def severity(comparison: Comparison) -> tuple[bool, bool, float, bool]:
    """Return a sort key that puts the worst comparison last."""
    is_broken = bool(comparison.mismatch or comparison.nan_mismatches)
    return not comparison.close, is_broken, comparison.max_abs_error or 0.0, not comparison.identical


def rounding_distance(result: Array, working_rtol: float = 0.0) -> float:
    """Return the `distance` up to which two values are the same but for rounding. It is 0 for integers.

    `working_rtol` is the tolerance of the narrowest dtype in which the model computes.
    """
    rtol = default_rtol(result.dtype)
    return max(rtol, working_rtol) if rtol else 0.0


@np.errstate(all="ignore")
def distance(a: Array, b: Array) -> float:
    """Return the largest relative difference between two elements. Only the sizes must match, not shapes."""
    if a.size != b.size:
        return math.inf
    if is_text(a) or is_text(b):
        return 0.0 if np.array_equal(a.reshape(-1), b.reshape(-1)) else math.inf
    if (a.dtype.kind == "c") != (b.dtype.kind == "c"):
        return math.inf
    typical = typical_magnitude(a)
    largest = 0.0
    for old, new in zip(chunks(a), chunks(b), strict=True):
        differs = (old != new) & ~(np.isnan(old) & np.isnan(new))
        errors = np.abs(old - new)[differs] / (np.abs(old[differs]) + typical)
        largest = max(largest, float(np.nan_to_num(errors, nan=math.inf, posinf=math.inf).max(initial=0)))
    return largest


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
    nan_mismatches = 0
    most = most_relative = 0.0
    cosine = _Cosine()
    for old, new in zip(chunks(expected), chunks(actual), strict=True):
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
    """The cosine of two vectors that come in chunks. Each is scaled, so that no square overflows."""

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
        highest = peaks.max(0, initial=0)
        if not highest.all():  # A vector of zeros is similar only to another.
            return float(not highest.any())
        old, new = (peaks / highest).T
        olds, news, products = np.transpose(self._sums)
        return float(np.clip((old * new) @ products / np.sqrt((old**2 @ olds) * (new**2 @ news)), -1, 1))
