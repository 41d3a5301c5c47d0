"""No pass changes what a random graph gives in onnxruntime, or makes it fail at a size at which it ran."""

import contextlib

import onnx
import onnx_ir as ir
import pytest

from onnxpass import passes
from tests.operators.drawing import REJECTED, ROUNDS
from tests.passes.optimizing import as_bytes, assert_same, session
from tests.passes.random_graphs import SIZES, feeds_for, random_model
from tests.support import needs

PARTS = [
    passes.FoldConstants,
    passes.FuseChains,
    passes.InferShapes,
    passes.InlineFunctions,
    passes.MergeDuplicates,
    passes.RemoveDeadCode,
    passes.RemoveNoOps,
]


def results_by_size(proto):
    """The results at each size at which the graph runs."""
    results = {}
    with contextlib.suppress(*REJECTED):
        runner = session(proto.SerializeToString())
        for sizes in SIZES:
            with contextlib.suppress(*REJECTED):
                results[sizes] = runner.run(None, feeds_for(sizes))
    return results


def is_valid(proto):
    try:
        onnx.checker.check_model(proto, full_check=True)
    except onnx.shape_inference.InferenceError:
        return False
    return True


@pytest.mark.parametrize("seed", range(100 * ROUNDS))
@needs("onnxruntime", "1.32")  # 1.23 crashes on some of these graphs before they are rewritten.
def test_results_stay_the_same(seed):
    proto = random_model(seed)
    expected = results_by_size(proto)
    if not expected or not is_valid(proto):
        pytest.skip("onnxruntime runs this graph at no size, or the checker rejects it")
    for rewrite in (passes.Optimize(), PARTS[seed % len(PARTS)]()):
        result = as_bytes(rewrite(ir.from_proto(proto)).model)
        onnx.checker.check_model(result, full_check=True)
        runner = session(result)
        for sizes, outputs in expected.items():
            assert_same(runner.run(None, feeds_for(sizes)), outputs, 1e-5)
        assert as_bytes(rewrite(ir.from_proto(onnx.load_from_string(result))).model) == result
