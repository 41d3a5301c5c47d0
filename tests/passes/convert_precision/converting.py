"""What the tests of `convert-precision` share."""

import numpy as np

from tests.passes.lossy import apply_within, build, floats, in_reference, types_of

HALF = "convert-precision{float16}"
UNARY = "(float[N,64] x) => (float[N,64] y)"
F, LOWEST = np.float32, np.finfo(np.float32).min
ROWS = floats(3, 64) * F([[1], [1], [0]])
KEEP = np.arange(64) < np.array([[64], [9], [0]])


def survives(model, feeds, text=HALF, limit=0.01):
    return apply_within(limit, text, model, feeds, judge=in_reference)["convert-precision"]


def scaled_down(body, feeds, **weights):
    """Convert a model of `x` and further inputs, and hold it to float32's result."""
    kinds = {"float32": "float", "int64": "int64", "bool": "bool"}
    ports = ", ".join(f"{kinds[a.dtype.name]}{list(a.shape)} {name}" for name, a in feeds.items())
    model = build(f"({ports}) => (float[?,?] y)".replace("[] ", " "), body, **weights)
    return survives(model, feeds), types_of(model)


HALF_FAINT = np.where(np.arange(64) % 2, 1e-9, 1).astype(F)
COUNTS = np.int64([[3], [70001], [2049]])
