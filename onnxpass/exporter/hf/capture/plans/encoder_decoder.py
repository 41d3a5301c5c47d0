"""Encoder-decoders: the encoder, and decoders for the first step and the later ones, apart or merged."""

from typing import Any

import onnx_ir as ir
import torch
from transformers.cache_utils import EncoderDecoderCache
from transformers.modeling_outputs import BaseModelOutput

from onnxpass.exporter.hf.capture import caches
from onnxpass.exporter.hf.capture.inputs import BATCH, Input, Maker, Sizes, Tensors
from onnxpass.exporter.hf.capture.merged_decoder import SWITCH, merge_decoders
from onnxpass.exporter.hf.capture.modalities import find_inputs
from onnxpass.exporter.hf.capture.parts import FIRST_LOGITS, LATER_LOGITS, Part, Plan, Run
from onnxpass.exporter.hf.capture.plans.causal import LATER_STEPS, steps
from onnxpass.exporter.hf.loading.source import Source

_ENCODED, _NEW, _PAST = "encoder_sequence_length", "decoder_sequence_length", "past_decoder_sequence_length"
_OWN, _CROSS = ".decoder", ".encoder"
_STATES, _MASK = "encoder_hidden_states", "encoder_attention_mask"
_ENCODER, _FIRST, _LATER = "encoder_model", "decoder_model", "decoder_with_past_model"
_MERGED = "decoder_model_merged"
_DECODER_SIZES = {BATCH: 2, _NEW: 5, _PAST: 3, _ENCODED: 7}


class EncoderDecoder(Plan):
    def __init__(self, source: Source) -> None:
        super().__init__(source)
        self._is_merged = False
        found = find_inputs(source, self.model.get_encoder(), self._encode, fixed_image_size=True)
        sizes, small, large = found.sizes
        self._inputs, self.trials = found.inputs, [{**small, _NEW: 1}, {**large, _NEW: 6}]

        maker = Maker(self.model)
        example = maker.make(found.inputs, sizes)
        self._width = self._encode(example)["last_hidden_state"].shape[-1]
        start = maker.tokens(sizes[BATCH], 1)
        result = self.model(**example, decoder_input_ids=start, use_cache=True, return_dict=True)
        cache = getattr(result, caches.argument(self.model))
        caches.require_keys_and_values(self.model, getattr(cache, "self_attention_cache", cache))
        own = caches.describe(cache.self_attention_cache, _PAST, _OWN)
        cross = caches.describe(cache.cross_attention_cache, _ENCODED, _CROSS)

        common = [Input("input_ids", (BATCH, _NEW), "tokens")]
        if {"input_ids", "attention_mask"} <= example.keys():
            common.append(Input(_MASK, (BATCH, _ENCODED), "mask"))
        first = [*common, Input(_STATES, (BATCH, _ENCODED, self._width))]
        later = [*common, *sorted([*own, *cross], key=_layer)]
        self._past = {spec.name: spec for spec in (*own, *cross)}
        state = caches.state_of(own) + caches.state_of(cross, is_cross=True)
        self.parts = [
            Part(_ENCODER, found.inputs, example, self._encode),
            Part(_FIRST, first, maker.make(first, _DECODER_SIZES), self._first, state=state),
            Part(_LATER, later, maker.make(later, _DECODER_SIZES), self._later, state=state),
        ]

    def merge_decoders(self) -> None:
        self._is_merged = True

    def files(self, models: dict[str, ir.Model]) -> dict[str, ir.Model]:
        if not self._is_merged:
            return models
        return {_ENCODER: models[_ENCODER], _MERGED: merge_decoders(models[_FIRST], models[_LATER])}

    def parts_in(self, file: str) -> tuple[str, ...]:
        return (_FIRST, _LATER) if file == _MERGED else (file,)

    def _encode(self, inputs: Tensors) -> Tensors:
        return {"last_hidden_state": self.model.get_encoder()(**inputs, return_dict=True).last_hidden_state}

    def _first(self, inputs: Tensors) -> Tensors:
        logits, cache = self._decode(inputs, inputs[_STATES])
        present = caches.flatten(cache.self_attention_cache, caches.PRESENT_NAME, _OWN)
        present |= caches.flatten(cache.cross_attention_cache, caches.PRESENT_NAME, _CROSS)
        return {"logits": logits} | {name: present[name] for name in sorted(present, key=_layer)}

    def _later(self, inputs: Tensors) -> Tensors:
        # The cache holds all that the decoder needs of the encoder's states, but it still reads their shape.
        keys = inputs[f"{caches.PAST_NAME}.0{_CROSS}.key"]
        logits, cache = self._decode(inputs, keys.new_zeros(keys.shape[0], keys.shape[-2], self._width))
        return {"logits": logits} | caches.flatten(cache.self_attention_cache, caches.PRESENT_NAME, _OWN)

    def _decode(self, inputs: Tensors, states: torch.Tensor) -> tuple[torch.Tensor, Any]:
        cache = EncoderDecoderCache(caches.build(inputs, _OWN), caches.build(inputs, _CROSS))
        result = self.model.forward(
            encoder_outputs=BaseModelOutput(last_hidden_state=states),
            decoder_input_ids=inputs["input_ids"],
            use_cache=True,
            return_dict=True,
            **({"attention_mask": inputs[_MASK]} if _MASK in inputs else {}),
            **{caches.argument(self.model): cache},
        )
        return result.logits, cache

    def sample(self, maker: Maker, sizes: Sizes) -> Tensors:
        tokens = maker.tokens(sizes[BATCH], sizes[_NEW] + sum(LATER_STEPS))
        return maker.make(self._inputs, sizes) | {"decoder_input_ids": tokens}

    def expected(self, sample: Tensors) -> Tensors:
        result = self.model(**sample, use_cache=False, return_dict=True)
        return _by_step(result.encoder_last_hidden_state, result.logits)

    def actual(self, run: Run, sample: Tensors, expected: Tensors) -> Tensors:
        tokens, states, logits = sample["decoder_input_ids"], run(_ENCODER, sample)["last_hidden_state"], []
        inputs = {_STATES: states} | ({_MASK: sample["attention_mask"]} if "attention_mask" in sample else {})
        inputs |= {name: _empty(spec, len(tokens)) for name, spec in self._past.items()}
        for start, end in steps(tokens.shape[1]):
            inputs |= {"input_ids": tokens[:, start:end], SWITCH: torch.tensor([start > 0])}
            results = run(_MERGED if self._is_merged else _LATER if start else _FIRST, inputs)
            inputs |= {
                name: past for name, past in caches.as_past(results).items() if _OWN in name or not start
            }
            logits.append(results["logits"])
        return _by_step(states, torch.cat(logits, 1))


def _empty(past: Input, rows: int) -> torch.Tensor:
    sizes = (rows if size == BATCH else 0 if isinstance(size, str) else size for size in past.shape)
    return torch.zeros(*sizes, dtype=past.dtype)


def _layer(named: Input | str) -> int:
    return int((named if isinstance(named, str) else named.name).split(".")[1])


def _by_step(states: torch.Tensor, logits: torch.Tensor) -> Tensors:
    _, prompt = next(steps(logits.shape[1]))
    return {
        "last_hidden_state": states,
        FIRST_LOGITS: logits[:, :prompt],
        LATER_LOGITS: logits[:, prompt:],
    }
