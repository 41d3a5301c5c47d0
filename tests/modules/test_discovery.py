"""Blocks from structure and names, in files that record no modules."""

import itertools
import json
import os
import random
import re
import subprocess
import sys

import numpy as np
import pytest

import onnxpass
from onnxpass import InputError
from onnxpass.cli import main
from onnxpass.graph.scopes import Frame, set_scope
from onnxpass.graph.walking import all_nodes
from onnxpass.modules.discovery.substrings import maximal_repeats
from onnxpass.passes import (
    AsPlugin,
    ConvertPrecision,
    FindBlocks,
    InlineFunctions,
    StripMetadata,
    ToFunctions,
)
from onnxpass.testing import parse_model
from tests.modules.nets import Net, anonymized, stack
from tests.outlining.test_random_graphs import random_model
from tests.support import LLAMA, LLAMA_FEEDS, RAW_LLAMA, ROOT, apply_exactly, op_types, results, serialized


def outlined(model, select="auto", feeds=None):
    """The calls of each body, and the ops that stay in the main graph."""
    report = apply_exactly(ToFunctions(select), model, feeds)
    assert not report.splits
    names = {function.name for function in report.functions}
    return sorted(len(f.calls) for f in report.functions), sorted(set(op_types(model.graph)) - names)


@pytest.mark.parametrize("path", [LLAMA, RAW_LLAMA], ids=["optimized", "raw"])
def test_an_anonymous_export_gets_the_layers_that_its_metadata_gave(path):
    model, named = anonymized(onnxpass.load(path)), ToFunctions("auto")(onnxpass.load(path)).model
    assert outlined(model, feeds=LLAMA_FEEDS)[0] == [4]
    assert len(op_types(model.graph)) <= len(op_types(named.graph))
    assert op_types(model.graph).count("MatMul") == op_types(named.graph).count("MatMul")
    once = serialized(model)
    assert not ToFunctions("auto")(model).modified
    assert serialized(model) == once


@pytest.mark.parametrize("pattern", ["aa", "aaaaa", "abab", "ababa", "aabb", "aaabaaab", "aaaaabaaaaabaa"])
def test_each_layer_is_one_call_whatever_the_order_of_the_kinds(pattern):
    calls = sorted(pattern.count(letter) for letter in set(pattern))
    assert outlined(anonymized(stack(pattern))) == (calls, ["Abs", "LayerNormalization", "Neg"])


def encoder_decoder(net, layers):
    memory, x = "z", net.weight()  # The decoder starts from learned queries.
    for _ in range(layers):
        memory = net.layer(memory)
    for _ in range(layers):
        x = net.layer(net.attention(x), memory=memory)
    return [x], [layers, layers]


def two_towers(net, layers):
    x, z = "x", "z"
    for _ in range(layers):
        x, z = net.layer(x), net.layer(z)
    return [x, z], [2 * layers]


def two_trunks_that_cross(net, layers):
    x, z = "x", "z"
    for _ in range(layers):
        joint = net.attend(net.op("Add", net.linear(net.norm(x)), net.linear(net.norm(z))))
        x = net.mlp(net.op("Add", x, net.linear(joint)))
        z = net.mlp(net.op("Add", z, net.linear(joint)), "Tanh")
    return [x, z], [layers]


def post_norm_with_every_layer_an_output(net, layers):
    outputs = ["x"]
    for _ in range(layers):
        x = net.norm(net.op("Add", net.attend(outputs[-1]), outputs[-1]))
        outputs.append(net.norm(net.op("Add", net.linear(net.op("Relu", net.linear(x))), x)))
    return outputs[1:], [layers]


def modulated(net, layers):
    x = "x"
    for _ in range(layers):
        gate = net.linear(net.op("Sigmoid", "z"))
        x = net.op("Add", x, net.op("Mul", gate, net.attend(net.norm(x))))
        x = net.op("Add", x, net.op("Mul", gate, net.linear(net.op("Relu", net.linear(net.norm(x))))))
    return [x], [layers]


def shared_weights(net, layers):
    x, first = "x", len(net.weights)
    for _ in range(layers):
        del net.weights[first:]
        x = net.layer(x)
    return [x], [layers]


@pytest.mark.parametrize("layers", [2, 3, 6])
@pytest.mark.parametrize(
    "build",
    [
        encoder_decoder,
        two_towers,
        two_trunks_that_cross,
        post_norm_with_every_layer_an_output,
        modulated,
        shared_weights,
    ],
)
def test_layouts_leave_nothing_outside_their_layers(build, layers):
    outputs, calls = build(net := Net(), layers)
    assert outlined(anonymized(net.model(*outputs))) == (calls, [])


