"""The passes over functions that a model already has: inline, merge, replace and target."""

import sys

import numpy as np
import onnxscript
import pytest
from onnxscript import opset18

import onnxpass
from onnxpass import InputError, Pipeline
from onnxpass.graph.walking import PINNED
from onnxpass.passes import InlineFunctions, MergeFunctions, ReplaceFunction, Target, ToFunctions
from onnxpass.testing import assert_rewrites, parse_model
from tests.passes.optimizing import floats, parse
from tests.support import (
    LLAMA,
    LLAMA_FEEDS,
    RAW_LLAMA,
    apply_exactly,
    function_named,
    op_types,
    results,
    serialized,
    with_functions,
)


def names(model):
    return [function.name for function in model.functions.values()]


def outlined(select, path=LLAMA):
    return ToFunctions(select)(onnxpass.load(path)).model


def test_inlining_gives_every_instance_its_paths_back():
    def modules(model):
        return {(module.path, module.qualified_name) for module in onnxpass.module_tree(model).walk()}

    model, before = outlined("DecoderLayer,Attention,Linear"), modules(onnxpass.load(LLAMA))
    assert modules(model) == before
    apply_exactly(InlineFunctions(), model, LLAMA_FEEDS)
    assert (modules(model), names(model), list(model.opset_imports)) == (before, [], [""])


def test_inlining_takes_a_selector():
    model = outlined("DecoderLayer,MLP")
    assert apply_exactly(InlineFunctions("MLP"), model, LLAMA_FEEDS).inlined == {"LlamaMLP": 1}
    assert names(model) == ["LlamaDecoderLayer"]
    with pytest.raises(InputError, match="LlamaDecoderLayer"):
        InlineFunctions("MLP")(model)


def test_inlining_resolves_defaults_missing_inputs_and_returned_inputs():
    assert_rewrites(
        InlineFunctions(),
        with_functions(
            "y, z, w = m.Outer(x)",
            "Outer <slope: float = 0.5> (a, top) => (b, a, b) { b = m.Inner<s: float = @slope>(a, top) }",
            "Inner <s> (p, top) => (q) { c = Clip(p, , top) q = LeakyRelu<alpha: float = @s>(c) }",
            outputs="float[2] y, float[2] z, float[2] w",
        ),
        """g (float[2] x) => (float[2] y, float[2] z, float[2] w) {
            c = Clip(x) y = LeakyRelu<alpha=0.5>(c) z = Identity(x) w = Identity(y) }""",
        verify=False,
    )


@pytest.mark.parametrize(
    ("functions", "message"),
    [
        (["F0 (a) => (b) { b = m.F1(a) }", "F1 (a) => (b) { b = m.F0(a) }"], "calls itself"),
        ([f"F{i} (a) => (b) {{ t = m.F{i + 1}(a) b = m.F{i + 1}(t) }}" for i in range(40)], "nodes"),
        ([f"F{i} (a) => (b) {{ b = m.F{i + 1}(a) }}" for i in range(2000)], "nest"),
    ],
    ids=["cycle", "exponential", "deep"],
)
def test_impossible_inlining_is_refused(functions, message):
    with pytest.raises(InputError, match=message):
        InlineFunctions()(with_functions("y = m.F0(x)", *functions))


TWINS = (
    "A (a) => (b) { s = Sin(a) c = Cos(a) b = Sub(s, c) }",
    "B (p) => (q) { k = Cos(p) j = Sin(p) q = Sub(j, k) }",
    "C (a) => (b) { s = Sin(a) c = Cos(a) b = Sub(c, s) }",
    "OfA (a) => (b) { b = m.A(a) }",
    "OfB (a) => (b) { b = m.B(a) }",
)


def test_merging_ignores_names_and_order_but_not_wiring():
    model = with_functions("a = m.OfA(x) b = m.OfB(a) y = m.C(b)", *TWINS)
    assert apply_exactly(MergeFunctions(), model).merged == {"m.B": "m.A", "m.OfB": "m.OfA"}


def test_merging_spares_pinned_functions():
    model = with_functions("a = m.A(x) y = m.B(a)", *TWINS[:2])
    function_named(model, "B").metadata_props[PINNED] = "true"
    assert not MergeFunctions()(model).modified


@pytest.mark.parametrize("path", [LLAMA, RAW_LLAMA], ids=["optimized", "raw"])
def test_one_fused_op_replaces_every_norm(path):
    model = outlined("RMSNorm", path)
    Pipeline("replace-function{name=RMSNorm, with=RMSNormalization, attributes=[epsilon=1e-6]}")(model)
    assert op_types(function_named(model, "LlamaRMSNorm")) == ["RMSNormalization"]
    np.testing.assert_allclose(results(model, LLAMA_FEEDS)[0], results(path, LLAMA_FEEDS)[0], atol=1e-4)


@onnxscript.script(onnxscript.values.Opset("user", 1), default_opset=opset18)
def leaky(x, slope: float):
    return opset18.Max(x, x * slope)


