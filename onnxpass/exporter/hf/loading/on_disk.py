"""Building a transformers model whose weights stay in its safetensors files.

transformers' own loading does the renaming, tying, stacking and casting. It is handed stored tensors, which
turn each of those steps into a recipe, so no table of ours can fall behind its own.
"""

import contextlib
import copy
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import utils

from onnxpass.errors import InputError, one_line
from onnxpass.exporter import torch_private
from onnxpass.exporter.hf import transformers_private
from onnxpass.exporter.hf.loading.half_precision import dtype_for
from onnxpass.exporter.hf.loading.location import Location
from onnxpass.exporter.verify.eager import as_array
from onnxpass.exporter.weights.stored import Stored
from onnxpass.storage.read.safetensors import read_safetensors, shards_of
from onnxpass.tensors import recipes, tiles


class NeedsLoading(Exception):
    """The weights cannot stay on disk. The message says why."""


def build(loader: Any, config: Any, location: Location, **options: Any) -> tuple[Any, dict[str, Any]]:
    """Return what `loader.from_pretrained` does, the model and its report, without reading the weights."""
    if getattr(config, "quantization_config", None):
        raise NeedsLoading("the checkpoint is quantized")
    if getattr(config, "transformers_weights", None) or getattr(config, "extra_files", None):
        raise NeedsLoading("its config names its own files of weights")
    if utils.is_peft_available() and location.find(utils.ADAPTER_CONFIG_NAME):
        raise NeedsLoading("the checkpoint has an adapter")
    weights = {name: Stored(tensor) for name, tensor in read_safetensors(_files(location)).items()}
    try:
        loader, config = _model_class(loader, config, location, trusts=options["trust_remote_code"])
        model, report = loader.from_pretrained(
            None, config=config, state_dict=weights, ignore_mismatched_sizes=True, **options
        )
    except Exception as error:  # Loading runs the model's own code.
        raise NeedsLoading(f"its loading needs their values ({one_line(error, 200)})") from error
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


def _files(location: Location) -> list[Path]:
    """Return the checkpoint's safetensors files, downloaded if need be."""
    if single := location.find(utils.SAFE_WEIGHTS_NAME):
        return [single]
    if index := location.find(utils.SAFE_WEIGHTS_INDEX_NAME):
        return [location.find(path.relative_to(index.parent).as_posix()) or path for path in shards_of(index)]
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
        copied: Any = Stored(_from_device(weight.detach()))
        if dtype != model.dtype and weight.is_floating_point():
            copied = copied.to(dtype_for(model, name, dtype))
        is_parameter = isinstance(weight, torch.nn.Parameter)
        copies[id(weight)] = torch.nn.Parameter(copied, requires_grad=False) if is_parameter else copied
    model = copy.deepcopy(model, copies)
    model.config.dtype = dtype
    return model


def _from_device(weight: torch.Tensor) -> recipes.Recipe:
    dtype = torch_private.onnx_dtype(weight.dtype)
    return recipes.Recipe(
        lambda box: as_array(weight[box]), dtype, weight.shape, [], tiles.band(weight.shape)
    )
