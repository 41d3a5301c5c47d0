import json

import numpy as np
import pytest

import onnxpass
from tests.measure.building import unary
from tests.support import LLAMA


@pytest.fixture(autouse=True)
def models(tmp_path):
    for name, op in {"relu": "Relu", "abs": "Abs", "custom": "local.Swirl"}.items():
        onnxpass.save(unary(f"y = {op}(x)", scopes={"y": "[red]act"}), tmp_path / f"{name}.onnx")


@pytest.mark.parametrize(
    ("second", "status", "text"),
    [
        ("relu", 0, "equal: 1 output, bit for bit"),
        ("abs", 1, "module: [red]act (net.Block)"),
        ("custom", 2, "could not verify: onnxruntime cannot run the second model's local.Swirl"),
    ],
)
def test_the_verdict_is_the_exit_status(command, second, status, text):
    outcome = command("verify", "relu.onnx", f"{second}.onnx")
    assert outcome.status == status
    assert text in outcome.out


def test_json_has_the_module_and_the_sizes(command):
    report = json.loads(command("verify", "relu.onnx", "abs.onnx", "--json", "--dim", "n=6").out)
    assert (report["verdict"], report["first_difference"]["module"]) == ("different", "[red]act")
    assert report["samples"][0] == {"x": [6, 4]}


def test_given_inputs_and_tolerances_are_used(command):
    np.savez("positive.npz", x=np.ones((3, 4)))
    assert command("verify", "relu.onnx", "abs.onnx", "--inputs", "positive.npz").status == 0
    assert command("verify", "relu.onnx", "abs.onnx", "--atol", "100").status == 0


@pytest.mark.parametrize(
    "arguments", [["absent.onnx"], ["abs.onnx", "--dim", "n"], ["abs.onnx", "--seed=-1"]]
)
def test_bad_input_gets_one_line(command, arguments):
    outcome = command("verify", "relu.onnx", *arguments)
    assert (outcome.status, outcome.out, outcome.err.count("\n")) == (2, "", 1)


def test_an_extracted_module_can_be_verified_alone(command):
    outcome = command("extract", LLAMA, "--module", "layers.1", "-o", "layer.onnx", "--external-data")
    assert outcome.status == 0
    assert "LlamaDecoderLayer" in outcome.out
    assert command("verify", "layer.onnx", "layer.onnx").status == 0


def test_extract_names_its_output_after_the_module_and_spares_its_input(command, tmp_path):
    assert command("extract", "relu.onnx", "--module", "Block").status == 0
    assert (tmp_path / "relu._red_act.onnx").is_file()
    assert command("extract", "relu.onnx", "--module", "Block", "-o", "relu.onnx").status == 2


def test_extract_does_not_take_a_folder_for_a_file(command, tmp_path):
    assert command("extract", "relu.onnx", "--module", "Block", "-o", "new/").status == 2
    assert not (tmp_path / "new").exists()


@pytest.mark.parametrize("flag", ["--rtol", "--atol"])
def test_a_tolerance_of_zero_needs_verify(command, flag):
    outcome = command("run", "relu.onnx", flag, "0")
    assert outcome.status == 2
    assert "do nothing without --verify" in outcome.err
