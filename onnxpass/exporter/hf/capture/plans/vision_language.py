"""Vision-language models: the vision encoder, the token embedding, and a decoder that takes embeddings."""

import contextlib
import copy
import functools
from typing import Any, NoReturn

import torch

from onnxpass.errors import ExportError
from onnxpass.exporter.hf.capture import deepstack
from onnxpass.exporter.hf.capture.families import family_of
from onnxpass.exporter.hf.capture.image_layouts import IMAGES, LAYOUTS
from onnxpass.exporter.hf.capture.input_specs import (
    BATCH,
    SEQUENCE,
    TOTAL,
    InputFactory,
    InputSpec,
    Sizes,
    Tensors,
)
from onnxpass.exporter.hf.capture.parts import ExportPlan, Part, RunPart
from onnxpass.exporter.hf.capture.plans.causal import CAPTURE_SIZES, LATER_STEPS, Decoder
from onnxpass.exporter.hf.loading.source import ModelSource

_FEATURES = "image_features"
_VISION, _EMBEDDING, _DECODER = "vision_encoder", "embed_tokens", "decoder_model_merged"


class _Projected(Exception):
    """Carries the projector's result out of `get_image_features`."""


class _StopAfter:
    """Stands in for the projector, and ends the call with its result.

    A hook that did so would break capture.
    """

    def __init__(self, module: torch.nn.Module) -> None:
        self._module = module

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise _Projected(self._module(*args, **kwargs))


class VisionLanguagePlan(ExportPlan):
    """Three parts: the vision encoder, the token embedding, and a decoder that takes embeddings."""

    trials = ({BATCH: 1, IMAGES: 1, SEQUENCE: 2}, {BATCH: 2, IMAGES: 2, SEQUENCE: 9})

    def __init__(self, source: ModelSource, *, window_cache: bool = False) -> None:
        super().__init__(source)
        self._family = family_of(self.model.config)
        self._base = self.model.base_model
        if not hasattr(self._base, "get_image_features"):
            raise ExportError(f"{type(self.model).__name__} has no get_image_features; use onnxpass.export")
        images = self._images = LAYOUTS[self._family.images](self.model)
        self._projector = self._find_projector()

        width = self.model.get_input_embeddings().weight.shape[1]
        inputs = [InputSpec("inputs_embeds", (BATCH, SEQUENCE, width))]
        self._depth = deepstack.depth_of(self.model)
        if self._family.token_types:
            inputs.append(InputSpec("token_type_ids", (BATCH, TOTAL), "types"))
        if self._family.position_axes:
            inputs.append(
                InputSpec("position_ids", (self._family.position_axes, BATCH, SEQUENCE), "positions")
            )
        if self._depth:
            inputs.append(InputSpec(deepstack.EMBEDS, (BATCH, SEQUENCE, self._depth, width)))
        self._decoder = Decoder(_DECODER, self.model, *inputs, window_cache=window_cache)
        ids = [InputSpec("input_ids", (BATCH, SEQUENCE), "tokens")]
        self.parts = [
            Part(_VISION, images.inputs, images.example(), self._encode, images.finish),
            Part(_EMBEDDING, ids, InputFactory(self.model).make(ids, CAPTURE_SIZES), self._embed),
            self._decoder.part,
        ]

    def _find_projector(self) -> str | None:
        """Return the name of the child whose result is the image features, or None.

        Capture stops there, since what follows may be a Python loop over the images.
        """
        results: list[tuple[str, torch.Tensor | None]] = []
        with contextlib.ExitStack() as hooks:
            for name, child in self._base.named_children():
                note = functools.partial(lambda name, *call: results.append((name, _rows(call[-1]))), name)
                hooks.enter_context(child.register_forward_hook(note))
            features = _features(self._base, self._images.make(InputFactory(self.model), 1, 1))
        return next((n for n, rows in results[-1:] if rows is not None and torch.equal(rows, features)), None)

    def _encode(self, images: Tensors) -> Tensors:
        base = copy.copy(self._base)
        if self._projector:
            vars(base)[self._projector] = _StopAfter(getattr(base, self._projector))
        with self._images.capturable(images) as arguments:
            try:
                return {_FEATURES: _features(base, arguments)}
            except _Projected as projected:
                (result,) = projected.args
        more = {deepstack.FEATURES: torch.stack(result.deepstack_features, 1)} if self._depth else {}
        return {_FEATURES: _rows(result)} | more

    def _embed(self, inputs: Tensors) -> Tensors:
        """Embed the tokens. An image token outside the vocabulary gets row 0, which the features replace."""
        embedding = self.model.get_input_embeddings()
        ids = inputs["input_ids"]
        if (image := self.model.config.image_token_id) >= len(embedding.weight):
            ids = ids.masked_fill(ids == image, 0)
        return {"inputs_embeds": embedding(ids)}

    def sample(self, factory: InputFactory, sizes: Sizes) -> Tensors:
        """Make rows of some text, then image tokens with a word among them, then the later steps' tokens."""
        rows = sizes[BATCH]
        image = self.model.config.image_token_id
        images = self._images.make(factory, rows, sizes[IMAGES])
        count = len(_features(self._base, images)) // rows
        start = sizes[SEQUENCE] + 2 * rows
        tokens = factory.tokens(rows, start + count + 2 + sum(LATER_STEPS))
        tokens[:, [start + index + (index >= count // 2) for index in range(count)]] = image
        sample = self._decoder.padded_on_the_left(tokens)
        if self._family.token_types:
            is_answer = torch.arange(tokens.shape[1]) >= tokens.shape[1] - sum(LATER_STEPS)
            marked = tokens == image if self._family.token_types == "image" else is_answer.repeat(rows, 1)
            sample["token_type_ids"] = marked.long()
        if axes := self._family.position_axes:
            sample["position_ids"] = torch.stack([sample["position_ids"] // (1 + n) for n in range(axes)])
        return sample | images

    def expected(self, sample: Tensors) -> Tensors:
        images = {name: x for name, x in sample.items() if name not in ("input_ids", *self._decoder.names)}
        return {_FEATURES: _features(self._base, images)} | self._decoder.whole(sample)

    def actual(self, run: RunPart, sample: Tensors, expected: Tensors) -> Tensors:
        encoded = run(_VISION, sample)
        features = encoded[_FEATURES]
        embeddings = run(_EMBEDDING, sample)["inputs_embeds"]
        is_image = sample["input_ids"] == self.model.config.image_token_id
        embeddings[is_image] = features
        inputs = sample | {"inputs_embeds": embeddings}
        if self._depth:
            added = encoded[deepstack.FEATURES]
            inputs[deepstack.EMBEDS] = added.new_zeros(*is_image.shape, *added.shape[1:])
            inputs[deepstack.EMBEDS][is_image] = added
        return {_FEATURES: features} | self._decoder.stepwise(run, inputs)


def _rows(result: Any) -> torch.Tensor | None:
    """Flatten a module's result to one row for each token, or return None if it holds no tensor."""
    features = getattr(result, "pooler_output", result)
    return features.flatten(0, -2) if isinstance(features, torch.Tensor) else None


def _features(model: Any, images: Tensors) -> torch.Tensor:
    """Compute the image features, with one row for each image token."""
    features = model.get_image_features(**images, return_dict=True).pooler_output
    pieces = [features] if isinstance(features, torch.Tensor) else features
    return torch.cat([piece.flatten(0, -2) for piece in pieces])
