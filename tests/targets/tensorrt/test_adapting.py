"""`--target tensorrt`, judged by TensorRT's parser and builder, and by onnxruntime."""

import contextlib
from pathlib import Path

import numpy as np
import onnx_ir as ir
import pytest
from onnx.reference import ReferenceEvaluator

import onnxpass
from onnxpass import PassError
from onnxpass.graph.walking import PINNED
from onnxpass.passes import AsPlugin, Target, ToFunctions
from onnxpass.testing import parse_model
from tests.passes.optimizing import assert_same, floats, parse
from tests.support import (
    LLAMA_FEEDS,
    RAW_LLAMA,
    apply_exactly,
    function_named,
    needs,
    results,
    serialized,
    with_functions,
)
from tests.targets.tensorrt.interpreter import interpret
from tests.targets.tensorrt.network import Network, assert_read_as_inlined, trt

LEAK = "Leak <s> (a) => (b) { b = LeakyRelu<alpha: float = @s>(a) }"
IMAGES = {"inputs": "float[1,1,8,8] x", "outputs": "float[A,B,C,D] y"}


def adapted(model, feeds=None):
    report = apply_exactly(Target("tensorrt"), model, feeds)
    assert not report.warnings
    assert_read_as_inlined(model, feeds)
    assert not Target("tensorrt")(model).modified
    return sorted(function.name for function in model.functions.values())


def pools(*strides):
    names = ["x", *(f"t{index}" for index in range(len(strides) - 1)), "y"]
    pairs = zip(strides, names, names[1:], strict=False)
    steps = (
        f'["blocks.{i}"] {new} = MaxPool<kernel_shape=[2,2], strides=[{s},{s}]>({old})'
        for i, (s, old, new) in enumerate(pairs)
    )
    return parse_model(
        f"g (float[1,1,16,16] x) => (float[A,B,C,D] y) {{ {' '.join(steps)} }}", {"blocks.*": "Block"}
    )


def test_a_body_is_split_by_the_values_that_would_be_misread():
    model = pools(1, 2, 1, 2)
    (warning,) = ToFunctions("Block")(model).report.warnings
    assert "misread MaxPool's strides" in warning
    with pytest.raises(AssertionError):
        assert_read_as_inlined(model)
    assert adapted(model) == ["Block", "Block_1"]
    assert [node.op_type for node in model.graph] == ["Block", "Block_1"] * 2


def test_a_reference_that_is_resolved_stays():
    model = with_functions("a = m.Leak<s=0.5>(x) y = m.Leak<s=0.25>(a)", LEAK)
    assert adapted(model) == ["Leak"]


def test_a_pinned_function_is_split_too_and_keeps_its_signature():
    model = pools(1, 2)
    ToFunctions("Block")(model)
    function_named(model, "Block").metadata_props[PINNED] = "true"
    assert adapted(model) == ["Block", "Block_1"]
    assert all(len(node.attributes) == 1 for node in model.graph)


def test_a_plugins_body_that_would_be_misread_is_refused():
    model = pools(1, 2)
    AsPlugin("Block")(model)
    with pytest.raises(PassError, match=r"keep_body=false.*allow_misreading=true"):
        Target("tensorrt")(model)
    (warning,) = Target("tensorrt", allow_misreading=True)(model).report.warnings
    assert "misread MaxPool's strides" in warning
    assert len(model.functions) == 1


@pytest.mark.parametrize("declaration", ["<s>", "<s: float = 0.5>"])
def test_an_attribute_that_a_call_leaves_unset(declaration):
    model = with_functions("a = m.Leak(x) y = m.Leak<s=0.25>(a)", LEAK.replace("<s>", declaration))
    assert adapted(model) == ["Leak", "Leak_1"]


def test_a_reference_inside_a_branch():
    branches = (
        "then_branch = t () => (float[2] p) { p = LeakyRelu<alpha: float = @s>(a) }, "
        "else_branch = e () => (float[2] q) { q = Neg(a) }"
    )
    model = with_functions(
        "a = m.F<s=0.5>(x, c) y = m.F<s=0.25>(a, c)",
        f"F <s> (a, k) => (b) {{ b = If(k) <{branches}> }}",
        inputs="float[2] x, bool c",
    )
    assert adapted(model, {"x": np.float32([-1, 2]), "c": np.array(True)}) == ["F", "F_1"]


