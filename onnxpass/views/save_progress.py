"""The progress bar of a save."""

import contextlib
from collections.abc import Callable, Iterator

from rich import progress
from rich.console import Console


@contextlib.contextmanager
def save_progress(console: Console) -> Iterator[Callable[[int, int], None] | None]:
    """Yield the `progress` callback for `save`: a bar with bytes and rate on a terminal, None in a pipe."""
    if not console.is_terminal or console.is_dumb_terminal:
        yield None
        return
    bar = progress.Progress(
        progress.TextColumn("Writing"),
        progress.BarColumn(),
        progress.DownloadColumn(binary_units=True),
        progress.TransferSpeedColumn(),
        progress.TimeRemainingColumn(),
        console=console,
        transient=True,
        redirect_stdout=False,
        redirect_stderr=False,
    )
    task = bar.add_task("")

    def show(written: int, total: int) -> None:
        bar.update(task, completed=written, total=total)
        bar.start()  # Only now, so that a model without data files shows no empty bar.

    try:
        yield show
    finally:
        if bar.live.is_started:
            bar.stop()
