from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
import pytest

import onnxpass
from onnxpass import InputError
from onnxpass.graph.axes import RANGE_CONSTRAINTS
from onnxpass.passes import ToFunctions
from onnxpass.passes.extract import extract, extract_between
from tests.measure.building import unary
from tests.passes.optimizing import parse
from tests.support import LLAMA, LLAMA_FEEDS, RAW_LLAMA, op_types, results, serialized


def inner_values(model, names):
    """What the whole model computes for these values."""
    model = model.clone()
    onnxpass.passes.InlineFunctions()(model)
    onnxpass.passes.InferShapes()(model)
    values = ir.convenience.create_value_mapping(model.graph)
    model.graph.outputs.clear()
    model.graph.outputs.extend(values[name] for name in names)
    return dict(zip(names, results(model, LLAMA_FEEDS), strict=True))


@pytest.mark.parametrize("path", [LLAMA, RAW_LLAMA])
@pytest.mark.parametrize("function", [None, "LlamaDecoderLayer"])
@pytest.mark.parametrize("selector", ["layers.0", "layers.1", "layers.1.self_attn"])
def test_a_module_alone_computes_what_it_does_in_the_model(path, function, selector):
    model = onnxpass.load(path)
    if function:
        ToFunctions(select=function)(model)
    before = serialized(model)
    part = extract(model, selector).model
    assert serialized(model) == before
    inputs, outputs = ([value.name for value in side] for side in (part.graph.inputs, part.graph.outputs))
    whole = inner_values(model, inputs + outputs)
    for name, result in zip(outputs, results(part, {name: whole[name] for name in inputs}), strict=True):
        np.testing.assert_array_equal(result, whole[name])
    assert not any(value.dtype == ir.DataType.INT64 for value in part.graph.inputs), "sizes are recomputed"


def test_only_the_modules_own_weights_come_along():
    part = extract(onnxpass.load(RAW_LLAMA), "layers.1.mlp").model
    assert len(part.graph.initializers) == 3
    assert all("layers.1.mlp" in name for name in part.graph.initializers)


def test_a_node_that_lost_its_scope_stays_inside():
    model = unary(
        "a = Sin(x) b = Neg(a) c = Cos(b) y = Abs(c)", scopes={"a": "block", "c": "block", "y": "head"}
    )
    assert op_types(extract(model, "block").model.graph) == ["Sin", "Neg", "Cos"]


def test_a_module_that_is_called_twice_gives_its_first_call():
    body = "a = MatMul(x, w) b = Tanh(a) c = MatMul(b, w) y = Tanh(c)"
    extracted = extract(unary(body, scopes=dict.fromkeys("abcy", "block"), w=(4, 4)), "block")
    assert (extracted.calls, op_types(extracted.model.graph)) == (2, ["MatMul", "Tanh"])


@pytest.mark.parametrize(
    ("selector", "message"), [("LlamaMLP", "give the path of one"), ("mpl", "no module")]
)
def test_a_selector_must_name_one_module(selector, message):
    with pytest.raises(InputError, match=message):
        extract(onnxpass.load(LLAMA), selector)


def test_a_model_without_modules_is_refused():
    with pytest.raises(InputError, match="records no modules"):
        extract(unary("y = Neg(x)"), "block")


def test_a_sequence_at_the_edge_gets_its_type():
    body = "parts = SplitToSequence(x) y = ConcatFromSequence<axis=0>(parts)"
    part = extract(unary(body, scopes={"parts": "split", "y": "join"}), "join").model
    assert part.graph.inputs[0].type == ir.SequenceType(ir.TensorType(ir.DataType.FLOAT))


@pytest.mark.parametrize("shape", [None, ir.Shape(["n", 4])])
def test_it_warns_if_the_checker_will_reject_the_file(command, shape):
    model = unary("a = local.Swirl(x) y = Abs(a)", scopes={"a": "first", "y": "second"})
    edge = model.graph[0].outputs[0]
    edge.dtype, edge.shape = ir.DataType.FLOAT, shape
    onnxpass.save(model, "model.onnx")
    outcome = command("extract", "model.onnx", "--module", "second", "-o", "part.onnx")
    assert (outcome.status, "rank of 'a' is unknown" in outcome.out) == (0, shape is None)
    if shape is None:
        with pytest.raises(onnx.checker.ValidationError, match="shape"):
            onnx.checker.check_model("part.onnx")
    else:
        onnx.checker.check_model("part.onnx")


