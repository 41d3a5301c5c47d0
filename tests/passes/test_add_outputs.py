import numpy as np
import pytest

import onnxpass
from onnxpass import InputError
from onnxpass.graph.walking import PINNED
from onnxpass.passes import AddOutputs, ToFunctions
from tests.passes.optimizing import floats, parse
from tests.support import LLAMA, LLAMA_FEEDS, RAW_LLAMA, results, serialized, with_functions


def by_name(model, feeds=None):
    return dict(zip((value.name for value in model.graph.outputs), results(model, feeds), strict=True))


def twice():
    return with_functions(
        '["one"] a = m.F(x) ["two"] y = m.F(a)', "F (p) => (q) { inner = Sin(p) q = Neg(inner) }"
    )


@pytest.mark.parametrize("path", [LLAMA, RAW_LLAMA])
@pytest.mark.parametrize("functions", ["DecoderLayer", "DecoderLayer,MLP"])
@pytest.mark.parametrize("selector", ["layers.2.mlp", "layers.1..2.mlp.up_proj"])
def test_a_modules_result_comes_out_of_a_shared_body(path, functions, selector):
    flat = by_name(AddOutputs(selector)(onnxpass.load(path)).model, LLAMA_FEEDS)
    model = ToFunctions(functions)(onnxpass.load(path)).model
    count, report = len(model.functions), AddOutputs(selector)(model).report
    found = by_name(model, LLAMA_FEEDS)
    assert list(found) == list(flat) == ["logits", *report.added] and len(model.functions) == count
    assert len(report.added) == 1 + (".." in selector) and report.added[-1].startswith("model.layers.2.mlp")
    for name, array in flat.items():
        np.testing.assert_array_equal(found[name], array)
    assert not AddOutputs(selector)(model).modified


def test_a_tensor_of_a_body_comes_out_once_for_each_call():
    model, x = AddOutputs("inner,a")(twice()).model, floats(2)
    found = by_name(model, {"x": x})
    assert list(found) == ["y", "one.inner", "two.inner", "a"]
    np.testing.assert_allclose(
        [found["one.inner"], found["two.inner"]], [np.sin(x), np.sin(-np.sin(x))], 1e-5
    )


def test_an_input_a_weight_and_a_bodys_input_can_be_outputs():
    model = parse("(float[2] x) => (float[2] y) { y = Add(x, w) }", w=floats(2))
    found = by_name(AddOutputs("x,w,y")(model).model, {"x": floats(2) + 1})
    assert list(found) == ["y", "x", "w"] and (found["w"] == floats(2)).all()
    assert len(by_name(AddOutputs("p")(twice()).model)) == 3


def test_what_cannot_be_an_output_is_refused():
    pinned = twice()
    pinned.functions["m", "F", ""].metadata_props[PINNED] = "true"
    branch = "g () => (float[2] {0}) {{ {0} = Neg(x) }}".format
    choice = f"y = If(c) <then_branch={branch('p')}, else_branch={branch('q')}>"
    branching = parse(f"(float[2] x, bool c) => (float[2] y) {{ {choice} }}")
    for model, name, message in (
        (pinned, "inner", "pinned"),
        (branching, "p", "If"),
        (twice(), "iner", "'inner'"),
    ):
        before = serialized(model)
        with pytest.raises(InputError, match=message):
            AddOutputs(name)(model)
        assert serialized(model) == before


@pytest.mark.parametrize("path", [LLAMA, RAW_LLAMA])
@pytest.mark.parametrize("selector", ["layers.0.input_layernorm", "layers.0.self_attn"])
def test_what_was_hoisted_out_of_the_first_layer_is_not_taken_for_its_result(path, selector):
    flat = AddOutputs(selector)(onnxpass.load(path)).model
    shared = onnxpass.Pipeline(ToFunctions("DecoderLayer"), AddOutputs(selector))(onnxpass.load(path)).model
    np.testing.assert_array_equal(results(shared, LLAMA_FEEDS)[-1], results(flat, LLAMA_FEEDS)[-1])
