import random

import numpy as np
import onnx_ir as ir
import pytest

import onnxpass
from onnxpass import InputError
from onnxpass.graph.walking import PINNED
from onnxpass.passes import InlineFunctions, Optimize, ToFunctions
from onnxpass.testing import assert_rewrites, parse_model
from tests.ops.drawing import ROUNDS
from tests.passes.optimizing import assert_same, floats, outlined, parse
from tests.support import (
    LLAMA,
    LLAMA_FEEDS,
    apply_exactly,
    function_named,
    results,
    with_functions,
)

INNER = "Inner <a: float = 0.5> (i) => (o) { o = LeakyRelu<alpha: float = @a>(i) }"
OUTER = "Outer <a> (j) => (k) { t = local.Inner<a: float = @a>(j) k = Elu<alpha: float = @a>(t) }"


def test_an_axis_name_of_a_body_does_not_tie_its_calls():
    model = parse(
        "(float[A] x, float[B] z) => (float y) { a = local.F(x) s = Add(z, a) y = local.F(s) }",
        """F (i) => (o) <float[N] t, float[N] u, float[N] v> {
            t = Sin(i) u = Cos(t) v = Exp(u) o = ReduceSum<keepdims=0>(v) }""",
    )
    apply_exactly(InlineFunctions(), model, {"x": floats(2), "z": floats(5)})


def test_a_type_or_size_that_is_true_of_one_call_is_not_declared_of_the_other():
    model = parse(
        "(float[2] x, float[3] z) => (float[2] y, float[3] v) "
        "{ y = local.F(x) d = Cast<to=11>(z) v = local.F(d) }",
        "F (a) => (b) <float[2] t, float[2] b> { t = Neg(a) b = Cast<to=1>(t) }",
    )
    apply_exactly(InlineFunctions(), model)


def test_what_holds_in_every_call_stays_declared():
    model = InlineFunctions()(ToFunctions("MLP")(onnxpass.load(LLAMA)).model).model
    shapes = [node.outputs[0].shape for node in model.graph if node.op_type == "Sigmoid"]
    assert shapes
    assert all(not shape.has_unknown_dim() and shape.is_dynamic() for shape in shapes)


@pytest.mark.parametrize("seed", range(10))
def test_calls_that_differ_in_their_symbols_get_only_true_declarations(seed):
    rng, names, calls = random.Random(seed), ["a", "b", "c"], []
    for index in range(8):
        calls.append(f"v{index} = local.{rng.choice('FG')}({rng.choice(names)}, {rng.choice(names)})")
        names.append(f"v{index}")
    model = parse(
        f"(float[A] a, float[B] b, float[C] c) => (float[?] v7) {{ {' '.join(calls)} }}",
        "F (i, j) => (o) <float[N] s, float[N] t> { s = Sin(i) t = Concat<axis=0>(s, j) o = Neg(t) }",
        "G (i, j) => (o) <float[N] s, float[N] t> { s = Sin(i) t = Cos(j) o = Neg(t) }",
    )
    InlineFunctions()(model)
    inner = [value for node in model.graph for value in node.outputs if value.shape and value.shape[0].value]
    model.graph.outputs.extend(inner)
    sizes = {"A": 2, "B": 5, "C": 11}
    found = results(model, {name.lower(): floats(size) for name, size in sizes.items()})[1:]
    assert [len(array) for array in found] == [value.shape[0].evaluate(sizes) for value in inner]


def test_an_inner_default_outlives_its_function():
    graph = "(float[4] x) => (float[4] y) { h = local.Outer(x) y = local.Outer<a=2.0>(h) }"
    model = parse(graph, INNER, OUTER)
    apply_exactly(InlineFunctions("Inner"), model, {"x": -abs(floats(4))})


def test_a_pinned_function_gets_no_new_attribute():
    model = parse("(float[4] x) => (float[4] y) { y = local.Outer(x) }", INNER, OUTER)
    function_named(model, "Outer").metadata_props[PINNED] = "true"
    with pytest.raises(InputError, match="set the attribute on every call"):
        InlineFunctions("Inner")(model)


def nested_functions(rng):
    """Four levels of calls. Each attribute is set, handed down or omitted, and may have a default."""

    def setting(name, can_refer):
        ways = [
            "",
            f"{name}={rng.choice([0.25, 2.0, 3.0])}",
            *[f"{name}: float = @{r}" for r in "ab" * 2 * can_refer],
        ]
        return rng.choice(ways)

    def call(op, names, can_refer=True):
        given = ", ".join(filter(None, (setting(name, can_refer) for name in names)))
        return f"{op}<{given}>" if given else op

    functions = []
    for level in range(4):
        formals = ", ".join(rng.choice([name, f"{name}: float = {level + 1.5}"]) for name in "ab")
        inner = [f"local.F{rng.randrange(level)}", "ab"] if level else ["Elu", ["alpha"]]
        nodes = f"t = {call(*inner)}(i) u = {call('LeakyRelu', ['alpha'])}(i) o = Add(t, u)"
        functions.append(f"F{level} <{formals}> (i) => (o) <float[N] t, float[7] u> {{ {nodes} }}")
    calls = [call(f"local.F{rng.choice([2, 3])}", "ab", can_refer=False) for _ in range(2)]
    graph = f"(float[A] x, float[B] z) => (float[A] y, float[B] v) {{ y = {calls[0]}(x) v = {calls[1]}(z) }}"
    return parse(graph, *functions)


@pytest.mark.parametrize("seed", range(40 * ROUNDS))
def test_any_of_the_nested_functions_can_be_inlined(seed):
    rng, feeds = random.Random(seed), {"x": -abs(floats(2)), "z": -abs(floats(5))}
    model = nested_functions(rng)
    expected = results(model, feeds)
    chosen = rng.sample(["F0", "F1", "F2", "F3"], rng.randint(1, 3))
    for step in (InlineFunctions(chosen), Optimize(), InlineFunctions()):
        model = ir.from_proto(ir.to_proto(step(model).model))
        assert_same(results(model, feeds), expected, 1e-6)


def names(model):
    return [function.name for function in model.functions.values()]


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


def test_a_body_written_for_another_opset_keeps_its_meaning_when_inlined():
    model = parse_model(
        """<ir_version: 10, opset_import: ["" : 21, "m" : 1]> g (float[2,2,2] x) => (float[2,2,2] y) {
            y = m.F(x) } <domain: "m", opset_import: ["" : 11]> F (a) => (b) { b = Softmax(a) }"""
    )
    InlineFunctions()(model)
    (y,) = results(model, {"x": np.zeros((2, 2, 2), np.float32)})
    np.testing.assert_array_equal(y, np.full((2, 2, 2), 0.25))  # The old op joins the last two axes.
