"""A Qwen3.5 of width 512 with random weights: our export and genai's builder in genai, and PyTorch."""

import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np
import tokenizers
import torch
import transformers

import onnxpass
from benchmarks import serving
from benchmarks.architectures import build
from benchmarks.common import Row

PROMPT, ROUNDS = 512, 5
TEXT = {
    "model_type": "qwen3_5_text",
    "vocab_size": 4096,
    "hidden_size": 512,
    "intermediate_size": 1536,
    "num_hidden_layers": 8,
    "layer_types": (["linear_attention"] * 3 + ["full_attention"]) * 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 128,
    "linear_num_key_heads": 4,
    "linear_num_value_heads": 8,
    "linear_key_head_dim": 64,
    "linear_value_head_dim": 64,
    "rope_parameters": {"rope_theta": 1e7, "mrope_section": [6, 5, 5], "mrope_interleaved": True},
}
OURS = {
    "fp32": "to-functions{auto},fuse,target{genai}",
    "int4": "to-functions{auto},fuse,quantize{int4},target{genai}",
}
BUILDER = "-m onnxruntime_genai.models.builder -e cpu --extra_options hf_token=false exclude_embeds=false"


def rows() -> list[Row]:
    with tempfile.TemporaryDirectory() as scratch:
        checkpoint = save_checkpoint(Path(scratch, "checkpoint"))
        return race(checkpoint, {**export_ours(checkpoint), **export_theirs(checkpoint)})


def save_checkpoint(folder: Path) -> Path:
    """Save the model with its vision tower, as published ones are, and a tokenizer that the builder needs."""
    build("qwen3_5", text_config=TEXT).save_pretrained(folder)
    words = tokenizers.Tokenizer(tokenizers.models.BPE({str(n): n for n in range(TEXT["vocab_size"])}, []))
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="2").save_pretrained(folder)
    return folder


def export_ours(checkpoint: Path) -> dict[str, Path]:
    folders = {f"onnxpass, {dtype}": checkpoint.with_name(f"ours_{dtype}") for dtype in OURS}
    for folder, passes in zip(folders.values(), OURS.values(), strict=True):
        onnxpass.export_pretrained(
            checkpoint, folder, task="text-generation", passes=passes, ignore="tokenizer"
        )
    return folders


def export_theirs(checkpoint: Path) -> dict[str, Path]:
    folders = {f"builder, {dtype}": checkpoint.with_name(f"theirs_{dtype}") for dtype in OURS}
    for folder, dtype in zip(folders.values(), OURS, strict=True):
        places = ["-i", checkpoint, "-o", folder, "-c", checkpoint.with_name("cache"), "-p", dtype]
        subprocess.run([sys.executable, *BUILDER.split(), *places], check=True, capture_output=True)
    return folders


@torch.no_grad()
def race(checkpoint: Path, folders: Mapping[str, Path]) -> list[Row]:
    """All take turns on one thread, so that a busy machine slows them alike."""
    torch.set_num_threads(1)
    reference = transformers.AutoModelForCausalLM.from_pretrained(checkpoint, dtype=torch.float32)
    models = {tool: serving.load(folder) for tool, folder in folders.items()}
    random = np.random.default_rng(0)
    tokens = random.integers(20, TEXT["vocab_size"], PROMPT).tolist()
    prompts = {tool: [] for tool in ("PyTorch, fp32", *models)}
    steps = {tool: [] for tool in models}
    errors = {}
    for _ in range(ROUNDS):
        result = _timed(prompts["PyTorch, fp32"], reference, torch.tensor([tokens]), logits_to_keep=1)
        expected = result.logits[0, -1].numpy()
        generators = {tool: serving.start(model, tokens) for tool, model in models.items()}
        for tool, generator in generators.items():
            _timed(prompts[tool], generator.append_tokens, tokens)
            errors[tool] = (generator.get_output("logits")[0, -1] - expected).std() / expected.std()
            generator.generate_next_token()  # It only picks from the prompt's logits.
        for _ in range(serving.NEW_TOKENS):
            for tool in random.permutation(list(generators)):
                _timed(steps[tool], generators[tool].generate_next_token)
    found = []
    for tool, times in prompts.items():
        error = f"; logits off by {errors[tool]:.0e} of their spread" if tool in errors else ""
        remark = f"{PROMPT / min(times):.0f} tokens/s{error}"
        found.append(Row(f"Hybrid, prompt of {PROMPT}", tool, min(times), remark=remark))
    for tool, times in steps.items():
        typical = float(np.median(times))
        found.append(Row("Hybrid, decoding", tool, typical, remark=f"{1 / typical:.1f} tokens/s"))
    return found


def _timed(times: list[float], work: Callable, *arguments, **options):
    """Return the work's result, and append its CPU time."""
    begin = time.process_time()
    result = work(*arguments, **options)
    times.append(time.process_time() - begin)
    return result
