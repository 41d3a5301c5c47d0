"""A model that only refers to its data notices when that data has been saved again."""

import shutil

import numpy as np
import onnx_ir as ir
import pytest
from safetensors.numpy import save_file

import onnxpass
from onnxpass.storage import shared_files
from onnxpass.storage.read.safetensors import read_safetensors
from onnxpass.testing import parse_model

WEIGHTS = {"w": np.arange(4 << 20, dtype=np.float32).reshape(4, -1), "b": np.ones(1, np.float32)}


@pytest.fixture(params=["hashed whole", "sampled"])
def shared(tmp_path, request, monkeypatch):
    """`b` is so small that the graph has a copy of it."""
    if request.param == "sampled":
        monkeypatch.setattr(shared_files, "_MOST_HASHED_WHOLE", 0)
    save_file(WEIGHTS, file := tmp_path / "checkpoint.safetensors")
    model = parse_model("g (float[1,4] x) => (float[1,n] y) <float[1] w = {0}, float[1] b = {0}> {"
                        "p = MatMul(x, w) y = Add(p, b) }")  # fmt: skip
    for name, tensor in read_safetensors([file]).items():
        model.graph.initializers[name].const_value, model.graph.initializers[name].shape = (
            tensor,
            tensor.shape,
        )
    onnxpass.save(model, tmp_path / "m.onnx", share_data=True)
    return file


@pytest.mark.parametrize(
    ("changes", "metadata"),
    [
        ({}, {"step": "2"}),
        ({"a": WEIGHTS["b"]}, None),
        ({"w": -WEIGHTS["w"]}, None),
        ({"b": -WEIGHTS["b"]}, None),
    ],
)
def test_a_change_is_noticed(shared, changes, metadata):
    save_file(WEIGHTS | changes, shared, metadata)
    with pytest.raises(onnxpass.InputError, match=r"'checkpoint\.safetensors' has changed"):
        onnxpass.load(shared.with_name("m.onnx"))
    with pytest.raises(onnxpass.InputError, match="has changed"):
        onnxpass.save(ir.load(shared.with_name("m.onnx")), shared.with_name("copy.onnx"))


def test_an_edit_of_one_number_is_noticed(shared):
    edited = WEIGHTS["w"].copy()
    edited[0, 2000] = 0  # Between two samples.
    save_file(WEIGHTS | {"w": edited}, shared)
    with pytest.raises(onnxpass.InputError, match="has changed"):
        onnxpass.load(shared.with_name("m.onnx"))


def test_every_command_notices(shared, command):
    assert command("run", "m.onnx", "--strip-metadata", "--share-data", "--in-place").status == 0
    save_file(WEIGHTS | {"w": -WEIGHTS["w"]}, shared)
    for arguments in (["run"], ["extract", "--to", "p", "-o", "p.onnx"], ["verify", "m.onnx"], ["inspect"]):
        outcome = command(*arguments[:1], "m.onnx", *arguments[1:])
        assert "has changed" in " ".join((outcome.out + outcome.err).split())
        assert outcome.status or arguments == ["inspect"]


def test_a_copy_is_no_change_and_a_whole_model_records_nothing(shared, tmp_path_factory):
    folder = shutil.copytree(shared.parent, tmp_path_factory.mktemp("to") / "copy", copy_function=shutil.copy)
    for model in (onnxpass.load(folder / "m.onnx"), ir.load(folder / "m.onnx")):
        onnxpass.save(model, folder / "whole.onnx")
        assert not ir.load(folder / "whole.onnx").metadata_props
    save_file(WEIGHTS | {"w": -WEIGHTS["w"]}, folder / shared.name)
    with pytest.raises(onnxpass.InputError, match="has changed"):
        onnxpass.load(folder / "m.onnx")
