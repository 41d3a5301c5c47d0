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
from onnxpass.exporter.hf.capture.input_specs import InputFactory, Tensors
from onnxpass.exporter.hf.capture.parts import FIRST_LOGITS, LATER_LOGITS, ExportPlan, RunPart
from onnxpass.exporter.hf.rewriting.merged_decoder import files_of
from onnxpass.exporter.hf.rewriting.part_passes import RewrittenPart
from onnxpass.exporter.verify.eager import as_array
from onnxpass.exporter.verify.following import FollowingTopK
from onnxpass.measure.compare import Array
from onnxpass.measure.inputs.given import read_npz
from onnxpass.measure.judging import judge, relative_error
from onnxpass.measure.report import OutputComparison, Verdict, Verification
from onnxpass.measure.run.pieces import PiecewiseRuntime, runs_in_pieces
from onnxpass.measure.run.runtime import RuntimeFailure, Session
from onnxpass.measure.run.subject import Subject
from onnxpass.measure.settings import Settings
from onnxpass.measure.verify.rankings import run_with_rankings
from onnxpass.measure.verify.reasons import FLIPPED, runtime_too_old
from onnxpass.ops.shapes.facts import known

# PyTorch and onnxruntime share no kernel, so they differ more than two graphs in one runtime do.
_RTOL = {torch.float32: 3e-3, torch.float16: 5e-2, torch.bfloat16: 0.2}
_AGAINST_FLOAT32 = "{}: compared with the same weights run in float32, since PyTorch rounds too"

# The worst comparison of each output, and notes.
_Judged = tuple[dict[str, OutputComparison], list[str]]


class _Stopped(Exception):
    """The check ended before any numbers were compared."""

    def __init__(self, verdict: Verdict, reason: str) -> None:
        self.verdict = verdict
        self.reason = reason


