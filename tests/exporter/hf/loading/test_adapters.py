"""An adapter gives what peft computes with it unmerged, or is refused with the cause."""

import copy
import json
import shutil

import huggingface_hub
import pytest
import torch
import transformers
from safetensors.torch import load_file

import onnxpass
from benchmarks.architectures import build, randomized, tiny_config
from onnxpass.errors import InputError, VerificationError
from onnxpass.exporter.hf.loading.adapters import updates
from onnxpass.exporter.hf.loading.source import IN_MEMORY, ON_DISK, load
from tests.exporter.hf.loading.checkpoints import (
    TOKENS,
    distance,
    edit_json,
    edit_tensors,
    gptq,
    llama,
    logits_of,
    save_quantized,
)

peft = pytest.importorskip("peft")
pytestmark = pytest.mark.filterwarnings("ignore", "error::onnxpass.exporter.messages.ExportWarning")

Lora = peft.LoraConfig
ATTENTION = ["q_proj", "v_proj"]
CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"


def tied():
    return llama(tie_word_embeddings=True)


STREAMED = {
    "plain": (llama, Lora(target_modules=ATTENTION, lora_alpha=20, lora_dropout=0.5)),
    "patterns": (
        llama,
        Lora(
            target_modules="all-linear",
            use_rslora=True,
            rank_pattern={"layers.1.self_attn.q_proj": 2, "q_proj": 3, "proj": 5},
            alpha_pattern={r"^model.layers.0.mlp.*": 30},
        ),
    ),
    "some layers": (llama, Lora(target_modules=ATTENTION, layers_to_transform=1, exclude_modules=["v_proj"])),
    "dora": (llama, Lora(target_modules=["q_proj", "down_proj"], use_dora=True)),
    "biases": (
        lambda: llama(attention_bias=True),
        Lora(target_modules=".*(q|up)_proj", bias="all", lora_bias=True),
    ),
    "conv1d": (lambda: build("gpt2"), Lora(target_modules=["c_attn", "c_proj"])),
    "conv1d dora": (lambda: build("gpt2"), Lora(target_modules=["c_proj"], use_dora=True)),
    "a tied embedding": (tied, Lora(target_modules=["embed_tokens"])),
    "a tied head": (tied, Lora(target_modules=["lm_head"])),
    "a scaled embedding": (lambda: build("gemma2"), Lora(target_modules=["embed_tokens", "lm_head"])),
    "a saved tied head": (tied, Lora(target_modules=ATTENTION, modules_to_save=["lm_head", "norm"])),
}
THROUGH_PEFT = {
    "IA3": (llama, peft.IA3Config(target_modules=["k_proj", "down_proj"], feedforward_modules=["down_proj"])),
    "LOHA": (tied, peft.LoHaConfig(target_modules=["q_proj", "lm_head"])),
    "init_lora_weights=pissa": (llama, Lora(target_modules=ATTENTION, init_lora_weights="pissa")),
    "trainable_token_indices": (tied, Lora(target_modules=ATTENTION, trainable_token_indices=[5, 17])),
    "ensure_weight_tying": (
        tied,
        Lora(target_modules=ATTENTION, modules_to_save=["embed_tokens"], ensure_weight_tying=True),
    ),
    "target_parameters": (
        lambda: build("mixtral"),
        Lora(target_modules=ATTENTION, target_parameters=["experts.gate_up_proj", "experts.down_proj"]),
    ),
}


def trained(base, config, folder, *, saved=None):
    """Save the base in `folder`/base, and an adapter with changed weights in `folder`/adapter."""
    (saved or base).save_pretrained(folder / "base")
    base.name_or_path = str(folder / "base")
    model = peft.get_peft_model(base.requires_grad_(True), copy.deepcopy(config)).eval()
    with torch.no_grad():
        for weight in (weight for weight in model.parameters() if weight.requires_grad):
            weight += 0.1 * torch.randn_like(weight)
    model.save_pretrained(folder / "adapter")
    return model.requires_grad_(False)


