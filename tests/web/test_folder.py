"""The folder of `--target transformers.js`: its types, its files and its refusals. No browser is needed."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest
import sentencepiece
import torch
import transformers

import onnxpass
from benchmarks.architectures import build
from onnxpass.exporter.hf import api
from onnxpass.exporter.hf.capture.all_parts import CapturedParts
from onnxpass.exporter.hf.folder.description import describe
from onnxpass.exporter.hf.loading.source import load
from onnxpass.exporter.hf.variants import digest_later
from onnxpass.graph.copying import copy_model
from onnxpass.targets.transformers_js import consumer
from onnxpass.targets.transformers_js.folder import TransformersJsFolder
from onnxpass.targets.transformers_js.preprocessing import tokenizer_files
from onnxpass.testing import parse_model
from tests.support import results
from tests.web.models import WIDE, export, settings_of, words

TARGET = "target{transformers.js}"
FIRST_CAPTURE = []


def contents(folder):
    return {
        file.relative_to(folder).as_posix(): file.read_bytes() for file in folder.rglob("*") if file.is_file()
    }


def small_llama():
    return build("llama", **WIDE, num_hidden_layers=1)


@pytest.fixture
def one_capture(monkeypatch):
    """Every export of `small_llama` gets a copy of the first one's graph, since capturing takes seconds."""
    capture_parts = api.capture_parts

    def copied(plan, *others):
        FIRST_CAPTURE[:] = FIRST_CAPTURE or [capture_parts(plan, *others).models["model"]]
        return CapturedParts(plan, {"model": copy_model(FIRST_CAPTURE[0])}, [])

    monkeypatch.setattr(api, "capture_parts", copied)


def test_the_digest_tells_weights_by_their_place():
    source = load(small_llama())
    text = "g (float[1] x) => (float[1] y) { z = Mul(x, a) y = Add(z, b) }"
    digests = [
        digest_later(source, [with_weights(text, a=[a], b=[b])])() for a, b in ((1, 2), (2, 1), (1, 2))
    ]
    assert digests[0] == digests[2] != digests[1]


@pytest.mark.slow
def test_later_exports_add_types_but_never_mix_two_models(tmp_path, one_capture):
    model = small_llama()
    export(model, tmp_path / "apart", f"quantize{{int4}},{TARGET}", max_shard_size="8KB")
    first = contents(tmp_path / "apart")
    shards = [name for name in first if "onnx_data" in name]
    export(model, tmp_path / "apart", f"quantize{{int8}},{TARGET}")
    both = contents(tmp_path / "apart")
    assert all(both[name] == first[name] for name in (*shards, "onnx/model_q4.onnx"))
    settings = settings_of(tmp_path / "apart")
    assert settings["use_external_data_format"] == {"model_q4.onnx": len(shards), "model_quantized.onnx": 0}
    assert (settings["dtype"], settings["device_config"]["webgpu"]["dtype"]) == ("q8", "q4")

    together = export(model, tmp_path / "together", TARGET, types=" Q4, q8,")
    assert [part.name for part in together.parts] == ["model_q4", "model_quantized"]
    assert contents(tmp_path / "together")["onnx/model_quantized.onnx"] == both["onnx/model_quantized.onnx"]
    assert b"stack_trace" not in both["onnx/model_quantized.onnx"]
    assert any(
        "seven times slower" in note for step in together.parts[0].passes for note in step.report.notes
    )

    model.config.rms_norm_eps = 0.5
    with pytest.raises(onnxpass.InputError, match=r"model_q4\.onnx may be of another model"):
        export(model, tmp_path / "apart", f"quantize{{int8}},{TARGET}")
    assert contents(tmp_path / "apart") == both
    with pytest.warns(UserWarning, match="another model"):
        export(model, tmp_path / "apart", TARGET, ignore="other-types")
    assert settings_of(tmp_path / "apart")["dtype"] == "fp32"
    with pytest.raises(onnxpass.InputError, match="that this export would replace"):
        export(model, tmp_path / "apart", None)
    assert "Earlier exports wrote q8, q4" in (tmp_path / "apart/README.md").read_text()


