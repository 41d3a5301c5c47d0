"""From a loaded Llama to a saved file: `export_pretrained` beside `torch.onnx.export(dynamo=True)`.

Both export the same graph: eager attention, a flat cache, and dynamic batch, sequence and past length.
The model is narrow, so the graph and not the weights takes the time. The size is that of the file without its
metadata and its weights.
"""

import argparse
import logging
import tempfile
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import onnx
import torch

import onnxpass
from benchmarks.architectures import build
from benchmarks.common import Row, table
from onnxpass.exporter.hf.capture.input_specs import TOTAL
from onnxpass.exporter.hf.capture.plans import plan_for
from onnxpass.exporter.hf.loading.source import load
from onnxpass.graph.walking import count_nodes


def with_onnxpass(model: Any, folder: Path) -> None:
    onnxpass.export_pretrained(model, folder, passes="to-functions{select=auto}")


@torch.no_grad()
def with_torch(model: Any, folder: Path) -> None:
    (part,) = plan_for(load(model)).parts

    class FlatCache(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = model

        def forward(self, tensors: list[torch.Tensor]) -> tuple[torch.Tensor, ...]:
            return tuple(part.call(dict(zip(part.example, tensors, strict=True))).values())

    dims = {
        name: torch.export.Dim(name) for spec in part.inputs for name in spec.axes.values() if name != TOTAL
    }
    shapes = [
        {i: dims.get(name, torch.export.Dim.DYNAMIC) for i, name in s.axes.items()} for s in part.inputs
    ]
    example = (list(part.example.values()),)
    torch.onnx.export(
        FlatCache().eval(),
        example,
        folder / "model.onnx",
        dynamic_shapes=(shapes,),
        dynamo=True,
        verbose=False,
    )


def graph_size(path: Path) -> str:
    model = onnxpass.load(path)
    onnxpass.passes.StripMetadata()(model)
    onnxpass.save(model, path)
    proto = onnx.load(path, load_external_data=False)
    del proto.graph.initializer[:]
    return f"{count_nodes(model):,} nodes, {proto.ByteSize() / 1024:,.0f} KiB"


def rows(layers: int = 32) -> list[Row]:
    tools: dict[str, Callable[[Any, Path], None]] = {
        "onnxpass": with_onnxpass,
        "torch.onnx.export": with_torch,
    }
    measured = []
    for tool, export in tools.items():
        with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
            export(_llama(1), Path(folder))  # The first export pays for imports.
        with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
            model = _llama(layers)
            start, cpu_start = time.perf_counter(), time.process_time()
            export(model, Path(folder))
            seconds, cpu = time.perf_counter() - start, time.process_time() - cpu_start
            remark = f"{graph_size(Path(folder, 'model.onnx'))}, {cpu:.0f} s of CPU"
        measured.append(Row(f"export a {layers}-layer Llama", tool, seconds, remark=remark))
    return measured


def _llama(layers: int) -> Any:
    return build("llama", num_hidden_layers=layers, attn_implementation="eager")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=32)
    logging.disable(logging.WARNING)
    print(table(rows(parser.parse_args().layers)))
