"""What `target` does to functions and products, for onnxruntime and OpenVINO."""

import sys

import numpy as np
import pytest

import onnxpass
from onnxpass.passes import Target
from tests.passes.optimizing import floats, outlined, parse
from tests.support import (
    LLAMA,
    LLAMA_FEEDS,
    results,
    serialized,
    with_functions,
)


def test_onnxruntime_gets_distinct_outputs_and_no_overloads():
    model = with_functions("y, z = m.F(x)", "F (a) => (a, a) { }", outputs="float[2] y, float[2] z")
    (function,) = model.functions.values()
    function.overload = model.graph[0].overload = "1"
    model.functions.clear()
    model.functions[function.identifier()] = function
    Target("onnxruntime")(model)
    assert list(model.functions) == [("m", "F", "")]
    assert [output.tolist() for output in results(model, {"x": np.float32([1, 2])})] == [[1, 2], [1, 2]]


def test_openvino_runs_the_result(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "openvino_telemetry", None)  # Or importing it phones home.
    openvino = pytest.importorskip("openvino")

    model = outlined("DecoderLayer,MLP")
    Target("openvino")(model)
    onnxpass.save(model, tmp_path / "model.onnx")
    compiled = openvino.Core().compile_model(
        tmp_path / "model.onnx", "CPU", {"INFERENCE_PRECISION_HINT": "f32"}
    )
    np.testing.assert_allclose(compiled(LLAMA_FEEDS)[0], results(LLAMA, LLAMA_FEEDS)[0], atol=1e-3)


@pytest.mark.parametrize("rows", ["N,8", "1,N,8", "N,3,8"])
def test_openvino_multiplies_rows_by_a_stack_of_weights(monkeypatch, rows):
    monkeypatch.setitem(sys.modules, "openvino_telemetry", None)
    core = pytest.importorskip("openvino").Core()
    model = parse(f"(float[{rows}] x) => (float[4,?,6] y) {{ y = MatMul(x, w) }}", w=floats(4, 8, 6))
    x = floats(*map(int, rows.replace("N", "1").split(",")))
    Target("openvino")(model)
    assert not Target("openvino")(model).modified
    compiled = core.compile_model(
        core.read_model(serialized(model)), "CPU", {"INFERENCE_PRECISION_HINT": "f32"}
    )
    np.testing.assert_allclose(compiled({"x": x})[0], x @ floats(4, 8, 6), atol=1e-5, strict=True)
