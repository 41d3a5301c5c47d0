"""The whole command, from start-up to the saved file, beside onnxslim's and beside the import of onnx-ir."""

import sys
import tempfile
from collections.abc import Iterable
from pathlib import Path

from benchmarks.common import Row
from benchmarks.large_model import ONNXPASS, measure


def rows(models: Iterable[Path], repeats: int = 2) -> list[Row]:
    path = max(models, key=lambda model: model.stat().st_size)
    with tempfile.TemporaryDirectory() as folder:
        out = Path(folder, "out.onnx")
        run = (*ONNXPASS, "run", path, "-o", out)
        commands = {
            "onnxpass run --optimize": (*run, "--optimize"),
            "onnxpass run --to-functions auto --optimize": (*run, "--to-functions", "auto", "--optimize"),
            "onnxslim": (sys.executable, "-m", "onnxslim", path, out),
            "only importing onnx_ir": (sys.executable, "-c", "import onnx_ir"),
        }
        return [
            Row(f"Whole command, {path.name}", tool, *min(measure(command) for _ in range(repeats)))
            for tool, command in commands.items()
        ]
