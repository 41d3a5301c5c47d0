"""Cutting and sharing, each on the smallest graph that shows one trap."""

import onnx_ir as ir
import pytest

import onnxpass
from onnxpass import PassError
from onnxpass.graph.scopes import CLASSES, PATHS
from onnxpass.outlining.body import Body
from onnxpass.passes import ToFunctions
from onnxpass.testing import parse_model
from tests.support import LLAMA, LLAMA_FEEDS, apply_exactly, function_named, op_types, serialized

CLASSES_BY_PATH = {"": "m.Net", "b.*": "m.Block", "b.*.fc": "m.Linear", "b.*.act": "m.Act"}
WEIGHTS = "float[2,2] v = {1,2,3,4}, float[2,2] w = {4,1,2,2}, float[2,2] u = {0,1,1,3}"


def model_of(nodes, constants="", outputs="float[N,2] y"):
    constants = ", ".join(filter(None, (WEIGHTS, constants)))
    return parse_model(f"g (float[N,2] x) => ({outputs}) <{constants}> {{ {nodes} }}", CLASSES_BY_PATH)


def outline(model, select="Block", **options):
    report = apply_exactly(ToFunctions(select, **options), model)
    return report, [len(function.calls) for function in report.functions]


def test_weights_are_inputs_even_when_equal_and_literals_are_inside():
    model = model_of(
        """["b.0.fc"] a = MatMul(x, w) ["b.0"] b = Mul(a, half)
           ["b.1.fc"] c = MatMul(b, w) ["b.1"] y = Mul(c, half)""",
        "float half = {0.5}",
    )
    report, calls = outline(model)
    assert calls == [2]
    assert report.functions[0].inputs == ("input", "fc.weight")
    assert "half" not in model.graph.initializers
    assert [node.name for node in model.graph] == ["b.0", "b.1"]


def test_swapped_operands_get_their_own_body():
    model = model_of('["b.0"] a = Sin(x) ["b.0"] b = Sub(x, a) ["b.1"] c = Sin(b) ["b.1"] y = Sub(c, b)')
    report, _ = outline(model)
    assert [function.name for function in report.functions] == ["Block", "Block_1"]
    assert report.functions[1].difference == "b.1 gives other operands to Sub, unlike b.0"


DIFFERING = """["b.0.act"] a = LeakyRelu<alpha=0.1>(x) ["b.0"] b = Mul(a, p)
               ["b.1.act"] c = LeakyRelu<alpha=0.2>(b) ["b.1"] y = Mul(c, q)"""


def test_differing_attributes_and_scalars_become_attributes_of_the_call():
    model = model_of(DIFFERING, "float p = {2}, float q = {3}")
    _, calls = outline(model)
    assert calls == [2]
    assert [node.attributes["mul_value"].value for node in model.graph] == [2, 3]
    assert [node.attributes["act_alpha"].value for node in model.graph] == pytest.approx([0.1, 0.2])


def test_exact_sharing_keeps_literals():
    report, calls = outline(model_of(DIFFERING, "float p = {2}, float q = {3}"), share="exact")
    assert calls == [1, 1]
    assert not any(function.attributes for function in report.functions)


def test_zero_and_negative_zero_are_different_literals():
    model = model_of('["b.0"] a = Div(x, p) ["b.1"] y = Div(a, q)', "float p = {0.0}, float q = {-0.0}")
    assert outline(model)[0].functions[0].attributes == ("div_value",)


def test_warns_of_what_tensorrt_trips_on():
    report, _ = outline(model_of(DIFFERING, "float p = {2}, float q = {3}"), "Block=Attention,Act")
    assert ["standard op" in warning for warning in report.warnings] == [True, False]
    assert "misread Act's leakyrelu_alpha" in report.warnings[1]


def test_a_node_that_lost_its_metadata_is_adopted():
    model = model_of(
        """["b.0"] a = Sin(x) lost = Neg(a) ["b.0"] b = Cos(lost)
           ["b.1"] c = Sin(b) ["b.1"] d = Neg(c) ["b.1"] y = Cos(d)"""
    )
    del model.graph[1].metadata_props[PATHS], model.graph[1].metadata_props[CLASSES]
    assert outline(model)[1] == [2]


