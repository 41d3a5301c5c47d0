"""Random graphs give the same results in onnxruntime before and after."""

import contextlib

import onnx
import onnx_ir as ir
import pytest

from onnxpass import passes
from tests.passes.optimizing import as_bytes, assert_same, session
from tests.passes.random_graphs import SIZES, feeds_for, random_model

PARTS = [
    passes.FoldConstants,
    passes.RemoveNoOps,
    passes.FuseChains,
    passes.MergeDuplicates,
    passes.InferShapes,
]


def results_by_size(proto):
    """The results at each size at which the graph runs."""
    runner, results = session(proto.SerializeToString()), {}
    for sizes in SIZES:
        with contextlib.suppress(Exception):
            results[sizes] = runner.run(None, feeds_for(sizes))
    return results


@pytest.mark.parametrize("seed", range(100))
def test_results_stay_the_same(seed):
    proto = random_model(seed)
    expected = results_by_size(proto)
    if not expected:
        pytest.skip("onnxruntime runs this graph at no size")
    for rewrite in (passes.Optimize(), PARTS[seed % len(PARTS)]()):
        result = as_bytes(rewrite(ir.from_proto(proto)).model)
        onnx.checker.check_model(result, full_check=True)
        runner = session(result)
        for sizes, outputs in expected.items():
            assert_same(runner.run(None, feeds_for(sizes)), outputs, 1e-5)
        assert as_bytes(rewrite(ir.from_proto(onnx.load_from_string(result))).model) == result
