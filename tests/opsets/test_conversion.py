import random

import numpy as np
import onnx
import pytest

import onnxpass
from onnxpass import InputError, PassError, Pipeline
from onnxpass.analysis.graphs import root_graphs
from onnxpass.passes import ConvertOpset, ToFunctions
from tests.opsets import sweep
from tests.passes.optimizing import floats, ops, parse
from tests.support import LLAMA, LLAMA_FEEDS, RAW_LLAMA, needs, results, serialized

# Each of these was once converted to an invalid or a wrong model.
MENDED = ("attention_4d", "attention_local_window", "castlike_FLOAT_to_FLOAT8E4M3FN", "mvn")


def outcomes_of(case, form, targets):
    found = list(sweep.outcomes(case, form, targets)) if sweep.is_valid(case, form) else []
    faults = [entry for entry in found if entry[2] not in (sweep.RIGHT, sweep.REFUSED, sweep.UNJUDGED)]
    assert not faults, (case.name, form)
    return [outcome for *_, outcome in found]


def test_onnxs_cases_are_converted_and_right_or_refused():
    chance, found = random.Random(0), []
    for case in sweep.onnx_cases():
        _, targets = sweep.targets_of(case)
        if case.name.removeprefix("test_") in MENDED:
            found += outcomes_of(case, "plain", targets)
        elif targets and chance.random() < 0.15:
            found += outcomes_of(case, chance.choice(sweep.FORMS), [chance.choice(targets)])
    assert found.count(sweep.RIGHT) > len(found) / 2


@pytest.mark.parametrize("op_type", sweep.DRAWN_OPS)
@needs("onnxruntime", "1.32")  # 1.23 crashes on some of the drawn nodes.
def test_each_version_of_an_op_with_steps_reaches_both_ends(op_type):
    chance, found = random.Random(op_type), []
    for case in sweep.drawn_cases(op_type, range(2)):
        _, targets = sweep.targets_of(case)
        found += outcomes_of(case, chance.choice(sweep.FORMS), {targets[0], chance.choice(targets)})
    assert sweep.RIGHT in found


@pytest.mark.parametrize("path", [LLAMA, RAW_LLAMA])
@pytest.mark.parametrize("opset", [11, 17, pytest.param(24, marks=needs("onnxruntime", "1.24"))])
def test_a_model_keeps_its_functions_its_modules_and_its_results(path, opset):
    model = ToFunctions("LlamaDecoderLayer")(onnxpass.load(path)).model
    paths = {module.path for module in onnxpass.module_tree(model).walk()}
    ConvertOpset(opset)(model)
    assert [root.opset_imports[""] for root in root_graphs(model)] == [opset] * 2
    assert {module.path for module in onnxpass.module_tree(model).walk()} == paths
    np.testing.assert_allclose(results(model, LLAMA_FEEDS)[0], results(path, LLAMA_FEEDS)[0], atol=1e-5)


def test_an_attribute_that_each_call_sets_becomes_an_operand_and_back():
    model = parse(
        "(float[2,3] x) => (float[1,3] y, float[2,1] z) { y = local.F<on=[0]>(x) z = local.F<on=[1]>(x) }",
        "F <on> (a) => (b) { b = ReduceMean<axes: ints = @on>(a) }",
        opset=13,
    )
    before = results(model)
    for opset in (18, 11):
        assert len(ConvertOpset(opset)(model).model.functions) == 1
        for old, new in zip(before, results(model), strict=True):
            np.testing.assert_array_equal(old, new)


def test_a_refusal_names_the_op_and_its_module_and_changes_nothing(command):
    model = onnxpass.load(LLAMA)
    (*_, node) = (node for node in model.graph if node.op_type == "Sigmoid")
    node.op_type = "Celu"
    before = serialized(model)
    with pytest.raises(PassError, match=r"Celu has no path from opset \d+ to 11.*layers\.3\.mlp"):
        ConvertOpset(11)(model)
    assert serialized(model) == before
    onnxpass.save(model, "m.onnx")
    outcome = command("run", "m.onnx", "--opset", 11)
    assert (outcome.status, outcome.err.count("\n")) == (1, 1)


def test_a_type_that_only_a_call_sets_must_exist_in_the_opset():
    model = parse(
        "(float[2] x) => (int4[2] y) { y = local.F<to=22>(x) }",
        "F <to> (a) => (b) { b = Cast<to: int = @to>(a) }",
    )
    with pytest.raises(PassError, match=r"no path to opset 20.*Cast"):
        ConvertOpset(20)(model)


@pytest.mark.parametrize("callee", ["Norm", "Outer"])
def test_an_operand_that_a_call_omits_is_not_given_to_an_op_that_needs_it(callee):
    model = parse(
        f"(float[2,3] x) => (float[2,3] y) {{ h = local.{callee}(x, w, w) y = local.{callee}(h, w) }}",
        "Norm (a, scale, bias) => (b) { b = LayerNormalization(a, scale, bias) }",
        *["Outer (a, scale, bias) => (b) { b = local.Norm(a, scale, bias) }"] * (callee == "Outer"),
        w=floats(3),
    )
    (before,) = results(model, {"x": floats(2, 3)})
    with pytest.raises(PassError, match="a call omits its operand 'bias', so it must be inlined first"):
        ConvertOpset(13)(model)
    Pipeline("inline-functions", ConvertOpset(13))(model)
    np.testing.assert_allclose(results(model, {"x": floats(2, 3)})[0], before, atol=1e-5)


def test_the_mask_of_an_old_dropout_is_not_given_a_meaning():
    with pytest.raises(PassError, match="Dropout has no path"):
        ConvertOpset(13)(parse("(float[2] x) => (float[2] y, bool[2] m) { y, m = Dropout(x) }", opset=11))


def test_a_step_that_differs_on_empty_axes_warns():
    model = parse("(float[a,b] x, int64[2] s) => (float[c,d] y) { y = Reshape<allowzero=1>(x, s) }")
    (warning,) = ConvertOpset(13)(model).report.warnings
    assert "Reshape" in warning and "empty" in warning


@pytest.mark.parametrize("opset", [10, onnx.defs.onnx_opset_version() + 1])
def test_an_opset_out_of_range_is_refused(opset):
    with pytest.raises(InputError, match="from 11 to"):
        ConvertOpset(opset)


def test_no_later_pass_exceeds_an_opset_that_was_named():
    @onnxpass.rewrite.rule("Mul")
    def normalize(rewriter, node):
        is_scaled = node.inputs[1].name == "w" and node.inputs[0].name == "x"
        return is_scaled and rewriter.replace(node, rewriter.op("RMSNormalization", *node.inputs))

    free, held = (parse("(float[2,4] x) => (float[2,4] y) { y = Mul(x, w) }", w=floats(4)) for _ in range(2))
    Pipeline(normalize)(free)
    Pipeline(ConvertOpset(17), normalize)(held)
    assert (free.opset_imports[""], held.opset_imports[""]) == (23, 17)
    assert "RMSNormalization" in ops(free).keys() - ops(held).keys()
    np.testing.assert_allclose(results(held)[0], results(free)[0], rtol=1e-5)
