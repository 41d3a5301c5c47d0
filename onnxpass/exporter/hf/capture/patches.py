"""Temporary patches that make a transformers model capturable. None depends on the family."""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

from onnxpass.exporter import torch_private
from onnxpass.exporter.capture.module_state import preserved
from onnxpass.exporter.hf import transformers_private

_DENSE_EXPERTS = "onnxpass_dense"


@contextlib.contextmanager
def for_inference(model: Any) -> Iterator[None]:
    """Inside the block, the model is in eval mode with eager attention. Afterwards it is as it was."""
    with (
        torch_private.patching,
        torch.no_grad(),
        preserved(model, training=False),
        transformers_private.implementation(model, "attn", "eager"),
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


def dense_experts(model: Any) -> contextlib.AbstractContextManager[None]:
    """Return a context in which a mixture of experts runs `_run_all_experts`."""
    ALL_EXPERTS_FUNCTIONS.register(_DENSE_EXPERTS, _run_all_experts)
    return transformers_private.implementation(model, "experts", _DENSE_EXPERTS)


def _run_all_experts(experts: Any, hidden_states: Any, top_k_index: Any, top_k_weights: Any) -> Any:
    """Run every expert on every token, and keep the results of the chosen ones.

    transformers' own ways loop over the experts that the data chose, or copy an expert's weights per token.
    """

    def project(x: Any, name: str) -> Any:
        weight = getattr(experts, name)
        product = x @ (weight if experts.is_transposed else weight.transpose(1, 2))
        return product + getattr(experts, f"{name}_bias")[:, None] if experts.has_bias else product

    if experts.has_post_expert_norm:
        raise NotImplementedError("experts with a norm of their own are not supported")
    if experts.has_gate:
        inner = transformers_private.apply_gate(experts, project(hidden_states[None], "gate_up_proj"))
    else:
        inner = experts.act_fn(project(hidden_states[None], "up_proj"))
    results = project(inner, "down_proj").transpose(0, 1)
    chosen = torch.gather(results, 1, top_k_index[..., None].expand(-1, -1, results.shape[-1]))
    return (chosen * top_k_weights[..., None]).sum(1).to(hidden_states.dtype)
