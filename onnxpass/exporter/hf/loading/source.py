"""From an id, a folder or a model object to a model, its task, and the files that belong beside it."""

import contextlib
import copy
import dataclasses
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
import transformers

from onnxpass.errors import InputError, OnnxPassError, one_line
from onnxpass.exporter import torch_private
from onnxpass.exporter.hf.loading import matching, on_disk, tasks
from onnxpass.exporter.hf.loading.checkpoints import Location, folder_of_model
from onnxpass.exporter.hf.loading.half_precision import check_no_overflow
from onnxpass.exporter.hf.loading.sentence_modules import config_changes, is_sentence_model
from onnxpass.exporter.ignored_names import Ignored
from onnxpass.exporter.weights.stored import Stored
from onnxpass.framework.options import spelled_out

DTYPES = {"float32": torch.float32, "float16": torch.float16, "bfloat16": torch.bfloat16}
ON_DISK, IN_MEMORY = "on disk", "in memory"
_HUB_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")
_NEEDS_TRUST = "{} needs its own Python code to run; read that code, then pass --trust-remote-code"
_DIFFUSERS_INDEX = "model_index.json"
_OF_DIFFUSERS = (
    "{} is a diffusers model, and this command exports those of transformers; load it with diffusers, and "
    "pass each of its modules to onnxpass.export with an example"
)
_OWN_CODE_UNUSED = "{} has its own Python code, but transformers' {} ran; --trust-remote-code runs its own"


@dataclasses.dataclass(frozen=True)
class Source:
    """A model that is ready to be exported.

    Attributes:
        folder: Holds the files that the model came from, if they are known.
        weights: "on disk" or "in memory". `notes` say what the user would not expect of that.
        missing: The weights that the checkpoint lacks, which are random. No output may depend on one.
        ignored: What the user lets the export leave out.
    """

    model: Any
    task: tasks.Task
    folder: Path | None
    processor: Any = None
    weights: str = IN_MEMORY
    notes: tuple[str, ...] = ()
    missing: frozenset[str] = frozenset()
    ignored: Ignored = dataclasses.field(default_factory=Ignored)
    trusts_code: bool = False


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
    ignore: str | Iterable[str] = (),
) -> Source:
    """Without a `dtype`, a checkpoint is read as float32, unless it `keeps_dtype`."""
    wanted, dtype, ignored = tasks.find_task(task) if task else None, _dtype(dtype), Ignored.read(ignore)
    if processor is not None and not hasattr(processor, "save_pretrained"):
        raise InputError(f"processor takes a tokenizer or a processor, not a {type(processor).__name__}")
    if isinstance(model, str | os.PathLike):
        location = _location(os.fspath(model), revision, subfolder)
        dtype = dtype or (None if keeps_dtype else torch.float32)
        source = _from_name(location, wanted, dtype, trust_remote_code, ignored)
    elif not isinstance(model, transformers.PreTrainedModel):
        raise InputError(
            f"export_pretrained takes a hub id, a folder or a transformers model, not a "
            f"{type(model).__name__}; use onnxpass.export for other modules"
        )
    elif _is_hollow(model):
        model, wanted = _for_task(model, wanted)
        source = _refilled(model, wanted, dtype or model.dtype, revision, subfolder, ignored)
    elif revision or subfolder:
        raise InputError("revision and subfolder choose a checkpoint, and this model has its weights already")
    else:
        source = _from_object(model, wanted, dtype, processor)
    return dataclasses.replace(source, processor=processor, ignored=ignored, trusts_code=trust_remote_code)


def _from_name(
    location: Location, task: tasks.Task | None, dtype: Any, trust: bool, ignored: Ignored
) -> Source:
    """A `dtype` of None is the checkpoint's own."""
    with _as_input_error(location.name):
        config, task, loader = _read_config(location, task, trust)
        source = _from_files(loader, config, location, task, dtype or _own_dtype(config), trust, ignored)
    if not trust and loader.__name__ in getattr(config, "auto_map", ()):
        note = _OWN_CODE_UNUSED.format(location.name, type(source.model).__name__)
        return dataclasses.replace(source, notes=(*source.notes, note))
    return source


def _from_object(model: Any, task: tasks.Task | None, dtype: Any, processor: Any) -> Source:
    folder = folder_of_model(model, processor)
    model, task = _for_task(model, task)
    dtype = dtype or model.dtype
    if dtype == model.dtype and all(w.is_cpu for w in (*model.parameters(), *model.buffers())):
        return Source(model, task, folder)
    converted = on_disk.copy_for_cpu(model, dtype)
    if dtype != model.dtype:
        check_no_overflow(converted)
    return Source(converted, task, folder)


