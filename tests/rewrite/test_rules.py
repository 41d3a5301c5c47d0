"""Users' rules and the rewriter's public methods, in main graphs, bodies and raw exports."""

import gc
import re
import weakref

import numpy as np
import onnx_ir as ir
import pytest

import onnxpass
from onnxpass import InputError, PassError, Pipeline
from onnxpass.graph.scopes import module_of
from onnxpass.graph.walking import PINNED, all_nodes
from onnxpass.passes import InlineFunctions, Optimize, ToFunctions
from onnxpass.rewrite import Fact, declare_op, rule
from onnxpass.tensors import tiles
from onnxpass.testing import assert_rewrites, assert_unchanged, parse_model
from tests.passes.optimizing import floats, ops, parse
from tests.support import LLAMA, LLAMA_FEEDS, RAW_LLAMA, ROOT, results, serialized

VECTOR = "g (float[4] x) => (float[4] y) {{ {} }}".format


def applied(step, model, feeds=None):
    before = results(model, feeds)
    Pipeline(step)(model)
    for old, new in zip(before, results(model, feeds), strict=True):
        np.testing.assert_allclose(new, old, rtol=1e-4, atol=1e-5)
    return model


def layers(body, *, nested=False, width=4):
    """Three calls of one body, two of which share a weight. Each sets its own `k`."""
    name = "Outer" if nested else "F"
    calls = (f"{y} = local.{name}<k={k}>({x}, {w})" for y, k, x, w in ("a2xu", "b3av", "y4bu"))
    outer = "Outer <k> (p, q) => (r) { r = local.F<k: float = @k>(p, q) }"
    return parse(
        f"(float[n,{width}] x) => (float[n,{width}] y) {{ {' '.join(calls).replace('>(', '.0>(')} }}",
        f"F <k> (a, w) => (b) {{ {body} }}",
        *[outer] * nested,
        u=floats(width, width),
        v=floats(width, width) + 1,
    )


@rule("Neg")
def double_negation(rewriter, node):
    inner = rewriter.made_by(node.inputs[0], "Neg")
    return inner is not None and rewriter.replace(node, inner.inputs)


@rule(modules="RMSNorm")
def standard_norm(rewriter, module):
    (x,), (weight,) = module.inputs, module.weights
    add = next(node for node in module.region.nodes if node.op_type == "Add")
    epsilon = rewriter.attribute_per_call(rewriter.numbers(add.inputs[1]))
    return rewriter.replace(module, rewriter.op("RMSNormalization", x, weight, epsilon=epsilon))


@rule("Mul")
def scale_the_weight(rewriter, node):
    product = rewriter.made_by(node.inputs[0], "MatMul")
    if product is None:
        return False
    weight = rewriter.lazy(np.multiply, product.inputs[1], node.inputs[1])
    return rewriter.replace(node, rewriter.op("MatMul", product.inputs[0], weight))


@pytest.mark.parametrize(
    "step", [double_negation, Optimize(rules=[double_negation])], ids=["alone", "optimize"]
)
def test_a_rule_runs_until_nothing_changes_and_leaves_no_dead_node(step):
    before = VECTOR("a = Neg(x) b = Neg(a) c = Neg(b) d = Neg(c) y = Sin(d)")
    assert_rewrites(step, before, VECTOR("y = Sin(x)"))
    assert_rewrites(step, VECTOR("a = Neg(x) y = Neg(a)"), VECTOR("y = Identity(x)"))


def test_a_rule_reaches_into_branches():
    model = parse(
        """(float[4] x) => (float[4] y) { a = Neg(x) y = If(yes) <
            then_branch = t () => (float[4] p) { p = Neg(a) },
            else_branch = e () => (float[4] q) { q = Abs(x) }> }""",
        yes=np.bool_(True),
    )
    assert "Neg" not in ops(applied(double_negation, model))


@pytest.mark.parametrize("path", [LLAMA, RAW_LLAMA], ids=["optimized", "raw"])
@pytest.mark.parametrize("functions", [None, "DecoderLayer", "RMSNorm", "DecoderLayer,RMSNorm"])
@pytest.mark.parametrize("in_optimize", [False, True])
def test_each_module_is_replaced_as_a_whole(path, functions, in_optimize):
    model = onnxpass.load(path)
    if functions:
        ToFunctions(functions)(model)
    applied(Optimize(rules=[standard_norm]) if in_optimize else standard_norm, model, LLAMA_FEEDS)
    InlineFunctions()(model)
    assert (ops(model)["RMSNormalization"], ops(model)["Pow"], model.opset_imports[""]) == (9, 0, 23)
    norms = [module_of(node) for node in model.graph if node.op_type == "RMSNormalization"]
    assert (norms[0], norms[-1]) == ("model.layers.0.input_layernorm", "model.norm")