class ExportVerifier:
    """Verifies an export. The settings' `inputs` are arguments of the model's `forward`.

    `fixed_sizes` are the axes that the target allows only one size for.

    Attributes:
        part_settings: The settings with which each part is compared with its own last exact form.
    """

    def __init__(self, settings: Settings, fixed_sizes: Mapping[str, int] | None = None) -> None:
        if settings.outputs:
            raise InputError("an export is verified whole; leave out --outputs, or use `onnxpass verify`")
        self.settings = settings
        self.part_settings = dataclasses.replace(settings, inputs=None, dims=fixed_sizes or None)
        self._fixed_sizes = fixed_sizes or {}
        self._samples: dict[ExportPlan, list[Tensors]] = {}
        # Made now, so that an unusable provider is refused before the export.
        self._runtime = PiecewiseRuntime(settings.provider, settings.custom_ops)

    def verify(
        self, plan: ExportPlan, parts: Mapping[str, RewrittenPart], files: Mapping[str, ir.Model]
    ) -> Verification:
        """Compare the parts' last exact forms with PyTorch, and each finished part with its exact form."""
        exact = {name: known(part.verifier).exact for name, part in parts.items()}
        changed = {name for name, part in parts.items() if exact[name] is not part.model}
        samples = self.samples(plan)
        reference = plan.source.reference
        with reference.standing_in(plan.model) if reference else contextlib.nullcontext():
            verification = self.check(plan, samples, files_of(plan, exact) if changed else files)
        if reference:
            verification = dataclasses.replace(verification, notes=(*verification.notes, reference.note))
        if not verification:
            return verification
        verification = joined(verification, _against_exact_forms(parts))
        for name, merged in plan.merged.items():
            if verification and changed.intersection(merged):  # Its final parts have only run apart.
                verification = self.check_loads(name, files[name], verification)
        return verification

    def samples(self, plan: ExportPlan) -> list[Tensors]:
        """Return the inputs to verify on: the user's, or made ones for each of the plan's trials."""
        if plan not in self._samples:
            self._samples[plan] = self._make_samples(plan)
        return self._samples[plan]

    def _make_samples(self, plan: ExportPlan) -> list[Tensors]:
        dims = {**self._fixed_sizes, **(self.settings.dims or {})}
        inputs = self.settings.inputs
        for name, size in dims.items():
            if name not in plan.trials[0] or size < 1:
                hint = did_you_mean(name, plan.trials[0].keys() - {name})
                raise InputError(f"--dim takes a size from 1 for one of {', '.join(plan.trials[0])}{hint}")
        factory = InputFactory(plan.model, self.settings.seed)
        made = [plan.sample(factory, {**sizes, **dims}) for sizes in plan.trials]
        if inputs is None:
            return made
        given = read_npz(inputs) if isinstance(inputs, str | os.PathLike) else dict(inputs)  # type: ignore[arg-type]
        if given.keys() != made[0].keys():
            raise InputError(f"--inputs needs exactly the arrays {', '.join(made[0])}")
        return [{name: torch.as_tensor(given[name]).to(like.dtype) for name, like in made[0].items()}]

    def check(self, plan: ExportPlan, samples: list[Tensors], models: Mapping[str, ir.Model]) -> Verification:
        """Compare the files' models, run together as the plan says, with the whole model in PyTorch."""
        shapes = tuple({name: tuple(tensor.shape) for name, tensor in sample.items()} for sample in samples)
        try:
            expected = _pytorch_results(plan, samples)
            subjects = {name: self._runnable(name, model) for name, model in models.items()}
            actual = self._onnx_results(plan, samples, expected, subjects, self._opened(models, subjects))
            worst, notes = self._judge(plan, samples, expected, actual)
            if self._may_have_flipped(worst, subjects):
                following = self._judge_following(plan, samples, expected, actual, subjects)
                worst, notes = following or (worst, notes)
        except _Stopped as stop:
            return Verification(verdict=stop.verdict, reason=stop.reason, samples=shapes)

        notes += [f"{name}.onnx ran a block at a time" for name in models if runs_in_pieces(models[name])]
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

    def _onnx_results(
        self,
        plan: ExportPlan,
        samples: list[Tensors],
        expected: list[Tensors],
        subjects: Mapping[str, Subject],
        parts: contextlib.AbstractContextManager[RunPart],
    ) -> list[Tensors]:
        try:
            with parts as run:
                if any(subject.takes_lengths for subject in subjects.values()):
                    run = functools.partial(_run_rows_apart, run)  # Else GroupQueryAttention fails.
                results = [plan.actual(run, *pair) for pair in zip(samples, expected, strict=True)]
            return [{name: found[name] for name in expected[0]} for found in results]
        except KeyError as error:
            reason = f"a pass has renamed or removed {error}; rename with --rename"
            raise _Stopped("different", reason) from error
        except RuntimeFailure as error:
            raise _Stopped(_verdict_of(error), f"onnxruntime failed: {error}") from error
        except (RuntimeError, IndexError) as error:
            reason = f"the parts' results do not fit together: {one_line(error)}"
            raise _Stopped("different", reason) from error

    def _judge(
        self, plan: ExportPlan, samples: list[Tensors], expected: list[Tensors], actual: list[Tensors]
    ) -> _Judged:
        worst = self._compare(expected, actual, plan.model.dtype)
        passed = self._close_in_float32(plan, samples, expected, actual, worst)
        return worst | passed, [_AGAINST_FLOAT32.format(", ".join(passed))] if passed else []

    def _may_have_flipped(
        self, worst: Mapping[str, OutputComparison], subjects: Mapping[str, Subject]
    ) -> bool:
        """Whether the results differ as they would if rounding had changed the choice of a TopK."""
        is_off = any(not (output.close or output.nan_mismatches) for output in worst.values())
        has_rankings = any(subject.has_rankings for subject in subjects.values())
        return is_off and has_rankings and not self.settings.is_elementwise

    def _judge_following(
        self,
        plan: ExportPlan,
        samples: list[Tensors],
        expected: list[Tensors],
        actual: list[Tensors],
        subjects: Mapping[str, Subject],
    ) -> _Judged | None:
        """Judge again, with PyTorch taking the export's choices at near ties. None unless all holds then."""
        following = FollowingTopK(_RTOL.get(plan.model.dtype, 0.0))
        models = {name: subject.runnable(self._runtime) for name, subject in subjects.items()}

        def run(part: str, tensors: Tensors) -> Tensors:
            feeds = _feeds(models[part], tensors)
            results = run_with_rankings(self._runtime, models[part], feeds, following.record)
            return {name: _as_tensor(array) for name, array in results.items()}

        self._onnx_results(plan, samples, expected, subjects, contextlib.nullcontext(run))
        with following:
            again = _pytorch_results(plan, samples)
            flips = following.flips
            worst, notes = self._judge(plan, samples, again, actual)
        if not flips or not all(output.close for output in worst.values()):
            return None
        pairs = ((old[name], new[name]) for old, new in zip(expected, actual, strict=True) for name in old)
        error = max(relative_error(as_array(old), as_array(new)) for old, new in pairs)
        return worst, [*notes, FLIPPED.format(flips=flips, error=error)]

    def _runnable(self, name: str, model: ir.Model) -> Subject:
        subject = Subject(model, self.settings.seed)
        if subject.objection:
            raise _Stopped("different", f"the ONNX checker rejects {name}.onnx: {subject.objection}")
        if subject.faulty_kernels:
            raise _Stopped("could not verify", runtime_too_old(subject.faulty_kernels[0]))
        return subject

    def _close_in_float32(
        self,
        plan: ExportPlan,
        samples: list[Tensors],
        expected: list[Tensors],
        actual: list[Tensors],
        worst: Mapping[str, OutputComparison],
    ) -> dict[str, OutputComparison]:
        """Return the failed outputs of a half-precision model that agree with its weights run in float32.

        Each side's rounding can be within the tolerance, and their sum beyond it. An overflow still counts.
        """
        is_default = not (self.settings.is_elementwise or self.settings.is_lossy)
        doubtful = [name for name, output in worst.items() if not (output.close or output.nan_mismatches)]
        if not doubtful or not is_default or plan.model.dtype not in (torch.float16, torch.bfloat16):
            return {}
        try:
            again = self._compare(_in_float32(plan, samples, expected), actual, plan.model.dtype)
        except RuntimeError:  # The model mixes in tensors that stay in half precision.
            return {}
        return {name: again[name] for name in doubtful if again[name].close}

    def _compare(
        self, expected: list[Tensors], actual: list[Tensors], dtype: torch.dtype
    ) -> dict[str, OutputComparison]:
        """Return the worst comparison of each output over the samples."""
        worst = {}
        is_elementwise = self.settings.atol is None and not self.settings.is_lossy
        for name in expected[0]:
            old, new = ([results[name] for results in side] for side in (expected, actual))
            arrays = list(map(as_array, old)), list(map(as_array, new))
            found = judge(name, *arrays, self.settings, rtol=_RTOL.get(dtype), is_logits="logits" in name)
            if is_elementwise and name in (FIRST_LOGITS, LATER_LOGITS):
                for pair in zip(old, new, strict=True):
                    found = _compare_to_spread(found, *pair) if found.close else found
            worst[name] = found
        return worst

    def check_loads(self, name: str, model: ir.Model, so_far: Verification) -> Verification:
        """Return `so_far`, or a failure if the ONNX checker or onnxruntime rejects the model."""
        subject = Subject(model, self.settings.seed)
        if subject.objection:
            reason = f"the ONNX checker rejects {name}.onnx: {subject.objection}"
            return dataclasses.replace(so_far, verdict="different", reason=reason)
        try:
            with subject.open(self._runtime):
                return so_far
        except RuntimeFailure as error:
            return dataclasses.replace(
                so_far, verdict=_verdict_of(error), reason=f"onnxruntime cannot load {name}.onnx: {error}"
            )

    @contextlib.contextmanager
    def _opened(self, models: Mapping[str, ir.Model], subjects: Mapping[str, Subject]) -> Iterator[RunPart]:
        """Open a session for each model, and yield a function that runs one by name."""
        sessions: dict[str, Session] = {}

        def run(part: str, tensors: Tensors) -> Tensors:
            results = sessions[part].run(_feeds(models[part], tensors))
            return {name: _as_tensor(array) for name, array in results.items()}

        with contextlib.ExitStack() as stack:
            sessions.update(
                {name: stack.enter_context(part.open(self._runtime)) for name, part in subjects.items()}
            )
            yield run


