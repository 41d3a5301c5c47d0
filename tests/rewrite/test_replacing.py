"""What users' rules hand to `op` and `replace`: a module's own results, nodes, and mistakes."""

from pathlib import Path

import onnx_ir as ir
import pytest

from onnxpass import InputError, PassError, Pipeline, load
from onnxpass.passes import ConvertOpset, Optimize, ToFunctions, as_pass
from onnxpass.rewrite import rule
from onnxpass.testing import assert_rewrites, parse_model
from tests.support import LLAMA

VECTOR = "g (float[4] x) => (float[4] y) {{ {} }}".format
CLASSES = {"first": "Block", "second": "Block"}


@rule(modules="Block")
def clip_results(rewriter, module):
    rewriter.replace(module, rewriter.op("Relu", *module.outputs))


def test_nodes_go_behind_a_module_also_at_the_models_output():
    before = VECTOR('["first"] a = Sin(x) ["second"] y = Cos(a)')
    after = VECTOR("a = Sin(x) b = Relu(a) c = Cos(b) y = Relu(c)")
    assert_rewrites(clip_results, before, after, classes=CLASSES, verify=False)


def test_a_module_rule_that_forgets_to_return_has_applied():
    model = parse_model(VECTOR('["first"] y = Sin(x)'), CLASSES)
    assert Pipeline(clip_results)(model).modified
    assert model.graph.outputs[0].name == "y"


def test_a_modules_results_may_change_places():
    swap = rule(modules="Block")(lambda rewriter, module: rewriter.replace(module, module.outputs[::-1]))
    before = VECTOR('["first"] a = Sin(x) ["first"] b = Cos(x) y = Sub(a, b)')
    after = VECTOR("a = Sin(x) b = Cos(x) c = Identity(b) d = Identity(a) y = Sub(c, d)")
    assert_rewrites(swap, before, after, classes=CLASSES, verify=False)


def test_a_node_stands_for_its_outputs():
    by_abs = rule("Relu")(lambda rewriter, node: rewriter.replace(node, rewriter.node("Abs", *node.inputs)))
    assert_rewrites(by_abs, VECTOR("y = Relu(x)"), VECTOR("y = Abs(x)"), verify=False)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda op, node: op("Max", node.inputs[0], 0.0), r"must be values, not float; constant\("),
        (lambda op, node: op("Abs", op("Neg", *node.outputs)), "reads that node's own result"),
        (lambda op, node: op("Relu", *node.inputs), "^.{,300}it keeps rewriting"),
    ],
)
def test_a_mistake_is_named_and_undone(make, message):
    model = parse_model(VECTOR("y = Relu(x)"))
    with pytest.raises(PassError, match=message):
        Pipeline(rule("Relu")(lambda rewriter, node: rewriter.replace(node, make(rewriter.op, node))))(model)
    assert [node.op_type for node in model.graph] == ["Relu"]


def test_a_users_pass_does_not_lower_the_opset_before_others_have_cleared_the_path():
    model = parse_model("""<ir_version: 10, opset_import: ["": 20]> g (float[4] x) => (float[4] y)
    <int64 count = {1}> {
        unused = BitwiseNot(count)
        y = Relu(x)
    }""")
    Pipeline(rule("Sin")(lambda rewriter, node: False), Optimize(), ConvertOpset(opset=13))(model)
    assert model.opset_imports[""] == 13


def test_a_node_that_could_not_be_made_does_not_stop_the_rollback():
    @as_pass
    def careless(model):
        (relu,), (x,) = model.graph, model.graph.inputs
        relu.op_type = "Abs"
        ir.node("Clip", [x, 0.0, x])

    model = parse_model(VECTOR("y = Relu(x)"))
    with pytest.raises(PassError, match="_add_usage"):
        Pipeline(careless())(model)
    assert [node.op_type for node in model.graph.inputs[0].consumers()] == ["Relu"]


@pytest.mark.parametrize("function", ["DecoderLayer", "MLP"])
def test_a_rule_for_some_layers_does_not_change_the_others_through_their_body(function):
    model = load(LLAMA)
    ToFunctions(function)(model)
    with pytest.raises(PassError, match=r"layers.1.mlp shares its body with model.layers.3.mlp"):
        Pipeline(rule(modules="layers.0..1.mlp")(clip_results.function))(model)
    Pipeline(rule(modules="layers.0..3.mlp")(clip_results.function))(model)
    (body,) = model.functions.values()
    assert [node.op_type for node in body].count("Relu") == 1


def test_loading_a_rule_without_naming_it_gets_a_warning(command):
    Path("mine.py").write_text("from onnxpass.rewrite import rule\nidle = rule('Sin')(lambda *_: False)")
    assert "no pass ran" in str(command("run", LLAMA, "--load", "mine.py", "--dry-run", "-o", "m.onnx"))


def test_a_syntax_error_in_a_models_text_reads_as_text():
    with pytest.raises(InputError, match=r"model: \[ParseError .* Expected character \) not found"):
        parse_model(VECTOR("y = Relu(x"))
