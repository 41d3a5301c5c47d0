"""Running a model under onnxruntime's profiler, and reading the trace that it writes."""

import collections
import dataclasses
import itertools
import json
import statistics
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from onnxpass.measure.run.runtime import Runtime
from onnxpass.measure.settings import FilePath
from onnxpass.ops.traits import VIEWS

_KERNEL_SUFFIX = "_kernel_time"
_MICROSECOND = 1e-6
# About what a kernel that does nothing takes without the profiler.
_LEAST_SECONDS = 0.5e-6
# A Reshape sometimes copies, so a few of them, or slow ones, say nothing of the profiler.
_FEWEST_IDLE = 4
_MOST_OVERHEAD = 20e-6
_WITH_SUBGRAPHS = ("If", "Loop", "Scan", "BeamSearch", "GreedySearch", "Sampling", "WhisperBeamSearch")


class ProfilingRuntime(Runtime):
    """onnxruntime as users start it, with its optimizations on, and with its profiler.

    Attributes:
        optimized: Where a session writes the graph that it runs, or None if it is not to.
    """

    def __init__(
        self, folder: Path, threads: int | None, provider: str | None, custom_ops: Iterable[FilePath]
    ) -> None:
        self._folder = folder
        self._threads = threads
        self.optimized: Path | None = folder / "optimized.onnx"
        super().__init__(provider, custom_ops)

    def configure(self, options: Any) -> None:
        options.intra_op_num_threads = self._threads or 0
        options.enable_profiling = True
        options.profile_file_prefix = str(self._folder / "trace")
        if self.optimized is not None:
            options.optimized_model_filepath = str(self.optimized)
            key = "session.optimized_model_external_initializers_file_name"
            options.add_session_config_entry(key, "optimized.data")


@dataclasses.dataclass
class Event:
    """One execution of a kernel, in microseconds. `inner` are those that ran in its subgraphs."""

    name: str
    op: str
    start: int
    duration: int
    inner: list["Event"] = dataclasses.field(default_factory=list)

    @property
    def end(self) -> int:
        return self.start + self.duration

    @property
    def seconds(self) -> float:
        return (self.duration + 0.5) * _MICROSECOND  # The trace rounds down.


def read_runs(path: Path) -> list[list[Event]]:
    """Return the outermost events of each run in a trace, in order."""
    runs: list[list[Event]] = [[]]
    for entry in _entries(path):
        name = entry["name"]
        if name == "model_run":
            runs.append([])
        elif entry["cat"] == "Node" and name.endswith(_KERNEL_SUFFIX):
            op = entry["args"]["op_name"]
            _append(runs[-1], Event(name.removesuffix(_KERNEL_SUFFIX), op, entry["ts"], entry["dur"]))
    return runs[:-1]


def _entries(path: Path) -> Iterator[dict[str, Any]]:
    """Yield the entries of the trace's JSON list, which has one on each line and can be large."""
    with path.open(encoding="utf-8") as lines:
        yield from (json.loads(line.rstrip(",\n")) for line in lines if line.startswith("{"))


def _append(events: list[Event], event: Event) -> None:
    """Add an event. It is recorded when it ends, so those that it encloses are the last ones."""
    while event.op in _WITH_SUBGRAPHS and events and events[-1].start >= event.start:
        event.inner.append(events.pop())
    event.inner.reverse()
    events.append(event)


@dataclasses.dataclass(frozen=True)
class TimedNode:
    """A node of the graph that onnxruntime runs.

    Attributes:
        parent: The If, Loop or Scan whose subgraph holds it.
        iteration: In an outermost loop, the iteration. Each counts as a kernel of its own.
    """

    name: str
    op: str
    parent: "TimedNode | None" = None
    iteration: int = 0


class KernelTime(NamedTuple):
    calls: int
    seconds: float


def kernel_times(runs: Sequence[Sequence[Event]]) -> dict[TimedNode, KernelTime]:
    """Return each kernel's calls and own seconds in one run, in the order of execution."""
    calls: dict[TimedNode, int] = {}
    times: dict[TimedNode, list[float]] = collections.defaultdict(list)
    for events in runs:
        durations: dict[TimedNode, list[float]] = collections.defaultdict(list)
        for kernel, seconds in _own_times(events, None, _usual_gap(events)):
            durations[kernel].append(seconds)
        for kernel, each in durations.items():
            calls[kernel] = len(each)
            times[kernel].append(sum(each))
    return _without_overhead(
        {kernel: KernelTime(n, _undisturbed(times[kernel])) for kernel, n in calls.items()}
    )


def _undisturbed(times: Sequence[float]) -> float:
    """Return the lower quartile, since whatever disturbs a kernel only slows it."""
    return sorted(times)[len(times) // 4]


def _without_overhead(times: dict[TimedNode, KernelTime]) -> dict[TimedNode, KernelTime]:
    """Subtract what the profiler adds to each call, which shows in the kernels that move no data."""
    idle = [time.seconds / time.calls for kernel, time in times.items() if kernel.op in (*VIEWS, "Shape")]
    overhead = _undisturbed(idle) - _LEAST_SECONDS if len(idle) >= _FEWEST_IDLE else 0.0
    overhead = min(overhead, _MOST_OVERHEAD)
    return {
        kernel: KernelTime(calls, max(seconds - calls * overhead, calls * _LEAST_SECONDS))
        for kernel, (calls, seconds) in times.items()
    }


def _own_times(
    events: Sequence[Event], parent: TimedNode | None, gap: float
) -> Iterator[tuple[TimedNode, float]]:
    seen: collections.Counter[str] = collections.Counter()
    for event in events:
        iteration = parent.iteration if parent and parent.parent else seen[event.name]
        seen[event.name] += 1
        kernel = TimedNode(event.name, event.op, parent, iteration)
        yield kernel, event.seconds - sum(inner.duration + gap for inner in event.inner) * _MICROSECOND
        yield from _own_times(event.inner, kernel, gap)


def _usual_gap(events: Sequence[Event]) -> float:
    """Return the time that the profiler spends between two kernels, which a loop's duration includes."""
    gaps = []
    pending = [events]
    for siblings in pending:
        gaps += [after.start - before.end for before, after in itertools.pairwise(siblings)]
        pending += [event.inner for event in siblings if event.inner]
    return statistics.median(gaps) if gaps else 0.0
