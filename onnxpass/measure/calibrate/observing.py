"""Showing a model's activations to a pass that measures them before it rewrites the model."""

import dataclasses
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Protocol, TypeVar

import onnx_ir as ir

from onnxpass.errors import InputError
from onnxpass.framework.traits import goal_of
from onnxpass.graph.builder import Builder
from onnxpass.graph.constants import constant_value
from onnxpass.graph.names import Names
from onnxpass.graph.walking import all_nodes
from onnxpass.measure.inputs.data import Data, fit, missing_inputs, read_arrays
from onnxpass.measure.inputs.given import read_dims, read_inputs, read_npz
from onnxpass.measure.inputs.samples import Sampler
from onnxpass.measure.interface import Interface
from onnxpass.measure.run.pieces import Arrays, observe, split_large_products
from onnxpass.measure.run.runtime import Runtime, RuntimeFailure
from onnxpass.measure.settings import Feeds, Settings
from onnxpass.ops.shapes.facts import known

_CALIBRATION = "onnxpass.calibration"
_MOST_UNSATISFYING_RUNS = 2
# Exporters write a while loop with no count, or with the largest integer.
_ENDLESS = 1 << 20
_STEPS_OF_ENDLESS_LOOP = 128


@dataclasses.dataclass(frozen=True)
class Calibration:
    """What the user has said about measuring.

    Attributes:
        settings: The inputs, sizes, seed and libraries of ops.
        wanted: True if it is an error that the model cannot run, and False if it must not run.
        of_parts: The settings are for an export of several files, each of which uses what fits it.
        of_several: This model is indeed one of several, so the data may be for another.
        data: Real samples, or the path of some.
        read: Returns the samples at a path. It takes text, images and sound if it knows a processor.
        prompts: Returns the tokens that a language model's own texts start with.
        progress: Gets an activity, and the share of it that is done.
    """

    settings: Settings = dataclasses.field(default_factory=Settings)
    wanted: bool | None = None
    of_parts: bool = False
    of_several: bool = False
    data: Data | str | None = None
    read: Callable[[str], Data] = read_arrays
    prompts: Callable[[], Sequence[Sequence[int]]] = tuple
    progress: Callable[[str, float], None] = lambda activity, share: None

    def read_data(self) -> Data:
        """Return the samples, of which there must be some."""
        return self.read(self.data) if isinstance(self.data, str) else known(self.data)

    def samples_for(self, model: ir.Model) -> Data | None:
        """Return the data as a model without functions takes it, unless there is none for that model."""
        if self.data is None:
            return None
        data = self.read_data()
        return None if self.of_several and missing_inputs(data, model) else fit(data, model)

    def attach(self, model: ir.Model) -> None:
        """Store this on the model, where a pass finds it with `Calibration.of`."""
        model.meta[_CALIBRATION] = self

    @classmethod
    def of(cls, model: ir.Model) -> "Calibration":
        """Return what was attached to the model, with its pipeline's data and the sizes that it will fix."""
        found: Calibration = model.meta.get(_CALIBRATION) or cls()
        dims = Interface.of(model).own_sizes(dict(goal_of(model).sizes)) | dict(found.settings.dims or {})
        settings = dataclasses.replace(found.settings, dims=dims)
        return dataclasses.replace(found, settings=settings, data=found.data or goal_of(model).data)


class Observer(Protocol):
    """What a pass gives to `measure`, to be shown the activations."""

    def see(self, nodes: list[ir.Node], arrays: Arrays) -> None:
        """Take note of these nodes' operands and results on one sample."""

    def is_satisfied(self) -> bool:
        """Whether the samples were good enough. If not, tamer ones are tried."""


class CannotMeasure(Exception):
    """The model was not run, for the reason given."""


O = TypeVar("O", bound=Observer)  # noqa: E741


