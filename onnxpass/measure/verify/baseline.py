"""The verdict: run a model once, and hold others against its results."""

import dataclasses
from collections.abc import Hashable, Iterable, Mapping, Sequence

import numpy as np

from onnxpass.errors import InputError, did_you_mean
from onnxpass.measure.compare import arrays_in, default_rtol, responsiveness, severity
from onnxpass.measure.explain.by_module import errors_by_module
from onnxpass.measure.explain.locate import failing_node, first_difference
from onnxpass.measure.explain.overflow import first_nan, first_overflow
from onnxpass.measure.inputs.arrays import read_dims, read_inputs
from onnxpass.measure.inputs.interface import Axis, Port
from onnxpass.measure.inputs.samples import Sample, Sampler
from onnxpass.measure.inputs.usage import Kind, usages
from onnxpass.measure.judging import judge
from onnxpass.measure.report import OutputComparison, Verification
from onnxpass.measure.run.pieces import PiecewiseRuntime
from onnxpass.measure.run.runtime import ModelOrPath, RuntimeFailure
from onnxpass.measure.run.spilling import Spill
from onnxpass.measure.run.subject import Subject
from onnxpass.measure.settings import Feeds, FilePath, Inputs, Settings
from onnxpass.measure.verify import reasons
from onnxpass.measure.verify.pairing import Pairing
from onnxpass.measure.verify.snapping import snapped_outputs


def verify(
    a: ModelOrPath,
    b: ModelOrPath,
    *,
    inputs: Inputs | None = None,
    dims: Mapping[str, int] | None = None,
    seed: int = 0,
    atol: float | None = None,
    rtol: float | None = None,
    provider: str | None = None,
    custom_ops: Iterable[FilePath] = (),
    outputs: Sequence[str] | None = None,
    max_error: float | None = None,
    max_kl: float | None = None,
    by_module: bool = False,
) -> Verification:
    """Run two models in onnxruntime, one after the other, and say whether and where they differ.

    Args:
        a: The reference: a path or an `onnx_ir.Model`. Neither model is changed.
        b: The model to compare with it.
        inputs: An .npz file, a dict of arrays by name, or a list of such dicts. Inputs left out are made.
        dims: Sizes for the dynamic axes of made inputs, by the axis's name or as `"input:position"`.
        seed: The seed of made inputs and of random ops.
        atol: The absolute tolerance. By default, `rtol` times the output's typical element.
        rtol: The relative tolerance. By default it follows the output's type.
        provider: An execution provider of onnxruntime, such as `"cuda"`.
        custom_ops: Shared libraries of ops for onnxruntime.
        outputs: Compare only the outputs of these names. The models' other outputs may differ.
        max_error: For a lossy model: judge each output as a whole, and allow this relative error.
        max_kl: For a lossy model: the KL divergence that logits may have.
        by_module: Also measure the error that each module adds.

    Raises:
        InputError: A file or an option cannot be used. Models that differ or cannot run raise nothing.
    """
    settings = Settings(
        inputs=inputs, dims=dims, seed=seed, atol=atol, rtol=rtol, provider=provider, custom_ops=custom_ops,
        outputs=outputs, max_error=max_error, max_kl=max_kl, by_module=by_module,
    )  # fmt: skip
    return Baseline(a, settings).check(b)