def test_stages_of_different_widths_share_a_body():
    lines, weights, x, width = [], {}, "x", 2

    def product(source, name, rows, columns):
        weights[f"w_{name}"] = np.full((rows, columns), 0.1, np.float32)
        lines.append(f"{name} = MatMul({source}, w_{name})")

    for stage in range(3):
        for name in (f"a{stage}", f"b{stage}"):
            product(x, f"{name}_up", width, 2 * width)
            lines.append(f"{name}_act = Tanh({name}_up)")
            product(f"{name}_act", f"{name}_down", 2 * width, width)
            lines.append(f"{name} = Add({x}, {name}_down)")
            x = name
        lines.append(f"s{stage} = Concat<axis=1>({x}, {x})" if stage else f"s0 = Pad({x}, pads)")
        x, width = f"s{stage}", 2 * width
    declared = ", ".join(
        f"float[{w.shape[0]},{w.shape[1]}] {n} = {{{str(w.ravel().tolist())[1:-1]}}}"
        for n, w in weights.items()
    )
    header = f"g (float[N,2] x) => (float[N,16] s2) <{declared}, int64[4] pads = {{0,0,0,2}}>"
    assert outlined(parse_model(f"{header} {{ {' '.join(lines)} }}")) == ([6], ["Concat", "Pad"])


def test_names_and_the_order_of_nodes_do_not_matter():
    def blocks(seed):
        tree = onnxpass.module_tree(FindBlocks()(anonymized(stack("aabab"), seed)).model)
        return [(block.path, block.class_name, sorted(op_types(block.nodes))) for block in tree.children]

    assert blocks(1) == blocks(2) == blocks(3)
    assert [name for _, name, _ in blocks(1)] == ["BlockA", "BlockA", "BlockB", "BlockA", "BlockB"]


def test_a_model_without_repeats_is_left_as_it_is():
    model = stack("a")
    before = serialized(model)
    for step in (ToFunctions("auto"), FindBlocks()):
        result = step(model)
        assert (result.modified, serialized(model)) == (False, before)
        assert "repeat" in result.report.notes[0]


def test_find_blocks_writes_scopes_that_outlast_a_save(tmp_path):
    model = stack("aaa")
    model.ir_version = 8
    assert apply_exactly(FindBlocks(), model).blocks == {"Block": 3}
    onnxpass.save(model, tmp_path / "m.onnx")
    model = onnxpass.load(tmp_path / "m.onnx")
    assert model.ir_version == 10
    assert [block.path for block in onnxpass.module_tree(model).children] == [
        "blocks.0",
        "blocks.1",
        "blocks.2",
    ]
    assert not FindBlocks()(model).modified
    assert outlined(model, "blocks.1..2")[0] == [2]


def test_a_selector_that_cannot_be_served_says_what_auto_would_find():
    with pytest.raises(InputError, match="auto would find BlockA x3, BlockB x2"):
        ToFunctions("Attention")(stack("ababa"))


def test_weights_names_give_paths():
    model = StripMetadata()(onnxpass.load(RAW_LLAMA)).model
    (function,) = apply_exactly(ToFunctions("layers.*.mlp"), model, LLAMA_FEEDS).functions
    assert function.calls[3].endswith("layers.3.mlp")
    assert function.inputs[1:] == ("gate_proj.weight", "up_proj.weight", "down_proj.weight")
    (layer,) = apply_exactly(ToFunctions("auto"), model, LLAMA_FEEDS).functions
    assert [path.rpartition("layers.")[2] for path in layer.calls] == ["0", "1", "2", "3"]


def test_nodes_names_give_paths():
    model = stack("aaa")
    for index, node in enumerate(list(model.graph)[2:-1]):
        part = "attention" if index % 22 < 15 else "dense"
        node.name = f"model/block_{index // 22}/{part}/{node.op_type}_{index}"
    assert outlined(model.clone(), "attention")[0] == [3]
    (function,) = apply_exactly(ToFunctions("block_*"), model).functions
    assert function.calls == ("model.block_0", "model.block_1", "model.block_2")


def test_repeats_among_the_scopeless_nodes_of_a_file_with_scopes():
    net = Net()
    x = net.layer(net.layer("x"))
    for _ in range(3):
        x = net.mlp(x, "Erf")
    model = net.model(x)
    for index, node in enumerate(list(model.graph)[:42]):
        set_scope(node, (Frame("", "m.Net"), Frame(f"layers.{index // 21}", "m.Layer")))
    report = apply_exactly(ToFunctions("auto"), model)
    assert {function.name: len(function.calls) for function in report.functions} == {"Layer": 2, "Block": 3}


def test_layers_in_both_branches_of_an_if_share_a_body():
    net, branches = Net(), []
    for side in ("then", "else"):
        x, start = "x", len(net.lines)
        for _ in range(2):
            x = net.layer(x)
        branches.append(f"{side}_branch = {side} () => (float[2,2] {x}) {{ {' '.join(net.lines[start:])} }}")
    net.lines, net.weights = [f"y = If(go) <{', '.join(branches)}>"], [*net.weights, "bool go = {1}"]
    assert outlined(net.model("y")) == ([4], ["If"])


