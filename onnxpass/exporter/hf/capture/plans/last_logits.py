"""Decoders whose head runs only on the last tokens: each row's last real one, or as many as an input says.

The logits of a whole prompt can be far larger than the model, and generating needs only the last ones.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import onnx_ir as ir
import torch

from onnxpass.errors import InputError
from onnxpass.exporter.hf.capture.input_specs import InputFactory, InputSpec, Sizes, Tensors
from onnxpass.exporter.hf.capture.parts import ExportPlan, RunPart
from onnxpass.exporter.hf.capture.plans.causal import CausalPlan, by_step, steps
from onnxpass.exporter.hf.capture.plans.vision_language import VisionLanguagePlan
from onnxpass.graph.assertions import builder_at_start, size_of

KEPT_COUNT = "num_logits_to_keep"
_KEPT = "num_logits"
_KEPT_AT_CAPTURE = 4
_END = 2**63 - 1


def is_causal(plan: ExportPlan) -> bool:
    return isinstance(plan, CausalPlan | VisionLanguagePlan)


class _FewerLogits(ExportPlan):
    """Another plan, whose last part is a causal decoder that gives logits for some positions only."""

    def __init__(self, plan: ExportPlan) -> None:
        super().__init__(plan.source)
        self._plan = plan
        self._decoder = plan.parts[-1]
        self.trials = plan.trials

    def _length(self, inputs: Tensors) -> int:
        """Return the number of new tokens."""
        length: int = inputs[self._decoder.inputs[0].name].shape[1]
        return length

    def _picking(self, inputs: Tensors, pick: Callable[[torch.Tensor], torch.Tensor]) -> Tensors:
        """Run the decoder with `pick` before its head. If that is no module, it picks among the logits."""
        is_picked = False

        def before_head(head: Any, arguments: tuple[Any, ...]) -> tuple[Any, ...] | None:
            nonlocal is_picked
            is_picked = len(arguments) == 1 and arguments[0].ndim == 3
            return (pick(arguments[0]),) if is_picked else None

        head = self.model.get_output_embeddings()
        with contextlib.nullcontext() if head is None else head.register_forward_pre_hook(before_head):
            outputs = self._decoder.call(inputs)
        return outputs if is_picked else outputs | {"logits": pick(outputs["logits"])}

    def sample(self, factory: InputFactory, sizes: Sizes) -> Tensors:
        return self._plan.sample(factory, sizes)


class CountedLogitsPlan(_FewerLogits):
    """Gives the logits of the last `num_logits_to_keep` tokens, or of all if that is 0.

    It is captured with their positions as the input, since no shape then depends on data.
    """

    def __init__(self, plan: ExportPlan) -> None:
        super().__init__(plan)
        part = dataclasses.replace(
            self._decoder,
            inputs=[*self._decoder.inputs, InputSpec(KEPT_COUNT, (_KEPT,), "positions")],
            example=self._decoder.example | {KEPT_COUNT: torch.arange(_KEPT_AT_CAPTURE)},
            call=lambda inputs: self._picking(inputs, lambda rows: rows.index_select(1, inputs[KEPT_COUNT])),
            finish=self._take_a_count,
        )
        self.parts = [*plan.parts[:-1], part]

    def _take_a_count(self, model: ir.Model) -> None:
        """Replace the last input, the positions, by their number."""
        graph = model.graph
        positions = graph.inputs.pop()
        graph.inputs.append(ir.val(KEPT_COUNT, ir.DataType.INT64, []))
        build = builder_at_start(model)
        length = build.op("Squeeze", size_of(build, graph.inputs[0], 1))
        every = build.op("Range", build.constant(0), length, build.constant(1))
        start = build.op("Mul", graph.inputs[-1], build.constant([-1]))
        positions.replace_all_uses_with(build.op("Slice", every, start, build.constant([_END])))
        self._decoder.finish(model)

    def expected(self, sample: Tensors) -> Tensors:
        return self._plan.expected(sample)

    def actual(self, run: RunPart, sample: Tensors, expected: Tensors) -> Tensors:
        every = {KEPT_COUNT: torch.tensor(0)}
        return self._plan.actual(lambda part, inputs: run(part, inputs | every), sample, expected)


class LastLogitsPlan(_FewerLogits):
    """Gives logits of the shape [batch, 1, vocabulary], for each row's last new token that is not masked.

    Raises:
        InputError: The plan's last part is no causal decoder.
    """

    def __init__(self, plan: ExportPlan) -> None:
        if not is_causal(plan):
            raise InputError(f"{type(plan.model).__name__} is no causal decoder; leave out --last-logits")
        super().__init__(plan)
        self.parts = [*plan.parts[:-1], dataclasses.replace(self._decoder, call=self._call)]

    def _call(self, inputs: Tensors) -> Tensors:
        mask = inputs["attention_mask"]
        last = _last_unmasked(mask[:, mask.shape[1] - self._length(inputs) :])
        return self._picking(
            inputs, lambda rows: rows.gather(1, last[:, None, None].expand(-1, 1, rows.shape[2]))
        )

    def expected(self, sample: Tensors) -> Tensors:
        return _last_of_each_step(self._plan.expected(sample), sample["attention_mask"])

    def actual(self, run: RunPart, sample: Tensors, expected: Tensors) -> Tensors:
        results = self._plan.actual(functools.partial(self._run_for_each_token, run), sample, expected)
        return _last_of_each_step(results, sample["attention_mask"])

    def _run_for_each_token(self, run: RunPart, part: str, inputs: Tensors) -> Tensors:
        """Run a part, and repeat the decoder's logits for each new token, as the other plan expects."""
        outputs = run(part, inputs)
        if part != self._decoder.name:
            return outputs
        return outputs | {"logits": outputs["logits"].expand(-1, self._length(inputs), -1)}


def _last_unmasked(mask: torch.Tensor) -> torch.Tensor:
    """Return each row's last position that is not padding, on whichever side that is."""
    return (mask * torch.arange(mask.shape[1])).amax(1)


def _last_of_each_step(results: Tensors, mask: torch.Tensor) -> Tensors:
    """Cut a plan's logits, which have a row for each token that is not masked, to those that steps give."""
    is_last = torch.zeros_like(mask, dtype=torch.bool)
    for start, end in steps(mask.shape[1]):
        is_last[torch.arange(len(mask)), start + _last_unmasked(mask[:, start:end])] = True
    return results | {name: results[name][rows] for name, rows in by_step(is_last, mask).items()}