@pytest.mark.parametrize("is_pinned", [False, True])
def test_a_reference_that_is_handed_down(is_pinned):
    model = with_functions(
        "a = m.Attention<slope=0.5>(x) y = m.Attention<slope=0.25>(a)",
        "Attention <slope> (x) => (b) { b = m.Leak<s: float = @slope>(x) }",
        LEAK,
    )
    if is_pinned:
        function_named(model, "Leak").metadata_props[PINNED] = "true"
    further = ["AttentionFunction_1", "Leak"] if is_pinned else []
    assert adapted(model) == ["AttentionFunction", *further]


@pytest.mark.parametrize("call", ["y, z = m.F(x, low)", 'y, z = m.F(x, "", low)'])
def test_omitted_inputs_are_filled(call):
    model = with_functions(
        f"low = Constant<value_float=0.1>() {call}",
        "F (a, b, c) => (o, n) { o = m.Cut(a, b, c) n = Neg(a) }",
        "Cut (a, b, c) => (o) { o = Clip(a, b, c) }",
    )
    assert Network(model).error
    assert adapted(model) == ["Cut", "F"]


def test_omitted_outputs_are_named():
    model = with_functions("y = m.F(x)", "F (a) => (o, n) { o = Sin(a) n = Neg(a) }")
    assert Network(model).error
    Target("tensorrt")(model)
    assert_read_as_inlined(model)


def test_axes_that_are_computed_from_an_attribute():
    model = with_functions(
        "a = m.F<at=2>(x) y = m.F<at=3>(a)",
        "F <at> (a) => (b) { n = Constant<value_int: int = @at>() s = Constant<value_ints=[1]>() "
        "axes = Reshape(n, s) b = ReduceSum(a, axes) }",
        **IMAGES,
    )
    assert adapted(model) == ["F", "F_1"]


def test_sequences_of_unknown_length_and_stacks():
    model = parse_model(
        """g (float[N,2] x) => (float[A,B,C] y) <int64 two = {2}, int64 first = {0}, int64 second = {1}> {
            s = SplitToSequence(x, two) a = SequenceAt(s, first) b = SequenceAt(s, second)
            both = SequenceConstruct(b, a) y = ConcatFromSequence<axis=-1, new_axis=1>(both) }"""
    )
    adapted(model, {"x": np.arange(10, dtype=np.float32).reshape(5, 2)})


def test_a_raw_export_builds():
    model = onnxpass.load(RAW_LLAMA)
    ToFunctions("auto")(model)
    assert Network(model).error
    assert adapted(model, LLAMA_FEEDS) == ["LlamaDecoderLayer"]


def test_what_tensorrt_rejects_aloud_is_a_warning():
    kernel, unique = Target("tensorrt")(with_functions("b = vendor.Kernel(x) y = Unique(b)")).report.warnings
    assert "plugin named Kernel" in kernel
    assert "rejects Unique" in unique


@pytest.mark.parametrize(
    ("nodes", "reason"),
    [
        ("y = m.Relu(x)", "name of a standard op"),
        ("y = vendor.Softmax(x)", "its own Softmax in place of vendor.Softmax"),
        ("y = vendor.Kernel<seed=8589934592>(x)", "field seed is cut to 32 bits"),
        ("a = m.Leak(x) y = m.Leak<s=0.25>(a)", "ignores its default"),
    ],
)
def test_a_call_that_would_be_misread_is_refused_and_nothing_changes(nodes, reason):
    leak = LEAK.replace("<s>", "<s: float = 0.5, plugin_namespace>")
    model = with_functions(nodes, "Relu (a) => (b) { b = Sin(a) }", leak)
    for function in model.functions.values():
        function.metadata_props[PINNED] = "true"
    before = serialized(model)
    with pytest.raises(PassError, match=reason):
        Target("tensorrt")(model)
    assert serialized(model) == before


def test_a_resolved_attribute_is_judged_in_each_call():
    pool = "Pool <up> (a) => (b) { b = MaxPool<kernel_shape=[1,1], strides=[2,2], ceil_mode: int = @up>(a) }"
    assert adapted(with_functions("a = m.Pool<up=0>(x) y = m.Pool<up=0>(a)", pool, **IMAGES)) == ["Pool"]
    with pytest.raises(PassError, match="MaxPool whose last window"):
        Target("tensorrt")(with_functions("a = m.Pool<up=0>(x) y = m.Pool<up=1>(a)", pool, **IMAGES))


