"""The inputs of text, images and audio, by rules on a model's config and signature."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch

from onnxpass.errors import ExportError
from onnxpass.exporter.hf.capture.families import family_of
from onnxpass.exporter.hf.capture.input_specs import (
    BATCH,
    HEIGHT,
    SEQUENCE,
    WIDTH,
    InputFactory,
    InputSpec,
    Sizes,
    Tensors,
    parameters,
    setting,
)
from onnxpass.exporter.hf.loading.image_size import processor_image_size
from onnxpass.exporter.hf.loading.source import ModelSource

_USUAL_IMAGE_SIZE = 224
# That an image must be at least a patch large is no reason to fix its size.
_SMALLEST_IMAGE = 64
# Feature pyramids add maps of several strides, which only fit at multiples of the largest.
_LARGEST_STRIDE = 32


@dataclasses.dataclass(frozen=True)
class Modalities:
    """A model's inputs, with three sets of sizes: for the capture, and for two trials."""

    inputs: tuple[InputSpec, ...] = ()
    sizes: tuple[Sizes, ...] = ({BATCH: 2}, {BATCH: 1}, {BATCH: 3})

    def adding(self, *inputs: InputSpec, **sizes: tuple[int, ...]) -> "Modalities":
        """Return a copy with more inputs, and three sizes for each new axis."""
        merged = [
            {**old, **{name: new[i] for name, new in sizes.items()}} for i, old in enumerate(self.sizes)
        ]
        return Modalities((*self.inputs, *inputs), tuple(merged))


def find_inputs(
    source: ModelSource, encoder: Any, call: Callable[[Tensors], object], *, fixed_image_size: bool
) -> Modalities:
    """Describe the inputs of `encoder`. `call` runs it, to find out which image sizes it takes."""
    names = parameters(encoder)
    config = encoder.config
    found = Modalities()
    if "input_ids" in names:
        found = _text(found, config, names)
    if "input_values" in names:
        found = _waveform(found, config, names)
    elif "input_features" in names:
        found = _spectrogram(found, config)
    if "pixel_values" in names:
        choices = _images(found, source, config, names, fixed=fixed_image_size)
        found = next((c for c in choices[:-1] if _accepts(source.model, call, c)), choices[-1])
    if not found.inputs:
        raise ExportError(
            f"{type(encoder).__name__} takes no input_ids, pixel_values, input_values or input_features; "
            "export it with onnxpass.export and example inputs"
        )
    return found


def image_shape(config: Any, preferred: tuple[int, int] | None = None) -> tuple[int, int, int]:
    """Return an image's channels, height and width, by the config unless a size is `preferred`."""
    vision = getattr(config, "vision_config", None) or config
    size = preferred or getattr(vision, "image_size", None) or _USUAL_IMAGE_SIZE
    height, width = (size, size) if isinstance(size, int) else size
    return getattr(vision, "num_channels", 3), height, width


def _text(found: Modalities, config: Any, names: Any) -> Modalities:
    longest = setting(config, "max_position_embeddings", 0)
    limits = {SEQUENCE: torch.export.Dim(SEQUENCE, max=longest)} if longest > 0 else None
    inputs = [InputSpec("input_ids", (BATCH, SEQUENCE), "tokens")]
    if "attention_mask" in names:
        inputs.append(InputSpec("attention_mask", (BATCH, SEQUENCE), "mask"))
    if "token_type_ids" in names and setting(config, "type_vocab_size", 0) > 1:
        inputs.append(InputSpec("token_type_ids", (BATCH, SEQUENCE), "types"))
    inputs = [spec._replace(limits=limits) for spec in inputs]
    return found.adding(*inputs, **{SEQUENCE: (7, 4, longest - 2 if 9 < longest < 21 else 19)})


def _waveform(found: Modalities, config: Any, names: Any) -> Modalities:
    if hasattr(config, "num_mel_bins"):  # Despite the name, a spectrogram.
        return found.adding(InputSpec("input_values", (BATCH, config.max_length, config.num_mel_bins)))
    inputs = [InputSpec("input_values", (BATCH, "num_samples"))]
    # Models that normalize over time were trained without a mask, and their processors make none.
    if "attention_mask" in names and getattr(config, "feat_extract_norm", None) == "layer":
        inputs.append(InputSpec("attention_mask", (BATCH, "num_samples"), "mask"))
    return found.adding(*inputs, num_samples=(8000, 4321, 16000))


def _spectrogram(found: Modalities, config: Any) -> Modalities:
    if hasattr(config, "num_mel_bins") and hasattr(config, "max_source_positions"):
        frames = 2 * config.max_source_positions  # The convolutions in front halve them.
        return found.adding(InputSpec("input_features", (BATCH, config.num_mel_bins, frames)))
    names = ("feature_projection_input_dim", "input_feat_per_channel", "num_mel_bins")
    if (width := next((getattr(config, name) for name in names if hasattr(config, name)), None)) is None:
        return found
    return found.adding(InputSpec("input_features", (BATCH, "num_frames", width)), num_frames=(100, 57, 240))


def _images(
    found: Modalities, source: ModelSource, config: Any, names: Any, *, fixed: bool
) -> list[Modalities]:
    """Return the image inputs to try: any size, multiples of a stride, the processor's size, the config's."""
    count = "image_batch_size" if found.inputs else BATCH
    found = found.adding(**{count: (4, 1, 2)}) if found.inputs else found
    channels, height, width = image_shape(config, processor_image_size(source))

    def taking(*size: int | str, **sizes: tuple[int, ...]) -> Modalities:
        mask = (
            [InputSpec("pixel_mask", (count, *size), "mask", optional=True)] if "pixel_mask" in names else []
        )
        limits = {axis: torch.export.Dim(axis, min=min(_SMALLEST_IMAGE, *sizes[axis])) for axis in sizes}
        inputs = (InputSpec("pixel_values", (count, channels, *size)), *mask)
        return found.adding(*(spec._replace(limits=limits) for spec in inputs), **sizes)

    choices = [taking(height, width), taking(*image_shape(config)[1:])]
    if fixed or family_of(config).fixed_image_size:
        return choices
    tall, wide = (-(-size // _LARGEST_STRIDE) * _LARGEST_STRIDE for size in (height, width))
    heights, widths = (tall + 32, tall, tall + 64), (wide + 96, wide, wide + 32)
    odd = taking(HEIGHT, WIDTH, height=(*heights[:2], tall + 51), width=(*widths[:2], wide + 21))
    return [odd, taking(HEIGHT, WIDTH, height=heights, width=widths), *choices]


def _accepts(model: Any, call: Callable[[Tensors], object], choice: Modalities) -> bool:
    """Whether the model runs on these inputs, at the size of the capture and of the larger trial."""
    try:
        for sizes in (choice.sizes[-1], choice.sizes[0]):
            call(InputFactory(model).make(choice.inputs, {**sizes, BATCH: 1}))
    except (ValueError, RuntimeError, AssertionError, IndexError):
        return False
    return True
