"""Running a model on calibration data a block at a time, and measuring what a rewrite did to its outputs."""

import dataclasses
import functools
from collections.abc import Container, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from onnxpass.errors import InputError
from onnxpass.measure.calibrate.generating import NotCausal, TextSampler
from onnxpass.measure.calibrate.observing import Calibration
from onnxpass.measure.compare import is_float
from onnxpass.measure.inputs.data import Data, Split, StoredSample, fit, hold_back, missing_inputs
from onnxpass.measure.inputs.samples import Sampler
from onnxpass.measure.inputs.usage import InputKind, usages
from onnxpass.measure.judging import is_logits, judge
from onnxpass.measure.run.flattening import flattened
from onnxpass.measure.run.pieces import Visit, split_large_products, store_transposed_weights, walk
from onnxpass.measure.run.runtime import Runtime, RuntimeFailure
from onnxpass.measure.run.spilling import Spill
from onnxpass.measure.settings import Feeds, Settings

# The weights of one piece. Their statistics take several times as much.
_PIECE_BYTES = 1 << 24
_AS_A_WHOLE = Settings(max_error=0)


@dataclasses.dataclass(frozen=True)
class HeldBackError:
    """How far a quantized model is from the float one, on samples that it was not calibrated on.

    Attributes:
        samples: How many there are.
        relative_error: That of the worst `output` on its worst sample, as for `--max-error`.
        kl_divergence: The mean over all rows of logits, if the model gives any.
    """

    samples: int
    output: str
    relative_error: float
    kl_divergence: float | None

    def __str__(self) -> str:
        kl = "" if self.kl_divergence is None else f", KL divergence {self.kl_divergence:.3g}"
        return f"{self.relative_error:.3g} in {self.output}{kl}, on {self.samples:,} held-back samples"


class Calibrating(NamedTuple):
    """The samples for one model, and the means to run it on them."""

    split: Split
    calibration: Calibration

    def walk(
        self,
        activity: str,
        model: ir.Model,
        samples: Sequence[StoredSample],
        watched: Container[ir.Value],
        stops: Container[ir.Node] = (),
    ) -> Iterator[Visit]:
        """Run a model without functions in small pieces, which also end after each of the `stops`.

        Raises:
            InputError: The model does not load, or fails on a sample.
        """

        def refuse(index: int | None, failure: RuntimeFailure) -> None:
            what = "the model" if index is None else f"the model on {samples[index].label}"
            raise InputError(f"onnxruntime cannot run {what}: {failure}") from None

        return walk(
            Runtime(custom_ops=self.calibration.settings.custom_ops),
            model,
            samples,
            watched=watched,
            ends_piece=stops.__contains__,
            piece_bytes=_PIECE_BYTES,
            on_failure=refuse,
            progress=functools.partial(self.calibration.progress, activity),
        )

    def held_back_error(self, reference: ir.Model, model: ir.Model) -> HeldBackError:
        """Compare two models without functions, whose outputs have the same names. It changes both."""
        vocabularies = vocabularies_of(reference)
        expected = Spill[tuple[int, str]]()
        for index, name, array in self._outputs("running the float model", reference):
            expected[index, name] = array
        errors = [(0.0, "no output")]
        divergences = []
        for index, name, array in self._outputs("measuring the error", model):
            are_logits = is_logits(name, getattr(array, "shape", ()), vocabularies)
            found = judge(name, [expected[index, name]], [array], _AS_A_WHOLE, is_logits=are_logits)
            is_broken = found.nan_mismatches or found.mismatch
            errors.append((1.0 if is_broken else found.relative_error or 0.0, name))
            divergences += [] if found.kl_divergence is None else [found.kl_divergence]
        error, name = max(errors)
        divergence = sum(divergences) / len(divergences) if divergences else None
        return HeldBackError(len(self.split.held_back), name, error, divergence)

    def _outputs(self, activity: str, model: ir.Model) -> Iterator[tuple[int, str, object]]:
        """Yield each computed output on each held-back sample, with the sample's index and its name."""
        split_large_products(model)
        for nodes, runs in self.walk(activity, model, self.split.held_back, set(model.graph.outputs)):
            outputs = [value for node in nodes for value in node.outputs if value.is_graph_output()]
            for index, arrays in runs:
                yield from ((index, value.name or "", arrays[value]) for value in outputs)