def test_inspect_extract_and_plugins_see_the_blocks(tmp_path, capsys):
    onnxpass.save(stack("aaa"), path := tmp_path / "m.onnx")
    assert main(["inspect", str(path)]) == 0
    printed = capsys.readouterr().out
    assert all(words in printed for words in ("blocks.0-2", "Block x3", "inferred"))
    assert main(["inspect", str(path), "--json"]) == 0
    summary = json.loads(capsys.readouterr().out)
    assert summary["inferred"]
    assert [block["multiply_adds"] for block in summary["modules"]["children"]] == [64] * 3

    assert (
        main(["extract", str(path), "--module", "blocks.1", "-o", str(part := tmp_path / "part.onnx")]) == 0
    )
    assert op_types(onnxpass.load(part).graph).count("MatMul") == 8
    assert results(part)[0].shape == (2, 2)
    (plugin,) = AsPlugin("Block")(onnxpass.load(path)).report.plugins
    assert plugin.calls == 3


@pytest.mark.parametrize("seed", range(40))
def test_random_graphs_that_lost_some_or_all_scopes_keep_their_numbers(seed):
    model, chance = random_model(seed)
    share = chance.choice([0.3, 0.9, 1, 1])
    for node in all_nodes(model):
        if chance.random() < share:
            node.metadata_props.clear()
    apply_exactly(ToFunctions("auto"), model)
    apply_exactly(FindBlocks(), model)
    apply_exactly(InlineFunctions(), model)


@pytest.mark.parametrize("seed", range(20))
def test_maximal_repeats_are_those_that_trying_every_substring_finds(seed):
    text = [*random.Random(seed).choices(range(3), k=60), -1]
    places = {}
    for start, stop in itertools.combinations(range(len(text)), 2):
        places.setdefault(tuple(text[start:stop]), []).append(start)
    expected = []
    for word, starts in places.items():
        is_maximal = all(len({text[start + offset] for start in starts}) > 1 for offset in (-1, len(word)))
        if is_maximal and 3 <= len(word) < 2 * (gap := min(np.diff(starts))):
            expected.append((starts, len(word), gap))
    assert sorted(maximal_repeats(text, 3)) == sorted(expected)


def test_the_same_input_gives_the_same_bytes_under_any_hash_seed(tmp_path):
    onnxpass.save(anonymized(stack("aababb")), tmp_path / "m.onnx")
    for seed in "12":
        command = [
            sys.executable,
            "-m",
            "onnxpass",
            "run",
            "m.onnx",
            "--to-functions",
            "auto",
            "-o",
            f"{seed}.onnx",
        ]
        environment = os.environ | {"PYTHONHASHSEED": seed, "PYTHONPATH": str(ROOT)}
        subprocess.run(command, cwd=tmp_path, env=environment, check=True, capture_output=True)
    assert (tmp_path / "1.onnx").read_bytes() == (tmp_path / "2.onnx").read_bytes()


def test_other_passes_say_when_find_blocks_would_serve_a_selector():
    bare, partial = stack("aaa"), stack("aaa")
    set_scope(partial.graph[-1], (Frame("", "m.Net"), Frame("head", "m.Head")))
    for model in (bare, partial):
        with pytest.raises(InputError, match="add --find-blocks before"):
            ConvertPrecision("float16", keep="blocks.1")(model)
    with pytest.raises(InputError, match=r"no module matches 'blocks.7'(?!.*--find-blocks)"):
        ConvertPrecision("float16", keep="blocks.7")(partial)


def test_keep_and_verify_address_the_blocks_that_were_found(tmp_path, capsys):
    onnxpass.save(stack("aaa"), source := tmp_path / "m.onnx")
    steps = "find-blocks,to-functions{select=auto},convert-precision{type=float16,keep=blocks.1}"
    assert main(["run", str(source), "-p", steps, "--verify", "--by-module", "--max-error", "0.5"]) == 0
    assert re.search(r"blocks\.\* +Block +3 ", capsys.readouterr().out)
    model = InlineFunctions()(onnxpass.load(tmp_path / "m.out.onnx")).model
    blocks = onnxpass.module_tree(model).children
    weights = [
        [v for n in b.nodes if n.op_type == "MatMul" for v in n.inputs if v.const_value] for b in blocks
    ]
    types = [{weight.dtype.name for weight in each} for each in weights]
    assert types == [{"FLOAT16"}, {"FLOAT"}, {"FLOAT16"}]


def test_names_that_put_all_nodes_in_one_folder_do_not_hide_the_blocks():
    model, lone = stack("aaa"), stack("a")
    for index, node in enumerate((*model.graph, *lone.graph)):
        node.name = f"/model/{node.op_type}_{index}"
    (function,) = apply_exactly(ToFunctions("auto"), model).functions
    assert function.calls == ("model.blocks.0", "model.blocks.1", "model.blocks.2")
    assert not FindBlocks()(lone).modified


def test_blocks_are_numbered_in_one_list_when_names_have_taken_its_first_paths():
    model = stack("aaaa")
    for index, weight in enumerate(list(model.graph.initializers.values())):
        weight.name = f"blocks.{index % 3}.w{index}"
    assert ToFunctions("auto")(model).report.functions[0].calls == tuple(f"_blocks.{i}" for i in range(4))
