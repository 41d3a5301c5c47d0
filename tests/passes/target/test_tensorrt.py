"""`--target tensorrt`, judged by TensorRT's parser and builder, and by onnxruntime."""

import numpy as np
import onnx_ir as ir
import pytest

import onnxpass
from onnxpass.analysis.graphs import PINNED
from onnxpass.passes import AsPlugin, Target, ToFunctions
from onnxpass.testing import parse_model
from tests.support import LLAMA_FEEDS, RAW_LLAMA, apply_exactly, function_named, with_functions
from tests.tensorrt import Network, assert_read_as_inlined, trt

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


def test_a_plugins_body_is_not_split_but_reported():
    model = pools(1, 2)
    AsPlugin("Block")(model)
    (warning,) = Target("tensorrt")(model).report.warnings
    assert "keep_body=false" in warning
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


def test_what_cannot_be_adapted_is_reported():
    model = with_functions(
        "a = m.Attention(x) b = vendor.Kernel(a) y = Unique(b)", "Attention (a) => (b) { b = Sin(a) }"
    )
    function_named(model, "Attention").metadata_props[PINNED] = "true"
    pinned, kernel, unique = Target("tensorrt")(model).report.warnings
    assert "standard op" in pinned
    assert "plugin named Kernel" in kernel
    assert "rejects Unique" in unique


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
def test_a_field_that_does_not_arrive_whole_is_warned_of(creator, value):
    attribute = ir.tensor(value) if isinstance(value, np.ndarray) else value
    model, report = plugin_model(attribute, attribute, keep_body=False)
    is_whole = fields_of_each_call(model, creator) == [np.ravel(value).tolist()] * 2
    assert bool(report.warnings) != is_whole
