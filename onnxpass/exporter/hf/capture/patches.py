"""Temporary patches that make a transformers model capturable. None depends on the family."""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true

from onnxpass.exporter import torch_private
from onnxpass.exporter.capture.module_state import preserved
from onnxpass.exporter.hf import transformers_private


@contextlib.contextmanager
def for_inference(model: Any) -> Iterator[None]:
    """Inside the block, the model is in eval mode and runs its plain code. Afterwards it is as it was."""
    with (
        torch_private.patching,
        torch.no_grad(),
        preserved(model, training=False),
        transformers_private.implementation(model, "attn", "eager"),
        transformers_private.implementation(model, "experts", "eager"),  # It reads one expert at a time.
    ):
        yield


@contextlib.contextmanager
def symbolic_builtins(model: Any) -> Iterator[None]:
    """Give the model's code a `len` and a `max` that suit symbolic sizes."""
    homes = {type(module).__module__ for module in model.modules()}
    with contextlib.ExitStack() as stack:
        for home in (sys.modules.get(name) for name in homes if not name.startswith("torch.")):
            for name, replacement in (("len", _len), ("max", _max)):
                if home is not None and not hasattr(home, name):
                    stack.enter_context(mock.patch.object(home, name, replacement, create=True))
        yield


def _len(sized: Any) -> Any:
    """Return a tensor's length as a symbolic size. Python's `len` gives an int, which would fix the axis."""
    return sized.shape[0] if isinstance(sized, torch.Tensor) and sized.ndim else len(sized)


def _max(*items: Any, **options: Any) -> Any:
    """Resolve a maximum of symbolic sizes statically if possible, so that later slices keep known sizes."""
    if len(items) > 1 and not options and all(isinstance(item, int | torch.SymInt) for item in items):
        for item in items:
            if all(statically_known_true(item >= other) for other in items):
                return item
    return max(*items, **options)
