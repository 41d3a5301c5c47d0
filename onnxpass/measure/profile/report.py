"""What a profile found. The fields are the keys of its JSON."""

import dataclasses
from collections.abc import Mapping
from typing import Literal

Phase = Literal["run", "prompt", "step"]


@dataclasses.dataclass(frozen=True)
class OpTime:
    """The time of all kernels of one op in one run. `op` is onnxruntime's, after its fusions."""

    op: str
    calls: int
    seconds: float


@dataclasses.dataclass(frozen=True)
class ModuleTime:
    """One module's time in one run, with its children's. `ops` are its own kernels, the slowest first."""

    path: str
    class_name: str
    qualified_name: str
    seconds: float
    ops: tuple[OpTime, ...]
    children: tuple["ModuleTime", ...]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Profile:
    """Where the time of one run goes.

    Attributes:
        phase: "prompt" or "step" for a decoder, and "run" for any other model.
        inputs: The shape of each input.
        dims: The size of each dynamic axis.
        seconds: The median of `runs` runs without the profiler, which took from `fastest_seconds` to
            `slowest_seconds`.
        modules: The root of the module tree. The times are the profiler's, less its own overhead.
        unattributed_seconds: The time of the kernels that belong to no module. The root's leaves it out.
        step: For a decoder's prompt, the profile of the one token that follows it.
        second: The profile of a second model in the same phase.
    """

    phase: Phase
    inputs: Mapping[str, tuple[int, ...]]
    dims: Mapping[str, int]
    runs: int
    seconds: float
    fastest_seconds: float
    slowest_seconds: float
    modules: ModuleTime
    unattributed_seconds: float
    ops: tuple[OpTime, ...]
    notes: tuple[str, ...] = ()
    step: "Profile | None" = None
    second: "Profile | None" = None

    @property
    def kernel_seconds(self) -> float:
        return self.modules.seconds + self.unattributed_seconds
