"""Models that give their results in one call: encoders with any head, and detectors."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Sequence

import onnx_ir as ir
import torch

from onnxpass.errors import ExportError, one_line
from onnxpass.exporter.hf.capture.input_specs import (
    BATCH,
    InputFactory,
    InputSpec,
    Sizes,
    Tensors,
    parameters,
    setting,
)
from onnxpass.exporter.hf.capture.modalities import find_inputs
from onnxpass.exporter.hf.capture.parts import ExportPlan, Part, RunPart
from onnxpass.exporter.hf.capture.sentence_embedding import MASK, STATES, add_embedding, embed
from onnxpass.exporter.hf.loading.sentence_modules import OUTPUT, SentenceModule, Unsupported, read_modules
from onnxpass.exporter.hf.loading.source import ModelSource
from onnxpass.exporter.messages import warn

_BOXES = "pred_boxes"


class EncoderPlan(ExportPlan):
    """One part, which runs the model once. It has none of the inputs and outputs in `left_out`."""

    def __init__(
        self, source: ModelSource, *, fixed_image_size: bool = False, left_out: Collection[str] = ()
    ) -> None:
        super().__init__(source)
        self._sentence_modules: Sequence[SentenceModule] = ()
        self._left_out = left_out
        found = find_inputs(source, self.model, self._forward, fixed_image_size=fixed_image_size)
        if "decoder_input_ids" in parameters(self.model) and not source.task.outputs:
            tokens = InputSpec("decoder_input_ids", (BATCH, "decoder_sequence_length"), "tokens")
            found = found.adding(tokens, decoder_sequence_length=(5, 1, 9))
        found = dataclasses.replace(found, inputs=tuple(s for s in found.inputs if s.name not in left_out))
        self._found = found
        (sizes, *self.trials) = found.sizes
        example = InputFactory(self.model).make(found.inputs, sizes)
        self.parts = [Part("model", found.inputs, example, self._forward, self._embedding_nodes(example))]

    def with_fixed_image_size(self) -> ExportPlan:
        return EncoderPlan(self.source, fixed_image_size=True, left_out=self._left_out)

    def leave_out(self, outputs: Collection[str]) -> bool:
        """Drop a bare model's extra results, such as the pooler's.

        Its hidden states and embedding must stay.
        """
        if self.source.task.name != "feature-extraction" or {STATES, OUTPUT} & {*outputs}:
            return False
        self._left_out = (*self._left_out, *outputs)
        return True

    def sample(self, factory: InputFactory, sizes: Sizes) -> Tensors:
        sample = factory.make(self._found.inputs, sizes)
        if "input_ids" in sample and "attention_mask" in sample:
            self._end_as_a_tokenizer_would(sample["input_ids"], sample["attention_mask"])
        return sample

    def expected(self, sample: Tensors) -> Tensors:
        results = self._forward(sample)
        if self._sentence_modules:
            results[OUTPUT] = embed(self._sentence_modules, results[STATES], sample[MASK])
        return results

    def _embedding_nodes(self, example: Tensors) -> Callable[[ir.Model], None]:
        """Return a function that adds the `sentence_embedding` output, if the model has such modules."""
        is_bare = self.source.task.name == "feature-extraction"
        try:
            modules = read_modules(self.source.folder, self.model.config) if is_bare else []
            if modules:
                width = self._embedding_width(modules, example)
                self._sentence_modules = modules
                return functools.partial(add_embedding, modules, width)
        except Unsupported as error:
            warn(f"the model gets no {OUTPUT}, since {error}; compute it from {STATES}")
        return lambda model: None

    def _embedding_width(self, modules: Sequence[SentenceModule], example: Tensors) -> int:
        states = self._forward(example).get(STATES)
        if states is None or MASK not in example or "decoder_input_ids" in example:
            raise Unsupported("its transformer is no plain text encoder or decoder")
        try:
            return int(embed(modules, torch.ones(1, 1, states.shape[-1]), torch.ones(1, 1)).shape[-1])
        except RuntimeError as error:
            raise Unsupported(f"its modules' sizes do not fit together ({one_line(error, 200)})") from error

    def _forward(self, sample: Tensors) -> Tensors:
        """Run the model, and return the task's outputs."""
        options = {"use_cache": False} if "use_cache" in parameters(self.model) else {}
        result = self.model.forward(**sample, **options, return_dict=True)
        tensors = {name: value for name, value in result.items() if isinstance(value, torch.Tensor)}
        task = self.source.task
        if missing := [name for name in task.outputs if name not in tensors]:
            raise ExportError(
                f"{type(self.model).__name__} gives no {missing[0]} for {task.name}; pass --task"
            )
        return {name: tensors[name] for name in task.outputs or tensors if name not in self._left_out}

    def actual(self, run: RunPart, sample: Tensors, expected: Tensors) -> Tensors:
        results = run("model", sample)
        return _in_order_of(expected, results) if _BOXES in expected else results

    def _end_as_a_tokenizer_would(self, ids: torch.Tensor, mask: torch.Tensor) -> None:
        """End each row with the end token and then pad tokens, which some heads and positions rely on."""
        end, padding = (setting(self.model.config, f"{name}_token_id") for name in ("eos", "pad"))
        count = setting(self.model.config, "vocab_size")
        if isinstance(end, int) and 0 <= end < count:
            ids[torch.arange(len(ids)), mask.sum(1) - 1] = end
        if isinstance(padding, int) and 0 <= padding < count:
            ids[mask == 0] = padding


def _in_order_of(expected: Tensors, actual: Tensors) -> Tensors:
    """Reorder detections to match the expected ones, if they pair one to one. Rounding can swap two."""
    if any(actual[name].shape != tensor.shape for name, tensor in expected.items()):
        return actual
    old, new = (torch.cat([side[name] for name in expected], -1).double() for side in (expected, actual))
    nearest = torch.cdist(old, new).argmin(-1)
    places = torch.arange(old.shape[1])
    order = torch.where((nearest.sort().values == places).all(-1, keepdim=True), nearest, places)
    return {name: actual[name].take_along_dim(order[..., None], 1) for name in expected}