@pytest.mark.parametrize("recorded", ["", "{s0: VR[0, int_oo]}"])
def test_a_size_is_read_from_another_axis_of_its_name_only_if_the_exporter_tied_them(recorded):
    model = unary(
        "s = Shape(z) a = Neg(x) y = Expand(a, s)",
        "(float[n] x, float[n] z) => (float[?] y)",
        scopes={"s": "other", "a": "block", "y": "block"},
    )
    model.graph.metadata_props[RANGE_CONSTRAINTS] = recorded
    part = extract(model, "block").model
    assert [value.name for value in part.graph.inputs] == (["x"] if recorded else ["x", "s"])


def test_a_stale_declared_size_is_not_baked_in():
    model = unary(
        "t = local.Swirl(x) s = Shape(t) a = Neg(x) y = Expand(a, s)",
        "(float[1] x) => (float[?] y) <float[1] t>",
        scopes={"t": "other", "s": "other", "a": "block", "y": "block"},
    )
    assert [value.name for value in extract(model, "block").model.graph.inputs] == ["x", "s"]


def require_the_models_own_values(model, part):
    inputs, outputs = ([value.name for value in side] for side in (part.graph.inputs, part.graph.outputs))
    whole = inner_values(model, inputs + outputs)
    for name, result in zip(outputs, results(part, {name: whole[name] for name in inputs}), strict=True):
        np.testing.assert_array_equal(result, whole[name])


def count_of(op_type, model):
    model = model.clone()
    onnxpass.passes.InlineFunctions()(model)
    return op_types(model.graph).count(op_type)


@pytest.mark.parametrize("path", [LLAMA, RAW_LLAMA])
@pytest.mark.parametrize("function", [None, "LlamaDecoderLayer"])
@pytest.mark.parametrize(
    ("selectors", "attentions"),
    [
        ("layers.1..2", 2),
        (["layers.2", "layers.1"], 2),
        ("embed_tokens,layers.0..1", 2),
        ("layers.3,norm", 1),
        ("layers.0,layers.2", 3),
        ("layers.1.mlp,layers.2.input_layernorm", 0),
    ],
)
def test_several_modules_come_with_what_lies_between(path, function, selectors, attentions):
    model = onnxpass.load(path)
    if function:
        ToFunctions(select=function)(model)
    part = extract(model, selectors).model
    assert count_of("Softmax", part) == attentions
    require_the_models_own_values(model, part)


@pytest.mark.parametrize("path", [LLAMA, RAW_LLAMA])
@pytest.mark.parametrize("flags", [(), ("--to-functions", "LlamaDecoderLayer")])
def test_stages_between_tensors_give_the_whole(command, path, flags):
    command("run", path, *flags, "-o", "m.onnx")
    first, second = (
        extract(onnxpass.load("m.onnx"), f"layers.{i}").model.graph.outputs[-1].name for i in (0, 2)
    )
    cuts = [("--to", first), ("--from", first, "--to", second), ("--from", second)]
    values = dict(LLAMA_FEEDS)
    for cut, layers in zip(cuts, (1, 2, 1), strict=True):
        assert command("extract", "m.onnx", *cut, "-o", "stage.onnx").status == 0
        stage = onnxpass.load("stage.onnx")
        assert count_of("Softmax", stage) == layers
        order = [*cut[1:2] * (cut[0] == "--from"), *(v.name for v in onnxpass.load(path).graph.inputs)]
        names = [value.name for value in stage.graph.inputs]
        assert [name for name in names if name in order] == [name for name in order if name in names]
        outputs = results("stage.onnx", {value.name: values[value.name] for value in stage.graph.inputs})
        values |= zip((value.name for value in stage.graph.outputs), outputs, strict=True)
    np.testing.assert_array_equal(outputs[0], results(path, LLAMA_FEEDS)[0])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((), "say what to extract"),
        (("--module", "first", "--to", "a"), "say what to extract"),
        (("--from", "aa"), "did you mean 'a'"),
        (("--from", "first"), "--module takes modules"),
        (("--from", "a", "--to", "a"), "both --from and --to"),
        (("--from", "b", "--to", "a"), "'a' is not computed from 'b'"),
        (("--from", "y"), "no output is computed from 'y'"),
        (("--module", "layers.5..9"), "no module matches"),
        (("--module", ","), "name"),
    ],
)
def test_a_cut_that_makes_no_sense_is_refused(command, arguments, message):
    onnxpass.save(unary("a = Sin(x) b = Cos(a) y = Abs(b)", scopes={"a": "first", "y": "layers.0"}), "m.onnx")
    outcome = command("extract", "m.onnx", *arguments, "-o", "part.onnx")
    assert (outcome.status, outcome.err.count("\n")) == (2, 1) and message in outcome.err
    assert not Path("part.onnx").exists()


