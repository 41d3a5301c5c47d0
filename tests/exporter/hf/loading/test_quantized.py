"""Quantized checkpoints load as the floats that they stand for, or are refused with the cause."""

import json

import pytest
import torch

import onnxpass
from benchmarks.architectures import build
from onnxpass.errors import InputError, VerificationError
from onnxpass.exporter.hf.loading.quantized import formats
from onnxpass.exporter.hf.loading.source import ON_DISK, load
from onnxpass.tensors import tiles
from tests.exporter.hf.loading import checkpoints
from tests.exporter.hf.loading.checkpoints import (
    awq,
    compressed,
    edit_json,
    edit_tensors,
    fp8,
    gptq,
    llama,
    save_quantized,
)

pytestmark = pytest.mark.filterwarnings("error::onnxpass.exporter.messages.ExportWarning")

LAYOUTS = {
    **{f"gptq {bits} bits": gptq(bits) for bits in (2, 3, 4, 8)},
    "gptq symmetric": gptq(symmetric=True),
    "gptq act-order": gptq(shuffled=True),
    "gptq v2, a short last group": gptq(size=64, version="gptq_v2"),
    "awq": awq(),
    "compressed": compressed(),
    "compressed act-order with zero points": compressed(symmetric=False, shuffled=True),
    "compressed 6 bits": compressed(6, symmetric=False),
    "int8 rows": checkpoints.int8_rows(),
    "fp8": fp8(),
    "fp8 tiles with short edges": fp8([48, 48]),
    "nvfp4": checkpoints.nvfp4(),
}
UP = "model.layers.0.mlp.up_proj"


def assert_loads_as(folder, expected):
    """Both decoders give exactly the expected weights."""
    source = load(folder)
    assert source.weights == ON_DISK and not hasattr(source.model.config, "quantization_config")
    for model in (source.model, source.reference.load()):
        weights = model.state_dict()
        for name, weight in expected.state_dict().items():
            assert torch.equal(weights[name], weight), name


@pytest.mark.parametrize("name", LAYOUTS)
def test_each_format_is_decoded_exactly_in_tiles(name, tmp_path, monkeypatch):
    expected = save_quantized(llama(num_hidden_layers=1), tmp_path, LAYOUTS[name])
    monkeypatch.setattr(tiles, "TILE_ELEMENTS", 700)
    assert_loads_as(tmp_path, expected)


def test_a_conv1d_gets_its_weight_transposed_even_if_it_is_square(tmp_path):
    def chosen(name):
        return ".c_" in name and name.endswith("weight")

    model = build("gpt2", n_layer=1)
    assert_loads_as(tmp_path, save_quantized(model, tmp_path, gptq(), chosen=chosen, by_inputs=True))


def test_experts_are_decoded_whether_they_are_saved_apart_or_stacked(tmp_path):
    model = build("mixtral", num_hidden_layers=1)
    assert_loads_as(tmp_path / "apart", save_quantized(model, tmp_path / "apart", gptq(size=16)))
    assert_loads_as(tmp_path / "stacked", checkpoints.save_mxfp4(tmp_path / "stacked"))


def test_a_gptq_zero_point_of_zero_has_borrowed_from_its_neighbor(tmp_path):
    expected = save_quantized(llama(num_hidden_layers=1), tmp_path, gptq(version="gptq_v2"))

    def to_first_version(tensors):
        for name in [name for name in tensors if name.endswith("qzeros")]:
            lowest = tensors[name] & 15
            weight = expected.get_parameter(name.replace("qzeros", "weight"))
            weight[::8] += (
                lowest * tensors[name.replace("qzeros", "scales")][:, ::8].float()
            ).T.repeat_interleave(32, 1)
            tensors[name] -= lowest + 0x11111111

    edit_tensors(tmp_path / "model.safetensors", to_first_version)
    edit_json(tmp_path / "config.json", quantization_config=gptq()[1])
    assert_loads_as(tmp_path, expected)


