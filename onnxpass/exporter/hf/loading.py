"""From an id, a folder or a model object to a model, its task, and the files that belong beside it."""

import contextlib
import dataclasses
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers

from onnxpass.errors import InputError, OnnxPassError, one_line
from onnxpass.exporter import torch_private
from onnxpass.exporter.errors import warn
from onnxpass.exporter.hf import on_disk, tasks
from onnxpass.exporter.hf.checkpoints import Location, folder_of_model
from onnxpass.exporter.hf.sentence_modules import is_sentence_model
from onnxpass.exporter.hf.tokenizer_files import read_settings
from onnxpass.exporter.weights.stored import Stored
from onnxpass.framework.options import spelled_out

DTYPES = {"float32": torch.float32, "float16": torch.float16, "bfloat16": torch.bfloat16}
ON_DISK, IN_MEMORY = "on disk", "in memory"
_HUB_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")
_INDEX = re.compile(r"\b\d+\b")
_NEEDS_TRUST = "{} needs its own Python code to run; read that code, then pass --trust-remote-code"
_OWN_CODE_UNUSED = "{} has its own Python code, but transformers' {} ran; --trust-remote-code runs its own"


@dataclasses.dataclass(frozen=True)
class Source:
    """`folder` holds the files that the model came from, if they are known.

    `weights` is "on disk" or "in memory", and `notes` say what the user would not expect of that.
    """

    model: Any
    task: tasks.Task
    folder: Path | None
    processor: Any = None
    weights: str = IN_MEMORY
    notes: tuple[str, ...] = ()

    def image_size(self) -> tuple[int, int] | None:
        """The one size that the image processor makes, if there is one."""
        settings: Any = {}
        if self.processor is not None:
            settings = getattr(self.processor, "image_processor", self.processor)
            settings = settings.to_dict() if hasattr(settings, "to_dict") else {}
        elif self.folder:
            settings = read_settings(self.folder / transformers.utils.IMAGE_PROCESSOR_NAME)
        size = settings.get("crop_size") if settings.get("do_center_crop") else settings.get("size")
        if isinstance(size, dict) and size.get("height") and size.get("width"):
            return size["height"], size["width"]
        return None


def load(
    model: Any,
    task: str | None = None,
    dtype: Any = None,
    processor: Any = None,
    *,
    trust_remote_code: bool = False,
    revision: str | None = None,
    subfolder: str | None = None,
    keeps_dtype: bool = False,
) -> Source:
    """Without a `dtype`, a checkpoint is read as float32, unless it `keeps_dtype`."""
    wanted, dtype = tasks.find_task(task) if task else None, _dtype(dtype)
    if processor is not None and not hasattr(processor, "save_pretrained"):
        raise InputError(f"processor takes a tokenizer or a processor, not a {type(processor).__name__}")
    if isinstance(model, str | os.PathLike):
        location = _location(os.fspath(model), revision, subfolder)
        with _as_input_error(location.name):
            config, wanted, loader = _read_config(location, wanted, trust_remote_code)
            dtype = dtype or (_own_dtype(config) if keeps_dtype else torch.float32)
            source = _from_files(loader, config, location, wanted, dtype, trust_remote_code)
        if not trust_remote_code and loader.__name__ in getattr(config, "auto_map", ()):
            note = _OWN_CODE_UNUSED.format(location.name, type(source.model).__name__)
            source = dataclasses.replace(source, notes=(*source.notes, note))
        return dataclasses.replace(source, processor=processor)
    if not isinstance(model, transformers.PreTrainedModel):
        raise InputError(
            f"export_pretrained takes a hub id, a folder or a transformers model, not a "
            f"{type(model).__name__}; use onnxpass.export for other modules"
        )
    is_hollow = _is_hollow(model)
    if (revision or subfolder) and not is_hollow:
        raise InputError("revision and subfolder choose a checkpoint, and this model has its weights already")
    folder = None if is_hollow else folder_of_model(model, needs_tokenizer=processor is None)
    own = tasks.infer_task((kind.__name__ for kind in type(model).__mro__), model.config)
    if wanted and own and wanted != own and tasks.auto_class(wanted, model.config) != "AutoModel":
        raise InputError(f"a {type(model).__name__} is for {own.name}; load the class for {wanted.name}")
    if wanted and own and wanted != own:
        model = model.base_model
    fallback = tasks.find_task("text-generation" if model.can_generate() else "feature-extraction")
    wanted, dtype = wanted or own or fallback, dtype or model.dtype
    if is_hollow:
        return dataclasses.replace(_refilled(model, wanted, dtype, revision, subfolder), processor=processor)
    is_as_wanted = dtype == model.dtype and all(w.is_cpu for w in (*model.parameters(), *model.buffers()))
    return Source(model if is_as_wanted else on_disk.copy_for_cpu(model, dtype), wanted, folder, processor)


def _dtype(dtype: Any) -> Any:
    name = spelled_out(str(dtype).removeprefix("torch."))
    if dtype is not None and name not in DTYPES:
        raise InputError(f"--dtype is one of {', '.join(DTYPES)}, not {name!r}")
    return DTYPES.get(name)


def _own_dtype(config: Any) -> Any:
    return config.dtype if config.dtype in DTYPES.values() else "auto"


def _is_hollow(model: Any) -> bool:
    """Whether it lacks its weights: on the meta device, or offloaded by accelerate."""
    return any(weight.is_meta for weight in model.parameters())


