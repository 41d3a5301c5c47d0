"""From an id, a folder or a model object to a model, its task, and the files that belong beside it."""

import contextlib
import copy
import dataclasses
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers

from onnxpass.errors import InputError, OnnxPassError, one_line
from onnxpass.exporter.errors import warn
from onnxpass.exporter.hf import tasks
from onnxpass.exporter.hf.checkpoints import folder_of_model, folder_of_name
from onnxpass.exporter.hf.tokenizer_files import read_settings

DTYPES = {"float32": torch.float32, "float16": torch.float16, "bfloat16": torch.bfloat16}
_HUB_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")
_NEEDS_TRUST = "{} needs its own Python code to run; read that code, then pass --trust-remote-code"
_DTYPE_ALIASES = {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16"}


@dataclasses.dataclass(frozen=True)
class Source:
    """`folder` holds the files that the model came from, if they are known."""

    model: Any
    task: tasks.Task
    folder: Path | None
    processor: Any = None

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
) -> Source:
    wanted, dtype = tasks.find_task(task) if task else None, _dtype(dtype)
    if processor is not None and not hasattr(processor, "save_pretrained"):
        raise InputError(f"processor takes a tokenizer or a processor, not a {type(processor).__name__}")
    if isinstance(model, str | os.PathLike):
        name = os.fspath(model)
        model, wanted = _from_files(name, wanted, dtype or torch.float32, trust_remote_code)
        return Source(model, wanted, folder_of_name(name, model.config), processor)
    if not isinstance(model, transformers.PreTrainedModel):
        raise InputError(
            f"export_pretrained takes a hub id, a folder or a transformers model, not a "
            f"{type(model).__name__}; use onnxpass.export for other modules"
        )
    if model.device.type != "cpu":
        raise InputError(f"the model is on {model.device}; move it to the CPU first")
    folder = folder_of_model(model, needs_tokenizer=processor is None)
    own = tasks.infer_task((kind.__name__ for kind in type(model).__mro__), model.config)
    if wanted and own and wanted != own and tasks.auto_class(wanted, model.config) != "AutoModel":
        raise InputError(f"a {type(model).__name__} is for {own.name}; load the class for {wanted.name}")
    if wanted and own and wanted != own:
        model = model.base_model
    fallback = tasks.find_task("text-generation" if model.can_generate() else "feature-extraction")
    return Source(_cast(model, dtype), wanted or own or fallback, folder, processor)


def _dtype(dtype: Any) -> Any:
    name = str(dtype).removeprefix("torch.")
    if dtype is not None and _DTYPE_ALIASES.get(name, name) not in DTYPES:
        raise InputError(f"--dtype is one of {', '.join(DTYPES)}, not {name!r}")
    return DTYPES.get(_DTYPE_ALIASES.get(name, name))


def _cast(model: Any, dtype: Any) -> Any:
    """A copy, with the types that loading would give: computed buffers, such as frequencies, keep theirs."""
    if dtype in (None, model.dtype):
        return model
    model = copy.deepcopy(model)
    kept = set(model._keep_in_fp32_modules or ()) if dtype == torch.float16 else set()
    for name, tensor in model.state_dict(keep_vars=True).items():
        if tensor.is_floating_point() and not kept.intersection(name.split(".")):
            tensor.data = tensor.data.to(dtype)
    model.config.dtype = dtype
    return model


def _from_files(name: str, task: tasks.Task | None, dtype: Any, trust: bool) -> tuple[Any, tasks.Task]:
    path = Path(name)
    if path.is_file():
        raise InputError(f"{name} is a file; give the folder that holds config.json and the weights")
    if not (path / "config.json").is_file() and (path.is_dir() or not _HUB_ID.fullmatch(name)):
        raise InputError(f"there is no {path / 'config.json'}; give a model's folder, or a hub id")
    with _as_input_error(name):
        settings, _ = transformers.PreTrainedConfig.get_config_dict(name)
        needs_trust = "auto_map" in settings and not trust
        if needs_trust and settings.get("model_type") not in transformers.CONFIG_MAPPING:
            raise InputError(_NEEDS_TRUST.format(name))
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=trust)
        task = task or tasks.infer_task(config.architectures or (), config)
        loader = task and tasks.auto_class(task, config)
        if not task or not loader:
            problem = f"has no model for {task.name}" if task else "does not tell its task"
            choices = ", ".join(task.name for task in tasks.tasks_of(config))
            way_out = f"pass --task with one of {choices}" if choices else "load it, and use onnxpass.export"
            raise InputError(f"{name} {problem}; {way_out}")
        if needs_trust and type(config) not in getattr(transformers, loader)._model_mapping:
            raise InputError(_NEEDS_TRUST.format(name))
        with torch.random.fork_rng([]):
            torch.manual_seed(0)  # For the weights that the files lack.
            model, report = getattr(transformers, loader).from_pretrained(
                name,
                dtype=dtype,
                trust_remote_code=trust,
                output_loading_info=True,
                attn_implementation="eager",  # The config's own may be a kernel, which is code from the hub.
            )
    if missing := sorted(report["missing_keys"]):
        warn(f"{name} lacks {len(missing)} weights for {task.name}, such as {missing[0]}, so they are random")
    return model, task


@contextlib.contextmanager
def _as_input_error(name: str) -> Iterator[None]:
    try:
        yield
    except OnnxPassError:
        raise
    except Exception as error:  # The hub's, the file formats' and transformers' errors share no base.
        place = "" if Path(name).is_dir() else ", which is no folder, from the hub"
        raise InputError(f"cannot load {name}{place}: {one_line(error, 300)}") from error
