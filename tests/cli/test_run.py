import json
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

import onnxpass
from onnxpass.graph.scopes import CLASSES, Frame, set_scope
from onnxpass.graph.walking import all_nodes
from onnxpass.testing import parse_model
from tests.support import LLAMA, LLAMA_FEEDS, RAW_LLAMA, ROOT, results

MY_PASSES = """
import onnxpass
from onnxpass import passes

@passes.as_pass
def explode(model):
    raise KeyError("boom")

@passes.as_pass
def sabotage(model):
    print("noise")
    (layer,) = (m for m in onnxpass.module_tree(model).walk() if m.path == "model.layers.2")
    next(node for node in layer.own_nodes if node.op_type == "Add").op_type = "Sub"
"""


def function_names(path):
    return [function.name for function in onnx.load(path).functions]


def test_the_main_job(command):
    shutil.copy(LLAMA, "model.onnx")
    status, out, _ = command("run", "model.onnx", "--to-functions", "Attention", "--verify")
    assert status == 0
    assert all(word in out for word in ("LlamaAttention", "proved", "equal", "model.out.onnx"))
    np.testing.assert_array_equal(results("model.out.onnx", LLAMA_FEEDS), results(LLAMA, LLAMA_FEEDS))
    assert Path("model.onnx").read_bytes() == LLAMA.read_bytes()


def test_flags_run_in_order_and_adjacent_ones_form_one_pass(command):
    flags = "--to-functions MLP --to-functions Attention --inline-functions -p to-functions{RMSNorm} --json"
    summary = json.loads(command("run", LLAMA, "-o", "out.onnx", *flags.split()).out)
    texts = ["to-functions{select=[MLP,Attention]}", "inline-functions", "to-functions{select=RMSNorm}"]
    assert [step["text"] for step in summary["passes"]] == texts
    assert [(f["name"], f["calls"]) for f in summary["functions"]] == [("LlamaRMSNorm", 9)]


def test_the_input_is_replaced_only_when_asked(command):
    shutil.copy(LLAMA, "model.onnx")
    assert command("run", "model.onnx", "--to-functions", "MLP", "-o", "./model.onnx").status == 2
    assert function_names("model.onnx") == []
    assert command("run", "model.onnx", "--to-functions", "MLP", "--in-place").status == 0
    assert function_names("model.onnx") == ["LlamaMLP"]


def test_dry_run_and_dumps(command):
    assert (
        command(
            "run",
            LLAMA,
            "-o",
            "out.onnx",
            "-p",
            "to-functions{MLP},inline-functions",
            "--dry-run",
            "--dump-after",
            "d",
        ).status
        == 0
    )
    assert [str(path) for path in sorted(Path().rglob("*.onnx"))] == [
        "d/01-to-functions.onnx",
        "d/02-inline-functions.onnx",
    ]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_pipeline_file(command, encoding):
    Path("my.pipeline").write_bytes(
        "# Schicht für Schicht\r\nto_functions { select = MLP }\r\n".encode(encoding)
    )
    assert command("run", LLAMA, "-o", "out.onnx", "-p", "@my.pipeline").status == 0
    assert function_names("out.onnx") == ["LlamaMLP"]


@pytest.mark.parametrize(
    ("arguments", "word"),
    [
        (["missing.onnx"], "missing.onnx"),
        ([LLAMA, "--to-functions", "Nothing"], "LlamaDecoderLayer"),
        ([LLAMA, "--optimise"], "--optimize"),
        ([LLAMA, "--to-functions"], "expected one argument"),
        ([LLAMA, "-p", "@missing"], "cannot read missing"),
        ([LLAMA, "-p", f"@{os.devnull}"], "is empty"),
        ([LLAMA, "-o", "new/"], "directory"),
        ([LLAMA, "--load", "missing.py"], "cannot read missing.py"),
        ([LLAMA, "--atol", "1"], "--verify"),
    ],
)
def test_bad_usage_gets_one_line_and_no_file(command, arguments, word):
    status, out, err = command("run", "-o", "out.onnx", *arguments)
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert word in err
    assert not list(Path().iterdir())


