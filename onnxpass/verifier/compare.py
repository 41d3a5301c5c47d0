"""Comparing a result with its reference, with tolerances by type."""

import dataclasses
from collections.abc import Iterable
from typing import Any

import numpy as np
import numpy.typing as npt

from onnxpass.verifier.report import Comparison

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


def typical_magnitude(numbers: Array) -> float:
    """The mean size of the elements, less zeros, NaN and the fill of masks."""
    sizes = np.abs(numbers)
    moderate = sizes[(sizes > 0) & (sizes < FILL_MAGNITUDE)]
    if moderate.size:
        return float(moderate.mean())
    large = sizes[(sizes > 0) & np.isfinite(sizes)]
    return float(large.min()) if large.size else 0.0


@np.errstate(all="ignore")
def responsiveness(result: object) -> float:
    """A factor for the tolerance: below 1 if the rows of a batch, which have other inputs, barely differ.

    A model that damps its inputs damps an early layer's fault as much, and also that layer's rounding.
    """
    if not isinstance(result, np.ndarray) or result.ndim == 0 or result.size == 0:
        return 1.0
    rows = widened(result).reshape(len(result), -1)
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
    old, new = widened(expected), widened(actual)
    finite = np.isfinite(old) & np.isfinite(new)
    nan_mismatches = int(np.count_nonzero(~finite & (old != new) & ~(np.isnan(old) & np.isnan(new))))
    old, new = old[finite], new[finite]
    errors = np.abs(old - new)
    if not is_float(expected) and not is_float(actual):  # float64 cannot tell large integers apart.
        errors = np.maximum(errors, (expected != actual).reshape(-1))
    rtol = default_rtol(expected.dtype) if rtol is None else rtol
    if atol is None:
        atol = rtol * (typical_magnitude(old) or rtol)
    return Comparison(
        close=not nan_mismatches and bool(np.all(errors <= atol + rtol * np.abs(old))),
        identical=expected.tobytes() == actual.tobytes(),
        max_abs_error=float(errors.max(initial=0)),
        max_rel_error=float((errors / np.abs(old))[old != 0].max(initial=0)),
        cosine_similarity=_cosine(old, new),
        nan_mismatches=nan_mismatches,
        atol=atol,
        rtol=rtol,
    )


def _cosine(old: Array, new: Array) -> float:
    if not (old.any() and new.any()):
        return float(old.any() == new.any())
    old, new = old / np.abs(old).max(), new / np.abs(new).max()  # So that no square overflows.
    return float(np.clip(old @ new / np.sqrt((old @ old) * (new @ new)), -1, 1))
