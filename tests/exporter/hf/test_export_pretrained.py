import json
import shutil

import numpy as np
import onnx_ir as ir
import pytest
import torch

import onnxpass
from benchmarks.architectures import build
from onnxpass.exporter.hf.capture.plans import plan_for
from onnxpass.exporter.hf.capture.plans.encoder import _in_order_of
from onnxpass.exporter.hf.loading.source import load
from onnxpass.exporter.hf.verification import ExportVerifier
from onnxpass.measure.run.runtime import Runtime
from onnxpass.measure.settings import Settings


@pytest.fixture(scope="module")
def gpt2(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gpt2")
    build("gpt2").save_pretrained(folder)
    (folder / "merges.txt").write_text("a b\n")
    return folder


@pytest.fixture(scope="module")
def exported(gpt2, tmp_path_factory):
    return onnxpass.export_pretrained(gpt2, tmp_path_factory.mktemp("out")).parts[0].files[0]


@torch.no_grad()
def verdict(folder, model):
    plan, verifier = plan_for(load(folder)), ExportVerifier(Settings())
    return verifier.check(plan, verifier.samples(plan), {"model": model})


def test_the_command_writes_a_verified_model_and_its_companions(command, gpt2, tmp_path):
    outcome = command(
        *("export", gpt2, "-o", "out", "--to-functions", "auto", "--rename", "logits=scores"),
        *("--external-data", "--verify", "--json"),
    )
    assert outcome.status == 0, outcome.err
    summary = json.loads(outcome.out)
    (part,) = summary["parts"]
    assert (summary["task"], summary["verification"]["verdict"]) == ("text-generation", "equal")
    assert part["inputs"][:4] == ["input_ids", "attention_mask", "position_ids", "past_key_values.0.key"]
    assert part["outputs"][:3] == ["scores", "present.0.key", "present.0.value"]
    assert [step["name"] for step in part["passes"]] == ["to-functions", "optimize", "rename"]
    assert [(function["name"], function["calls"]) for function in part["functions"]] == [("GPT2Block", 2)]
    files = {"model.onnx", "model.onnx.data", "config.json", "generation_config.json", "merges.txt"}
    assert {file.name for file in (tmp_path / "out").iterdir()} == files | {"README.md"}


def test_the_first_step_takes_an_empty_cache(gpt2, exported):
    ids, empty = np.array([[5, 6, 7, 8, 9, 10]]), np.zeros((1, 4, 0, 8), np.float32)
    feeds = {f"past_key_values.{layer}.{name}": empty for layer in (0, 1) for name in ("key", "value")}
    feeds |= {"input_ids": ids, "attention_mask": np.ones_like(ids), "position_ids": np.arange(6)[None]}
    (results,) = Runtime().run(exported, [feeds])
    with torch.no_grad():
        expected = load(gpt2).model(torch.from_numpy(ids), use_cache=True)
    np.testing.assert_allclose(results["logits"], expected.logits, atol=1e-4)
    np.testing.assert_allclose(results["present.1.value"], expected.cache.layers[1].values, atol=1e-4)


def test_verification_sees_a_wrong_cache_in_the_later_steps(gpt2, exported):
    model = onnxpass.load(exported)
    assert verdict(gpt2, model)
    key, value = model.graph.outputs[-2:]
    key.name, value.name = value.name, key.name
    closeness = {output.name: output.close for output in verdict(gpt2, model).outputs}
    assert closeness == {"logits of the first step": True, "logits of later steps": False}


def test_verification_sees_an_ignored_mask(gpt2, exported):
    model = onnxpass.load(exported)
    mask = model.graph.inputs[1]
    ones = ir.node("Equal", [mask, mask])
    cast = ir.node("Cast", ones.outputs, {"to": int(ir.DataType.INT64)})
    for use in [use for use in mask.uses() if use.node is not ones]:
        use.node.replace_input_with(use.idx, cast.outputs[0])
    ones.outputs[0].name, cast.outputs[0].name = "ones", "no_padding"
    model.graph.insert_before(model.graph[0], [ones, cast])
    verification = verdict(gpt2, model)
    assert verification.verdict == "different"
    assert verification.outputs[0].sample == 1


def test_a_failed_verification_writes_nothing_and_leaves_the_model_alone(tmp_path):
    class Spoil(onnxpass.passes.Pass):
        def call(self, model):
            bias = model.graph.initializers["bert.embeddings.LayerNorm.bias"]
            bias.const_value = ir.tensor(bias.const_value.numpy() * 0, name=bias.name)
            return ir.passes.PassResult(model, True)

    model = build("bert", num_hidden_layers=1).train()
    weights = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    with pytest.raises(onnxpass.VerificationError, match="other numbers for logits"):
        onnxpass.export_pretrained(model, tmp_path / "out", passes=Spoil(), verify=True)
    assert not (tmp_path / "out").exists()
    assert (model.training, model.config._attn_implementation) == (True, "sdpa")
    torch.testing.assert_close(model.state_dict(), weights, rtol=0, atol=0)


@torch.no_grad()
def test_pytorchs_own_rounding_does_not_fail_a_float16_export(tmp_path):
    module = build("bert", num_hidden_layers=1).half()
    model = onnxpass.load(onnxpass.export_pretrained(module, tmp_path).parts[0].files[0])
    weights = {name: tensor.clone() for name, tensor in module.state_dict().items()}
    plan = plan_for(load(module))

    def check(**options):
        """The detour loses bits in float16, as a deep model's large activations do."""
        verifier = ExportVerifier(Settings(**options))
        with module.bert.embeddings.register_forward_hook(lambda _, __, x: x + 2048 - 2048):
            return verifier.check(plan, verifier.samples(plan), {"model": model})

    verification = check()
    assert verification
    assert "run in float32" in verification.notes[0]
    torch.testing.assert_close(module.state_dict(), weights, rtol=0, atol=0)
    assert check(rtol=5e-2).verdict == "different", "a given tolerance is taken at its word"
    bias = model.graph.initializers["bert.embeddings.LayerNorm.bias"]
    bias.const_value = ir.tensor(bias.const_value.numpy() + 1, name=bias.name)
    assert check().verdict == "different"


def test_detections_are_paired_only_one_to_one():
    boxes = torch.rand(1, 4, 4)
    expected = {"pred_boxes": boxes}
    assert _in_order_of(expected, {"pred_boxes": boxes[:, [1, 0, 2, 3]]})["pred_boxes"].equal(boxes)
    assert not _in_order_of(expected, {"pred_boxes": boxes[:, [1, 1, 2, 3]]})["pred_boxes"].equal(boxes)


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        (["--task", "text-generaton"], "did you mean 'text-generation'"),
        (["--task", "object-detection"], "pass --task with one of text-generation"),
        (["--dtype", "int3"], "--dtype is one of"),
        (["--opset", "900"], "--opset takes a number from"),
        (["--share-data"], "cannot reach"),
        (["--rtol", "1"], "without --verify"),
        (["--verify", "--dim", "batch=2"], "batch_size"),
        (["-o", "model.onnx"], "is a folder"),
    ],
)
def test_a_bad_option_gets_one_line(command, gpt2, tmp_path, flags, complaint):
    outcome = command("export", gpt2, "-o", "out", *flags)
    assert outcome.status == 2
    assert complaint in outcome.err.splitlines()[-1]
    assert not list(tmp_path.iterdir())


