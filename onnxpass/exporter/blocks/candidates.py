"""Choosing the modules that may be equal blocks, and watching their calls during capture."""

import collections
import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from onnxpass.exporter import torch_private
from onnxpass.exporter.blocks.reuse import BlockCall, BlockKind


def likely_blocks(model: torch.nn.Module) -> list[torch.nn.Module]:
    """Return the outermost modules with submodules whose class and weights' shapes occur more than once."""
    containers = (torch.nn.ModuleList, torch.nn.ModuleDict)
    modules = [
        m for m in model.modules() if any(True for _ in m.children()) and not isinstance(m, containers)
    ]
    looks = {m: (type(m), *(weight.shape for weight in m.parameters())) for m in modules}
    counts = collections.Counter(looks.values())
    blocks = []
    inside = set[torch.nn.Module]()
    for module in modules:
        if (
            counts[looks[module]] > 1
            and module not in inside
            and not isinstance(module, torch.jit.ScriptModule)
        ):
            blocks.append(module)
            inside.update(module.modules())
    return blocks


@contextlib.contextmanager
def reusing(blocks: Sequence[torch.nn.Module]) -> Iterator[None]:
    """Hook the blocks so that a capture inside copies those that repeat. Each capture has its own kinds."""
    kinds: dict[Any, list[BlockKind]] = collections.defaultdict(list)
    calls: list[BlockCall | None] = []

    def enter(module: torch.nn.Module, args: Any, kwargs: Any) -> None:
        if torch.compiler.is_dynamo_compiling():
            return
        calls.append(None)
        if len(calls) == 1 and torch_private.is_capturing():
            tracer = torch_private.Tracer()
            calls[0] = BlockCall(tracer, kinds[tracer.graph], (args, kwargs)).__enter__()

    def leave(module: torch.nn.Module, args: Any, result: Any) -> None:
        if not torch.compiler.is_dynamo_compiling() and calls and (call := calls.pop()) is not None:
            call.__exit__(None, None, None)
            call.finish()

    with contextlib.ExitStack() as hooks:
        for block in blocks:
            hooks.enter_context(block.register_forward_pre_hook(enter, with_kwargs=True))
            hooks.enter_context(block.register_forward_hook(leave, prepend=True, always_call=True))
        yield
