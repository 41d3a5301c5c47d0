"""A checkpoint is exported as it was saved, or refused with the name of what does not fit."""

import json

import numpy as np
import onnx
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import randn

import onnxpass
from benchmarks.architectures import build, tiny_config
from onnxpass.errors import InputError
from onnxpass.exporter.hf.loading.source import load

pytestmark = pytest.mark.filterwarnings("error::onnxpass.exporter.messages.ExportWarning")


def save(model, folder, *, more=None, without="?", **settings):
    model.save_pretrained(folder)
    weights = {name: w.clone() for name, w in load_file(folder / "model.safetensors").items()}
    kept = {name: weight for name, weight in weights.items() if without not in name}
    save_file(kept | (more or {}), folder / "model.safetensors")
    config = folder / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | settings))
    return folder


@pytest.mark.parametrize(
    ("extra", "kind"),
    [
        ("model.layers.0.mlp.up_proj.bias", "weights"),
        ("model.layers.0.self_attn.q_norm.weight", "weights"),
        ("model.layers.2.mlp.up_proj.weight", "weights"),
        ("model.second_norm.weight", "weights"),
        ("model.layers.0.mlp.up_proj.weight_scale", "scales"),
        ("base_model.model.model.layers.0.mlp.up_proj.lora_A.weight", "an adapter's"),
    ],
)
@pytest.mark.parametrize("task", [None, "feature-extraction"])
def test_a_surplus_weight_is_refused(extra, kind, task, tmp_path):
    save(build("llama"), tmp_path, more={extra: randn(4)})
    with pytest.raises(InputError, match=f"has {kind}.*{extra.removeprefix('model.')}; .* --ignore"):
        load(tmp_path, task)


def test_a_head_keeps_its_own_tensors_and_others_are_left_out(tmp_path):
    save(build("llama"), tmp_path, more={"lm_head.bias": randn(128), "value_head.weight": randn(1, 32)})
    load(tmp_path, "feature-extraction")
    with pytest.raises(InputError, match=r"leaves out: lm_head\.bias;"):
        load(tmp_path)


@pytest.mark.parametrize("task", ["fill-mask", "feature-extraction"])
def test_a_checkpoint_of_pretraining_serves_each_of_its_tasks(task, tmp_path):
    model = transformers.BertForPreTraining(tiny_config("bert"))
    counter = {"bert.embeddings.LayerNorm.num_batches_tracked": torch.tensor(3)}
    assert not load(save(model, tmp_path, more=counter, architectures=["BertForMaskedLM"]), task).missing


def test_the_refusal_gives_the_flag_that_lifts_it(command, tmp_path):
    save(build("llama"), tmp_path / "in", num_hidden_layers=1)
    outcome = command("export", "in", "-o", "out")
    assert outcome.status == 2
    assert "--ignore 'model.layers.1.*.weight'" in outcome.err
    assert not (tmp_path / "out").exists()
    outcome = command("export", "in", "-o", "out", "--ignore", "model.layers.1.*.weight")
    assert outcome.status == 0
    assert "warning" in outcome.out


@pytest.mark.parametrize(("without", "named"), [("h.2.mlp.c_fc.bias",) * 2, ("wte", "(wte|lm_head).weight")])
def test_a_missing_weight_is_refused_also_if_it_is_tied_or_in_a_copied_block(without, named, tmp_path):
    save(build("gpt2", n_layer=3), tmp_path / "in", without=without)
    with pytest.raises(InputError, match=f"would be random: [^;]*{named};"):
        onnxpass.export_pretrained(tmp_path / "in", tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_a_head_that_was_never_trained_is_left_out_or_refused(tmp_path):
    save(transformers.BertForMaskedLM(tiny_config("bert", num_hidden_layers=1)), tmp_path / "in")
    exported = onnxpass.export_pretrained(tmp_path / "in", tmp_path, task="feature-extraction", verify=True)
    assert exported.parts[0].outputs == ("last_hidden_state",)
    assert "pooler_output is left out" in exported.notes[0]
    with pytest.raises(InputError, match=r"classifier\.bias, classifier\.weight"):
        onnxpass.export_pretrained(tmp_path / "in", tmp_path, task="token-classification")


@pytest.mark.parametrize("file", ["adapter_config.json", "adapter_model.safetensors"])
def test_an_adapter_is_never_left_out_unasked(file, tmp_path):
    (save(build("gpt2"), tmp_path) / file).write_text("{}")
    with pytest.raises(InputError, match=f"has an adapter.*{file}"):
        load(tmp_path)
    with pytest.warns(UserWarning, match="has an adapter"):
        load(tmp_path, ignore="adapter*")


def test_an_unknown_quantization_is_refused(tmp_path):
    save(build("gpt2"), tmp_path, quantization_config={"quant_method": "novel"})
    with pytest.raises(InputError, match=r"does not know \(novel\)"):
        load(tmp_path)


@pytest.mark.parametrize(
    ("file", "content", "complaint"),
    [
        ("model_index.json", {"_class_name": "Pipeline"}, "diffusers model.*onnxpass.export"),
        ("config.json", {"_diffusers_version": "0.30.0"}, "diffusers model.*onnxpass.export"),
        ("adapter_config.json", {}, "is an adapter"),
    ],
)
def test_a_folder_of_another_kind_is_named(file, content, complaint, tmp_path):
    (tmp_path / file).write_text(json.dumps(content))
    with pytest.raises(InputError, match=complaint):
        load(tmp_path)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", ["o_proj", "gate_up_proj"])
def test_a_weight_that_overflows_float16_is_refused(name, dtype, tmp_path):
    model = build("mixtral", num_hidden_layers=1).to(dtype)
    weight = next(w for key, w in model.state_dict().items() if name in key).view(-1)
    for number in (65280, -65536):
        weight[-1] = number
        model.save_pretrained(tmp_path)
        for source in (model, tmp_path):
            if number > 0:
                load(source, dtype="float16")
                continue
            with pytest.raises(InputError, match=f"{name}.* beyond float16"):
                load(source, dtype="float16")


@pytest.mark.parametrize(("model_type", "dtype"), [("t5", "float16"), ("deepseek_v3", "bfloat16")])
def test_the_types_are_those_that_transformers_loads(model_type, dtype, tmp_path):
    (model := build(model_type)).save_pretrained(tmp_path)
    expected = {
        n: w.dtype for n, w in type(model).from_pretrained(tmp_path, dtype=dtype).state_dict().items()
    }
    assert len(set(expected.values())) == 2
    for source in (model, tmp_path):
        assert {n: w.dtype for n, w in load(source, dtype=dtype).model.state_dict().items()} == expected


def test_a_float16_export_holds_no_infinity(tmp_path):
    model = transformers.T5EncoderModel(tiny_config("t5", num_layers=1))
    model.encoder.block[0].layer[1].DenseReluDense.wo.weight.data[0, 0] = 1e5
    for part in onnxpass.export_pretrained(model, tmp_path, dtype="float16").parts:
        for tensor in onnx.load(part.files[0]).graph.initializer:
            assert np.isfinite(onnx.numpy_helper.to_array(tensor)).all(), tensor.name
