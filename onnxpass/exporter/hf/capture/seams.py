"""Replacements for the functions that transformers' recurrent and sparse layers share.

Each model's file has its own copy of such a function, under the same name. The originals loop over tokens or
chunks in Python, or branch on a length, so a capture of them would hold for one length only.
"""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.nn import functional
from transformers.activations import ACT2FN

from onnxpass.exporter.hf.capture import recurrent_ops
from onnxpass.exporter.hf.capture.step_cache import StepCache, numbered
from onnxpass.graph.state import CONV_STATE

_L2_EPSILON = 1e-6


@contextlib.contextmanager
def replaced(model: Any, cache: StepCache) -> Iterator[None]:
    """Inside the block, the model's files have the functions below, for a run with this cache."""
    delta_rule = functools.partial(_delta_rule, cache)
    replacements: dict[str, Callable[..., Any]] = {
        "apply_mask_to_padding_states": _zero_padding,
        "create_recurrent_attention_mask": _recurrent_mask,
        "causal_conv1d_forward": _causal_convolution,
        "torch_chunk_gated_delta_rule": delta_rule,
        "chunk_kimi_delta_attention": delta_rule,
        "mamba_scan_forward": _mamba_scan,
        "mamba2_scan_forward": _mamba2_scan,
        "select_topk_indices": _best_indices,
        "select_indexer_tokens": _best_tokens,
    }
    files = {type(module).__module__ for module in model.modules()}
    with contextlib.ExitStack() as stack:
        # A model's own code may give one of these names another meaning.
        for home in (sys.modules[file] for file in files if file.startswith("transformers.models.")):
            for name in replacements.keys() & vars(home).keys():
                stack.enter_context(mock.patch.object(home, name, replacements[name]))
        yield


def _recurrent_mask(inputs_embeds: Tensor, attention_mask: Tensor, **_: Any) -> Tensor:
    """Return the mask's columns for the new tokens."""
    length = inputs_embeds.shape[1]
    past = attention_mask.shape[1] - length
    if statically_known_true(past == 0):
        return attention_mask
    # Shape inference finds the length of a Gather's result, and not that of such a Slice.
    return attention_mask.index_select(1, torch.arange(length, device=attention_mask.device) + past)


def _zero_padding(hidden_states: Tensor, attention_mask: Tensor | None) -> Tensor:
    """Zero the padding's hidden states. The mask may cover earlier tokens too."""
    if attention_mask is None:
        return hidden_states
    return hidden_states * _recurrent_mask(hidden_states, attention_mask)[:, :, None].to(hidden_states.dtype)


def _causal_convolution(
    conv1d: Any,
    hidden_states: Tensor,
    cache: StepCache,
    layer_idx: int,
    activation: str | None = None,
    state_idx: int = 0,
    dilation: int = 1,
    **_: Any,
) -> Tensor:
    """Convolve each channel of `[rows, channels, tokens]`. The state is the last few inputs."""
    weight = conv1d.weight
    channels = weight.shape[0]
    reach = (weight.shape[2] - 1) * dilation
    layer = cache.layers[layer_idx]
    kind = numbered(CONV_STATE, state_idx)
    new = hidden_states.to(weight.dtype)
    extended = torch.cat([layer.state(kind, (new.shape[0], channels, reach), new), new], 2)
    layer.others[kind] = extended[:, :, -reach:].clone()
    result = functional.conv1d(extended, weight, conv1d.bias, dilation=dilation, groups=channels)
    return (result if activation is None else ACT2FN[activation](result)).to(hidden_states.dtype)


def _delta_rule(
    cache: StepCache,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    use_qk_l2norm_in_kernel: bool = False,
    **_: Any,
) -> tuple[Tensor, Tensor]:
    """Run the gated delta rule on `[rows, tokens, heads, size]`. `g` is per head, or per element of a key."""
    dtype = query.dtype
    query, key, value, g, beta = (x.float() for x in (query, key, value, g, beta))
    rows, _tokens, heads, value_size = value.shape
    key_size = key.shape[3]
    scale = key_size**-0.5
    if use_qk_l2norm_in_kernel:
        query = _with_length(query, scale)
        key = _with_length(key, 1.0)
    else:
        query = query * scale
    state = cache.asked_state((rows, heads, key_size, value_size), value)
    packed = (x.flatten(2) for x in (query, key, value))
    result, state = recurrent_ops.delta_rule(*packed, state, g.flatten(2), beta)
    return result.unflatten(2, (heads, value_size)).to(dtype), state