def test_a_failing_pass_is_named_with_a_command_that_reproduces_it(command):
    Path("mine.py").write_text(MY_PASSES)
    status, _, err = command(
        "run", LLAMA, "-o", "out.onnx", "--load", "mine.py", "--optimize", "-p", "explode,optimize"
    )
    assert (status, err.count("\n")) == (1, 1)
    assert "pass explode failed: KeyError: 'boom'" in err
    assert "mine.py:7" in err
    assert not Path("out.onnx").exists()
    again = command(*shlex.split(err.partition("to reproduce: ")[2])[1:])
    assert again.status == 1
    assert "boom" in again.err


def test_verify_each_names_the_pass_and_the_module(command):
    Path("mine.py").write_text(MY_PASSES)
    flags = "--load mine.py -p optimize,sabotage,to-functions{auto} --verify-each --json"
    status, out, _ = command("run", LLAMA, "-o", "out.onnx", *flags.split())
    summary = json.loads(out)
    assert (status, summary["first_wrong_pass"], summary["output"]) == (1, "sabotage", None)
    assert summary["verification"]["first_difference"]["module"] == "model.layers.2"
    assert not Path("out.onnx").exists()


def test_verify_follows_an_interface_that_was_changed_on_purpose(command):
    flags = "--set-dims batch=1,sequence=6 --rename logits=scores --optimize --verify"
    assert command("run", RAW_LLAMA, "-o", "out.onnx", *flags.split()).status == 0


def test_a_pass_of_an_installed_package(command, tmp_path, monkeypatch):
    info = tmp_path / "site" / "acme-1.0.dist-info"
    info.mkdir(parents=True)
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: acme\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text(
        "[onnxpass.passes]\nacme-square = acme:square_by_mul\nacme-broken = gone:x\n"
    )
    shutil.copy(ROOT / "examples" / "my_pass.py", info.parent / "acme.py")
    monkeypatch.syspath_prepend(info.parent)
    listed = {entry["name"]: entry for entry in json.loads(command("passes", "--json").out)["passes"]}
    assert listed["acme-square"]["origin"] == "installed"
    assert "does not load" in listed["acme-broken"]["summary"]
    assert command("run", LLAMA, "-o", "out.onnx", "-p", "acme-square", "--verify").status == 0
    assert "Pow" not in {node.op_type for node in onnx.load("out.onnx").graph.node}


@pytest.mark.parametrize("first", ["optimize", "to-functions{auto}"])
def test_the_example_passes(command, first):
    text = f"{first}, clamp-outputs{{suffix=down_proj}}, soften-masks, square-by-mul"
    status, out, _ = command(
        "run",
        LLAMA,
        "--load",
        ROOT / "examples" / "my_pass.py",
        "-p",
        text,
        "--verify",
        "--dry-run",
        "--json",
    )
    assert status == 0
    assert all(step["modified"] for step in json.loads(out)["passes"][1:])


def test_names_print_as_text(command):
    model = onnxpass.load(LLAMA)
    model.graph.inputs[0].name = "[red]:smile:\x1b[2J"
    for node in all_nodes(model):
        node.metadata_props[CLASSES] = node.metadata_props[CLASSES].replace("LlamaMLP", "[bold]MLP[/x]")
    onnxpass.save(model, "model.onnx")
    out = command("inspect", "model.onnx").out
    assert r"[red]:smile:\x1b[2J" in out
    assert "[bold]MLP[/x]" in out
    assert "[bold]MLP[/x]" in command("run", "model.onnx", "--to-functions", "[bold]MLP").err


def test_inspect_folds_repeats_and_sees_through_calls(command):
    line = next(line for line in command("inspect", LLAMA).out.splitlines() if "LlamaDecoderLayer" in line)
    assert line.split()[1:5] == ["├─", "layers.0-3", "LlamaDecoderLayer", "x4"]

    def mlp_bytes(path):
        layers = json.loads(command("inspect", path, "--json").out)["modules"]["children"][0]["children"]
        return [
            m["weight_bytes"] for layer in layers for m in layer["children"] if m["class_name"] == "LlamaMLP"
        ]

    command("run", LLAMA, "-o", "out.onnx", "--to-functions", "auto")
    assert mlp_bytes(LLAMA) == mlp_bytes("out.onnx") == [3 * 32 * 48 * 4] * 4