def assert_computes(source, expected, **inputs):
    inputs = inputs or {"input_ids": TOKENS}
    wanted = expected(**inputs)[0]
    assert not any(type(module).__module__.startswith("peft") for module in source.model.modules())
    with torch.no_grad():
        assert distance(source.model(**inputs)[0], wanted) < 1e-4
        with source.reference.standing_in(source.model):
            assert distance(source.model(**inputs)[0], wanted) < 1e-4


@pytest.fixture
def without_peft(monkeypatch):
    return lambda: monkeypatch.setattr(transformers.utils, "is_peft_available", lambda: False)


@pytest.mark.parametrize("name", STREAMED)
def test_a_lora_is_merged_on_disk_with_or_without_peft(name, tmp_path, without_peft):
    make, config = STREAMED[name]
    model = trained(make(), config, tmp_path)
    assert_computes(load(model), model)
    assert_computes(load(tmp_path / "adapter"), model)
    without_peft()
    source = load(tmp_path / "adapter")
    assert source.weights == ON_DISK
    assert_computes(source, model)


@pytest.mark.parametrize("name", THROUGH_PEFT)
def test_another_adapter_goes_through_peft_or_is_refused_by_name(name, tmp_path, without_peft):
    make, config = THROUGH_PEFT[name]
    model = trained(make(), config, tmp_path)
    assert_computes(load(model), model)
    source = load(tmp_path / "adapter")
    assert source.weights == IN_MEMORY
    assert_computes(source, model)
    without_peft()
    with pytest.raises(InputError, match=f"{name}.*pip install peft"):
        load(tmp_path / "adapter")


@pytest.mark.parametrize(
    ("config", "complaint"),
    [
        (peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2), "PROMPT_TUNING"),
        (
            Lora(task_type="CAUSAL_LM", target_modules=ATTENTION, alora_invocation_tokens=[3]),
            "alora_invocation",
        ),
    ],
)
def test_an_adapter_that_is_no_change_of_weights_is_refused(config, complaint, tmp_path):
    model = trained(llama(), config, tmp_path)
    for given in (model, tmp_path / "adapter"):
        with pytest.raises(InputError, match=f"(?=.*{complaint}).*cannot be merged"):
            load(given)


def test_a_peft_model_is_taken_in_the_state_that_it_is_in_and_left_so(tmp_path):
    model = trained(llama(), Lora(target_modules=ATTENTION), tmp_path)
    model.add_adapter("second", Lora(target_modules=["q_proj", "up_proj"], init_lora_weights=False))
    model.base_model.set_adapter(["default", "second"])
    model.eval().get_submodule("base_model.model.model.layers.0.self_attn.q_proj").scale_layer(3)
    before = model(TOKENS).logits
    assert_computes(load(model), model)
    assert torch.equal(model(TOKENS).logits, before)
    model.merge_adapter()
    assert_computes(load(model), model)
    with model.disable_adapter(), pytest.raises(InputError, match="disabled"):
        load(model)


def test_a_classifier_gets_its_task_its_head_and_its_labels_from_the_adapter(tmp_path):
    config = tiny_config("bert", id2label=dict(enumerate("abcde")))
    classifier = randomized(transformers.BertForSequenceClassification(config))
    pretrained = transformers.BertModel(tiny_config("bert"))
    pretrained.load_state_dict(classifier.bert.state_dict())
    model = trained(classifier, Lora(task_type="SEQ_CLS"), tmp_path, saved=pretrained)
    config.save_pretrained(tmp_path / "adapter")
    source = load(tmp_path / "adapter")
    assert (source.task.name, source.missing) == ("text-classification", set())
    assert source.model.config.id2label[4] == "e"
    assert_computes(source, model)
    assert_computes(load(tmp_path / "adapter", "feature-extraction"), model.get_base_model().bert)