@pytest.mark.slow
def test_a_checkpoint_in_the_output_keeps_its_settings(tmp_path):
    model = build("gpt_bigcode", n_layer=1)
    model.save_pretrained(tmp_path)
    before = contents(tmp_path)
    with pytest.raises(onnxpass.InputError, match=r"another config\.json than this checkpoint's"):
        export(model, tmp_path, TARGET)
    assert contents(tmp_path) == before


def test_a_sentencepiece_model_alone_becomes_a_tokenizer_json(tmp_path):
    small_llama().save_pretrained(tmp_path)
    lines = ["the tide came in past the old harbour"] * 9
    with (tmp_path / "tokenizer.model").open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(lines), model_writer=file, model_type="bpe", vocab_size=30, minloglevel=2
        )
    (tmp_path / "tokenizer_config.json").write_text('{"tokenizer_class": "LlamaTokenizer"}')
    source = describe(load(tmp_path), tmp_path, {}, {})
    assert "tokenizer.json" in tokenizer_files(source, source.load_tokenizer())


def test_a_large_decoder_gets_blocks(monkeypatch):
    monkeypatch.setattr(consumer, "_MOST_FLOAT_BYTES", 1000)
    model = with_weights("g (float[n, 64] x) => (float[n, 64] y) { y = MatMul(x, w) }", w=np.eye(64))
    report = onnxpass.Pipeline(f"quantize{{int8,activations=none}},{TARGET}")(model).report.steps[-1].report
    assert [node.op_type for node in model.graph] == ["MatMulNBits"]
    assert "int8 in blocks is for WebGPU" in report.notes[0]


@pytest.mark.slow
def test_the_decoder_keeps_as_many_logits_as_asked_and_calibrates(tmp_path, command):
    model = small_llama()
    model.save_pretrained("in")
    words().save_pretrained("in")
    flags = ("--types", "fp32,q8", "--activations", "none", "--calibrate", "--target", "Transformers.JS")
    outcome = command("export", "in", "-o", "in", *flags)
    assert "weights with compensated rounding" in outcome.out
    assert transformers.AutoModelForCausalLM.from_pretrained("in").config.model_type == "llama"
    ids = np.array([[5, 9, 20, 7]])
    feeds = {"input_ids": ids, "attention_mask": np.ones_like(ids), "position_ids": np.arange(4)[None]}
    feeds |= {f"past_key_values.0.{kind}": np.zeros((1, 2, 0, 16), np.float32) for kind in ("key", "value")}
    expected = model(torch.tensor(ids)).logits.detach().numpy()
    for count in (0, 1, 3, 9):
        found, *_ = results(tmp_path / "in/onnx/model.onnx", feeds | {"num_logits_to_keep": np.array(count)})
        np.testing.assert_allclose(found, expected[:, -count:], atol=1e-4)


