"""The record of the files that a model was loaded from, which a later save reads."""

import dataclasses
import os
from collections.abc import Iterable, Sequence
from pathlib import Path

import onnx_ir as ir

from onnxpass.storage.write.layout import DataLayout
from onnxpass.tensors.files import FileTensor

_KEY = "onnxpass.origin"


@dataclasses.dataclass(frozen=True)
class Origin:
    """The layout and the data files of a loaded model.

    Attributes:
        loss: The error with which a save refuses the model, if loading had to drop a part of the file.
        declared: The names in the main graph's `value_info`.
    """

    layout: DataLayout
    data_files: frozenset[Path]
    loss: str = ""
    declared: frozenset[str] = frozenset()

    @classmethod
    def of(cls, tensors: Sequence[FileTensor], loss: str = "", declared: Iterable[str] = ()) -> "Origin":
        named = {(os.fspath(tensor.base_dir), tensor.location) for tensor in tensors}
        return cls(
            DataLayout.of(tensors), frozenset(Path(*parts) for parts in named), loss, frozenset(declared)
        )


def remember_origin(model: ir.Model, origin: Origin) -> None:
    model.graph.meta[_KEY] = origin  # A clone keeps the graph's `meta`, but not the model's.


def origin_of(model: ir.Model) -> Origin | None:
    return model.graph.meta.get(_KEY)
