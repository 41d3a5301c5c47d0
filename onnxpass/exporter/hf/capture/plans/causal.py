"""Causal language models: one graph for the prompt and for every later step."""

import dataclasses
import functools
import itertools
from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import constrain_range

from onnxpass.exporter.capture.module_state import preserved
from onnxpass.exporter.hf.capture import caches, deepstack, rope, seams
from onnxpass.exporter.hf.capture.input_specs import (
    BATCH,
    PAST,
    SEQUENCE,
    TOTAL,
    InputFactory,
    InputSpec,
    Sizes,
    Tensors,
    parameters,
)
from onnxpass.exporter.hf.capture.parts import FIRST_LOGITS, LATER_LOGITS, ExportPlan, Part, RunPart
from onnxpass.exporter.hf.capture.step_cache import StepCache
from onnxpass.exporter.hf.loading.source import ModelSource

# After the prompt come one token, as in generation, and then several, as in a chat's next turn.
LATER_STEPS = (1, 3)
CAPTURE_SIZES = {BATCH: 2, SEQUENCE: 5, PAST: 3}
# The length at which a window's keys, or the entries for groups of tokens, are captured.
_SHORTENED_SIZE = 2
_POSITIONS = "position_ids"
# These cover the past tokens too, and all other inputs only the new ones.
_CUMULATIVE = ("attention_mask", "token_type_ids")


def steps(length: int) -> Iterator[tuple[int, int]]:
    """Yield where the prompt and each later step start and end, in a sequence of this length."""
    ends = (length - sum(LATER_STEPS[index:]) for index in range(len(LATER_STEPS) + 1))
    return itertools.pairwise([0, *(end for end in ends if end > 0)])


class Decoder:
    """A causal model's `forward` with a flat cache. `leading` is its token ids or embeddings.

    With `uniform_cache`, keys and values are padded to one number of heads and one size for all layers.
    With `window_cache`, a sliding-window layer keeps only those that a later token can see.
    """

    def __init__(
        self,
        name: str,
        model: Any,
        leading: InputSpec,
        *others: InputSpec,
        uniform_cache: bool = False,
        window_cache: bool = False,
    ) -> None:
        self._model = model
        inputs = [leading, InputSpec("attention_mask", (BATCH, TOTAL), "mask"), *others]
        if _POSITIONS in parameters(model) and not any(spec.name == _POSITIONS for spec in others):
            inputs.insert(2, InputSpec(_POSITIONS, (BATCH, SEQUENCE), "positions"))
        self.names = [spec.name for spec in inputs]
        prompt = InputFactory(model).make(inputs, CAPTURE_SIZES | {PAST: 0})
        cache = self._filled_cache(prompt, window_cache)
        self._unpadded = caches.describe(cache, PAST)
        self._past = caches.uniform(self._unpadded) if uniform_cache else self._unpadded
        inputs += self._past
        finish = functools.partial(rope.reject_stale_cache, config=model.config.get_text_config())
        example = InputFactory(model).make(inputs, self._past_of(_SHORTENED_SIZE) | CAPTURE_SIZES)
        self.part = Part(name, inputs, example, self._call, finish, caches.state_of(self._past))

    def _filled_cache(self, prompt: Tensors, window_cache: bool) -> Any:
        """Run the prompt, and return a cache that shows the kinds and shapes of the state."""
        arguments = {name: tensor for name, tensor in prompt.items() if name != deepstack.EMBEDS}
        with caches.masked_windows(self._model) as masked:
            result = self._model(**arguments, use_cache=True, return_dict=True)
        cache: Any = getattr(result, caches.argument(self._model), None)
        caches.require_known_layers(self._model, cache)
        # A config may name a window that no mask applies. Dropping keys would then change the logits.
        windows = (getattr(layer, "sliding_window", None) for layer in cache.layers)
        self._windows = [window if window_cache and window in masked else None for window in windows]
        if caches.holds_only_keys_and_values(cache) and not any(self._windows):
            return cache
        cache = caches.build({}, windows=self._windows)
        self._logits(prompt, cache)
        return cache

    def _past_of(self, length: int) -> dict[str, int]:
        """Return this size for each growing axis of the state."""
        return {axis: length for spec in self._past for axis in spec.shape[1:] if isinstance(axis, str)}

    def _logits(self, inputs: Tensors, cache: StepCache) -> torch.Tensor:
        arguments = {name: inputs[name] for name in self.names} | {caches.argument(self._model): cache}
        added = arguments.pop(deepstack.EMBEDS, None)
        with seams.replaced(self._model, cache), deepstack.adding(self._model, added):
            return self._model.forward(**arguments, use_cache=True, return_dict=True).logits

    def _call(self, inputs: Tensors) -> Tensors:
        """Run one step, with the cache as flat inputs and outputs."""
        length = inputs[self.names[0]].shape[1]
        constrain_range(length, min=1)  # Capture needs it to settle some slices.
        is_padded = self._past != self._unpadded
        cache = caches.build(
            caches.resized(inputs, self._unpadded) if is_padded else inputs,
            windows=self._windows,
            past=inputs["attention_mask"].shape[1] - length,
        )
        logits = self._logits(inputs, cache)
        present = caches.flatten(cache, caches.PAST_NAME)
        present = caches.resized(present, self._past) if is_padded else present
        return {"logits": logits} | caches.as_present(present)

    def padded_on_the_left(self, tokens: torch.Tensor) -> Tensors:
        """Make inputs for these tokens in which row n starts with 2n of padding, as far as there is room."""
        rows, length = tokens.shape
        padding = (2 * torch.arange(rows)).clamp(max=max(length - sum(LATER_STEPS) - 1, 0))
        mask = (torch.arange(length) >= padding[:, None]).long()
        positions = {_POSITIONS: _positions_in(mask)}
        return {"input_ids": tokens, "attention_mask": mask} | (positions if _POSITIONS in self.names else {})

    def whole(self, sample: Tensors) -> Tensors:
        """Compute the logits of the whole sequence in PyTorch, without a cache."""
        logits = self._model(**sample, use_cache=False, return_dict=True).logits
        return by_step(logits, sample["attention_mask"])

    def on_own_cache(self, sample: Tensors) -> Tensors:
        """Compute the logits step by step in PyTorch, where cached keys keep the angles of their own step."""
        argument = caches.argument(self._model)
        cache = None
        logits = []
        with preserved(self._model, training=None):  # A rotary module remembers the longest text.
            for start, end in steps(sample["attention_mask"].shape[1]):
                new = {name: _step_slice(name, sample[name], start, end) for name in self.names}
                result = self._model(**new, **{argument: cache}, use_cache=True, return_dict=True)
                cache = getattr(result, argument)
                logits.append(result.logits)
        return by_step(torch.cat(logits, 1), sample["attention_mask"])

    def stepwise(self, run: RunPart, sample: Tensors) -> Tensors:
        """Compute the logits step by step from an empty cache, giving each step the last one's cache."""
        rows, length = sample["attention_mask"].shape
        shaped = InputFactory(self._model).make(self._past, {BATCH: rows} | self._past_of(0))
        past = {name: torch.zeros_like(tensor) for name, tensor in shaped.items()}
        logits = []
        for start, end in steps(length):
            new = {name: _step_slice(name, sample[name], start, end) for name in self.names}
            results = run(self.part.name, new | past)
            past = caches.as_past(results)
            logits.append(results["logits"])
        return by_step(torch.cat(logits, 1), sample["attention_mask"])


