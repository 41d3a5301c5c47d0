"""Describing a model's inputs, and making them at any size."""

import inspect
from collections.abc import Iterable, Mapping
from typing import Any, Literal, NamedTuple

import torch

BATCH, SEQUENCE, PAST = "batch_size", "sequence_length", "past_sequence_length"
TOTAL = f"{PAST} + {SEQUENCE}"
HEIGHT, WIDTH = "height", "width"

Sizes = Mapping[str, int]
Tensors = dict[str, torch.Tensor]


class InputSpec(NamedTuple):
    """The description of one input.

    Attributes:
        shape: A name in it is a dynamic axis.
        kind: What values to make for it.
        optional: Whether to drop the input if nothing consumes it.
        dtype: For numbers. By default the model's.
        limits: The ranges of the dynamic axes that cannot have any size.
    """

    name: str
    shape: tuple[int | str, ...]
    kind: Literal["numbers", "tokens", "mask", "flags", "types", "positions"] = "numbers"
    optional: bool = False
    dtype: torch.dtype | None = None
    limits: Mapping[str, torch.export.Dim] | None = None

    @property
    def axes(self) -> dict[int, Any]:
        """The input's entry in `dynamic_shapes`."""
        limits = self.limits or {}
        return {i: limits.get(size, size) for i, size in enumerate(self.shape) if isinstance(size, str)}


def parameters(module: Any) -> Mapping[str, inspect.Parameter]:
    """Return the parameters of a module's `forward`, or of a function."""
    return inspect.signature(getattr(module, "forward", module)).parameters


def setting(config: Any, name: str, default: Any = None) -> Any:
    """Return a value from the config or, failing that, from its text part."""
    values = (getattr(owner, name, None) for owner in (config, config.get_text_config()))
    return next((value for value in values if value is not None), default)


class InputFactory:
    """Makes seeded inputs that the model accepts. All rows of a mask but the first have padding."""

    def __init__(self, model: Any, seed: int = 0) -> None:
        self._config = model.config
        self._dtype = model.dtype
        self._random = torch.Generator().manual_seed(seed)

    def make(self, inputs: Iterable[InputSpec], sizes: Sizes) -> Tensors:
        """Make a tensor for each input, with these sizes for the dynamic axes."""
        sizes = {TOTAL: sizes.get(PAST, 0) + sizes.get(SEQUENCE, 0), **sizes}
        return {
            spec.name: self._tensor(spec, [sizes[s] if isinstance(s, str) else s for s in spec.shape])
            for spec in inputs
        }

    def tokens(self, *shape: int) -> torch.Tensor:
        """Make random token ids, of which none stands for padding, an image or the end."""
        configs = (self._config, self._config.get_text_config())
        special = [v for c in configs for k, v in vars(c).items() if k.endswith(("token_id", "token_index"))]
        count = min(config.vocab_size for config in configs if getattr(config, "vocab_size", None))
        ordinary = torch.tensor([token for token in range(min(count, 20_000)) if token not in special])
        return ordinary[torch.randint(len(ordinary), shape, generator=self._random)]

    def _tensor(self, spec: InputSpec, shape: list[int]) -> torch.Tensor:
        match spec.kind:
            case "tokens":
                return self.tokens(*shape)
            case "mask":
                return _padded(shape).long()
            case "flags":
                return _padded(shape)
            case "types":
                return torch.randint(2, shape, generator=self._random)
            case "positions":
                return torch.arange(shape[-1]).expand(shape).contiguous()
        return torch.randn(shape, generator=self._random).to(spec.dtype or self._dtype)


def _padded(shape: list[int]) -> torch.Tensor:
    """Return a mask whose last axis ends in padding, of another length in each row."""
    mask = torch.ones(shape, dtype=torch.bool)
    for row in range(1, shape[0]):
        mask[row, ..., max(1, shape[-1] - row * shape[-1] // (shape[0] + 1)) :] = False
    return mask
