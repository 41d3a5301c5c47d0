import itertools
import random

import onnx_ir as ir
import pytest

import onnxpass
from onnxpass import InputError
from onnxpass.graph.scopes import CLASSES, PATHS, Frame, scope_of, set_scope
from onnxpass.graph.walking import all_nodes
from onnxpass.passes import ToFunctions
from onnxpass.testing import parse_model
from tests.outlining.test_regions import model_of
from tests.support import LLAMA, LLAMA_FEEDS, RAW_LLAMA, apply_exactly, op_types, serialized

LLAMA_MODULE = "transformers.models.llama.modeling_llama"


def made(report):
    return {function.name: len(function.calls) for function in report.functions}


@pytest.mark.parametrize(
    ("select", "expected"),
    [
        ("LlamaAttention", {"LlamaAttention": 4}),
        ("Attention", {"LlamaAttention": 4}),
        (f"{LLAMA_MODULE}.LlamaMLP", {"LlamaMLP": 4}),
        ("Llama*Layer", {"LlamaDecoderLayer": 4}),
        ("model.layers.*.mlp", {"LlamaMLP": 4}),
        ("layers.*", {"LlamaDecoderLayer": 4}),
        ("layers.[12]", {"LlamaDecoderLayer": 2}),
        ("model.layers.3", {"LlamaDecoderLayer": 1}),
        ("MLP=Feed, RMSNorm", {"Feed": 4, "LlamaRMSNorm": 9}),
        ("MLP,mlp=Feed", {"Feed": 4}),
        ("auto", {"LlamaDecoderLayer": 4}),
        ("auto,Attention", {"LlamaDecoderLayer": 4, "LlamaAttention": 4}),
    ],
)
@pytest.mark.parametrize("path", [LLAMA, RAW_LLAMA], ids=["optimized", "raw"])
def test_selectors_on_a_real_export(path, select, expected):
    model = onnxpass.load(path)
    assert made(apply_exactly(ToFunctions(select), model, LLAMA_FEEDS)) == expected
    once = serialized(model)
    assert not ToFunctions(select)(model).modified
    assert serialized(model) == once


def test_a_class_selects_and_gives_the_domain():
    mlp = type("LlamaMLP", (), {"__module__": LLAMA_MODULE})
    (function,) = ToFunctions(mlp)(onnxpass.load(LLAMA)).report.functions
    assert (function.name, function.domain) == ("LlamaMLP", LLAMA_MODULE)
    (function,) = ToFunctions({mlp: "Feed"}, domain="com.example")(onnxpass.load(LLAMA)).report.functions
    assert (function.name, function.domain) == ("Feed", "com.example")


def test_a_later_run_selects_inside_a_body():
    model = ToFunctions("DecoderLayer")(onnxpass.load(LLAMA)).model
    report = apply_exactly(ToFunctions("model.layers.*.mlp"), model, LLAMA_FEEDS)
    assert report.functions[0].inputs[1:] == ("gate_proj.weight", "up_proj.weight", "down_proj.weight")


def test_a_later_run_wraps_earlier_calls():
    model = ToFunctions("Attention")(onnxpass.load(LLAMA)).model
    assert made(apply_exactly(ToFunctions("auto"), model, LLAMA_FEEDS)) == {"LlamaDecoderLayer": 4}


def test_runs_in_the_pass_manager_of_onnx_ir():
    result = ir.passes.PassManager([ToFunctions("MLP")], steps=3)(ir.load(LLAMA))
    assert [function.name for function in result.model.functions.values()] == ["LlamaMLP"]


def test_takes_the_outermost_and_says_so():
    model = parse_model(
        'g (float[2] x) => (float[2] y) { ["a.self"] t = Sin(x) ["a"] y = Cos(t) }',
        {"a": "m.BertAttention", "a.self": "m.BertSelfAttention"},
    )
    report = apply_exactly(ToFunctions("Attention"), model)
    assert made(report) == {"BertAttention": 1}
    assert "BertSelfAttention inside BertAttention" in report.notes[0]


def test_auto_may_find_nothing():
    model = parse_model(
        'g (float[2] x) => (float[2] y) { ["a"] t = Sin(x) ["b"] y = Sin(t) }', {"a": "m.A", "b": "m.A"}
    )
    result = ToFunctions("auto")(model)
    assert not result.modified
    assert "auto found no module" in result.report.notes[0]


def test_auto_leaves_a_lone_module_whose_kind_repeats_only_inside_other_blocks():
    model = parse_model(
        """g (float[2] x) => (float[2] y) {
            ["body.0.steps.op"] a = Sin(x) ["body.1.steps.op"] b = Sin(a) ["head.op"] y = Cos(b) }""",
        {"body": "m.Body", "body.*": "m.Stage", "body.*.steps": "m.Sequential", "head": "m.Sequential"},
    )
    assert made(apply_exactly(ToFunctions("auto"), model)) == {"Stage": 2}


