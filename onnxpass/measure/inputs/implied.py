"""The inputs that follow from a sample's data: masks without padding, positions, and the first state."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from onnxpass.errors import InputError
from onnxpass.measure.compare import Array
from onnxpass.measure.inputs.usage import InputKind, Usage
from onnxpass.measure.settings import Feeds

_OF_LENGTHS = (InputKind.LAST_POSITION, InputKind.TOTAL_LENGTH, InputKind.PAST_LENGTH)
_TOKEN_TYPES = "token_type_ids"


def is_implied(usage: Usage) -> bool:
    """Whether a sample may leave this input out."""
    if usage.port.shape is None:
        return False
    if usage.state is not None:
        return usage.state.first != "computed"
    if usage.kind in (InputKind.MASK, InputKind.POSITIONS) or usage.port.name == _TOKEN_TYPES:
        return len(usage.port.shape) == 2 and not usage.dtype.is_floating_point()
    return usage.kind in (*_OF_LENGTHS, InputKind.KEPT_LOGITS)


def token_input(usages: Sequence[Usage]) -> Usage | None:
    """Return the input for the tokens of a language model that needs no other, and gives its state back."""
    needed = [usage for usage in usages if not is_implied(usage)]
    if len(needed) != 1 or not all(usage.state.output for usage in usages if usage.state):
        return None
    return needed[0] if len(needed[0].port.shape or ()) == 2 and needed[0].rows else None


def implied_inputs(usages: Sequence[Usage], given: Feeds, past: int | None = None) -> dict[str, Any]:
    """Return the inputs that `given` leaves out, all of which are implied.

    Args:
        past: The number of tokens before these. By default, that in the given cache.
    """
    wanted = [usage for usage in usages if usage.port.name not in given]
    if not wanted:
        return {}
    data = [given[u.port.name] for u in usages if u.port.name in given and u.kind is InputKind.DATA]
    shape = next((np.shape(array) for array in data if np.ndim(array) >= 2), None)
    if shape is None:
        raise InputError(f"the model needs the input {wanted[0].port.name!r}")
    past = _cached_length(usages, given) if past is None else past
    return {u.port.name: _implied(u, shape[0], shape[1], past).astype(u.dtype.numpy()) for u in wanted}


def _cached_length(usages: Sequence[Usage], given: Feeds) -> int:
    caches = [(u.port.name, u.state.axis) for u in usages if u.state and u.port.name in given]
    return max((np.shape(given[name])[axis] for name, axis in caches if axis is not None), default=0)


def _implied(usage: Usage, batch: int, length: int, past: int) -> Array:
    declared = usage.port.shape or ()
    if usage.state is not None:
        is_empty = usage.state.first == "empty"
        sizes = [batch if isinstance(size, str) else size for size in declared]
        grows = [is_empty and at == usage.state.axis and isinstance(s, str) for at, s in enumerate(declared)]
        return np.zeros(np.where(grows, 0, sizes))
    if usage.kind is InputKind.MASK:
        return np.ones((batch, past + length))
    if usage.kind is InputKind.POSITIONS:
        return np.tile(past + np.arange(length), (batch, 1))
    if usage.kind in _OF_LENGTHS:
        lengths = dict(zip(_OF_LENGTHS, (past + length - 1, past + length, past), strict=True))
        return np.full([batch if isinstance(size, str) else size for size in declared], lengths[usage.kind])
    return np.zeros([1] * len(declared) if usage.kind is InputKind.KEPT_LOGITS else (batch, length))
