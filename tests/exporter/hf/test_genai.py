"""onnxruntime-genai generates from `--target genai` the tokens that transformers does."""

import copy
import json
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import tokenizers
import torch
import transformers

import onnxpass
from benchmarks.architectures import build
from onnxpass.exporter.hf.folder import description
from onnxpass.exporter.hf.loading.source import load
from onnxpass.targets.genai import settings
from tests.support import needs

genai = pytest.importorskip("onnxruntime_genai")

PROMPTS = [[3, 17, 40, 41, 9, 77, 5, 100, 61], [3, 90, 12, 30]]
NEW, PAD = 8, 1
WIDE = {"head_dim": 16, "hidden_size": 64}


def generated(folder, prompts, **search):
    model, longest = genai.Model(str(folder)), max(map(len, prompts))
    options = genai.GeneratorParams(model)
    options.set_search_options(max_length=longest + NEW, batch_size=len(prompts), **search)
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


@pytest.mark.parametrize(("model_type", "sizes"), [("qwen2", WIDE), ("gemma2", WIDE), ("gpt2", {})])
def test_the_tokens_are_those_of_generate(tmp_path, model_type, sizes):
    model = build(model_type, **sizes)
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
    assert onnxpass.export_pretrained(model, tmp_path, passes="target{genai}", verify=True).verification
    assert_same_tokens(model, tmp_path)


@pytest.mark.parametrize(("model_type", "sizes"), [("mistral", {"head_dim": 12}), ("mpt", {})])
def test_a_model_that_counts_padding_fails_on_a_padded_batch(tmp_path, model_type, sizes):
    model = build(model_type, **sizes)
    model.generation_config.update(pad_token_id=PAD, eos_token_id=2, use_cache=True)
    export(model, tmp_path, verify=True)
    assert generated(tmp_path, PROMPTS[:1]) == [expected(model, PROMPTS[0])]
    with pytest.raises(RuntimeError, match="equally long"):
        generated(tmp_path, PROMPTS)


def test_a_window_takes_a_padded_batch_also_with_a_cache_that_is_cast(tmp_path):
    passes = "fuse,convert-precision{float16},target{genai}"
    onnxpass.export_pretrained(build("mistral", **WIDE, num_hidden_layers=1), tmp_path, passes=passes)
    assert generated(tmp_path, PROMPTS)[1] == generated(tmp_path, PROMPTS[1:])[0]


@pytest.fixture(scope="module")
def renamed(tmp_path_factory):
    """A folder whose graph has other names for all that genai feeds and reads."""
    model, folder = build("llama", **WIDE, num_hidden_layers=1), tmp_path_factory.mktemp("renamed")
    names = {"input_ids": "ids", "attention_mask": "mask", "position_ids": "at", "logits": "scores"}
    names |= {"past_key_values.0.key": "k0_in", "present.0.value": "v0_out"}
    passes = ["fuse", onnxpass.passes.Rename(names), "optimize,target{genai}"]
    onnxpass.export_pretrained(model, folder, passes=passes, verify=True)
    return model, folder


def test_genai_is_told_the_new_names(renamed):
    assert_same_tokens(*renamed)


@pytest.mark.parametrize(
    ("mask", "positions", "complaint"),
    [
        ([0, 1, 1], [0, 0, 1], "may only pad a prompt, on the right"),
        ([1, 0, 1], [0, 0, 1], "may only pad a prompt, on the right"),
        ([1, 1, 1, 1, 0], [2, 3, 0], "may only pad a prompt, on the right"),
        ([0, 1, 1, 1, 1], [1, 2, 3], "may only pad a prompt, on the right"),
        ([1, 1, 1], [0, 1, 1], "must count each row's tokens"),
        ([1, 1, 1], [2, 1, 0], "must count each row's tokens"),
    ],
)
def test_the_graph_fails_on_what_genai_never_gives(renamed, mask, positions, complaint):
    session = onnxruntime.InferenceSession(renamed[1] / "model.onnx")
    past = np.zeros((1, 2, len(mask) - 3, 16), np.float32)
    feeds = {"ids": np.int64([[5, 6, 7]]), "mask": np.int64([mask]), "at": np.int64([positions])}
    with pytest.raises(Exception, match=complaint):
        session.run(None, {value.name: feeds.get(value.name, past) for value in session.get_inputs()})


