"""onnxruntime-genai as a target, and the `genai_config.json` that an export writes for it."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import onnx_ir as ir

from onnxpass.errors import InputError
from onnxpass.framework.export_folder import ExportFolder, Pretrained, as_json
from onnxpass.targets.genai import settings
from onnxpass.targets.genai.decoder import DecoderGraph
from onnxpass.targets.genai.tokenizer import complete_tokenizer
from onnxpass.targets.onnxruntime import OnnxRuntime


class GenaiFolder(ExportFolder):
    """Refuses settings that genai lacks before the model is captured, and writes its config afterwards."""

    uniform_cache = True
    last_logits = True
    # genai gives several new tokens after a past only to a batch of one, and never pads on the left.
    verified_sizes = {"batch_size": 1}  # noqa: RUF012

    def __init__(self, source: Pretrained) -> None:
        super().__init__(source)
        if not (source.task == "text-generation" and source.generates):
            raise InputError(
                f"genai runs causal language models, not {source.task}; use --target onnxruntime"
            )
        self._search = settings.search_settings(source)
        self._files, self._tokenizer_end = complete_tokenizer(source)

    def finish(self, name: str, model: ir.Model, ports: Mapping[str, ir.Value]) -> Iterator[str]:
        decoder = DecoderGraph(model, ports)
        decoder.require_dynamic_lengths()
        if decoder.is_recurrent and self._search["num_beams"] > 1:
            problem = "genai's beam search does not reorder a recurrent state"
            self.source.refuse(["num_beams"], problem, "use --target onnxruntime")
            self._search |= {"num_beams": 1, "num_return_sequences": 1}
        context = settings.context_of(self.source, can_refill=not decoder.is_recurrent)
        yield from context.notes
        shares_buffer = decoder.shares_buffer()
        if not decoder.survives_padding_gaps(self.source):
            decoder.reject_padding_gaps()
            yield "the model would count padding, so a batch of prompts of different lengths is an error"
        tokens = settings.special_tokens(self.source, decoder.vocabulary_size, self._tokenizer_end)
        if not tokens["eos_token_id"]:
            yield f"the model has no end token, so genai stops at its pad token, {tokens['pad_token_id']}"
        if decoder.has_cache and not shares_buffer:
            yield (
                "the cache is not GroupQueryAttention's alone, so genai copies all of it at each step, "
                "and decoding slows down as the text grows"
            )
        config = {
            "model": {
                "type": decoder.model_type or context.model_type,
                "context_length": context.length,
                "vocab_size": decoder.vocabulary_size,
                **tokens,
                "decoder": {"filename": f"{name}.onnx", **decoder.settings()},
            },
            "search": {
                "max_length": settings.max_length(self.source, context),
                "past_present_share_buffer": shares_buffer,
                **self._search,
            },
        }
        self._files["genai_config.json"] = as_json(config)

    def side_files(self, saved: Mapping[str, Sequence[Path]]) -> Mapping[str, bytes]:
        return {**self.source.files, **self._files}


class Genai(OnnxRuntime):
    """The target `genai`. Its version is that of the onnxruntime under it."""

    folder = GenaiFolder
    extra_fusions = ("grouped-query-attention", *OnnxRuntime.extra_fusions)
    shares_cache = True
