"""Choosing by trial: the modules that get int8 within a budget or floats within an error, and activations."""

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

import onnx_ir as ir

from onnxpass.errors import InputError, PassError
from onnxpass.framework.rollback import restored_on_error
from onnxpass.graph.constants import is_constant_node
from onnxpass.graph.copying import copy_model
from onnxpass.graph.walking import all_graphs, values_of
from onnxpass.graph.weights import stored_bytes
from onnxpass.measure.calibrate.calibrating import Calibrating, HeldBackError, runnable, with_generated_inputs
from onnxpass.measure.calibrate.observing import Calibration
from onnxpass.measure.inputs.data import Split
from onnxpass.measure.settings import Settings
from onnxpass.ops.shapes.facts import known
from onnxpass.passes.quantize.calibration.ranking import RankedModule, rank_modules, shortened
from onnxpass.passes.quantize.placement import DYNAMIC
from onnxpass.passes.quantize.rewriting import Outcome, Scheme

# The estimates of the modules' losses are rough, so each round aims at this share of the allowed error.
_AIM = 0.95
_RANKING_SAMPLES = 2
_MOST_DYNAMIC_ERROR = 0.25
_MOST_DYNAMIC_KL = 0.02
# What a declared type and shape, or a reference to a data file, take in a file at most, with their name.
_VALUE_BYTES = 96


class _TooLossy(Exception):
    """Undoes a rewrite."""


def rewrite_within(
    model: ir.Model, scheme: Scheme, limits: Settings, calibrating: Calibrating | None
) -> Outcome:
    """Quantize the model, and refuse it if there are samples that show it to be ruined.

    Raises:
        PassError: It is over one of the limits.
    """
    if calibrating is None:
        return scheme.rewrite(model, None)
    outcome = _measured(model, scheme, calibrating)
    found = known(outcome.held_back)
    for what, error, limit, flag in (
        ("error", found.relative_error, limits.max_error, "--max-error"),
        ("divergence", found.kl_divergence, limits.max_kl, "--max-kl"),
    ):
        if error is not None and limit is not None and error > limit:
            raise PassError(
                f"the relative error is {found}, and that {what} is over {limit:g}; a lower --max-error "
                f"keeps the worst modules in floats, and a higher {flag} accepts it"
            )
    return outcome


def _measured(model: ir.Model, scheme: Scheme, calibrating: Calibrating) -> Outcome:
    """Quantize the model, and measure its error on the held-back samples."""
    outcome = scheme.rewrite(model, calibrating)
    held_back = calibrating.held_back_error(known(outcome.reference), runnable(model))
    return dataclasses.replace(outcome, held_back=held_back)


class DynamicTrial(NamedTuple):
    """Whether a model bears dynamic activations, and a note that says why."""

    holds: bool
    note: str


def try_dynamic_activations(
    model: ir.Model, scheme: Scheme, calibration: Calibration, calibrating: Calibrating | None
) -> DynamicTrial | None:
    """Measure a copy with dynamic activations, against the user's limits too. None if no layer takes them.

    One scale serves a whole tensor, so a few outliers leave no digits for the rest.
    """
    copy = copy_model(model)
    outcome = dataclasses.replace(scheme, activations=DYNAMIC).rewrite(copy, calibrating, compensates=False)
    if not any(site.activation for site in outcome.sites):
        return None
    try:
        samples = calibrating or with_generated_inputs(model, calibration)
        found = samples.held_back_error(runnable(model), runnable(copy))
    except InputError as error:
        return DynamicTrial(
            False, f"the activations stay in floats, since the model could not be tried: {error}"
        )
    divergence = found.kl_divergence or 0.0
    inputs = "the data" if calibrating else "generated inputs"
    measured = f"on {inputs}, dynamic activations give a relative error of {found.relative_error:.2g}"
    measured += f" and a KL divergence of {divergence:.2g}" if divergence else ""
    most_error = min(_MOST_DYNAMIC_ERROR, calibration.settings.max_error or math.inf)
    most_kl = min(_MOST_DYNAMIC_KL, calibration.settings.max_kl or math.inf)
    if found.relative_error > most_error or divergence > most_kl:
        return DynamicTrial(
            False, f"{measured}, so they stay in floats; --activations dynamic overrides that"
        )
    return DynamicTrial(True, f"{measured}, so they are used; --activations none keeps floats")


