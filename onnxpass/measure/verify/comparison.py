"""Running the second model on the first one's samples, and judging and explaining its results."""

import dataclasses
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np

from onnxpass.measure.compare import arrays_in, default_rtol, responsiveness, severity
from onnxpass.measure.explain.by_module import errors_by_module
from onnxpass.measure.explain.locate import failing_node, first_difference
from onnxpass.measure.explain.overflow import first_nan, first_overflow
from onnxpass.measure.inputs.samples import Sample
from onnxpass.measure.interface import Port
from onnxpass.measure.judging import is_logits, judge, perplexity
from onnxpass.measure.report import OutputComparison, Verification
from onnxpass.measure.run.runtime import Runtime, RuntimeFailure
from onnxpass.measure.run.spilling import Spill
from onnxpass.measure.settings import Feeds, Settings
from onnxpass.measure.verify import reasons
from onnxpass.measure.verify.pairing import Pairing
from onnxpass.measure.verify.rankings import following_outputs
from onnxpass.measure.verify.snapping import snapped_outputs

_Outputs = tuple[OutputComparison, ...]


@dataclasses.dataclass(frozen=True)
class _Column(Sequence[Any]):
    """One output on all samples. Each is read when it is needed, since all may not fit in memory."""

    results: Sequence[Feeds]
    name: str
    convert: Callable[[Any], Any] = lambda result: result

    def __getitem__(self, index: Any) -> Any:
        return self.convert(self.results[index][self.name])

    def __len__(self) -> int:
        return len(self.results)