def _run_rows_apart(run: RunPart, part: str, inputs: Tensors) -> Tensors:
    """Run a part. If it gets several tokens after a past, run each row of the batch by itself."""
    new = inputs.get("inputs_embeds", inputs.get("input_ids"))
    if new is None or not 1 < new.shape[1] < inputs.get("attention_mask", new).shape[1]:
        return run(part, inputs)

    def row_of(name: str, row: int) -> torch.Tensor:
        return (
            inputs[name].narrow(-2 if name == "position_ids" else 0, row, 1)
            if inputs[name].ndim
            else inputs[name]
        )

    rows = [run(part, {name: row_of(name, row) for name in inputs}) for row in range(len(new))]
    return {name: torch.cat([results[name] for results in rows]) for name in rows[0]}


def _feeds(model: ir.Model, tensors: Tensors) -> dict[str, Array]:
    """Return those of the tensors that the model takes."""
    names = {value.name for value in model.graph.inputs}
    return {name: as_array(tensor.contiguous()) for name, tensor in tensors.items() if name in names}


def _pytorch_results(plan: ExportPlan, samples: list[Tensors]) -> list[Tensors]:
    try:
        expected = [plan.expected(sample) for sample in samples]
    except (RuntimeError, ValueError, IndexError) as error:
        reason = f"PyTorch cannot run the model on these inputs: {one_line(error)}"
        raise _Stopped("could not verify", reason) from error
    tensors = [tensor for results in expected for tensor in results.values()]
    if not all(tensor.numel() for tensor in tensors):
        reason = "the inputs are too short to give every result; use longer --inputs"
        raise _Stopped("could not verify", reason)
    if not all(tensor.isfinite().any() for tensor in tensors):
        reason = "PyTorch's own results hold no finite number; try --inputs, or a wider --dtype"
        raise _Stopped("could not verify", reason)
    return expected


