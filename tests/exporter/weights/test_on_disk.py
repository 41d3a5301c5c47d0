import json
import sys

import huggingface_hub
import numpy as np
import onnx
import onnx_ir as ir
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import nn, randn

import onnxpass
from benchmarks.architectures import build
from onnxpass.errors import ExportError, InputError
from onnxpass.exporter.hf.loading.source import load
from onnxpass.exporter.weights.stored import Stored
from onnxpass.measure.run import pieces
from onnxpass.storage.read.safetensors import read_safetensors
from onnxpass.tensors.file_ranges import DataFile
from tests.exporter.support import Net, assert_agrees


@pytest.fixture
def unread(monkeypatch):
    """Reading any data from a file fails, until `undo` is called."""
    monkeypatch.setattr(DataFile, "reading", lambda _: pytest.fail("a weight was read"))
    return monkeypatch


def tied():
    module = Net(
        lambda s, ids: s.head(s.norm(s.table(ids))), table=nn.Embedding(9, 4), norm=nn.BatchNorm1d(4)
    )
    module.head = nn.Linear(4, 9)
    module.head.weight = module.table.weight
    return module


@pytest.mark.parametrize(
    "move",
    [
        lambda x: torch.stack([x, x[[1, 0]].to(x.dtype)], -1),
        lambda x: torch.cat([x.transpose(0, 2).reshape(4, 6), x.view(4, 6)], 1).half(),
        lambda x: x.permute(1, -1, 0)[-1].t()[None].squeeze(0),
        lambda x: torch.cat(x.chunk(3, -1)[::-1], -1)[:, 1:],
        lambda x: x[:, ::2].unbind(1)[1].expand(3, 2, 4),
    ],
)
def test_a_stored_tensor_moves_as_a_real_one(move):
    real = randn(2, 3, 4)
    assert torch.equal(move(Stored(ir.tensor(real.numpy()))) * 1, move(real))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_loading_reads_nothing_and_gives_what_transformers_does(dtype, tmp_path, unread):
    build("mixtral").bfloat16().save_pretrained(tmp_path, max_shard_size="20KB")
    if dtype == torch.float16:  # Then each weight is read once, to see that it does not overflow.
        unread.undo()
    source = load(tmp_path, dtype=dtype)
    unread.undo()
    assert (source.weights, source.notes) == ("on disk", ())
    expected = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=dtype).state_dict()
    assert expected.keys() == source.model.state_dict().keys()
    for name, weight in source.model.state_dict().items():
        torch.testing.assert_close(weight.read(), expected[name], rtol=0, atol=0)


def test_what_cannot_stay_on_disk_is_loaded_or_refused_with_the_reason(tmp_path):
    model = build("llama")
    model.config.architectures = [type(model).__name__]
    model.config.save_pretrained(tmp_path)
    torch.save(model.state_dict(), tmp_path / "pytorch_model.bin")
    assert "there is no model.safetensors" in load(tmp_path).notes[0]
    with pytest.raises(InputError, match="needs weights that stay in safetensors"):
        onnxpass.export_pretrained(tmp_path, tmp_path, share_data=True)

    weights = model.state_dict()
    save_file(weights | {"model.norm.weight": randn(5)}, tmp_path / "model.safetensors")
    with pytest.raises(InputError, match=r"model.norm.weight has the shape \[5\]"):
        load(tmp_path)


def test_share_data_writes_only_the_graph_and_is_verified_in_pieces(command, tmp_path, monkeypatch):
    folder = tmp_path / "repository" / "chat"
    build("llama").bfloat16().save_pretrained(folder, max_shard_size="30KB")
    before = {file: file.read_bytes() for file in folder.iterdir()}
    export = ("export", folder.parent, "--subfolder", "chat", "-o", folder, "--share-data")
    assert "pass --dtype bfloat16" in command(*export, "--dtype", "float16").err
    assert "has no revisions" in command(*export, "--revision", "v2").err

    monkeypatch.setattr(pieces, "WHOLE_BYTES", 0)
    monkeypatch.setattr(pieces, "PIECE_BYTES", 16_000)
    outcome = command(*export, "--to-functions", "auto", "--verify", "--json")
    assert outcome.status == 0, outcome.err
    assert json.loads(outcome.out)["verification"]["notes"][0] == "model.onnx ran a block at a time"
    assert "Transpose: its weight stays in the checkpoint" in outcome.out
    assert {file: file.read_bytes() for file in folder.iterdir() if file.suffix != ".onnx"} == before
    onnx.checker.check_model(folder / "model.onnx")
    graph = onnx.load(folder / "model.onnx", load_external_data=False).graph
    assert len(graph.input) == 7
    matrices = [tensor for tensor in graph.initializer if len(tensor.dims) == 2]
    assert len(matrices) == 16
    assert all(tensor.external_data[0].value.endswith(".safetensors") for tensor in matrices)