@pytest.mark.parametrize("functions", [None, "DecoderLayer", "DecoderLayer,RMSNorm"])
def test_each_call_keeps_its_own_epsilon(functions):
    model = onnxpass.load(LLAMA)
    adds = [n for n in model.graph if n.op_type == "Add" and (module_of(n) or "").endswith("norm")]
    for index, add in enumerate(adds):
        epsilon = ir.val(f"epsilon{index}", const_value=ir.tensor(np.float32(0.25 * (index + 1))))
        model.graph.register_initializer(epsilon)
        add.replace_input_with(1, epsilon)
    if functions:
        ToFunctions(functions)(model)
    InlineFunctions()(applied(standard_norm, model, LLAMA_FEEDS))
    found = [node.attributes["epsilon"].value for node in model.graph if node.op_type == "RMSNormalization"]
    assert found == [0.25 * (index + 1) for index in range(9)]


@pytest.mark.parametrize("nested", [False, True])
def test_a_lazy_weight_is_made_for_each_call_and_the_body_stays_shared(nested):
    model = layers(
        "t = Transpose(w) m = MatMul(a, t) s = Constant<value_float: float = @k>() b = Mul(m, s)",
        nested=nested,
    )
    applied(scale_the_weight, model)
    assert (ops(model)["MatMul"], ops(model)["Mul"], ops(model)["Transpose"]) == (1, 0, 0)
    assert len(model.graph.initializers) == 3


def test_a_lazy_weight_is_computed_when_it_is_saved_and_a_shared_one_once(tmp_path):
    seen = []

    def reverse(array):
        seen.append(array.shape)
        return array[::-1]

    @rule("Gemm")
    def reversed_rows(rewriter, node):
        weight = rewriter.lazy(reverse, node.inputs[1], shape=(40, 40))
        return rewriter.replace(node, rewriter.op("MatMul", node.inputs[0], weight))

    model = layers("b = Gemm(a, w)", width=40)
    reversed_rows.as_pass_class()(model)
    assert not seen and len(model.graph.initializers) == 2
    onnxpass.save(model, tmp_path / "m.onnx")
    x, u = floats(2, 40), floats(40, 40)[::-1]
    np.testing.assert_allclose(results(tmp_path / "m.onnx", {"x": x})[0], x @ u @ (u + 1) @ u, atol=1e-2)
    assert len(seen) == 2


def doubled_in_place(weight):
    weight *= 2
    return weight


def with_lazy_weight(function):
    @rule("Gemm")
    def replace_gemm(rewriter, node):
        weight = rewriter.lazy(function, node.inputs[1])
        return rewriter.replace(node, rewriter.op("MatMul", node.inputs[0], weight))

    return replace_gemm


@pytest.mark.parametrize(
    "function",
    [
        np.transpose,
        doubled_in_place,
        lambda w: w / w.max(),
        lambda w: w - w[5],
        lambda w: np.where(w > 0, w, np.roll(w, 2, 0)),
        lambda w: np.clip(2 * w, 0, 1).astype(np.float16),
    ],
)
def test_a_lazy_weight_is_the_same_in_memory_and_in_the_file(function, tmp_path, monkeypatch):
    monkeypatch.setattr(tiles, "TILE_ELEMENTS", 200)
    model = layers("b = Gemm(a, w)", width=40)
    expected = [function(v.const_value.numpy().copy()) for v in model.graph.initializers.values()]
    Pipeline(with_lazy_weight(function))(model)
    onnxpass.save(model, tmp_path / "m.onnx", external_data=True)
    for each in (model, onnxpass.load(tmp_path / "m.onnx")):
        found = [value.const_value.numpy() for value in each.graph.initializers.values()]
        np.testing.assert_array_equal(found, expected)


