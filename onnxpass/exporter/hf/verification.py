"""Running the exported parts together as a user would, and comparing with the whole model in PyTorch."""

import contextlib
import dataclasses
import functools
import os
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import onnx_ir as ir
import torch

from onnxpass.errors import InputError, did_you_mean, one_line
from onnxpass.exporter.hf.capture.inputs import Maker, Tensors
from onnxpass.exporter.hf.capture.parts import FIRST_LOGITS, LATER_LOGITS, Plan, Run
from onnxpass.exporter.verify.eager import as_array
from onnxpass.measure.compare import Array
from onnxpass.measure.inputs.given import read_npz
from onnxpass.measure.judging import judge
from onnxpass.measure.report import OutputComparison, Verdict, Verification
from onnxpass.measure.run.pieces import PiecewiseRuntime, runs_in_pieces
from onnxpass.measure.run.runtime import RuntimeFailure, Session
from onnxpass.measure.run.subject import Subject
from onnxpass.measure.settings import Settings
from onnxpass.measure.verify.reasons import runtime_too_old
from onnxpass.pipeline.verifying import Verifier

# PyTorch and onnxruntime share no kernel, so they differ more than two graphs in one runtime do.
_RTOL = {torch.float32: 3e-3, torch.float16: 5e-2, torch.bfloat16: 0.2}
_AGAINST_FLOAT32 = "{}: compared with the same weights run in float32, since PyTorch rounds too"


class Checker:
    """The settings' `inputs` are arguments of the model's `forward`."""

    def __init__(self, settings: Settings) -> None:
        if settings.outputs:
            raise InputError("an export is verified whole; leave out --outputs, or use `onnxpass verify`")
        self.settings = settings
        self.fixed_sizes: Mapping[str, int] = {}
        # Now, so that it refuses before the export.
        self._runtime = PiecewiseRuntime(settings.provider, settings.custom_ops)

    def samples(self, plan: Plan) -> list[Tensors]:
        dims, inputs = {**self.fixed_sizes, **(self.settings.dims or {})}, self.settings.inputs
        for name, size in dims.items():
            if name not in plan.trials[0] or size < 1:
                hint = did_you_mean(name, plan.trials[0].keys() - {name})
                raise InputError(f"--dim takes a size from 1 for one of {', '.join(plan.trials[0])}{hint}")
        maker = Maker(plan.model, self.settings.seed)
        made = [plan.sample(maker, {**sizes, **dims}) for sizes in plan.trials]
        if inputs is None:
            return made
        given = read_npz(inputs) if isinstance(inputs, str | os.PathLike) else dict(inputs)  # type: ignore[arg-type]
        if given.keys() != made[0].keys():
            raise InputError(f"--inputs needs exactly the arrays {', '.join(made[0])}")
        return [{name: torch.as_tensor(given[name]).to(like.dtype) for name, like in made[0].items()}]

    def check(self, plan: Plan, samples: list[Tensors], models: Mapping[str, ir.Model]) -> Verification:
        shapes = tuple({name: tuple(tensor.shape) for name, tensor in sample.items()} for sample in samples)
        unsure = functools.partial(Verification, verdict="could not verify", samples=shapes)
        different = functools.partial(Verification, verdict="different", samples=shapes)
        try:
            expected = [plan.expected(sample) for sample in samples]
        except (RuntimeError, ValueError, IndexError) as error:
            return unsure(reason=f"PyTorch cannot run the model on these inputs: {one_line(error)}")
        if not all(tensor.numel() for results in expected for tensor in results.values()):
            return unsure(reason="the inputs are too short to give every result; use longer --inputs")
        if not all(tensor.isfinite().any() for results in expected for tensor in results.values()):
            return unsure(
                reason="PyTorch's own results hold no finite number; try --inputs, or a wider --dtype"
            )
        subjects = {name: Subject(model, self.settings.seed) for name, model in models.items()}
        for name, subject in subjects.items():
            if subject.objection:
                return different(reason=f"the ONNX checker rejects {name}.onnx: {subject.objection}")
            if subject.faulty_kernels:
                return unsure(reason=runtime_too_old(subject.faulty_kernels[0]))
        try:
            with self._opened(models, subjects) as run:
                results = [plan.actual(run, *pair) for pair in zip(samples, expected, strict=True)]
            actual = [{name: found[name] for name in expected[0]} for found in results]
        except KeyError as error:
            return different(reason=f"a pass has renamed or removed {error}; rename with --rename")
        except RuntimeFailure as error:
            return (unsure if error.lacks_kernel else different)(reason=f"onnxruntime failed: {error}")
        except (RuntimeError, IndexError) as error:
            return different(reason=f"the parts' results do not fit together: {one_line(error)}")

        notes = [f"{name}.onnx ran a block at a time" for name in models if runs_in_pieces(models[name])]
        worst = self._compare(expected, actual, plan.model.dtype)
        is_default = not (self.settings.is_elementwise or self.settings.is_lossy)
        # Each side's rounding can be within the tolerance, and their sum beyond it. An overflow still counts.
        doubtful = [name for name, output in worst.items() if not (output.close or output.nan_mismatches)]
        if doubtful and is_default and plan.model.dtype in (torch.float16, torch.bfloat16):
            with contextlib.suppress(RuntimeError):
                again = self._compare(_in_float32(plan, samples, expected), actual, plan.model.dtype)
                if passed := [name for name in doubtful if again[name].close]:
                    worst |= {name: again[name] for name in passed}
                    notes.append(_AGAINST_FLOAT32.format(", ".join(passed)))
        wrong = [name for name, output in worst.items() if not output.close]
        return Verification(
            verdict="different" if wrong else "equal",
            reason=f"PyTorch gives other numbers for {', '.join(wrong)}" if wrong else None,
            identical=all(output.identical for output in worst.values()),
            outputs=tuple(worst.values()),
            notes=tuple(notes),
            max_error=self.settings.max_error,
            max_kl=self.settings.max_kl,
            samples=shapes,
        )

    def _compare(
        self, expected: list[Tensors], actual: list[Tensors], dtype: torch.dtype
    ) -> dict[str, OutputComparison]:
        """The worst comparison of each output."""
        worst, is_elementwise = {}, self.settings.atol is None and not self.settings.is_lossy
        for name in expected[0]:
            old, new = ([results[name] for results in side] for side in (expected, actual))
            arrays = list(map(as_array, old)), list(map(as_array, new))
            found = judge(name, *arrays, self.settings, rtol=_RTOL.get(dtype), is_logits="logits" in name)
            for pair in (
                zip(old, new, strict=True) if is_elementwise and name in (FIRST_LOGITS, LATER_LOGITS) else ()
            ):
                found = _compare_to_spread(found, *pair) if found.close else found
            worst[name] = found
        return worst

    def verifier(self, model: ir.Model) -> Verifier:
        """Return the hook for a part that may lose precision, its names or some of its sizes."""
        return Verifier(model, dataclasses.replace(self.settings, inputs=None, dims=self.fixed_sizes or None))

    def check_loads(self, name: str, model: ir.Model, so_far: Verification) -> Verification:
        """`so_far`, unless the checker or onnxruntime rejects the model."""
        subject = Subject(model, self.settings.seed)
        if subject.objection:
            reason = f"the ONNX checker rejects {name}.onnx: {subject.objection}"
            return dataclasses.replace(so_far, verdict="different", reason=reason)
        try:
            with subject.open(self._runtime):
                return so_far
        except RuntimeFailure as error:
            verdict: Verdict = "could not verify" if error.lacks_kernel else "different"
            return dataclasses.replace(
                so_far, verdict=verdict, reason=f"onnxruntime cannot load {name}.onnx: {error}"
            )

    @contextlib.contextmanager
    def _opened(self, models: Mapping[str, ir.Model], subjects: Mapping[str, Subject]) -> Iterator[Run]:
        sessions: dict[str, Session] = {}

        def run(part: str, tensors: Tensors) -> Tensors:
            names = {value.name for value in models[part].graph.inputs}
            feeds = {name: as_array(tensor.contiguous()) for name, tensor in tensors.items() if name in names}
            return {name: _as_tensor(array) for name, array in sessions[part].run(feeds).items()}

        with contextlib.ExitStack() as stack:
            sessions.update(
                {name: stack.enter_context(part.open(self._runtime)) for name, part in subjects.items()}
            )
            yield run