class Baseline:
    """A model's results, to check others against.

    The model is read again to locate a difference, so it must not change: give a clone, or a path.
    """

    def __init__(self, model: ModelOrPath, settings: Settings | None = None) -> None:
        self.settings = settings = settings or Settings()
        self.runtime = PiecewiseRuntime(settings.provider, settings.custom_ops)
        self._first = Subject(model, settings.seed)
        interface = self._first.interface
        self._given = [{}] if settings.inputs is None else read_inputs(settings.inputs, interface)
        self._dims = read_dims(settings.dims or {}, interface)
        self._runs: dict[Hashable, list[Sample] | Verification] = {}
        self._vocabularies: set[int | None] = set()
        self._for_lossy, self._scale = settings.is_lossy, 1.0
        for name in settings.outputs or ():
            if name not in (known := [port.name for port in interface.outputs]):
                hint = did_you_mean(name, known) or f"; it has {', '.join(known[:8])}"
                raise InputError(f"the first model has no output {name!r}{hint}")

    def check(self, model: ModelOrPath, *, names: Mapping[str, str] | None = None) -> Verification:
        """Compare a model with the baseline.

        Args:
            names: For a model whose interface was changed on purpose: what it calls each input and output
                that it still has. Where it fixes a dynamic axis, the baseline is run again at that size.
        """
        first, second = self._first, Subject(model, self.settings.seed)
        result = self._verdict(Pairing(first, second, names, self.settings.outputs))
        notes = list(result.notes)
        if first.objection:
            notes.append(f"the ONNX checker rejects the first model: {first.objection}")
        elif second.objection:
            reason = f"the ONNX checker rejects the second model: {second.objection}"
            result = dataclasses.replace(result, verdict="different", reason=reason)
        random_ops = tuple(sorted(first.random_ops | second.random_ops))
        if random_ops and result.outputs:
            notes.append(f"the random ops ({', '.join(random_ops)}) were given the same seeds in both models")
        if result and (first.has_branches or second.has_branches):
            notes.append("of each If, only the branches that these inputs take were compared")
        limits = {"max_error": self.settings.max_error, "max_kl": self.settings.max_kl}
        return dataclasses.replace(result, random_ops=random_ops, notes=tuple(notes), **limits)  # type: ignore[arg-type]

    def _verdict(self, pairing: Pairing) -> Verification:
        interface = self._first.interface
        if pairing.mismatch:
            return Verification(verdict="different", reason=pairing.mismatch)
        faulty = [each for each in pairing.second.faulty_kernels if each not in self._first.faulty_kernels]
        if faulty:
            return reasons.unverified(reasons.runtime_too_old(faulty[0]))
        fixed = pairing.old.fixed_by(pairing.new)
        for axis, size in fixed.items():
            label, asked = interface.dynamic_axes()[axis] or axis, self._sizes_asked(axis)
            change = f"the second model fixes the axis {label} at {size}"
            if not pairing.is_changed and asked != {size}:
                reason = f"{change}; to compare them at that size, pass --dim {label}={size}"
                return Verification(verdict="different", reason=reason)
            if asked - {size, None}:
                return reasons.unverified(f"{change}; give it that size in --dim and --inputs")
        takes_lengths = pairing.second.takes_lengths
        samples = self._samples(fixed, for_lengths=takes_lengths)
        if isinstance(samples, Verification):
            return samples
        shapes = tuple({name: _shape(array) for name, array in sample.feeds.items()} for sample in samples)
        is_free = not (fixed or self._dims or any(self._given))
        notes = reasons.untried_sizes(interface, shapes) if is_free else ()
        if (takes_lengths or self._first.takes_lengths) and not any(self._given):
            notes += (reasons.FOR_LENGTHS,)
        notes += () if any(self._given) else reasons.idle_outputs(samples)
        notes += reasons.scaled_inputs(self._scale)
        result = self._compare(pairing, samples)
        return dataclasses.replace(result, samples=shapes, notes=notes + result.notes)

    def _sizes_asked(self, axis: Axis) -> set[int | None]:
        return {
            np.shape(given[axis.input])[axis.position] if axis.input in given else self._dims.get(axis)
            for given in self._given
        }

    def _samples(
        self, fixed: Mapping[Axis, int], *, for_lengths: bool = False
    ) -> list[Sample] | Verification:
        """The first model's results at these sizes, or why there are none."""
        pins, for_lengths = {**self._dims, **fixed}, for_lengths or self._first.takes_lengths
        key = frozenset(pins.items()), for_lengths
        if key not in self._runs:
            self._runs[key] = self._run_first(pins, for_lengths)
        return self._runs[key]

    def _run_first(self, pins: Mapping[Axis, int], for_lengths: bool) -> list[Sample] | Verification:
        first, model = self._first, self._first.flattened()
        samplers = [
            Sampler(
                model, given, pins, self.settings.seed, for_lossy=self._for_lossy, for_lengths=for_lengths
            )
            for given in self._given
        ]
        self._vocabularies = {usage.rows for usage in usages(model) if usage.kind is Kind.DATA}
        del model
        is_loaded = False
        try:
            with first.open(self.runtime) as session:
                is_loaded = True
                samples = [sample for sampler in samplers for sample in sampler.samples(session)]
            self._scale = min(sampler.scale for sampler in samplers)
            if first.random_ops:  # The trials have advanced its generators, and not the second model's.
                with first.open(self.runtime) as session:
                    samples = [Sample(sample.feeds, session.run(sample.feeds)) for sample in samples]
        except RuntimeFailure as failure:
            if (gap := reasons.runtime_gap(first, "first", failure)) is not None:
                return gap
            if is_loaded:
                return reasons.unverified(self._blame_inputs(f"fails ({failure})"))
            return reasons.unverified(f"onnxruntime cannot load the first model: {failure}")
        return samples

    def _compare(self, pairing: Pairing, samples: Sequence[Sample]) -> Verification:
        second, feeds = pairing.second, [pairing.feeds(sample.feeds) for sample in samples]
        try:
            with second.open(self.runtime) as session:
                results = [Spill(session.run(one)) for one in feeds]
        except RuntimeFailure as failure:
            if (gap := reasons.runtime_gap(second, "second", failure)) is not None:
                return gap
            reason = f"the second model fails where the first runs: {failure}"
            where = failing_node(self.runtime, second, feeds)
            return Verification(verdict="different", reason=reason, first_difference=where)
        ports = list(zip(pairing.old.outputs, pairing.new.outputs, strict=True))
        outputs, notes = self._outputs(pairing, samples, results), tuple[str, ...]()
        if not self.settings.is_lossy and (snapped := self._snapped(pairing, samples, results, outputs)):
            outputs, notes = snapped, (reasons.SNAPPED,)
        false_shapes = (reasons.false_shape(a, b, [r[b.name] for r in results]) for a, b in ports)
        worst = samples[max(outputs, key=severity).sample].feeds
        result, is_lossy = reasons.without_a_limit(outputs, self.settings), self.settings.is_lossy
        if is_lossy and (overflow := first_overflow(self.runtime, second, feeds)):
            place = overflow.module or "the model"
            reason = f"{place} overflows float16; keep it in float32, or convert with such --inputs"
            result = Verification(verdict="different", reason=reason, first_difference=overflow)
        elif is_lossy and not all(output.close or output.nan_mismatches for output in outputs):
            result = Verification(verdict="different", reason=reasons.difference(outputs, self.settings))
        elif not all(output.close for output in outputs):
            result = self._locate(pairing, worst, reasons.difference(outputs, self.settings))
        elif false_shape := next(filter(None, false_shapes), None):
            result = Verification(verdict="different", reason=false_shape)
        elif blank := reasons.blank_results(samples):
            result = reasons.unverified(self._blame_inputs(f"gives {blank}"))
        if self.settings.by_module or (is_lossy and not result and not result.first_difference):
            result = self._by_module(pairing, worst, result)
        identical = all(output.identical for output in outputs) and not notes
        return dataclasses.replace(
            result, outputs=outputs, identical=identical, notes=(*result.notes, *notes)
        )

    def _outputs(
        self, pairing: Pairing, samples: Sequence[Sample], results: Sequence[Feeds]
    ) -> tuple[OutputComparison, ...]:
        return tuple(
            self._output(a, [s.outputs[a.name] for s in samples], [a.converted(r[b.name]) for r in results])
            for a, b in zip(pairing.old.outputs, pairing.new.outputs, strict=True)
        )

    def _snapped(
        self,
        pairing: Pairing,
        samples: Sequence[Sample],
        results: Sequence[Feeds],
        outputs: Sequence[OutputComparison],
    ) -> tuple[OutputComparison, ...] | None:
        """Return the comparisons without the rounding that some ops amplify, if that is all that differs."""
        is_explicable = not any(output.mismatch for output in outputs)
        if all(output.close for output in outputs) or not is_explicable or self.settings.is_elementwise:
            return None
        if not (pairing.first.has_amplifiers and pairing.second.has_amplifiers):
            return None
        (old, new), again = pairing.runnable(self.runtime), []
        for sample, result in zip(samples, results, strict=True):
            try:
                snapped = snapped_outputs(
                    self.runtime, (old, new), (sample.feeds, pairing.feeds(sample.feeds))
                )
            except RuntimeFailure:
                return None
            if snapped is None:
                return None
            again.append(Spill({**result, **snapped}))
        outputs = self._outputs(pairing, samples, again)
        return outputs if all(output.close for output in outputs) else None

    def _locate(self, pairing: Pairing, feeds: Feeds, reason: str) -> Verification:
        models, both = pairing.runnable(self.runtime), (feeds, pairing.feeds(feeds))
        if self.settings.is_lossy:
            where = first_nan(self.runtime, models, both)
        else:
            where = first_difference(self.runtime, models, both, max(self._first.rtol, pairing.second.rtol))
        random_ops = self._first.random_ops | pairing.second.random_ops
        if random_ops and (where is None or (where.model == "second" and where.op_type in random_ops)):
            reason += f", but so may what {', '.join(sorted(random_ops))} drew; make the noise an input"
            return Verification(verdict="could not verify", reason=reason, first_difference=where)
        looks_lossy = pairing.second.is_narrow and not (self._first.is_narrow or self.settings.is_lossy)
        notes = (reasons.LOOKS_LOSSY,) if looks_lossy else ()
        return Verification(verdict="different", reason=reason, first_difference=where, notes=notes)

    def _by_module(self, pairing: Pairing, feeds: Feeds, result: Verification) -> Verification:
        try:
            modules = errors_by_module(
                self.runtime, pairing.runnable(self.runtime), (feeds, pairing.feeds(feeds))
            )
        except RuntimeFailure as failure:
            note = f"the modules' errors could not be measured: {failure}"
            return dataclasses.replace(result, notes=(*result.notes, note))
        return dataclasses.replace(result, modules=modules)

    def _output(self, port: Port, expected: Sequence[object], actual: Sequence[object]) -> OutputComparison:
        rtol = max((default_rtol(array.dtype) for array in arrays_in(expected[0])), default=0.0) or None
        if rtol is not None:  # A float32 output of float16 arithmetic is no more exact than that.
            rtol = max(rtol, self._first.rtol)
            if rtol <= default_rtol(np.dtype(np.float32)):  # Narrower types have no digits to spare.
                rtol *= max(map(responsiveness, expected))
        is_logits = "logit" in port.name.lower() or _shape(expected[0])[1:][-1:] in {
            (n,) for n in self._vocabularies
        }
        return judge(port.name, expected, actual, self.settings, rtol=rtol, is_logits=is_logits)

    def _blame_inputs(self, what_happens: str) -> str:
        inputs = "the inputs given" if any(self._given) else "made inputs"
        return f"on {inputs} the first model {what_happens}; {reasons.input_advice(self._first.interface)}"


def _shape(value: object) -> tuple[int, ...]:
    return next((array.shape for array in arrays_in(value)), ())
