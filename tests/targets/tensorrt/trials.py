"""Trials in TensorRT's parser: does it make other layers when one attribute or input of a node changes?

`python -m tests.passes.target.trials` prints what it read, ignored and rejected, for each op.
"""

import collections
import functools
import json

import numpy as np
import onnx
from onnx import helper, numpy_helper

from onnxpass.ops.versions import default_of, schema_of
from onnxpass.opsets.schemas import formals
from onnxpass.targets.tensorrt.ops import SUPPORTED
from tests.support import operator_cases
from tests.targets.tensorrt.network import Network

READ, IGNORED, REJECTED = "read", "ignored", "rejected"
_REDUCTIONS = "L1 L2 LogSum LogSumExp Max Mean Min Prod Sum SumSquare".split()
_SCAN = "body = b (float[2] s, float[2] e) => (float[2] t, float[2] o) { t = Add(s, e) o = Neg(t) }"
_LOOP = "body = b (int64 i, bool c, float[2] s) => (bool d, float[2] t) { d = Identity(c) t = Add(s, s) }"
_OLD_MODE = 'coordinate_transformation_mode="tf_half_pixel_for_nn"'
# Each with its number of gates and of activations, and an attribute of its own.
_RECURRENT = [
    ("RNN", 1, 1, "layout=0"),
    ("GRU", 3, 2, "linear_before_reset=1"),
    ("LSTM", 4, 3, "input_forget=1"),
]