def _positions_in(mask: torch.Tensor) -> torch.Tensor:
    """Number each row's real tokens from 0."""
    return (mask.cumsum(1) - 1).clamp(min=0)


def _step_slice(name: str, tensor: torch.Tensor, start: int, end: int) -> torch.Tensor:
    """Cut an input for the whole sequence to what one step takes."""
    if name == _POSITIONS:
        return tensor[..., start:end]
    return tensor[:, 0 if name in _CUMULATIVE else start : end]


def by_step(logits: torch.Tensor, mask: torch.Tensor) -> Tensors:
    """Split the logits into the prompt's and the later ones, without those of padding, which mean nothing."""
    _, prompt = next(steps(mask.shape[1]))
    first, later = (logits[:, part][mask[:, part].bool()] for part in (slice(prompt), slice(prompt, None)))
    return {FIRST_LOGITS: first, LATER_LOGITS: later}


def _counting_positions(part: Part) -> Part:
    """Return the part without the input `position_ids`. It counts each row's tokens in the mask instead."""

    def call(inputs: Tensors) -> Tensors:
        counted = _positions_in(inputs["attention_mask"])
        new = counted[:, counted.shape[1] - inputs["input_ids"].shape[1] :]
        return part.call(inputs | {_POSITIONS: new})

    inputs = [spec for spec in part.inputs if spec.name != _POSITIONS]
    example = {spec.name: part.example[spec.name] for spec in inputs}
    return dataclasses.replace(part, inputs=inputs, example=example, call=call)


class CausalPlan(ExportPlan):
    """One part, which takes token ids and a cache."""

    trials = ({BATCH: 1, SEQUENCE: 1}, {BATCH: 3, SEQUENCE: 13})

    def __init__(
        self,
        source: ModelSource,
        *,
        uniform_cache: bool = False,
        window_cache: bool = False,
        left_out: Collection[str] = (),
    ) -> None:
        super().__init__(source)
        tokens = InputSpec("input_ids", (BATCH, SEQUENCE), "tokens")
        self._decoder = Decoder(
            "model", self.model, tokens, uniform_cache=uniform_cache, window_cache=window_cache
        )
        part = self._decoder.part
        self.parts = [_counting_positions(part) if _POSITIONS in left_out else part]

    def sample(self, factory: InputFactory, sizes: Sizes) -> Tensors:
        return self._decoder.padded_on_the_left(
            factory.tokens(sizes[BATCH], sizes[SEQUENCE] + sum(LATER_STEPS))
        )

    def expected(self, sample: Tensors) -> Tensors:
        if rope.is_stretched(self.model.config.get_text_config(), sample["input_ids"].shape[1]):
            return self._decoder.on_own_cache(sample)
        return self._decoder.whole(sample)

    def actual(self, run: RunPart, sample: Tensors, expected: Tensors) -> Tensors:
        return self._decoder.stepwise(run, sample)