def test_an_onnxscript_function_gets_each_calls_attributes():
    model = with_functions(
        "a = m.F<slope=0.5>(x) y = m.F<slope=0.25>(a)",
        "F <slope> (a) => (b) { b = m.Old<s: float = @slope>(a) }",
        "Old <s> (a) => (b) { b = LeakyRelu<alpha: float = @s>(a) }",
    )
    apply_exactly(ReplaceFunction("F", leaky), model)
    assert names(model) == ["F"]
    assert "Max" in op_types(function_named(model, "F"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"with_": "RMSNormalisation"}, "did you mean 'RMSNormalization'"),
        ({"with_": "Relu"}, "does not take 2 inputs"),
        ({"with_": "RMSNormalization", "attributes": {"eps": "1"}}, "epsilon"),
        ({"with_": "RMSNormalization", "attributes": {"epsilon": "small"}}, "takes float"),
        ({"with_": "RMSNormalization", "inputs": ["gamma"]}, "its inputs are input, weight"),
    ],
)
def test_a_replacement_that_does_not_fit_changes_nothing(options, message):
    model = outlined("RMSNorm")
    before = serialized(model)
    with pytest.raises(InputError, match=message):
        ReplaceFunction("RMSNorm", **options)(model)
    assert serialized(model) == before


def test_raising_the_opset_keeps_what_the_other_ops_mean():
    model = parse_model(
        """<ir_version: 10, opset_import: ["" : 11, "m" : 1]> g (float[2,2,2] x) => (float[2,2,2] y) {
            s = Softmax(x) y = m.F(s) } <domain: "m", opset_import: ["" : 11]> F (a) => (b) { b = Erf(a) }"""
    )
    ReplaceFunction("F", "Gelu")(model)
    assert model.opset_imports[""] == 20
    (y,) = results(model, {"x": np.zeros((2, 2, 2), np.float32)})
    np.testing.assert_allclose(y, 0.14968, atol=1e-4)  # Gelu(1 / 4)


def test_onnxruntime_gets_distinct_outputs_and_no_overloads():
    model = with_functions("y, z = m.F(x)", "F (a) => (a, a) { }", outputs="float[2] y, float[2] z")
    (function,) = model.functions.values()
    function.overload = model.graph[0].overload = "1"
    model.functions.clear()
    model.functions[function.identifier()] = function
    Target("onnxruntime")(model)
    assert list(model.functions) == [("m", "F", "")]
    assert [output.tolist() for output in results(model, {"x": np.float32([1, 2])})] == [[1, 2], [1, 2]]


def test_openvino_runs_the_result(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "openvino_telemetry", None)  # Or importing it phones home.
    openvino = pytest.importorskip("openvino")

    model = outlined("DecoderLayer,MLP")
    Target("openvino")(model)
    onnxpass.save(model, tmp_path / "model.onnx")
    compiled = openvino.Core().compile_model(
        tmp_path / "model.onnx", "CPU", {"INFERENCE_PRECISION_HINT": "f32"}
    )
    np.testing.assert_allclose(compiled(LLAMA_FEEDS)[0], results(LLAMA, LLAMA_FEEDS)[0], atol=1e-3)


@pytest.mark.parametrize("rows", ["N,8", "1,N,8", "N,3,8"])
def test_openvino_multiplies_rows_by_a_stack_of_weights(monkeypatch, rows):
    monkeypatch.setitem(sys.modules, "openvino_telemetry", None)
    core = pytest.importorskip("openvino").Core()
    model = parse(f"(float[{rows}] x) => (float[4,?,6] y) {{ y = MatMul(x, w) }}", w=floats(4, 8, 6))
    x = floats(*map(int, rows.replace("N", "1").split(",")))
    Target("openvino")(model)
    assert not Target("openvino")(model).modified
    compiled = core.compile_model(
        core.read_model(serialized(model)), "CPU", {"INFERENCE_PRECISION_HINT": "f32"}
    )
    np.testing.assert_allclose(compiled({"x": x})[0], x @ floats(4, 8, 6), atol=1e-5, strict=True)


def test_a_body_written_for_another_opset_keeps_its_meaning_when_inlined():
    model = parse_model(
        """<ir_version: 10, opset_import: ["" : 21, "m" : 1]> g (float[2,2,2] x) => (float[2,2,2] y) {
            y = m.F(x) } <domain: "m", opset_import: ["" : 11]> F (a) => (b) { b = Softmax(a) }"""
    )
    InlineFunctions()(model)
    (y,) = results(model, {"x": np.zeros((2, 2, 2), np.float32)})
    np.testing.assert_array_equal(y, np.full((2, 2, 2), 0.25))  # The old op joins the last two axes.


def test_an_attribute_that_the_new_body_ignores_is_warned_of():
    calls, leak = (
        "a = m.F<s=0.1>(x) y = m.F<s=0.2>(a)",
        "F <s> (a) => (b) { b = LeakyRelu<alpha: float = @s>(a) }",
    )
    (warning,) = ReplaceFunction("F", "Relu")(with_functions(calls, leak)).report.warnings
    assert "set s," in warning
    assert not ReplaceFunction("F", "Elu", attributes="alpha=@s")(with_functions(calls, leak)).report.warnings
