"""Choosing the inputs to time: one set, or a decoder's prompt and the step after it."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from onnxpass.graph.stacked_ports import StackedPorts, unstack_ports
from onnxpass.measure.inputs.arrays import is_flag
from onnxpass.measure.inputs.axis_roles import AxisRole, axis_roles
from onnxpass.measure.inputs.given import read_dims, read_inputs
from onnxpass.measure.inputs.samples import Sampler
from onnxpass.measure.inputs.usage import InputKind, usages
from onnxpass.measure.interface import Axis, Interface
from onnxpass.measure.profile.report import Phase
from onnxpass.measure.run.runtime import RuntimeFailure
from onnxpass.measure.settings import Feeds, Settings

_LENGTHS = (AxisRole.LENGTH, AxisRole.PAST, AxisRole.TOTAL)


class Workload(NamedTuple):
    phase: Phase
    feeds: Feeds
    dims: dict[str, int]


class Workloads:
    """Generates inputs for a flattened model, as `verify` does. Later edits of the model do not matter."""

    def __init__(self, model: ir.Model, settings: Settings, *, for_lengths: bool) -> None:
        self._model = model.clone()
        self._stacks = StackedPorts.of(model)
        unstack_ports(self._model)
        self._interface = Interface.of(self._model)
        self._seed = settings.seed
        self._for_lengths = for_lengths
        self._given = read_inputs(settings.inputs, self._interface)[0]
        self._pins = read_dims(settings.dims or {}, self._interface)
        self._usages = usages(self._model)
        roles = axis_roles(self._usages)
        self._labels = {axis: name or str(axis) for axis, name in self._interface.dynamic_axes().items()}
        self._roles = {axis: roles[axis] for axis in self._labels}
        self._failure: RuntimeFailure | None = None

    def find(self, run: Callable[[Feeds], object]) -> list[Workload]:
        """Return the workloads, found by trying them with `run`.

        Raises:
            RuntimeFailure: The model runs on none. It is the failure of the likeliest inputs.
        """
        is_decoder = any(usage.kind is InputKind.CACHE for usage in self._usages)
        if is_decoder and not self._given and (phases := self._decoder_phases(run)):
            return phases
        self._failure = None
        if (found := self._first_that_runs("run", self._pins, run)) is None:
            raise self._failure or RuntimeFailure("its inputs would be too large")
        return [found]

    def _decoder_phases(self, run: Callable[[Feeds], object]) -> list[Workload]:
        """Return a prompt with an empty cache, and one token after it. It is empty if either fails."""
        asked = {self._roles[axis]: size for axis, size in self._pins.items()}
        if AxisRole.LENGTH not in self._roles.values():
            return []
        others = {axis: size for axis, size in self._pins.items() if self._roles[axis] not in _LENGTHS}
        length = asked.get(AxisRole.LENGTH, asked.get(AxisRole.TOTAL))
        sizes = {AxisRole.PAST: 0} | ({} if length is None else {AxisRole.LENGTH: length})
        if (prompt := self._first_that_runs("prompt", others | self._pinned(sizes), run)) is None:
            return []
        found = {role: prompt.dims[self._labels[axis]] for axis, role in self._roles.items()}
        sizes = {AxisRole.LENGTH: 1, AxisRole.PAST: asked.get(AxisRole.PAST, found[AxisRole.LENGTH])}
        step = self._first_that_runs("step", others | self._pinned(sizes), run)
        return [prompt, step] if step else []

    def _pinned(self, sizes: Mapping[AxisRole, int]) -> dict[Axis, int]:
        return {axis: sizes[role] for axis, role in self._roles.items() if role in sizes}

    def _first_that_runs(
        self, phase: Phase, pins: Mapping[Axis, int], run: Callable[[Feeds], object]
    ) -> Workload | None:
        sampler = Sampler(self._model, self._given, pins, self._seed, for_lengths=self._for_lengths)
        # A merged decoder has a flag that says whether there is a cache.
        flags = [usage.port.name for usage in self._usages if phase == "prompt" and is_flag(usage)]
        for likeliest, *_ in sampler.candidates():
            feeds = {**likeliest, **{name: np.zeros_like(likeliest[name]) for name in flags}}
            stacked = self._stacked(feeds)
            try:
                run(stacked)
            except RuntimeFailure as failure:
                self._failure = self._failure or failure
            else:
                tensors = (axis for axis in self._roles if isinstance(feeds[axis.input], np.ndarray))
                dims = {self._labels[axis]: feeds[axis.input].shape[axis.position] for axis in tensors}
                return Workload(phase, stacked, dims)
        return None

    def _stacked(self, feeds: Feeds) -> dict[str, Any]:
        """Stack the layers' caches, if the model takes them so."""
        stacked = dict(feeds)
        for name, rows in self._stacks.rows.items() if self._stacks else ():
            if rows[0] in stacked:
                stacked[name] = np.stack([stacked.pop(row) for row in rows])
        return stacked