@pytest.mark.parametrize(
    ("step", "complaint"),
    [
        ("keep-outputs{logits}", "genai needs the whole cache"),
        ("set-dims{sequence_length=4}", "fixed it at 4"),
    ],
)
def test_what_genai_needs_of_the_interface_cannot_be_taken_away(tmp_path, step, complaint):
    with pytest.raises(onnxpass.InputError, match=complaint):
        onnxpass.export_pretrained(build("gpt2", n_layer=1), tmp_path, passes=f"{step},target{{genai}}")
    assert not list(tmp_path.iterdir())


def test_the_text_ends_at_the_generation_configs_length(tmp_path):
    model = build("gpt2", n_layer=1)
    model.generation_config.update(max_length=len(PROMPTS[0]) + 3)
    export(model, tmp_path)
    loaded = genai.Model(str(tmp_path))
    generator = genai.Generator(loaded, genai.GeneratorParams(loaded))
    generator.append_tokens(np.int32(PROMPTS[0]))
    while not generator.is_done():
        generator.generate_next_token()
    assert generator.get_sequence(0).tolist() == model.generate(torch.tensor(PROMPTS[:1]))[0].tolist()


def described(model, **options):
    return description.describe(load(model, **options), Path(), {}, {})


def longrope(first, most):
    factors = {"short_factor": [1.0] * 8, "long_factor": [4.0] * 8, "rope_theta": 1e4}
    rope = {"rope_type": "longrope", "original_max_position_embeddings": first, **factors}
    sizes = {"max_position_embeddings": most, "original_max_position_embeddings": first}
    return build(
        "phi3", hidden_size=64, num_hidden_layers=1, sliding_window=None, rope_parameters=rope, **sizes
    )


def test_longrope_is_followed_past_its_switch_or_ends_there(tmp_path):
    assert settings.context_of(described(longrope(12, 48))).length == 12
    model = longrope(4096, 8192)
    export(model, tmp_path)
    text = np.random.default_rng(0).integers(4, 128, 4094).tolist()
    loaded = genai.Model(str(tmp_path))
    generator = genai.Generator(loaded, genai.GeneratorParams(loaded))
    generator.append_tokens(np.int32(text))
    with pytest.raises(RuntimeError, match="give the whole text again"):
        generator.append_tokens(np.int32([5, 6, 7]))
    (new,) = generated(tmp_path, [text])
    with torch.no_grad():
        logits = model(torch.tensor([text + new]), logits_to_keep=5).logits
    assert logits[0, :-1].argmax(-1).tolist() == new[-4:]


def test_outside_genai_a_cache_from_before_longropes_switch_is_an_error(tmp_path):
    model = longrope(12, 48)
    onnxpass.export_pretrained(model, tmp_path, passes="fuse")
    session, text = onnxruntime.InferenceSession(tmp_path / "model.onnx"), np.arange(4, 24)[None]

    def last_logits(*ends, padding=2):
        mask = np.int64(np.arange(20) >= padding)[None]
        positions, cache = np.maximum(mask.cumsum(1) - 1, 0), [np.zeros((1, 2, 0, 16), np.float32)] * 2
        for start, end in zip((0, *ends), ends, strict=False):
            feeds = [text[:, start:end], mask[:, :end], positions[:, start:end], *cache]
            names = [value.name for value in session.get_inputs()]
            logits, *cache = session.run(None, dict(zip(names, feeds, strict=True)))
        return logits[0, -1]

    for ends in ((12, 13, 14), (15, 16)):
        with torch.no_grad():
            wanted = model(torch.tensor(text[:, 2 : ends[-1]])).logits[0, -1]
        np.testing.assert_allclose(last_logits(*ends), wanted, atol=1e-3)
    for ends in ((14, 15), (5, 20)):
        with pytest.raises(Exception, match="past 12 tokens, give the whole text again"):
            last_logits(*ends)


def test_the_context_is_found_under_any_name():
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 100, "rope_theta": 1e4}
    configs = (
        transformers.MptConfig(max_seq_len=400),
        transformers.GPT2Config(n_positions=400),
        transformers.Qwen2Config(max_position_embeddings=100, rope_parameters=yarn),
    )
    assert [description.context_length(config) for config in configs] == [400] * 3


