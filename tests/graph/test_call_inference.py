"""What differs between a function's calls hides no rank or size that they agree on."""

import numpy as np
import pytest

from onnxpass.passes import Fuse, InferShapes
from tests.passes.optimizing import floats, ops, parse, rewritten

STEPS = {
    "window": ("MaxPool<kernel_shape: ints = @k>(x)", "[1]", "[3]"),
    "padding mode": ("Conv<auto_pad: string = @k>(x, w)", '"VALID"', '"SAME_UPPER"'),
    "reduced axis": ("ReduceMax(x, c)", "[2]", "[-1]"),
    "pads": ("Pad(x, c)", "[0,0,1,0,0,0]", "[0,0,2,0,0,2]"),
}


@pytest.mark.parametrize("step", STEPS)
def test_a_setting_of_each_call_leaves_the_batch_and_the_channels_known(step):
    node, first, second = STEPS[step]
    constant = "c = Constant<value_ints: ints = @k>()" * node.endswith("c)")
    calls = f"h = local.F<k={first}>(x, w) g = local.F<k={second}>(h, w) y = Neg(g)"
    body = f"F <k> (x, w) => (y) {{ {constant} a = {node} y = Relu(a) }}"
    model = parse(f"(float[N,8,9] x) => (float[?,?,?] y) {{ {calls} }}", body, w=floats(8, 8, 3))
    rewritten(InferShapes(), model)
    (function,) = model.functions.values()
    for value in (model.graph[1].outputs[0], function[-2].outputs[0]):
        assert (len(value.shape), str(value.shape[0]), value.shape[1]) == (3, "N", 8)


def test_a_size_that_a_setting_decides_is_not_taken_from_one_call():
    body = "F <k> (x) => (y) { a = MaxPool<kernel_shape: ints = @k>(x) y = Shape(a) }"
    ports = "(float[1,2,5] x) => (int64[3] y, int64[3] z)"
    model = parse(f"{ports} {{ y = local.F<k=[1]>(x) z = local.F<k=[3]>(x) }}", body)
    rewritten(Fuse(), model)


def test_a_constant_of_two_ranks_does_not_keep_a_gelu_apart():
    body = """F (x, one) => (y) { root = Constant<value_float=1.4142135>() half = Constant<value_float=0.5>()
        d = Div(x, root) e = Erf(d) a = Add(e, one) m = Mul(x, a) y = Mul(m, half) }"""
    graph = "(float[N,4] x) => (float[N,4] y) { h = local.F(x, scalar) y = local.F(h, matrix) }"
    model = parse(graph, body, opset=14, scalar=np.array(1, np.float32), matrix=np.float32([[1]]))
    rewritten(Fuse(), model)
    assert ops(model) == {"F": 2, "Gelu": 1}
