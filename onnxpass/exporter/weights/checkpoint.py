"""The `weights` of `export`: a module's parameters and buffers, taken from safetensors files by name."""

import contextlib
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import onnx_ir as ir
import torch

from onnxpass.errors import ExportError, InputError, did_you_mean
from onnxpass.exporter import torch_private
from onnxpass.exporter.ignored_names import Ignored
from onnxpass.exporter.inputs import trees
from onnxpass.exporter.weights.stored import Stored
from onnxpass.storage.read.safetensors import read_safetensors, shards_of

Checkpoint = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]


@contextlib.contextmanager
def with_weights(model: torch.nn.Module, checkpoint: Checkpoint, ignored: Ignored) -> Iterator[None]:
    """Inside the block, give the module the checkpoint's values, in its own dtypes, without reading them."""
    stored = _replacements(model, checkpoint, ignored)
    stores = [(s, dict(s)) for module in model.modules() for s in torch_private.weight_stores(module)]
    try:
        for store, before in stores:
            store.update({n: stored[id(w)] for n, w in before.items() if stored.get(id(w)) is not None})
        yield
    except ExportError as error:
        if not re.search(r"devices?\b.*\bmeta\b", error.problem):
            raise
        # Its own way out names `fallback`, which cannot use weights.
        raise ExportError(
            f"{error.problem}; {_left_on_meta(model)} is no parameter or buffer, so the checkpoint cannot "
            "fill it; make it on the CPU"
        ) from error
    finally:
        for store, before in stores:
            store.update(before)


def _replacements(model: torch.nn.Module, checkpoint: Checkpoint, ignored: Ignored) -> dict[int, Any]:
    """Map the id of each of the module's weights to its stored tensor, or None. Refuses a mismatch."""
    found = {name: Stored(tensor) for name, tensor in read_safetensors(_files(checkpoint)).items()}
    own = dict(model.named_parameters(remove_duplicate=False))
    own |= dict(model.named_buffers(remove_duplicate=False))
    names: dict[int, list[str]] = {}  # A tied weight has several, and may be saved under any.
    for name, weight in own.items():
        names.setdefault(id(weight), []).append(name)
    stored = {key: _stored_for(own[tied[0]], tied, found) for key, tied in names.items()}
    saved = model.state_dict().keys()
    kept = [tied[0] for key, tied in names.items() if stored[key] is None and tied[0] in saved]
    ignored.refuse_others(
        kept, "the checkpoint lacks weights, which keep the module's values", "save them too"
    )
    ignored.refuse_others(
        found.keys() - own.keys(),
        "the checkpoint has tensors that the module lacks",
        "build it as it was saved",
    )
    return stored


def _left_on_meta(model: torch.nn.Module) -> str:
    """Name a tensor of the module that is on the meta device and is no parameter or buffer."""
    for path, module in model.named_modules():
        for name, value in vars(module).items():
            if isinstance(value, torch.Tensor) and value.is_meta:
                return f"{path}.{name}".lstrip(".")
    return "the tensor on the meta device"


def _files(checkpoint: Checkpoint) -> list[Path]:
    """Return the safetensors files that a file, a folder, an index or a list of these names."""
    if isinstance(checkpoint, list | tuple):
        return [file for part in checkpoint for file in _files(part)]
    if not isinstance(checkpoint, str | os.PathLike):
        raise InputError(f"weights takes the path of safetensors files, not a {type(checkpoint).__name__}")
    path = Path(checkpoint)
    if not path.is_dir():
        return shards_of(path) if path.suffix == ".json" else [path]
    if len(indices := list(path.glob("*.safetensors.index.json"))) == 1:
        return shards_of(indices[0])
    if not (files := sorted(path.glob("*.safetensors"))):
        raise InputError(f"{path} holds no .safetensors file; save the module's state_dict there")
    return files


def _stored_for(weight: torch.Tensor, names: list[str], found: Mapping[str, Stored]) -> Any:
    """Return the stored tensor for a weight with these tied names, or None if the checkpoint lacks it."""
    present = [name for name in names if name in found]
    if not present:
        if weight.is_meta:
            raise InputError(
                f"{names[0]} is on the meta device and not in the checkpoint{did_you_mean(names[0], found)}"
                "; save it there, or give the module that tensor on the CPU"
            )
        return None
    first, *others = present
    if found[first].shape != weight.shape:
        raise InputError(
            f"{first} has the shape {list(found[first].shape)} in the checkpoint and {list(weight.shape)} in "
            "the module; build the module as it was saved"
        )
    for other in others:
        if not torch.equal(found[first], found[other]):
            raise InputError(
                f"{first} and {other} are one tensor in the module and differ in the checkpoint; untie them"
            )
    values = found[first].to(weight.dtype)
    is_parameter = isinstance(weight, torch.nn.Parameter)
    return torch.nn.Parameter(values, requires_grad=False) if is_parameter else values


def example_on_cpu(arguments: Any, *, needs_values: bool) -> Any:
    """Replace the example's tensors on the meta device by zeros, which are valid indices."""
    on_meta = {leaf.path: leaf.value for leaf in trees.tensors(arguments) if leaf.value.is_meta}
    if on_meta and needs_values:
        raise InputError("verify needs an example with values; make it on the CPU, and not the meta device")
    zeros = {path: torch.zeros_like(tensor, device="cpu") for path, tensor in on_meta.items()}
    return trees.rebuild(arguments, zeros) if zeros else arguments


def require_values(model: ir.Model) -> None:
    """Refuse a model that uses a tensor on the meta device, which no checkpoint could fill."""
    for name, value in model.graph.initializers.items():
        if value.uses() and getattr(getattr(value.const_value, "raw", None), "is_meta", False):
            raise InputError(f"{name} is on the meta device and has no values; give the module it on the CPU")
