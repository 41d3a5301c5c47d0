"""The change that LoRA makes to one module: merged into its weight lazily, or computed beside it."""

from typing import Any, NamedTuple

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from onnxpass.exporter.weights.stored import Stored, lazy_tensor
from onnxpass.tensors import low_rank, recipes

_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)


class Update(NamedTuple):
    """A module's result gains `scale * (up(down(x)) + bias)`.

    Attributes:
        down: [rank, inputs], with a convolution's kernel axes. An embedding's inputs are its tokens.
        up: [outputs, rank]
        magnitudes: For DoRA, the norm that each output's weights are then scaled to.
    """

    down: torch.Tensor
    up: torch.Tensor
    scale: float
    bias: torch.Tensor | None = None
    magnitudes: torch.Tensor | None = None

    def suits(self, module: Any) -> bool:
        """Whether merging is known to give what peft computes for this kind of module."""
        if isinstance(module, nn.Linear | Conv1D):
            return True
        if self.magnitudes is not None:
            return False
        if isinstance(module, nn.Embedding):
            is_lookup = type(module).forward is nn.Embedding.forward or hasattr(module, "embed_scale")
            return is_lookup and module.max_norm is None
        return type(module) in _CONVOLUTIONS and module.groups == 1

    def fits(self, module: Any) -> bool:
        """Whether the shapes are those of the module."""
        outputs, *inputs = _by_outputs(module, module.weight.to("meta")).shape
        rank = len(self.down)
        vectors = (vector for vector in (self.bias, self.magnitudes) if vector is not None)
        return (
            self.down.shape == (rank, *inputs)
            and self.up.flatten(1).shape == (outputs, rank)
            and all(vector.shape == (outputs,) for vector in vectors)
        )

    def merge_into(self, module: Any) -> None:
        """Give the module a new weight, which is computed when it is read. A tied one is thus untied."""
        weight = module.weight
        # From the checkpoint's own dtype, so that the sum is rounded once.
        source = _by_outputs(module, Stored(recipes.uncast(lazy_tensor(weight))))
        matrix, up, down = (lazy_tensor(part.flatten(1)) for part in (source, self.up, self.down))
        merged = low_rank.plus_product(matrix, up, down, self.scale)
        if self.magnitudes is not None:
            merged = low_rank.with_row_norms(merged, lazy_tensor(self.magnitudes))
        result = _by_outputs(module, Stored(merged).view(source.shape)).to(weight.dtype)
        module.weight = nn.Parameter(result, requires_grad=False)
        if self.bias is not None:
            bias = self.bias.float() * self.scale + (0 if module.bias is None else module.bias)
            module.bias = nn.Parameter(bias.to(weight.dtype), requires_grad=False)

    def run_beside(self, module: Any) -> None:
        """Make the module add the update to its result, where that is a plain product. Else merge it."""
        if type(module) not in (nn.Linear, Conv1D) or self.magnitudes is not None:
            self.merge_into(module)
            return

        def add(_: Any, inputs: Any, result: torch.Tensor) -> torch.Tensor:
            inner = nn.functional.linear(inputs[0].float(), self.down.float())
            bias = None if self.bias is None else self.bias.float()
            return (result + self.scale * nn.functional.linear(inner, self.up.float(), bias)).to(result.dtype)

        module.register_forward_hook(add)


def _by_outputs(module: Any, weight: torch.Tensor) -> torch.Tensor:
    """Transpose the weight of a module that stores its outputs last, or transpose it back."""
    return weight.t() if isinstance(module, Conv1D | nn.Embedding) else weight
