"""The proof must accept what only moves nodes, and reject everything else."""

import numpy as np
import onnx_ir as ir
import pytest

from onnxpass.framework.prover import Numbering
from onnxpass.testing import parse_model

FLAT = """g (float[2] x) => (float[2] y) <float[2] v = {1, 2}, float[2] w = {3, 4}, float k = {2}> {
    r = RandomNormalLike(x) s = RandomNormalLike(x) a = Sub(x, v) b = LeakyRelu<alpha=0.5>(a)
    c = Mul(b, k) y = Sum(c, r, s, r, w) }"""
OUTLINED = """g (float[2] x) => (float[2] y) <float[2] v = {1, 2}, float[2] w = {3, 4}> {
    s = RandomNormalLike(x) r = RandomNormalLike(x) c = m.F<slope=0.5>(x, v) y = Sum(c, r, s, r, w) }
    <domain: "m", opset_import: ["" : 21]>
    F <slope> (p, q) => (out) { a = Sub(p, q) b = LeakyRelu<alpha: float = @slope>(a)
        k = Constant<value_float=2.0>() c = Mul(b, k) out = Identity(c) }"""


def difference(before, after):
    numbering = Numbering()
    models = (parse_model(model) if isinstance(model, str) else model for model in (before, after))
    return numbering.difference(*map(numbering.meaning, models))


def test_sees_through_calls_identities_constants_and_the_order_of_random_ops():
    assert difference(FLAT, OUTLINED) is None


@pytest.mark.parametrize(
    ("old", "new"),
    [
        pytest.param("Sub(p, q)", "Sub(q, p)", id="swapped operands"),
        pytest.param("slope=0.5", "slope=0.25", id="wrong attribute"),
        pytest.param("<slope=0.5>", "", id="attribute not passed"),
        pytest.param("(x, v)", "(x, w)", id="wrong weight"),
        pytest.param("value_float=2.0", "value_float=2.0000002", id="wrong literal"),
        pytest.param(
            "y = Sum(c, r, s, r, w)", "t = RandomNormalLike(x) y = Sum(c, r, s, t, w)", id="cloned random op"
        ),
        pytest.param("Sum(c, r, s, r, w)", "Sum(c, r, r, r, w)", id="merged random ops"),
        pytest.param("Sum(c, r, s, r, w)", "Sum(c, r, s, s, w)", id="rewired random ops"),
        pytest.param('["" : 21]', '["" : 6]', id="another opset's op"),
        pytest.param("(float[2] y)", "(float[N] y)", id="changed interface"),
    ],
)
def test_rejects(old, new):
    assert old in OUTLINED
    assert difference(FLAT, OUTLINED.replace(old, new)) is not None


def test_rejects_the_loss_of_a_dead_unknown_op():
    text = "g (float[2] x) => (float[2] y) {{ {} y = Neg(x) }}"
    assert "Log" in difference(text.format("unread = m.Log(x)"), text.format(""))


def test_rejects_a_name_that_would_link_other_values_in_the_file():
    clashing = parse_model(FLAT)
    clashing.graph[2].outputs[0].name = "r"
    assert "named 'r'" in difference(FLAT, clashing)


def test_rejects_a_wrong_capture():
    text = """g (bool c, float[2] x, float[2] z) => (float[2] y) {{ y = If(c) <
        then_branch = t () => (float[2] a) {{ a = Neg({}) }},
        else_branch = e () => (float[2] b) {{ b = Abs(x) }}> }}"""
    assert difference(text.format("x"), text.format("x")) is None
    assert difference(text.format("x"), text.format("z")) is not None


def test_reads_no_large_weight_and_tells_them_apart():
    def weight():
        return ir.LazyTensor(lambda: pytest.fail("read"), ir.DataType.FLOAT, ir.Shape([4096]))

    models = [
        parse_model("g (float[1] x) => (float[4096] y) <float[1] w = {0}> { y = Add(x, w) }")
        for _ in range(3)
    ]
    for model, tensor in zip(models, [shared := weight(), shared, weight()], strict=True):
        model.graph.initializers["w"].const_value = tensor
    assert difference(models[0], models[1]) is None
    assert difference(models[0], models[2]) is not None


def test_tells_equal_bytes_of_other_types_apart():
    models = [
        parse_model("g (float[1] x) => (float[1] y) <float[1] w = {0}> { y = CastLike(w, x) }")
        for _ in range(2)
    ]
    models[1].graph.initializers["w"].const_value = ir.tensor(np.zeros(1, np.int32))
    assert difference(*models) is not None