def test_a_cut_past_a_skip_connection_says_that_it_repeats_earlier_work():
    model = unary("a = MatMul(x, w) b = Tanh(a) c = Sin(b) y = Add(a, c)", w=(4, 400))
    extracted = extract_between(model, ["b"], [])
    assert "add 'a' to --from" in extracted.warnings[0]
    extracted = extract_between(model, ["a", "b"], [])
    assert not extracted.warnings and op_types(extracted.model.graph) == ["Sin", "Add"]


def test_tensors_can_be_inputs_and_weights_of_the_model():
    model = unary("a = MatMul(x, w) y = Tanh(a)", w=(4, 4))
    part = extract_between(model, ["x", "w"], ["a"]).model
    assert [value.name for value in part.graph.inputs] == ["x", "w"] and not part.graph.initializers
    results(part)


def test_a_row_of_inspect_is_told_its_range():
    with pytest.raises(onnxpass.InputError, match=r"a range is written layers\.1\.\.2\.mlp;"):
        extract(onnxpass.load(LLAMA), "layers.1-2.mlp")


def test_the_default_name_tells_the_stages_apart(command):
    command("run", LLAMA, "-o", "m.onnx")
    edge = extract(onnxpass.load(LLAMA), "layers.0").model.graph.outputs[-1].name
    for arguments in (("--to", edge), ("--from", edge), ("--module", "layers.1..2")):
        assert command("extract", "m.onnx", *arguments).status == 0
    assert len(list(Path().glob("m.*.onnx"))) == 3


def test_a_cut_at_one_of_a_nodes_results_reads_the_input_and_computes_the_other():
    model = parse("(float[4] x) => (float[2] y) { a, b = Split<num_outputs=2>(x) y = Sub(a, b) }")
    feeds = {"a": np.float32([10, 20]), "x": np.float32([1, 2, 3, 4])}
    assert results(extract_between(model, ["a"], []).model, feeds)[0].tolist() == [7, 16]


@pytest.mark.parametrize("draw", ["r = RandomUniformLike(x)", "r = local.Noise(x)"])
def test_noise_from_before_the_cut_is_not_drawn_again(draw):
    graph = f"(float[4] x) => (float[4] y) {{ {draw} a = Mul(x, r) y = Div(a, r) }}"
    model = parse(graph, "Noise (p) => (q) { q = RandomUniformLike(p) }")
    with pytest.raises(InputError, match="add 'r' to --from"):
        extract_between(model, ["a"], [])
    assert op_types(extract_between(model, ["a", "r"], []).model.graph) == ["Div"]


def test_a_tensor_in_a_branch_is_told_where_it_lies():
    model = parse(
        """(float[4] x, bool c) => (float[4] y) { y = If(c) <
            then_branch = t () => (float[4] p) { deep = Sin(x) p = Neg(deep) },
            else_branch = e () => (float[4] q) { q = Abs(x) }> }"""
    )
    with pytest.raises(InputError, match="'deep' lies in a subgraph of If"):
        extract_between(model, [], ["deep"])


def test_a_tensor_in_a_function_is_told_its_name_in_a_call():
    graph = "(float[4] x) => (float[4] y) { [first] a = local.F(x) [second] y = local.F(a) }"
    model = parse(graph, "F (p) => (q) { deep = Sin(p) q = Neg(deep) }")
    with pytest.raises(InputError, match=r"'deep' lies in the body of function 'F'.*'first\.deep'"):
        extract_between(model, [], ["deep"])
    assert op_types(extract_between(model, [], ["first.deep"]).model.graph) == ["Sin"]


def test_a_size_is_read_from_an_input_in_opset_8():
    graph = "(float[n] x) => (float[n] y) { a = Neg(x) s = Shape(x) y = Reshape(a, s) }"
    part = extract_between(parse(graph, opset=8), ["a"], []).model
    assert results(part, {"a": np.float32([1, 2])})[0].tolist() == [1, 2]