def _verdict_of(error: RuntimeFailure) -> Verdict:
    return "could not verify" if error.lacks_kernel else "different"


def _against_exact_forms(parts: Mapping[str, RewrittenPart]) -> list[Verification]:
    """Compare each part with its last exact form. Return the results that are lossy or have failed."""
    results = []
    for name, part in parts.items():
        verifier = known(part.verifier)
        result = verifier.finish(part.model)
        if result is not None and (verifier.goal.loss.error or not result):
            results.append(result if len(parts) == 1 else labelled(name, result))
    return results


def labelled(label: str, verification: Verification) -> Verification:
    """Put a label, such as a part's name, before the verification's outputs and its reason."""
    outputs = tuple(dataclasses.replace(o, name=f"{label}: {o.name}") for o in verification.outputs)
    reason = verification.reason and f"{label}: {verification.reason}"
    return dataclasses.replace(verification, outputs=outputs, reason=reason)


def joined(whole: Verification, parts: Sequence[Verification]) -> Verification:
    """Join the parts' verifications under the worst verdict. Without any, return that of the whole."""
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


def _in_float32(plan: ExportPlan, samples: list[Tensors], like: list[Tensors]) -> list[Tensors]:
    """Compute PyTorch's results with the same weights in float32, and cast them to the dtypes of `like`."""
    dtype = plan.model.dtype
    model = plan.model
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
    """Fail a comparison of logits whose error is large beside their standard deviation.

    A token's logits can share an offset many times their spread, which widens a relative tolerance.
    """
    error, spread = (logits.std(-1) for logits in (new.double() - old.double(), old.double()))
    if not (is_off := error > found.rtol * spread).any():
        return found
    mismatch = f"off by {(error / spread)[is_off].max():.2g} of their spread"
    return dataclasses.replace(found, close=False, mismatch=mismatch)


def _as_tensor(array: Array) -> torch.Tensor:
    if array.dtype.name == "bfloat16":
        return torch.from_numpy(array.astype(np.float32)).bfloat16()
    return torch.from_numpy(array.copy())
