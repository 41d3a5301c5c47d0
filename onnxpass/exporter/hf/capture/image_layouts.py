"""The ways in which vision-language models take their images."""

import contextlib
import math
from collections.abc import Iterator
from typing import Any

import onnx_ir as ir
import torch
import transformers

from onnxpass.exporter.hf.capture.image_loop import loop_over_images
from onnxpass.exporter.hf.capture.input_specs import (
    BATCH,
    HEIGHT,
    WIDTH,
    InputFactory,
    InputSpec,
    Sizes,
    Tensors,
    parameters,
)
from onnxpass.exporter.hf.capture.modalities import image_shape
from onnxpass.exporter.hf.transformers_private import implementation, interpolation_taps

IMAGES = "num_images"
_PATCHES = "num_patches"
# With "flash" in its name, an implementation is handed the segments and not a loop over them.
_SEGMENTED_ATTENTION = "onnxpass_flash_by_mask"


class Stacked:
    """Images of one size, along the first axis. The other layouts derive from this one.

    Attributes:
        inputs: The vision encoder's, as they are captured at `sizes`.
    """

    def __init__(self, model: Any) -> None:
        self._model = model
        self.sizes: Sizes = {BATCH: 2, IMAGES: 3}
        self.inputs = self._describe()

    def _describe(self, *count: str) -> list[InputSpec]:
        """Return the vision encoder's inputs. `count` has the axes that stand before the images' own."""
        channels, *size = image_shape(self._model.config)
        inputs = [InputSpec("pixel_values", (*count, IMAGES, channels, *size))]
        if "pixel_attention_mask" in parameters(self._model.base_model.get_image_features):
            inputs.append(InputSpec("pixel_attention_mask", (*count, IMAGES, *size), "flags"))
        return inputs

    def make(self, factory: InputFactory, prompts: int, count: int) -> Tensors:
        """Make what the processor gives for `count` images in each prompt, with the same sizes in each."""
        return factory.make(self.inputs, {IMAGES: prompts * count})

    def example(self) -> Tensors:
        """Make the inputs to capture with."""
        return InputFactory(self._model).make(self.inputs, self.sizes)

    @contextlib.contextmanager
    def capturable(self, inputs: Tensors) -> Iterator[dict[str, Any]]:
        """Yield the arguments with which `get_image_features` can be captured inside the block."""
        yield inputs

    def finish(self, model: ir.Model) -> None:
        """Give the captured graph the processor's interface."""


class ByPrompt(Stacked):
    """Images of one size, with an axis for the prompts in front."""

    def _describe(self, *count: str) -> list[InputSpec]:
        return super()._describe(BATCH)

    def make(self, factory: InputFactory, prompts: int, count: int) -> Tensors:
        return factory.make(self.inputs, {BATCH: prompts, IMAGES: count})


class Padded(Stacked):
    """Images padded to one size, with `image_sizes`. One image is captured, and an ONNX Loop runs that."""

    def _describe(self, *count: str) -> list[InputSpec]:
        config = self._model.config
        self._cell = config.vision_config.patch_size * getattr(config, "spatial_merge_size", 1)
        self.sizes = {HEIGHT: 2 * self._cell, WIDTH: 3 * self._cell}
        limits = {name: torch.export.Dim(name, min=self._cell) for name in self.sizes}
        return [InputSpec("pixel_values", (1, image_shape(config)[0], HEIGHT, WIDTH), limits=limits)]

    def make(self, factory: InputFactory, prompts: int, count: int) -> Tensors:
        sizes = self._cell * torch.tensor(
            [(1 + index % 2, 2 - index % 2) for index in range(count)] * prompts
        )
        shape = (len(sizes), self.inputs[0].shape[1], *sizes.amax(0).tolist())
        return factory.make([InputSpec("pixel_values", shape)], {}) | {"image_sizes": sizes}

    @contextlib.contextmanager
    def capturable(self, inputs: Tensors) -> Iterator[dict[str, Any]]:
        yield inputs | {"image_sizes": [tuple(inputs["pixel_values"].shape[-2:])]}

    def finish(self, model: ir.Model) -> None:
        loop_over_images(model, IMAGES)


