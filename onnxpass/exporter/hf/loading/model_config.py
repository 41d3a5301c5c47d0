"""Finding a checkpoint's config by its name, and choosing the task and the class that loads it."""

import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import transformers

from onnxpass.errors import InputError
from onnxpass.exporter.hf import transformers_private
from onnxpass.exporter.hf.loading import tasks
from onnxpass.exporter.hf.loading.location import Location
from onnxpass.exporter.hf.loading.sentence_modules import is_sentence_model

_HUB_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")
_NEEDS_TRUST = "{} needs its own Python code to run; read that code, then pass --trust-remote-code"
_DIFFUSERS_INDEX = "model_index.json"
_OF_DIFFUSERS = (
    "{} is a diffusers model, and this command exports those of transformers; load it with diffusers, and "
    "pass each of its modules to onnxpass.export with an example"
)


def locate(name: str, revision: str | None, subfolder: str | None) -> Location:
    """Return where a checkpoint or an adapter is.

    Raises `InputError` if the name is neither a model's folder nor a hub id.
    """
    location = Location(name, revision or None, os.fspath(subfolder or "").strip("/"))
    path = Path(name)
    if path.is_file():
        raise InputError(f"{name} is a file; give the folder that holds config.json and the weights")
    config = path / location.subfolder / "config.json"
    has_config = config.is_file() or config.with_name(transformers.utils.ADAPTER_CONFIG_NAME).is_file()
    if not has_config and (path.is_dir() or not _HUB_ID.fullmatch(name)):
        if path.is_dir():
            _refuse_diffusers(location)
        raise InputError(f"there is no {config}; give a model's folder, or a hub id")
    if revision and path.is_dir():
        raise InputError(f"{name} is a folder, which has no revisions; leave out --revision")
    return location


def _refuse_diffusers(location: Location) -> None:
    if location.find(_DIFFUSERS_INDEX):
        raise InputError(_OF_DIFFUSERS.format(location.name))


def read_config(
    location: Location,
    task: tasks.Task | None,
    trust: bool,
    adapters_task: Callable[[Any], tasks.Task | None] | None = None,
) -> tuple[Any, tasks.Task, Any]:
    """Return the checkpoint's config, its task unless one is given, and the Auto class for both.

    `adapters_task` gets the config, and its answer goes before the checkpoint's own task.
    """
    name = location.name
    settings = _read_settings(location)
    needs_trust = "auto_map" in settings and not trust
    if needs_trust and settings.get("model_type") not in transformers.CONFIG_MAPPING:
        raise InputError(_NEEDS_TRUST.format(name))
    config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=trust, **location.options)
    task = task or (adapters_task and adapters_task(config)) or _own_task(location, config)
    class_name = task and tasks.auto_class(task, config)
    if not task or not class_name:
        raise InputError(f"{name} {_why_no_class(task, config)}")
    loader = getattr(transformers, class_name)
    if needs_trust and type(config) not in transformers_private.model_classes(loader):
        raise InputError(_NEEDS_TRUST.format(name))
    return config, task, loader


def _read_settings(location: Location) -> dict[str, Any]:
    """Read `config.json` without running any code, and refuse what is no transformers model."""
    settings: dict[str, Any]
    settings, _ = transformers.PreTrainedConfig.get_config_dict(location.name, **location.options)
    if not settings:
        _refuse_diffusers(location)
        if location.subfolder:
            raise InputError(f"{location.name} has no {location.subfolder}/config.json; check --subfolder")
    if "_diffusers_version" in settings and "model_type" not in settings:
        raise InputError(_OF_DIFFUSERS.format(location.name))
    return settings


def _own_task(location: Location, config: Any) -> tasks.Task | None:
    found = location.find("config.json")
    if found and is_sentence_model(found.parent):
        return tasks.find_task("feature-extraction")  # Its config may still name the class of pretraining.
    return tasks.infer_task(config.architectures or (), config)


def _why_no_class(task: tasks.Task | None, config: Any) -> str:
    problem = f"has no model for {task.name}" if task else "does not tell its task"
    choices = ", ".join(choice.name for choice in tasks.tasks_of(config))
    way_out = f"pass --task with one of {choices}" if choices else "load it, and use onnxpass.export"
    return f"{problem}; {way_out}"