def _with_length(x: Tensor, length: float) -> Tensor:
    """Scale the vectors along the last axis to this length, with an RMS norm, which can be fused."""
    size = x.shape[-1]
    weight = x.new_full((size,), length * size**-0.5)
    return x * ((x * x).mean(-1, keepdim=True) + _L2_EPSILON / size).rsqrt() * weight


def _mamba2_scan(
    module: Any, hidden_states: Tensor, keys: Tensor, queries: Tensor, dt: Tensor, cache: StepCache, **_: Any
) -> Tensor:
    """Run Mamba 2's scan, which is the gated linear rule with values and decays that a step size scales."""
    step = functional.softplus(dt + module.dt_bias.to(dt.dtype)).clamp(*module.time_step_limit).float()
    inputs = hidden_states.float().unflatten(2, (module.num_heads, module.head_dim))
    cache.get_recurrent_state(module.layer_idx)
    shape = (inputs.shape[0], module.num_heads, module.ssm_state_size, module.head_dim)
    result, state = recurrent_ops.linear_rule(
        queries.float(),
        keys.float(),
        (inputs * step[..., None]).flatten(2),
        cache.asked_state(shape, inputs),
        step * -module.A_log.float().exp(),
    )
    cache.update_recurrent_state(state, module.layer_idx)
    return result + (inputs * module.D[:, None]).flatten(2)


def _mamba_scan(
    module: Any,
    hidden_states: Tensor,
    time_step: Tensor,
    keys: Tensor,
    queries: Tensor,
    gate: Tensor,
    cache: StepCache,
    **_: Any,
) -> Tensor:
    """Run Mamba's selective scan. All operands but keys and queries are `[rows, channels, tokens]`."""
    inputs, step, gate = (x.transpose(1, 2) for x in (hidden_states.float(), time_step, gate))
    if module.dt_proj.bias is not None:
        step = step + module.dt_proj.bias.to(step.dtype)
    rate = -module.A_log.float().exp()
    cache.get_recurrent_state(module.layer_idx)
    state = cache.asked_state((inputs.shape[0], *rate.shape), inputs)
    step = functional.softplus(step).float()
    result, state = recurrent_ops.selective_scan(queries.float(), keys.float(), inputs, state, step, rate)
    cache.update_recurrent_state(state, module.layer_idx)
    return ((result + inputs * module.D.float()) * functional.silu(gate)).transpose(1, 2)


def _best_tokens(scores: Tensor, attention_mask: Tensor, budget: int, **_: Any) -> Tensor:
    """Return the positions of the `budget` best tokens that each query can see, filled up with -1.

    `scores` has a column for each real token. `attention_mask` counts those, from a 0 before the first.
    The original searches the counts for each choice, which in ONNX compares every choice with every count.
    """
    counts = attention_mask[:, 1:]
    is_real = counts > attention_mask[:, :-1]
    seen = _recurrent_mask(scores, counts * is_real)
    candidates = torch.arange(scores.shape[2], device=scores.device)
    ranks = _best_indices(scores.masked_fill(candidates >= seen[:, :, None], -torch.inf), budget)
    # Column n gets the position of the nth real token. Padding is written to column 0, which is not used.
    places = torch.arange(counts.shape[1], device=scores.device).expand_as(counts)
    positions = torch.zeros_like(attention_mask).scatter(1, counts * is_real, places)
    return positions.gather(1, ranks.flatten(1) + 1).view_as(ranks).masked_fill(ranks < 0, -1)


def _best_indices(scores: Tensor, budget: int, deterministic: bool = False) -> Tensor:
    """Return the indices of the `budget` best scores, filled up with -1. ONNX gives a tie to the first."""
    best, indices = functional.pad(scores, (0, budget), value=-torch.inf).topk(budget)
    return indices.masked_fill(best == -torch.inf, -1)