@pytest.mark.parametrize("saved_modules", [None, ["embed_tokens", "lm_head"]])
def test_a_vocabulary_that_has_grown(saved_modules, tmp_path):
    grown = tied()
    saved = copy.deepcopy(grown)
    grown.resize_token_embeddings(140)
    model = trained(
        grown, Lora(target_modules=ATTENTION, modules_to_save=saved_modules), tmp_path, saved=saved
    )
    source = load(tmp_path / "adapter")
    assert source.model.config.vocab_size == 140
    assert_computes(source, model, input_ids=TOKENS + 45)


def test_a_convolution(tmp_path):
    model = trained(build("resnet"), Lora(target_modules=["convolution"], r=2), tmp_path)
    source = load(tmp_path / "adapter")
    assert source.weights == ON_DISK
    assert_computes(source, model, pixel_values=torch.randn(2, 3, 32, 32))


def test_the_names_of_an_older_transformers(tmp_path):
    model = trained(build("llava"), Lora(target_modules=r".*language_model.*q_proj"), tmp_path)

    def rename(tensors):
        for name in list(tensors):
            tensors[name.replace("model.language_model.", "language_model.model.")] = tensors.pop(name)

    edit_tensors(tmp_path / "adapter" / WEIGHTS, rename)
    assert distance(load(tmp_path / "adapter").model(TOKENS).logits, model(TOKENS).logits) < 1e-4


def test_pickled_weights_beside_a_pickled_base_are_merged_once(tmp_path):
    model = trained(llama(), Lora(target_modules=ATTENTION), tmp_path)
    folder = tmp_path / "base"
    (tmp_path / "adapter" / CONFIG).rename(folder / CONFIG)
    torch.save(load_file(tmp_path / "adapter" / WEIGHTS), folder / "adapter_model.bin")
    torch.save(load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    assert_computes(load(folder), model)


def test_an_adapter_and_its_base_come_from_their_own_revisions_on_the_hub(tmp_path, monkeypatch):
    model = trained(llama(), Lora(target_modules=ATTENTION), tmp_path)
    edit_json(tmp_path / "adapter" / CONFIG, base_model_name_or_path="org/base", revision="v1")
    (tmp_path / "base" / "tokenizer_config.json").write_text("{}")
    for name, revision in (("base", "v1"), ("adapter", "best")):
        repository = tmp_path / "cache" / f"models--org--{name}"
        shutil.move(tmp_path / name, repository / "snapshots" / ("c" * 40))
        (repository / "refs").mkdir()
        (repository / "refs" / revision).write_text("c" * 40)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface_hub, "snapshot_download", lambda *_, **__: None)
    source = load("org/adapter", revision="best")
    assert (source.folder / "tokenizer_config.json").exists()
    assert_computes(source, model)


def test_settings_as_an_editor_saves_them(tmp_path):
    model = trained(llama(), Lora(target_modules=ATTENTION), tmp_path)
    file = tmp_path / "adapter" / CONFIG
    file.write_text(file.read_text().replace('"LORA"', '"LoRA"'), encoding="utf-8-sig")
    assert_computes(load(tmp_path / "adapter"), model)


def drop(part):
    return lambda tensors: [tensors.pop(name) for name in list(tensors) if part in name]


@pytest.mark.parametrize(
    ("settings", "edit", "complaint"),
    [
        ({"r": 4}, None, "other tensors.*than its r"),
        ({"use_dora": True}, None, "other tensors"),
        ({"target_modules": ["q_proj"]}, None, "settings lack: .*v_proj"),
        ({"layers_to_transform": 0}, None, r"settings lack: .*layers\.1"),
        ({"modules_to_save": ["lm_head"]}, None, "lacks the weights.*lm_head"),
        ({"use_novelty": True}, None, "does not know: use_novelty"),
        ({"base_model_name_or_path": "/moved/away"}, None, "/moved/away is not there; pass --base"),
        ({}, drop("layers.1.self_attn.v_proj"), r"lacks the weights.*layers\.1\.self_attn\.v_proj"),
        ({}, drop("v_proj.lora_B"), "other tensors"),
        ({}, drop("lora"), "lacks the weights"),
    ],
)
def test_an_adapter_that_misfits_its_settings_is_refused(settings, edit, complaint, tmp_path):
    trained(llama(), Lora(target_modules=ATTENTION), tmp_path)
    edit_json(tmp_path / "adapter" / CONFIG, **settings)
    edit_tensors(tmp_path / "adapter" / WEIGHTS, edit or len)
    with pytest.raises(InputError, match=complaint):
        load(tmp_path / "adapter")


