"""A consumer that is defined outside the package."""

import json
import runpy
import shutil

import numpy as np
import pytest

import onnxpass
from onnxpass import passes
from tests.passes.optimizing import ops, parse
from tests.support import LLAMA, results

TOY = """
import json

from onnxpass import InputError
from onnxpass.rewrite import rule
from onnxpass.targets import Consumer, ExportFolder


@rule("Neg")
def _by_product(rewriter, node):
    minus_one = rewriter.constant(-1, rewriter.fact(node.inputs[0]).dtype)
    return rewriter.replace(node, rewriter.op("Mul", node.inputs[0], minus_one))


class ToyFolder(ExportFolder):
    def __init__(self, source):
        super().__init__(source)
        if source.text_config["vocab_size"] > 100:
            raise InputError("the toy takes at most 100 tokens")

    def finish(self, name, model, ports):
        model.metadata_props["toy.result"] = ports["logits"].name
        return ["wound up"]

    def model_paths(self, models):
        return {name: f"graphs/{name}_toy.onnx" for name in models}

    def save_options(self, model):
        return {**self.source.layout, "external_data": True, "size_threshold": 64, "data_suffix": "_data"}

    def side_files(self, saved):
        files = super().side_files(saved)
        _, *data = saved["graphs/model_toy.onnx"]
        config = json.loads(files["config.json"]) | {"toy_data_files": len(data)}
        task = self.source.task.encode()
        return {**files, "config.json": json.dumps(config).encode(), "toy/task.txt": task}


class Toy(Consumer):
    name = "toy.js"
    rejected_ops = {"Erf", "Neg", "RMSNormalization"}
    folder = ToyFolder

    def rules(self):
        return [_by_product]
"""


@pytest.fixture
def toy_file(tmp_path):
    (path := tmp_path / "toy_target.py").write_text(TOY)
    return path


def small_model():
    return parse("(float[3] x) => (float[3] y) { n = Neg(x) y = Erf(n) }")


def test_its_rules_run_and_its_rejected_op_is_reported(toy_file):
    model = small_model()
    expected = results(model)
    pipeline = onnxpass.Pipeline(passes.Target(runpy.run_path(str(toy_file))["Toy"]))
    (warning,) = pipeline(model).report.steps[0].report.warnings
    assert warning.startswith("toy.js rejects Erf")
    assert ops(model)["Neg"] == 0
    np.testing.assert_array_equal(results(model), expected)
    assert onnxpass.Pipeline(str(pipeline)).declared_goal() == pipeline.declared_goal()


def test_other_passes_ask_it(command, toy_file):
    shutil.copy(LLAMA, "model.onnx")
    outcome = command("run", "model.onnx", "--load", toy_file, "--fuse", "--target", "Toy.JS", "--verify")
    assert outcome.status == 0, outcome.err
    assert "toy.js has no RMSNormalization" in " ".join(outcome.out.split())
    found = ops(onnxpass.load("model.out.onnx"))
    assert (found["RMSNormalization"], bool(found["RotaryEmbedding"])) == (0, True)


def test_it_lays_out_and_completes_an_export(toy_file, tmp_path):
    transformers = pytest.importorskip("transformers")
    toy = passes.Target(runpy.run_path(str(toy_file))["Toy"])

    def gpt2(vocabulary):
        config = transformers.GPT2Config(vocab_size=vocabulary, n_embd=8, n_layer=1, n_head=1, n_positions=32)
        return transformers.GPT2LMHeadModel(config)

    out = tmp_path / "out"
    with pytest.raises(onnxpass.InputError, match="at most 100 tokens"):
        onnxpass.export_pretrained(gpt2(101), out, passes=toy)
    assert not out.exists()
    exported = onnxpass.export_pretrained(gpt2(50), out, passes=["rename{logits=scores}", toy], verify=True)
    assert exported.notes == ("wound up",)
    assert [file.name for file in exported.parts[0].files] == ["model_toy.onnx", "model_toy.onnx_data"]
    assert onnxpass.load(out / "graphs" / "model_toy.onnx").metadata_props["toy.result"] == "scores"
    assert json.loads((out / "config.json").read_text())["toy_data_files"] == 1
    assert (out / "toy" / "task.txt").read_text() == "text-generation"


def test_an_installed_one_is_found_by_its_entry_point(toy_file, tmp_path, monkeypatch):
    (info := tmp_path / "toys-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: toys\nVersion: 1\n")
    entries = "wooden = toy_target:Toy\nbroken = toy_target:Gone\nodd = toy_target:ToyFolder\n"
    (info / "entry_points.txt").write_text(f"[onnxpass.targets]\n{entries}")
    monkeypatch.syspath_prepend(tmp_path)
    assert "rejects Erf" in passes.Target("wooden")(small_model()).report.warnings[0]
    for name, complaint in (("broken", "does not load"), ("odd", "no subclass"), ("woden", "wooden")):
        with pytest.raises(onnxpass.InputError, match=complaint):
            passes.Target(name)


def test_it_cannot_take_the_name_of_a_built_in_one():
    class TensorRT(onnxpass.targets.Consumer):
        pass

    with pytest.raises(onnxpass.InputError, match="built-in target"):
        passes.Target(TensorRT)
    assert passes.Target("TRT").declared_goal().target.needs_whole_blocks