def of_part(name: str, verification: Verification) -> Verification:
    """With the part's name on its outputs and its reason."""
    outputs = tuple(dataclasses.replace(o, name=f"{name}: {o.name}") for o in verification.outputs)
    reason = verification.reason and f"{name}.onnx: {verification.reason}"
    return dataclasses.replace(verification, outputs=outputs, reason=reason)


def joined(whole: Verification, parts: Sequence[Verification]) -> Verification:
    """The outputs of all the parts, with the worst verdict. Without parts, that of the whole."""
    if not parts:
        return whole
    outputs: list[OutputComparison] = []
    samples: list[Mapping[str, tuple[int, ...]]] = []
    for part in parts:
        outputs += [dataclasses.replace(o, sample=o.sample + len(samples)) for o in part.outputs]
        samples += part.samples
    return dataclasses.replace(
        min(parts, key=lambda part: ("different", "could not verify", "equal").index(part.verdict)),
        identical=all(part.identical for part in parts),
        outputs=tuple(outputs),
        samples=tuple(samples),
        notes=tuple(dict.fromkeys(note for each in (whole, *parts) for note in each.notes)),
    )


def _in_float32(plan: Plan, samples: list[Tensors], like: list[Tensors]) -> list[Tensors]:
    """What the same weights give without rounding on the way, in the types of `like`."""
    dtype, model = plan.model.dtype, plan.model
    originals = [(w, w.data) for w in (*model.parameters(), *model.buffers()) if w.dtype == dtype]
    try:
        for weight, data in originals:
            weight.data = data.float()
        wide = ({name: x.float() if x.dtype == dtype else x for name, x in s.items()} for s in samples)
        results = [plan.expected(sample) for sample in wide]
    finally:
        for weight, data in originals:
            weight.data = data
    return [{n: new[n].to(x.dtype) for n, x in old.items()} for old, new in zip(like, results, strict=True)]


def _compare_to_spread(found: OutputComparison, old: torch.Tensor, new: torch.Tensor) -> OutputComparison:
    """A token's logits can share an offset many times their spread, which widens a relative tolerance."""
    error, spread = (logits.std(-1) for logits in (new.double() - old.double(), old.double()))
    if not (is_off := error > found.rtol * spread).any():
        return found
    mismatch = f"off by {(error / spread)[is_off].max():.2g} of their spread"
    return dataclasses.replace(found, close=False, mismatch=mismatch)


def _as_tensor(array: Array) -> torch.Tensor:
    if array.dtype.name == "bfloat16":
        return torch.from_numpy(array.astype(np.float32)).bfloat16()
    return torch.from_numpy(array.copy())