@pytest.mark.parametrize(("op_type", "gates"), [("RNN", 1), ("GRU", 3), ("LSTM", 4)])
def test_a_recurrent_op_with_the_batch_first_gets_the_time_first(op_type, gates):
    text = f"""(float[2,3,4] x, float[2,1,5] h) => (float[2,3,1,5] y, float[2,1,5] last) {{
        y, last = {op_type}<hidden_size=5, layout=1>(x, w, r, , , h) }}"""
    model = parse(text, w=floats(1, 5 * gates, 4), r=floats(1, 5 * gates, 5))
    feeds = {"x": floats(2, 3, 4), "h": floats(2, 1, 5)}
    expected = ReferenceEvaluator(ir.to_proto(model)).run(None, feeds)  # onnxruntime lacks this layout.
    assert not Target("tensorrt")(model).report.warnings
    assert_same(results(model, feeds), expected, 1e-5)
    assert_same(interpret(Network(model), feeds), expected, 1e-5)


@needs("onnx", "1.24")
def test_an_attention_with_a_window_is_spelled_out_in_a_shared_body():
    body = "Local (a) => (b) { b = Attention<is_causal=1, left_window_size=1>(a, a, a) }"
    text = "(float16[1,2,4,16] x) => (float16[1,2,4,16] y) { h = local.Local(x) y = local.Local(h) }"
    model, feeds = parse(text, body, opset=25), {"x": floats(1, 2, 4, 16, dtype=np.float16)}
    expected = results(model, feeds)
    assert not Target("tensorrt")(model).report.warnings
    assert_same(interpret(network := Network(model), feeds), expected, 0.01)
    assert network.builds()


class Creator(trt.IPluginCreatorV3One):
    """Records the fields that it gets. It makes no plugin, so the parser stops at the first call."""

    def __init__(self):
        super().__init__()
        self.name, self.plugin_namespace, self.plugin_version = "Core", "serve", "2"
        self.field_names = trt.PluginFieldCollection([trt.PluginField("s")])
        self.fields = []

    def create_plugin(self, name, fields, phase):
        self.fields += [None if f.type == trt.PluginFieldType.FLOAT16 else f.data.tolist() for f in fields]


@pytest.fixture
def creator():
    made, registry = Creator(), trt.get_plugin_registry()
    assert registry.register_creator(made, "serve")
    yield made
    registry.deregister_creator(made)


def fields_of_each_call(model, creator):
    for call in list(model.graph):
        alone = model.clone()
        others = [node for node in alone.graph if node.name != call.name]
        alone.graph.outputs[:] = next(node for node in alone.graph if node.name == call.name).outputs
        alone.graph.remove(others, safe=True)
        Network(alone)
    return creator.fields


def plugin_model(*values, **options):
    model = with_functions(
        "y = m.F(x) z = m.F(x)", "F <s> (a) => (b) { b = Sin(a) }", outputs="float[2] y, float[2] z"
    )
    for index, (call, value) in enumerate(zip(model.graph, values, strict=True)):
        call.name, call.attributes["s"] = f"call{index}", ir.convenience.convert_attribute("s", value)
    model.functions["m", "F", ""].metadata_props[PINNED] = "true"
    return model, AsPlugin("F=Core", **{"namespace": "serve", "version": "2"} | options)(model).report


@pytest.mark.parametrize("keep_body", [True, False])
def test_the_registry_finds_the_plugin_and_hands_it_each_calls_fields(creator, keep_body):
    model, report = plugin_model("a", "bc", keep_body=keep_body)
    assert not report.warnings
    assert fields_of_each_call(model, creator) == [list(b"a\0"), list(b"bc\0")]


@pytest.mark.parametrize("options", [{"namespace": "other"}, {"version": "1"}])
def test_the_plugin_is_not_found_under_another_namespace_or_version(creator, options):
    model, _ = plugin_model(1, 2, keep_body=False, **options)
    assert "Plugin not found" in Network(model).error
    assert not creator.fields


@pytest.mark.parametrize(
    "value",
    [
        7,
        2**40 + 1,
        [1, 2],
        [1, -(2**33)],
        0.5,
        *(np.array([1, 0], t) for t in ("f4", "i1", "i4", "i8", "?")),
        np.float64([0.1]),
    ],
    ids=repr,
)
def test_a_field_that_does_not_arrive_whole_is_refused(creator, value):
    attribute = ir.tensor(value) if isinstance(value, np.ndarray) else value
    model, report = plugin_model(attribute, attribute, keep_body=False, allow_misreading=True)
    is_whole = fields_of_each_call(model, creator) == [np.ravel(value).tolist()] * 2
    assert bool(report.warnings) != is_whole
    with contextlib.nullcontext() if is_whole else pytest.raises(PassError, match="allow_misreading=true"):
        plugin_model(attribute, attribute)


