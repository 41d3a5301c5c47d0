"""Mixtures of experts: their speed in each form beside a dense model's, and the memory of a large export.

python -m benchmarks.experts [speed] [8GiB]

The seconds are CPU time. The large checkpoint holds random numbers, and needs 11 GiB of disk with its export.
"""

import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnxruntime

import onnxpass
from benchmarks.common import Row, table
from benchmarks.large_export import timed_export, write_checkpoint

_HEAD = 64
_REPEATS = {1: 200, 64: 9}
_INT4 = "quantize{int4},target{onnxruntime}"


class Sizes(NamedTuple):
    """A Qwen3. Without experts, `inner` is the width of its one feed-forward layer."""

    layers: int
    width: int
    inner: int
    vocabulary: int
    experts: int = 0
    chosen: int = 0


SMALL = Sizes(layers=4, width=512, inner=512, vocabulary=1024, experts=32, chosen=4)
# Six layers of about the shape of Qwen3-30B-A3B's.
LARGE = Sizes(layers=6, width=2048, inner=768, vocabulary=151936, experts=128, chosen=8)


def write_qwen(folder: Path, sizes: Sizes) -> Path:
    layers, width, inner, vocabulary, experts, chosen = sizes
    keys = width // 4
    layer = {f"self_attn.{n}_proj": (keys if n in "kv" else width, width) for n in "qkvo"}
    layer |= {"self_attn.q_norm": (_HEAD,), "self_attn.k_norm": (_HEAD,)}
    layer |= {"input_layernorm": (width,), "post_attention_layernorm": (width,)}
    layer |= {"mlp.gate": (experts, width)} if experts else {}
    for name in [f"mlp.experts.{expert}" for expert in range(experts)] or ["mlp"]:
        layer |= dict.fromkeys((f"{name}.gate_proj", f"{name}.up_proj"), (inner, width))
        layer[f"{name}.down_proj"] = width, inner
    shards = [{f"model.layers.{i}.{name}": shape for name, shape in layer.items()} for i in range(layers)]
    ends = {"model.embed_tokens": (vocabulary, width), "model.norm": (width,), "lm_head": (vocabulary, width)}
    config = {
        "model_type": "qwen3_moe" if experts else "qwen3",
        "architectures": ["Qwen3MoeForCausalLM" if experts else "Qwen3ForCausalLM"],
        "dtype": "bfloat16",
        "num_hidden_layers": layers,
        "hidden_size": width,
        "head_dim": _HEAD,
        "num_attention_heads": width // _HEAD,
        "num_key_value_heads": keys // _HEAD,
        "vocab_size": vocabulary,
        "moe_intermediate_size" if experts else "intermediate_size": inner,
        "num_experts": experts,
        "num_experts_per_tok": chosen,
    }
    return write_checkpoint(folder, [*shards, ends], config)


def _sessions(folder: Path) -> Iterator[tuple[str, str, onnxruntime.InferenceSession]]:
    """Yield each type of weights and each form, with its session. A type's first form is its yardstick."""
    mixture = write_qwen(folder / "mixture", SMALL)
    dense = write_qwen(folder / "dense", SMALL._replace(inner=SMALL.inner * SMALL.chosen, experts=0))
    for name, checkpoint in (("one", dense), ("routed", mixture), ("all", mixture)):
        passes = "to-functions{auto},fuse"
        onnxpass.export_pretrained(checkpoint, folder / name, passes=passes, dense_experts=name == "all")
    forms = [
        ("float32", "a dense model of the active width", "one", "target{onnxruntime}"),
        ("float32", "standard ops", "routed", "target{onnxruntime}"),
        ("float32", "MoE", "routed", "target{onnxruntime,moe=true}"),
        ("float32", "--dense-experts", "all", "target{onnxruntime}"),
        ("int4", "a dense model of the active width", "one", _INT4),
        ("int4", "QMoE", "routed", _INT4),
        ("int4", "MatMulNBits for each expert", "routed", "quantize{int4},target{onnxruntime,version=1.31}"),
    ]
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    for number, (weights, form, name, passes) in enumerate(forms):
        model = onnxpass.load(folder / name / "model.onnx")
        onnxpass.Pipeline(passes)(model)
        onnxpass.save(model, path := folder / f"{number}.onnx", external_data=True)
        yield weights, form, onnxruntime.InferenceSession(path, options)


def _seconds(session: onnxruntime.InferenceSession, ids: np.ndarray) -> float:
    feeds = {"input_ids": ids, "attention_mask": np.ones_like(ids), "position_ids": np.arange(ids.size)[None]}
    for port in session.get_inputs()[len(feeds) :]:
        feeds[port.name] = np.zeros((1, port.shape[1], 0, _HEAD), np.float32)
    start = time.process_time()
    session.run(None, feeds)
    return time.process_time() - start


def _speeds(folder: Path) -> Iterator[Row]:
    """The forms take turns on the same random tokens, so that a busy machine slows them alike."""
    forms = list(_sessions(folder))
    random = np.random.default_rng(0)
    for tokens, repeats in _REPEATS.items():
        prompts = random.integers(SMALL.vocabulary, size=(repeats, 1, tokens))
        times = np.median([[_seconds(session, ids) for *_, session in forms] for ids in prompts], 0)
        yardsticks: dict[str, float] = {}
        for (weights, form, _), seconds in zip(forms, times, strict=True):
            remark = f"{1000 * seconds:.2f} ms, {seconds / yardsticks.setdefault(weights, seconds):.2f}x"
            yield Row(f"4 of 32 experts, {weights}, steps of {tokens}", form, seconds, remark=remark)


def _large_exports(folder: Path) -> Iterator[Row]:
    checkpoint = write_qwen(folder / "large", LARGE)
    for flags in ((), ("--fuse", "--target", "genai")):
        yield timed_export(
            "a mixture", checkpoint, folder / "out", "--to-functions", "auto", *flags, "--quantize", "int4"
        )


def rows(groups: Sequence[str] = ("speed", "8GiB")) -> list[Row]:
    measurements = {"speed": _speeds, "8GiB": _large_exports}
    with tempfile.TemporaryDirectory() as folder:
        return [row for group in groups for row in measurements[group](Path(folder))]


if __name__ == "__main__":
    print(table(rows(sys.argv[1:]) if sys.argv[1:] else rows()))
