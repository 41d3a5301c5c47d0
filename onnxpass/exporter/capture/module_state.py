"""Saving and restoring the state of the user's module around capture and eager runs."""

import collections
import contextlib
import dataclasses
import sys
import types
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from onnxpass.exporter.inputs import trees

# The search for a module's state is shallow, since a member can lead to a whole trainer and its data.
_DEPTH = 4
_CONTAINERS = (dict, list, set, tuple, collections.OrderedDict, collections.defaultdict, collections.deque)
_NOT_THE_USERS = {*sys.stdlib_module_names, "torch"}


@contextlib.contextmanager
def preserved(model: Any, *, training: bool | None, runs: bool = False) -> Iterator[None]:
    """Set the mode (None keeps it). Afterwards, put back every member, hook and tensor of every module.

    Capture swaps the weights for fake ones, so they are copied only if the module `runs` on real tensors.
    """
    modules = list(model.modules()) if isinstance(model, torch.nn.Module) else []
    switches = training is not None and any(module.training != training for module in modules)
    # A `train` of the user's own may edit weights, as LoRA layers do when they merge theirs.
    exposed = runs or (switches and any(type(m).train is not torch.nn.Module.train for m in modules))
    weights = {id(w): w for m in modules for w in (*m.parameters(recurse=False), *m.buffers(recurse=False))}
    containers = _containers(modules)
    contents = [(container, container.copy()) for container in containers if not isinstance(container, tuple)]
    members = (item for container in containers for item in _items(container))
    loose = {id(item): item for item in members if isinstance(item, torch.Tensor) and id(item) not in weights}
    try:
        with _on_copies((loose | weights if exposed else loose).values()):
            if switches:
                model.train(training)
            yield
    finally:
        for container, content in contents:
            container.clear()
            container.update(content) if isinstance(container, dict | set) else container.extend(content)


def detach_weights(program: Any) -> None:
    """Inside `preserved`: let a captured program keep the values that the weights have now."""
    detached: dict[int, torch.Tensor] = {}
    for store in program.state_dict, program.constants:
        for name, tensor in store.items():
            if _is_plain(tensor):
                alias = tensor.detach()
                if isinstance(tensor, torch.nn.Parameter):
                    alias = torch.nn.Parameter(alias, tensor.requires_grad and not tensor.is_inference())
                store[name] = detached.setdefault(id(tensor), alias)


@contextlib.contextmanager
def _on_copies(tensors: Iterable[torch.Tensor]) -> Iterator[None]:
    """Each tensor keeps its identity, and so its ties, but edits go to a copy of its data."""
    originals = [(tensor, tensor.data) for tensor in tensors if _is_plain(tensor)]
    try:
        for tensor, data in originals:
            with torch.inference_mode(data.is_inference()):
                tensor.data = data.clone()
        yield
    finally:
        for tensor, data in originals:
            tensor.data = data


def _is_plain(tensor: object) -> bool:
    return type(tensor) in (torch.Tensor, torch.nn.Parameter)


def _containers(modules: list[torch.nn.Module]) -> list[Any]:
    """The dicts, lists and sets that hold the modules' state, with the `__dict__` of each user's object."""
    found = dict[int, Any]()
    level = [vars(module) for module in modules]
    for _ in range(_DEPTH):
        found.update((id(container), container) for container in level)
        inner = (_container_of(item) for container in level for item in _items(container))
        level = list({id(c): c for c in inner if c is not None and id(c) not in found}.values())
    return list(found.values())


def _container_of(value: Any) -> Any:
    if type(value) in _CONTAINERS:
        return value
    is_users = str(type(value).__module__).partition(".")[0] not in _NOT_THE_USERS
    is_record = trees.is_object(value) or (dataclasses.is_dataclass(value) and not callable(value))
    if isinstance(value, types.SimpleNamespace) or (is_users and is_record):
        return getattr(value, "__dict__", None)
    return None


def _items(container: Any) -> Iterable[Any]:
    items: Iterable[Any] = container.values() if isinstance(container, dict) else container
    return items