def measure(model: ir.Model, calibration: Calibration, new_observer: Callable[[], O]) -> O:
    """Run a model without functions, and return an observer that has seen it run. It changes the model.

    Raises:
        CannotMeasure: The model does not run, or is not to be run.
        InputError: The same, if the user asked for the run. Or the user's inputs do not fit.
    """
    if calibration.wanted is False:
        raise CannotMeasure("--no-calibrate was given")
    settings = _for_part(calibration.settings, model) if calibration.of_parts else calibration.settings
    is_wanted = calibration.wanted or settings.inputs is not None or calibration.data is not None
    try:
        runtime = Runtime(custom_ops=settings.custom_ops)
    except InputError as error:
        if is_wanted or settings.custom_ops:
            raise
        raise CannotMeasure(str(error)) from None
    data = calibration.samples_for(model) if settings.inputs is None else None
    if isinstance(settings.inputs, Data):
        data = fit(settings.inputs, model)
    attempts = _attempts(model, settings) if data is None else iter([list[Feeds](data)])
    split_large_products(model)
    if settings.inputs is None and data is None:
        _limit_loops(model)
    try:
        return _first_that_runs(runtime, model, attempts, new_observer)
    except RuntimeFailure as failure:
        reason = f"onnxruntime cannot run it ({failure})"
        if is_wanted:
            raise InputError(
                f"the model cannot be measured: {reason}; check --inputs, or pass --no-calibrate"
            ) from None
        raise CannotMeasure(f"{reason}; --inputs or --custom-ops may help") from None


def _limit_loops(model: ir.Model) -> None:
    """Give each while loop a count. On generated inputs, its condition may hold forever."""
    build = Builder(Names.of_values(model), Names(node.name for node in all_nodes(model)))
    for node in [node for node in all_nodes(model) if node.op_type == "Loop" and not node.domain]:
        given = node.inputs[0]
        count = None if given is None else constant_value(given)
        if given is None or (count is not None and (count.numpy() > _ENDLESS).any()):
            node.replace_input_with(0, build.before(node).constant(_STEPS_OF_ENDLESS_LOOP))


def _attempts(model: ir.Model, settings: Settings) -> Iterator[list[Feeds]]:
    """Return lists of samples, the likeliest to run first."""
    interface = Interface.of(model)
    given = read_inputs(settings.inputs, interface)
    pins = read_dims(settings.dims or {}, interface)
    candidates = [Sampler(model, feeds, pins, settings.seed, for_lossy=True).candidates() for feeds in given]
    return ([feeds for group in groups for feeds in group] for groups in zip(*candidates, strict=False))


def _first_that_runs(
    runtime: Runtime, model: ir.Model, attempts: Iterator[list[Feeds]], new_observer: Callable[[], O]
) -> O:
    """Return the first observer that its samples satisfy or, after a few tries, the first that saw a run."""
    failures = []
    observers: list[O] = []
    for samples in attempts:
        observer = new_observer()
        try:
            for nodes, arrays in observe(runtime, model, samples):
                observer.see(nodes, arrays)
        except RuntimeFailure as failure:
            failures.append(failure)
            if failure.is_at_load:
                break
            continue
        if observer.is_satisfied():
            return observer
        observers.append(observer)
        if len(observers) > _MOST_UNSATISFYING_RUNS:
            break
    if observers:
        return observers[0]
    raise failures[0] if failures else RuntimeFailure("its inputs would be too large")


def _for_part(settings: Settings, model: ir.Model) -> Settings:
    """Return the settings for one file of an export: its axes' sizes, and its inputs if all are given."""
    interface = Interface.of(model)
    arrays = read_npz(settings.inputs) if isinstance(settings.inputs, str | os.PathLike) else {}
    own = {port.name: arrays[port.name] for port in interface.inputs if port.name in arrays}
    dims = interface.own_sizes(settings.dims or {})
    return dataclasses.replace(settings, inputs=own if len(own) == len(interface.inputs) else None, dims=dims)