@pytest.mark.parametrize(
    ("sizes", "complaint"), [({"num_hidden_layers": 1}, r"layers\.1"), ({"hidden_size": 32}, "does not fit")]
)
def test_an_adapter_on_another_base_is_refused(sizes, complaint, tmp_path):
    trained(llama(), Lora(target_modules=ATTENTION), tmp_path)
    llama(**sizes).save_pretrained(tmp_path / "other")
    with pytest.raises(InputError, match=complaint):
        load(tmp_path / "adapter", base=tmp_path / "other")
    with pytest.raises(InputError, match="is no adapter"):
        load(tmp_path / "base", base=tmp_path / "other")


@pytest.mark.slow
def test_the_command_exports_an_adapter_with_its_own_tokenizer(command, tmp_path):
    model = trained(tied(), Lora(target_modules=["embed_tokens", "q_proj"]), tmp_path)
    for folder in ("base", "adapter"):
        (tmp_path / folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": folder}))
    (tmp_path / "base").rename(tmp_path / "moved")
    outcome = command(
        "export", "adapter", "--base", "moved", "-o", "out", "--to-functions", "auto", "--verify"
    )
    assert outcome.status == 0 and "peft's" in outcome.out, outcome
    assert distance(logits_of(tmp_path / "out/model.onnx"), model(TOKENS).logits) < 1e-4
    assert "adapter" in (tmp_path / "out/tokenizer_config.json").read_text()
    assert (
        "its base model's folder"
        in command("export", "adapter", "--base", "moved", "-o", "moved", "--share-data").err
    )


@pytest.mark.slow
def test_beside_its_base_the_other_weights_can_be_shared(tmp_path):
    model = trained(llama(num_hidden_layers=1), Lora(target_modules=ATTENTION), tmp_path)
    folder = tmp_path / "base"
    for name in (CONFIG, WEIGHTS):
        (tmp_path / "adapter" / name).rename(folder / name)
    exported = onnxpass.export_pretrained(folder, folder, share_data=True)
    assert exported.parts[0].bytes_written < (folder / "model.safetensors").stat().st_size + 200_000
    assert distance(logits_of(folder / "model.onnx"), model(TOKENS).logits) < 1e-4


@pytest.mark.slow
def test_on_a_quantized_base_only_the_adapted_weights_become_floats(tmp_path):
    base = save_quantized(llama(), tmp_path / "gptq", gptq())
    model = trained(base, Lora(target_modules=["q_proj"], layers_to_transform=1), tmp_path)
    passes = "to-functions{auto},fuse,target{onnxruntime}"
    exported = onnxpass.export_pretrained(
        tmp_path / "adapter", tmp_path / "out", base=tmp_path / "gptq", passes=passes, verify=True
    )
    (report,) = (step.report for step in exported.parts[0].passes if step.name == "repack")
    assert "of the checkpoint's quantized weights are written as floats" in report.warnings[0]
    assert report.packed["int4"] >= 8
    assert distance(logits_of(tmp_path / "out/model.onnx"), model(TOKENS).logits) < 1e-4


@pytest.mark.slow
@pytest.mark.parametrize("has_peft", [True, False])
def test_verifying_sees_a_mistake_in_the_merging(has_peft, tmp_path, monkeypatch, without_peft):
    trained(build("gpt2", n_layer=1), Lora(target_modules=["attn.c_proj"]), tmp_path)
    monkeypatch.setattr(updates, "_by_outputs", lambda module, weight: weight)
    if not has_peft:
        without_peft()
    with pytest.raises(VerificationError, match="other numbers"):
        onnxpass.export_pretrained(tmp_path / "adapter", tmp_path / "out", verify=True)
