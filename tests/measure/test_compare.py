import ml_dtypes
import numpy as np
import pytest

from onnxpass.measure.compare import compare


def floats(*numbers):
    return np.array(numbers, np.float32)


def test_errors_are_measured():
    result = compare(floats(3, 0, 4), floats(4, 0, 3))
    assert (result.close, result.identical) == (False, False)
    assert result.max_abs_error == 1
    assert result.max_rel_error == pytest.approx(1 / 3)
    assert result.cosine_similarity == pytest.approx(24 / 25)


@pytest.mark.parametrize("scale", [1e-9, 1, 1e3, 1e9])
def test_the_default_tolerance_follows_the_scale_of_the_output(scale):
    expected = floats(1, -2, 0) * np.float32(scale)
    assert compare(expected, expected + np.float32(1e-5 * scale)).close
    assert not compare(expected, expected + np.float32(1e-2 * scale)).close


@pytest.mark.parametrize(
    ("dtype", "within", "beyond"),
    [
        (np.float64, 1e-10, 1e-7),
        (np.float32, 1e-5, 1e-3),
        (np.float16, 5e-3, 0.1),
        (ml_dtypes.bfloat16, 0.03, 0.3),
    ],
)
def test_tolerances_follow_the_type(dtype, within, beyond):
    assert compare(np.array([1], dtype), np.array([1 + within], dtype)).close
    assert not compare(np.array([1], dtype), np.array([1 + beyond], dtype)).close


def test_the_fill_of_a_mask_does_not_loosen_the_tolerance():
    assert not compare(floats(1, -3e38), floats(2, -3e38)).close


def test_given_tolerances_win():
    assert compare(floats(1), floats(1.4), atol=0.5, rtol=0).close
    assert not compare(floats(1), floats(1.000001), atol=0, rtol=0).close


def test_nan_and_infinity_must_be_in_the_same_places():
    assert compare(floats(np.nan, np.inf, 1), floats(np.nan, np.inf, 1)).close
    result = compare(floats(np.nan, np.inf, 1, 1), floats(0, -np.inf, np.nan, 1))
    assert (result.close, result.nan_mismatches, result.max_abs_error) == (False, 3, 0)


def test_integers_are_exact_even_beyond_float64():
    assert not compare(np.array([2**62]), np.array([2**62 + 1])).close


def test_negative_zero_is_close_but_not_identical():
    result = compare(floats(0), floats(-0.0))
    assert (result.close, result.identical) == (True, False)


@pytest.mark.parametrize(
    ("expected", "actual", "mismatch"),
    [
        (floats(1, 1), floats(1), "shape [2] became [1]"),
        (floats(1), np.ones(1), "type float32 became float64"),
        (np.array(["a", "b"], object), np.array(["a", "c"], object), "1 of 2 strings differ"),
        ([floats(1), floats(2)], [floats(1)], "2 tensors became 1"),
    ],
)
def test_other_mismatches_are_put_in_words(expected, actual, mismatch):
    result = compare(expected, actual)
    assert (result.close, result.mismatch) == (False, mismatch)