@dataclasses.dataclass(frozen=True)
class ModelComparison:
    """The comparison of two models whose interfaces match.

    Attributes:
        samples: The first model's inputs and results.
        vocabularies: The sizes of its embedding tables. An output that is as wide counts as logits.
        tokens: The input of a causal language model that holds the user's text.
    """

    runtime: Runtime
    settings: Settings
    pairing: Pairing
    samples: Sequence[Sample]
    vocabularies: Collection[int | None]
    has_given_inputs: bool
    tokens: str | None = None

    def verdict(self) -> Verification:
        feeds = [self.pairing.feeds(sample.feeds) for sample in self.samples]
        try:
            with self.pairing.second.open(self.runtime) as session:
                results = [Spill(session.run(one)) for one in feeds]
        except RuntimeFailure as failure:
            return self._verdict_on_failure(failure, feeds)
        outputs = self._judge_outputs(results)
        outputs, note = self._excused(outputs, results) or (outputs, None)
        worst = self.samples[max(outputs, key=severity).sample].feeds
        result = self._overflow(feeds) if self.settings.is_lossy else None
        if result is None:
            result = self._verdict_on_outputs(outputs, results, worst)
        if self._wants_module_errors(result):
            result = self._with_module_errors(result, worst)
        if note:
            return dataclasses.replace(result, outputs=outputs, notes=(*result.notes, note))
        return dataclasses.replace(result, outputs=outputs, identical=all(o.identical for o in outputs))

    def _verdict_on_failure(self, failure: RuntimeFailure, feeds: Sequence[Feeds]) -> Verification:
        if (gap := reasons.runtime_gap(self.pairing.second, "second", failure)) is not None:
            return gap
        reason = f"the second model fails where the first runs: {failure}"
        where = failing_node(self.runtime, self.pairing.second, feeds)
        return Verification(verdict="different", reason=reason, first_difference=where)

    def _overflow(self, feeds: Sequence[Feeds]) -> Verification | None:
        """Return the verdict if the second model overflows float16 anywhere, whatever its outputs are."""
        overflow = first_overflow(self.runtime, self.pairing.second, feeds)
        if overflow is None:
            return None
        place = overflow.module or "the model"
        reason = f"{place} overflows float16; keep it in float32, or convert with such --inputs"
        return Verification(verdict="different", reason=reason, first_difference=overflow)

    def _verdict_on_outputs(self, outputs: _Outputs, results: Sequence[Feeds], worst: Feeds) -> Verification:
        if wrong := [output for output in outputs if not output.close]:
            reason = reasons.difference(outputs, self.settings)
            # A lossy model differs everywhere, so only NaN has a place to be found.
            if self.settings.is_lossy and not all(output.nan_mismatches for output in wrong):
                return Verification(verdict="different", reason=reason)
            return self._locate(worst, reason)
        for old, new in self.pairing.outputs:
            if false_shape := reasons.false_shape(old, new, (result[new.name] for result in results)):
                return Verification(verdict="different", reason=false_shape)
        if blank := reasons.blank_results(self.samples):
            interface = self.pairing.first.interface
            return reasons.bad_inputs(interface, f"gives {blank}", were_given=self.has_given_inputs)
        return reasons.within_limits(outputs, self.settings)

    def _judge_outputs(self, results: Sequence[Feeds]) -> _Outputs:
        return tuple(
            self._judge_output(
                old,
                _Column([sample.outputs for sample in self.samples], old.name),
                _Column(results, new.name, old.converted),
            )
            for old, new in self.pairing.outputs
        )

    def _judge_output(self, port: Port, expected: Sequence[Any], actual: Sequence[Any]) -> OutputComparison:
        rtol = max((default_rtol(array.dtype) for array in arrays_in(expected[0])), default=0.0) or None
        if rtol is not None:  # A float32 output of float16 arithmetic is no more exact than that.
            rtol = max(rtol, self.pairing.first.rtol)
            if rtol <= default_rtol(np.dtype(np.float32)):  # Narrower dtypes have no digits to spare.
                rtol *= max(map(responsiveness, expected))
        are_logits = is_logits(port.name, shape_of(expected[0]), self.vocabularies)
        output = judge(port.name, expected, actual, self.settings, rtol=rtol, is_logits=are_logits)
        if not are_logits or self.tokens is None or output.mismatch:
            return output
        texts = [(s.feeds[self.tokens], s.feeds.get("attention_mask")) for s in self.samples]
        first, second = (perplexity(logits, texts) for logits in (expected, actual))
        return dataclasses.replace(output, perplexities=(first, second) if first and second else None)

    def _excused(self, outputs: _Outputs, results: Sequence[Feeds]) -> tuple[_Outputs, str] | None:
        """Return other comparisons and a note, if the outputs differ only since an op amplified rounding."""
        if self._may_be_amplified_rounding(outputs) and (snapped := self._judge_snapped(results)):
            return snapped, reasons.SNAPPED
        if self.settings.max_error is None or not self.pairing.second.has_rankings:
            return None
        is_broken = any(output.mismatch or output.nan_mismatches for output in outputs)
        if is_broken or all(output.close for output in outputs):
            return None
        return self._judge_following(outputs, results, self.settings.max_error)

    def _judge_following(
        self, outputs: _Outputs, results: Sequence[Feeds], limit: float
    ) -> tuple[_Outputs, str] | None:
        """Return the comparisons with the first model's choices at near ties, if all hold then."""
        models = self.pairing.runnable(self.runtime)
        again = []
        flips = 0
        for sample, result in zip(self.samples, results, strict=True):
            try:
                found, count = following_outputs(self.runtime, models, self._both(sample.feeds), limit)
            except RuntimeFailure:
                return None
            again.append(Spill({**result, **found}))
            flips += count
        following = self._judge_outputs(again)
        if not flips or not all(output.close for output in following):
            return None
        error = max(output.relative_error or 0.0 for output in outputs)
        return following, reasons.FLIPPED.format(flips=flips, error=error)

    def _may_be_amplified_rounding(self, outputs: _Outputs) -> bool:
        """Whether the outputs differ in a way that `snapping.py` might excuse, and the user allows that."""
        if self.settings.is_lossy or self.settings.is_elementwise:
            return False
        if all(output.close for output in outputs) or any(output.mismatch for output in outputs):
            return False
        return self.pairing.first.has_amplifiers and self.pairing.second.has_amplifiers

    def _judge_snapped(self, results: Sequence[Feeds]) -> _Outputs | None:
        """Return the comparisons without the rounding that some ops amplify, if that is all that differs."""
        models = self.pairing.runnable(self.runtime)
        again = []
        for sample, result in zip(self.samples, results, strict=True):
            try:
                snapped = snapped_outputs(self.runtime, models, self._both(sample.feeds))
            except RuntimeFailure:
                return None
            if snapped is None:
                return None
            again.append(Spill({**result, **snapped}))
        outputs = self._judge_outputs(again)
        return outputs if all(output.close for output in outputs) else None

    def _locate(self, feeds: Feeds, reason: str) -> Verification:
        """Return the verdict on outputs that differ, with the first node that does."""
        first, second = self.pairing.first, self.pairing.second
        models = self.pairing.runnable(self.runtime)
        if self.settings.is_lossy:
            where = first_nan(self.runtime, models, self._both(feeds))
        else:
            where = first_difference(self.runtime, models, self._both(feeds), max(first.rtol, second.rtol))
        random_ops = first.random_ops | second.random_ops
        if random_ops and (where is None or (where.model == "second" and where.op_type in random_ops)):
            reason += f", but so may what {', '.join(sorted(random_ops))} drew; make the noise an input"
            return Verification(verdict="could not verify", reason=reason, first_difference=where)
        looks_lossy = second.is_narrow and not (first.is_narrow or self.settings.is_lossy)
        notes = (reasons.LOOKS_LOSSY,) if looks_lossy else ()
        return Verification(verdict="different", reason=reason, first_difference=where, notes=notes)

    def _wants_module_errors(self, result: Verification) -> bool:
        """Whether the user asked for them, or a lossy model failed and no node is to blame."""
        is_unexplained = self.settings.is_lossy and not result and not result.first_difference
        return self.settings.by_module or is_unexplained

    def _with_module_errors(self, result: Verification, feeds: Feeds) -> Verification:
        try:
            modules = errors_by_module(self.runtime, self.pairing.runnable(self.runtime), self._both(feeds))
        except RuntimeFailure as failure:
            note = f"the modules' errors could not be measured: {failure}"
            return dataclasses.replace(result, notes=(*result.notes, note))
        return dataclasses.replace(result, modules=modules)

    def _both(self, feeds: Feeds) -> tuple[Feeds, Feeds]:
        return feeds, self.pairing.feeds(feeds)


def shape_of(result: object) -> tuple[int, ...]:
    """Return the shape of a result, or of its first tensor if it is a sequence."""
    return next((array.shape for array in arrays_in(result)), ())
