"""No pass changes what a random graph gives in onnxruntime, or makes it fail at a size at which it ran."""

import contextlib
import random

import numpy as np
import onnx
import onnx_ir as ir
import pytest

from onnxpass import passes
from tests.ops.drawing import REJECTED, ROUNDS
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


def with_settings_of_each_call(proto, chance):
    """Move integers of the body into attributes of its two calls, and change some in the second."""
    (function,), (first, second) = proto.functions, proto.graph.node
    # onnxruntime returns stale memory for a Concat along another axis than its guard checks.
    nodes = (node for node in function.node if node.op_type != "Concat")
    for attribute in (attribute for node in nodes for attribute in node.attribute):
        is_integers = (
            attribute.type in (attribute.INT, attribute.INTS) or attribute.t.data_type == attribute.t.INT64
        )
        if not is_integers or attribute.name in ("to", "num_outputs") or chance.random() < 0.6:
            continue
        function.attribute.append(name := f"setting{len(function.attribute)}")
        value = onnx.helper.get_attribute_value(attribute)
        other = _changed(value, chance) if chance.random() < 0.25 else value
        first.attribute.append(onnx.helper.make_attribute(name, value, attr_type=attribute.type))
        second.attribute.append(onnx.helper.make_attribute(name, other, attr_type=attribute.type))
        attribute.CopyFrom(onnx.helper.make_attribute_ref(attribute.name, attribute.type, ref_attr_name=name))
    return proto


def _changed(value, chance):
    if isinstance(value, onnx.TensorProto):
        array = onnx.numpy_helper.to_array(value)
        return onnx.numpy_helper.from_array(np.asarray(array + (abs(array) < 9)))
    return chance.sample(value, len(value)) if isinstance(value, list) else int(not value)


@pytest.mark.parametrize("seed", range(30 * ROUNDS))
@needs("onnxruntime", "1.32")
def test_results_stay_the_same_if_each_call_has_its_own_settings(seed):
    proto = with_settings_of_each_call(random_model(seed, 8, "function"), random.Random(seed))
    if not is_valid(proto) or not (expected := results_by_size(proto)):
        pytest.skip("onnxruntime runs this graph at no size, or the checker rejects it")
    runner = session(as_bytes(passes.Optimize()(ir.from_proto(proto)).model))
    for sizes, outputs in expected.items():
        assert_same(runner.run(None, feeds_for(sizes)), outputs, 1e-5)
