import json
import runpy

import numpy as np
import pytest
import safetensors.torch
import torch

import onnxpass
from benchmarks.architectures import build
from onnxpass import InputError
from onnxpass.exporter.hf.capture.merged_decoder import merge_decoders
from onnxpass.exporter.hf.capture.sentence_embedding import add_embedding, embed
from onnxpass.exporter.hf.loading.sentence_modules import (
    POOLING_MODES,
    Unsupported,
    module_files,
    read_modules,
)
from onnxpass.exporter.hf.loading.source import load
from onnxpass.exporter.hf.verification import Checker
from onnxpass.exporter.messages import ExportWarning
from onnxpass.graph.state import StatePiece, recorded_state
from onnxpass.measure.report import Verification
from onnxpass.measure.run import pieces
from onnxpass.measure.settings import Settings
from onnxpass.testing import parse_model
from tests.passes.optimizing import floats, parse
from tests.support import ROOT, results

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


def test_merged_decoders_store_each_weight_once_and_generate_pytorchs_tokens(tmp_path):
    model = build("bart")
    exported = onnxpass.export_pretrained(
        model, tmp_path, merge_decoders=True, passes="to-functions{select=auto}", verify=True
    )
    assert [part.name for part in exported.parts] == ["encoder_model", "decoder_model_merged"]
    merged = onnxpass.load(tmp_path / "decoder_model_merged.onnx")
    contents = [
        v.const_value.tobytes() for v in merged.graph.initializers.values() if v.const_value.size > 16
    ]
    assert len(set(contents)) == len(contents) and len(merged.functions) >= 2

    example, ids = runpy.run_path(str(ROOT / "examples" / "generate.py")), np.int64([[5, 6, 7, 8]])
    steps = example["encoder_decoder_steps"](tmp_path, ids[:, :1], input_ids=ids, attention_mask=ids * 0 + 1)
    tokens = np.hstack([ids[:, :1], example["greedy"](steps, 4)])
    with torch.no_grad():
        logits = model(input_ids=torch.from_numpy(ids), decoder_input_ids=torch.from_numpy(tokens)).logits
    np.testing.assert_array_equal(logits.argmax(-1)[:, :-1], tokens[:, 1:])


def test_merging_pairs_weights_by_their_bytes_and_keeps_bodies_apart():
    shared, other = floats(4, 4), floats(4, 4) + 1
    first = parse(
        "(float[n,4] x) => (float[n,4] y, float[n,4] kept) { kept = MatMul(x, w) y = local.F(kept) }",
        "F (a) => (b) { b = Sin(a) }",
        w=shared,
        opset=18,
    )
    later = parse(
        "(float[n,4] past) => (float[n,4] y) { t = MatMul(past, v) x = MatMul(t, w) y = local.F(x) }",
        "F (a) => (b) { b = Cos(a) }",
        v=shared,
        w=other,
    )
    merged, feeds = merge_decoders(first, later), {"x": floats(2, 4), "past": floats(3, 4)}
    assert len(merged.graph.initializers) == 2
    for is_later, part in enumerate((first, later)):
        y, kept = results(merged, feeds | {"use_cache_branch": np.bool_([is_later])})
        (name,) = (value.name for value in part.graph.inputs)
        np.testing.assert_array_equal(y, results(part, {name: feeds[name]})[0])
        assert kept.shape == ((0, 4) if is_later else (2, 4))


def test_merging_is_refused_where_it_cannot_work(tmp_path):
    with pytest.raises(InputError, match="no two decoders"):
        onnxpass.export_pretrained(build("gpt2"), tmp_path, merge_decoders=True)
    with pytest.raises(InputError, match="TensorRT"):
        onnxpass.export_pretrained("unread", tmp_path, merge_decoders=True, passes="target{tensorrt}")
    assert not list(tmp_path.iterdir())
    quantized = parse("(float s) => (float[2] y) { y = DequantizeLinear(w, s) }", w=np.int8([1, 2]))
    with pytest.raises(InputError, match="--quantize"):
        merge_decoders(quantized, quantized)


def test_a_lossy_verification_reports_every_part(tmp_path):
    model = build("bart", encoder_layers=1, decoder_layers=1)
    options = {"passes": "convert-precision{float16}", "merge_decoders": True, "verify": True}
    verification = onnxpass.export_pretrained(model, tmp_path, **options).verification
    outputs = {output.name: output for output in verification.outputs}
    for name, input_name in {
        "encoder_model: last_hidden_state": "attention_mask",
        "decoder_model: logits": "encoder_hidden_states",
        "decoder_with_past_model: logits": "past_key_values.0.decoder.key",
    }.items():
        assert outputs[name].relative_error > 0
        assert input_name in verification.samples[outputs[name].sample]


def test_a_merged_decoder_that_onnxruntime_cannot_load_fails_the_verification():
    model = parse("(float[2] x) => (float[2] y) { y = local.Unknown(x) }", opset=18)
    assert not Checker(Settings()).check_loads("merged", model, Verification(verdict="equal"))


def test_a_merged_decoder_from_a_checkpoint_is_one_file_and_runs_whole(tmp_path, monkeypatch):
    build("bart", encoder_layers=1, decoder_layers=1).save_pretrained(tmp_path)
    monkeypatch.setattr(pieces, "WHOLE_BYTES", 0)
    monkeypatch.setattr(pieces, "PIECE_BYTES", 16_000)
    exported = onnxpass.export_pretrained(tmp_path, tmp_path / "out", merge_decoders=True, verify=True)
    assert [len(part.files) for part in exported.parts] == [1, 1]
    assert exported.verification.notes == ("encoder_model.onnx ran a block at a time",)


def test_a_merged_decoder_records_its_state_under_the_names_that_it_has(tmp_path):
    passes = "rename{past_key_values.0.decoder.key=k,present.0.encoder.value=v}"
    onnxpass.export_pretrained(build("t5"), tmp_path, merge_decoders=True, passes=passes)
    state = recorded_state(onnxpass.load(tmp_path / "decoder_model_merged.onnx"))
    assert [piece for piece in state if piece.layer == 0] == [
        StatePiece("key", 0, "k", "present.0.decoder.key", 2, "empty"),
        StatePiece("value", 0, "past_key_values.0.decoder.value", "present.0.decoder.value", 2, "empty"),
        StatePiece(
            "cross_key", 0, "past_key_values.0.encoder.key", "present.0.encoder.key", None, "computed"
        ),
        StatePiece("cross_value", 0, "past_key_values.0.encoder.value", "v", None, "computed"),
    ]
    assert recorded_state(onnxpass.load(tmp_path / "encoder_model.onnx")) is None
