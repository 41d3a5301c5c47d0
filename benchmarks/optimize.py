"""Optimize against its peers, folding a large model against copying it, and the latency of the result.

Run as `python -m benchmarks.optimize [--size SIZE] RAW.onnx...`. Each file is an export made with
`optimize=False`.
"""

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime as ort
import onnxscript.optimizer
import onnxslim

from benchmarks.common import Row, best_seconds, table
from benchmarks.large_model import ONNXPASS, measure, write_large_model
from onnxpass.passes import Optimize

LATENCY_RUNS = 200
DYNAMIC_SIZE = 4


def rows(raw_exports: Sequence[Path] = (), size: str | None = "2.5GiB") -> list[Row]:
    found = [row for path in raw_exports for row in optimizing_rows(path)]
    return found + (folding_rows(size) if size else [])


def optimizing_rows(path: Path) -> list[Row]:
    """Each tool starts from the model in memory, in the form that it works on."""
    task, results = f"Optimize {path.name}", {}

    def timed(tool: str, work: Callable, load: Callable, repeats: int) -> float:
        return best_seconds(lambda model: results.update({tool: work(model)}), lambda: load(path), repeats)

    seconds = {
        "onnxpass": timed("onnxpass", lambda model: Optimize()(model).model, ir.load, 3),
        "onnxscript": timed("onnxscript", onnxscript.optimizer.optimize, ir.load, 1),
        "onnxslim": timed("onnxslim", onnxslim.slim, onnx.load, 1),
    }
    protos = {
        tool: ir.to_proto(model) if isinstance(model, ir.Model) else model for tool, model in results.items()
    }
    latencies = median_latencies(protos)
    return [
        Row(
            task,
            tool,
            seconds[tool],
            remark=f"{seconds[tool] / seconds['onnxpass']:.1f}x; "
            f"{sum(node.op_type != 'Constant' for node in protos[tool].graph.node)} nodes; "
            f"{latencies[tool] * 1000:.2f} ms in onnxruntime",
        )
        for tool in seconds
    ]


def median_latencies(protos: dict[str, onnx.ModelProto]) -> dict[str, float]:
    """The models take turns, so that each meets the same noise."""
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    sessions = {
        tool: ort.InferenceSession(proto.SerializeToString(), options) for tool, proto in protos.items()
    }
    feeds = {value.name: _ones_for(value) for value in protos["onnxpass"].graph.input}
    times: dict[str, list[float]] = {tool: [] for tool in sessions}
    for _ in range(LATENCY_RUNS):
        for tool, session in sessions.items():
            start = time.perf_counter()
            session.run(None, feeds)
            times[tool].append(time.perf_counter() - start)
    return {tool: statistics.median(measured) for tool, measured in times.items()}


def _ones_for(value: onnx.ValueInfoProto) -> np.ndarray:
    tensor = value.type.tensor_type
    shape = [dim.dim_value or DYNAMIC_SIZE for dim in tensor.shape.dim]
    if "mask" in value.name and len(shape) == 2:  # It covers the cached tokens and the new ones.
        shape[1] *= 2
    return np.ones(shape, onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type))


def folding_rows(size: str) -> list[Row]:
    task = f"Fold the Transposes of a {size} model"
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        model = write_large_model(folder / "model.onnx", size)
        copying = measure(["cp", f"{model}.data", folder / "copy"])
        (folder / "copy").unlink()
        folding = measure([*ONNXPASS, "run", model, "--fold-constants", "-o", folder / "folded.onnx"])
        left = [
            node.op_type for node in onnx.load(folder / "folded.onnx", load_external_data=False).graph.node
        ]
    remark = f"{folding.seconds / copying.seconds:.1f}x; {left.count('Transpose')} Transposes left"
    return [Row(task, "cp + sync", *copying), Row(task, "onnxpass", *folding, remark)]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("raw_exports", nargs="*", type=Path)
    parser.add_argument("--size", default="2.5GiB", help="of the generated model; empty to leave it out")
    arguments = parser.parse_args()
    print(table(rows(arguments.raw_exports, arguments.size)))
