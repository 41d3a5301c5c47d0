"""The one size of image that a model's processor makes, if there is one."""

import contextlib
from typing import Any

import PIL.Image
from transformers import utils
from transformers.models.auto.image_processing_auto import AutoImageProcessor

from onnxpass.exporter.hf.loading.source import ModelSource
from onnxpass.exporter.hf.loading.tokenizer_files import read_settings

_TRIAL_SIZES = ((96, 64), (80, 128))


def processor_image_size(source: ModelSource) -> tuple[int, int] | None:
    """Return the height and width of the processor's images, or None if they vary.

    The processor is run, since each class reads its settings in its own way.
    """
    processor = getattr(source.processor, "image_processor", source.processor)
    # It may be missing, or need torchvision or code of its own. The errors share no base.
    with contextlib.suppress(Exception):
        if processor is None and source.folder:
            processor = AutoImageProcessor.from_pretrained(source.folder, trust_remote_code=False)
        images = (PIL.Image.new("RGB", size) for size in _TRIAL_SIZES)
        shapes = {processor(image, return_tensors="pt")["pixel_values"].shape for image in images}
        return (*shapes.pop()[-2:],) if len(shapes) == 1 and len(min(shapes)) > 3 else None
    return _stated_size(_settings(source, processor))


def _settings(source: ModelSource, processor: Any) -> dict[str, Any]:
    """Return the image processor's settings, from the object or else from the model's files."""
    if hasattr(processor, "to_dict"):
        return dict(processor.to_dict())
    if source.folder is None:
        return {}
    nested = read_settings(source.folder / utils.PROCESSOR_NAME).get("image_processor")
    return nested if isinstance(nested, dict) else read_settings(source.folder / utils.IMAGE_PROCESSOR_NAME)


def _stated_size(settings: dict[str, Any]) -> tuple[int, int] | None:
    size = settings.get("crop_size") if settings.get("do_center_crop") else settings.get("size")
    if isinstance(size, dict) and size.get("height") and size.get("width"):
        return size["height"], size["width"]
    return (size, size) if isinstance(size, int) else None
