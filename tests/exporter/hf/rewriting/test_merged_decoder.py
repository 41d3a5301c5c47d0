import runpy

import numpy as np
import pytest
import torch

import onnxpass
from benchmarks.architectures import build
from onnxpass import InputError
from onnxpass.exporter.hf.rewriting.merged_decoder import merge_decoders
from onnxpass.exporter.hf.verification import ExportVerifier
from onnxpass.graph.state import StatePiece, recorded_state
from onnxpass.measure.report import Verification
from onnxpass.measure.run import pieces
from onnxpass.measure.settings import Settings
from tests.passes.optimizing import floats, parse
from tests.support import ROOT, results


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
    assert not ExportVerifier(Settings()).check_loads("merged", model, Verification(verdict="equal"))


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
