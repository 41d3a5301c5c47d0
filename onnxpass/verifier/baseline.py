"""The verdict: run a model once, and hold others against its results."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from onnxpass.verifier import reasons
from onnxpass.verifier.compare import (
    arrays_in,
    check_settings,
    compare,
    default_rtol,
    responsiveness,
    severity,
)
from onnxpass.verifier.inputs import Inputs, read_dims, read_inputs
from onnxpass.verifier.interface import Axis
from onnxpass.verifier.locate import failing_node, first_difference
from onnxpass.verifier.report import OutputComparison, Verification
from onnxpass.verifier.runtime import Feeds, FilePath, ModelOrPath, Runtime, RuntimeFailure
from onnxpass.verifier.samples import Sample, Sampler
from onnxpass.verifier.subject import Subject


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

    Raises:
        InputError: A file or an option cannot be used. Models that differ or cannot run raise nothing.
    """
    baseline = Baseline(
        a, inputs=inputs, dims=dims, seed=seed, atol=atol, rtol=rtol, provider=provider, custom_ops=custom_ops
    )
    return baseline.check(b)


class Baseline:
    """A model's results, to check others against. The options are those of `verify`.

    The model is read again to locate a difference, so it must not change: give a clone, or a path.
    """

    def __init__(
        self,
        model: ModelOrPath,
        *,
        inputs: Inputs | None = None,
        dims: Mapping[str, int] | None = None,
        seed: int = 0,
        atol: float | None = None,
        rtol: float | None = None,
        provider: str | None = None,
        custom_ops: Iterable[FilePath] = (),
    ) -> None:
        check_settings(atol=atol, rtol=rtol, seed=seed)
        self._seed, self._atol, self._rtol = seed, atol, rtol
        self._runtime = Runtime(provider, custom_ops)
        self._first = Subject(model, seed)
        interface = self._first.interface
        self._given = [{}] if inputs is None else read_inputs(inputs, interface)
        self._dims = read_dims(dims or {}, interface)
        self._runs: dict[frozenset[tuple[Axis, int]], list[Sample] | Verification] = {}
        self._samples({})

    def check(self, model: ModelOrPath, *, same_interface: bool = True) -> Verification:
        """Compare a model with the baseline.

        Without `same_interface`, inputs and outputs are paired by position, and where `model` fixes the size
        of a dynamic axis, the baseline is run again at that size.
        """
        first, second = self._first, Subject(model, self._seed)
        result = self._verdict(second, same_interface)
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
        return dataclasses.replace(result, random_ops=random_ops, notes=tuple(notes))

    def _verdict(self, second: Subject, same_interface: bool) -> Verification:
        interface = self._first.interface
        if mismatch := interface.mismatch(second.interface, same_names=same_interface):
            return Verification(verdict="different", reason=mismatch)
        fixed = interface.fixed_by(second.interface)
        for axis, size in fixed.items():
            label, asked = interface.dynamic_axes()[axis] or axis, self._sizes_asked(axis)
            change = f"the second model fixes the axis {label} at {size}"
            if same_interface and asked != {size}:
                reason = f"{change}; to compare them at that size, pass --dim {label}={size}"
                return Verification(verdict="different", reason=reason)
            if asked - {size, None}:
                return reasons.unverified(f"{change}; give it that size in --dim and --inputs")
        samples = self._samples(fixed)
        if isinstance(samples, Verification):
            return samples
        shapes = tuple({name: _shape(array) for name, array in sample.feeds.items()} for sample in samples)
        notes = () if fixed or self._dims or any(self._given) else reasons.untried_sizes(interface, shapes)
        notes += () if any(self._given) else reasons.idle_outputs(samples)
        return dataclasses.replace(self._compare(second, samples), samples=shapes, notes=notes)

    def _sizes_asked(self, axis: Axis) -> set[int | None]:
        return {
            np.shape(given[axis.input])[axis.position] if axis.input in given else self._dims.get(axis)
            for given in self._given
        }

    def _samples(self, fixed: Mapping[Axis, int]) -> list[Sample] | Verification:
        """The first model's results at these sizes, or why there are none."""
        pins = {**self._dims, **fixed}
        key = frozenset(pins.items())
        if key not in self._runs:
            self._runs[key] = self._run_first(pins)
        return self._runs[key]

    def _run_first(self, pins: Mapping[Axis, int]) -> list[Sample] | Verification:
        first, model = self._first, self._first.flattened()
        samplers = [Sampler(model, given, pins, self._seed) for given in self._given]
        del model
        is_loaded = False
        try:
            with first.open(self._runtime) as session:
                is_loaded = True
                samples = [sample for sampler in samplers for sample in sampler.samples(session)]
            if first.random_ops:  # The trials have advanced its generators, and not the second model's.
                with first.open(self._runtime) as session:
                    samples = [Sample(sample.feeds, session.run(sample.feeds)) for sample in samples]
        except RuntimeFailure as failure:
            if (gap := reasons.runtime_gap(first, "first", failure)) is not None:
                return gap
            if is_loaded:
                return reasons.unverified(self._blame_inputs(f"fails ({failure})"))
            return reasons.unverified(f"onnxruntime cannot load the first model: {failure}")
        return samples

    def _compare(self, second: Subject, samples: Sequence[Sample]) -> Verification:
        feeds = [self._feeds_for(second, sample.feeds) for sample in samples]
        try:
            with second.open(self._runtime) as session:
                results = [session.run(one) for one in feeds]
        except RuntimeFailure as failure:
            if (gap := reasons.runtime_gap(second, "second", failure)) is not None:
                return gap
            reason = f"the second model fails where the first runs: {failure}"
            where = failing_node(self._runtime, second, feeds)
            return Verification(verdict="different", reason=reason, first_difference=where)

        ports = list(zip(self._first.interface.outputs, second.interface.outputs, strict=True))
        outputs = tuple(
            self._output(a.name, [s.outputs[a.name] for s in samples], [r[b.name] for r in results])
            for a, b in ports
        )
        false_shapes = (reasons.false_shape(a, b, [r[b.name] for r in results]) for a, b in ports)
        result = Verification(verdict="equal")
        if not all(output.close for output in outputs):
            worst = max(outputs, key=severity).sample
            result = self._locate(second, samples[worst].feeds, reasons.difference(outputs))
        elif false_shape := next(filter(None, false_shapes), None):
            result = Verification(verdict="different", reason=false_shape)
        elif blank := reasons.blank_results(samples):
            result = reasons.unverified(self._blame_inputs(f"gives {blank}"))
        return dataclasses.replace(result, outputs=outputs, identical=all(o.identical for o in outputs))

    def _locate(self, second: Subject, feeds: Feeds, reason: str) -> Verification:
        where = first_difference(
            self._runtime, (self._first, second), (feeds, self._feeds_for(second, feeds))
        )
        random_ops = self._first.random_ops | second.random_ops
        if random_ops and (where is None or (where.model == "second" and where.op_type in random_ops)):
            reason += f", but so may what {', '.join(sorted(random_ops))} drew; make the noise an input"
            return Verification(verdict="could not verify", reason=reason, first_difference=where)
        return Verification(verdict="different", reason=reason, first_difference=where)

    def _output(self, name: str, expected: Sequence[object], actual: Sequence[object]) -> OutputComparison:
        rtol = self._rtol
        by_type = max((default_rtol(array.dtype) for array in arrays_in(expected[0])), default=0.0)
        if rtol is None and by_type:  # A float32 output of float16 arithmetic is no more exact than that.
            rtol = max(by_type, self._first.rtol)
            if rtol <= default_rtol(np.dtype(np.float32)):  # Narrower types have no digits to spare.
                rtol *= max(map(responsiveness, expected))
        pairs = zip(expected, actual, strict=True)
        comparisons = [compare(a, b, atol=self._atol, rtol=rtol) for a, b in pairs]
        worst = max(comparisons, key=severity)
        return OutputComparison(name=name, sample=comparisons.index(worst), **dataclasses.asdict(worst))

    def _feeds_for(self, second: Subject, feeds: Feeds) -> Feeds:
        pairs = zip(self._first.interface.inputs, second.interface.inputs, strict=True)
        names = {a.name: b.name for a, b in pairs}
        return {names.get(name, name): array for name, array in feeds.items()}

    def _blame_inputs(self, what_happens: str) -> str:
        inputs = "the inputs given" if any(self._given) else "made inputs"
        return f"on {inputs} the first model {what_happens}; {reasons.input_advice(self._first.interface)}"


def _shape(value: object) -> tuple[int, ...]:
    return next((array.shape for array in arrays_in(value)), ())
