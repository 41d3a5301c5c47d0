"""`verify`, and the `Baseline` that runs a reference model once for several others to be checked against."""

import dataclasses
import os
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from onnxpass.errors import InputError, did_you_mean
from onnxpass.measure.inputs.data import Data, fit, read_arrays
from onnxpass.measure.inputs.given import read_dims, read_inputs
from onnxpass.measure.inputs.implied import token_input
from onnxpass.measure.inputs.samples import Sample, Sampler
from onnxpass.measure.inputs.usage import InputKind, usages
from onnxpass.measure.interface import Axis
from onnxpass.measure.report import Verification
from onnxpass.measure.run.pieces import PiecewiseRuntime
from onnxpass.measure.run.runtime import ModelOrPath, RuntimeFailure
from onnxpass.measure.run.subject import Subject
from onnxpass.measure.settings import Feeds, FilePath, Inputs, Settings
from onnxpass.measure.verify import reasons
from onnxpass.measure.verify.comparison import ModelComparison, shape_of
from onnxpass.measure.verify.pairing import Pairing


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
        inputs: An .npz file, a dict of arrays by name, or a list of such dicts, in which case the other
            inputs are generated. Or a folder of .npz files, as for calibrating.
        dims: Sizes for the dynamic axes of generated inputs, by the axis's name or as `"input:position"`.
        seed: The seed of generated inputs and of random ops.
        atol: The absolute tolerance. By default, `rtol` times the output's typical element.
        rtol: The relative tolerance. By default it follows the output's type.
        provider: An execution provider of onnxruntime, such as `"cuda"`.
        custom_ops: Shared libraries of ops for onnxruntime.
        outputs: Compare only the outputs of these names. The models' other outputs may differ.
        max_error: For a lossy model: judge each output as a whole, and allow this relative error.
        max_kl: For a lossy model: the KL divergence that logits may have.
        by_module: Also measure the error that each module adds.

    Returns:
        A report that is true only if the models agree.

    Raises:
        InputError: A file or an option cannot be used. Models that differ or cannot run raise nothing.

    Example:
        result = onnxpass.verify("model.onnx", "model.out.onnx", dims={"batch": 1})
        if not result:
            print(result.reason, result.first_difference)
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
        self._given = self._read_inputs(settings.inputs)
        self._dims = read_dims(settings.dims or {}, interface)
        self._for_lossy = settings.is_lossy
        self._runs: dict[Hashable, list[Sample] | Verification] = {}
        # These three are set when the model runs.
        self._vocabularies: set[int | None] = set()
        self._tokens: str | None = None
        self._scale = 1.0
        known = [port.name for port in interface.outputs]
        for name in settings.outputs or ():
            if name not in known:
                hint = did_you_mean(name, known) or f"; it has {', '.join(known[:8])}"
                raise InputError(f"the first model has no output {name!r}{hint}")

    def _read_inputs(self, inputs: Inputs | None) -> Sequence[Feeds]:
        """Return the user's inputs. Those of a folder or a processor get no generated ones."""
        if isinstance(inputs, str | os.PathLike) and Path(inputs).is_dir():
            inputs = read_arrays(inputs)
        if isinstance(inputs, Data):
            return fit(inputs, self._first.flattened())
        return read_inputs(inputs, self._first.interface)

    def check(self, model: ModelOrPath, *, names: Mapping[str, str] | None = None) -> Verification:
        """Compare a model with the baseline.

        Args:
            names: For a model whose interface was changed on purpose: what it calls each input and output
                that it still has. Where it fixes a dynamic axis, the baseline is run again at that size.
        """
        first = self._first
        second = Subject(model, self.settings.seed)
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
        return dataclasses.replace(
            result,
            random_ops=random_ops,
            notes=tuple(notes),
            max_error=self.settings.max_error,
            max_kl=self.settings.max_kl,
        )

    def _verdict(self, pairing: Pairing) -> Verification:
        if pairing.mismatch:
            return Verification(verdict="different", reason=pairing.mismatch)
        faulty = [each for each in pairing.second.faulty_kernels if each not in self._first.faulty_kernels]
        if faulty:
            return reasons.unverified(reasons.runtime_too_old(faulty[0]))
        fixed = pairing.old.fixed_by(pairing.new)
        if (refusal := self._refusal_of_fixed_axes(fixed, on_purpose=pairing.is_changed)) is not None:
            return refusal
        for_lengths = pairing.second.takes_lengths or self._first.takes_lengths
        samples = self._samples(fixed, for_lengths)
        if isinstance(samples, Verification):
            return samples
        shapes = tuple({name: shape_of(array) for name, array in sample.feeds.items()} for sample in samples)
        notes = reasons.scaled_inputs(self._scale)
        if not any(self._given):
            notes = (*self._notes_on_generated_inputs(samples, shapes, bool(fixed), for_lengths), *notes)
        comparison = ModelComparison(
            self.runtime,
            self.settings,
            pairing,
            samples,
            self._vocabularies,
            has_given_inputs=any(self._given),
            tokens=self._tokens,
        )
        result = comparison.verdict()
        return dataclasses.replace(result, samples=shapes, notes=notes + result.notes)

    def _refusal_of_fixed_axes(self, fixed: Mapping[Axis, int], *, on_purpose: bool) -> Verification | None:
        """Return the verdict if the second model fixes an axis at a size that the user did not ask for."""
        for axis, size in fixed.items():
            label = self._first.interface.dynamic_axes()[axis] or axis
            asked = self._sizes_asked(axis)
            change = f"the second model fixes the axis {label} at {size}"
            if not on_purpose and asked != {size}:
                reason = f"{change}; to compare them at that size, pass --dim {label}={size}"
                return Verification(verdict="different", reason=reason)
            if asked - {size, None}:
                return reasons.unverified(f"{change}; give it that size in --dim and --inputs")
        return None

    def _notes_on_generated_inputs(
        self,
        samples: Sequence[Sample],
        shapes: Sequence[Mapping[str, tuple[int, ...]]],
        has_fixed_axes: bool,
        for_lengths: bool,
    ) -> Iterator[str]:
        if not (has_fixed_axes or self._dims):
            yield from reasons.untried_sizes(self._first.interface, shapes)
        if for_lengths:
            yield reasons.FOR_LENGTHS
        yield from reasons.idle_outputs(samples)

    def _sizes_asked(self, axis: Axis) -> set[int | None]:
        """Return the axis's size in each set of the user's inputs, or None where it is left open."""
        return {
            np.shape(given[axis.input])[axis.position] if axis.input in given else self._dims.get(axis)
            for given in self._given
        }

    def _samples(self, fixed: Mapping[Axis, int], for_lengths: bool) -> list[Sample] | Verification:
        """Return the first model's results at these sizes, or the verdict if there are none."""
        pins = {**self._dims, **fixed}
        key = frozenset(pins.items()), for_lengths
        if key not in self._runs:
            self._runs[key] = self._run_first(pins, for_lengths)
        return self._runs[key]

    def _run_first(self, pins: Mapping[Axis, int], for_lengths: bool) -> list[Sample] | Verification:
        first = self._first
        model = first.flattened()
        samplers = [
            Sampler(
                model, given, pins, self.settings.seed, for_lossy=self._for_lossy, for_lengths=for_lengths
            )
            for given in self._given
        ]
        used = usages(model)
        self._vocabularies = {usage.rows for usage in used if usage.kind is InputKind.DATA}
        is_causal = any(usage.state for usage in used)
        tokens = token_input(used) if is_causal and any(self._given) else None
        self._tokens = tokens.port.name if tokens else None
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
                return reasons.bad_inputs(first.interface, f"fails ({failure})", were_given=any(self._given))
            return reasons.unverified(f"onnxruntime cannot load the first model: {failure}")
        return samples
