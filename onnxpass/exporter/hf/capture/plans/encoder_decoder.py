"""Encoder-decoders: the encoder, and decoders for the first step and the later ones, apart or merged."""

from typing import Any

import torch
from transformers.cache_utils import EncoderDecoderCache

from onnxpass.exporter.hf.capture import caches
from onnxpass.exporter.hf.capture.input_specs import BATCH, InputFactory, InputSpec, Sizes, Tensors
from onnxpass.exporter.hf.capture.modalities import find_inputs
from onnxpass.exporter.hf.capture.parts import FIRST_LOGITS, LATER_LOGITS, ExportPlan, Part, RunPart
from onnxpass.exporter.hf.capture.plans.causal import LATER_STEPS, steps
from onnxpass.exporter.hf.loading.source import ModelSource

_ENCODED, _NEW, _PAST = "encoder_sequence_length", "decoder_sequence_length", "past_decoder_sequence_length"
_OWN, _CROSS = ".decoder", ".encoder"
_STATES, _MASK = "encoder_hidden_states", "encoder_attention_mask"
_ENCODER, _FIRST, _LATER = "encoder_model", "decoder_model", "decoder_with_past_model"
_MERGED = "decoder_model_merged"
# The merged decoder's input that is true after the first step.
SWITCH = "use_cache_branch"
_DECODER_SIZES = {BATCH: 2, _NEW: 5, _PAST: 3, _ENCODED: 7}


class EncoderDecoderPlan(ExportPlan):
    """Three parts: the encoder, the decoder's first step, and its later steps."""

    def __init__(self, source: ModelSource) -> None:
        super().__init__(source)
        found = find_inputs(source, self.model.get_encoder(), self._encode, fixed_image_size=True)
        sizes, small, large = found.sizes
        self._inputs = found.inputs
        self.trials = [{**small, _NEW: 1}, {**large, _NEW: 6}]

        factory = InputFactory(self.model)
        example = factory.make(found.inputs, sizes)
        encoded = self.model.get_encoder()(**example, return_dict=True)
        self._encoder_output = type(encoded)  # A decoder may read fields that only this class has.
        self._width = encoded.last_hidden_state.shape[-1]
        start = factory.tokens(sizes[BATCH], 1)
        result = self.model(**example, decoder_input_ids=start, use_cache=True, return_dict=True)
        cache = getattr(result, caches.argument(self.model))
        caches.require_known_layers(
            self.model, getattr(cache, "self_attention_cache", cache), only_keys_and_values=True
        )
        own = caches.describe(cache.self_attention_cache, _PAST, _OWN)
        cross = caches.describe(cache.cross_attention_cache, _ENCODED, _CROSS)

        common = [InputSpec("input_ids", (BATCH, _NEW), "tokens")]
        if {"input_ids", "attention_mask"} <= example.keys():
            common.append(InputSpec(_MASK, (BATCH, _ENCODED), "mask"))
        first = [*common, InputSpec(_STATES, (BATCH, _ENCODED, self._width))]
        later = [*common, *sorted([*own, *cross], key=_layer)]
        self._past = {spec.name: spec for spec in (*own, *cross)}
        state = caches.state_of(own) + caches.state_of(cross, is_cross=True)
        self.parts = [
            Part(_ENCODER, found.inputs, example, self._encode),
            Part(_FIRST, first, factory.make(first, _DECODER_SIZES), self._first, state=state),
            Part(_LATER, later, factory.make(later, _DECODER_SIZES), self._later, state=state),
        ]

    def merge_decoders(self) -> None:
        self.merged[_MERGED] = _FIRST, _LATER

    def _encode(self, inputs: Tensors) -> Tensors:
        return {"last_hidden_state": self.model.get_encoder()(**inputs, return_dict=True).last_hidden_state}

    def _first(self, inputs: Tensors) -> Tensors:
        """Run the first step, which also returns the cross-attention cache."""
        logits, cache = self._decode(inputs, inputs[_STATES])
        present = caches.flatten(cache.self_attention_cache, caches.PRESENT_NAME, _OWN)
        present |= caches.flatten(cache.cross_attention_cache, caches.PRESENT_NAME, _CROSS)
        return {"logits": logits} | {name: present[name] for name in sorted(present, key=_layer)}

    def _later(self, inputs: Tensors) -> Tensors:
        """Run a later step, which takes both caches and returns only the self-attention one."""
        # The cache holds all that the decoder needs of the encoder's states, but it still reads their shape.
        keys = inputs[f"{caches.PAST_NAME}.0{_CROSS}.key"]
        logits, cache = self._decode(inputs, keys.new_zeros(keys.shape[0], keys.shape[-2], self._width))
        return {"logits": logits} | caches.flatten(cache.self_attention_cache, caches.PRESENT_NAME, _OWN)

    def _decode(self, inputs: Tensors, states: torch.Tensor) -> tuple[torch.Tensor, Any]:
        cache = EncoderDecoderCache(caches.build(inputs, _OWN), caches.build(inputs, _CROSS))
        result = self.model.forward(
            encoder_outputs=self._encoder_output(last_hidden_state=states),
            decoder_input_ids=inputs["input_ids"],
            use_cache=True,
            return_dict=True,
            **({"attention_mask": inputs[_MASK]} if _MASK in inputs else {}),
            **{caches.argument(self.model): cache},
        )
        return result.logits, cache

    def sample(self, factory: InputFactory, sizes: Sizes) -> Tensors:
        tokens = factory.tokens(sizes[BATCH], sizes[_NEW] + sum(LATER_STEPS))
        return factory.make(self._inputs, sizes) | {"decoder_input_ids": tokens}

    def expected(self, sample: Tensors) -> Tensors:
        result = self.model(**sample, use_cache=False, return_dict=True)
        return by_step(result.encoder_last_hidden_state, result.logits)

    def actual(self, run: RunPart, sample: Tensors, expected: Tensors) -> Tensors:
        tokens = sample["decoder_input_ids"]
        states = run(_ENCODER, sample)["last_hidden_state"]
        logits = []
        inputs = {_STATES: states} | ({_MASK: sample["attention_mask"]} if "attention_mask" in sample else {})
        inputs |= {name: _empty(spec, len(tokens)) for name, spec in self._past.items()}
        for start, end in steps(tokens.shape[1]):
            inputs |= {"input_ids": tokens[:, start:end], SWITCH: torch.tensor([start > 0])}
            decoder = _LATER if start else _FIRST
            results = run(_MERGED if self.merged else decoder, inputs)
            # Only the first step computes the cross-attention cache.
            inputs |= {
                name: past for name, past in caches.as_past(results).items() if _OWN in name or not start
            }
            logits.append(results["logits"])
        return by_step(states, torch.cat(logits, 1))


def _empty(past: InputSpec, rows: int) -> torch.Tensor:
    """Return a cache tensor of length 0."""
    sizes = [{BATCH: rows}.get(size, 0) if isinstance(size, str) else size for size in past.shape]
    return torch.zeros(sizes, dtype=past.dtype)


def _layer(named: InputSpec | str) -> int:
    """Return the layer's number in the name of a cache tensor."""
    return int((named if isinstance(named, str) else named.name).split(".")[1])


def by_step(states: torch.Tensor, logits: torch.Tensor) -> Tensors:
    """Name the results to compare, with the logits of the first step apart from the later ones."""
    _, prompt = next(steps(logits.shape[1]))
    return {
        "last_hidden_state": states,
        FIRST_LOGITS: logits[:, :prompt],
        LATER_LOGITS: logits[:, prompt:],
    }