def test_no_exact_pass_copies_shared_weights(command, tmp_path):
    build("llama", hidden_size=64, head_dim=16).save_pretrained(tmp_path)
    passes = ("--fuse", "--target", "onnxruntime", "--share-data", "--verify")
    for arguments in (
        ("export", tmp_path, "-o", tmp_path),
        ("run", "model.onnx", "--in-place", "--optimize"),
    ):
        outcome = command(*arguments, *passes)
        assert outcome.status == 0, outcome.err
        graph = onnx.load("model.onnx", load_external_data=False).graph
        matrices = [tensor for tensor in graph.initializer if len(tensor.dims) == 2]
        assert {tensor.external_data[0].value for tensor in matrices} == {"model.safetensors"}
        assert len(graph.input) == 7
        assert any("Normalization" in node.op_type for node in graph.node)


def test_a_checkpoint_is_never_overwritten_and_no_note_says_to_remove_it(tmp_path):
    module, file, graph = nn.Linear(64, 64), tmp_path / "weights.safetensors", tmp_path / "m.onnx"
    save_file(module.state_dict(), file)
    before = file.read_bytes()
    with pytest.raises(InputError, match="holds the weights that are being saved"):
        onnxpass.export(module, (randn(2, 64),), file, weights=file)
    model = onnxpass.export(module, (randn(2, 64),), weights=file, optimize=False).model
    onnxpass.save(model, graph, share_data=True)
    assert file.name.encode() in graph.read_bytes()
    assert onnxpass.save(model, graph, embed_data=True).notes == (f"the model no longer uses {file}",)
    assert file.read_bytes() == before


def test_pieces_give_the_results_of_the_whole(monkeypatch):
    layers = nn.ModuleList(nn.Linear(16, 16) for _ in range(3))
    module = Net(lambda s, x: (y := s.layers[0](x), s.layers[2](s.layers[1](y)) + x), layers=layers)
    model, x = onnxpass.export(module, (randn(2, 16),)).model, randn(2, 16)
    monkeypatch.setattr(pieces, "WHOLE_BYTES", 0)
    monkeypatch.setattr(pieces, "PIECE_BYTES", 1200)
    assert len(pieces._Partition(model).pieces) == 3
    (results,) = pieces.PiecewiseRuntime().run(model, [{model.graph.inputs[0].name: x.numpy()}])
    for actual, expected in zip(results.values(), module(x), strict=True):
        np.testing.assert_allclose(actual, expected.detach(), atol=1e-5)


def test_a_model_on_the_meta_device_gets_the_weights_that_it_names(tmp_path):
    (real := build("gpt2")).save_pretrained(tmp_path)
    with torch.device("meta"):
        hollow = transformers.AutoModelForCausalLM.from_config(
            transformers.AutoConfig.from_pretrained(tmp_path)
        )
        with pytest.raises(InputError, match="names no checkpoint"):
            load(type(real)(real.config))
    assert torch.equal(load(hollow).model.lm_head.weight, real.lm_head.weight)
    hollow.transformer.ln_f.load_state_dict(real.transformer.ln_f.state_dict(), assign=True)
    assert load(hollow).weights == "on disk"
    hollow.transformer.ln_f.bias.data += 1
    with pytest.raises(InputError, match=r"ln_f.bias differs"):
        load(hollow)


def test_a_meta_module_is_exported_with_its_checkpoint(tmp_path, unread):
    real, file = tied(), tmp_path / "tied.safetensors"
    real.norm.running_mean.normal_()
    save_file({name: w for name, w in real.state_dict().items() if name != "table.weight"}, file)
    with torch.device("meta"):
        hollow, ids = tied(), torch.ones(3, dtype=torch.int64)
    program = onnxpass.export(hollow, (ids,), weights=file, optimize=False)
    unread.undo()
    assert hollow.head.weight is hollow.table.weight
    assert hollow.head.weight.is_meta
    assert_agrees(program.model_proto, real, torch.tensor([1, 5, 8]))
    onnxpass.export(hollow, (torch.tensor([1, 5, 8]),), tmp_path / "m.onnx", weights=tmp_path, verify=True)


@pytest.mark.parametrize(
    ("changes", "complaint"),
    [
        ({"head.bias": None}, "head.bias is on the meta device and not in the checkpoint"),
        ({"head.bias": randn(3)}, r"head.bias has the shape \[3\]"),
        ({"head.weight": randn(9, 4)}, "are one tensor in the module and differ"),
        (
            {"head.scale": randn(9)},
            'tensors that the module lacks: head.scale; .* ignore_weights="head.scale"',
        ),
    ],
)
def test_a_checkpoint_that_does_not_fit_is_refused(changes, complaint, tmp_path):
    weights = (tied().state_dict() | changes).items()
    save_file({name: w.clone() for name, w in weights if w is not None}, tmp_path / "w.safetensors")
    with torch.device("meta"), pytest.raises(InputError, match=complaint):
        onnxpass.export(tied(), (torch.ones(3, dtype=torch.int64),), weights=tmp_path)


