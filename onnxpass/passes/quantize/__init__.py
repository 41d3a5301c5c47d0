"""The `quantize` pass. `rewriting.py` takes these steps:

1. `sites.py` finds the operands that are weights, and `embeddings.py` rules out other tables.
2. `storing_once.py` makes the sites of one weight agree, and drops those that would save nothing.
3. `placement.py` says which activations are quantized too.
4. With data, `calibration/` runs the model to choose codes, scales and biases.
5. `forms.py` rewrites the weights, and `activation_forms.py` the activations.

`searching.py` repeats them to meet a budget or an error. Without data the pass reads no weight, except
samples of tables, and the integers are computed when the model is saved.
"""

import dataclasses
import os
from typing import Annotated, Any, Literal

import onnx_ir as ir

from onnxpass.errors import InputError
from onnxpass.framework.base import Pass, Result
from onnxpass.framework.options import ByteSize, Reader, Selectors, read_selectors
from onnxpass.framework.traits import Goal, Loss, goal_of
from onnxpass.graph.state_guessing import state_of
from onnxpass.graph.walking import all_nodes
from onnxpass.graph.weights import stored_bytes
from onnxpass.measure.calibrate.calibrating import Calibrating, NoData, with_data, with_generated_inputs
from onnxpass.measure.calibrate.observing import Calibration
from onnxpass.measure.inputs.data import Data, read_feeds
from onnxpass.measure.settings import Settings
from onnxpass.passes.fuse_convolutions import FuseConvolutions
from onnxpass.passes.quantize.mixtures import unstack_products
from onnxpass.passes.quantize.placement import DYNAMIC
from onnxpass.passes.quantize.report import QuantizeReport, report_of
from onnxpass.passes.quantize.rewriting import Outcome, Scheme
from onnxpass.passes.quantize.searching import (
    DynamicTrial,
    meet_error,
    rewrite_within,
    spend_budget,
    try_dynamic_activations,
)
from onnxpass.targets.registry import consumer_of

_LOSSES = {
    "int8": Loss(error=0.15, kl=0.05),
    "fp8": Loss(error=0.3, kl=0.2),
    "activations": Loss(error=0.6, kl=1.0),
    "int4": Loss(error=0.8, kl=1.5),
}


def _read_data(value: Any) -> str | Data | None:
    if value is None or isinstance(value, Data):
        return value
    return os.fspath(value) if isinstance(value, str | os.PathLike) else read_feeds(value)


