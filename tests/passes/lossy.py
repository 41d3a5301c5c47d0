"""Shared by the tests of `quantize` and `convert-precision`."""

import numpy as np
import onnx
import onnx.inliner
import onnx_ir as ir
from onnx.reference import ReferenceEvaluator

from onnxpass import Pipeline
from onnxpass.graph.walking import all_nodes
from onnxpass.graph.weights import stored_tensors
from onnxpass.testing import parse_model
from tests.support import results

CLASSES = {"blocks.*": "Block", "blocks.*.fc": "Linear"}


def floats(*shape, scale=1.0, seed=0):
    return (np.random.default_rng([seed, *shape]).normal(size=shape) * scale).astype(np.float32)


def build(signature, body, *functions, opset=21, **weights):
    """A weight is an array, or the shape of a random one. Functions are in the domain `m`."""
    imports = f'opset_import: ["" : {opset}, "m" : 1, "com.microsoft" : 1]'
    bodies = "".join(f'<domain: "m", {imports}> {function}' for function in functions)
    proto = ir.to_proto(
        parse_model(f"<ir_version: 10, {imports}> g {signature} {{ {body} }} {bodies}", CLASSES)
    )
    for seed, (name, given) in enumerate(weights.items()):
        array = floats(*given, scale=given[0] ** -0.5, seed=seed) if isinstance(given, tuple) else given
        proto.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(array), name))
    model = ir.from_proto(proto)
    for value in model.graph.initializers.values():
        value.const_value = ir.tensor(value.const_value.numpy().copy(), name=value.name)
    return model


def stack(*, gains=(1, 1, 1)):
    """Three blocks. The middle value of each is `gain` times as large as its input and its result."""
    body = " ".join(
        f'["blocks.{i}.fc"] a{i} = MatMul(h{i}, u{i}) ["blocks.{i}"] b{i} = Relu(a{i}) '
        f'["blocks.{i}"] h{i + 1} = MatMul(b{i}, d{i})'
        for i in range(3)
    )
    weights = {
        f"{side}{i}": floats(64, 64, scale=0.17 * gain**power, seed=2 * i + (power < 0))
        for i, gain in enumerate(gains)
        for side, power in (("u", 1), ("d", -1))
    }
    return build("(float[N,64] h0) => (float[N,64] h3)", body, **weights)


def in_reference(model, feeds):
    """ONNX's own evaluator, which computes float16 in float16."""
    onnx.checker.check_model(proto := ir.to_proto(model), full_check=True)
    with np.errstate(all="ignore"):
        return ReferenceEvaluator(onnx.inliner.inline_local_functions(proto)).run(None, feeds)


def apply_within(limit, text, model, feeds=None, *, judge=results):
    """Run the pipeline, hold each output's relative error to the limit, and return the passes' reports."""
    before = judge(model, feeds)
    steps = Pipeline(text)(model).report.steps
    for old, new in zip(before, judge(model, feeds), strict=True):
        assert (new.shape, new.dtype) == (old.shape, old.dtype)
        assert np.linalg.norm(new.astype(float) - old) <= limit * np.linalg.norm(old.astype(float))
    return {step.name: step.report for step in steps}


def types_of(model):
    return {value.name: tensor.dtype.name.lower() for value, tensor in stored_tensors(model)}


def ops_of(model):
    return [node.op_type for node in all_nodes(model) if node.op_type != "Constant"]
