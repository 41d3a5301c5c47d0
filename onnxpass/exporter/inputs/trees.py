"""Nested arguments and results: tuples, lists, dicts, dataclasses, and objects that hold tensors.

torch's pytrees would need every cache class registered, for the whole process. The walks here are plain
enough for dynamo to trace, which strict capture and `torch.cond` require.
"""

import copy
import dataclasses
import enum
import types
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

Path = tuple[Any, ...]

_SCALARS = (bool, int, float, torch.SymBool, torch.SymInt, torch.SymFloat)
_ATOMS = (torch.Tensor, str, enum.Enum, types.ModuleType, *_SCALARS)
# Enough for a cache of caches of layers, and it keeps the walk out of loggers and tokenizers.
_MAX_OBJECT_DEPTH = 4
# A transformers sliding-window layer holds its window as a tensor, which is a setting and not state.
_SETTINGS = ("_sliding_window_tensor",)


class Leaf(NamedTuple):
    """A value and its path in a tree. `is_state` is true inside an object, such as a cache."""

    path: Path
    value: Any
    is_state: bool


def is_scalar(value: object) -> bool:
    return isinstance(value, _SCALARS)


def is_object(value: object) -> bool:
    """Whether the value is an instance, such as a cache, whose attributes are its children."""
    if value is None or isinstance(value, (*_ATOMS, Mapping, list, tuple)) or callable(value):
        return False
    return hasattr(value, "__dict__") and not dataclasses.is_dataclass(value)


def children(tree: Any) -> list[tuple[Any, Any]] | None:
    """Return the keys and values one level down, or None for a leaf."""
    if isinstance(tree, Mapping):
        return list(tree.items())
    if isinstance(tree, list | tuple):
        return list(enumerate(tree))
    if is_object(tree):
        return [(key, value) for key, value in tree.__dict__.items() if key not in _SETTINGS]
    if isinstance(tree, (*_ATOMS, type)) or not dataclasses.is_dataclass(tree):
        return None
    return [(field.name, getattr(tree, field.name)) for field in dataclasses.fields(tree)]


def leaves(tree: Any, path: Path = (), objects: tuple[object, ...] = ()) -> list[Leaf]:
    """Return every leaf in order. Inside an object, only tensors count."""
    items = None if _stops_at(tree, objects) else children(tree)
    if items is None:
        return [Leaf(path, tree, bool(objects))] if not objects or isinstance(tree, torch.Tensor) else []
    inside = (*objects, tree) if is_object(tree) else objects
    return [leaf for key, child in items for leaf in leaves(child, (*path, key), inside)]


def tensors(tree: Any) -> list[Leaf]:
    return [leaf for leaf in leaves(tree) if isinstance(leaf.value, torch.Tensor)]


def rebuild(tree: Any, values: Mapping[Path, Any], path: Path = (), objects: tuple[object, ...] = ()) -> Any:
    """Return a copy of the tree with new values at some paths. A model may edit the copy as it likes."""
    items = None if _stops_at(tree, objects) else children(tree)
    if items is None:
        return values.get(path, tree)
    inside = (*objects, tree) if is_object(tree) else objects
    rebuilt = {key: rebuild(child, values, (*path, key), inside) for key, child in items}
    if type(tree) is dict:
        return rebuilt
    if isinstance(tree, list | tuple):
        return tree._make(rebuilt.values()) if hasattr(tree, "_make") else type(tree)(list(rebuilt.values()))
    result = copy.copy(tree)
    if isinstance(tree, Mapping):
        if hasattr(tree, "__setitem__"):
            for key, value in rebuilt.items():
                result[key] = value
            return result
        return rebuilt
    for key, value in rebuilt.items():
        object.__setattr__(result, key, value)
    _follow_length(tree, result)
    return result


def path_name(path: Path) -> str:
    """Return a leaf's default name, as torch spells it."""
    return "_".join([str(key) for key in path])


def _stops_at(tree: object, objects: tuple[object, ...]) -> bool:
    """Whether the walk treats this object as a leaf, since it lies too deep or inside itself."""
    return is_object(tree) and (len(objects) >= _MAX_OBJECT_DEPTH or any(tree is seen for seen in objects))


def _follow_length(old: Any, new: Any) -> None:
    """Make a cache layer's count of tokens follow its new keys. As an int it would fix the past length."""
    length, keys = getattr(old, "cumulative_length", None), getattr(old, "keys", None)
    if isinstance(length, int) and isinstance(keys, torch.Tensor) and keys.shape[-2:-1] == (length,):
        new.cumulative_length = new.keys.shape[-2]
