"""Shared by the tests of quantizing with data."""

import numpy as np
import onnx
import onnxruntime

from onnxpass import Pipeline, passes
from tests.passes.lossy import build, floats
from tests.support import serialized


def correlated(count, rows=48, width=64, seed=0):
    """Rows close to a subspace, as real activations are."""
    basis = floats(8, width, scale=0.35, seed=99)
    draws = range(seed, seed + count)
    return [floats(rows, 8, seed=n) @ basis + floats(rows, width, scale=0.05, seed=n) for n in draws]


def feeds_of(name, arrays):
    return [{name: array} for array in arrays]


def residual(block, count=3, signature="(float[N,64] h0) => (float[N,64] h{count})", **weights):
    """Blocks from `h{i}` to `h{j}`. A weight is a function of the block's number."""
    steps = (step.format(i=i, j=i + 1) for i in range(count) for step in block.split("; "))
    each = len(block.split("; "))
    body = " ".join(f'["blocks.{at // each}"] {step}' for at, step in enumerate(steps))
    arrays = {f"{name}{i}": make(i) for name, make in weights.items() for i in range(count)}
    return build(signature.format(count=count), body, **arrays)


def linear(scale=0.06):
    return lambda i: floats(64, 64, scale=scale, seed=i)


def served(model, samples, optimized=None):
    """The first outputs from onnxruntime's own kernels. `optimized` gets the graph that it ran."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 4
    if optimized:
        options.optimized_model_filepath = str(optimized)
    session = onnxruntime.InferenceSession(serialized(model), options)
    return np.concatenate([session.run(None, feeds)[0].ravel() for feeds in samples])


def kernels_of(model, tmp_path, samples):
    served(model, samples[:1], tmp_path / "optimized.onnx")
    return [node.op_type for node in onnx.load(tmp_path / "optimized.onnx").graph.node]


def error_after(model, unseen, *steps):
    """Run the passes, and return the relative error on these samples and the report of `quantize`."""
    before = served(model, unseen)
    runs = Pipeline(*steps)(model).report.steps
    onnx.checker.check_model(serialized(model))
    error = np.linalg.norm(served(model, unseen) - before) / np.linalg.norm(before)
    return error, next(run.report for run in runs if run.name == "quantize")


def static(data, **options):
    return passes.Quantize("int8", activations="int8", data=data, **options)
