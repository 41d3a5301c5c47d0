"""State other than whole keys and values: one graph serves a prompt, later tokens and a padded batch."""

import runpy
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

import onnxpass
from benchmarks.architectures import build, randomized, tiny_config
from onnxpass.exporter.hf.capture.all_parts import make_plan
from onnxpass.exporter.hf.capture.input_specs import InputFactory
from onnxpass.exporter.hf.loading.source import load
from onnxpass.graph.state import recorded_state

GENERATE = runpy.run_path(str(Path(__file__).parents[4] / "examples" / "generate.py"))
IDS = torch.tensor([[5, 9, 20, 7, 11, 90, 33], [1, 1, 1, 30, 8, 64, 21]])
MASK = (IDS != 1).long()
LATENT = {"kv_lora_rank": 8, "q_lora_rank": 8, "qk_rope_head_dim": 8, "num_key_value_heads": 4}
# With few heads, many scores are exactly zero, and PyTorch breaks those ties differently at each length.
INDEXER = {"index_n_heads": 32, "index_head_dim": 8, "index_topk": 3}


def tiny(model_type, **settings):
    return randomized(transformers.AutoModelForCausalLM.from_config(tiny_config(model_type, **settings)))


def assert_generates_like_pytorch(model, folder):
    tokens = GENERATE["greedy"](GENERATE["causal_steps"](folder, IDS.numpy(), MASK.numpy()), 6)
    expected = model.generate(IDS, attention_mask=MASK, max_new_tokens=6, do_sample=False, eos_token_id=None)
    assert tokens.tolist() == expected[:, IDS.shape[1] :].tolist()


@pytest.mark.slow
def test_a_hybrid_records_its_state_and_survives_rolling_and_half_precision(tmp_path):
    model = build("qwen3_5_text")
    exported = onnxpass.export_pretrained(model, tmp_path, passes="to-functions{auto}", verify=True)
    assert exported.parts[0].copied_blocks == 2
    assert_generates_like_pytorch(model, tmp_path)
    graph = onnxpass.load(tmp_path / "model.onnx")
    assert [(p.input, p.axis, p.first) for p in recorded_state(graph)[:3]] == [
        ("past_key_values.0.conv_state", None, "zeros"),
        ("past_key_values.0.recurrent_state", None, "zeros"),
        ("past_key_values.1.key", 2, "empty"),
    ]
    onnxpass.Pipeline("roll")(graph)
    assert "Scan" in [node.op_type for node in graph.graph]
    assert onnxpass.verify(tmp_path / "model.onnx", graph)
    onnxpass.Pipeline("convert-precision{float16}")(graph)
    assert onnxpass.verify(tmp_path / "model.onnx", graph, max_error=0.02)


@pytest.mark.slow
@pytest.mark.parametrize("model_type", ["mamba", "mamba2"])
def test_a_model_without_attention_generates(tmp_path, model_type):
    model = build(model_type)
    onnxpass.export_pretrained(model, tmp_path, verify=True)
    assert_generates_like_pytorch(model, tmp_path)


@pytest.mark.parametrize(
    ("model_type", "settings", "kinds"),
    [
        (
            "kimi_linear",
            {**LATENT, "layer_types": ["linear_attention", "full_attention"], "linear_head_dim": 8},
            {"conv_state", "recurrent_state"},
        ),
        (
            "deepseek_v4",
            {**INDEXER, "layer_types": ["compressed_sparse_attention"] * 2, "head_dim": 16, "o_groups": 2},
            {"compressor_groups", "compressor_tail", "indexer_groups", "indexer_tail"},
        ),
        ("glm_moe_dsa", LATENT | INDEXER, {"indexer_groups"}),
    ],
)
@torch.no_grad()
def test_what_is_captured_computes_the_uncached_logits(model_type, settings, kinds):
    plan = make_plan(load(tiny(model_type, **settings)), uniform_cache=False)
    (part,) = plan.parts
    assert {piece.kind for piece in part.state} == {"key", "value", *kinds}
    sample = plan.sample(InputFactory(plan.model), {"batch_size": 3, "sequence_length": 18})
    expected = plan.expected(sample)
    actual = plan.actual(lambda name, inputs: part.call(inputs), sample, expected)
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.slow
def test_a_sparse_attention_is_right_below_and_past_its_budget(tmp_path):
    model = tiny("glm_moe_dsa", **LATENT, **INDEXER | {"index_topk": 6}, num_hidden_layers=1)
    assert onnxpass.export_pretrained(model, tmp_path, verify=True).verification