def test_what_autogptq_writes_is_read(tmp_path):
    """It has its own names for both files, and gives every layer a bias."""
    expected = save_quantized(llama(num_hidden_layers=1), tmp_path, gptq())
    settings = {"bits": 4, "group_size": 32, "desc_act": False}
    (tmp_path / "quantize_config.json").write_text("\ufeff" + json.dumps(settings), encoding="utf-8")
    edit_json(tmp_path / "config.json", quantization_config=None)
    file = (tmp_path / "model.safetensors").rename(tmp_path / "gptq_model-4bit-32g.safetensors")
    edit_tensors(file, lambda tensors: tensors.update({f"{UP}.bias": torch.zeros(96)}))
    assert_loads_as(tmp_path, expected)
    edit_tensors(file, lambda tensors: tensors[f"{UP}.bias"].fill_(1))
    with pytest.raises(InputError, match=r"up_proj\.bias"):
        load(tmp_path)


@pytest.mark.parametrize(
    ("layout", "settings", "complaint"),
    [
        (gptq(), {"checkpoint_format": "marlin"}, "format=marlin"),
        (gptq(), {"checkpoint_format": "gptq_v2", "format": "gptq"}, "both checkpoint_format=gptq_v2 and"),
        (gptq(), {"bits": 8}, "qzeros have 4 bits"),
        (gptq(), {"rotation": "hadamard"}, "not understood.*--ignore 'rotation'"),
        (awq(), {"version": "gemv"}, "version=gemv"),
        (awq(), {"group_size": 128}, "do not fit the settings"),
        (awq(), {"quant_method": "gptq", "version": None}, "as gptq"),
        (compressed(), {"format": "marlin-24"}, "format=marlin-24"),
        (compressed(), {"transform_config": {"config_groups": {"R1": {}}}}, "transform_config"),
        (compressed(), {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparsity_config"),
        (fp8([48, 48]), {"weight_block_size": None}, "do not fit the settings"),
        (fp8(), {"quant_method": "modelopt", "quant_algo": "W4A8_AWQ"}, "quant_algo=W4A8_AWQ"),
    ],
)
def test_settings_that_are_not_understood_are_refused(layout, settings, complaint, tmp_path):
    save_quantized(llama(num_hidden_layers=1), tmp_path, layout, **settings)
    with pytest.raises(InputError, match=complaint):
        load(tmp_path)


@pytest.mark.parametrize(
    ("layout", "edit", "complaint"),
    [
        (gptq(), lambda t: t.pop(f"{UP}.qzeros"), "up_proj.weight.*lacks qzeros"),
        (gptq(shuffled=True), lambda t: t.pop(f"{UP}.g_idx"), "up_proj.weight.*lacks g_idx"),
        (compressed(shuffled=True), lambda t: t.pop(f"{UP}.weight_g_idx"), "lacks g_idx"),
        (compressed(symmetric=False), lambda t: t.pop(f"{UP}.weight_zero_point"), "lacks its zero points"),
        (gptq(), lambda t: t[f"{UP}.g_idx"].add_(1), "g_idx does not fit"),
        (awq(), lambda t: t.update({f"{UP}.input_scale": torch.ones(64)}), "input_scale"),
        (fp8(), lambda t: t.pop(f"{UP}.weight_scale"), "up_proj.weight.*has no scales"),
        (fp8(), lambda t: t.update({f"{UP}.weight": t[f"{UP}.weight"].float()}), "stored as float"),
        (fp8(), lambda t: t.update({f"{UP}.pre_quant_scale": torch.ones(64)}), "pre_quant_scale"),
    ],
)
def test_tensors_that_do_not_fit_are_refused(layout, edit, complaint, tmp_path):
    save_quantized(llama(num_hidden_layers=1), tmp_path, layout)
    edit_tensors(tmp_path / "model.safetensors", edit)
    with pytest.raises(InputError, match=complaint):
        load(tmp_path)


def test_sharing_the_files_is_refused(tmp_path):
    save_quantized(llama(num_hidden_layers=1), tmp_path, gptq())
    with pytest.raises(InputError, match="--share-data cannot point at quantized"):
        onnxpass.export_pretrained(tmp_path, tmp_path, share_data=True)


@pytest.mark.slow
def test_verifying_sees_a_mistake_in_the_decoding(tmp_path, monkeypatch):
    save_quantized(llama(num_hidden_layers=1), tmp_path / "in", awq())
    monkeypatch.setattr(formats, "_AWQ_FIELDS", formats._AWQ_FIELDS.argsort())
    with pytest.raises(VerificationError, match="other numbers"):
        onnxpass.export_pretrained(tmp_path / "in", tmp_path / "out", verify=True)
