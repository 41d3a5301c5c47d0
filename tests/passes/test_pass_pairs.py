"""Every pair of passes, in both orders, on a real export."""

import functools
import itertools

import numpy as np
import pytest

import onnxpass
from onnxpass import OnnxPassError, Pipeline
from onnxpass.passes.catalog import CATALOG
from tests.support import LLAMA, LLAMA_FEEDS, RAW_LLAMA, results, serialized

ARGUMENTS = {
    "to-functions": "{[DecoderLayer,Attention]}",
    "convert-precision": "{float16}",
    "quantize": "{int8,block=16}",
    "convert-opset": "{23}",
    "add-outputs": "{layers.1}",
    "keep-outputs": "{*s}",
    "set-dims": "{batch=2}",
    "rename": "{logits=scores}",
    "target": "{tensorrt}",
    "as-plugin": "{MLP,namespace=test}",
    "replace-function": "{RMSNorm,with=RMSNormalization,attributes=[epsilon=1e-6]}",
}
# These name something that their first run removes, so a second one is refused.
ONCE_ONLY = {"set-dims", "rename"}
# What to-functions and as-plugin select by is gone after strip-metadata.
REFUSED = {("strip-metadata", "to-functions"), ("strip-metadata", "as-plugin")}
REFUSED |= {("strip-metadata", "add-outputs")}
# And inlining leaves no function to replace.
REFUSED |= {("inline-functions", "replace-function")}


@functools.cache
def starting_point(path):
    """With one function already, so that the passes over functions have something to do."""
    return Pipeline("to-functions{RMSNorm}")(onnxpass.load(path)).model, results(path, LLAMA_FEEDS)[0]


def step(name):
    return Pipeline(name + ARGUMENTS.get(name, ""))


# The raw export is three times the work, so it starts only with the passes that change it most.
# The optimizer stands for its own steps as the first of a pair.
STEPS = {"remove-dead-code", "remove-no-ops", "fuse-chains", "fuse-convolutions", "merge-duplicates"}
STARTS = [(LLAMA, name) for name in CATALOG if name not in STEPS] + [
    (RAW_LLAMA, name) for name in ("to-functions", "fold-constants", "optimize")
]


@pytest.mark.parametrize(("path", "first"), STARTS, ids=lambda item: getattr(item, "name", item))
def test_followed_by_every_other_pass(path, first):
    start, expected = starting_point(path)
    halfway = step(first)(start.clone()).model
    for second in itertools.filterfalse(first.__eq__, CATALOG):
        model = halfway.clone()
        if (first, second) in REFUSED:
            with pytest.raises(OnnxPassError):
                step(second)(model)
            continue
        step(second)(model)
        atol = 1e-4 + Pipeline(step(first), step(second)).declared_goal().loss.error * abs(expected).max()
        np.testing.assert_allclose(results(model, LLAMA_FEEDS)[0], expected, atol=atol, err_msg=second)
        if second not in ONCE_ONLY:
            once = serialized(model)
            assert not step(second)(model).modified, second
            assert serialized(model) == once, second
