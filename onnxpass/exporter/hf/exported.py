"""The result of `export_pretrained`. Its fields are the keys of `onnxpass export --json`."""

import dataclasses
from pathlib import Path

from onnxpass.inspection.summary import FunctionSummary
from onnxpass.measure.report import Verification
from onnxpass.pipeline.runner import PassRun


@dataclasses.dataclass(frozen=True, kw_only=True)
class ExportedPart:
    """One ONNX model of an export.

    Attributes:
        files: Its graph's file and then its data files. Empty if nothing was written.
        passes: The passes that ran on it, the optimizer included.
        copied_blocks: How many calls of blocks were not traced, since they equal an earlier one.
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
    """What an export did and wrote.

    Attributes:
        other_files: The config, the tokenizer or processor, and what the target added.
        verification: None if the export was not verified.
        notes: What the user would not expect of the result.
        weights: "on disk" if they were never all in memory, and otherwise "in memory".
    """

    model_class: str
    task: str
    dtype: str
    parts: tuple[ExportedPart, ...]
    other_files: tuple[Path, ...]
    verification: Verification | None
    seconds: float
    notes: tuple[str, ...]
    weights: str = "in memory"
