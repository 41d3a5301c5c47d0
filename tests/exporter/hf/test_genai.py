"""onnxruntime-genai generates from `--target genai` the tokens that transformers does."""

import json

import numpy as np
import pytest
import torch

import onnxpass
from benchmarks.architectures import build

genai = pytest.importorskip("onnxruntime_genai")

PROMPTS = [[3, 17, 40, 41, 9, 77, 5, 100, 61], [3, 90, 12, 30]]
NEW, PAD = 8, 1
WIDE = {"head_dim": 16, "hidden_size": 64}


def generated(folder, prompts):
    model, longest = genai.Model(str(folder)), max(map(len, prompts))
    options = genai.GeneratorParams(model)
    options.set_search_options(max_length=longest + NEW, batch_size=len(prompts), do_sample=False)
    generator = genai.Generator(model, options)
    generator.append_tokens(np.int32([row + [PAD] * (longest - len(row)) for row in prompts]))
    while not generator.is_done():
        generator.generate_next_token()
    return [generator.get_sequence(row)[longest:].tolist() for row in range(len(prompts))]


def expected(model, prompt):
    return model.generate(torch.tensor([prompt]), max_new_tokens=NEW, do_sample=False)[
        0, len(prompt) :
    ].tolist()


def assert_same_tokens(model, folder):
    wanted = [expected(model, prompt) for prompt in PROMPTS]
    for prompts in (PROMPTS[:1], PROMPTS):
        for got, tokens in zip(generated(folder, prompts), wanted, strict=False):
            is_ended = len(tokens) < NEW  # genai may leave the end token out.
            assert got[: len(tokens) - is_ended] == tokens[: len(tokens) - is_ended]


def export(model, folder, **options):
    exported = onnxpass.export_pretrained(
        model, folder, passes="to-functions{auto},fuse,target{genai}", **options
    )
    report = next(step.report for step in exported.parts[0].passes if step.name == "fuse")
    return exported, report, json.loads((folder / "genai_config.json").read_text())


@pytest.mark.parametrize(("model_type", "settings"), [("qwen2", WIDE), ("gemma2", WIDE), ("gpt2", {})])
def test_the_tokens_are_those_of_generate(tmp_path, model_type, settings):
    model = build(model_type, **settings)
    _, report, config = export(model, tmp_path, verify=True)
    assert config["search"]["past_present_share_buffer"]
    assert report.fused["packed-projections"]
    assert_same_tokens(model, tmp_path)


def test_a_model_that_does_not_fit_still_generates_and_stops_at_any_end_token(tmp_path):
    model = build("llama", head_dim=12)
    free = expected(model, PROMPTS[0])
    model.generation_config.eos_token_id = [2, free[3]]
    exported, report, config = export(model, tmp_path)
    assert not config["search"]["past_present_share_buffer"]
    assert "multiple of 8" in report.notes[0]
    assert "copies" in exported.notes[-1]
    assert len(generated(tmp_path, PROMPTS[:1])[0]) <= 4
    assert_same_tokens(model, tmp_path)


def test_only_causal_models_are_for_genai(tmp_path):
    with pytest.raises(onnxpass.InputError, match="use --target onnxruntime"):
        export(build("bert"), tmp_path)


def test_a_quantized_model_is_verified_as_genai_feeds_it(tmp_path):
    passes = "to-functions{auto},fuse,quantize{int8},target{genai}"
    exported = onnxpass.export_pretrained(build("llama", **WIDE), tmp_path, passes=passes, verify=True)
    assert exported.verification.outputs[0].relative_error > 0
    assert len(generated(tmp_path, PROMPTS[:1])[0]) > 0


def test_keys_and_values_of_different_sizes_are_padded(tmp_path):
    model = build("deepseek_v3", num_hidden_layers=1)
    exported = onnxpass.export_pretrained(model, tmp_path, passes="target{genai}")
    assert "padded to" in " ".join(exported.notes)
    assert_same_tokens(model, tmp_path)
