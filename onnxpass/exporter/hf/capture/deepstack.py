"""Image features that a decoder adds to the hidden states after each of its first layers.

The model takes a row for each image token and a mask, which gives shapes that depend on data. The exported
decoder takes a row for every token, with zeros for text.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from onnxpass.exporter.hf.capture.input_specs import parameters
from onnxpass.exporter.hf.transformers_private import adding_visual_embeds_everywhere

FEATURES = "deepstack_features"
EMBEDS = "deepstack_embeds"
_ARGUMENT = "deepstack_visual_embeds"


def depth_of(model: Any) -> int:
    """Return how many of the decoder's layers get image features. For most models that is 0."""
    if _ARGUMENT not in parameters(model.get_decoder()):
        return 0
    return len(model.config.vision_config.deepstack_visual_indexes)


@contextlib.contextmanager
def adding(model: Any, embeds: torch.Tensor | None) -> Iterator[None]:
    """Inside the block, the decoder adds these embeddings of `[rows, tokens, depth, width]`, if any."""
    if embeds is None:
        yield
        return

    def give(module: Any, args: Any, kwargs: Any) -> Any:
        return args, kwargs | {_ARGUMENT: embeds.unbind(2)}

    decoder = model.get_decoder()
    with adding_visual_embeds_everywhere(decoder), decoder.register_forward_pre_hook(give, with_kwargs=True):
        yield