# What ONNX's own cases leave at its default, or set only in forms that TensorRT rejects. Each is an opset,
# the input, the constants and a node. A float constant without numbers is filled with some.
MORE_CASES = [
    (23, "float[1,2]", "float[1,2] s, float[1,2] b", "LayerNormalization<axis=-2, epsilon=0.5>(x, s, b)"),
    (23, "float16[1,2]", "float16[2] s", "LayerNormalization<stash_type=10>(x, s)"),
    (23, "float16[1,2]", "float16[2] s", "RMSNormalization<stash_type=10>(x, s)"),
    (23, "float16[1,2,2]", "float16[2] s", "GroupNormalization<num_groups=1, stash_type=10>(x, s, s)"),
    (23, "float[1,4,2]", "float[4] s", "GroupNormalization<num_groups=1>(x, s, s)"),
    (23, "float[2]", "float s", "QuantizeLinear(x, s)"),
    (23, "float[2]", "float s, uint8 z = {0}", "QuantizeLinear(x, s, z)"),
    (23, "int8[48,2]", "float[2,2] s", "DequantizeLinear<axis=0, block_size=32>(x, s)"),
    (23, "float[2]", "int64 n = {3}, bool go = {1}", f"Loop<{_LOOP}>(n, go, x)"),
    (23, "float[1,2,5,5]", "float[2,1,2,2] w, float[2] b", "Conv<group=2, dilations=[2,1]>(x, w, b)"),
    (23, "float[1,1,4,4]", "float[1,1,2,2] w", 'Conv<auto_pad="SAME_UPPER">(x, w)'),
    (23, "float[1,1,4,4]", "float[1,1,2,2] w", 'Conv<auto_pad="VALID">(x, w)'),
    (23, "float[1,1,3,3]", "float[1,2,2,2] w, float[2] b", "ConvTranspose(x, w, b)"),
    (23, "float[1,1,3,3]", "float[1,1,2,2] w", 'ConvTranspose<auto_pad="SAME_LOWER">(x, w)'),
    (23, "float16[1,2,4,16]", "", "Attention<scale=0.5, is_causal=1>(x, x, x)"),
    (23, "float[1,1,2]", "float[2] s", "QuantizeLinear<axis=2, output_dtype=3>(x, s)"),
    (23, "float[2]", "float s", "QuantizeLinear<output_dtype=17, saturate=0>(x, s)"),
    (23, "float[2]", "float s", "QuantizeLinear<output_dtype=3, precision=10>(x, s)"),
    (23, "float[4,2]", "float[2,2] s", "QuantizeLinear<axis=0, output_dtype=22, block_size=2>(x, s)"),
    (23, "int8[1,1,2]", "float[2] s", "DequantizeLinear<axis=2>(x, s)"),
    (23, "int8[2]", "float s", "DequantizeLinear<output_dtype=10>(x, s)"),
    (23, "int8[4,2]", "float[2,2] s", "DequantizeLinear<axis=0, block_size=2>(x, s)"),
    (23, "int8[3,2]", "float[2,2] s", "DequantizeLinear<axis=0, block_size=2>(x, s)"),
    *((23, "", "", f"Constant<value_{v}>()") for v in ("float=0.5", "floats=[0.5]", "int=2", "ints=[2]")),
    (23, "", "", 'Constant<value_string="a">()'),
    (23, "", "", 'Constant<value_strings=["a"]>()'),
    (7, "float[1,2,2]", "float[2,2] s", "BatchNormalization<spatial=0>(x, s, s, s, s)"),
    (9, "float[2]", "", "Clip<min=0.5, max=2.0>(x)"),
    (23, "float[1,1,5,5]", "", "LpPool<kernel_shape=[2,2], strides=[2,2], p=1, ceil_mode=1>(x)"),
    (23, "float[1,1,5,5]", "", "LpPool<kernel_shape=[3,3], pads=[1,1,1,1]>(x)"),
    (23, "float[1,1,5,5]", "", 'LpPool<kernel_shape=[2,2], auto_pad="SAME_LOWER">(x)'),
    (9, "float[2]", "", "Pad<pads=[1,1], value=2.0>(x)"),
    *((11, "float[2,2]", "", f"Reduce{kind}<axes=[1]>(x)") for kind in _REDUCTIONS),
    *((18, "float[2,2]", "", f"Reduce{kind}<noop_with_empty_axes=1>(x)") for kind in _REDUCTIONS),
    (23, "float[1,16,1]", "int64 n = {4}, float[4] w", "STFT<onesided=0>(x, n, w)"),
    (23, "float[1,16,1]", "int64 n = {4}, float[4] w", "STFT<onesided=1>(x, n, w)"),
    (9, "float[4,4]", "", "Slice<starts=[1], ends=[3], axes=[1]>(x)"),
    (11, "float[3]", "", "Split<split=[1,2]>(x)"),
    (11, "float[1,1,2]", "", "Squeeze<axes=[1]>(x)"),
    (11, "float[2]", "", "Unsqueeze<axes=[1]>(x)"),
    (24, "float[2]", "", "Swish<alpha=2.0>(x)"),
    (24, "float[1,4,4,2]", "float[1,2,4,2] u, int64[1] i = {1}", "TensorScatter<axis=1>(x, u, i)"),
    (24, "float[1,4,4,2]", "float[1,4,2,2] u, int64[1] i = {1}", "TensorScatter<axis=2>(x, u, i)"),
    (9, "float[3,3]", "", "TopK<k=2, axis=0>(x)"),
    (7, "float[1,1,2,2]", "", 'Upsample<mode="linear", scales=[1.0,1.0,2.0,2.0]>(x)'),
    (16, "float[1,1,2,2]", "float[1,2,2,2] g", 'GridSample<mode="bicubic">(x, g)'),
    (11, "float[1,1,2,2]", "float[0] r, float[4] s = {1,1,2,2}", f"Resize<{_OLD_MODE}>(x, r, s)"),
]  # fmt: skip
for kind in ("Blackman", "Hamming", "Hann"):
    MORE_CASES.append((23, "", "int64 n = {4}", f"{kind}Window<output_datatype=10>(n)"))
for kind, numbers in (("Normal", "mean=1.0, scale=2.0"), ("Uniform", "low=1.0, high=2.0")):
    MORE_CASES.append((23, "", "", f"Random{kind}<shape=[2], dtype=10, {numbers}>()"))
    MORE_CASES.append((23, "float[2]", "", f"Random{kind}Like<dtype=10, {numbers}>(x)"))
for name in ("input_axes", "output_axes", "input_directions", "output_directions"):
    MORE_CASES.append(
        (21, "float[2,2]", "float[2] a", f"Scan<num_scan_inputs=1, scan_{name}=[1], {_SCAN}>(a, x)")
    )
for op, gates, count, own in _RECURRENT:
    numbers = [0.1, 0.3, 0.4][:count]
    curves = f"activations={json.dumps(['HardSigmoid'] * count)}, activation_alpha={numbers}"
    for more in ("clip=0.5", f"{curves}, activation_beta={numbers}", own):
        constants = f"float[1,{gates},1] w, int32[1] n = {{1}}, float[1,1,1] h"
        MORE_CASES.append((22, "float[2,1,1]", constants, f"{op}<hidden_size=1, {more}>(x, w, w, , n, h)"))


