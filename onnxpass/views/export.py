"""The progress and the summary of `onnxpass export`."""

import contextlib
import os
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING

from rich.console import Console

from onnxpass.units import format_size
from onnxpass.views.output import graph_facts, plain, show_line, show_written
from onnxpass.views.steps import Spinner, show_steps
from onnxpass.views.verification import show_verification

if TYPE_CHECKING:
    from onnxpass.exporter.hf.exported import Exported


@contextlib.contextmanager
def progress(console: Console) -> Iterator[tuple[Callable[[str], None], Callable[[str, float], None]]]:
    """Yield callbacks for the current activity, and for the share of one that is done.

    They show a spinner and a bar on a terminal. A log gets a line for each activity.
    """
    spinner = Spinner(console)
    if not console.is_terminal or console.is_dumb_terminal:
        yield (lambda activity: console.print(plain(activity), soft_wrap=True)), spinner.progress
        return
    with spinner.showing("starting"):
        yield (lambda activity: spinner.before(activity, activity)), spinner.progress


def show_export(console: Console, exported: "Exported", warnings: Sequence[str]) -> None:
    show_line(console, exported.model_class, "bold", f"{exported.task}, {exported.dtype}")
    for part in exported.parts:
        console.print("", plain(f"{part.name}.onnx", "bold"), sep="\n")
        show_steps(console, part.passes, part.functions)
    console.print()
    for note in exported.notes:
        show_line(console, "note", "cyan", note)
    for warning in warnings:
        show_line(console, "warning", "yellow", warning)
    if exported.verification is not None:
        show_verification(console, exported.verification)
    for part in exported.parts:
        facts = graph_facts(part.nodes, len(part.functions))
        if part.files:
            show_written(console, part.files, facts, format_size(part.bytes_written))
        else:
            show_line(console, "not written", "bold", f"{part.name}.onnx ({facts})")
    if exported.other_files:
        folder = os.path.commonpath(
            [file.parent for file in (*exported.parts[0].files, *exported.other_files)]
        )
        names = (os.path.relpath(file, folder) for file in exported.other_files)
        show_line(console, "wrote", "bold green", ", ".join(names))
    show_line(console, "time", "dim", f"{exported.seconds:.1f} s, without loading")