def _refilled(model: Any, task: tasks.Task, dtype: Any, revision: Any, subfolder: Any) -> Source:
    """The model built once more, from its config and the checkpoint that it names."""
    if not model.name_or_path:
        raise InputError(
            "the model is on the meta device and names no checkpoint; pass the checkpoint's folder in its "
            "place, or use onnxpass.export with `weights`"
        )
    location = _location(model.name_or_path, revision, subfolder)
    with _as_input_error(location.name):
        source = _from_files(type(model), model.config, location, task, dtype, False)
    shapes = [{name: w.shape for name, w in m.state_dict().items()} for m in (model, source.model)]
    for name, _ in sorted(shapes[0].items() ^ shapes[1].items()):
        raise InputError(
            f"the model is on the meta device, and its {name} is not as its config builds it; "
            "use onnxpass.export with `weights`"
        )
    note = f"the model has weights on the meta device, so it was built again, with those of {location.name}"
    return dataclasses.replace(source, notes=(*source.notes, note))


def _location(name: str, revision: str | None, subfolder: str | None) -> Location:
    location = Location(name, revision or None, os.fspath(subfolder or "").strip("/"))
    path = Path(name)
    if path.is_file():
        raise InputError(f"{name} is a file; give the folder that holds config.json and the weights")
    config = path / location.subfolder / "config.json"
    if not config.is_file() and (path.is_dir() or not _HUB_ID.fullmatch(name)):
        raise InputError(f"there is no {config}; give a model's folder, or a hub id")
    if revision and path.is_dir():
        raise InputError(f"{name} is a folder, which has no revisions; leave out --revision")
    return location


def _read_config(location: Location, task: tasks.Task | None, trust: bool) -> tuple[Any, tasks.Task, Any]:
    """The config, the task, and the auto class for both."""
    name = location.name
    settings, _ = transformers.PreTrainedConfig.get_config_dict(name, **location.options)
    needs_trust = "auto_map" in settings and not trust
    if needs_trust and settings.get("model_type") not in transformers.CONFIG_MAPPING:
        raise InputError(_NEEDS_TRUST.format(name))
    if not settings and location.subfolder:
        raise InputError(f"{name} has no {location.subfolder}/config.json; check --subfolder")
    config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=trust, **location.options)
    if task is None and (found := location.find("config.json")) and is_sentence_model(found.parent):
        task = tasks.find_task("feature-extraction")  # Its config may still name the class of pretraining.
    task = task or tasks.infer_task(config.architectures or (), config)
    loader = task and tasks.auto_class(task, config)
    if not task or not loader:
        problem = f"has no model for {task.name}" if task else "does not tell its task"
        choices = ", ".join(task.name for task in tasks.tasks_of(config))
        way_out = f"pass --task with one of {choices}" if choices else "load it, and use onnxpass.export"
        raise InputError(f"{name} {problem}; {way_out}")
    if needs_trust and type(config) not in getattr(transformers, loader)._model_mapping:
        raise InputError(_NEEDS_TRUST.format(name))
    return config, task, getattr(transformers, loader)


def _from_files(
    loader: Any, config: Any, location: Location, task: tasks.Task, dtype: Any, trust: bool
) -> Source:
    # The config's own attention may be a kernel, which is code from the hub.
    options = {"dtype": dtype, "trust_remote_code": trust, "attn_implementation": "eager"}
    options["output_loading_info"] = True
    weights, notes = ON_DISK, []
    with torch_private.patching, torch.random.fork_rng([]):  # Loading sets the default type.
        torch.manual_seed(0)  # For the weights that the files lack.
        try:
            model, report = on_disk.build(loader, config, location, **options)
        except on_disk.NeedsLoading as reason:
            weights, notes = IN_MEMORY, [f"the weights were loaded into memory, since {reason}"]
            model, report = loader.from_pretrained(
                location.name, config=config, **location.options, **options
            )
    missing = set(report["missing_keys"])
    _check_names(model, location.name, task, missing, sorted(report["unexpected_keys"]))
    computed = [n for n, w in model.named_parameters() if not isinstance(w, Stored) and n not in missing]
    if weights == ON_DISK and computed:
        notes.append(
            f"{len(computed)} weights are in memory, since loading computes them, such as {computed[0]}"
        )
    return Source(model, task, location.folder(model.config), weights=weights, notes=tuple(notes))


def _check_names(model: Any, name: str, task: tasks.Task, missing: set[str], unused: list[str]) -> None:
    """transformers only logs these, and a verification cannot see them, since both sides share them."""
    own = [key for key, _ in model.named_parameters()]
    if own and missing.issuperset(own):
        found = f", and has {unused[0]}" if unused else ""
        raise InputError(
            f"{name} lacks every weight of a {type(model).__name__}, such as {own[0]}{found}; "
            "save the weights under the model's names"
        )
    if missing:
        warn(
            f"{name} lacks {len(missing)} weights for {task.name}, such as {min(missing)}, so they are random"
        )

    def layer_of(key: str) -> str:
        return _INDEX.sub("*", key.removeprefix(f"{model.base_model_prefix}.").rpartition(".")[0])

    # Another task's head is left out on purpose. A tensor in a kind of layer that the model has is not.
    layers = {layer_of(key) for key in own} - {""}
    if dropped := [key for key in unused if layer_of(key) in layers]:
        warn(
            f"{name} has {len(dropped)} weights that its config leaves out, such as {dropped[0]}; "
            "check that they were saved with this config"
        )


@contextlib.contextmanager
def _as_input_error(name: str) -> Iterator[None]:
    try:
        yield
    except OnnxPassError:
        raise
    except Exception as error:  # The hub's, the file formats' and transformers' errors share no base.
        if "`CONVERSION`" in str(error):  # It points at a report in the log, which the command hides.
            raise InputError(
                f"cannot load {name}: weights that loading joins, such as a mixture's experts, are missing "
                "or differ in shape; --verbose names them"
            ) from error
        place = "" if Path(name).is_dir() else ", which is no folder, from the hub"
        raise InputError(f"cannot load {name}{place}: {one_line(error, 300)}") from error