def test_a_module_that_is_left_and_entered_again_makes_no_cycle():
    report, calls = outline(model_of('["b.0"] a = Sin(x) b = Neg(a) ["b.0"] y = Cos(b)'))
    assert calls == [1, 1]
    assert report.splits == {"b.0": 2}


def test_two_modules_that_feed_each_other_make_no_cycle():
    model = model_of(
        '["b.0"] a = Sin(x) ["b.1"] b = Exp(x) ["b.0"] c = Cos(b) ["b.1"] d = Abs(a) y = Add(c, d)'
    )
    assert sum(outline(model)[1]) == 3


def test_calls_back_to_back_are_split():
    model = model_of(
        '["b.0.fc"] a = MatMul(x, w) ["b.0"] b = Tanh(a) ["b.0.fc"] c = MatMul(b, w) ["b.0"] y = Tanh(c)'
    )
    report, calls = outline(model)
    assert (calls, report.splits) == ([2], {"b.0": 2})


def test_one_call_that_uses_a_submodule_twice_is_not_split():
    model = model_of('["b.0.fc"] a = MatMul(x, w) ["b.0"] b = Tanh(a) ["b.0.fc"] y = MatMul(b, w)')
    assert outline(model)[1] == [1]


def test_shared_work_is_hoisted_also_from_a_layer_that_had_its_own():
    model = model_of(
        """other = Neg(x)
           ["b.0"] m = Abs(x) ["b.0.fc"] a = MatMul(x, v) ["b.0"] b = Add(a, m)
           ["b.1.fc"] c = MatMul(b, w) ["b.1"] d = Add(c, m)
           ["b.2"] n = Abs(other) ["b.2.fc"] e = MatMul(d, u) ["b.2"] y = Add(e, n)"""
    )
    assert outline(model)[1] == [3]
    assert op_types(model.graph).count("Abs") == 2


def test_heavy_shared_work_stays_in_its_module():
    model = model_of('["b.0.fc"] m = MatMul(x, v) ["b.0"] b = Add(x, m) ["b.1"] y = Add(b, m)')
    outline(model)
    assert "MatMul" not in op_types(model.graph)


def test_size_arithmetic_is_cloned_in_and_the_read_stays_outside():
    model = model_of(
        """["b.0"] n = Shape<end=1>(x) ["b.0"] s = Concat<axis=0>(n, two) ["b.0"] a = Reshape(x, s)
           ["b.1"] b = Reshape(a, s) ["b.2"] y = Reshape(b, s)""",
        "int64[1] two = {2}",
    )
    report, calls = outline(model)
    assert (calls, report.functions[0].inputs) == ([3], ("input", "size"))
    assert op_types(model.graph) == ["Shape", "Block", "Block", "Block"]


def test_an_output_that_the_last_layer_lost_costs_no_second_body():
    model = model_of(
        """["b.0.fc"] a = MatMul(x, v) ["b.0"] extra = Tanh(a) b = Add(a, extra)
           ["b.1.fc"] y = MatMul(b, w)"""
    )
    report, calls = outline(model)
    assert (calls, report.functions[0].outputs) == ([2], 2)


def test_no_node_that_could_fail_is_added_to_a_layer():
    model = model_of(
        """["b.0.fc"] a = MatMul(x, v) ["b.0"] extra = Reshape(a, fixed)
           b = Add(a, extra) c = Concat<axis=0>(b, b)
           ["b.1.fc"] y = MatMul(c, w)""",
        "int64[2] fixed = {3, 2}",
        "float[M,2] y",
    )
    assert outline(model)[1] == [1, 1]