@pytest.mark.parametrize(
    ("model_type", "options", "message"),
    [
        ("mamba", {}, "no such type of model for text-generation: mamba"),
        ("t5", {"task": "feature-extraction"}, "no such type of model for feature-extraction: t5"),
        ("llama", {"dtype": "float16"}, "--precision float16"),
        ("llama", {"data_format": "safetensors"}, "end in _data"),
        ("llama", {"types": "q3"}, "choose from fp32"),
        ("llama", {"types": "q8", "passes": "target{genai}"}, "add --target transformers.js"),
        ("llama", {"types": "q8", "passes": f"quantize{{int4}},{TARGET}"}, "leave out --precision"),
    ],
)
def test_refusals_before_the_capture(tmp_path, model_type, options, message):
    build(model_type).save_pretrained(tmp_path / "in")
    with pytest.raises(onnxpass.InputError, match=message):
        export(tmp_path / "in", tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"passes": f"quantize{{fp8}},{TARGET}"}, "no type for float8"),
        ({"max_shard_size": 1, "size_threshold": 1}, "data files, and the target reads at most 5"),
        ({"passes": f"rename{{input_ids=ids}},{TARGET}"}, "looks for input_ids"),
    ],
)
def test_refusals_of_the_finished_graph(tmp_path, monkeypatch, one_capture, options, message):
    monkeypatch.setattr(TransformersJsFolder, "most_data_files", 5)
    with pytest.raises(onnxpass.InputError, match=message):
        export(small_llama(), tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()


def with_weights(text, **weights):
    proto = ir.to_proto(parse_model(text))
    proto.graph.initializer.extend(onnx.numpy_helper.from_array(np.float32(x), n) for n, x in weights.items())
    return ir.from_proto(proto)


def gets_dynamic_activations(model):
    step, _ = onnxpass.Pipeline(f"quantize{{int8}},{TARGET}")(model).report.steps
    op_types = {node.op_type for node in model.graph}
    assert "DequantizeLinear" not in op_types
    assert f"activations={'dynamic' if 'MatMulInteger' in op_types else 'none'}" in step.text
    return "MatMulInteger" in op_types


@pytest.mark.parametrize("outlier", [1, 3000])
def test_an_outlier_of_one_special_token_rules_out_dynamic_activations(outlier):
    random = np.random.default_rng(0)
    table, w = random.normal(size=(2000, 64)), random.normal(size=(64, 64))
    table[1, 0] = outlier
    w[0] = 0
    text = "g (int64[b, n] ids) => (float[b, n, 64] y) { rows = Gather(table, ids) y = MatMul(rows, w) }"
    assert gets_dynamic_activations(with_weights(text, table=table, w=w)) == (outlier == 1)


@pytest.mark.parametrize("outlier", [0, 3000])
def test_an_outlier_of_silence_rules_them_out_too(outlier):
    w = np.random.default_rng(0).normal(size=(64, 64))
    w[-1] = 0
    text = """g (float[n, 64] x) => (float[n, 64] y) {
        is_silent = Equal(x, zero)
        spike = Where(is_silent, peak, zero) loud = Add(x, spike) y = MatMul(loud, w)
    }"""
    model = with_weights(text, zero=0, peak=[0] * 63 + [outlier], w=w)
    assert gets_dynamic_activations(model) == (not outlier)


@pytest.mark.parametrize(("limit", "is_dynamic"), [(None, True), (0.012, False)])
def test_the_trial_keeps_to_the_limits_that_the_pass_has(limit, is_dynamic):
    random = np.random.default_rng(0)
    w = random.normal(size=(64, 64))
    w[0] = 0
    samples = [{"x": np.float32(random.normal(size=(64, 64)))} for _ in range(8)]
    for sample in samples:
        sample["x"][0, 0] = 170
    model = with_weights("g (float[n, 64] x) => (float[n, 64] y) { y = MatMul(x, w) }", w=w)
    step = onnxpass.passes.Quantize("int8", data=samples, max_error=limit)
    report = onnxpass.Pipeline(step, TARGET)(model).report.steps[0].report
    assert report.quantized == {"int8": 1}
    assert bool(report.activations) == is_dynamic


def test_a_soft_cap_that_webgpu_would_ignore_is_refused():
    model = parse_model(
        """g (float[1, n, 16] x, float[1, 1, p, 16] past, int32[1] last, int32 total) => (float[1, n, 16] y) {
            y, k, v = com.microsoft.GroupQueryAttention<num_heads=1, kv_num_heads=1, softcap=50.0>(
                x, x, x, past, past, last, total)
        }"""
    )
    with pytest.raises(onnxpass.PassError, match="ignores the soft cap"):
        onnxpass.Pipeline(TARGET)(model)