def test_a_lazy_weight_of_another_shape_is_refused(tmp_path):
    Pipeline(with_lazy_weight(np.sum))(model := layers("b = Gemm(a, w)", width=40))
    with pytest.raises(PassError, match="give it shape="):
        onnxpass.save(model, tmp_path / "m.onnx")


def test_a_finished_pipeline_keeps_no_rule_alive():
    alone, inside = with_lazy_weight(np.abs), with_lazy_weight(np.abs)
    pipeline = Pipeline(alone, onnxpass.passes.Optimize(rules=[inside]))
    assert str(Pipeline(text := str(pipeline))) == text
    pipeline(layers("b = Gemm(a, w)", width=40))
    references = [weakref.ref(alone), weakref.ref(inside)]
    del alone, inside, pipeline
    gc.collect()
    assert [reference() for reference in references] == [None, None]


def test_a_pinned_function_gets_no_new_input():
    model = layers("m = MatMul(a, w) s = Constant<value_float: float = @k>() b = Mul(m, s)")
    model.functions["local", "F", ""].metadata_props[PINNED] = "true"
    assert_unchanged(scale_the_weight, model)


@pytest.mark.parametrize("nested", [False, True])
def test_what_a_rule_can_ask_in_a_body(nested):
    answers = {}

    @rule("LeakyRelu")
    def ask(rewriter, node):
        product = rewriter.made_by(node.inputs[0], "Gemm", "MatMul")
        answers["fact"], answers["alphas"] = rewriter.fact(node.inputs[0]), rewriter.settings(node, "alpha")
        answers["weights"] = [tensor.numpy()[0, 0] for tensor in rewriter.constants(product.inputs[1])]
        rewriter.op("Abs", node.inputs[0])
        rewriter.constants(product.inputs[0])
        raise AssertionError("an activation is no constant")

    assert_unchanged(ask, layers("m = MatMul(a, w) b = LeakyRelu<alpha: float = @k>(m)", nested=nested))
    first = floats(4, 4)[0, 0]
    assert (answers["alphas"], answers["weights"]) == ([2, 3, 4], [first, first + 1, first])
    assert (answers["fact"].dtype, answers["fact"].shape[1]) == (ir.DataType.FLOAT, 4)


def test_constants_and_ops_with_several_outputs():
    @rule("LeakyRelu")
    def by_halves(rewriter, node):
        slope = rewriter.constant_per_call(np.float32(rewriter.settings(node, "alpha")))
        halves = rewriter.node("Split", node.inputs[0], rewriter.constant([2, 2]), axis=1, outputs=2).outputs
        joined = rewriter.op("Concat", *(rewriter.op("PRelu", half, slope) for half in halves), axis=1)
        return rewriter.replace(node, joined)

    model = applied(by_halves, layers("m = MatMul(a, w) b = LeakyRelu<alpha: float = @k>(m)"))
    assert (len(model.functions), ops(model)["PRelu"]) == (1, 2)


def test_a_rule_can_match_and_make_ops_of_other_domains():
    @rule("old.Swirl")
    def renew(rewriter, node):
        return rewriter.replace(node, rewriter.op("com.example.Swirl", *node.inputs, turns=2))

    model = Pipeline(renew)(parse_model(VECTOR("y = old.Swirl(x)"))).model
    assert [node.op_identifier() for node in model.graph] == [("com.example", "Swirl", "")]
    assert model.opset_imports["com.example"] == 1


def _forever(rewriter, node):
    return rewriter.replace(node, rewriter.op("Neg", *node.inputs))


def _crash(rewriter, node):
    rewriter.replace(node, rewriter.op("Abs", *node.inputs))
    raise KeyError("oops")


def _invalid(rewriter, node):
    return rewriter.replace(node, rewriter.op("Add", *node.inputs))


def _no_value(rewriter, node):
    return rewriter.replace(node, [])


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (_forever, "keeps rewriting"),
        (_crash, "KeyError: 'oops'"),
        (_invalid, "checker rejects"),
        (_no_value, "left 'a' in use"),
    ],
)
@pytest.mark.parametrize("in_optimize", [False, True])
def test_a_faulty_rule_fails_and_changes_nothing(function, message, in_optimize):
    model, faulty = parse_model(VECTOR("a = Neg(x) y = Sin(a)")), rule("Neg")(function)
    before = serialized(model)
    with pytest.raises(PassError, match=message):
        Pipeline(Optimize(rules=faulty) if in_optimize else faulty)(model)
    assert serialized(model) == before