def test_a_plugin_may_have_the_name_only_of_an_op_that_tensorrt_lacks():
    model = with_functions("y = m.F(x)", "F (a) => (b) { b = Sin(a) }")
    with pytest.raises(PassError, match="its own Attention"):
        AsPlugin("F=Attention")(model)
    assert AsPlugin("F=Unique")(model).report.plugins


@pytest.mark.parametrize(
    ("ports", "node", "reason"),
    [
        ("(float[2] x) => (uint8[2] y)", "QuantizeLinear(x, one)", "to uint8"),
        ("(float[2] x) => (uint8[2] y)", "QuantizeLinear(x, one, zero)", "to uint8"),
        (
            "(int8[48,1] x) => (float[48,1] y)",
            "DequantizeLinear<axis=0, block_size=32>(x, two)",
            "partial block",
        ),
        (
            "(float[1,1,N] x) => (float[1,1,M] y)",
            "MaxPool<kernel_shape=[1], strides=[2], ceil_mode=1>(x)",
            "last window",
        ),
        ("(float[1,1,2] x) => (float[1,1,1] y)", "GlobalLpPool<p=1>(x)", "odd p"),
        ("(float[2] x) => (float[2] y)", "Relu<unheard_of=1>(x)", "with unheard_of=1"),
    ],
)
def test_a_node_that_would_be_misread_is_refused(command, ports, node, reason):
    constants = {"one": np.float32(1), "zero": np.uint8(0), "two": np.float32([[1], [2]])}
    onnxpass.save(parse(f"{ports} {{ y = {node} }}", **constants), "m.onnx")
    outcome = command("run", "m.onnx", "--target", "tensorrt", "-o", "out.onnx")
    assert (outcome.status, outcome.err.count("\n"), Path("out.onnx").exists()) == (1, 1, False)
    assert reason in outcome.err
    assert not command(
        "run", "m.onnx", "-p", "target{tensorrt,allow_misreading=true}", "-o", "out.onnx"
    ).status


def looping(limits, condition):
    body = f"""b (int64 i, bool c, float s) => (bool d, float t, float row) {{
        t = Add(s, s) row = Neg(s) d = {condition} }}"""
    graph = f"(float x) => (float[N] y) {{ go = Cast<to=9>(yes) z, y = Loop<body = {body}>({limits}, x) }}"
    return parse(graph, five=np.int64(5), yes=np.array(True), three=np.float32(3))


def test_a_loop_whose_rows_would_be_padded_is_refused():
    model = looping("five, yes", "Less(t, three)")
    assert results(model, {"x": np.array(1, np.float32)})[0].shape == (2,)
    assert Network(model).output_shapes() == [(5,)]
    with pytest.raises(PassError, match="may stop early"):
        Target("tensorrt")(model)


@pytest.mark.parametrize(
    ("limits", "condition", "is_rejected"),
    [
        ("five, yes", "Identity(c)", False),
        ("five, go", "Cast<to=9>(yes)", False),
        ("five, ", "Identity(yes)", False),
        ("five, ", "Identity(c)", True),
        (", yes", "Less(t, three)", True),
    ],
)
def test_a_loop_gets_a_warning_if_the_parser_rejects_it(limits, condition, is_rejected):
    model = looping(limits, condition)
    assert bool(Target("tensorrt")(model).report.warnings) == bool(Network(model).error) == is_rejected


@pytest.mark.parametrize("size", [3, 4, 15, 17])
def test_a_local_response_norm_gets_a_warning_if_the_parser_rejects_its_size(size):
    model = parse(f"(float[1,2,3,3] x) => (float[1,2,3,3] y) {{ y = LRN<size={size}>(x) }}")
    assert bool(Target("tensorrt")(model).report.warnings) == bool(Network(model).error)


@needs("onnx", "1.24")
def test_attention_with_a_mask_shorter_than_its_keys_is_decomposed():
    ports = "(float16[1,2,4,16] x, float16[4,3] m) => (float16[1,2,4,16] y)"
    model = parse(f"{ports} {{ y = Attention(x, x, x, m) }}", opset=24)
    feeds = {"x": floats(1, 2, 4, 16, dtype=np.float16), "m": floats(4, 3, dtype=np.float16)}
    expected = ReferenceEvaluator(ir.to_proto(model)).run(None, feeds)
    assert not Target("tensorrt")(model).report.warnings
    assert not Network(model).error
    assert_same(results(model, feeds), expected, 1e-2)
