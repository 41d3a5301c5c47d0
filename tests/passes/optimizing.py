"""What the optimizer's tests share: models from text, and onnxruntime as the judge."""

from collections import Counter

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime as ort

import onnxpass
from onnxpass.graph.walking import all_nodes
from onnxpass.passes import ToFunctions
from tests.support import LLAMA


def floats(*shape, dtype=np.float32):
    return np.random.default_rng(sum(shape)).normal(size=shape).astype(dtype)


def parse(graph, *functions, opset=21, ir_version=10, **weights):
    imports = f'opset_import: ["" : {opset}, "local" : 1]'
    bodies = "".join(f'<domain: "local", {imports}> {text}\n' for text in functions)
    proto = onnx.parser.parse_model(f"<ir_version: {ir_version}, {imports}> g {graph}\n{bodies}")
    proto.graph.initializer.extend(onnx.numpy_helper.from_array(a, name) for name, a in weights.items())
    return ir.from_proto(proto)


def as_bytes(model):
    return ir.to_proto(model).SerializeToString()


def ops(model):
    return Counter(node.op_type for node in all_nodes(model) if node.op_type != "Constant")


def session(serialized):
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    options.enable_mem_reuse = False  # It shares buffers between shapes whose names are equal.
    options.log_severity_level = 4
    return ort.InferenceSession(serialized, options)


def assert_same(got, expected, tolerance):
    for new, old in zip(got, expected, strict=True):
        np.testing.assert_allclose(new, old, rtol=tolerance, atol=tolerance, strict=True)


def rewritten(rewrite, model, *feeds, tolerance=1e-6):
    """Run the pass, and hold it to a valid model, the same results and nothing left for a second run."""
    before = session(as_bytes(model))
    report = rewrite(model).report
    onnx.checker.check_model(result := as_bytes(model), full_check=True)
    after = session(result)
    for feed in feeds or [_feed(before, size) for size in (1, 3)]:
        assert_same(after.run(None, feed), before.run(None, feed), tolerance)
    assert not rewrite(model).modified
    assert as_bytes(model) == result
    return report


def _feed(runner, size):
    shapes = {v.name: [dim if isinstance(dim, int) else size for dim in v.shape] for v in runner.get_inputs()}
    return {name: floats(*shape) for name, shape in shapes.items()}


def outlined(select, path=LLAMA):
    return ToFunctions(select)(onnxpass.load(path)).model


LITERALS = """<float one = {1}, float near = {1.000001}, float zero = {0}, float tiny = {1e-9},
    float[1,1,1,1] deep = {1}, int64 i1 = {1}, int64[1] a0 = {0}, int64[1] a1 = {1}, int64[1] a2 = {2},
    int64[1] m1 = {-1}, int64[1] end = {9223372036854775807}, int64[2] pair = {2, 3}>"""


def simplified(rewrite, nodes, rank=3):
    result = ",".join("?" * rank)
    model = parse(f"(float[N,M,6] x) => (float[{result}] y) {LITERALS} {{ {nodes} y = Tanh(r) }}")
    rewritten(rewrite, model, {"x": floats(2, 3, 6)}, {"x": floats(1, 1, 6)}, tolerance=0)
    return " ".join(sorted((ops(model) - Counter(["Tanh"])).elements()))


STATISTICS = {"s": floats(4) + 2, "o": floats(4), "m": -floats(4), "v": floats(4) ** 2 + 1}
