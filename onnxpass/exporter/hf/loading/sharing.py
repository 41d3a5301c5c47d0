"""`--share-data`: a graph that points at the checkpoint's own files."""

import collections
from pathlib import Path

import onnx_ir as ir

from onnxpass.errors import InputError
from onnxpass.exporter import torch_private
from onnxpass.exporter.hf.loading.source import ON_DISK, Source
from onnxpass.exporter.weights.stored import Stored
from onnxpass.storage.read.references import real_path
from onnxpass.tensors.files import FileTensor
from onnxpass.tensors.recipes import leaves


def check_shareable(source: Source, output: Path) -> None:
    """Refuse before the export what the save would refuse after it, and a copy in place of sharing."""
    weights = (weight.tensor for weight in source.model.parameters() if isinstance(weight, Stored))
    ranges = [leaf for weight in weights for leaf in leaves(weight) if isinstance(leaf, FileTensor)]
    if source.weights != ON_DISK or not ranges:
        reason = f" ({source.notes[0]})" if source.notes else ""
        raise InputError(f"--share-data needs weights that stay in safetensors files{reason}; leave it out")
    for file in dict.fromkeys(tensor.source.file for tensor in ranges):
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
    sizes = collections.Counter[ir.DataType]()  # Norms are often kept in float32, so the most bytes decide.
    for tensor in ranges:
        sizes[tensor.dtype] += tensor.nbytes
    if (own := str(torch_private.torch_dtype(sizes.most_common(1)[0][0]))) != str(source.model.dtype):
        raise InputError(
            f"--share-data cannot convert the weights; pass --dtype {own.removeprefix('torch.')}, "
            "or leave out --share-data"
        )
