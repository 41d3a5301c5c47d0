"""Shared by the tests: the fixtures, and the judges (onnxruntime and the ONNX checker)."""

import functools
import warnings
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
import pytest

from onnxpass.lazy import is_older
from onnxpass.testing import parse_model

ROOT = Path(__file__).parent.parent
LLAMA = ROOT / "fixtures" / "llama.onnx"
RAW_LLAMA = ROOT / "fixtures" / "llama.raw.onnx"
LLAMA_FEEDS = {"input_ids": np.arange(14).reshape(2, 7), "attention_mask": np.ones((2, 7), np.int64)}


def needs(module, release):
    """Marks a test that an older release cannot run or judge."""
    return pytest.mark.skipif(is_older(module, release), reason=f"needs {module} {release}")


def serialized(model):
    return ir.to_proto(model).SerializeToString()


def results(model, feeds=None):
    """The outputs in onnxruntime, of a model that passes the checker. Without feeds, seeded floats."""
    source = serialized(model) if isinstance(model, ir.Model) else str(model)
    onnx.checker.check_model(source, full_check=True)
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    session = onnxruntime.InferenceSession(source, options)
    if feeds is None:
        random = np.random.default_rng(0)
        shapes = {v.name: [d if isinstance(d, int) else 3 for d in v.shape] for v in session.get_inputs()}
        feeds = {name: random.normal(size=shape).astype(np.float32) for name, shape in shapes.items()}
    return session.run(None, feeds)


def apply_exactly(step, model, feeds=None):
    """Run a pass that must not change a bit of the results, and return its report."""
    before = results(model, feeds)
    report = step(model).report
    for old, new in zip(before, results(model, feeds), strict=True):
        np.testing.assert_array_equal(new, old, strict=True)
    return report


def op_types(graph):
    return [node.op_type for node in graph if node.op_type != "Constant"]


def function_named(model, name):
    (function,) = (function for function in model.functions.values() if function.name == name)
    return function


class OperatorCase(NamedTuple):
    model: onnx.ModelProto
    inputs: dict[str, onnx.TensorProto]
    outputs: list[np.ndarray]


def operator_cases():
    """ONNX's own test cases whose inputs and outputs are tensors. Each model is a copy to change at will."""
    for case in _collected_cases():
        model, (inputs, outputs) = (
            onnx.ModelProto.FromString(case.model.SerializeToString()),
            case.data_sets[0],
        )
        graph = model.graph
        if "_expanded" not in case.name and all(
            v.type.HasField("tensor_type") for v in (*graph.input, *graph.output)
        ):
            given = {
                v.name: onnx.numpy_helper.from_array(_array(x), v.name)
                for v, x in zip(graph.input, inputs, strict=True)
            }
            yield OperatorCase(model, given, list(map(_array, outputs)))


@functools.cache
def _collected_cases():
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings(action="ignore"):
        return collect_testcases(None)


def _array(value):
    return onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else np.asarray(value)


def with_functions(nodes, *functions, inputs="float[2] x", outputs="float[2] y"):
    header = '<domain: "m", opset_import: ["" : 21, "m" : 1]>'
    return parse_model(
        f"g ({inputs}) => ({outputs}) {{ {nodes} }}" + "".join(f"{header} {f}" for f in functions)
    )
