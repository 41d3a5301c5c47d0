"""Telling whether a user's function may be given tiles of a weight, by trying it on made-up numbers."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

_MOST_TRIES = 16


def mixes_elements(function: Callable[..., Any], sources: Sequence[ir.TensorProtocol]) -> bool:
    """Whether an element alone gives another result than among others. No weight is read."""
    samples = []
    for source in sources:
        shape = [min(size, 2) for size in source.shape.numpy()]
        samples.append((1 + np.arange(np.prod(shape, dtype=int)) % 7).reshape(shape))
    places = list(itertools.islice(np.ndindex(np.broadcast(*samples).shape), _MOST_TRIES))
    try:
        with np.errstate(all="ignore"):
            samples = [x.astype(source.dtype.numpy()) for x, source in zip(samples, sources, strict=True)]
            whole = np.asarray(function(*(x.copy() for x in samples)), np.float64)
            alone = [np.asarray(function(*(_element(x, at) for x in samples)), np.float64) for at in places]
    except Exception:  # It may not be meant for such numbers. A real fault shows on the real ones.
        return False
    return whole.shape != np.broadcast(*samples).shape or not all(
        np.allclose(result, whole[place], rtol=1e-2, atol=0, equal_nan=True)
        for place, result in zip(places, alone, strict=True)
    )


def _element(sample: np.ndarray, place: Sequence[int]) -> np.ndarray:
    """The element that broadcasts to this place, with all the sample's axes."""
    own = place[len(place) - sample.ndim :]
    index = tuple(min(at, size - 1) for at, size in zip(own, sample.shape, strict=True))
    return np.full([1] * sample.ndim, sample[index], sample.dtype)
