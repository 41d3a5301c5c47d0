"""A quantized checkpoint's codes reach each target unchanged, in a form that it runs."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest
import torch

import onnxpass
from benchmarks.architectures import build
from onnxpass import Pipeline
from onnxpass.graph.walking import all_nodes
from onnxpass.tensors import layouts, recipes, tiles
from onnxpass.tensors.dequantizing import Dequantized, Quantized, blocks, quantized_behind
from tests.exporter.hf.loading import checkpoints
from tests.exporter.hf.loading.checkpoints import TOKENS, distance, logits_of, save_quantized
from tests.support import needs, results

pytestmark = needs("onnxruntime", "1.28")

T = ir.DataType
K, N = 192, 64
X = np.random.default_rng(0).standard_normal((3, K), np.float32)


def weight(element=T.UINT4, size=64, *, zeros=False, shuffled=False, magnitude=0.01, seed=0, shape=(N, K)):
    """A lazy weight, and its numbers as numpy computes them."""
    random = np.random.default_rng(seed)
    groups = (random.permutation(shape[1]) if shuffled else np.arange(shape[1])) // size
    count = 1 << element.bitwidth
    codes = random.integers(0, 100 if element == T.FLOAT8E4M3FN else count, shape, np.uint8)
    scales = (magnitude * (1 + random.random((shape[0], groups.max() + 1)))).astype(np.float32)
    points = random.integers(0, count, scales.shape, np.uint8) if zeros else np.full(scales.shape, count // 2)
    is_float = element.is_floating_point()
    numbers = (
        codes.view(element.numpy()).astype(float) if is_float else codes.astype(float) - points[:, groups]
    )
    parts = ir.Tensor(codes), ir.Tensor(scales), ir.Tensor(points) if zeros else None
    lazy = Dequantized(Quantized(element, *parts, (blocks(shape[0], 1), groups)))
    return lazy, numbers * scales[:, groups]


def layers(*weights, dtype=T.FLOAT, pinned=False):
    """A model that calls one linear layer with each weight, and the results that it should give."""
    kind = dtype.name.lower()
    names = [f"w{at}" for at in range(len(weights))]
    inputs, outputs = (", ".join(f"{kind}{form}{w}" for w in names) for form in (f"[{N},{K}] ", f"[3,{N}] y"))
    calls = " ".join(f"y{w} = local.F(x, {w})" for w in names)
    model = ir.from_onnx_text(f"""<ir_version: 10, opset_import: ["": 18, "local": 1]>
        g ({kind}[3,{K}] x, {inputs}) => ({outputs}) {{ {calls} }}
        <domain: "local", opset_import: ["": 18]>
        F (a, b) => (c) {{ t = Transpose<perm=[1,0]>(b) c = MatMul(a, t) }}
    """)
    for lazy, _ in weights:
        value = model.graph.inputs.pop(1)
        value.const_value = recipes.cast(lazy, dtype)
        model.graph.register_initializer(value)
    if pinned:
        next(iter(model.functions.values())).metadata_props["onnxpass.pinned"] = "1"
    return model, [X @ numbers.T for _, numbers in weights]


def repacked(model, expected, passes, *, tolerance=1e-5):
    """Run the passes, check the results, and return the report and the op types."""
    steps = Pipeline(passes)(model).report.steps
    onnx.checker.check_model(ir.to_proto(model), full_check=True)
    x = X.astype(model.graph.inputs[0].dtype.numpy())
    for actual, wanted in zip(results(model, {"x": x}), expected, strict=True):
        np.testing.assert_allclose(actual, wanted, atol=tolerance * np.abs(wanted).max())
    (report,) = (step.report for step in steps if step.name == "repack")
    return report, {node.op_type for node in all_nodes(model)}


KINDS = {
    "int4": {},
    "int4 with zero points": {"zeros": True},
    "int4 act-order": {"zeros": True, "shuffled": True},
    "int4 with a short last group": {"size": 128, "zeros": True, "shuffled": True},
    "int4 in rows": {"size": K},
    "int4 in groups of 24": {"size": 24},
    "int8": {"element": T.UINT8, "zeros": True},
    "int8 in rows": {"element": T.UINT8, "size": K, "zeros": True},
    "float8e4m3fn": {"element": T.FLOAT8E4M3FN, "size": 128},
    "float8e4m3fn in rows": {"element": T.FLOAT8E4M3FN, "size": K},
    "float4e2m1": {"element": T.FLOAT4E2M1, "size": 32},
}


@pytest.mark.parametrize("target", ["", ",target{onnxruntime}", ",convert-opset{19}"])
@pytest.mark.parametrize("kind", KINDS)
def test_onnxruntime_computes_the_checkpoints_numbers(kind, target):
    model, expected = layers(*(weight(**KINDS[kind], seed=seed) for seed in range(2)))
    report, ops = repacked(model, expected, f"repack{target}")
    dtype = kind.split()[0]
    is_widened = dtype == "float4e2m1" or (dtype == "int4" and "opset" in target)
    assert report.packed == {"int8" if is_widened else dtype: 2} and not report.warnings
    assert ("MatMulNBits" in ops) == ("onnxruntime" in target and dtype == "int4" and "24" not in kind)


@pytest.mark.parametrize("kind", KINDS)
def test_openvino_runs_every_kind_packed(kind):
    openvino = pytest.importorskip("openvino")
    model, (expected,) = layers(weight(**KINDS[kind]))
    assert Pipeline("repack,target{openvino}")(model).report.steps[0].report.packed == {kind.split()[0]: 1}
    core = openvino.Core()
    exact = {"INFERENCE_PRECISION_HINT": "f32", "DYNAMIC_QUANTIZATION_GROUP_SIZE": "0"}
    actual = core.compile_model(core.read_model(ir.to_proto(model).SerializeToString()), "CPU", exact)(X)[0]
    np.testing.assert_allclose(actual, expected, atol=1e-5 * np.abs(expected).max())


@pytest.mark.parametrize("kind", ["int4", "int4 act-order", "int8 in rows", "float8e4m3fn", "float4e2m1"])
def test_tensorrt_builds_them(kind):
    from tests.targets.tensorrt.network import Network

    model, expected = layers(*(weight(**KINDS[kind], seed=seed) for seed in range(2)))
    report, _ = repacked(model, expected, "repack,target{tensorrt}")
    network = Network(model)
    assert sum(report.packed.values()) == 2 and not network.error and network.builds()


@pytest.mark.parametrize("target", ["", ",target{onnxruntime}"])
@pytest.mark.parametrize(
    "other", [{"zeros": True, "shuffled": True, "size": 16}, {"element": T.UINT8}, None], ids=str
)
def test_the_calls_of_one_body_may_differ(other, target):
    second = weight(**other or {}, seed=1)
    if other is None:
        second = ir.Tensor(second[1].astype(np.float32)), second[1]
    report, _ = repacked(*layers(weight(), second), f"repack{target}")
    assert sum(report.packed.values()) == (2 if other else 1) and not report.warnings


def test_a_pinned_function_keeps_its_inputs():
    report, _ = repacked(*layers(weight(zeros=True), pinned=True), "repack,target{onnxruntime}")
    assert report.packed == {"int4": 1}
    report, _ = repacked(*layers(weight(shuffled=True), pinned=True), "repack")
    assert not report.packed and "written as floats" in report.warnings[0]


@pytest.mark.parametrize("target", ["", ",target{onnxruntime}"])
@pytest.mark.parametrize("kind", [{"zeros": True}, {"element": T.FLOAT8E4M3FN, "magnitude": 2e-6}], ids=str)
def test_float16_keeps_scales_that_it_could_not_hold(kind, target):
    report, _ = repacked(*layers(weight(**kind), dtype=T.FLOAT16), f"repack{target}", tolerance=2e-3)
    assert report.packed


def test_quantize_rounds_only_what_is_wider_than_it_is_asked_for():
    lazy, numbers = weight(zeros=True)
    report, _ = repacked(*layers((lazy, numbers)), "quantize{int4},repack")
    assert report.packed == {"int4": 1}
    for passes, kind in (("quantize{int4},repack", T.UINT8), ("repack{float},quantize{int4}", T.UINT4)):
        model, expected = layers(weight(kind))
        report, _ = repacked(model, expected, passes, tolerance=0.2)
        assert not report.packed and not report.warnings
        assert T.INT4 in {value.dtype for value in model.graph.initializers.values()}


def test_fast_rounds_the_activations():
    model, expected = layers(weight(T.UINT8, zeros=True))
    repacked(model, expected, "repack{fast},target{onnxruntime}", tolerance=0.03)
    assert [
        n.attributes.get_int("accuracy_level") for n in all_nodes(model) if n.op_type == "MatMulNBits"
    ] == [4]


def test_codes_follow_the_moves_that_loading_makes(monkeypatch):
    monkeypatch.setattr(tiles, "TILE_ELEMENTS", 500)
    (a, x), (b, y) = weight(shuffled=True, zeros=True), weight(shuffled=True)
    stack = layouts.concatenated([layouts.reshaped(part, (1, N, K)) for part in (a, b)], 0)
    heads = layouts.transposed(layouts.reshaped(stack, (2, 4, 16, K)), (0, 2, 1, 3))
    window = (slice(40, 100), slice(10, 150))
    moved = layouts.sliced(layouts.reshaped(heads, (2 * N, K)), window)
    expected = np.stack([x, y]).reshape(2, 4, 16, K).transpose(0, 2, 1, 3).reshape(2 * N, K)[window]
    np.testing.assert_allclose(Dequantized(quantized_behind(moved)).numpy(), expected, rtol=1e-6)
    assert quantized_behind(layouts.concatenated([a, weight(shuffled=True, seed=1)[0]], 0)) is None
    assert quantized_behind(recipes.elementwise(np.abs, T.FLOAT, a)) is None


def export(folder, passes, **options):
    exported = onnxpass.export_pretrained(
        folder / "in", folder / "out", passes=passes, verify=True, **options
    )
    (report,) = (step.report for step in exported.parts[0].passes if step.name == "repack")
    return report


@pytest.mark.slow
@pytest.mark.parametrize(
    ("layout", "passes", "options", "tolerance"),
    [
        (checkpoints.gptq(shuffled=True), "to-functions{auto},fuse,target{onnxruntime}", {}, 1e-4),
        (checkpoints.awq(), "convert-precision{float16}", {}, 0.03),
        (checkpoints.fp8([32, 32]), "", {"dtype": "float16"}, 0.03),
    ],
)
def test_an_export_stays_packed(layout, passes, options, tolerance, tmp_path):
    expected = save_quantized(
        checkpoints.llama(num_hidden_layers=2 if "fuse" in passes else 1), tmp_path / "in", layout
    )
    report = export(tmp_path, passes, **options)
    assert report.packed and not report.warnings
    assert distance(logits_of(tmp_path / "out/model.onnx"), expected(TOKENS).logits) < tolerance
    assert "quantization_config" not in (tmp_path / "out/config.json").read_text()


@pytest.mark.slow
def test_packed_experts_reach_onnxruntimes_kernel(tmp_path):
    model = build("mixtral", num_hidden_layers=1, **checkpoints.WIDE)
    expected = save_quantized(model, tmp_path / "in", checkpoints.awq())
    assert not export(tmp_path, "target{onnxruntime}").warnings
    path = tmp_path / "out/model.onnx"
    assert "QMoE" in {node.op_type for node in all_nodes(onnxpass.load(path))}
    assert distance(logits_of(path), expected(TOKENS).logits) < 1e-3


@pytest.mark.slow
@pytest.mark.parametrize("passes", ["", "target{tensorrt}"])
def test_mxfp4_experts_stay_narrow_whether_routed_or_dense(passes, tmp_path):
    expected = checkpoints.save_mxfp4(tmp_path / "in")
    report = export(tmp_path, passes)
    assert report.packed == {"int8": 2 * expected.config.num_local_experts} and not report.warnings
    assert distance(logits_of(tmp_path / "out/model.onnx"), expected(TOKENS).logits) < 1e-3


@pytest.mark.slow
def test_genai_decodes_a_checkpoint_whose_other_weights_were_quantized_too(tmp_path):
    genai = pytest.importorskip("onnxruntime_genai")
    expected = save_quantized(checkpoints.llama(num_hidden_layers=1), tmp_path / "in", checkpoints.awq())
    assert not export(tmp_path, "fuse,quantize{int8},target{genai}").warnings
    model = genai.Model(str(tmp_path / "out"))
    generator = genai.Generator(model, genai.GeneratorParams(model))
    generator.append_tokens(np.int32(TOKENS))
    assert distance(torch.tensor(generator.get_logits()).flatten(), expected(TOKENS).logits[0, -1]) < 0.2
