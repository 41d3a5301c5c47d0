"""The verdict: run a model once, and hold others against its results."""

import dataclasses
import functools
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxpass.analysis.graphs import all_nodes
from onnxpass.errors import InputError
from onnxpass.verifier.compare import arrays_in, compare, default_rtol, is_float, severity, widened
from onnxpass.verifier.inputs import Inputs, axis_labels, read_dims, read_inputs
from onnxpass.verifier.interface import Axis
from onnxpass.verifier.locate import failing_node, first_difference
from onnxpass.verifier.report import OutputComparison, Verification
from onnxpass.verifier.runtime import Feeds, FilePath, ModelOrPath, Runtime, RuntimeFailure, known_ops
from onnxpass.verifier.samples import Sample, Sampler
from onnxpass.verifier.subject import Subject

_LACKING = re.compile(
    r"implementation for (\w+)\(|(\w+)\(-?\d+\) is not a registered|No Op registered for (\w+)"
)
_DOES_NOT_SUPPORT = re.compile(r"Unsupported model IR version|only \*guarantees\* support")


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
        for name, number in (("atol", atol), ("rtol", rtol), ("seed", seed)):
            if number is not None and not 0 <= number < math.inf:
                raise InputError(f"--{name} must be a finite number, zero or more, not {number}")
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
        return dataclasses.replace(result, random_ops=random_ops, notes=tuple(notes))

    def _verdict(self, second: Subject, same_interface: bool) -> Verification:
        interface = self._first.interface
        if mismatch := interface.mismatch(second.interface, same_names=same_interface):
            return Verification(verdict="different", reason=mismatch)
        fixed = interface.fixed_by(second.interface)
        for axis, size in fixed.items():
            label = interface.dynamic_axes()[axis] or axis
            asked = {
                np.shape(g[axis.input])[axis.position] if axis.input in g else self._dims.get(axis)
                for g in self._given
            }
            if same_interface and asked != {size}:
                reason = f"the second model fixes {label} at {size}; to compare at that size, pass --dim {label}={size}"
                return Verification(verdict="different", reason=reason)
            if asked - {size, None}:
                reason = (
                    f"the second model fixes {label} at {size}, so --dim and --inputs must have that size"
                )
                return Verification(verdict="could not verify", reason=reason)
        samples = self._samples(fixed)
        if isinstance(samples, Verification):
            return samples
        shapes = tuple({name: _shape(array) for name, array in sample.feeds.items()} for sample in samples)
        result = self._compare(second, samples)
        return dataclasses.replace(
            result, samples=shapes, notes=(*result.notes, *self._untried(shapes, fixed))
        )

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
            with self._runtime.open(first.runnable()) as session:
                is_loaded = True
                samples = [sample for sampler in samplers for sample in sampler.samples(session)]
            if first.random_ops:  # The trials have advanced its generators, which the second model's are not.
                outputs = self._runtime.run(first.runnable(), [sample.feeds for sample in samples])
                samples = [Sample(sample.feeds, one) for sample, one in zip(samples, outputs, strict=True)]
        except RuntimeFailure as failure:
            if is_loaded:
                reason = f"the first model does not run on {self._inputs_text} ({failure}); {self._advice}"
            else:
                reason = f"onnxruntime cannot load the first model: {failure}"
            return _lacking(first, "first", failure) or Verification(
                verdict="could not verify", reason=reason
            )
        return samples

    def _compare(self, second: Subject, samples: Sequence[Sample]) -> Verification:
        feeds = [self._feeds_for(second, sample.feeds) for sample in samples]
        try:
            results = self._runtime.run(second.runnable(), feeds)
        except RuntimeFailure as failure:
            return _lacking(second, "second", failure) or Verification(
                verdict="different",
                reason=f"the second model fails where the first runs: {failure}",
                first_difference=self._locate(second, samples[0].feeds, failure),
            )
        names = [
            (a.name, b.name)
            for a, b in zip(self._first.interface.outputs, second.interface.outputs, strict=True)
        ]
        outputs = tuple(
            self._output(a, [s.outputs[a] for s in samples], [r[b] for r in results]) for a, b in names
        )
        found = functools.partial(Verification, outputs=outputs, identical=all(o.identical for o in outputs))
        if wrong := [output for output in outputs if not output.close]:
            sample = max(wrong, key=severity).sample
            where = self._locate(second, samples[sample].feeds, None)
            random_ops = self._first.random_ops | second.random_ops
            if random_ops and (where is None or (where.model == "second" and where.op_type in random_ops)):
                reason = f"the results differ, but so may what {', '.join(sorted(random_ops))} drew; make the noise an input"
                return found(verdict="could not verify", reason=reason, first_difference=where)
            return found(verdict="different", reason=_difference_text(wrong, outputs), first_difference=where)
        if blank := _blank_output(samples):
            reason = f"on {self._inputs_text} the first model gives {blank}; {self._advice}"
            return found(verdict="could not verify", reason=reason)
        return found(verdict="equal")

    def _locate(self, second: Subject, feeds: Feeds, failure: RuntimeFailure | None) -> Any:
        if failure:
            return failing_node(second.flattened(), str(failure))
        return first_difference(self._runtime, (self._first, second), (feeds, self._feeds_for(second, feeds)))

    def _output(self, name: str, expected: Sequence[object], actual: Sequence[object]) -> OutputComparison:
        rtol = self._rtol
        by_type = max((default_rtol(array.dtype) for array in arrays_in(expected[0])), default=0.0)
        if rtol is None and by_type:  # A float32 output of float16 arithmetic is no more exact than that.
            rtol = max(by_type, self._first.rtol)
        comparisons = [
            compare(a, b, atol=self._atol, rtol=rtol) for a, b in zip(expected, actual, strict=True)
        ]
        worst = max(comparisons, key=severity)
        return OutputComparison(name=name, sample=comparisons.index(worst), **dataclasses.asdict(worst))

    def _feeds_for(self, second: Subject, feeds: Feeds) -> Feeds:
        pairs = zip(self._first.interface.inputs, second.interface.inputs, strict=True)
        overridden = {
            port.name: feeds[port.name] for port in self._first.interface.defaulted if port.name in feeds
        }
        return {b.name: feeds[a.name] for a, b in pairs} | overridden

    def _untried(
        self, shapes: Sequence[Mapping[str, tuple[int, ...]]], fixed: Mapping[Axis, int]
    ) -> list[str]:
        """A note on the axes that were left to us, and that the first model accepts at one size only."""
        stuck = {
            name or str(axis): shapes[0][axis.input][axis.position]
            for axis, name in self._first.interface.dynamic_axes().items()
            if len({shape[axis.input][axis.position] for shape in shapes}) == 1
        }
        if not stuck or fixed or self._dims or any(self._given):
            return []
        return [
            f"the first model ran at one size only of {', '.join(f'{n} ({size})' for n, size in stuck.items())}"
        ]

    @property
    def _inputs_text(self) -> str:
        return "the inputs given" if any(self._given) else "made inputs"

    @property
    def _advice(self) -> str:
        interface = self._first.interface
        arrays = ", ".join(f"{port.name} {port.type} {port.shape_text}" for port in interface.inputs[:4])
        more = ", ..." if len(interface.inputs) > 4 else ""
        sizes = (
            f", or sizes with --dim NAME=N for {', '.join(labels[:8])}"
            if (labels := axis_labels(interface))
            else ""
        )
        return f"pass real inputs with --inputs FILE.npz ({arrays}{more}){sizes}"