@pytest.mark.parametrize(
    "chosen", [{"no_repeat_ngram_size": 1}, {"repetition_penalty": 1.7, "min_length": 16}, {"num_beams": 3}]
)
def test_the_search_settings_are_followed(renamed, chosen):
    model, folder = copy.deepcopy(renamed[0]), renamed[1]
    model.generation_config.update(**chosen)
    assert generated(folder, PROMPTS[:1], **settings.search_settings(described(model))) == [
        expected(model, PROMPTS[0])
    ]


def test_sampling_without_top_k_draws_from_all_tokens(renamed):
    model = copy.deepcopy(renamed[0])
    model.generation_config.update(do_sample=True, top_k=0, temperature=100.0)
    search = settings.search_settings(described(model))
    drawn = generated(renamed[1], PROMPTS[:1] * 32, **search, random_seed=0)
    likeliest = model(torch.tensor(PROMPTS[:1])).logits[0, -1].topk(50).indices.tolist()
    assert len({row[0] for row in drawn} - set(likeliest)) > 5


@pytest.mark.parametrize(
    "chosen", [{"suppress_tokens": [5]}, {"forced_bos_token_id": 0}, {"min_p": 0.1, "do_sample": True}]
)
def test_a_setting_that_genai_lacks_is_refused_unless_it_is_ignored(chosen):
    model, name = build("gpt2"), next(iter(chosen))
    model.generation_config.update(**chosen, typical_p=1.0)
    with pytest.raises(onnxpass.InputError, match=f"--ignore '{name}'"):
        settings.search_settings(described(model))
    with pytest.warns(UserWarning, match=name):
        assert name not in settings.search_settings(described(model, ignore=name))


def test_genai_gets_a_tokenizer_that_it_reads_and_stops_at_its_end_token(tmp_path):
    build("gpt2", eos_token_id=50256, bos_token_id=50256, n_layer=1).save_pretrained(tmp_path)
    (tmp_path / "vocab.json").write_text(json.dumps({"x": 0, "y": 1, "xy": 2, "<|endoftext|>": 3}))
    (tmp_path / "merges.txt").write_text("#version: 0.2\nx y\n")
    for output in (tmp_path / "out", tmp_path):
        assert export(tmp_path, output)[2]["model"]["eos_token_id"] == [3]
        assert genai.Tokenizer(genai.Model(str(output))).encode("xyx<|endoftext|>").tolist() == [2, 0, 3]


@pytest.mark.parametrize("step", ["Lowercase", "add_prefix_space"])
def test_a_tokenizer_that_genai_would_misread_is_refused(tmp_path, step):
    words = {"x": 0, "X": 1, "Ġ": 2, "<end>": 3}
    inner = tokenizers.Tokenizer(tokenizers.models.BPE(words, []))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=step == "add_prefix_space")
    if step == "Lowercase":
        inner.normalizer = tokenizers.normalizers.Sequence([tokenizers.normalizers.Lowercase()])
    special = dict.fromkeys(("bos_token", "eos_token", "unk_token"), "<end>")
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=inner, **special)
    model = build("gpt2", n_layer=1)
    with pytest.raises(onnxpass.InputError, match=f"{step}.*--ignore 'tokenizer'"):
        export(model, tmp_path, processor=tokenizer)
    if step == "Lowercase":
        with pytest.warns(UserWarning, match=step):
            export(model, tmp_path, processor=tokenizer, ignore="tokenizer")
        assert genai.Tokenizer(genai.Model(str(tmp_path))).encode("X").tolist() != tokenizer.encode("X")


@needs("onnxruntime", "1.32")
@pytest.mark.parametrize(
    ("model_type", "layer_types", "kernels"),
    [
        (
            "qwen3_5_text",
            ["linear_attention", "full_attention"],
            {"linear-attention", "linear-attention-gates"},
        ),
        ("lfm2", ["conv", "full_attention"], {"causal-convolution"}),
    ],
)
def test_a_hybrid_generates_and_refuses_prompts_of_unequal_length(tmp_path, model_type, layer_types, kernels):
    model = build(model_type, num_hidden_layers=2, layer_types=layer_types)
    _, report, config = export(model, tmp_path, verify=True)
    assert kernels <= report.fused.keys()
    assert config["search"]["past_present_share_buffer"]
    prompts = [PROMPTS[0][:4], PROMPTS[1]]
    assert generated(tmp_path, prompts) == [expected(model, prompt) for prompt in prompts]
    with pytest.raises(RuntimeError, match="equally long"):
        generated(tmp_path, PROMPTS)
