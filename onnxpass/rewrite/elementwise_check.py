"""Telling whether a user's function may be given tiles of a weight, by tracing it on stand-ins."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

_ELEMENTWISE_FUNCTIONS = (np.clip, np.nan_to_num, np.round, np.where)


class _Traced(np.lib.mixins.NDArrayOperatorsMixin):
    """An array with no shape and no elements. Only what works element by element accepts it."""

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *operands: object, **options: object) -> Any:
        is_elementwise = method == "__call__" and ufunc.signature is None and options.keys() <= {"dtype"}
        return _Traced() if is_elementwise and _are_scalars_or_traced(operands) else NotImplemented

    def __array_function__(self, function: object, _: object, operands: tuple[Any, ...], options: Any) -> Any:
        is_elementwise = function in _ELEMENTWISE_FUNCTIONS and (
            function is not np.where or len(operands) == 3
        )
        is_plain = _are_scalars_or_traced((*operands, *options.values())) and options.keys().isdisjoint(
            ("out", "copy")
        )
        return _Traced() if is_elementwise and is_plain else NotImplemented

    def __array__(self, *_: object, **__: object) -> np.ndarray:
        raise TypeError("the elements are not known")

    def __bool__(self) -> bool:
        raise TypeError("the elements are not known")

    def astype(self, _: object) -> "_Traced":
        return _Traced()


def is_elementwise(function: Callable[..., Any], operands: int) -> bool:
    """Whether the function is shown to treat each element alone, and to leave its operands as they are."""
    try:
        return isinstance(function(*(_Traced() for _ in range(operands))), _Traced)
    except Exception:  # The user's code may fail in any way on a stand-in.
        return False


def _are_scalars_or_traced(operands: Iterable[object]) -> bool:
    return all(
        operand is None or isinstance(operand, _Traced) or np.isscalar(operand) for operand in operands
    )
