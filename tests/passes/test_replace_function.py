import numpy as np
import onnxscript
import pytest
from onnxscript import opset18

from onnxpass import InputError, Pipeline
from onnxpass.passes import ReplaceFunction
from onnxpass.testing import parse_model
from tests.passes.optimizing import outlined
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
    assert [function.name for function in model.functions.values()] == ["F"]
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


def test_an_attribute_that_the_new_body_ignores_is_warned_of():
    calls, leak = (
        "a = m.F<s=0.1>(x) y = m.F<s=0.2>(a)",
        "F <s> (a) => (b) { b = LeakyRelu<alpha: float = @s>(a) }",
    )
    (warning,) = ReplaceFunction("F", "Relu")(with_functions(calls, leak)).report.warnings
    assert "set s," in warning
    assert not ReplaceFunction("F", "Elu", attributes="alpha=@s")(with_functions(calls, leak)).report.warnings