def vocabularies_of(model: ir.Model) -> set[int | None]:
    """Return the sizes of the tables that the inputs of a model without functions index."""
    return {usage.rows for usage in usages(model) if usage.kind is InputKind.DATA}


def runnable(model: ir.Model) -> ir.Model:
    """Return a copy of the model without functions, in which no weight is transposed at run time."""
    flat = flattened(model)
    store_transposed_weights(flat)
    return flat


class NoData(Exception):
    """There are no samples for this model, for the reason given."""


def with_data(model: ir.Model, calibration: Calibration) -> Calibrating | None:
    """Return the user's samples, or text that the model samples if calibrating was asked for without any.

    Raises:
        NoData: The model is a part of an export that the data is not for, or cannot sample text.
        InputError: A sample does not fit.
    """
    if calibration.data is None and not calibration.wanted:
        return None
    flat = runnable(model)
    data = _sampled_text(flat, calibration) if calibration.data is None else calibration.read_data()
    if calibration.of_several and (missing := missing_inputs(data, flat)):
        raise NoData(f"{data.name} has no {missing[0]}")
    return Calibrating(hold_back(fit(data, flat)), calibration)


def held_back_samples(model: ir.Model) -> Data | None:
    """Return the samples that calibrating the model will hold back, if the user has given it data."""
    calibration = Calibration.of(model)
    data = None if calibration.data is None else calibration.samples_for(flattened(model))
    if data is None:
        return None
    samples = hold_back(data).held_back if len(data) > 1 else data
    return Data(data.name, ((sample.label, sample) for sample in samples))


def with_generated_inputs(model: ir.Model, calibration: Calibration) -> Calibrating:
    """Return inputs as `verify` generates them. They may rank modules, and must not set any scale.

    The held-back ones are those that bring out outliers: special tokens, padding, and flat stretches.
    """
    runtime = Runtime(custom_ops=calibration.settings.custom_ops)
    flat = runnable(model)
    for candidates in Sampler(flat, {}, {}, calibration.settings.seed, for_lossy=True).candidates():
        try:
            for _, runs in walk(runtime, flat, candidates[:1], watched=set(flat.graph.outputs)):
                list(runs)
        except RuntimeFailure as failure:
            if failure.is_at_load:
                break
            continue
        samples = Data("generated inputs", [("generated inputs", candidates[0])])
        hard = Data(
            "generated inputs",
            (("generated inputs", feeds) for feeds in (*candidates, *_flat(candidates[0]))),
        )
        return Calibrating(Split(samples, hard), calibration)
    raise InputError("the model does not run on generated inputs; give it --calibration-data")


def _flat(feeds: Feeds) -> Iterator[Feeds]:
    """Yield the feeds with most of each float tensor at one level, as silence or a plain background is.

    A network parks its largest activations where there is nothing to see.
    """
    signals = {name: x for name, x in feeds.items() if is_float(x) and np.ndim(x) > 1}
    for level in (-1, 0) if signals else ():
        flat = {name: x.copy() for name, x in signals.items()}
        for x in flat.values():
            x[..., x.shape[-1] // 4 :] = level
        yield {**feeds, **flat}


def _sampled_text(flat: ir.Model, calibration: Calibration) -> Data:
    runtime = Runtime(custom_ops=calibration.settings.custom_ops)
    progress = functools.partial(calibration.progress, "sampling text")
    try:
        return TextSampler(flat).sample(runtime, calibration.prompts(), calibration.settings.seed, progress)
    except NotCausal:
        raise NoData("only a causal language model can sample its own data") from None
    except RuntimeFailure as failure:
        raise InputError(f"the model cannot sample text ({failure}); give it --calibration-data") from None