def test_layers_that_read_anothers_cache_have_no_state():
    plan = make_plan(load(build("gemma3n_text")), uniform_cache=False)
    assert {piece.layer for piece in plan.parts[0].state} == {0, 1}


@pytest.mark.slow
def test_a_window_cache_stays_short_while_dynamic_rope_stretches(tmp_path):
    rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 100.0}
    model = build("mistral", max_position_embeddings=9, rope_parameters=rope)
    onnxpass.export_pretrained(model, tmp_path, window_cache=True, verify=True)
    assert_generates_like_pytorch(model, tmp_path)
    part = GENERATE["Part"](tmp_path / "model.onnx")
    inputs = {"input_ids": IDS.numpy(), "attention_mask": MASK.numpy(), "position_ids": np.zeros_like(IDS)}
    assert part(**inputs, **part.first_state(2))["present.0.window_key"].shape[2] == 5
    report = onnxpass.Pipeline("fuse,target{genai}")(onnxpass.load(tmp_path / "model.onnx")).report
    assert any("keeps only a window" in note for note in report.steps[0].report.notes)


@pytest.mark.parametrize("settings", [{}, {"sliding_window": 64}])
def test_a_window_cache_needs_a_window_that_a_mask_applies(tmp_path, settings):
    with pytest.raises(onnxpass.InputError, match="leave out --window-cache"):
        onnxpass.export_pretrained(build("llama", **settings), tmp_path, window_cache=True)


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [("gemma2", {"sliding_window": 4}), ("llama4_text", {"attention_chunk_size": 4})],
)
@torch.no_grad()
def test_a_window_cache_keeps_the_logits_of_sliding_and_chunked_layers(model_type, settings):
    model = tiny(model_type, **settings)
    plan = make_plan(load(model), uniform_cache=False, window_cache=True)
    sample = plan.sample(InputFactory(plan.model), {"batch_size": 3, "sequence_length": 18})
    expected = plan.expected(sample)
    actual = plan.actual(lambda name, inputs: plan.parts[0].call(inputs), sample, expected)
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)


def test_a_window_cache_is_found_where_the_model_builds_its_own_mask():
    plan = make_plan(load(build("gemma3")), uniform_cache=False, window_cache=True)
    assert "window_key" in {piece.kind for piece in plan.parts[-1].state}


def test_a_state_that_no_shared_function_updates_is_refused(tmp_path, monkeypatch):
    module = transformers.models.lfm2.modeling_lfm2

    def convolve_by_hand(self, hidden_states, cache=None, **_):
        cache.update_conv_state(hidden_states.transpose(1, 2), self.layer_idx, conv_kernel_size=3)
        return hidden_states

    model = build("lfm2")
    monkeypatch.setattr(module.Lfm2ShortConv, "forward", convolve_by_hand)
    with pytest.raises(onnxpass.ExportError, match="convolution state with code of its own"):
        onnxpass.export_pretrained(model, tmp_path)


@pytest.mark.slow
def test_a_decoder_takes_the_image_features_of_its_first_layers(tmp_path):
    exported = onnxpass.export_pretrained(build("qwen3_vl"), tmp_path, verify=True)
    vision, _, decoder = exported.parts
    assert vision.outputs == ("image_features", "deepstack_features")
    assert "deepstack_embeds" in decoder.inputs