def test_a_weight_keeps_the_modules_value_only_if_it_is_named(tmp_path):
    module, x = nn.Linear(4, 4), randn(2, 4)
    save_file({"weight": module.weight.detach()}, tmp_path / "w.safetensors")
    with pytest.raises(InputError, match=r"lacks weights.*: bias"):
        onnxpass.export(module, (x,), weights=tmp_path)
    with pytest.warns(UserWarning, match=r"lacks weights.*: bias"):
        program = onnxpass.export(module, (x,), weights=tmp_path, ignore_weights="bias")
    assert_agrees(program.model_proto, module, x)


@pytest.mark.parametrize("length", [0, 20, -1])
def test_a_file_that_is_cut_short_is_refused(length, tmp_path):
    save_file({"w": randn(4)}, file := tmp_path / "w.safetensors")
    file.write_bytes(file.read_bytes()[:length])
    with pytest.raises(InputError, match="is not a whole safetensors file"):
        read_safetensors([file])


OWN_CODE = """
import transformers

class Mine(transformers.LlamaForCausalLM):
    revision = {!r}
"""


def test_a_models_own_code_comes_from_the_revision_of_its_weights(tmp_path, monkeypatch):
    repository, model = tmp_path / "hub" / "models--org--name", build("llama")
    model.config.auto_map = {"AutoModelForCausalLM": "mine.Mine"}
    (repository / "refs").mkdir(parents=True)
    for revision, commit in {"main": "a" * 40, "old": "b" * 40}.items():
        (repository / "refs" / revision).write_text(commit)
        model.save_pretrained(repository / "snapshots" / commit)
        (repository / "snapshots" / commit / "mine.py").write_text(OWN_CODE.format(revision))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(repository.parent))
    monkeypatch.setattr(huggingface_hub, "snapshot_download", lambda *_, **__: None)
    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.setattr(sys, "path", [*sys.path])

    source = load("org/name", revision="old", trust_remote_code=True)
    assert (source.model.revision, source.weights, source.notes) == ("old", "on disk", ())
    assert "but transformers' LlamaForCausalLM ran" in load("org/name").notes[0]


@pytest.mark.parametrize(
    ("edit", "complaint"),
    [
        (lambda weights: {f"module.{n}": w for n, w in weights.items()}, "lacks every weight .* has module."),
        (lambda weights: {n: w for n, w in weights.items() if ".1.w1" not in n}, "experts, are missing"),
    ],
)
def test_a_checkpoint_that_cannot_fill_the_model_is_refused(edit, complaint, tmp_path):
    build("mixtral").save_pretrained(tmp_path)
    file = tmp_path / "model.safetensors"
    save_file({name: weight.clone() for name, weight in edit(load_file(file)).items()}, file)
    with pytest.raises(InputError, match=complaint):
        load(tmp_path)


def test_a_few_norms_in_float32_do_not_make_it_the_checkpoints_type(tmp_path):
    (model := build("llama")).save_pretrained(tmp_path)
    weights = {name: w if "norm" in name else w.half() for name, w in model.state_dict().items()}
    save_file(weights, tmp_path / "model.safetensors")
    with pytest.raises(InputError, match="pass --dtype float16"):
        onnxpass.export_pretrained(tmp_path, tmp_path, share_data=True)


def test_a_plain_tensor_on_the_meta_device_is_named(tmp_path):
    save_file({"bias": randn(4)}, tmp_path / "w.safetensors")
    with torch.device("meta"):
        module = Net(lambda s, x: x * s.scale + s.bias, bias=nn.Parameter(randn(4)), scale=randn(4))
    with pytest.raises(ExportError, match=r"scale is no parameter or buffer.* make it on the CPU"):
        onnxpass.export(module, (randn(4),), weights=tmp_path)


def test_a_wrong_weight_fails_a_verification_in_pieces(tmp_path, monkeypatch):
    class Spoil(ir.passes.InPlacePass):
        def call(self, model):
            weight = next(v for n, v in model.graph.initializers.items() if "layers.1.mlp.down" in n)
            weight.const_value = ir.tensor(weight.const_value.numpy()[::-1].copy())
            return ir.passes.PassResult(model, modified=True)

    build("llama").save_pretrained(tmp_path)
    monkeypatch.setattr(pieces, "WHOLE_BYTES", 0)
    monkeypatch.setattr(pieces, "PIECE_BYTES", 16_000)
    with pytest.raises(onnxpass.VerificationError, match="other numbers for logits"):
        onnxpass.export_pretrained(
            tmp_path, tmp_path / "out", passes=["to-functions{select=auto}", Spoil()], verify=True
        )
