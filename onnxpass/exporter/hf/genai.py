"""`genai_config.json`, with which onnxruntime-genai drives a causal model."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import onnx_ir as ir

from onnxpass.analysis.flow import Flow
from onnxpass.analysis.shapes.facts import known
from onnxpass.errors import InputError
from onnxpass.exporter.hf.inputs import BATCH
from onnxpass.exporter.hf.loading import Source
from onnxpass.pipeline.runner import Pipeline
from onnxpass.rewrite.builder import Builder
from onnxpass.rewrite.editing import successor_of
from onnxpass.rewrite.names import Names

# genai gives several new tokens after a past only to a batch of one, and never pads on the left.
VERIFIED_SIZES = {BATCH: 1}
_LENGTH_WITHOUT_A_LIMIT = 4096


def is_wanted(pipeline: Pipeline, source: Source) -> bool:
    is_target = pipeline.declared_goal().target == "genai"
    if is_target and source.task.name != "text-generation":
        raise InputError(
            f"genai runs causal language models, not {source.task.name}; use --target onnxruntime"
        )
    return is_target


def config_file(
    source: Source, models: Mapping[str, ir.Model], output: Path, notes: list[str]
) -> dict[Path, bytes]:
    ((name, model),) = models.items()
    config, generation = source.model.config.get_text_config(), source.model.generation_config
    inputs = {value.name or "": value for value in model.graph.inputs}
    layers = sum(port.endswith(".key") for port in inputs)
    if not layers:
        raise InputError("genai needs a model with a cache of keys and values; use --target onnxruntime")
    heads, head_size = _even_out_cache(model, notes)
    shares_buffer = _shares_buffer(model)
    if not shares_buffer:
        notes.append(
            "the cache is not GroupQueryAttention's alone, so genai copies all of it at each step, "
            "and decoding slows down as the text grows; a sliding window then counts a batch's padding too"
        )

    def token(kind: str) -> Any:
        found = (getattr(owner, f"{kind}_token_id", None) for owner in (generation, config))
        return next((ids for ids in found if ids is not None), None)

    ends = token("eos")
    ends = [ends] if isinstance(ends, int) else list(ends or ())
    length = getattr(config, "max_position_embeddings", None) or _LENGTH_WITHOUT_A_LIMIT
    sampling = ("do_sample", "temperature", "top_k", "top_p", "repetition_penalty")
    settings = {
        "model": {
            "type": "decoder",
            "context_length": length,
            "vocab_size": (model.graph.outputs[0].shape or [config.vocab_size])[-1],
            "eos_token_id": ends,
            "pad_token_id": next((ids for ids in (token("pad"), *ends) if ids is not None), 0),
            **({} if token("bos") is None else {"bos_token_id": token("bos")}),
            "decoder": {
                "filename": f"{name}.onnx",
                "head_size": head_size,
                "num_hidden_layers": layers,
                "num_key_value_heads": heads,
                "inputs": {
                    port: port for port in ("input_ids", "attention_mask", "position_ids") if port in inputs
                },
            },
        },
        "search": {
            "max_length": length,
            "past_present_share_buffer": shares_buffer,
            **{key: value for key in sampling if (value := getattr(generation, key, None)) is not None},
        },
    }
    return {output / "genai_config.json": json.dumps(settings, indent=2).encode() + b"\n"}


def _cache_ports(model: ir.Model) -> list[list[ir.Value]]:
    sides = (model.graph.inputs, model.graph.outputs)
    return [[value for value in ports if (value.name or "").endswith((".key", ".value"))] for ports in sides]


def _even_out_cache(model: ir.Model, notes: list[str]) -> tuple[int, int]:
    """genai has one number of heads, and one size, for all keys and values. Pad those that have less."""
    graph, build, (past, present) = model.graph, Builder(Names.of_values(model)), _cache_ports(model)
    layouts = [(int(str(known(v.shape)[1])), int(str(known(v.shape)[3]))) for v in past]
    heads, size = map(max, zip(*layouts, strict=True))
    for given, made, own in zip(past, present, layouts, strict=True):
        if own != (heads, size):
            uses, place = given.uses(), graph.outputs.index(made)
            bounds = map(build.into(graph[0].prepend).constant, ([0, 0], own, [1, 3]))
            cut = build.op("Slice", given, *bounds)
            for reader, index in uses:
                reader.replace_input_with(index, cut)
            graph.outputs[place] = padded = successor_of(made)
            made.name = build.fresh_name(f"{made.name}_unpadded")
            pads = build.into(graph.append).constant([0] * 5 + [heads - own[0], 0, size - own[1]])
            build.op("Pad", made, pads, outputs=[padded])
            for port in (given, padded):
                port.shape = ir.Shape([known(port.shape)[0], heads, known(port.shape)[2], size])
    if len(set(layouts)) > 1:
        notes.append(f"the cache is padded to {heads} heads of {size}, since genai takes one shape for all")
    return heads, size


def _shares_buffer(model: ir.Model) -> bool:
    """Whether nothing but GroupQueryAttention touches the cache."""
    flow, (past, present) = Flow(model), _cache_ports(model)
    readers = (node for value in past for node, _ in flow.readers(value))
    makers = [origin for value in present for origin in flow.origins(value)]
    nodes = (
        *readers,
        *(value.producer() for value in makers),
        *(n for v in makers for n, _ in flow.readers(v)),
    )
    return all(node is not None and node.op_type == "GroupQueryAttention" for node in nodes)
