import json

import numpy as np
import pytest
import safetensors.torch
import torch

import onnxpass
from benchmarks.architectures import build
from onnxpass.exporter.hf.capture.sentence_embedding import add_embedding, embed
from onnxpass.exporter.hf.loading.sentence_modules import (
    POOLING_MODES,
    Unsupported,
    module_files,
    read_modules,
)
from onnxpass.exporter.hf.loading.source import load
from onnxpass.exporter.messages import ExportWarning
from onnxpass.testing import parse_model
from tests.passes.optimizing import floats
from tests.support import results

MASK = np.int64([[1, 1, 1, 1], [1, 1, 0, 0], [0, 1, 1, 1]])
DENSE = {"linear.weight": torch.from_numpy(floats(5, 8)), "linear.bias": torch.from_numpy(floats(5))}


def write_modules(folder, *modules):
    """Each module is a kind, its settings and its weights."""
    entries = [{"path": "", "type": "sentence_transformers.models.Transformer"}]
    for index, (kind, settings, weights) in enumerate(modules, 1):
        path = folder / f"{index}_{kind}"
        entries.append(
            {"path": path.name, "type": kind if "." in kind else f"sentence_transformers.models.{kind}"}
        )
        if settings is not None:
            path.mkdir()
            (path / "config.json").write_text(json.dumps(settings))
        if weights:
            safetensors.torch.save_file(weights, path / "model.safetensors")
    (folder / "modules.json").write_text(json.dumps(entries))
    return folder


def in_onnxruntime(modules, states, opset=20):
    model = parse_model(
        "g (float[b,s,8] x, int64[b,s] attention_mask) => (float[b,s,8] last_hidden_state)"
        "{ last_hidden_state = Identity(x) }"
    )
    onnxpass.passes.ConvertOpset(opset)(model)
    expected = embed(modules, torch.from_numpy(states), torch.from_numpy(MASK)).numpy()
    add_embedding(modules, expected.shape[1], model)
    found = results(model, {"x": states, "attention_mask": MASK})[1]
    np.testing.assert_allclose(found, expected, atol=1e-5)
    return found


@pytest.mark.parametrize("opset", [11, 23])
@pytest.mark.parametrize("is_old_form", [False, True])
def test_each_pooling_mode_heeds_the_mask(tmp_path, opset, is_old_form):
    settings = (
        dict.fromkeys(POOLING_MODES.values(), True) if is_old_form else {"pooling_mode": list(POOLING_MODES)}
    )
    states = floats(3, 4, 8)
    found = in_onnxruntime(read_modules(write_modules(tmp_path, ("Pooling", settings, None))), states, opset)
    row = states[2, 1:]
    expected = [row[0], row.max(0), row.mean(0), row.sum(0) / 3**0.5, np.average(row, 0, [2, 3, 4]), row[-1]]
    np.testing.assert_allclose(found[2], np.concatenate(expected), atol=1e-5)


@pytest.mark.parametrize("activation", ["Identity", "Tanh", "ReLU", "Sigmoid", "GELU"])
def test_the_layers_after_the_pooling(tmp_path, activation):
    write_modules(
        tmp_path,
        ("Pooling", {}, None),
        ("Dense", {"activation_function": f"torch.nn.modules.activation.{activation}"}, DENSE),
        ("Dropout", {}, None),
        ("LayerNorm", {}, {"norm.weight": torch.rand(5), "norm.bias": torch.rand(5)}),
        ("Normalize", None, None),
    )
    found = in_onnxruntime(read_modules(tmp_path), floats(3, 4, 8), 13)
    np.testing.assert_allclose(np.linalg.norm(found, axis=1), 1, atol=1e-5)


@pytest.mark.parametrize(
    ("modules", "reason"),
    [
        ([("Pooling", {"include_prompt": False}, None)], "leaves out the prompt"),
        ([("Pooling", {"pooling_mode": "median"}, None)], "median"),
        ([("Pooling", None, None)], "is missing"),
        ([("CNN", {}, None), ("Pooling", {}, None)], "CNN"),
        ([("Pooling", {}, None), ("own.Normalize", {}, None)], "own.Normalize"),
        ([("Pooling", {}, None), ("Dense", {}, None)], "has no model.safetensors"),
        ([("Pooling", {}, None), ("Dense", {"activation_function": "own.Tanh"}, DENSE)], "own.Tanh"),
        ([("Pooling", {}, None), ("Dense", {"module_input_name": "token_embeddings"}, DENSE)], "feature"),
    ],
)
def test_what_cannot_be_exported_is_named(tmp_path, modules, reason):
    with pytest.raises(Unsupported, match=reason):
        read_modules(write_modules(tmp_path, *modules))


def test_a_modules_path_stays_in_the_folder(tmp_path):
    (tmp_path / "model").mkdir()
    (tmp_path / "config.json").write_text("{}")
    listed = write_modules(tmp_path / "model", ("Pooling", {}, None)) / "modules.json"
    listed.write_text(listed.read_text().replace("1_Pooling", ".."))
    assert list(module_files(listed.parent)) == ["modules.json"]
    with pytest.raises(Unsupported, match="no plain folder name"):
        read_modules(listed.parent)


def test_a_sentence_model_gets_its_embedding_whatever_its_config_names(tmp_path):
    model = build("bert")
    model.save_pretrained(tmp_path / "in")
    dense = {"linear.weight": torch.randn(5, model.config.hidden_size)}
    write_modules(tmp_path / "in", ("Pooling", {}, None), ("Dense", {}, dense), ("Normalize", None, None))
    exported = onnxpass.export_pretrained(tmp_path / "in", tmp_path / "out", verify=True)
    assert exported.parts[0].outputs == ("last_hidden_state", "sentence_embedding")
    assert "sentence_embedding" in [output.name for output in exported.verification.outputs]
    assert module_files(tmp_path / "out").keys() == module_files(tmp_path / "in").keys()
    assert "2_Dense/model.safetensors" in module_files(tmp_path / "out")


@pytest.mark.parametrize("key", ["config_args", "config_kwargs"])
def test_the_settings_of_the_transformer_module_reach_the_config(tmp_path, key):
    (model := build("bert")).save_pretrained(tmp_path)
    write_modules(tmp_path, ("Pooling", {}, None))
    settings = tmp_path / "sentence_bert_config.json"
    settings.write_text(json.dumps({key: {"num_hidden_layers": 1, "trust_remote_code": True}}))
    source = load(tmp_path)
    assert len(source.model.encoder.layer) == 1
    assert read_modules(tmp_path, source.model.config)
    with pytest.raises(Unsupported, match="another num_hidden_layers"):
        read_modules(tmp_path, model.config)
    settings.write_text(json.dumps({"model_args": {"default_task": "retrieval"}}))
    with pytest.raises(Unsupported, match="default_task"):
        read_modules(tmp_path, model.config)


def test_modules_that_do_not_fit_get_a_warning_and_no_output(tmp_path):
    from onnxpass.exporter.hf.capture.plans import plan_for

    build("bert").save_pretrained(tmp_path)
    write_modules(tmp_path, ("Pooling", {}, None), ("Dense", {}, DENSE))
    with pytest.warns(ExportWarning, match="gets no sentence_embedding"), torch.no_grad():
        plan = plan_for(load(tmp_path, "feature-extraction"))
        assert "sentence_embedding" not in plan.expected(plan.parts[0].example)
