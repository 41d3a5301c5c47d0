"""`onnxpass export` of an adapter and of quantized checkpoints of a 1B Llama. The seconds are CPU time.

python -m benchmarks.checkpoints [adapter] [gptq] [awq]

The weights are random. The adapter's peer is peft, which only merges and saves, so an export would follow.
"""

import json
import shutil
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from safetensors import safe_open
from safetensors.numpy import save_file

from benchmarks.common import Row, table
from benchmarks.large_export import timed_export, write_llama
from benchmarks.large_model import usage_of

_SHAPES = (16, 2048, 8192, 32, 8, 32000)
_RANK, _GROUP = 16, 128
_FLAGS = ("--to-functions", "auto", "--external-data")
_MERGE = """import sys, peft
model = peft.AutoPeftModelForCausalLM.from_pretrained(sys.argv[1], dtype="bfloat16")
model.merge_and_unload().save_pretrained(sys.argv[2])"""


def _projections(shard: Path) -> dict[str, list[int]]:
    with safe_open(shard, "np") as file:
        names = (name for name in file.keys() if "_proj" in name)  # noqa: SIM118  It is no dict.
        return {name.removesuffix(".weight"): file.get_slice(name).get_shape() for name in names}


def _write_adapter(folder: Path, base: Path) -> Path:
    random = np.random.default_rng(0)
    tensors = {}
    for shard in sorted(base.glob("*.safetensors")):
        for path, (outputs, inputs) in _projections(shard).items():
            for side, shape in (("A", (_RANK, inputs)), ("B", (outputs, _RANK))):
                factor = random.standard_normal(shape, np.float32) / 100
                tensors[f"base_model.model.{path}.lora_{side}.weight"] = factor
    folder.mkdir()
    save_file(tensors, folder / "adapter_model.safetensors")
    settings = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "r": _RANK, "target_modules": ".*_proj"}
    (folder / "adapter_config.json").write_text(json.dumps(settings | {"base_model_name_or_path": str(base)}))
    return folder


def _write_quantized(folder: Path, base: Path, method: str) -> Path:
    """The base's other weights, and a shard of random 4-bit projections. GPTQ's have act-order."""
    random = np.random.default_rng(0)

    def words(*shape: int) -> np.ndarray:
        return random.integers(-(1 << 31), 1 << 31, shape, np.int32)

    folder.mkdir()
    for shard in sorted(base.glob("*.safetensors")):
        projections = _projections(shard)
        if not projections:
            shutil.copy(shard, folder)
            continue
        norms = ("input_layernorm", "post_attention_layernorm")
        layer = next(iter(projections)).rsplit(".", 2)[0]
        tensors = {f"{layer}.{norm}.weight": np.ones(_SHAPES[1], np.float16) for norm in norms}
        for path, (n, k) in projections.items():
            parts = {"qzeros": words(k // _GROUP, n // 8), "scales": np.full((k // _GROUP, n), 4e-3, "f2")}
            parts["qweight"] = words(k // 8, n) if method == "gptq" else words(k, n // 8)
            if method == "gptq":
                parts["g_idx"] = np.random.default_rng(k).permutation(k).astype(np.int32) // _GROUP
            tensors |= {f"{path}.{name}": part for name, part in parts.items()}
        save_file(tensors, folder / shard.name)
    shutil.copy(base / "model.safetensors.index.json", folder)
    settings = {"quantization_config": {"quant_method": method, "bits": 4, "group_size": _GROUP}}
    (folder / "config.json").write_text(json.dumps(json.loads((base / "config.json").read_text()) | settings))
    return folder


def _rows(folder: Path, groups: Sequence[str]) -> Iterator[Row]:
    base = write_llama(folder / "base", _SHAPES)
    output = folder / "out"
    if "adapter" in groups:
        adapter = _write_adapter(folder / "adapter", base)
        yield timed_export("1B with a LoRA", adapter, output, *_FLAGS, "--dtype", "bfloat16")
        usage = usage_of((sys.executable, "-c", _MERGE, adapter, folder / "merged"))
        yield Row("merge that LoRA", "peft", usage.cpu_seconds, usage.peak_mib)
        shutil.rmtree(folder / "merged")
    for method in (name for name in ("gptq", "awq") if name in groups):
        checkpoint = _write_quantized(folder / method, base, method)
        flags = ("--fuse", "--target", "onnxruntime") if method == "awq" else ()
        yield timed_export(f"1B {method}", checkpoint, output, *_FLAGS, *flags)


def rows(groups: Sequence[str] = ("adapter", "gptq", "awq")) -> list[Row]:
    with tempfile.TemporaryDirectory() as folder:
        return list(_rows(Path(folder), groups))


if __name__ == "__main__":
    print(table(rows(sys.argv[1:]) if sys.argv[1:] else rows()))
