"""Facts about model families that neither their config nor their signature gives."""

from typing import Any, Literal, NamedTuple


class Family(NamedTuple):
    """What one family needs. The defaults suit nearly every model.

    Attributes:
        token_types: What a decoder's `token_type_ids` mark with 1: the image's tokens, or all that follows
            the prompt. Such models let those tokens, or the prompt's, see each other.
        images: How a vision-language model takes its images; see image_layouts.py.
        position_axes: The decoder's `position_ids` has this many rows in front, such as time, height, width.
        fixed_image_size: The model takes other sizes, but works out windows or anchors for each in Python.
    """

    token_types: Literal["image", "answer"] | None = None
    images: Literal["stacked", "by prompt", "padded", "packed"] = "stacked"
    position_axes: int | None = None
    fixed_image_size: bool = False


_FAMILIES = {
    "d_fine": Family(fixed_image_size=True),
    "gemma3": Family(token_types="image"),
    "idefics2": Family(images="by prompt"),
    "idefics3": Family(images="by prompt"),
    "mistral3": Family(images="padded"),
    "paligemma": Family(token_types="answer"),
    "qwen2_5_vl": Family(images="packed", position_axes=3),
    "qwen2_vl": Family(images="packed", position_axes=3),
    "qwen3_5": Family(images="packed", position_axes=3),
    "qwen3_5_moe": Family(images="packed", position_axes=3),
    "qwen3_vl": Family(images="packed", position_axes=3),
    "qwen3_vl_moe": Family(images="packed", position_axes=3),
    "rt_detr": Family(fixed_image_size=True),
    "rt_detr_v2": Family(fixed_image_size=True),
    "smolvlm": Family(images="by prompt"),
    "swin": Family(fixed_image_size=True),
    "swinv2": Family(fixed_image_size=True),
}


def family_of(config: Any) -> Family:
    return _FAMILIES.get(config.model_type, Family())
