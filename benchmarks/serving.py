"""SmolLM2 in int4, from `onnxpass export` and from onnxruntime-genai's builder, both run by genai."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import onnxruntime_genai as genai

from benchmarks.common import Row, sample_text

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
OURS = "-m onnxpass export {model} -o {out} --to-functions auto --fuse --quantize int4 --target genai"
OURS += " --no-last-logits"  # As the builder's, whose logits are compared at every position.
BUILDER = "-m onnxruntime_genai.models.builder -m {model} -o {out} -p int4 -e cpu -c {cache}"
BUILDER += " --extra_options hf_token=false"
PROMPTS, NEW_TOKENS, ROUNDS, EXPORTS = (128, 1024), 32, 5, 3


def rows() -> list[Row]:
    from huggingface_hub import constants, snapshot_download

    snapshot_download(MODEL, allow_patterns=["*.json", "model.safetensors"])
    with tempfile.TemporaryDirectory() as scratch:
        folders = {tool: Path(scratch, tool) for tool in ("onnxpass", "builder")}
        runs = [
            export(tool, command, folders[tool], constants.HF_HUB_CACHE)
            for _ in range(EXPORTS)
            for tool, command in (("onnxpass", OURS), ("builder", BUILDER))
        ]
        best = [
            min((run for run in runs if run.tool == tool), key=lambda run: run.seconds) for tool in folders
        ]
        return best + race(folders)


def export(tool: str, command: str, folder: Path, cache: str) -> Row:
    shutil.rmtree(folder, ignore_errors=True)
    words = [word.format(model=MODEL, out=folder, cache=cache) for word in command.split()]
    process = subprocess.Popen([sys.executable, *words], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    assert not status, f"{tool} failed"
    size = sum(file.stat().st_size for file in folder.glob("model.onnx*"))
    seconds = usage.ru_utime + usage.ru_stime
    return Row("Export, CPU time", tool, seconds, usage.ru_maxrss / 1024, f"{size / 1e6:.1f} MB")


def load(folder: Path) -> genai.Model:
    config = genai.Config(str(folder))
    config.overlay(json.dumps({"model": {"decoder": {"session_options": {"intra_op_num_threads": 1}}}}))
    return genai.Model(config)


def start(model: genai.Model, tokens: list[int]) -> genai.Generator:
    options = genai.GeneratorParams(model)
    length = len(tokens) + NEW_TOKENS + 2
    options.set_search_options(max_length=length, min_length=length, do_sample=False)
    return genai.Generator(model, options)


def race(folders: Mapping[str, Path], rounds: int = ROUNDS) -> list[Row]:
    """The models take turns token by token, so that a busy machine slows them alike."""
    import torch
    import transformers

    models = {tool: load(folder) for tool, folder in folders.items()}
    tokens = transformers.AutoTokenizer.from_pretrained(MODEL)(sample_text()).input_ids[: max(PROMPTS)]
    found, logits, order = [], {}, np.random.default_rng(0)
    for length in PROMPTS:
        prefills, steps = ({tool: [] for tool in models} for _ in range(2))
        for _ in range(rounds):
            generators = {tool: start(model, tokens[:length]) for tool, model in models.items()}
            for tool, generator in generators.items():
                prefills[tool].append(_cpu_seconds(generator.append_tokens, tokens[:length]))
                logits[tool] = torch.tensor(generator.get_output("logits")[0])
                generator.generate_next_token()  # It only picks from the prompt's logits.
            for _ in range(NEW_TOKENS):
                for tool in order.permutation(list(generators)):
                    steps[tool].append(_cpu_seconds(generators[tool].generate_next_token))
        for tool in models:
            best, typical = min(prefills[tool]), float(np.median(steps[tool]))
            found.append(
                Row(f"Prefill of {length:,} tokens", tool, best, remark=f"{length / best:.0f} tokens/s")
            )
            found.append(
                Row(f"Decoding after {length:,}", tool, typical, remark=f"{1 / typical:.1f} tokens/s")
            )
    with torch.no_grad():
        reference = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
        expected = reference(torch.tensor([tokens])).logits[0].log_softmax(-1)
    for tool, own in logits.items():
        divergence = (expected.exp() * (expected - own.log_softmax(-1))).sum(-1).mean()
        found.append(Row("KL divergence from PyTorch", tool, 0, remark=f"{divergence:.4f}"))
    return sorted(found, key=lambda row: row.task)


def _cpu_seconds(work, *arguments) -> float:
    begin = time.process_time()
    work(*arguments)
    return time.process_time() - begin
