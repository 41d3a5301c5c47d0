"""Generating the elements of an input from a seed."""

import enum
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxpass.measure.compare import Array, is_float
from onnxpass.measure.inputs.axis_roles import AxisRole
from onnxpass.measure.inputs.sizes import SizePlan
from onnxpass.measure.inputs.usage import InputKind, Usage

_WORDS = np.array(["one", "two words", "Three", "and four more words", "5"], object)


class Style(enum.Enum):
    """What to fill inputs with. The tamer styles are for models that fail, or give NaN, on the first."""

    VARIED = enum.auto()
    POSITIVE = enum.auto()
    ZERO_INTEGERS = enum.auto()


def make_array(
    usage: Usage, shape: tuple[int, ...], plan: SizePlan, style: Style, rng: np.random.Generator
) -> Array:
    """Return an array of this shape whose elements suit what the model does with the input."""
    return np.asarray(_values(usage, shape, plan, style, rng)).astype(usage.dtype.numpy())


def _values(
    usage: Usage, shape: tuple[int, ...], plan: SizePlan, style: Style, rng: np.random.Generator
) -> Any:
    if usage.dtype == ir.DataType.STRING:
        return rng.choice(_WORDS, shape)
    if not usage.dtype.is_floating_point() and usage.dtype.numpy().kind != "c":
        return np.zeros(shape) if style is Style.ZERO_INTEGERS else _integers(usage, shape, plan, style, rng)
    if usage.kind is InputKind.MASK:
        return np.full(shape, len(shape) == 2)  # With more axes it is added to the scores.
    is_signed = style is Style.VARIED and usage.kind is not InputKind.FACTOR
    return rng.standard_normal(shape, np.float32) if is_signed else rng.uniform(0.5, 1, shape)


def _integers(
    usage: Usage, shape: tuple[int, ...], plan: SizePlan, style: Style, rng: np.random.Generator
) -> Any:
    past = plan.sizes[AxisRole.PAST]
    if usage.kind is InputKind.POSITIONS:
        positions = (past + np.arange(shape[-1] if shape else 1)) % (usage.rows or 2**31)
        return np.broadcast_to(positions, shape or (1,)).reshape(shape)
    lengths = {
        InputKind.LENGTHS: plan.sizes[AxisRole.LENGTH],
        InputKind.KEPT_LOGITS: 0,  # That keeps all.
        InputKind.PAST_LENGTH: past,
        InputKind.TOTAL_LENGTH: plan.total,
        InputKind.LAST_POSITION: plan.total - 1,
    }
    if usage.kind in lengths:
        return np.full(shape, lengths[usage.kind])
    if usage.kind is InputKind.MASK or style is Style.POSITIVE or is_flag(usage):
        return np.ones(shape)
    return rng.integers(*_integer_range(usage), shape)


def _integer_range(usage: Usage) -> tuple[int, int]:
    """Return the bounds of random integers: a table's rows, booleans, pixels, or else small numbers."""
    if usage.rows or usage.dtype == ir.DataType.BOOL:
        return 0, usage.rows or 2
    return (0, 256) if usage.dtype == ir.DataType.UINT8 else (1, 8)


def is_flag(usage: Usage) -> bool:
    """Whether the input is a single boolean."""
    return usage.dtype == ir.DataType.BOOL and usage.port.shape in ((), (1,))


def padded(mask: Array) -> Array:
    """Return the mask with the last token of its last row masked out."""
    result = mask.copy()
    if mask.size and mask.shape[-1] > 1:
        result[-1, ..., -1] = -1e4 if is_float(mask) and mask.ndim > 2 else 0
    return result


def with_special_tokens(ids: Array, rows: int) -> Array:
    """Return the ids with every other one taken from the two ends of the vocabulary.

    Special tokens such as `</s>` lie there, and cause the largest activations.
    """
    result = ids.copy()
    slots = result.reshape(-1)[::-2]
    slots[:] = np.resize([1, 0, -1, 2, 3, -2], slots.size) % rows
    return result
