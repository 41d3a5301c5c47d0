"""Applying an adapter's files to a loaded model: merged for the export, or unmerged to verify it."""

import warnings
from typing import Any, NamedTuple

import torch
from transformers import utils

from onnxpass.errors import InputError
from onnxpass.exporter.hf.loading.adapters import lora, through_peft
from onnxpass.exporter.hf.loading.adapters.files import Adapter
from onnxpass.exporter.hf.loading.adapters.lora_settings import NeedsPeft
from onnxpass.exporter.ignored_names import Ignored


class Merged(NamedTuple):
    """How an adapter was merged.

    Attributes:
        replaced: The weights that it gave whole.
        needed_peft: Why peft had to load all weights, if it did.
        runs_in_peft: Whether peft is installed, and can put this adapter into this model.
    """

    replaced: set[str]
    needed_peft: str | None
    runs_in_peft: bool


def merge_adapter(model: Any, adapter: Adapter, ignored: Ignored) -> Merged:
    """Merge the adapter into the model's weights.

    Raises:
        InputError: It does not fit the model, cannot be merged, or needs peft, which is not installed.
    """
    saved = lora.saved_weights(model, adapter)
    lora.resize(model, adapter, saved)
    labels = adapter.labels()
    if labels and len(labels) == model.config.num_labels:
        model.config.id2label = labels
        model.config.label2id = {name: index for index, name in labels.items()}
    try:
        updates = lora.read_updates(model, adapter, ignored)
    except NeedsPeft as reason:
        if not utils.is_peft_available():
            raise InputError(
                f"the adapter {adapter.location.name} {reason}, which only peft can merge; "
                "run `pip install peft`"
            ) from None
        through_peft.read_into_memory(model)
        through_peft.inject(model, adapter, ignored)
        with torch.no_grad():
            through_peft.merge_layers(model)
        return Merged(set(saved), str(reason), runs_in_peft=True)
    lora.replace_weights(model, saved)
    for module, update in updates.items():
        update.merge_into(module)
    return Merged(set(saved), None, utils.is_peft_available() and lora.has_own_names(model, adapter))


def attach_adapter(model: Any, adapter: Adapter, merged: Merged, ignored: Ignored) -> None:
    """Make a fresh base model run the adapter unmerged: in peft's own layers, if that can be."""
    saved = lora.saved_weights(model, adapter)
    lora.resize(model, adapter, saved)
    with warnings.catch_warnings(action="ignore"):  # Merging has given them.
        if merged.runs_in_peft:
            vectors = {name for name, weight in model.state_dict().items() if weight.ndim < 2}
            through_peft.read_into_memory(model, None if merged.needed_peft else merged.replaced | vectors)
            through_peft.inject(model, adapter, Ignored(["*"]))
            return
        updates = lora.read_updates(model, adapter, ignored)
    lora.replace_weights(model, saved)
    for module, update in updates.items():
        update.run_beside(module)
