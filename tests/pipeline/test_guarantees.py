"""What the runner does for any pass: rollback, provenance, opsets, validity, and text that parses back."""

import onnx_ir as ir
import pytest
from onnxscript import rewriter

import onnxpass
from onnxpass import InputError, PassError, Pipeline, passes
from onnxpass.graph.scopes import module_of
from onnxpass.graph.walking import root_graphs
from onnxpass.passes.catalog import CATALOG
from onnxpass.pipeline import registry
from onnxpass.testing import parse_model
from tests.support import LLAMA, LLAMA_FEEDS, needs, op_types, results, serialized

TWO = 'g (float[2,4] x) => (float[2,4] y) { ["first"] a = Relu(x) ["second"] y = Neg(a) }'


def wreck(model):
    graph, (function,) = model.graph, model.functions.values()
    passes.InlineFunctions()(model)
    function.name, function[0].op_type = "Other", "Cos"
    weight = next(iter(graph.initializers.values()))
    weight.name, weight.const_value = "renamed", ir.tensor([1.0])
    graph.inputs[0].shape, graph.inputs[0].dtype = ir.Shape([9]), ir.DataType.INT32
    graph.outputs[0] = graph[3].outputs[0]
    graph[5].attributes["extra"] = ir.AttrInt64("extra", 1)
    graph[6].metadata_props.clear()
    graph[7].resize_outputs(3)
    graph[8].doc_string = graph.doc_string = graph.name = "changed"
    graph.append(ir.node("Abs", [graph.inputs[0]]))
    model.opset_imports["vendor"], model.metadata_props["note"], model.ir_version = 1, "x", 3
    raise RuntimeError("no further")


class Foreign(ir.passes.InPlacePass):
    def call(self, model):
        wreck(model)


@pytest.mark.parametrize(
    "step", [Pipeline(Foreign), Pipeline(passes.as_pass(wreck)), passes.as_pass(wreck)()]
)
def test_a_failed_pass_leaves_the_same_objects_as_they_were(step):
    model = passes.ToFunctions("MLP")(onnxpass.load(LLAMA)).model
    before, nodes = serialized(model), list(model.graph)
    with pytest.raises(RuntimeError, match="no further"):
        step(model)
    assert serialized(model) == before and list(model.graph) == nodes
    results(passes.Optimize()(model).model, LLAMA_FEEDS)


def test_the_passes_before_a_failure_stay_applied():
    model = parse_model(TWO)
    with pytest.raises(InputError):
        Pipeline("rename{x=z}", "rename{absent=other}")(model)
    assert model.graph.inputs[0].name == "z"


def put_in_place_of(node, *new):
    node.prepend(new)
    node.outputs[0].replace_all_uses_with(new[-1].outputs[0], replace_graph_outputs=True)
    old, value = node.outputs[0], new[-1].outputs[0]
    value.name, value.type, value.shape = old.name, old.type, old.shape
    node.graph.remove(node, safe=True)


@pytest.mark.parametrize(
    ("index", "modules"), [(0, ["first", "first", "second"]), (1, ["first", "second", "second"])]
)
def test_new_nodes_get_the_module_of_the_one_that_they_replace(index, modules):
    @passes.as_pass
    def spell_out(model):
        inner = ir.node("Abs", model.graph[index].inputs)
        put_in_place_of(model.graph[index], inner, ir.node("Sin", inner.outputs))

    model = Pipeline(spell_out)(parse_model(TWO, {})).model
    assert [module_of(node) for node in model.graph] == modules
    results(model)


@pytest.mark.parametrize("in_body", [False, True])
@needs("onnxruntime", "1.24")
def test_an_op_from_a_newer_opset_raises_the_whole_model(in_body):
    @passes.as_pass
    def use_swish(model):
        next(
            node for root in root_graphs(model) for node in root if node.op_type == "Sigmoid"
        ).op_type = "Swish"

    model = onnxpass.load(LLAMA)
    Pipeline(["to-functions{MLP}"] * in_body, use_swish)(model)
    assert {root.opset_imports[""] for root in root_graphs(model)} == {24}
    results(model, LLAMA_FEEDS)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda node: setattr(node, "op_type", "Add"), "checker rejects"),
        (lambda node: setattr(node, "op_type", "NoSuchOp"), "NoSuchOp"),
        (lambda node: node.replace_input_with(0, node.successors()[0].outputs[0]), "cycle"),
    ],
)
def test_an_invalid_result_is_undone(edit, message):
    @passes.as_pass
    def faulty(model):
        edit(model.graph[0])

    model = parse_model(TWO)
    before = serialized(model)
    with pytest.raises(PassError, match=message):
        Pipeline(faulty)(model)
    assert serialized(model) == before


def test_two_nameless_rules_print_as_two_passes():
    first = rewriter.RewriteRule(lambda op, x: op.Relu(x), lambda op, x: op.Tanh(x))
    second = rewriter.RewriteRule(lambda op, x: op.Neg(x), lambda op, x: op.Abs(x))
    again = Pipeline(str(Pipeline(first, second)))
    assert op_types(again(parse_model(TWO)).model.graph) == ["Tanh", "Abs"]


def test_a_users_pass_never_prints_as_one_of_ours_or_as_its_namesake():
    def make(op_type):
        @passes.as_pass
        def optimize(model):
            model.graph[0].op_type = op_type

        return optimize

    pipeline = Pipeline(make("Sin"), make("Cos"), passes.Optimize())
    known = dict(registry._added)
    assert str(pipeline) == "my-optimize,my-optimize-2,optimize" and registry._added == known
    assert list(map(type, Pipeline(str(pipeline)).passes)) == list(map(type, pipeline.passes))


def test_options_that_text_cannot_hold_print_as_text_that_does_not_parse():
    class Opaque(ir.passes.InPlacePass):
        def __init__(self, choose=None):
            self._choose = choose

        def call(self, model):
            return ir.passes.PassResult(model, False)

    with pytest.raises(InputError):
        Pipeline(str(Pipeline(Opaque(choose=len))))


@pytest.mark.parametrize(
    "text",
    [
        "convert-opset{opset=17}",
        "add-outputs{names=[layers.0..2.mlp,x]}",
        "keep-outputs{names=[logits,present.*]}",
        *(name for name, entry in CATALOG.items() if entry.flag and not entry.argument),
    ],
)
def test_a_built_in_pass_parses_back(text):
    pipeline = Pipeline(text)
    assert Pipeline(str(Pipeline(*pipeline.passes))).passes == pipeline.passes
    assert "<" not in str(pipeline)