def _shape(value: object) -> tuple[int, ...]:
    return next((array.shape for array in arrays_in(value)), ())


def _lacking(subject: Subject, which: str, failure: RuntimeFailure) -> Verification | None:
    """The verdict if the failure is the runtime's, which lacks an op or a version, and not the model's."""
    if _DOES_NOT_SUPPORT.search(str(failure)):
        reason = f"this onnxruntime is too old for the {which} model; upgrade it ({failure})"
        return Verification(verdict="could not verify", reason=reason)
    if not (match := _LACKING.search(str(failure))):
        return None
    ops = _ops_like(subject.flattened(), next(filter(None, match.groups())))
    reason = (
        f"onnxruntime lacks {', '.join(ops)} as the {which} model uses {'them' if ops[1:] else 'it'}; "
        f"pass --custom-ops LIB or another --provider ({failure})"
    )
    return Verification(verdict="could not verify", reason=reason, unsupported_ops=ops)


def _ops_like(model: ir.Model, op_type: str) -> tuple[str, ...]:
    """The op that the runtime stopped at, and the others that it has never heard of."""
    known = known_ops()
    nodes = (n for n in all_nodes(model) if n.op_type == op_type or (n.domain, n.op_type) not in known)
    return tuple(sorted({f"{n.domain}.{n.op_type}".lstrip(".") for n in nodes} or {op_type}))


def _blank_output(samples: Sequence[Sample]) -> str | None:
    """What makes these results no evidence: an output that is never finite, or only empty outputs."""
    filled = False
    for name in samples[0].outputs:
        arrays = [array for sample in samples for array in arrays_in(sample.outputs[name]) if array.size]
        filled = filled or bool(arrays)
        if arrays and all(is_float(array) and not np.isfinite(widened(array)).any() for array in arrays):
            return f"only NaN or infinity for {name!r}"
    return None if filled else "only empty outputs"


def _difference_text(wrong: Sequence[OutputComparison], outputs: Sequence[OutputComparison]) -> str:
    worst = max(wrong, key=severity)
    if worst.mismatch:
        how = f"differs: {worst.mismatch}"
    elif worst.nan_mismatches:
        how = f"has NaN or infinity in other places ({worst.nan_mismatches:,} elements)"
    else:
        how = f"differs by up to {worst.max_abs_error:.3g}"
    others = f"; {len(wrong)} of {len(outputs)} outputs differ" if len(wrong) > 1 else ""
    return f"output {worst.name!r} {how}{others}"
