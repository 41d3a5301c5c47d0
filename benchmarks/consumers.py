"""What TensorRT's parser and OpenVINO make of an export. The sweep and the tests ask them."""

import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from onnxpass.errors import one_line
from onnxpass.exporter.hf.capture.parts import ExportPlan
from onnxpass.exporter.hf.verification import ExportVerifier
from onnxpass.measure.settings import Settings

# The passes that the README's flags stand for, after `to-functions`.
TENSORRT = "fuse,convert-precision{float16},target{tensorrt}"
OPENVINO = "fuse,target{openvino}"


def rejection_by_tensorrt(path: Path) -> str:
    """Why the parser rejects the file, or nothing if it takes it."""
    import tensorrt_rtx as trt

    log = trt.Logger(trt.Logger.INTERNAL_ERROR)
    builder = trt.Builder(log)
    network = builder.create_network(0)
    parser = trt.OnnxParser(network, log)
    if parser.parse_from_file(str(path)):
        return ""
    error = parser.get_error(0)
    return f"{error.node_operator()}: {' '.join(error.desc().split())[-100:]}"


def import_openvino() -> Any:
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]  # Or the import reports home.
    import openvino

    return openvino


@torch.no_grad()
def error_in_openvino(plan: ExportPlan, paths: Mapping[str, Path]) -> float:
    """The largest relative distance from PyTorch, with the parts run together in float32 at two sizes.

    Raises:
        RuntimeError: OpenVINO cannot load or run a part.
    """
    core = import_openvino().Core()
    settings = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": 1, "KV_CACHE_PRECISION": "f32"}
    compiled = {name: core.compile_model(path, "CPU", settings) for name, path in paths.items()}

    def run(part: str, tensors: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        names = {name for port in compiled[part].inputs for name in port.names}
        results = compiled[part](
            {name: x.contiguous().numpy() for name, x in tensors.items() if name in names}
        )
        return {name: torch.from_numpy(array) for port, array in results.items() for name in port.names}

    errors = []
    for sample in ExportVerifier(Settings()).samples(plan):
        actual = plan.actual(run, sample, expected := plan.expected(sample))
        for name, old in expected.items():
            is_finite = old.isfinite()
            old, new = old[is_finite].double(), actual[name][is_finite].double()
            errors.append(((new - old).norm() / old.norm().clamp(min=1e-30)).nan_to_num(1.0).item())
    return max(errors)


def last_words(error: BaseException) -> str:
    """OpenVINO's errors start with the places in its source that they passed."""
    return one_line(error, 10_000)[-100:]
