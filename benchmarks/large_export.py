"""`onnxpass export` as a whole command, on deep and on large Llama checkpoints. The seconds are CPU time.

python -m benchmarks.large_export [depth] [8B] [70B]

The 8B checkpoint holds random numbers, and needs 31 GiB of disk with its export. The 70B one is made of
sparse files, which hold zeros and take no room.
"""

import functools
import json
import math
import shutil
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import ml_dtypes
import numpy as np

from benchmarks.common import Row, table
from benchmarks.large_model import ONNXPASS, usage_of
from onnxpass.units import format_size

# Layers, width, the feed-forward's width, heads, heads of keys, vocabulary.
SHAPES = {
    "2 layers": (2, 64, 128, 4, 2, 256),
    "64 layers": (64, 64, 128, 4, 2, 256),
    "8B": (32, 4096, 14336, 32, 8, 128256),
    "70B": (80, 8192, 28672, 64, 8, 128256),
}
_FUNCTIONS = ("--to-functions", "auto")
_PATTERN = 1 << 22


def write_llama(folder: Path, shapes: Sequence[int], *, sparse: bool = False) -> Path:
    """A bfloat16 checkpoint, with a shard for each layer and one for the rest."""
    layers, width, inner, heads, key_heads, vocabulary = shapes
    keys = width // heads * key_heads
    layer = {
        f"self_attn.{n}_proj": (rows, width)
        for n, rows in zip("qkvo", (width, keys, keys, width), strict=True)
    }
    layer |= {"mlp.gate_proj": (inner, width), "mlp.up_proj": (inner, width), "mlp.down_proj": (width, inner)}
    layer |= {"input_layernorm": (width,), "post_attention_layernorm": (width,)}
    shards = [{f"model.layers.{i}.{name}": shape for name, shape in layer.items()} for i in range(layers)]
    shards += [
        {"model.embed_tokens": (vocabulary, width), "model.norm": (width,), "lm_head": (vocabulary, width)}
    ]
    sizes = (
        "num_hidden_layers hidden_size intermediate_size num_attention_heads num_key_value_heads vocab_size"
    )
    config = {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "dtype": "bfloat16"}
    config |= zip(sizes.split(), shapes, strict=True)
    return write_checkpoint(folder, shards, config, sparse=sparse)


def write_checkpoint(
    folder: Path,
    shards: Sequence[dict[str, tuple[int, ...]]],
    config: dict[str, object],
    *,
    sparse: bool = False,
) -> Path:
    """Write the config, and for each shard a bfloat16 weight of each module."""
    folder.mkdir(parents=True, exist_ok=True)
    places, random = {}, np.random.default_rng(0)
    for index, shard in enumerate(shards, 1):
        name = f"model-{index:05}-of-{len(shards):05}.safetensors"
        _write_shard(folder / name, shard, None if sparse else random)
        places |= {f"{module}.weight": name for module in shard}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": places}))
    (folder / "config.json").write_text(json.dumps(config))
    return folder


@functools.cache
def _pattern(depth: int, is_vector: bool) -> np.ndarray:
    numbers = np.random.default_rng(depth).standard_normal(_PATTERN + 1, np.float32) / np.float32(depth**0.5)
    return (numbers + is_vector).astype(ml_dtypes.bfloat16).view(np.uint16)


def _write_shard(path: Path, shapes: dict[str, tuple[int, ...]], random: np.random.Generator | None) -> None:
    header, size = {}, 0
    for module, shape in shapes.items():
        ends = [size, size := size + 2 * math.prod(shape)]
        header[f"{module}.weight"] = {"dtype": "BF16", "shape": shape, "data_offsets": ends}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        end = file.tell() + size
        for shape in shapes.values() if random else ():
            count = math.prod(shape)
            pattern = np.roll(_pattern(shape[-1], len(shape) == 1), random.integers(_PATTERN))
            for start in range(0, count, len(pattern)):
                file.write(pattern[: count - start].data)
        file.truncate(end)


def timed_export(task: str, checkpoint: Path, output: Path, *flags: str) -> Row:
    before = _size_of(output)
    usage = usage_of((*ONNXPASS, "export", checkpoint, "-o", output, *flags))
    remark = f"{format_size(_size_of(checkpoint) if output != checkpoint else before)} in, "
    remark += f"{format_size(_size_of(output) - before)} out"
    if output != checkpoint:
        shutil.rmtree(output)
    return Row(f"export {task}", " ".join(("onnxpass", *flags)), usage.cpu_seconds, usage.peak_mib, remark)


def _size_of(folder: Path) -> int:
    return sum(file.stat().st_size for file in folder.glob("*"))


def _rows(folder: Path, groups: Sequence[str]) -> Iterator[Row]:
    def llama(name: str) -> Path:
        return write_llama(folder / name, SHAPES[name], sparse=name == "70B")

    output = folder / "out"
    if "depth" in groups:
        yield from (timed_export(name, llama(name), output) for name in ("2 layers", "64 layers"))
    if "70B" in groups:
        for name in ("2 layers", "70B"):
            yield timed_export(name, llama(name), folder / name, "--dtype", "bfloat16", "--share-data")
    if "8B" in groups:
        checkpoint = llama("8B")
        for flags in (("--dtype", "float16"), ("--quantize", "int4")):
            yield timed_export("8B", checkpoint, output, *_FUNCTIONS, *flags)


def rows(groups: Sequence[str] = ("depth", "70B", "8B")) -> list[Row]:
    with tempfile.TemporaryDirectory() as folder:
        return list(_rows(Path(folder), groups))


if __name__ == "__main__":
    print(table(rows(sys.argv[1:]) if sys.argv[1:] else rows()))
