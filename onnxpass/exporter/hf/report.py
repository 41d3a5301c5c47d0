"""What an export did. The fields are the keys of its JSON."""

import dataclasses
from pathlib import Path

from onnxpass.inspection.summary import FunctionSummary
from onnxpass.measure.report import Verification
from onnxpass.pipeline.runner import PassRun


@dataclasses.dataclass(frozen=True, kw_only=True)
class ExportedPart:
    """One ONNX model. `files` has its graph and then its data files, or nothing if it was not written.

    `copied_blocks` counts the calls of blocks that were not traced, since they equal an earlier one.
    """

    name: str
    files: tuple[Path, ...]
    bytes_written: int
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    nodes: int
    functions: tuple[FunctionSummary, ...]
    passes: tuple[PassRun, ...]
    copied_blocks: int = 0


@dataclasses.dataclass(frozen=True, kw_only=True)
class Exported:
    """`other_files` are the config and the tokenizer or processor. `weights` is "on disk" or "in memory"."""

    model_class: str
    task: str
    dtype: str
    parts: tuple[ExportedPart, ...]
    other_files: tuple[Path, ...]
    verification: Verification | None
    seconds: float
    notes: tuple[str, ...]
    weights: str = "in memory"
