"""What the tests of `fuse` share."""

import numpy as np
import onnx
import onnxruntime

from onnxpass import Pipeline
from tests.passes.optimizing import as_bytes, assert_same, session

LOWEST = np.finfo(np.float32).min


def feeds_for(runner, sizes, seed=0):
    """Seeded inputs. A boolean one is a mask whose first row is wholly hidden."""
    random, feeds = np.random.default_rng(seed), {}
    for value in runner.get_inputs():
        shape = [sizes.get(dim, dim) for dim in value.shape]
        if "bool" in value.type:
            feeds[value.name] = random.random(shape) < 0.7
            feeds[value.name].reshape(-1, shape[-1])[0] = False
        else:
            feeds[value.name] = random.normal(size=shape).astype(
                np.float16 if "16" in value.type else np.float32
            )
    return feeds


def fused(model, *trials, text="fuse", tolerance=2e-5):
    """Run the passes, hold the model to its old results in onnxruntime, and return the report of `fuse`."""
    before = session(as_bytes(model))
    steps = Pipeline(text)(model).report.steps
    onnx.checker.check_model(result := as_bytes(model), full_check=True)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    runners = session(result), onnxruntime.InferenceSession(result, options)  # It fuses too, by default.
    for sizes in trials or ({"B": 1, "S": 1, "T": 1, "P": 0}, {"B": 2, "S": 3, "T": 5, "P": 2}):
        feeds = feeds_for(before, sizes)
        for after in runners:
            assert_same(after.run(None, feeds), before.run(None, feeds), tolerance)
    return next(step.report for step in steps if step.name == "fuse")


def reasons(report):
    return " ".join(entry.reason for entry in report.skipped)
