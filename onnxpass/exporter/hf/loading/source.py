"""From an id, a folder or a model object to a model, its task, and the files that belong beside it."""

import contextlib
import dataclasses
import functools
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
import transformers

from onnxpass.errors import InputError, OnnxPassError, one_line
from onnxpass.exporter.hf.loading import on_disk, tasks
from onnxpass.exporter.hf.loading.adapters import through_peft
from onnxpass.exporter.hf.loading.adapters.files import Adapter, find_adapter
from onnxpass.exporter.hf.loading.from_files import CheckpointLoader
from onnxpass.exporter.hf.loading.half_precision import check_no_overflow
from onnxpass.exporter.hf.loading.location import Location, folder_of_model
from onnxpass.exporter.hf.loading.model_config import locate, read_config
from onnxpass.exporter.hf.loading.reference import Reference
from onnxpass.exporter.hf.loading.sentence_modules import config_changes
from onnxpass.exporter.ignored_names import Ignored
from onnxpass.framework.options import spelled_out

DTYPES = {"float32": torch.float32, "float16": torch.float16, "bfloat16": torch.bfloat16}
ON_DISK, IN_MEMORY = "on disk", "in memory"
_OWN_CODE_UNUSED = "{} has its own Python code, but transformers' {} ran; --trust-remote-code runs its own"


@dataclasses.dataclass(frozen=True)
class ModelSource:
    """A model that is ready to be exported.

    Attributes:
        folder: Holds the files that the model came from, if they are known.
        weights: "on disk" or "in memory". `notes` say what the user would not expect of that.
        missing: The weights that the checkpoint lacks, which are random. No output may depend on one.
        ignored: What the user lets the export leave out.
        reference: What to verify against, if loading has merged or decoded the model's weights.
        checkpoints: The folders that it was loaded from, an adapter's first. A model object has none.
        has_given_base: Whether the user chose the adapter's base model.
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
    reference: Reference | None = None
    checkpoints: tuple[Path | None, ...] = ()
    has_given_base: bool = False

    @property
    def dtype_name(self) -> str:
        """The dtype of the model's weights, such as "float32"."""
        return str(self.model.dtype).removeprefix("torch.")


def load(
    model: Any,
    task: str | None = None,
    dtype: Any = None,
    processor: Any = None,
    *,
    trust_remote_code: bool = False,
    revision: str | None = None,
    subfolder: str | None = None,
    base: str | os.PathLike[str] | None = None,
    keeps_dtype: bool = False,
    ignore: str | Iterable[str] = (),
) -> ModelSource:
    """Load a model from a hub id, a folder or a model object. The arguments are `export_pretrained`'s.

    Without a `dtype`, a checkpoint is read as float32, or as it was saved if it `keeps_dtype`.
    """
    wanted = tasks.find_task(task) if task else None
    dtype = _dtype(dtype)
    ignored = Ignored.read(ignore)
    if processor is not None and not hasattr(processor, "save_pretrained"):
        raise InputError(f"processor takes a tokenizer or a processor, not a {type(processor).__name__}")
    if isinstance(model, str | os.PathLike):
        location = locate(os.fspath(model), revision, subfolder)
        dtype = dtype or (None if keeps_dtype else torch.float32)
        source = _from_name(location, base, wanted, dtype, trust_remote_code, ignored)
    elif base:
        raise InputError("base is for an adapter's folder or hub id, and this is a model object")
    else:
        source = _from_any_object(model, wanted, dtype, processor, revision, subfolder, ignored)
    return dataclasses.replace(
        source, processor=processor, ignored=ignored, trusts_code=trust_remote_code, has_given_base=bool(base)
    )


def _from_any_object(
    model: Any,
    task: tasks.Task | None,
    dtype: Any,
    processor: Any,
    revision: str | None,
    subfolder: str | None,
    ignored: Ignored,
) -> ModelSource:
    is_adapted = through_peft.is_peft_model(model)
    if not (is_adapted or isinstance(model, transformers.PreTrainedModel)):
        raise InputError(
            f"export_pretrained takes a hub id, a folder, a transformers model or a PeftModel, not a "
            f"{type(model).__name__}; use onnxpass.export for other modules"
        )
    if _is_hollow(model):
        if is_adapted:
            raise InputError("the PeftModel has weights on the meta device; save it, and export that folder")
        model, task = _for_task(model, task)
        return _refilled(model, task, dtype or model.dtype, revision, subfolder, ignored)
    if revision or subfolder:
        raise InputError("revision and subfolder choose a checkpoint, and this model has its weights already")
    if is_adapted:
        return _from_peft_model(through_peft.adapted_model(model), task, dtype, processor)
    return _from_object(model, task, dtype, processor)


def _from_name(
    location: Location, base: Any, task: tasks.Task | None, dtype: Any, trust: bool, ignored: Ignored
) -> ModelSource:
    """Load a checkpoint or an adapter by its folder or hub id. A `dtype` of None is the checkpoint's own."""
    with _as_input_error(location.name):
        adapter = find_adapter(location, ignored)
        if adapter is not None:
            location = adapter.base(base and os.fspath(base), ignored)
        elif base:
            raise InputError(f"{location.name} is no adapter; leave out --base")
    with _as_input_error(location.name, is_base=adapter is not None):
        config, task, loader = read_config(location, task, trust, adapter.task if adapter else None)
        dtype = dtype or _own_dtype(config)
        source = _from_files(loader, config, location, adapter, task, dtype, trust, ignored)
    if not trust and loader.__name__ in getattr(config, "auto_map", ()):
        note = _OWN_CODE_UNUSED.format(location.name, type(source.model).__name__)
        return dataclasses.replace(source, notes=(*source.notes, note))
    return source