def meet_error(model: ir.Model, scheme: Scheme, limit: float, calibrating: Calibrating) -> Outcome:
    """Quantize the model again and again, with more of the worst modules in floats, until it is close enough.

    That includes a `--max-kl` that the user gave.

    Raises:
        PassError: Keeping all that can be measured is not enough.
    """
    modules: list[RankedModule] = []
    count = 0
    max_kl = calibrating.calibration.settings.max_kl
    while True:
        chosen = tuple(shortened((module.selector for module in modules[:count]), modules))
        try:
            with restored_on_error(model):
                outcome = _measured(
                    model, dataclasses.replace(scheme, skip=(*scheme.skip, *chosen)), calibrating
                )
                share = _allowed_share(known(outcome.held_back), limit, max_kl)
                if share < 1:
                    raise _TooLossy
        except _TooLossy:
            modules = modules or rank_modules(known(outcome.reference), outcome.measured.noise, calibrating)
        else:
            notes = (
                (f"to meet an error of {limit:g}, {', '.join(chosen)} stayed in floats",) if chosen else ()
            )
            return dataclasses.replace(outcome, chosen=chosen, notes=(*notes, *outcome.notes))
        if count == len(modules):
            raise PassError(
                f"the relative error is still {outcome.held_back}, from weights in an If or a Loop; "
                "name their modules in skip=, or raise --max-error"
            )
        more = max(_how_many(modules[count:], _AIM**2 * share), count // 4)
        count = min(count + more, len(modules))


def _allowed_share(found: HeldBackError, max_error: float, max_kl: float | None) -> float:
    """Return the share of the loss that the limits allow. A divergence grows like a squared error."""
    share = (max_error / found.relative_error) ** 2 if found.relative_error > max_error else 1.0
    if max_kl is not None and found.kl_divergence is not None and found.kl_divergence > max_kl:
        return min(share, max_kl / found.kl_divergence)
    return share


def _how_many(modules: Sequence[RankedModule], share: float) -> int:
    """Return how many of the first modules have to go for the others to cause this share of the loss."""
    remaining = total = sum(module.loss for module in modules)
    for count, module in enumerate(modules, 1):
        remaining -= module.loss
        if remaining <= share * total:
            return count
    return len(modules)


def spend_budget(model: ir.Model, scheme: Scheme, budget: int, calibrating: Calibrating) -> tuple[str, ...]:
    """Return the modules that gain most for each byte that int8 adds, as far as the budget goes.

    Raises:
        InputError: The model is larger than that even in int4.
    """

    def size_with(selectors: Sequence[str]) -> int:
        copy = copy_model(model)
        dataclasses.replace(scheme, int8=(*scheme.int8, *selectors)).rewrite(copy, None)
        return _file_size(copy)

    room = budget - size_with(())
    if room < 0:
        raise InputError(f"in int4 the model takes about {budget - room:,} bytes; raise the budget to that")
    few = calibrating._replace(split=Split(calibrating.split.calibrating[:_RANKING_SAMPLES], ()))
    outcome = scheme.rewrite(copy_model(model), few, compensates=False)
    noise = {layer: variances for layer, variances in outcome.measured.noise.items() if layer.site.bits == 4}
    modules = rank_modules(known(outcome.reference), noise, few)
    modules.sort(key=lambda module: -module.loss / _added_bytes(module))
    spare = room
    while True:  # A body whose calls now differ is copied, which only a trial shows the size of.
        chosen = shortened(_affordable(modules, spare), modules)
        excess = size_with(chosen) - budget if chosen else 0
        if excess <= 0:
            return tuple(chosen)
        spare -= max(excess, room // 100)


def _affordable(modules: Sequence[RankedModule], spare: int) -> list[str]:
    chosen = []
    for module in modules:
        if _added_bytes(module) <= spare:
            spare -= _added_bytes(module)
            chosen.append(module.selector)
    return chosen


def _added_bytes(module: RankedModule) -> int:
    return sum(matrix.tensor.size // 2 for matrix in {layer.matrix for layer in module.layers})


def _file_size(model: ir.Model) -> int:
    """Estimate the bytes of the weights and the graph, rather too high."""
    size = stored_bytes(model) + sum(map(len, (*model.metadata_props, *model.metadata_props.values())))
    for graph in all_graphs(model):
        for owner in (graph, *graph, *values_of(graph)):
            size += sum(len(key) + len(text) + 8 for key, text in owner.metadata_props.items())
            size += len(owner.name or "") + len(owner.doc_string or "")
        size += sum(_VALUE_BYTES + len(value.name or "") for value in values_of(graph))
        for node in graph:
            size += sum(len(value.name or "") + 2 for value in node.inputs if value is not None)
            size += (
                len(node.domain)
                + len(node.op_type)
                + 32 * len(node.attributes) * (not is_constant_node(node))
            )
    return size
