"""Time to-functions, with its proof, beside onnx-ir's load and save of the same file.

python -m benchmarks.functions MODEL.onnx [MODEL.onnx ...]
"""

import sys
import tempfile
from collections.abc import Iterable
from pathlib import Path

import onnx_ir as ir
from onnx_ir.passes.common import InlinePass

import onnxpass
from benchmarks.common import Row, best_seconds, table
from onnxpass.passes import InlineFunctions, ToFunctions


def rows(models: Iterable[Path], select: str = "DecoderLayer") -> list[Row]:
    return [row for path in models for row in _rows_of(path, select)]


def _rows_of(path: Path, select: str) -> list[Row]:
    def outlined() -> ir.Model:
        return ToFunctions(select)(onnxpass.load(path)).model

    with tempfile.TemporaryDirectory() as folder:
        round_trip = best_seconds(lambda out: ir.save(ir.load(path), out), lambda: Path(folder, "copy.onnx"))
    outline = best_seconds(ToFunctions(select), lambda: onnxpass.load(path))
    inline = best_seconds(InlineFunctions(), outlined)
    peer_inline = best_seconds(InlinePass(), outlined, repeats=1)
    return [
        Row(
            f"Functions, {path.name}",
            "ToFunctions with its proof",
            outline,
            remark=f"{outline / round_trip:.2f}x",
        ),
        Row(f"Functions, {path.name}", "onnx_ir.load + onnx_ir.save", round_trip, remark="1x"),
        Row(f"Inlining, {path.name}", "InlineFunctions with its proof", inline),
        Row(f"Inlining, {path.name}", "onnx-ir's InlinePass", peer_inline),
    ]


if __name__ == "__main__":
    print(table(rows(map(Path, sys.argv[1:]))))