def _for_task(model: Any, wanted: tasks.Task | None) -> tuple[Any, tasks.Task]:
    """The model, or its base model for a task that needs no head, and the task."""
    own = tasks.infer_task((kind.__name__ for kind in type(model).__mro__), model.config)
    if wanted and own and wanted != own:
        if tasks.auto_class(wanted, model.config) != "AutoModel":
            raise InputError(f"a {type(model).__name__} is for {own.name}; load the class for {wanted.name}")
        model = model.base_model
    fallback = tasks.find_task("text-generation" if model.can_generate() else "feature-extraction")
    return model, wanted or own or fallback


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


def _refilled(
    model: Any, task: tasks.Task, dtype: Any, revision: Any, subfolder: Any, ignored: Ignored
) -> Source:
    """The model built once more, from its config and the checkpoint that it names."""
    if not model.name_or_path:
        raise InputError(
            "the model is on the meta device and names no checkpoint; pass the checkpoint's folder in its "
            "place, or use onnxpass.export with `weights`"
        )
    location = _location(model.name_or_path, revision, subfolder)
    with _as_input_error(location.name):
        source = _from_files(type(model), model.config, location, task, dtype, False, ignored)
    shapes = [{name: w.shape for name, w in m.state_dict().items()} for m in (model, source.model)]
    for name, _ in sorted(shapes[0].items() ^ shapes[1].items()):
        raise InputError(
            f"the model is on the meta device, and its {name} is not as its config builds it; "
            "use onnxpass.export with `weights`"
        )
    saved = source.model.state_dict()
    for name, weight in model.named_parameters():
        if not weight.is_meta and name not in source.missing and not _is_as_saved(weight, saved[name]):
            raise InputError(
                f"the model is partly on the meta device, and its {name} differs from that of "
                f"{location.name}; save the model, and export that folder"
            )
    note = f"the model has weights on the meta device, so it was built again, with those of {location.name}"
    return dataclasses.replace(source, notes=(*source.notes, note))


def _is_as_saved(weight: torch.Tensor, saved: torch.Tensor) -> bool:
    """Either may have been rounded when it was loaded."""
    dtype = min(weight.dtype, saved.dtype, key=lambda dtype: dtype.itemsize)
    return bool(torch.equal(weight.detach().to("cpu", dtype), saved.to(dtype)))


def _location(name: str, revision: str | None, subfolder: str | None) -> Location:
    location = Location(name, revision or None, os.fspath(subfolder or "").strip("/"))
    path = Path(name)
    if path.is_file():
        raise InputError(f"{name} is a file; give the folder that holds config.json and the weights")
    config = path / location.subfolder / "config.json"
    if not config.is_file() and (path.is_dir() or not _HUB_ID.fullmatch(name)):
        if path.is_dir():
            _refuse_other_kinds(location)
        raise InputError(f"there is no {config}; give a model's folder, or a hub id")
    if revision and path.is_dir():
        raise InputError(f"{name} is a folder, which has no revisions; leave out --revision")
    return location


def _refuse_other_kinds(location: Location) -> None:
    """Say what a checkpoint without a config is, if its other files tell."""
    if location.find(_DIFFUSERS_INDEX):
        raise InputError(_OF_DIFFUSERS.format(location.name))
    if location.find(transformers.utils.ADAPTER_CONFIG_NAME):
        raise InputError(
            f"{location.name} is an adapter ({transformers.utils.ADAPTER_CONFIG_NAME}) without its base "
            "model; merge the two with peft's merge_and_unload and export the result"
        )


def _read_config(location: Location, task: tasks.Task | None, trust: bool) -> tuple[Any, tasks.Task, Any]:
    """The config, the task, and the auto class for both."""
    name = location.name
    settings, _ = transformers.PreTrainedConfig.get_config_dict(name, **location.options)
    if not settings:
        _refuse_other_kinds(location)
    if "_diffusers_version" in settings and "model_type" not in settings:
        raise InputError(_OF_DIFFUSERS.format(name))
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
    loader: Any,
    saved_config: Any,
    location: Location,
    task: tasks.Task,
    dtype: Any,
    trust: bool,
    ignored: Ignored,
) -> Source:
    config = copy.deepcopy(saved_config)
    matching.check_adapter(location, ignored)
    matching.check_quantization(config, location.name, ignored)
    if task.name == "feature-extraction" and (found := location.find("config.json")):
        config.update({k: v for k, v in config_changes(found.parent).items() if k in config.to_dict()})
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
        missing = matching.with_tied_names(model, report["missing_keys"])
        matching.check_any_loaded(model, location.name, missing, report["unexpected_keys"])
        matching.check_surplus(model, saved_config, location.name, report["unexpected_keys"], ignored)
    check_no_overflow(model, missing)
    computed = [n for n, w in model.named_parameters() if not isinstance(w, Stored) and n not in missing]
    if weights == ON_DISK and computed:
        notes.append(
            f"{len(computed)} weights are in memory, since loading computes them, such as {computed[0]}"
        )
    folder = location.folder(model.config)
    return Source(model, task, folder, weights=weights, notes=tuple(notes), missing=missing)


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
