"""A mixture of experts through transformers' interface, against PyTorch."""

import pytest
import torch
import transformers

import onnxpass
from benchmarks import consumers
from benchmarks.architectures import build, randomized, tiny_config
from onnxpass.exporter.hf.capture.plans import plan_for
from onnxpass.exporter.hf.loading.source import load
from tests.passes.optimizing import ops
from tests.support import needs

pytestmark = pytest.mark.slow


def tiny(model_type, **settings):
    config = tiny_config(model_type, num_hidden_layers=1, **settings)
    return randomized(transformers.AutoModelForCausalLM.from_config(config))


@pytest.fixture(scope="module")
def mixtral(tmp_path_factory):
    """A model, and its verified export from a checkpoint that has a tensor for each expert."""
    folder = tmp_path_factory.mktemp("mixtral")
    model = build("mixtral", hidden_size=64, intermediate_size=64, num_local_experts=8)
    model.save_pretrained(folder / "in")
    onnxpass.export_pretrained(folder / "in", folder, passes="to-functions{auto}", verify=True)
    return model, folder / "model.onnx"


def test_each_expert_has_its_own_weights_and_all_layers_share_the_functions(mixtral):
    model, path = mixtral
    exported = onnxpass.load(path)
    assert sorted(f.name for f in exported.functions.values()) == [
        "GroupedGemm",
        "MixtralDecoderLayer",
        "SortByExpert",
    ]
    stored = exported.graph.initializers["model.layers.1.mlp.experts.gate_up_proj.5"].const_value
    assert torch.equal(torch.tensor(stored.numpy()), model.model.layers[1].mlp.experts.gate_up_proj[5])


@needs("onnxruntime", "1.32")
@pytest.mark.parametrize(
    ("flags", "op"),
    [
        ("--fuse --quantize int4 --target onnxruntime", "QMoE"),
        ("--quantize int4 --precision float16 --target genai", "QMoE"),
        ("--precision float16 --quantize int4", "DequantizeLinear"),
        ("-p target{onnxruntime,moe=true}", "MoE"),
        ("--roll", "Gemm"),
        ("--opset 13", "Gemm"),
    ],
)
def test_later_passes_verify(mixtral, command, flags, op):
    outcome = command("run", mixtral[1], "-o", "out.onnx", *flags.split(), "--verify")
    assert outcome.status == 0, outcome
    made = ops(onnxpass.load("out.onnx"))
    assert op in made and ("Attention" in made) == ("--fuse" in flags)


def test_openvino_runs_the_routed_form(mixtral, command):
    model, path = mixtral
    assert command("run", path, "-o", "out.onnx", "--target", "openvino").status == 0
    assert consumers.error_in_openvino(plan_for(load(model)), {"model": "out.onnx"}) < 1e-4


def test_tensorrt_is_told_to_get_the_dense_form(mixtral, command):
    outcome = command("run", mixtral[1], "-o", "out.onnx", "--target", "tensorrt")
    assert "--dense-experts" in outcome.out + outcome.err


def test_tensorrt_gets_the_dense_form_and_parses_it_quantized(tmp_path):
    model = tiny("mixtral", hidden_size=64, intermediate_size=64)
    passes = "convert-precision{float16},quantize{int4},target{tensorrt}"
    exported = onnxpass.export_pretrained(model, tmp_path, passes=passes, verify=True)
    report = next(step.report for step in exported.parts[0].passes if step.name == "quantize")
    assert not [weight for weight in report.left if "experts" in weight.name]
    assert not exported.parts[0].functions
    pytest.importorskip("tensorrt_rtx")
    assert not consumers.rejection_by_tensorrt(tmp_path / "model.onnx")


@needs("onnxruntime", "1.32")
def test_transposed_experts_with_biases_and_a_limit_become_moe(tmp_path):
    model = tiny("gpt_oss", layer_types=["full_attention"])
    model.model.layers[0].mlp.experts.limit = 0.5
    onnxpass.export_pretrained(model, tmp_path, passes="target{onnxruntime,moe=true}", verify=True)
    assert "MoE" in ops(onnxpass.load(tmp_path / "model.onnx"))


@pytest.mark.skipif("ergo" not in transformers.CONFIG_MAPPING, reason="needs a newer transformers")
def test_ungated_experts_with_a_norm_of_their_own(tmp_path):
    exported = onnxpass.export_pretrained(tiny("ergo", num_dense_blocks=0), tmp_path, verify=True)
    assert exported.parts[0].functions


def test_pytorch_follows_a_choice_that_float16_flips(tmp_path):
    model = tiny("mixtral", num_experts_per_tok=1)
    router = model.model.layers[0].mlp.gate.weight.data
    router[1::2] = router[::2] + 1e-4 * torch.randn_like(router[::2])
    exported = onnxpass.export_pretrained(model, tmp_path, dtype="float16", verify=True)
    assert "choices of a TopK" in exported.verification.notes[0]