class Quantize(Pass, built_in=True, needs_layers=True):
    """Store the weights of products, convolutions and embeddings in 8 or 4 bits, and perhaps activations.

    The form follows the pipeline's target. With data, rounding errors are compensated, and the report gives
    the error on samples that were held back. It also lists the large weights that stay in floats, and why.

    Raises:
        InputError: A selector matches no module, options conflict, or a sample does not fit the model.
        PassError: The error on the held-back samples is over the limit.

    Example:
        passes.Quantize("int4", int8="lm_head", skip="layers.0", data=list_of_feeds)(model)
    """

    type: Annotated[Literal["int8", "int4", "fp8"], "of the weights"]
    block: Annotated[
        Literal[16, 32, 64, 128, 256] | None,
        "how many weights share a scale; by default 32, or for TensorRT's int4 64 where the rows allow it",
    ] = None
    select: Annotated[Selectors, "only these modules; by default, all"] = ()
    skip: Annotated[Selectors, "modules that stay as they are"] = ()
    int8: Annotated[Selectors, "modules that get int8, whatever the type"] = ()
    int4: Annotated[Selectors, "modules that get int4, whatever the type"] = ()
    activations: Annotated[
        Literal["int8", "fp8", "dynamic", "none"] | None,
        "quantize the layers' inputs too: with calibrated scales, or to int8 with scales found at run time; "
        "by default none, unless the target gains from dynamic ones",
    ] = None
    data: Annotated[
        Any, Reader("path", _read_data), "calibration samples; in Python also an iterable of dicts of arrays"
    ] = None
    calibrate: Annotated[bool, "without data, let a causal language model sample its own text"] = False
    budget: Annotated[
        ByteSize | None, "with int4: give int8 to the modules that lose most, up to this size"
    ] = None
    max_error: Annotated[float | None, "with data: keep the worst modules in floats until this is met"] = None

    def __post_init__(self) -> None:
        super().__post_init__()
        needed = "fp8" if self.activations == "fp8" else "int8"
        if self._activations and self.type != needed:
            raise InputError(
                f"--activations {self.activations} needs {needed} weights; use --quantize {needed}"
            )
        if self.type == "fp8" and (self.int4 or self.int8):
            raise InputError("fp8 does not mix with int8= or int4=; use skip=, and a second quantize")
        if self.type == "fp8" and self.block is not None:
            raise InputError("fp8 has one scale for each row, and no blocks; leave out block=")
        if self.budget is not None and (self.type != "int4" or self.max_error is not None):
            raise InputError("budget chooses between int4 and int8; give the type int4, and no max_error")
        Settings(max_error=self.max_error)

    def declared_goal(self) -> Goal:
        loss = self._loss._replace(error=max(self._loss.error, self.max_error or 0))
        is_possible = self._has_rows_of_int8 and self.activations != "none"
        return Goal(loss=loss, calibrates=True, data=self.data, may_use_integers=is_possible)

    @property
    def _has_rows_of_int8(self) -> bool:
        """Whether the options let every weight be int8 with one scale for each row."""
        return self.type == "int8" and not self.block and not self.int4

    @property
    def _activations(self) -> str | None:
        return None if self.activations == "none" else self.activations

    @property
    def _loss(self) -> Loss:
        if self.type == "int4" or self.int4:
            return _LOSSES["int4"]
        return _LOSSES["activations" if self._activations else self.type]

    def call(self, model: ir.Model) -> Result[QuantizeReport]:
        bytes_before = stored_bytes(model)
        consumer = consumer_of(model)
        if self._activations not in (None, *consumer.activation_types):
            choices = " or ".join(consumer.activation_types) or "weights alone"
            raise InputError(f"{consumer.name} cannot run {self.activations} activations; use {choices}")
        calibration = Calibration.of(model)
        wanted = self.calibrate or calibration.wanted
        calibration = dataclasses.replace(calibration, data=self.data or calibration.data, wanted=wanted)
        scheme, calibrating, warnings = self._scheme_and_samples(model, calibration)
        trial = self._try_activations(model, scheme, calibration, calibrating)
        chosen = self
        if trial is not None:
            chosen = dataclasses.replace(self, activations="dynamic" if trial.holds else "none")
            scheme = dataclasses.replace(scheme, activations=chosen._activations)
        is_changed = _prepare(model, scheme)
        outcome = chosen._quantize(model, scheme, calibration, calibrating)
        notes = (trial.note, *outcome.notes) if trial else outcome.notes
        outcome = dataclasses.replace(outcome, warnings=(*warnings, *outcome.warnings), notes=notes)
        report = report_of(model, outcome, bytes_before)
        replay = chosen._replay(outcome.chosen) or (chosen if trial else None)
        return Result(model, bool(report.quantized) or is_changed, report, replay)

    def _scheme_and_samples(
        self, model: ir.Model, calibration: Calibration
    ) -> tuple[Scheme, Calibrating | None, list[str]]:
        """Return the scheme that the data allows, the samples if there are any, and the warnings."""
        select, int4, int8, skip = map(read_selectors, (self.select, self.int4, self.int8, self.skip))
        expands = self._has_rows_of_int8 and consumer_of(model).expands_int8(model)
        scheme = Scheme(self.type, self.block, self._activations, select, int4, int8, skip, expands)
        is_static = self._activations not in (None, DYNAMIC)
        needs_data = is_static or self.max_error is not None
        try:
            calibrating = with_data(model, calibration)
        except NoData as reason:
            is_for_precision = goal_of(model).precision and not (needs_data or self.calibrate)
            if calibration.data is None and not is_for_precision:
                raise InputError(f"{reason}; give this one --calibration-data") from None
            warning = f"it was not calibrated, since {reason}; its weights are rounded to nearest"
            return dataclasses.replace(scheme, activations=None) if is_static else scheme, None, [warning]
        if calibrating is None and needs_data:
            what = f"--activations {self.activations}" if is_static else "max_error"
            raise InputError(f"{what} needs real samples; add --calibration-data PATH")
        return scheme, calibrating, []

    def _try_activations(
        self, model: ir.Model, scheme: Scheme, calibration: Calibration, calibrating: Calibrating | None
    ) -> DynamicTrial | None:
        """Try dynamic activations, if the consumer gains from them and no option decides."""
        is_open = self._has_rows_of_int8 and self.activations is None and not state_of(model)
        if not (is_open and consumer_of(model).tries_dynamic_activations):
            return None
        if self.max_error is not None:
            settings = dataclasses.replace(calibration.settings, max_error=self.max_error)
            calibration = dataclasses.replace(calibration, settings=settings)
        return try_dynamic_activations(model, scheme, calibration, calibrating)

    def _quantize(
        self, model: ir.Model, scheme: Scheme, calibration: Calibration, calibrating: Calibrating | None
    ) -> Outcome:
        """Quantize the model, within the budget or the error if one is given."""
        limits = calibration.settings.allowing(*self._loss)
        if self.budget is not None:
            ranking = calibrating or with_generated_inputs(model, calibration)
            chosen = spend_budget(model, scheme, self.budget, ranking)
            widened = dataclasses.replace(scheme, int8=(*scheme.int8, *chosen))
            outcome = rewrite_within(model, widened, limits, calibrating)
            note = f"the budget gives int8 to {', '.join(chosen) or 'no module'}"
            return dataclasses.replace(outcome, chosen=chosen, notes=(note, *outcome.notes))
        limit = calibration.settings.max_error if self.max_error is None else self.max_error
        if limit is None or calibrating is None:
            return rewrite_within(model, scheme, limits, calibrating)
        return meet_error(model, scheme, limit, calibrating)

    def _replay(self, chosen: tuple[str, ...]) -> "Quantize | None":
        """Return the pass that names what a search has chosen, if there was one."""
        if self.budget is not None:
            return dataclasses.replace(self, budget=None, int8=(*read_selectors(self.int8), *chosen))
        skip = (*read_selectors(self.skip), *chosen)
        return dataclasses.replace(self, max_error=None, skip=skip) if chosen else None


def _prepare(model: ir.Model, scheme: Scheme) -> bool:
    """Unstack dense experts, and fold the norms that would break a chain. Return whether anything changed."""
    has_norms = any(node.op_type == "BatchNormalization" for node in all_nodes(model))
    is_folded = scheme.activations == "int8" and has_norms and bool(FuseConvolutions()(model).modified)
    return unstack_products(model, scheme.widths(model)) or is_folded
