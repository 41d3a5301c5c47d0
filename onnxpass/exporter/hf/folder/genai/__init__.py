"""A folder from which onnxruntime-genai generates what transformers' `generate` does."""

import json
from collections.abc import Mapping
from pathlib import Path

import onnx_ir as ir

from onnxpass.errors import InputError
from onnxpass.exporter.hf.capture.inputs import BATCH
from onnxpass.exporter.hf.capture.parts import Plan
from onnxpass.exporter.hf.capture.plans.causal import Causal
from onnxpass.exporter.hf.folder.genai import graph, settings
from onnxpass.exporter.hf.folder.genai.tokenizer import complete_tokenizer
from onnxpass.exporter.hf.loading.source import Source
from onnxpass.pipeline.runner import Pipeline

# genai gives several new tokens after a past only to a batch of one, and never pads on the left.
VERIFIED_SIZES = {BATCH: 1}


def is_wanted(pipeline: Pipeline, source: Source) -> bool:
    is_target = pipeline.declared_goal().target == "genai"
    if is_target and not (source.task.name == "text-generation" and source.model.can_generate()):
        raise InputError(
            f"genai runs causal language models, not {source.task.name}; use --target onnxruntime"
        )
    return is_target


class Folder:
    """What an export for genai adds. Settings that genai lacks are refused before the model is captured.

    Attributes:
        files: The side files, by their place in `output`. `finish` adds `genai_config.json`.
    """

    def __init__(self, source: Source, output: Path, side_files: Mapping[Path, bytes]) -> None:
        self._source, self._output = source, output
        self._search = settings.search(source)
        added, self._tokenizer_end = complete_tokenizer(source, output, side_files)
        self.files = {**side_files, **added}

    def plan(self) -> Plan:
        return Causal(self._source, uniform_cache=True)

    def finish(self, name: str, model: ir.Model, renamed: Mapping[str, str] | None) -> list[str]:
        """Add the last checks to the graph, write its config, and return notes for the user.

        Args:
            renamed: For each of the plan's inputs and outputs that the passes left, its name now.
                None if no pass changed any.
        """
        ports, config = graph.Ports(model, renamed), self._source.model.config.get_text_config()
        graph.require_dynamic_lengths(ports)
        context = settings.context_of(config)
        shares_buffer = graph.shares_buffer(model, ports)
        tokens = settings.tokens(self._source, ports.vocabulary_size, self._tokenizer_end)
        notes = [*context.notes, *graph.reject_padding_gaps(model, ports, self._source.model)]
        if not tokens["eos_token_id"]:
            notes.append(
                f"the model has no end token, so genai stops at its pad token, {tokens['pad_token_id']}"
            )
        if not shares_buffer:
            notes.append(
                "the cache is not GroupQueryAttention's alone, so genai copies all of it at each step, "
                "and decoding slows down as the text grows"
            )
        content = {
            "model": {
                "type": context.model_type,
                "context_length": context.length,
                "vocab_size": ports.vocabulary_size,
                **tokens,
                "decoder": {"filename": f"{name}.onnx", **ports.decoder_settings()},
            },
            "search": {
                "max_length": settings.max_length(self._source, context),
                "past_present_share_buffer": shares_buffer,
                **self._search,
            },
        }
        self.files[self._output / "genai_config.json"] = json.dumps(content, indent=2).encode() + b"\n"
        return notes
