"""Rewriting a large model with external data, beside `cp` and the usual libraries.

Run as `python -m benchmarks.storage [SIZE [FOLDER]]`. FOLDER needs room for twice the size.
"""

import os
import shutil
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from benchmarks.common import Row, table
from benchmarks.large_model import ONNXPASS, Cost, measure, write_large_model
from onnxpass.units import format_size, parse_size

_ONNX = """import onnx, sys
onnx.save(onnx.load(sys.argv[1]), sys.argv[2], save_as_external_data=True, location="m.onnx.data")"""
_ONNX_IR = """import onnx_ir, sys
onnx_ir.save(onnx_ir.load(sys.argv[1]), sys.argv[2], external_data="m.onnx.data")"""


def rows(size: int | str = "2.5GiB", folder: Path | None = None, repeats: int = 3) -> list[Row]:
    """The tools take turns, and each keeps its best time. Start-up is its time on a model of 32 KiB."""
    task = f"Rewrite {format_size(parse_size(size))} of external data"
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        large = write_large_model(Path(scratch, "large/m.onnx"), size)
        tiny = write_large_model(Path(scratch, "tiny/m.onnx"), 0, width=64)
        out = Path(scratch, "out/m.onnx")
        memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
        tools = [tool for tool in _commands(large, out) if tool != "onnx" or 3 * parse_size(size) < memory]
        costs: dict[tuple[str, Path], list[Cost]] = {(t, model): [] for t in tools for model in (large, tiny)}
        for _ in range(repeats):
            for (tool, model), measured in costs.items():
                measured.append(_measure_into(out.parent, _commands(model, out)[tool]))
    results = []
    for tool in tools:
        best, start_up = min(costs[tool, large]), min(costs[tool, tiny]).seconds
        ratio = max(0, best.seconds - start_up) / min(costs["cp", large]).seconds
        remark = "" if tool == "cp" else f"{ratio:.2f} times cp, without {start_up:.2f} s of start-up"
        results.append(Row(task, tool, best.seconds, best.peak_mib, remark))
    return results


def _commands(model: Path, out: Path) -> dict[str, Sequence[object]]:
    run = (*ONNXPASS, "run", model, "--to-functions", "Block")
    return {
        "cp": ("cp", model, f"{model}.data", out.parent),
        "onnxpass run --to-functions": (*run, "-o", out),
        "onnxpass run --to-functions --share-data": (
            *run,
            "-o",
            model.with_name("shared.onnx"),
            "--share-data",
        ),
        "onnx_ir": (sys.executable, "-c", _ONNX_IR, model, out),
        "onnx": (sys.executable, "-c", _ONNX, model, out),
    }


def _measure_into(folder: Path, command: Sequence[object]) -> Cost:
    folder.mkdir()
    try:
        return measure(command)
    finally:
        shutil.rmtree(folder)


if __name__ == "__main__":
    print(table(rows(*sys.argv[1:2], *map(Path, sys.argv[2:3]))))
