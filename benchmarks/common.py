"""What the benchmarks share: a row of the results table, a stopwatch, and a text."""

import gc
import subprocess
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple


class Row(NamedTuple):
    """One measurement: the task, who did it, and what it cost."""

    task: str
    tool: str
    seconds: float
    peak_mib: float | None = None
    remark: str = ""


def best_seconds(
    work: Callable[[Any], object],
    prepare: Callable[[], Any],
    repeats: int = 3,
    clock: Callable[[], float] = time.perf_counter,
) -> float:
    """The shortest of several runs of `work(prepare())`. Preparing is not timed."""
    times = []
    for _ in range(repeats):
        prepared = prepare()
        gc.collect()
        start = clock()
        work(prepared)
        times.append(clock() - start)
    return min(times)


def sample_text() -> str:
    """English prose that no model was trained on, and that stays as it is when the docs change."""
    command = ["git", "show", "6c0d681:docs/functions.md"]
    return subprocess.check_output(command, cwd=Path(__file__).parent, encoding="utf-8")


def table(rows: Iterable[Row]) -> str:
    lines = ["| Task | Tool | Seconds | Peak MiB | Remark |", "|---|---|--:|--:|---|"]
    for row in rows:
        peak = "" if row.peak_mib is None else f"{row.peak_mib:.0f}"
        lines.append(f"| {row.task} | {row.tool} | {row.seconds:.2f} | {peak} | {row.remark} |")
    return "\n".join(lines)
