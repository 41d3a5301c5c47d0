"""What a pipeline is doing, and what it did."""

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

import onnx_ir as ir
from rich.console import Console
from rich.status import Status

from onnxpass.framework.base import Report
from onnxpass.framework.proof import ProvedReport
from onnxpass.framework.traits import Goal
from onnxpass.pipeline.runner import Hook, Step
from onnxpass.views.output import count, plain, show_line, table

if TYPE_CHECKING:
    from onnxpass.outlining.outline import MadeFunction

_MOST_LISTED = 8


class Spinner(Hook):
    """Names the running pass on a terminal."""

    def __init__(self, console: Console) -> None:
        self._console = console
        self._status = Status("", console=console, refresh_per_second=4)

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

    def after(self, step: Step, model: ir.Model, goal: Goal) -> None:
        self._status.stop()


def show_steps(console: Console, steps: Sequence[Step]) -> None:
    if not steps:
        return
    numbers = ("Nodes before", "Nodes after", "Time")
    times = table("Pass", *numbers, numbers=numbers)
    for step in steps:
        times.add_row(
            plain(step.text), f"{step.nodes_before:,}", f"{step.nodes_after:,}", f"{step.seconds:.2f} s"
        )
    console.print(times, "")
    for step in steps:
        _show_report(console, step.name, step.report)


def _show_report(console: Console, name: str, report: Report) -> None:
    fields = {field.name: getattr(report, field.name) for field in dataclasses.fields(report)}
    if name == "to-functions":
        _show_functions(console, fields.pop("functions"))
        for path, calls in list(fields.pop("splits").items())[:_MOST_LISTED]:
            show_line(console, "note", "cyan", f"{path or 'the root'} was taken to be {calls} calls")
    for key, value in fields.items():
        if value and key not in ("notes", "warnings", "proof", "nodes_before", "nodes_after"):
            show_line(console, name, "bold", f"{key.replace('_', ' ')}: {_describe(value)}")
    for note in report.notes:
        show_line(console, "note", "cyan", note)
    for warning in report.warnings:
        show_line(console, "warning", "yellow", warning)
    if isinstance(report, ProvedReport):
        extent = f"{count(report.proof.outputs, 'output')}, {count(report.proof.nodes, 'node')}"
        show_line(console, "proved", "green", f"{name} leaves the computation as it was ({extent})")


def _show_functions(console: Console, functions: Sequence["MadeFunction"]) -> None:
    if not functions:
        return
    numbers = ("Calls", "Nodes", "Inputs", "Outputs", "Attributes")
    made = table("Function", *numbers, numbers=numbers)
    for function in functions:
        sizes = (
            len(function.calls),
            function.nodes,
            len(function.inputs),
            function.outputs,
            len(function.attributes),
        )
        made.add_row(plain(function.name, "bold magenta"), *(f"{size:,}" for size in sizes))
    console.print(made, "")
    for function in functions:
        if function.difference:
            show_line(console, "note", "cyan", f"{function.name} is a separate body: {function.difference}")


def _describe(value: object) -> str:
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
