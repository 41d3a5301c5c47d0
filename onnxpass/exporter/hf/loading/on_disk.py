"""Building a transformers model whose weights stay in its safetensors files.

transformers' own loading does the renaming, tying, stacking and casting. It is handed stored tensors, which
turn each of those steps into a recipe, so no table of ours can fall behind its own.
"""

import contextlib
import copy
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import utils
from transformers.pytorch_utils import Conv1D

from onnxpass.errors import InputError, one_line
from onnxpass.exporter.hf import transformers_private
from onnxpass.exporter.hf.loading.half_precision import dtype_for
from onnxpass.exporter.hf.loading.location import Location
from onnxpass.exporter.hf.loading.quantized.reading import QuantizedReader
from onnxpass.exporter.weights.stored import Stored, lazy_tensor
from onnxpass.storage.read.safetensors import read_safetensors, shards_of
from onnxpass.tensors import recipes


class NeedsLoading(Exception):
    """The weights cannot stay on disk. The message says why."""


def build(
    loader: Any, config: Any, location: Location, reader: QuantizedReader | None, **options: Any
) -> tuple[Any, dict[str, Any]]:
    """Return what `loader.from_pretrained` does, the model and its report, without reading the weights."""
    if getattr(config, "quantization_config", None):
        raise NeedsLoading("transformers reads its kind of quantization")
    if getattr(config, "transformers_weights", None) or getattr(config, "extra_files", None):
        raise NeedsLoading("its config names its own files of weights")
    tensors: Mapping[str, recipes.Tensor] = read_safetensors(_files(location, reader))
    with _as_needing_values():
        loader, config = _model_class(loader, config, location, trusts=options["trust_remote_code"])
    if reader is not None:
        tensors = reader.dequantized(tensors, _conv1d_paths(loader, config))
    weights = {name: Stored(tensor) for name, tensor in tensors.items()}
    with _as_needing_values():
        model, report = loader.from_pretrained(
            None, config=config, state_dict=weights, ignore_mismatched_sizes=True, **options
        )
    if report["mismatched_keys"]:
        name, found, needed = min(report["mismatched_keys"])
        raise InputError(
            f"{name} has the shape {list(found)} in the checkpoint, and its config gives {list(needed)}; "
            "use the config that the weights were saved with"
        )
    model.name_or_path = model.config.name_or_path = location.name
    if model.can_generate():
        with contextlib.suppress(OSError):
            model.generation_config = _generation_config(location)
    return model, report


@contextlib.contextmanager
def _as_needing_values() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Loading runs the model's own code.
        raise NeedsLoading(f"its loading needs their values ({one_line(error, 200)})") from error


def _conv1d_paths(model_class: Any, config: Any) -> set[str]:
    """Return the paths of the layers that store their weight as [K, N], from the base model on."""
    with torch.device("meta"):
        model = transformers_private.from_config(model_class, copy.deepcopy(config))
    return {path for path, module in model.base_model.named_modules() if isinstance(module, Conv1D)}


def _model_class(loader: Any, config: Any, location: Location, *, trusts: bool) -> tuple[Any, Any]:
    """Return the model class behind an Auto class, and the config for it, which may be the text part.

    An Auto class loads only by name, so it cannot be handed the stored tensors.
    """
    classes = transformers_private.model_classes(loader)
    if classes is None:
        return loader, config
    kind = classes.get(type(config), None)
    # A class that has been registered goes before the checkpoint's own code.
    is_registered = kind is not None and not getattr(kind, "__module__", "").startswith("transformers.")
    remote = trusts and not is_registered and getattr(config, "auto_map", {}).get(loader.__name__)
    if not remote and getattr(kind, "config_class", None) is type(config):
        return kind, config
    # A config forgets its revision. Code in another repository, as in "org/name--file.Class", has its own.
    code = {"code_revision": location.revision} if remote and "--" not in remote else {}
    with torch.device("meta"):
        model = loader.from_config(
            copy.deepcopy(config), trust_remote_code=trusts, attn_implementation="eager", **code
        )
    return type(model), config if type(model.config) is type(config) else config.get_text_config()


def _files(location: Location, reader: QuantizedReader | None) -> list[Path]:
    """Return the checkpoint's safetensors files, downloaded if need be."""
    if single := location.find(utils.SAFE_WEIGHTS_NAME):
        return [single]
    if index := location.find(utils.SAFE_WEIGHTS_INDEX_NAME):
        return [location.find(path.relative_to(index.parent).as_posix()) or path for path in shards_of(index)]
    if reader is not None and (named := location.find(reader.file_name)):
        return [named]
    raise NeedsLoading(f"there is no {utils.SAFE_WEIGHTS_NAME}")


def _generation_config(location: Location) -> Any:
    if location.find(utils.GENERATION_CONFIG_NAME):
        return transformers.GenerationConfig.from_pretrained(location.name, **location.options)
    return transformers_private.generation_config_of_model_config(location.name, **location.options)


def copy_for_cpu(model: Any, dtype: Any) -> Any:
    """Return a copy of the model that reads each weight from its device when it needs it.

    The weights get the dtypes that loading would give them. Computed buffers, such as frequencies, keep
    theirs.
    """
    copies = {id(buffer): buffer.detach().cpu() for buffer in model.buffers()}
    for name, weight in model.state_dict(keep_vars=True).items():
        copied: Any = Stored(lazy_tensor(weight))
        if dtype != model.dtype and weight.is_floating_point():
            copied = copied.to(dtype_for(model, name, dtype))
        is_parameter = isinstance(weight, torch.nn.Parameter)
        copies[id(weight)] = torch.nn.Parameter(copied, requires_grad=False) if is_parameter else copied
    model = copy.deepcopy(model, copies)
    model.config.dtype = dtype
    return model
