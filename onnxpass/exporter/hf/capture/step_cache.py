"""The cache that a model gets during capture, with which one graph serves the prompt and every later step.

transformers' own layers branch on whether they are empty or full, and edit their tensors in place.
"""

from typing import Any, NoReturn

import torch
from torch import Tensor
from transformers import cache_utils

from onnxpass.errors import ExportError
from onnxpass.graph.state import RECURRENT_STATE


def numbered(kind: str, state_idx: int) -> str:
    """Return the kind of a layer's first, second or later state: `conv_state`, `conv_state_1` and so on."""
    return f"{kind}_{state_idx}" if state_idx else kind


class StepLayer(cache_utils.DynamicLayer):  # type: ignore[misc]
    """One layer's state, of any kind.

    Attributes:
        past: The number of earlier tokens.
        window: If set, only the keys and values that a later token can see through this window are kept.
        others: The tensors other than keys and values, by kind.
        group_sizes: For each of those that grows, the number of tokens that one entry stands for.
    """

    def __init__(self, past: Any, window: int | None = None) -> None:
        super().__init__()
        self.past = past
        self.window = window
        self.is_sliding = window is not None
        self.others: dict[str, Tensor] = {}
        self.group_sizes: dict[str, int] = {}

    def hold(self, keys: Tensor, values: Tensor) -> None:
        self.keys = keys
        self.values = values
        self.device = keys.device
        self.is_initialized = True

    def update(self, keys: Tensor | None, values: Tensor | None, *args: Any, **kwargs: Any) -> Any:
        if keys is None or values is None:  # The layer reads another's keys and values.
            return None, None
        self.past = self.past + keys.shape[-2]
        keys, values = super().update(keys, values)
        if self.window is not None:
            length = keys.shape[-2]
            seen = torch.arange(torch.sym_max(length - self.window + 1, 0), length, device=keys.device)
            self.hold(keys.index_select(-2, seen), values.index_select(-2, seen))
        return keys, values

    def get_seq_length(self) -> Any:
        return self.past

    def get_mask_sizes(self, query_length: Any) -> tuple[Any, Any]:
        """Return how many keys the new tokens attend to, and the position of the first."""
        kept = self.keys.shape[-2] if self.is_initialized else self.past
        return kept + query_length, self.past - kept

    def state(self, kind: str, shape: tuple[Any, ...], like: Tensor) -> Tensor:
        """Return the tensor of this kind, or zeros if the layer has none yet."""
        return self.others[kind] if kind in self.others else like.new_zeros(shape)


class StepCache(cache_utils.DynamicCache):  # type: ignore[misc]
    """A cache of `StepLayer`s.

    Convolution and recurrent states are served only to the functions of `seams.py`. Other code may treat a
    missing state otherwise than one of zeros, so it is refused.
    """

    def __init__(self, layers: list[StepLayer]) -> None:
        super().__init__()
        self.layers += layers
        self._asked: tuple[int, int] | None = None
        self._served: tuple[int, int] | None = None

    @property
    def is_initialized(self) -> bool:
        """Always false, so that the model keeps its logic for a prompt."""
        return False

    def get_recurrent_state(self, layer_idx: int, state_idx: int = 0) -> None:
        """Return no state, so that the layer takes its path for a prompt, whose rule calls `asked_state`."""
        self._asked = layer_idx, state_idx

    def asked_state(self, shape: tuple[Any, ...], like: Tensor) -> Tensor:
        """Return the recurrent state that the model last asked for. It is served once."""
        if self._asked is None:
            _refuse("recurrent")
        layer_idx, state_idx = self._served = self._asked
        self._asked = None
        return self.layers[layer_idx].state(numbered(RECURRENT_STATE, state_idx), shape, like)

    def update_recurrent_state(self, state: Tensor, layer_idx: int, state_idx: int = 0, **_: Any) -> Tensor:
        if self._served != (layer_idx, state_idx):
            _refuse("recurrent")
        self.layers[layer_idx].others[numbered(RECURRENT_STATE, state_idx)] = state
        return state

    def get_conv_state(self, *args: Any, **kwargs: Any) -> NoReturn:
        _refuse("convolution")

    update_conv_state = get_conv_state

    def get_compression_tail(self, layer_idx: int, name: str = "indexer") -> Tensor | None:
        tail: Tensor | None = self.layers[layer_idx].others.get(f"{name}_tail")
        return tail

    def update_compressed_states(
        self,
        states: Tensor,
        layer_idx: int,
        attention_mask: Tensor,
        query_length: Any,
        group_size: int = 1,
        name: str = "indexer",
        tail: Tensor | None = None,
        groups: Tensor | None = None,
    ) -> Tensor:
        """Write the new entries behind each row's complete ones, and return all.

        `attention_mask` counts each row's real tokens, starting with a 0 before the first.
        """
        layer = self.layers[layer_idx]
        kind = f"{name}_groups"
        layer.group_sizes[kind] = group_size
        if tail is not None:
            layer.others[f"{name}_tail"] = tail.clone()
        rows, count, width = states.shape
        earlier = layer.state(kind, (rows, 0, width), states)
        total = attention_mask.shape[1] - 1
        entries = torch.arange((total + group_size - 1) // group_size, device=states.device)
        complete = attention_mask.narrow(1, total - query_length, 1) // group_size
        # An entry after a row's new ones repeats the last of them. No token selects it.
        sources = torch.where(entries < complete, entries, entries - complete + earlier.shape[1])
        sources = sources.clamp(max=earlier.shape[1] + count - 1)
        all_entries = torch.cat([earlier, states], 1).gather(1, sources[..., None].expand(-1, -1, width))
        layer.others[kind] = all_entries
        return all_entries


def _refuse(kind: str) -> NoReturn:
    raise ExportError(
        f"the model updates a {kind} state with code of its own, and not through one of the functions that "
        "transformers' models share; pass --task feature-extraction, or use onnxpass.export"
    )
