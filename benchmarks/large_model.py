"""A generated model of any size with external data, and a way to measure a command that handles it.

Run as `python -m benchmarks.large_model OUT.onnx SIZE` to keep one.
"""

import os
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
from onnx import TensorProto, helper

from onnxpass.units import parse_size

ONNXPASS = (sys.executable, "-m", "onnxpass")

# A child's peak memory starts from its parent's, so the command is started from a small process.
_LAUNCHER = """
import os, resource, subprocess, sys, time
start = time.perf_counter()
status = subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL).returncode
os.sync()
used = resource.getrusage(resource.RUSAGE_CHILDREN)
peak = used.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
print(time.perf_counter() - start, peak, used.ru_utime + used.ru_stime, status)
"""


class Cost(NamedTuple):
    seconds: float
    peak_mib: float


class Usage(NamedTuple):
    seconds: float
    peak_mib: float
    cpu_seconds: float


def measure(command: Sequence[object]) -> Cost:
    return Cost(*usage_of(command)[:2])


def usage_of(command: Sequence[object]) -> Usage:
    """Run the command. Its time includes a `sync`, so that every tool pays for reaching the disk."""
    os.sync()
    launched = [sys.executable, "-c", _LAUNCHER, *map(str, command)]
    finished = subprocess.run(launched, capture_output=True, text=True, check=True)
    *figures, status = finished.stdout.split()
    if status != "0":
        raise RuntimeError(f"{command} ended with status {status}: {finished.stderr[-400:]}")
    return Usage(*map(float, figures))


def write_large_model(path: Path, size: int | str = "2.5GiB", width: int = 4096) -> Path:
    """Write a stack of `Block` modules, each `Tanh(x @ weight.T)`, with the weights in `path.data`.

    It looks like an unoptimized dynamo export: the nodes carry module scopes, and each square float32 weight
    (64 MiB at the default width) goes through a Transpose. Only one weight is in memory at a time.
    """
    weight = np.random.default_rng(0).standard_normal((width, width), np.float32) / np.float32(width**0.5)
    layers = max(2, round(parse_size(size) / weight.nbytes))
    location = path.name + ".data"
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.with_name(location).open("wb") as data:
        for layer in range(layers):
            weight[:, 0] = weight[:, 1] * np.float32(1 + layer / layers)  # No two weights are equal.
            weight.tofile(data)
    graph = helper.make_graph(
        [node for layer in range(layers) for node in _block(layer)],
        "stack",
        [helper.make_tensor_value_info("h0", TensorProto.FLOAT, ["batch", width])],
        [helper.make_tensor_value_info(f"h{layers}", TensorProto.FLOAT, ["batch", width])],
        [_reference(layer, weight, location) for layer in range(layers)],
    )
    model = helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 21)])
    path.write_bytes(model.SerializeToString())
    return path


def _block(layer: int) -> list[onnx.NodeProto]:
    block = [("", "stack.Stack"), (f"layers.{layer}", "stack.Block")]
    linear = [*block, (f"layers.{layer}.proj", "torch.nn.modules.linear.Linear")]
    steps = [
        ("Transpose", [f"layers.{layer}.proj.weight"], f"t{layer}", linear, {"perm": [1, 0]}),
        ("MatMul", [f"h{layer}", f"t{layer}"], f"p{layer}", linear, {}),
        ("Tanh", [f"p{layer}"], f"h{layer + 1}", block, {}),
    ]
    nodes = []
    for op_type, inputs, output, modules, attributes in steps:
        node = helper.make_node(op_type, inputs, [output], f"node_{output}", **attributes)
        paths, classes = zip(*modules, (output, f"aten.{op_type.lower()}.default"), strict=True)
        node.metadata_props.add(key="pkg.torch.onnx.name_scopes", value=repr(list(paths)))
        node.metadata_props.add(key="pkg.torch.onnx.class_hierarchy", value=repr(list(classes)))
        nodes.append(node)
    return nodes


def _reference(layer: int, weight: np.ndarray, location: str) -> TensorProto:
    tensor = TensorProto(name=f"layers.{layer}.proj.weight", data_type=TensorProto.FLOAT, dims=weight.shape)
    tensor.data_location = TensorProto.EXTERNAL
    for key, value in {
        "location": location,
        "offset": layer * weight.nbytes,
        "length": weight.nbytes,
    }.items():
        tensor.external_data.add(key=key, value=str(value))
    return tensor


if __name__ == "__main__":
    write_large_model(Path(sys.argv[1]), sys.argv[2])