def test_no_match_lists_near_names_and_repeated_blocks():
    with pytest.raises(InputError, match=r"nearest names are LlamaAttention.*LlamaDecoderLayer x4"):
        ToFunctions("Atention")(onnxpass.load(LLAMA))


def test_torchscript_paths_come_from_node_names():
    model = onnxpass.load(RAW_LLAMA)
    for index, node in enumerate(list(all_nodes(model))):
        paths = [frame.path for frame in scope_of(node)] or [""]
        steps = (inner.removeprefix(outer).lstrip(".") for outer, inner in itertools.pairwise(paths))
        node.metadata_props.clear()
        node.name = "/".join(["", *steps, f"{node.op_type}_{index}"])
    assert made(apply_exactly(ToFunctions("auto,*.mlp"), model, LLAMA_FEEDS)) == {"mlp": 4, "layers": 4}


def test_a_sequential_does_not_repeat_its_name_in_the_path():
    node = ir.node("Conv", [], name="/layer1/layer1.0/conv1/Conv")
    assert [frame.path for frame in scope_of(node)] == ["", "layer1", "layer1.0", "layer1.0.conv1"]


def test_no_scopes_says_how_to_export():
    with pytest.raises(InputError, match="dynamo=True"):
        ToFunctions("Block")(parse_model("g (float[2] x) => (float[2] y) { y = Sin(x) }"))


@pytest.mark.parametrize("text", ["", "[", "[1, 2]", "__import__('os')", "['a']", "{'a': 1}", "[" * 5000])
def test_malformed_metadata_is_refused(text):
    model = onnxpass.load(LLAMA)
    next(node for node in model.graph if node.metadata_props[CLASSES].count(",") > 2).metadata_props[
        PATHS
    ] = text
    with pytest.raises(InputError, match="malformed"):
        ToFunctions("auto")(model)


@pytest.mark.parametrize(
    "options",
    [
        {"select": ""},
        {"select": "A="},
        {"select": "A=b c"},
        {"select": 3},
        {"select": "A", "share": "all"},
        {"select": "A", "domain": ""},
    ],
)
def test_bad_options_are_refused_at_once(options):
    with pytest.raises(InputError):
        ToFunctions(**options)


def test_fuzzed_metadata_is_refused_or_leaves_the_numbers_alone():
    rng, outcomes = random.Random(0), set()
    pieces = [*"[]',./\\ \n0", "', '", "'', ", "\0", "é", "layers.0", ""]
    body = "a = Sin(x) b = Add(a, x) c = Sin(b) y = Add(c, b)"
    for _ in range(300):
        model = parse_model(f"g (float[2] x) => (float[2] y) {{ {body} }}")
        for index, node in enumerate(model.graph):
            layer = f"layers.{index // 2}"
            set_scope(node, (Frame("", "m.Net"), Frame(layer, "m.Block"), Frame(f"{layer}.act", "m.Act")))
        metadata, key = rng.choice(list(model.graph)).metadata_props, rng.choice([PATHS, CLASSES])
        start = rng.randrange(len(metadata[key]))
        metadata[key] = (
            metadata[key][:start] + rng.choice(pieces) + metadata[key][start + rng.randint(0, 3) :]
        )
        try:
            apply_exactly(ToFunctions("Block,Act"), model)
            outcomes.add("rewritten")
        except InputError as error:
            assert "malformed" in str(error)
            outcomes.add("refused")
    assert outcomes == {"rewritten", "refused"}


def edge(model, path):
    module = next(module for module in onnxpass.module_tree(model).walk() if module.path == path)
    return [(len(call.inputs), len(call.weights), len(call.outputs)) for call in module.calls]


@pytest.mark.parametrize("select", ["DecoderLayer", "DecoderLayer,Attention"])
@pytest.mark.parametrize("inner", ["input_layernorm", "self_attn"])
def test_the_first_layers_modules_have_the_edge_of_the_others_despite_hoisted_work(select, inner):
    model = ToFunctions(select)(onnxpass.load(LLAMA)).model
    assert edge(model, f"model.layers.0.{inner}") == edge(model, f"model.layers.1.{inner}")


def test_hoisted_work_is_not_the_module_even_if_it_is_the_most_of_it():
    model = model_of(
        """["b.0.act"] p = Sin(x) ["b.0.act"] q = Cos(p) ["b.0.act"] m = Abs(q)
           ["b.0.fc"] a = MatMul(x, v) ["b.0.act"] b = Add(a, m)
           ["b.1.fc"] c = MatMul(b, w) ["b.1.act"] y = Add(c, m)"""
    )
    ToFunctions("Block")(model)
    assert op_types(model.graph).count("Abs") == 1
    assert edge(model, "b.0.act") == [(2, 0, 1)]


def test_a_module_whose_calls_got_different_bodies_has_a_call_for_each():
    model = model_of('["b.0"] a = Sin(x) n = Neg(a) ["b.0"] c = MatMul(n, w) ["b.0"] y = Cos(c)')
    assert len(ToFunctions("Block")(model).report.functions) == 2
    assert edge(model, "b.0") == [(1, 0, 1), (1, 1, 1)]
