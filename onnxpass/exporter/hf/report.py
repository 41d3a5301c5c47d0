"""What an export did. The fields are the keys of its JSON."""

import dataclasses
from pathlib import Path

from onnxpass.analysis.summary import FunctionSummary
from onnxpass.pipeline.runner import Step
from onnxpass.verifier.report import Verification


@dataclasses.dataclass(frozen=True, kw_only=True)
class ExportedPart:
    """One ONNX model. `files` has its graph and then its data files, or nothing if it was not written."""

    name: str
    files: tuple[Path, ...]
    bytes_written: int
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    nodes: int
    functions: tuple[FunctionSummary, ...]
    passes: tuple[Step, ...]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Exported:
    """`other_files` are the config and the tokenizer or processor."""

    model_class: str
    task: str
    dtype: str
    parts: tuple[ExportedPart, ...]
    other_files: tuple[Path, ...]
    verification: Verification | None
    seconds: float
    notes: tuple[str, ...]
