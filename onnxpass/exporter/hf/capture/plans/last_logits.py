"""A decoder whose head runs only on each row's last new token that is not masked.

The logits of a whole prompt can be far larger than the model, and generating needs only the last ones.
"""

import contextlib
import dataclasses
import functools
from typing import Any

import torch

from onnxpass.errors import InputError
from onnxpass.exporter.hf.capture.input_specs import InputFactory, Sizes, Tensors
from onnxpass.exporter.hf.capture.parts import ExportPlan, RunPart
from onnxpass.exporter.hf.capture.plans.causal import CausalPlan, by_step, steps
from onnxpass.exporter.hf.capture.plans.vision_language import VisionLanguagePlan


class LastLogitsPlan(ExportPlan):
    """Another plan, whose last part gives logits of the shape [batch, 1, vocabulary].

    Raises:
        InputError: That part is no causal decoder.
    """

    def __init__(self, plan: ExportPlan) -> None:
        if not isinstance(plan, CausalPlan | VisionLanguagePlan):
            raise InputError(f"{type(plan.model).__name__} is no causal decoder; leave out --last-logits")
        super().__init__(plan.source)
        self._plan = plan
        *others, self._decoder = plan.parts
        self.parts = [*others, dataclasses.replace(self._decoder, call=self._call)]
        self.trials = plan.trials

    def _length(self, inputs: Tensors) -> int:
        """Return the number of new tokens."""
        length: int = inputs[self._decoder.inputs[0].name].shape[1]
        return length

    def _call(self, inputs: Tensors) -> Tensors:
        """Run the decoder. If its head is no module, the logits are picked afterwards."""
        mask = inputs["attention_mask"]
        last = _last_unmasked(mask[:, mask.shape[1] - self._length(inputs) :])

        def before_head(head: Any, arguments: tuple[Any, ...]) -> tuple[Any, ...] | None:
            is_by_position = len(arguments) == 1 and arguments[0].ndim == 3
            return (_picked(arguments[0], last),) if is_by_position else None

        head = self.model.get_output_embeddings()
        with contextlib.nullcontext() if head is None else head.register_forward_pre_hook(before_head):
            outputs = self._decoder.call(inputs)
        return outputs | {"logits": _picked(outputs["logits"], last)}

    def sample(self, factory: InputFactory, sizes: Sizes) -> Tensors:
        return self._plan.sample(factory, sizes)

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


def _picked(rows: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
    """Return one position of each row, unless there is only one already."""
    if isinstance(rows.shape[1], int) and rows.shape[1] == 1:
        return rows
    return rows.gather(1, positions[:, None, None].expand(-1, 1, rows.shape[2]))


def _last_of_each_step(results: Tensors, mask: torch.Tensor) -> Tensors:
    """Cut a plan's logits, which have a row for each token that is not masked, to those that steps give."""
    is_last = torch.zeros_like(mask, dtype=torch.bool)
    for start, end in steps(mask.shape[1]):
        is_last[torch.arange(len(mask)), start + _last_unmasked(mask[:, start:end])] = True
    return results | {name: results[name][rows] for name, rows in by_step(is_last, mask).items()}
