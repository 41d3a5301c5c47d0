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
    """Restore every member, hook and tensor of the model's modules after the block.

    Args:
        training: The mode to set inside the block. None keeps it.
        runs: Whether the block runs the model on real tensors. Only then must the weights be copied, since
            capture swaps them for fake ones.
    """
    modules = list(model.modules()) if isinstance(model, torch.nn.Module) else []
    switches = training is not None and any(module.training != training for module in modules)
    # A `train` of the user's own may edit weights, as LoRA layers do when they merge theirs.
    edits_weights = runs or (switches and any(type(m).train is not torch.nn.Module.train for m in modules))
    containers = _containers(modules)
    with _restored(containers), _on_copies(_tensors_in(modules, containers, with_weights=edits_weights)):
        if switches:
            model.train(training)
        yield


@contextlib.contextmanager
def _restored(containers: list[Any]) -> Iterator[None]:
    """Put each container's items back after the block."""
    contents = [(container, container.copy()) for container in containers if not isinstance(container, tuple)]
    try:
        yield
    finally:
        for container, content in contents:
            container.clear()
            if isinstance(container, dict | set):
                container.update(content)
            else:
                container.extend(content)


def _tensors_in(
    modules: list[torch.nn.Module], containers: list[Any], *, with_weights: bool
) -> Iterable[torch.Tensor]:
    """Return each tensor of the containers once. Parameters and buffers count only `with_weights`."""
    weights = {id(w): w for m in modules for w in (*m.parameters(recurse=False), *m.buffers(recurse=False))}
    members = (item for container in containers for item in _items(container))
    loose = {id(item): item for item in members if isinstance(item, torch.Tensor) and id(item) not in weights}
    return (loose | weights if with_weights else loose).values()


def detach_weights(program: Any) -> None:
    """Let a captured program keep the weights' present values, which `preserved` would undo."""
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
    """Inside the block, send edits of the tensors to copies of their data. Tied tensors stay tied."""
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
    """Return the dicts, lists and sets that hold the modules' state, with each user object's `__dict__`."""
    found = dict[int, Any]()
    level = [vars(module) for module in modules]
    for _ in range(_DEPTH):
        found.update((id(container), container) for container in level)
        inner = (_container_of(item) for container in level for item in _items(container))
        level = list({id(c): c for c in inner if c is not None and id(c) not in found}.values())
    return list(found.values())


def _container_of(value: Any) -> Any:
    """Return the value if it is a container, or its `__dict__` if it is an object of the user's."""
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