def _from_object(model: Any, task: tasks.Task | None, dtype: Any, processor: Any) -> ModelSource:
    """Take a model object as it is, or a copy for the CPU if its device or dtype has to change."""
    folder = folder_of_model(model, processor)
    model, task = _for_task(model, task)
    dtype = dtype or model.dtype
    if dtype == model.dtype and all(w.is_cpu for w in (*model.parameters(), *model.buffers())):
        return ModelSource(model, task, folder)
    converted = on_disk.copy_for_cpu(model, dtype)
    if dtype != model.dtype:
        check_no_overflow(converted)
    return ModelSource(converted, task, folder)


def _from_peft_model(adapted: Any, task: tasks.Task | None, dtype: Any, processor: Any) -> ModelSource:
    """Merge the adapters into a copy of the model inside a `PeftModel`, which shares its weights."""
    if getattr(adapted, "hf_quantizer", None) is not None:
        raise InputError("the PeftModel's base is quantized; save the adapter, and export that folder")
    folder = folder_of_model(adapted, processor)
    adapted, task = _for_task(adapted, task)
    unmerged = functools.partial(on_disk.copy_for_cpu, adapted, dtype or adapted.dtype)
    model = unmerged().eval()
    with torch.no_grad():
        through_peft.merge_layers(model)
    check_no_overflow(model)
    note = "PyTorch ran the model with the adapter unmerged, in peft's layers"
    reference = Reference(lambda: through_peft.runnable_unmerged(unmerged()), note)
    return ModelSource(model, task, folder, reference=reference)


def _for_task(model: Any, wanted: tasks.Task | None) -> tuple[Any, tasks.Task]:
    """Return the model, or its base model for a task that needs no head, and the task."""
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
    """Whether the model lacks its weights: it is on the meta device, or offloaded by accelerate."""
    return any(weight.is_meta for weight in model.parameters())


def _refilled(
    model: Any, task: tasks.Task, dtype: Any, revision: Any, subfolder: Any, ignored: Ignored
) -> ModelSource:
    """Build a hollow model again, from its config and the checkpoint that it names."""
    if not model.name_or_path:
        raise InputError(
            "the model is on the meta device and names no checkpoint; pass the checkpoint's folder in its "
            "place, or use onnxpass.export with `weights`"
        )
    location = locate(model.name_or_path, revision, subfolder)
    with _as_input_error(location.name):
        adapter = find_adapter(location, ignored)
        source = _from_files(type(model), model.config, location, adapter, task, dtype, False, ignored)
    shapes = [{name: w.shape for name, w in m.state_dict().items()} for m in (model, source.model)]
    if changed := sorted(name for name, _ in shapes[0].items() ^ shapes[1].items()):
        raise InputError(
            f"the model is on the meta device, and its {changed[0]} is not as its config builds it; "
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
    return dataclasses.replace(source, notes=(*source.notes, note), checkpoints=())


def _is_as_saved(weight: torch.Tensor, saved: torch.Tensor) -> bool:
    """Whether two weights are equal in the narrower of their dtypes, as loading may have rounded either."""
    dtype = min(weight.dtype, saved.dtype, key=lambda dtype: dtype.itemsize)
    return bool(torch.equal(weight.detach().to("cpu", dtype), saved.to(dtype)))


def _from_files(
    loader: Any,
    config: Any,
    location: Location,
    adapter: Adapter | None,
    task: tasks.Task,
    dtype: Any,
    trust: bool,
    ignored: Ignored,
) -> ModelSource:
    """Load the checkpoint at `location`, with the adapter if there is one."""
    adapter_folder = adapter and adapter.folder(config)
    changes = {}
    if task.name == "feature-extraction" and (found := location.find("config.json")):
        wanted = config_changes(adapter_folder or found.parent)
        changes = {name: value for name, value in wanted.items() if name in config.to_dict()}
    loaded = CheckpointLoader(loader, config, changes, location, adapter, dtype, trust, ignored).load()
    reference = loaded.reference
    if reference is not None:
        reference = reference._replace(load=_as_input_error(location.name)(reference.load))
    folder = location.folder(loaded.model.config)
    own = [adapter.own_folder(config)] if adapter and adapter.location != location else []
    return ModelSource(
        loaded.model,
        task,
        adapter_folder or folder,
        weights=ON_DISK if loaded.is_on_disk else IN_MEMORY,
        notes=tuple(loaded.notes),
        missing=loaded.missing,
        reference=reference,
        checkpoints=(*own, folder),
    )


@contextlib.contextmanager
def _as_input_error(name: str, *, is_base: bool = False) -> Iterator[None]:
    """Turn any failure of loading into an `InputError` of one line."""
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
        if is_base:
            raise InputError(
                f"cannot load the adapter onto {name}{place}: {one_line(error, 300)}; --base names another"
            ) from error
        raise InputError(f"cannot load {name}{place}: {one_line(error, 300)}") from error
