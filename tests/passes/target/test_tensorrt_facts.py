"""The tables of what TensorRT takes, held to its parser on ONNX's own operator cases."""

import collections

import onnx
import onnx_ir as ir
import pytest
from onnx import helper

from onnxpass.analysis.tensorrt.functions import RESOLVED
from onnxpass.analysis.tensorrt.ops import BY_PLUGIN, SUPPORTED
from onnxpass.passes import Target
from tests.support import operator_cases
from tests.tensorrt import Network

# For the attributes that ONNX's cases leave at their defaults, or set only in forms that TensorRT rejects.
MORE_CASES = [
    "(float[1,2] x) => (float[] y) <float[1,2] s = {1,2}> { y = LayerNormalization<axis=-2>(x, s) }",
    "(float[2,3] x) => (float[] y) <float[3] s = {1,2,3}> { y = LayerNormalization<epsilon=0.5>(x, s) }",
    "(float[1,2,3,3] x) => (float[] y) <float[2,1,1,1] w = {1,2}> { y = Conv<group=2>(x, w) }",
    "(float16[1,2,4,16] x) => (float16[] y) { y = Attention<scale=0.5, is_causal=1>(x, x, x) }",
    "(float[1,1,2] x) => (int8[] y) <float[2] s = {1,2}> { y = QuantizeLinear<axis=2,output_dtype=3>(x, s) }",
    "(int8[1,1,2] x) => (float[] y) <float[2] s = {1,2}> { y = DequantizeLinear<axis=2>(x, s) }",
    "() => (float[] y) { y = Constant<value_float=0.5>() }",
    "() => (float[] y) { y = Constant<value_floats=[0.5]>() }",
    "() => (int64[] y) { y = Constant<value_int=2>() }",
    "() => (int64[] y) { y = Constant<value_ints=[2]>() }",
]  # fmt: skip


@pytest.fixture(scope="module")
def one_node_models():
    """Each case with all operands but the first stored in the file, and what the parser says of it."""
    models = [onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : 23]> g {t}') for t in MORE_CASES]
    for case in operator_cases():
        graph = case.model.graph
        if len(graph.node) == 1:
            graph.initializer.extend(case.inputs[value.name] for value in graph.input[1:])
            del graph.input[1:]
            models.append(case.model)
    return [(model, Network(model)) for model in models]


def through_a_call(model, attribute):
    """The node in a function whose call sets the attribute."""
    wrapped = onnx.ModelProto.FromString(model.SerializeToString())
    node = wrapped.graph.node[0]
    inputs, outputs = ([name for name in names if name] for names in (node.input, node.output))
    inner = helper.make_node(
        node.op_type, *([n and f"in_{n}" for n in names] for names in (node.input, node.output))
    )
    reference = helper.make_attribute_ref(attribute.name, attribute.type, ref_attr_name=attribute.name)
    inner.attribute.extend(reference if a.name == attribute.name else a for a in node.attribute)
    formals = ([f"in_{name}" for name in names] for names in (inputs, outputs))
    wrapped.functions.append(
        helper.make_function("m", "F", *formals, [inner], model.opset_import, [attribute.name])
    )
    wrapped.opset_import.add(domain="m", version=1)
    node.CopyFrom(helper.make_node("F", inputs, outputs, domain="m"))
    node.attribute.append(attribute)
    return wrapped


def without(model, attribute):
    copy = onnx.ModelProto.FromString(model.SerializeToString())
    copy.graph.node[0].attribute.remove(attribute)
    return copy


def reads_alike(network, model):
    other = Network(model)
    return not other.error and other.layers() == network.layers()


def test_the_parser_resolves_each_reference_that_is_kept(one_node_models):
    """A reference that is not resolved reads as 0 or as the default, so the cases must have other values."""
    misread = {("Conv", "strides"), ("AveragePool", "count_include_pad")}
    seen = collections.defaultdict(set)
    for model, plain in one_node_models:
        node = model.graph.node[0]
        for attribute in () if plain.error else node.attribute:
            if (key := (node.op_type, attribute.name)) in RESOLVED | misread:
                seen[key].add("alike" if reads_alike(plain, through_a_call(model, attribute)) else "misread")
                seen[key].update(["not zero"] if helper.get_attribute_value(attribute) else [])
                seen[key].update([] if reads_alike(plain, without(model, attribute)) else ["not the default"])
    assert {key: seen[key] for key in RESOLVED if seen[key] != {"alike", "not zero", "not the default"}} == {}
    assert all("misread" in seen[key] for key in misread)


def test_the_supported_ops_are_the_parsers():
    parser = Network(onnx.ModelProto())
    assert {s.name for s in onnx.defs.get_all_schemas() if parser.supports(s.name)} == SUPPORTED | BY_PLUGIN


def test_what_the_parser_rejects_is_named(one_node_models):
    unnamed, slandered = [], []
    for model, parsed in one_node_models:
        op_type = model.graph.node[0].op_type
        is_named = any(op_type in line for line in Target("tensorrt")(ir.from_proto(model)).report.warnings)
        if parsed.error and not is_named:
            unnamed.append(op_type)
        elif is_named and not parsed.error and parsed.builds():
            slandered.append(model.graph.name)
    assert not slandered
    # Odd shapes and types of these, which no export has.
    assert set(unnamed) <= {"Attention", "Cast", "Celu", "Clip", "DequantizeLinear", "MatMul", "Range"}
    assert len(unnamed) < 0.05 * sum(bool(parsed.error) for _, parsed in one_node_models)
