"""Temporary patches that make a transformers model capturable. None depends on the family."""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
import transformers
from torch.fx.experimental.symbolic_shapes import statically_known_true
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

_DENSE_EXPERTS = "onnxpass_dense"


@contextlib.contextmanager
def implementation(model: Any, kind: str, name: str) -> Iterator[None]:
    """For the length of the block, use this implementation of "attn" or "experts" in all of the model."""
    field = f"_{kind}_implementation_internal"
    configs = (getattr(module, "config", None) for module in model.modules())
    before = [(c, getattr(c, field, None)) for c in configs if isinstance(c, transformers.PreTrainedConfig)]
    try:
        for config, _ in before:
            setattr(config, field, name)
        yield
    finally:
        for config, value in before:
            setattr(config, field, value)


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
    """Python's must return an int, which would fix a dynamic axis."""
    return sized.shape[0] if isinstance(sized, torch.Tensor) and sized.ndim else len(sized)


def _max(*items: Any, **options: Any) -> Any:
    """Resolve a maximum of symbolic sizes statically if possible, so that later slices keep known sizes."""
    if len(items) > 1 and not options and all(isinstance(item, int | torch.SymInt) for item in items):
        for item in items:
            if all(statically_known_true(item >= other) for other in items):
                return item
    return max(*items, **options)


def dense_experts(model: Any) -> contextlib.AbstractContextManager[None]:
    ALL_EXPERTS_FUNCTIONS.register(_DENSE_EXPERTS, _run_all_experts)
    return implementation(model, "experts", _DENSE_EXPERTS)


def _run_all_experts(experts: Any, hidden_states: Any, top_k_index: Any, top_k_weights: Any) -> Any:
    """Every expert on every token, keeping the chosen results.

    transformers' own ways loop over the experts that the data chose, or copy an expert's weights per token.
    """

    def project(x: Any, name: str) -> Any:
        weight = getattr(experts, name)
        product = x @ (weight if experts.is_transposed else weight.transpose(1, 2))
        return product + getattr(experts, f"{name}_bias")[:, None] if experts.has_bias else product

    if experts.has_post_expert_norm:
        raise NotImplementedError("experts with a norm of their own are not supported")
    if experts.has_gate:
        inner = experts._apply_gate(project(hidden_states[None], "gate_up_proj"))
    else:
        inner = experts.act_fn(project(hidden_states[None], "up_proj"))
    results = project(inner, "down_proj").transpose(0, 1)
    chosen = torch.gather(results, 1, top_k_index[..., None].expand(-1, -1, results.shape[-1]))
    return (chosen * top_k_weights[..., None]).sum(1).to(hidden_states.dtype)
