"""The progress of a pipeline, and the reports of its passes."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence

import onnx_ir as ir
from rich import progress
from rich.console import Console
from rich.status import Status

from onnxpass.framework.base import Report
from onnxpass.framework.proof import ProvedReport
from onnxpass.framework.traits import Goal
from onnxpass.inspection.summary import FunctionSummary
from onnxpass.pipeline.runner import Hook, PassRun
from onnxpass.views.functions import show_functions
from onnxpass.views.output import count, plain, show_line, table

_MOST_LISTED = 8


class Spinner(Hook):
    """A hook that shows the name and the progress of the running pass on a terminal."""

    def __init__(self, console: Console) -> None:
        self._console = console
        self._status = Status("", console=console, refresh_per_second=4)
        self._bar = progress.Progress(
            progress.TextColumn("{task.description}", markup=False),
            progress.BarColumn(),
            progress.TaskProgressColumn(),
            progress.TimeRemainingColumn(),
            console=console,
        )
        self._task = self._bar.add_task("")

    @contextlib.contextmanager
    def showing(self, activity: str) -> Iterator[None]:
        self.before(activity, activity)
        try:
            yield
        finally:
            self._status.stop()

    def before(self, name: str, text: str) -> None:
        if self._console.is_terminal and not self._console.is_dumb_terminal:
            self._status.update(plain(text))
            self._status.start()

    def progress(self, activity: str, share: float) -> None:
        """Show a bar for a long activity of the pass, with the time that is left."""
        (task,) = self._bar.tasks
        if task.description != activity or share < task.completed:
            self._bar.reset(self._task, total=1, description=activity)
            self._status.update(self._bar)
        self._bar.update(self._task, completed=share)

    def after(self, step: PassRun, model: ir.Model, goal: Goal) -> None:
        self._status.stop()


def show_steps(console: Console, steps: Sequence[PassRun], functions: Sequence[FunctionSummary]) -> None:
    """Print a table of the passes, the finished model's `functions`, and each pass's report."""
    if not steps:
        return
    numbers = ("Nodes before", "Nodes after", "Time")
    times = table("Pass", *numbers, numbers=numbers)
    for step in steps:
        times.add_row(
            plain(step.text), f"{step.nodes_before:,}", f"{step.nodes_after:,}", f"{step.seconds:.2f} s"
        )
    console.print(times, "")
    show_functions(console, functions, domains=False)
    for step in steps:
        _show_report(console, step.name, step.report)


def _show_report(console: Console, name: str, report: Report) -> None:
    for key, value in report.summary().items():
        if value:
            show_line(console, name, "bold", f"{key.replace('_', ' ')}: {_describe(value)}")
    for note in report.printed_notes():
        show_line(console, "note", "cyan", note)
    for warning in report.warnings:
        show_line(console, "warning", "yellow", warning)
    if isinstance(report, ProvedReport):
        extent = f"{count(report.proof.outputs, 'output')}, {count(report.proof.nodes, 'node')}"
        show_line(console, "proved", "green", f"{name} leaves the computation as it was ({extent})")


def _describe(value: object) -> str:
    """Format a field of a report on one line, shortening long lists."""
    if isinstance(value, Mapping):
        items = [
            f"{key} x{entry:,}" if isinstance(entry, int) else f"{key} -> {_describe(entry)}"
            for key, entry in value.items()
        ]
    elif isinstance(value, list | tuple):
        items = [_describe(item) for item in value]
    else:
        return f"{value:,}" if type(value) is int else str(value)
    more = [f"and {len(items) - _MOST_LISTED:,} more"] if len(items) > _MOST_LISTED else []
    return ", ".join(items[:_MOST_LISTED] + more)
