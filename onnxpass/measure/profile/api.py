"""`profile`: where a model's time goes in onnxruntime."""

import contextlib
import dataclasses
import functools
import math
import statistics
import tempfile
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path

import onnx_ir as ir

from onnxpass.errors import InputError
from onnxpass.graph.walking import count_nodes
from onnxpass.measure.profile.attribution import Attribution, Tags
from onnxpass.measure.profile.report import Profile
from onnxpass.measure.profile.totals import module_times, op_times
from onnxpass.measure.profile.trace import Event, ProfilingRuntime, kernel_times, read_runs
from onnxpass.measure.profile.workloads import Workload, Workloads
from onnxpass.measure.run.flattening import flattened
from onnxpass.measure.run.runtime import ModelOrPath, RuntimeFailure, Session
from onnxpass.measure.run.subject import takes_lengths
from onnxpass.measure.settings import Feeds, FilePath, Inputs, Settings

_WARM_UPS = 2
_FEWEST_RUNS = 5
_MOST_RUNS = 50
# Unless the user sets the number of runs, they end after this time or this many kernels.
_ENOUGH_SECONDS = 1.0
_ENOUGH_KERNELS = 30_000
_MOST_UNATTRIBUTED = 0.05
_MOST_MISMATCH = 0.15


def profile(
    model: ModelOrPath,
    second: ModelOrPath | None = None,
    *,
    inputs: Inputs | None = None,
    dims: Mapping[str, int] | None = None,
    seed: int = 0,
    provider: str | None = None,
    custom_ops: Iterable[FilePath] = (),
    threads: int | None = None,
    runs: int | None = None,
) -> Profile:
    """Run a model in onnxruntime with its optimizations on, and give the time of each module and each op.

    Args:
        model: A path or an `onnx_ir.Model`, which is not changed.
        second: Another model, to profile after it with the same options.
        inputs: As for `verify`. Of several sets, the first is used.
        dims: Sizes for the dynamic axes of generated inputs, by name, by glob or as `"input:position"`.
        seed: The seed of generated inputs.
        provider: An execution provider of onnxruntime, such as `"cuda"`.
        custom_ops: Shared libraries of ops for onnxruntime.
        threads: The threads within an op. By default, onnxruntime takes one for each core.
        runs: The timed runs. By default they are as many as fit in a second, from 5 to 50.

    Raises:
        InputError: A file or an option cannot be used, or onnxruntime cannot run the model.

    Example:
        result = onnxpass.profile("model.onnx", dims={"batch": 1}, threads=4)
        for module in result.modules.children:
            print(module.path, module.seconds)
    """
    for name, number in (("threads", threads), ("runs", runs)):
        if number is not None and not 1 <= number <= 1000:
            raise InputError(f"--{name} must be from 1 to 1000, not {number}")
    settings = Settings(inputs=inputs, dims=dims, seed=seed, provider=provider, custom_ops=custom_ops)
    models = [flattened(source, seed, keeps_loops=True) for source in (model, second) if source is not None]
    for_lengths = any(map(takes_lengths, models))
    workloads = [Workloads(each, settings, for_lengths=for_lengths) for each in models]
    results = []
    for each, its_workloads in zip(models, workloads, strict=True):
        with tempfile.TemporaryDirectory(prefix="onnxpass-") as folder:
            runtime = ProfilingRuntime(Path(folder), threads, provider, custom_ops)
            results.append(_Profiler(each, runtime, runs).profiles(its_workloads))
    return _joined(*results)


def _joined(first: Sequence[Profile], second: Sequence[Profile] = ()) -> Profile:
    """Nest the profiles of each model's phases in one."""
    phases = list(first)
    for position, partner in enumerate(second[: len(phases)]):
        phases[position] = dataclasses.replace(phases[position], second=partner)
    return dataclasses.replace(phases[0], step=phases[1] if phases[1:] else None)