class Packed(Stacked):
    """The patches of all images in one list, with `image_grid_thw`, in the order of their merged cells.

    The model works out positions and windows in Python, unless it is given them. Here tensors do that.
    """

    def _describe(self, *count: str) -> list[InputSpec]:
        vision = self._vision = self._model.config.vision_config
        width = vision.in_channels * vision.temporal_patch_size * vision.patch_size**2
        limits = {_PATCHES: vision.spatial_merge_size**2 * torch.export.Dim("num_image_tokens", min=1)}
        return [
            InputSpec("pixel_values", (_PATCHES, width), limits=limits),
            InputSpec("image_grid_thw", (IMAGES, 3)),
        ]

    def make(self, factory: InputFactory, prompts: int, count: int) -> Tensors:
        merge = self._vision.spatial_merge_size
        # Larger than a window and no multiple of it, so that some windows are cut.
        grids = [(1, merge * (5 - 2 * (index % 2)), merge * (3 + 3 * (index % 2))) for index in range(count)]
        patches = factory.make(self.inputs[:1], {_PATCHES: prompts * sum(map(math.prod, grids))})
        return patches | {"image_grid_thw": torch.tensor(grids * prompts)}

    def example(self) -> Tensors:
        return self.make(InputFactory(self._model), 1, 2)

    @contextlib.contextmanager
    def capturable(self, inputs: Tensors) -> Iterator[dict[str, Any]]:
        transformers.AttentionInterface.register(_SEGMENTED_ATTENTION, _attend_within_segments)
        with implementation(self._model, "attn", _SEGMENTED_ATTENTION):
            yield inputs | self._places(inputs["pixel_values"].shape[0], inputs["image_grid_thw"])

    def _places(self, count: int, grids: torch.Tensor) -> dict[str, Any]:
        """Compute each patch's position, and numbers for its frame and window in place of their bounds."""
        merge = self._vision.spatial_merge_size
        sizes = grids.prod(1)
        index = torch.arange(count)
        image = (index[:, None] >= sizes.cumsum(0)).sum(1)
        _, height, width = grids[image].unbind(1)
        in_frame = (index - (sizes.cumsum(0) - sizes)[image]) % (height * width)
        frame = index - in_frame
        cell = in_frame // merge**2
        in_cell = in_frame % merge**2
        row = cell // (width // merge)
        column = cell % (width // merge)
        positions = torch.stack([row * merge + in_cell // merge, column * merge + in_cell % merge], 1)
        places = {"position_ids": positions, "cu_seqlens": frame, "max_seqlen": 0}
        if window := getattr(self._vision, "window_size", 0) // merge // self._vision.patch_size:
            places["cu_window_seqlens"] = frame + row // window * (width // merge) + column // window
            # A mask needs no sorting by window.
            places |= {"window_index": torch.arange(count // merge**2), "max_window_seqlen": 0}
        for tower in self._model.base_model.children():
            if hasattr(tower, "num_grid_per_side"):
                places |= _table_taps(tower, positions, height, width)
        return places


def _table_taps(tower: Any, positions: torch.Tensor, height: torch.Tensor, width: torch.Tensor) -> Tensors:
    """Compute which entries of a square table of learned positions each patch mixes, and by how much."""
    rows, row_weights = interpolation_taps(tower, positions[:, 0], height)
    columns, column_weights = interpolation_taps(tower, positions[:, 1], width)
    return {
        "interp_indices": (rows[:, :, None] * tower.num_grid_per_side + columns[:, None]).flatten(1),
        "interp_weights": (row_weights[:, :, None] * column_weights[:, None]).flatten(1),
    }


def _attend_within_segments(
    module: Any, query: Any, key: Any, value: Any, *, scaling: float, cu_seq_lens_q: Any, **_: Any
) -> tuple[torch.Tensor, None]:
    """Compute attention under a mask. `cu_seq_lens_q` holds each patch's segment, from `_places`."""
    scores = query @ key.transpose(2, 3) * scaling
    scores = scores.masked_fill(cu_seq_lens_q[:, None] != cu_seq_lens_q, torch.finfo(scores.dtype).min)
    return (scores.softmax(-1, torch.float32).to(value.dtype) @ value).transpose(1, 2), None


LAYOUTS = {"stacked": Stacked, "by prompt": ByPrompt, "padded": Padded, "packed": Packed}