def test_inspect_keeps_the_tree_whole_in_a_narrow_terminal(command, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    (line,) = (line for line in command("inspect", LLAMA).out.splitlines() if "post_attention" in line)
    assert line.split()[2:5] == ["├─", "post_attention_layernorm", "LlamaRMSNorm"]


def test_help_imports_nothing_heavy():
    code = "import sys, onnxpass.cli as cli; cli.build_parser()[0].format_help(); print(*sys.modules)"
    loaded = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True
    ).stdout.split()
    assert not {"onnx", "onnx_ir", "numpy", "torch", "rich"} & set(loaded)


def test_the_bytes_do_not_depend_on_the_hash_seed(tmp_path):
    text = "to-functions{[auto,Attention,Linear]},optimize,inline-functions{Linear},restore-names"
    text += ",as-plugin{MLP},set-dims{batch=2},fold-constants,rename{logits=y},merge-functions"
    text += ",target{tensorrt},strip-metadata{keep_scopes=true}"
    for seed in "12":
        arguments = [sys.executable, "-m", "onnxpass", "run", RAW_LLAMA, "-p", text, "-o", tmp_path / seed]
        subprocess.run(arguments, env=os.environ | {"PYTHONHASHSEED": seed}, check=True, capture_output=True)
    assert (tmp_path / "1").read_bytes() == (tmp_path / "2").read_bytes()


def test_a_dump_never_replaces_the_input(command):
    command("run", LLAMA, "--optimize", "--dump-after", "d", "--dry-run")
    assert command("run", "d/01-optimize.onnx", "--optimize", "--dump-after", "d", "--dry-run").status == 2


def test_inspect_cuts_a_long_list_of_inputs_short(command):
    names = [f"past_{index}" for index in range(40)]
    inputs = ", ".join(f"float[2] {name}" for name in names)
    onnxpass.save(parse_model(f"g ({inputs}) => (float[2] y) {{ y = Sum({', '.join(names)}) }}"), "m.onnx")
    out = command("inspect", "m.onnx").out
    assert "past_0" in out and "past_39" not in out and "--json" in out
    assert [
        port["name"] for port in json.loads(command("inspect", "m.onnx", "--json").out)["inputs"]
    ] == names


def test_a_chain_deeper_than_the_stack_goes_through_every_kind_of_pass(command):
    depth = 3 * sys.getrecursionlimit()
    steps = " ".join(f"v{i + 1} = {('Sin', 'Cos')[i % 2]}(v{i})" for i in range(depth))
    model = parse_model(f"g (float[2] v0) => (float[2] v{depth}) {{ {steps} }}")
    for index, node in enumerate(model.graph):
        set_scope(node, (Frame("", "m.Net"), Frame(f"layers.{2 * index // depth}", "m.Block")))
    onnxpass.save(model, "m.onnx")
    passes = "optimize,to-functions{Block},merge-functions,optimize,inline-functions"
    assert command("run", "m.onnx", "-p", passes).status == 0
    np.testing.assert_array_equal(results("m.out.onnx"), results("m.onnx"))


def test_keywords_work_in_any_letter_case(command):
    outcome = command(
        "run",
        LLAMA,
        "--to-functions",
        "AUTO",
        "--data-format",
        "SafeTensors",
        "--target",
        "TensorRT",
        "-o",
        "m.onnx",
    )
    assert outcome.status == 0, outcome.err
    assert "LlamaDecoderLayer" in outcome.out
    assert Path("m.onnx.safetensors").exists()


def test_each_pass_is_verified_at_the_sizes_that_a_later_one_fixes(command):
    flags = ("--optimize", "--set-dims", "input_ids[1]=3", "--verify-each", "--dry-run", "--json")
    samples = json.loads(command("run", LLAMA, *flags).out)["verification"]["samples"]
    assert {sample["input_ids"][1] for sample in samples} == {3}
