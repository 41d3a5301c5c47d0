"""Leaving the user's module as it was."""

import contextlib
from collections.abc import Iterator

import torch


@contextlib.contextmanager
def preserved(model: torch.nn.Module, *, training: bool | None) -> Iterator[None]:
    """Set the mode (None keeps it). Afterwards, put back every member, hook and buffer of every module."""
    members = [(vars(module), dict(vars(module))) for module in model.modules()]
    contents = [
        (member, list(member.items() if isinstance(member, dict) else member))
        for _, saved in members
        for member in saved.values()
        if isinstance(member, list | dict | set) and type(member).__module__ in ("builtins", "collections")
    ]
    try:
        if training is not None and any(module.training != training for module in model.modules()):
            model.train(training)
        yield
    finally:
        for container, content in (*members, *contents):
            container.clear()
            container.extend(content) if isinstance(container, list) else container.update(content)


def copy_buffers(model: torch.nn.Module) -> None:
    """Inside `preserved`: let the module run on real tensors without editing its own."""
    copies: dict[int, torch.Tensor] = {}
    for module in model.modules():
        plain = [(name, value) for name, value in vars(module).items() if isinstance(value, torch.Tensor)]
        for name, tensor in (*module.named_buffers(recurse=False, remove_duplicate=False), *plain):
            if id(tensor) not in copies:
                copies[id(tensor)] = tensor.detach().clone()
            setattr(module, name, copies[id(tensor)])
