"""Finding an adapter's files, the base model that it names, and the task that it was trained for."""

import dataclasses
import functools
from pathlib import Path
from typing import Any

import torch
from transformers import utils

from onnxpass.errors import InputError
from onnxpass.exporter.hf.loading import tasks
from onnxpass.exporter.hf.loading.location import Location
from onnxpass.exporter.hf.loading.model_config import locate
from onnxpass.exporter.hf.loading.sentence_modules import is_sentence_model
from onnxpass.exporter.hf.loading.tokenizer_files import tokenizer_files
from onnxpass.exporter.ignored_names import Ignored
from onnxpass.exporter.weights.stored import Stored
from onnxpass.storage.read.safetensors import read_safetensors

_FILES = (utils.ADAPTER_CONFIG_NAME, utils.ADAPTER_SAFE_WEIGHTS_NAME, utils.ADAPTER_WEIGHTS_NAME)
_BASE_WEIGHTS = (
    utils.SAFE_WEIGHTS_NAME,
    utils.SAFE_WEIGHTS_INDEX_NAME,
    utils.WEIGHTS_NAME,
    utils.WEIGHTS_INDEX_NAME,
)
_TASKS = {
    "CAUSAL_LM": "text-generation",
    "SEQ_2_SEQ_LM": "text2text-generation",
    "SEQ_CLS": "text-classification",
    "TOKEN_CLS": "token-classification",
    "QUESTION_ANS": "question-answering",
    "FEATURE_EXTRACTION": "feature-extraction",
}
# What a `PeftModel` puts before the names of the model that it wraps.
_PREFIX = "base_model.model."


@dataclasses.dataclass(frozen=True)
class Adapter:
    """An adapter on disk or on the hub, with the contents of its `adapter_config.json`."""

    location: Location
    settings: dict[str, Any]
    weights_file: Path

    @functools.cached_property
    def tensors(self) -> dict[str, torch.Tensor]:
        """Its tensors, by their paths in the base model."""
        if self.weights_file.name == utils.ADAPTER_WEIGHTS_NAME:
            found = torch.load(self.weights_file, "cpu", weights_only=True)
        else:
            found = {name: Stored(tensor) for name, tensor in read_safetensors([self.weights_file]).items()}
        # Of a saved embedding, peft may also store the copy a second time, and the original that it replaces.
        return {
            name.removeprefix(_PREFIX).replace(".modules_to_save.", "."): tensor
            for name, tensor in found.items()
            if ".original_module." not in name
        }

    def base(self, given: str | None, ignored: Ignored) -> Location:
        """Return where the base model is: where the user says, beside the adapter, or as its settings say."""
        if not given and _has_model(self.location):
            return self.location
        base = locate(given, None, None) if given else self._named_base()
        if base != self.location and find_adapter(base, ignored):
            raise InputError(
                f"the base model {base.name} has an adapter itself; merge that with peft's merge_and_unload, "
                "and pass the result as --base"
            )
        return base

    def _named_base(self) -> Location:
        name = self.settings.get("base_model_name_or_path")
        if not name or not isinstance(name, str):
            raise InputError(f"{self.location.name} is an adapter that names no base model; pass --base")
        revision = None if Path(name).is_dir() else self.settings.get("revision")
        try:
            return locate(name, revision, None)
        except InputError as error:
            raise InputError(
                f"{self.location.name} is an adapter, and its base model {name} is not there; pass --base"
            ) from error

    def task(self, config: Any) -> tasks.Task | None:
        """Return the task that the adapter declares, if a base model with this config has a class for it."""
        if is_sentence_model(self.own_folder(config)):
            return tasks.find_task("feature-extraction")
        if name := _TASKS.get(str(self.settings.get("task_type"))):
            task = tasks.find_task(name)
            return task if tasks.auto_class(task, config) else None
        class_name = (self.settings.get("auto_mapping") or {}).get("base_model_class")
        return tasks.infer_task([str(class_name)], config)

    def labels(self) -> dict[int, str]:
        """Return the names of the classes, if the adapter was saved with a config that has them."""
        names = self.location.read_json(utils.CONFIG_NAME).get("id2label") or {}
        return {int(index): name for index, name in names.items()}

    def folder(self, config: Any) -> Path | None:
        """Return the adapter's folder if it has a tokenizer or processor, which goes before the base's."""
        folder = self.own_folder(config)
        return folder if folder and (tokenizer_files(folder, config) or is_sentence_model(folder)) else None

    def own_folder(self, config: Any) -> Path | None:
        """Return the folder that holds the adapter's files."""
        return self.location.folder(config, utils.ADAPTER_CONFIG_NAME)


def find_adapter(location: Location, ignored: Ignored) -> Adapter | None:
    """Return the adapter at this location, unless there is none or the user leaves it out.

    Raises:
        InputError: It has an adapter's settings without its weights, or the reverse.
    """
    found = {name: file for name in _FILES if (file := location.find(name))}
    if not found:
        return None
    first, *others = found
    is_whole = first == utils.ADAPTER_CONFIG_NAME and bool(others)
    if is_whole and not (ignored.covers(first) and _has_model(location)):
        settings = location.read_json(first)
        if not settings.get("peft_type"):
            raise InputError(f"{found[first]} has no peft_type; save the adapter again with peft")
        settings["peft_type"] = str(settings["peft_type"]).upper()
        return Adapter(location, settings, found[others[0]])
    if not _has_model(location):
        raise InputError(
            f"{location.name} is an adapter, which needs both {_FILES[0]} and {_FILES[1]}; "
            "save it again with peft's save_pretrained"
        )
    ignored.refuse_others(
        [first],
        f"{location.name} has an adapter that the export would leave out",
        f"give it both {_FILES[0]} and {_FILES[1]}",
    )
    return None


def _has_model(location: Location) -> bool:
    """Whether a whole model is there. Trainers often save only its config beside an adapter."""
    return bool(location.find(utils.CONFIG_NAME)) and any(map(location.find, _BASE_WEIGHTS))
