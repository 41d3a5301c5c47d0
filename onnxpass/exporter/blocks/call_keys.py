"""Keys for torch calls, such that two calls with equal keys compute the same."""

import enum
from collections.abc import Callable, Hashable
from typing import Any

import torch

from onnxpass.exporter import torch_private

# These tell only what `layout_of` records, or how autograd sees a tensor.
_QUERIES = frozenset(
    """shape size dim ndim ndimension numel nelement __len__ stride is_contiguous dtype is_floating_point
    is_complex element_size device is_cpu is_cuda is_meta is_xpu is_mps layout is_sparse is_nested
    is_quantized requires_grad""".split()
)
_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
_EXACT = (int, str, enum.Enum, torch.dtype, torch.device, torch.layout, torch.memory_format)


class ByIdentity:
    """A key that equals only that of the very same tensor.

    It holds the tensor, since an id could be reused.
    """

    def __init__(self, tensor: torch.Tensor) -> None:
        self._tensor = tensor

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ByIdentity) and other._tensor is self._tensor

    def __hash__(self) -> int:
        return id(self._tensor)


def is_query(func: Any, args: Any) -> bool:
    """Whether the call only tells a tensor's layout, or computes a size from others."""
    name = getattr(func, "__name__", "")
    if name.startswith("sym_"):
        return not any(isinstance(argument, torch.Tensor) for argument in args)
    return (getattr(func.__self__, "__name__", "") if name == "__get__" else name) in _QUERIES


def key_of(value: Any, identify: Callable[[torch.Tensor], Hashable]) -> Any:
    """Return a comparable key for a call's arguments, with `identify` giving each tensor's.

    A value of an unknown type, such as a generator or an array, equals nothing.
    """
    if isinstance(value, torch.Tensor):
        return "tensor", identify(value)
    if isinstance(value, list | tuple):
        return type(value), *[key_of(item, identify) for item in value]
    if value is None or value is Ellipsis or isinstance(value, _EXACT):
        return type(value), value
    if isinstance(value, dict):
        return dict, *[(name, key_of(item, identify)) for name, item in value.items()]
    if isinstance(value, float):
        return type(value), value.hex()  # 0.0 is not -0.0.
    if isinstance(value, _SYMBOLIC):
        return type(value), torch_private.expression(value)
    if isinstance(value, slice):
        return slice, key_of((value.start, value.stop, value.step), identify)
    return object()


def layout_of(tensor: torch.Tensor) -> Hashable:
    """Return all that an op can know of a fake tensor: its dtype, device, sizes, strides and offset."""
    with torch_private.without_modes():
        sizes = (*tensor.shape, *tensor.stride(), tensor.storage_offset())
        return (
            tensor.dtype,
            tensor.device,
            *[s if type(s) is int else torch_private.expression(s) for s in sizes],
        )


def state_of_torch() -> Hashable:
    """Return torch's global modes that change what a call does."""
    casts = [torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind) for kind in ("cpu", "cuda")]
    return torch.is_grad_enabled(), torch_private.is_capturing(), torch.get_default_dtype(), *casts


def mapped(value: Any, function: Callable[[Any], Any], kind: type = torch.Tensor) -> Any:
    """Apply the function to each leaf of type `kind` in nested arguments or results."""
    if isinstance(value, kind):
        return function(value)
    if isinstance(value, list | tuple) and not isinstance(value, torch.Size):
        items = [mapped(item, function, kind) for item in value]
        return value._make(items) if hasattr(value, "_make") else type(value)(items)
    if isinstance(value, dict):
        return {name: mapped(item, function, kind) for name, item in value.items()}
    if isinstance(value, slice):
        return slice(*mapped((value.start, value.stop, value.step), function, kind))
    return value
