"""The recurrent functions give transformers' numbers, and so do the kernels that `fuse` makes of them."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest
import torch
from transformers.models.kimi_linear.modeling_kimi_linear import recurrent_kimi_delta_attention

import onnxpass
from onnxpass.graph.walking import PINNED
from onnxpass.ops import recurrences
from tests.support import needs, results

FOR_ONNXRUNTIME = "fuse,target{onnxruntime}"
ROWS, TOKENS, KEY_HEADS, HEADS, KEY, VALUE = 2, 5, 2, 6, 4, 3


def parsed(text):
    imports = f'"" : 18, "{recurrences.DOMAIN}" : 1'
    return ir.from_proto(onnx.parser.parse_model(f"<ir_version: 10, opset_import: [{imports}]> g {text}"))


def op_types(model):
    return [node.op_type for node in model.graph if node.op_type != "Constant"]


def with_delta_rule(model):
    function = recurrences.function_for(recurrences.DELTA_RULE)
    function.metadata_props[PINNED] = "true"
    model.functions[function.identifier()] = function
    return model


def delta_rule(decay_size):
    """A model of one call, its inputs, and transformers' results."""
    torch.manual_seed(0)
    query, key = torch.randn(2, ROWS, TOKENS, KEY_HEADS, KEY) / 2
    value = torch.randn(ROWS, TOKENS, HEADS, VALUE)
    state = torch.randn(ROWS, HEADS, KEY, VALUE)
    decay = -torch.rand(ROWS, TOKENS, HEADS, decay_size)
    beta = torch.rand(ROWS, TOKENS, HEADS)
    repeated = [x.repeat_interleave(HEADS // KEY_HEADS, 2) for x in (query * KEY**0.5, key)]
    output, final = recurrent_kimi_delta_attention(*repeated, value, decay, beta, state, True)
    feeds = {"q": query, "k": key, "v": value, "s": state, "g": decay, "b": beta}
    feeds = {name: (x if name == "s" else x.flatten(2)).numpy() for name, x in feeds.items()}
    inputs = ", ".join(f"float{list(x.shape)} {name}" for name, x in feeds.items())
    model = parsed(
        f"({inputs}) => (float[?,?,?] y, float[?,?,?,?] final)"
        f"{{ y, final = {recurrences.DOMAIN}.{recurrences.DELTA_RULE} (q, k, v, s, g, b) }}"
    )
    return with_delta_rule(model), feeds, [output.flatten(2).numpy(), final.numpy()]


def assert_gives(model, feeds, expected):
    for actual, wanted in zip(results(model, feeds), expected, strict=True):
        np.testing.assert_allclose(actual, wanted, atol=1e-5)


@needs("onnxruntime", "1.32")
@pytest.mark.parametrize("decay_size", [1, KEY])
def test_the_body_and_the_kernel_both_give_transformers_numbers(decay_size):
    model, feeds, expected = delta_rule(decay_size)
    assert_gives(model, feeds, expected)
    onnxpass.Pipeline(FOR_ONNXRUNTIME)(model)
    assert op_types(model) == ["LinearAttention"]
    assert not model.functions
    assert_gives(model, feeds, expected)


@pytest.mark.parametrize("passes", ["fuse", "fuse,target{onnxruntime,version=1.29}"])
def test_a_target_without_the_kernel_keeps_the_function(passes):
    model, *_ = delta_rule(1)
    onnxpass.Pipeline(passes)(model)
    assert op_types(model) == [recurrences.DELTA_RULE]


@pytest.mark.parametrize("passes", ["quantize{int4}", "fuse,quantize{int4},target{onnxruntime}"])
def test_the_gates_are_not_quantized(passes):
    widths = {"q": KEY_HEADS * KEY, "k": KEY_HEADS * KEY, "v": HEADS * VALUE, "g": HEADS, "b": HEADS}
    products = " ".join(f"{name} = MatMul (x, {name}_weight)" for name in widths)
    model = with_delta_rule(
        parsed(
            f"(float[1,5,1024] x, float[1,{HEADS},{KEY},{VALUE}] s) => (float[?,?,?] y, float[?,?,?,?] final)"
            f"{{ {products} beta = Sigmoid (b)"
            f" y, final = {recurrences.DOMAIN}.{recurrences.DELTA_RULE} (q, k, v, s, g, beta) }}"
        )
    )
    random = np.random.default_rng(0)
    for node, width in zip(model.graph, widths.values(), strict=False):
        weight = ir.val(
            node.inputs[1].name, const_value=ir.tensor(random.standard_normal((1024, width), "f"))
        )
        model.graph.register_initializer(weight)
        node.replace_input_with(1, weight)
    onnxpass.Pipeline(passes)(model)
    assert {f"{name}_weight" for name in widths} & model.graph.initializers.keys() == {"g_weight", "b_weight"}


@pytest.mark.parametrize(("limit", "is_dropped"), [(20, True), (2, False)])
def test_the_guard_of_a_softplus_goes_only_where_it_changes_nothing(limit, is_dropped):
    model = parsed(
        f"(float[6] x) => (float[6] y) <float limit = {{{limit}}}>"
        "{ large = Greater (x, limit)  smooth = Softplus (x)  y = Where (large, x, smooth) }"
    )
    feeds = {"x": np.float32([-200, 0, 3, 21, 100, 3e38])}
    expected = results(model, feeds)
    onnxpass.Pipeline(FOR_ONNXRUNTIME)(model)
    assert (op_types(model) == ["Softplus"]) == is_dropped
    assert_gives(model, feeds, expected)


def convolution(attributes="group = 4", weight=(4, 1, 3), state=2, start=-2):
    model = parsed(
        f"(float[2,4,{state}] past, float[2,4,5] x, float{list(weight)} w, float[4] b)"
        " => (float[?,?,?] y, float[?,?,?] present)"
        f" <int64[1] start = {{{start}}}, int64[1] end = {{{2**63 - 1}}}, int64[1] axis = {{2}}>"
        "{ both = Concat <axis = 2> (past, x)  present = Slice (both, start, end, axis)"
        f" y = Conv <{attributes}> (both, w, b) }}"
    )
    random = np.random.default_rng(0)
    return model, {
        value.name: random.standard_normal(value.shape.numpy(), "f") for value in model.graph.inputs
    }


@needs("onnxruntime", "1.32")
@pytest.mark.parametrize(
    ("changes", "is_fused"),
    [
        ({}, True),
        ({"attributes": "group = 4, strides = [2]"}, False),
        ({"attributes": "group = 4, pads = [1, 0]"}, False),
        ({"attributes": "group = 4, dilations = [2]"}, False),
        ({"attributes": "group = 2", "weight": (4, 2, 3)}, False),
        ({"state": 3}, False),
        ({"start": -3}, False),
    ],
)
def test_only_a_depthwise_convolution_that_carries_its_reach_is_fused(changes, is_fused):
    model, feeds = convolution(**changes)
    expected = results(model, feeds)
    onnxpass.Pipeline(FOR_ONNXRUNTIME)(model)
    assert (op_types(model) == ["CausalConvWithState"]) == is_fused
    assert_gives(model, feeds, expected)
