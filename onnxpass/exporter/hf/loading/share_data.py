"""`--share-data`: a graph that points at the checkpoint's own files."""

import collections
from pathlib import Path
from typing import Any

import onnx_ir as ir

from onnxpass.errors import InputError
from onnxpass.exporter import torch_private
from onnxpass.exporter.hf.loading.source import ON_DISK, ModelSource
from onnxpass.exporter.weights.stored import Stored
from onnxpass.storage.read.references import real_path
from onnxpass.tensors.dequantizing import has_dequantized
from onnxpass.tensors.files import FileTensor
from onnxpass.tensors.recipes import leaves


def check_shareable(source: ModelSource, output: Path) -> None:
    """Raise `InputError` unless a graph in `output` can point at the checkpoint's files as they are."""
    weights = [weight.tensor for weight in source.model.parameters() if isinstance(weight, Stored)]
    if any(map(has_dequantized, weights)):
        raise InputError("--share-data cannot point at quantized weights, which are repacked; leave it out")
    ranges = [leaf for weight in weights for leaf in leaves(weight) if isinstance(leaf, FileTensor)]
    if source.weights != ON_DISK or not ranges:
        reason = f" ({source.notes[0]})" if source.notes else ""
        raise InputError(f"--share-data needs weights that stay in safetensors files{reason}; leave it out")
    if len({tensor.source.file.folder for tensor in ranges}) > 1 and source.reference is not None:
        raise InputError("--share-data needs the adapter in its base model's folder; leave it out")
    _check_reachable(ranges, output)
    own = _main_dtype(ranges)
    if own != source.model.dtype:
        raise InputError(
            f"--share-data cannot convert the weights; pass --dtype {str(own).removeprefix('torch.')}, "
            "or leave out --share-data"
        )


def _check_reachable(tensors: list[FileTensor], output: Path) -> None:
    """Refuse a file that does not lie inside `output`, since runtimes load external data only from there."""
    for file in dict.fromkeys(tensor.source.file for tensor in tensors):
        if not file.path.is_relative_to(file.folder):
            raise InputError(
                f"--share-data: {file.folder / file.location} is a link that leaves its folder, which "
                "runtimes refuse; get the model with `hf download --local-dir`, or leave out --share-data"
            )
        if not file.path.is_relative_to(real_path(output)):
            raise InputError(
                f"--share-data: a model in {output} cannot reach {file.path}; pass -o {file.folder}, "
                "or leave out --share-data"
            )


def _main_dtype(tensors: list[FileTensor]) -> Any:
    """Return the torch dtype that holds the most bytes. Norms are often kept in float32."""
    sizes = collections.Counter[ir.DataType]()
    for tensor in tensors:
        sizes[tensor.dtype] += tensor.nbytes
    return torch_private.torch_dtype(sizes.most_common(1)[0][0])