def test_a_rule_that_edits_and_forgets_to_say_so_still_leaves_a_valid_model():
    @rule("Neg")
    def forgetful(rewriter, node):
        rewriter.replace(node, rewriter.op("Mul", node.inputs[0], rewriter.constant(-1.0)))

    model = applied(Optimize(rules=forgetful), parse_model(VECTOR("a = Neg(x) y = Sin(a)")))
    assert ops(model) == {"Mul": 1, "Sin": 1}


@pytest.mark.parametrize(
    "make", [lambda: rule(), lambda: rule("Neg", modules="MLP"), lambda: rule("relu"), lambda: rule(_forever)]
)
def test_a_rule_needs_ops_or_modules(make):
    with pytest.raises(InputError):
        make()


def test_rules_load_from_a_file_and_print_as_text(command, tmp_path):
    (tmp_path / "mine.py").write_text(
        "from onnxpass.rewrite import rule\n"
        "@rule('Pow')\n"
        "def by_mul(rewriter, node):\n"
        "    x, power = node.inputs\n"
        "    return all(rewriter.numbers(power) == 2) and rewriter.replace(node, rewriter.op('Mul', x, x))\n"
    )
    for text in ("by-mul", "optimize{rules=by-mul}"):
        outcome = command("run", RAW_LLAMA, "--load", "mine.py", "-p", text, "-o", "out.onnx")
        assert outcome.status == 0 and "by-mul x9" in outcome.out
    pipeline = Pipeline(double_negation, Optimize(rules=[double_negation, scale_the_weight]))
    assert Pipeline(str(pipeline)).passes == pipeline.passes
    outcome = command("run", LLAMA, "-p", "optimize{rules=unknown}")
    assert outcome.status == 2 and "is no rule" in outcome.err


SWIRLS = VECTOR(
    "a = my.Swirl(x) b = my.Swirl(x) dead = my.Swirl(a) s = Shape(a) c = Add(a, b) y = Reshape(c, s)"
)


@pytest.mark.parametrize(
    ("declaration", "expected"),
    [
        (None, {"Swirl": 3, "Shape": 1, "Add": 1, "Reshape": 1}),
        ({"pure": False}, {"Swirl": 3, "Shape": 1, "Add": 1, "Reshape": 1}),
        ({"versions": [2]}, {"Swirl": 3, "Shape": 1, "Add": 1, "Reshape": 1}),
        ({}, {"Swirl": 1, "Shape": 1, "Add": 1, "Reshape": 1}),
        ({"shape": lambda inputs, attributes: inputs[0]}, {"Swirl": 1, "Add": 1}),
        ({"shape": lambda inputs, attributes: [Fact(ir.DataType.FLOAT, (4,))]}, {"Swirl": 1, "Add": 1}),
    ],
)
def test_a_declared_op_is_merged_dropped_and_seen_through(declaration, expected):
    if declaration is not None:
        declare_op("my.Swirl", **declaration)
    assert ops(Optimize()(parse_model(SWIRLS)).model) == expected


def test_a_declared_shape_does_not_pass_for_the_elements():
    declare_op("my.Swirl", shape=lambda inputs, attributes: inputs[0])
    model = parse_model("g (float[4] x) => (int64[1] y) { s = Shape(x) t = my.Swirl(s) y = Neg(t) }")
    assert "Swirl" in {node.op_type for node in all_nodes(Optimize()(model).model)}


def test_a_standard_op_cannot_be_declared():
    with pytest.raises(InputError, match="op of your own"):
        declare_op("Relu")


@pytest.mark.parametrize("decorator", [rule("Neg"), rule(modules="Flip")])
def test_a_rule_gets_the_documented_methods_and_no_others(decorator):
    seen = []
    model = parse_model('g (float[2] x) => (float[2] y) { ["flip"] y = Neg(x) }', {"flip": "Flip"})
    onnxpass.Pipeline(decorator(lambda rewriter, _: seen.append(rewriter)))(model)
    (page,) = (ROOT / "docs").rglob("writing-passes.md")
    table = page.read_text(encoding="utf-8").partition("| Method |")[2].partition("\n\n")[0]
    assert type(seen[0]) is onnxpass.rewrite.Rewriter
    assert {name for name in dir(seen[0]) if name[0] != "_"} == set(re.findall(r"`(\w+)\(", table))