def test_captures_become_inputs():
    def gate(index, source, result, weight):
        return f"""["b.{index}"] {result} = If(go) <
            then_branch = t () => (float[N,2] t{index}) {{ t{index} = MatMul({source}, {weight}) }},
            else_branch = e () => (float[N,2] e{index}) {{ e{index} = Neg({source}) }}>"""

    model = model_of(gate(0, "x", "a", "v") + gate(1, "a", "y", "w"), "bool go = {1}")
    report, calls = outline(model)
    assert (calls, len(report.functions[0].inputs)) == ([2], 2)


def test_modules_inside_a_subgraph_become_calls_there():
    model = model_of(
        """y = If(go) <
            then_branch = t () => (float[N,2] b) { ["b.0.fc"] a = MatMul(x, v) ["b.1.fc"] b = MatMul(a, w) },
            else_branch = e () => (float[N,2] c) { ["b.0.fc"] c = MatMul(x, v) }>""",
        "bool go = {1}",
    )
    assert outline(model)[1] == [3]


def test_a_body_claims_only_the_shapes_that_hold_in_every_call():
    model = model_of(
        '["b.0"] a = Sin(x) b = Concat<axis=1>(a, a) ["b.1"] y = Sin(b)',
        "float[N,2] a, float[N,4] b",
        "float[N,4] y",
    )
    outline(model)
    assert function_named(model, "Block").outputs[0].shape == ir.Shape(["N", None])
    assert model.graph[0].outputs[0].shape == ir.Shape(["N", 2])


def test_a_random_op_that_two_layers_read_is_not_cloned():
    model = model_of('["b.0"] r = RandomNormalLike(x) ["b.0"] a = Add(x, r) ["b.1"] y = Add(a, r)')
    ToFunctions("Block")(model)
    assert sum(op_types(f).count("RandomNormalLike") for f in model.functions.values()) == 1


def test_inputs_are_activations_then_sizes_then_weights():
    model = onnxpass.load(LLAMA)
    (function,) = apply_exactly(ToFunctions("Attention"), model, LLAMA_FEEDS).functions
    kinds = [name.rstrip("_0123456789").rpartition(".")[2] for name in function.inputs]
    assert list(dict.fromkeys(kinds)) == ["input", "size", "weight"]
    assert function.inputs[-4:] == ("q_proj.weight", "k_proj.weight", "v_proj.weight", "o_proj.weight")


def test_a_failed_proof_leaves_the_model_as_it_was(monkeypatch):
    def swap_a_weight(self, *arguments, build=Body.__init__):
        build(self, *arguments)
        self.inputs[-2:] = self.inputs[:-3:-1]

    monkeypatch.setattr(Body, "__init__", swap_a_weight)
    model = onnxpass.load(LLAMA)
    before, nodes = serialized(model), list(model.graph)
    with pytest.raises(PassError, match="the proof failed"):
        ToFunctions("MLP")(model)
    assert (serialized(model), list(model.graph)) == (before, nodes)
    assert all(use.node.graph is model.graph for node in nodes for use in node.outputs[0].uses())


def test_integers_stay_inputs_where_a_constant_cannot_hold_them():
    model = parse_model(
        """<ir_version: 4, opset_import: ["" : 8]> g (float[2,2] x) => (float[4] y) <int64[1] flat = {4}> {
            ["b.0"] a = Reshape(x, flat) ["b.1"] y = Reshape(a, flat) }""",
        CLASSES_BY_PATH,
    )
    assert outline(model)[1] == [2]


@pytest.mark.parametrize(
    ("first", "second", "op"), [("float", "int64", "Sqrt"), ("string", "string", "Cast<to=1>")]
)
def test_no_node_is_added_that_a_layers_type_could_make_fail(first, second, op):
    model = parse_model(
        f"""g ({first}[4] x, {second}[4] z) => ({first}[4] y, float[4] extra, {second}[4] w) {{
            ["b.0"] t = Identity(x) ["b.0"] extra = {op}(t) ["b.0"] y = Identity(t)
            ["b.1"] u = Identity(z) ["b.1"] w = Identity(u) }}""",
        CLASSES_BY_PATH,
    )
    assert len(ToFunctions("Block")(model).report.functions) == 2