def parsed(opset, fed, constants, node):
    outputs = ["y", "z"][: 1 + node.startswith(("Scan", "Split", "TopK"))]
    stored, open_ = [], []
    for constant in filter(None, constants.split(", ")):
        (stored if "=" in constant else open_).append(constant)
    inputs = ", ".join([*filter(None, [fed and f"{fed} x"]), *open_])
    text = f"({inputs}) => ({', '.join(outputs)}) <{', '.join(stored)}> {{ {', '.join(outputs)} = {node} }}"
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : {opset}]> g {text}')
    for value in model.graph.input[bool(fed) :]:
        shape = [dim.dim_value for dim in value.type.tensor_type.shape.dim]
        numbers = np.arange(1, np.prod(shape) + 1).reshape(shape)
        dtype = helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type)
        model.graph.initializer.append(numpy_helper.from_array(numbers.astype(dtype), value.name))
    del model.graph.input[bool(fed) :]
    return onnx.shape_inference.infer_shapes(model)


@functools.cache
def one_node_models():
    """Each case with all operands but the first stored in the file, and what the parser says of it."""
    newest = onnx.defs.onnx_opset_version()
    models = [parsed(*case) for case in MORE_CASES if case[0] <= newest]
    for case in operator_cases():
        graph = case.model.graph
        if len(graph.node) == 1:
            graph.initializer.extend(case.inputs[value.name] for value in graph.input[1:])
            del graph.input[1:]
            models.append(case.model)
    return [(model, Network(model)) for model in models]


def copy_of(model):
    return onnx.ModelProto.FromString(model.SerializeToString())


def without(model, attribute):
    copy = copy_of(model)
    copy.graph.node[0].attribute.remove(attribute)
    return copy


def _with_default(model, attribute):
    copy, schema = (
        without(model, attribute),
        schema_of(model.graph.node[0].op_type, model.opset_import[0].version),
    )
    if (default := schema.attributes[attribute.name].default_value).type:
        copy.graph.node[0].attribute.append(default)
    return copy


def _with_other_numbers(model, name):
    copy = copy_of(model)
    for tensor in (tensor for tensor in copy.graph.initializer if tensor.name == name):
        array = numpy_helper.to_array(tensor)
        other = ~array if array.dtype == bool else (array + np.ones((), array.dtype)).astype(array.dtype)
        tensor.CopyFrom(numpy_helper.from_array(np.asarray(other), name))
    return copy


def _variants(model):
    """For each attribute that is not its default and each stored optional input, the model with another."""
    node, opset = model.graph.node[0], model.opset_import[0].version
    for attribute in node.attribute:
        value = helper.get_attribute_value(attribute)
        value = value.decode() if isinstance(value, bytes) else value
        if value != default_of(node.op_type, opset, attribute.name):
            yield attribute.name, value, functools.partial(_with_default, model, attribute)
    declared = formals(schema_of(node.op_type, opset).inputs, len(node.input))
    stored = {tensor.name for tensor in model.graph.initializer if np.prod(tensor.dims)}
    for formal, name in zip(declared, node.input, strict=True):
        if name in stored and formal.option.name == "Optional":
            yield f"#{formal.name}", None, functools.partial(_with_other_numbers, model, name)


@functools.cache
def verdicts():
    """By op and by attribute or `#input`: each verdict, with the strings that the attribute held then."""
    found = collections.defaultdict(lambda: collections.defaultdict(set))
    for model, network in one_node_models():
        op_type = model.graph.node[0].op_type
        for name, value, make in _variants(model) if op_type in SUPPORTED else ():
            verdict = REJECTED
            if not network.error:
                other = Network(make())
                verdict = READ if other.error or other.wiring() != network.wiring() else IGNORED
            found[op_type, name][verdict].update([value] if isinstance(value, str) else [])
    return found


if __name__ == "__main__":
    for (op_type, name), outcomes in sorted(verdicts().items()):
        print(op_type, name, {verdict: sorted(values) for verdict, values in outcomes.items()})