def test_a_folder_without_a_model_is_refused(command, tmp_path):
    outcome = command("export", tmp_path, "-o", "out")
    assert outcome.status == 2
    assert "config.json" in outcome.err


def test_remote_code_does_not_run_unless_it_is_trusted(command, tmp_path):
    folder = tmp_path / "remote"
    folder.mkdir()
    (folder / "config.json").write_text('{"model_type": "mine", "auto_map": {"AutoConfig": "mine.Config"}}')
    (folder / "mine.py").write_text("open('ran', 'w').close()\n")
    outcome = command("export", folder, "-o", "out")
    assert outcome.status == 2
    assert "--trust-remote-code" in outcome.err
    assert not (tmp_path / "ran").exists()


def test_verification_is_not_blinded_by_an_offset_that_all_logits_share(tmp_path):
    model = build("gptj", n_layer=1)
    model.lm_head.bias.data -= 1000
    model.save_pretrained(tmp_path)
    graph = onnxpass.load(onnxpass.export_pretrained(model, tmp_path / "out").parts[0].files[0])
    assert verdict(tmp_path, graph)
    bias = graph.graph.initializers["lm_head.bias"]
    bias.const_value = ir.tensor(bias.const_value.numpy()[::-1].copy(), name=bias.name)
    verification = verdict(tmp_path, graph)
    assert verification.verdict == "different"
    assert "spread" in verification.outputs[0].mismatch


def test_verification_names_an_output_that_a_pass_took_away(gpt2, exported):
    model = onnxpass.load(exported)
    model.graph.outputs[0].name = "scores"
    assert "renamed or removed 'logits'" in verdict(gpt2, model).reason


@torch.no_grad()
def test_one_token_is_too_few_to_verify_a_cache(gpt2, exported):
    plan = plan_for(load(gpt2))
    verifier = ExportVerifier(
        Settings(inputs={"input_ids": [[5]], "attention_mask": [[1]], "position_ids": [[0]]})
    )
    verification = verifier.check(plan, verifier.samples(plan), {"model": onnxpass.load(exported)})
    assert (verification.verdict, "too short" in verification.reason) == ("could not verify", True)


@pytest.mark.parametrize("name", ["missing/", "models/in/missing"])
def test_a_missing_folder_is_not_taken_for_a_hub_id(command, name):
    assert "config.json; give a model's folder" in command("export", name, "-o", "out").err


def test_the_attention_kernel_that_a_config_names_is_not_loaded(gpt2, tmp_path):
    config = shutil.copytree(gpt2, tmp_path / "model") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"attn_implementation": "no_such_kernel"}))
    assert load(config.parent).model.config._attn_implementation == "eager"


def test_another_models_checkpoint_keeps_its_config(command, gpt2, tmp_path):
    build("bert").save_pretrained(tmp_path / "bert")
    before = {file: file.read_bytes() for file in (tmp_path / "bert").iterdir()}
    assert "holds a checkpoint" in command("export", gpt2, "-o", "bert").err
    assert {file: file.read_bytes() for file in (tmp_path / "bert").iterdir()} == before


def test_a_tokenizer_that_cannot_be_saved_stops_the_export_before_any_file_changes(gpt2, tmp_path):
    class Broken:
        def save_pretrained(self, folder):
            raise RuntimeError("broken")

    with pytest.raises(RuntimeError, match="broken"):
        onnxpass.export_pretrained(gpt2, tmp_path, processor=Broken())
    assert not list(tmp_path.iterdir())


def test_the_files_of_an_earlier_export_are_kept_and_named(tmp_path):
    model = build("gpt2", n_layer=1)
    model.save_pretrained(tmp_path)
    for name in ("encoder_model.onnx", "vocab.txt", "notes.txt"):
        (tmp_path / name).write_text("old")
    (note,) = onnxpass.export_pretrained(model, tmp_path).notes
    assert note.endswith("did not write: encoder_model.onnx, vocab.txt")
    assert (tmp_path / "vocab.txt").read_text() == "old"
