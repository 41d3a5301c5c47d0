import onnx_ir as ir
import pytest

import onnxpass
from onnxpass import PassError, Pipeline, passes
from onnxpass.graph.scopes import scope_of
from onnxpass.testing import assert_rewrites, assert_unchanged, parse_model
from tests.support import LLAMA, op_types

CHAIN = "g (float[2] x) => (float[2] y) { a = Abs(x) b = Abs(a) c = Abs(b) y = Abs(c) }"
SINGLE = "g (float[2] x) => (float[2] y) { y = Abs(x) }"


@passes.as_pass
def drop_one(model, op_type="Abs"):
    first = model.graph[0]
    if len(model.graph) == 1 or first.op_type != op_type:
        return False
    first.outputs[0].replace_all_uses_with(first.inputs[0])
    model.graph.remove(first, safe=True)
    return True


def test_a_group_repeats_until_nothing_changes():
    report = Pipeline("repeat(drop-one)")(parse_model(CHAIN)).report
    assert [step.nodes_after for step in report.steps] == [3, 2, 1, 1]
    assert not report.warnings


def test_a_group_stops_at_its_bound_and_says_so():
    assert "bound" in Pipeline(drop_one, repeat=2)(parse_model(CHAIN)).report.warnings[0]


def test_a_functions_keywords_are_options():
    assert str(Pipeline(drop_one(op_type="Neg"))) == "drop-one{op_type=Neg}"
    assert_unchanged("drop-one{op_type=Neg}", CHAIN)


def test_a_functional_pass_still_changes_the_callers_model():
    model = parse_model(CHAIN)
    Pipeline(ir.passes.functionalize(drop_one()))(model)
    assert op_types(model.graph) == ["Abs"] * 3


def test_a_rewrite_rule_works_in_bodies_and_keeps_scopes():
    from onnxscript import rewriter

    rule = rewriter.RewriteRule(lambda op, x: op.Pow(x, 2.0), lambda op, x: op.Mul(x, x), name="square")
    model = onnxpass.load(LLAMA)
    report = Pipeline("to-functions{DecoderLayer}", rule)(model).report
    assert (report.steps[1].name, report.steps[1].report.rewrites) == ("square", 3)
    (body,) = model.functions.values()
    assert scope_of(next(node for node in body if node.op_type == "Mul"))[-1].path == "input_layernorm"


def test_a_pass_that_leaves_a_dangling_value_is_named():
    @passes.as_pass
    def careless(model):
        model.graph.remove(model.graph[0])

    with pytest.raises(PassError, match="careless: it left 'a' in use"):
        Pipeline(careless)(parse_model(CHAIN))


def test_the_testing_helpers_can_fail():
    assert_rewrites(Pipeline(drop_one, repeat=5), CHAIN, SINGLE)
    with pytest.raises(AssertionError, match="not the expected model"):
        assert_rewrites(drop_one, CHAIN, SINGLE)
    with pytest.raises(AssertionError, match="other nodes"):
        assert_rewrites(
            drop_one(op_type="Neg"), "g (float[2] x) => (float[2] y) { a = Identity(x) y = Abs(a) }", SINGLE
        )
    with pytest.raises(AssertionError, match="different"):
        assert_rewrites(
            drop_one(op_type="Exp"), "g (float[2] x) => (float[2] y) { a = Exp(x) y = Abs(a) }", SINGLE
        )


def test_the_domain_of_a_new_op_is_imported():
    @passes.as_pass
    def use_vendor(model, **unused):
        model.graph[0].domain = "vendor"

    assert Pipeline(use_vendor)(parse_model(SINGLE)).model.opset_imports["vendor"] == 1


def test_options_print_whatever_a_pass_does_with_them():
    class Plain(ir.passes.InPlacePass):
        def __init__(self, depth=1):
            self.hidden = depth

        def call(self, model):
            return ir.passes.PassResult(model, False)

    assert str(Pipeline(Plain, "plain{depth=5}")) == "plain,plain{depth=5}"
