"""The summary of `onnxpass run`."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import onnx_ir as ir
from rich.console import Console

from onnxpass.graph.walking import count_nodes
from onnxpass.inspection.summary import FunctionSummary, summarize_functions
from onnxpass.pipeline.runner import PassRun
from onnxpass.pipeline.verifying import Verifier
from onnxpass.storage import Saved
from onnxpass.units import format_size
from onnxpass.views.output import graph_facts, show_line, show_written
from onnxpass.views.steps import show_steps

if TYPE_CHECKING:
    from onnxpass.measure import Verification


@dataclasses.dataclass(frozen=True)
class RunSummary:
    """What a run did. The fields are the keys of its JSON."""

    input: Path
    output: Path | None
    files: tuple[Path, ...]
    bytes_written: int
    seconds: float
    nodes_before: int
    nodes_after: int
    functions: tuple[FunctionSummary, ...]
    passes: tuple[PassRun, ...]
    verification: "Verification | None"
    first_wrong_pass: str | None
    notes: tuple[str, ...]
    warnings: tuple[str, ...]

    @classmethod
    def of(
        cls,
        source: Path,
        model: ir.Model,
        nodes_before: int,
        steps: Sequence[PassRun],
        warnings: tuple[str, ...],
        verifier: Verifier | None,
        saved: Saved | None,
        seconds: float,
    ) -> "RunSummary":
        saved = saved or Saved((), 0)
        return cls(
            input=source,
            output=saved.files[0] if saved.files else None,
            files=saved.files,
            bytes_written=saved.bytes_written,
            seconds=seconds,
            nodes_before=nodes_before,
            nodes_after=count_nodes(model),
            functions=summarize_functions(model),
            passes=tuple(steps),
            verification=verifier.verification if verifier else None,
            first_wrong_pass=verifier.culprit if verifier else None,
            notes=saved.notes,
            warnings=warnings,
        )


def show_run(console: Console, run: RunSummary) -> None:
    show_steps(console, run.passes, run.functions)
    for warning in run.warnings:
        show_line(console, "warning", "yellow", warning)
    if run.verification is not None:
        from onnxpass.views.verification import show_verification

        show_verification(console, run.verification)
    if run.first_wrong_pass:
        show_line(console, "first pass that changed the results", "bold red", run.first_wrong_pass)
    for note in run.notes:
        show_line(console, "note", "cyan", note)
    facts = graph_facts(run.nodes_after, len(run.functions))
    seconds = f"{run.seconds:.1f} s"
    if run.files:
        show_written(console, run.files, facts, format_size(run.bytes_written), seconds)
    else:
        show_line(console, "not written", "bold", f"{facts}, {seconds}")