class _Profiler:
    """Profiles one flattened model, whose names it replaces."""

    def __init__(self, model: ir.Model, runtime: ProfilingRuntime, runs: int | None) -> None:
        self._model = model
        self._runtime = runtime
        self._runs = runs
        self._tags = Tags(model)

    def profiles(self, workloads: Workloads) -> list[Profile]:
        try:
            with contextlib.ExitStack() as stack:
                return self._measure(self._open(stack), workloads)
        except RuntimeFailure as failure:
            reason = self._tags.untagged(str(failure))
            if failure.is_at_load:
                raise InputError(f"onnxruntime cannot load the model: {reason}") from None
            raise InputError(f"the model fails on its inputs ({reason}); set --dim or --inputs") from None

    def _open(self, stack: contextlib.ExitStack) -> Session:
        try:
            return stack.enter_context(self._runtime.load(self._model))
        except RuntimeFailure as failure:
            if "compiled nodes" not in str(failure):
                raise
        self._runtime.optimized = None  # A provider that compiles parts of the graph cannot write it.
        return stack.enter_context(self._runtime.load(self._model))

    def _measure(self, session: Session, workloads: Workloads) -> list[Profile]:
        def run(feeds: Feeds) -> None:
            session.run({self._tags.inputs[name]: array for name, array in feeds.items()})

        found = workloads.find(run)
        jobs = [functools.partial(run, workload.feeds) for workload in found]
        most = max(_FEWEST_RUNS, min(_MOST_RUNS, _ENOUGH_KERNELS // max(1, count_nodes(self._model))))
        counts = [len(_timed(job, self._runs, most)) for job in jobs]
        trace = session.end_profiling()
        plain = [_timed(job, count, count) for job, count in zip(jobs, counts, strict=True)]
        traced = _split(read_runs(trace), counts)
        attribution = Attribution(self._tags, self._runtime.optimized)
        return [self._profile(*each, attribution) for each in zip(found, plain, traced, strict=True)]

    def _profile(
        self, workload: Workload, seconds: list[float], runs: list[list[Event]], attribution: Attribution
    ) -> Profile:
        times = kernel_times(runs)
        scopes = attribution.scopes(times)
        result = Profile(
            phase=workload.phase,
            inputs={name: getattr(array, "shape", ()) for name, array in workload.feeds.items()},
            dims=workload.dims,
            runs=len(seconds),
            seconds=statistics.median(seconds),
            fastest_seconds=min(seconds),
            slowest_seconds=max(seconds),
            modules=module_times(times, scopes),
            unattributed_seconds=math.fsum(times[kernel].seconds for kernel in times if not scopes[kernel]),
            ops=op_times(times, times),
        )
        return dataclasses.replace(result, notes=tuple(self._notes(result)))

    def _notes(self, result: Profile) -> Iterable[str]:
        if not self._runtime.is_cpu:
            yield "on a device, a kernel's time may be only that of its launch"
        if result.unattributed_seconds > _MOST_UNATTRIBUTED * result.kernel_seconds:
            yield f"{result.unattributed_seconds / result.kernel_seconds:.0%} of the time has no module"
        share = result.kernel_seconds / result.seconds
        if abs(share - 1) > _MOST_MISMATCH:
            yield (
                f"the kernels add up to {share:.0%} of a run without the profiler: "
                "they are too short to time well, or the machine is busy"
            )


def _timed(job: Callable[[], None], exactly: int | None, most: int) -> list[float]:
    """Warm up, then return the seconds of each run: of `exactly` so many, or else of enough."""
    for _ in range(_WARM_UPS):
        job()
    seconds: list[float] = []
    for _ in range(exactly or most):
        start = time.perf_counter()
        job()
        seconds.append(time.perf_counter() - start)
        if not exactly and len(seconds) >= _FEWEST_RUNS and sum(seconds) > _ENOUGH_SECONDS:
            break
    return seconds


def _split(runs: list[list[Event]], counts: Sequence[int]) -> list[list[list[Event]]]:
    """Take each workload's timed runs from the end of the trace, leaving out trials and warm-ups."""
    parts = []
    end = len(runs)
    for count in reversed(counts):
        parts.append(runs[end - count : end])
        end -= count + _WARM_UPS
    return parts[::-1]
