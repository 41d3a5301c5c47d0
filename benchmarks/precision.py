"""The CPU time of int4 and float16 on 2.5 GiB of weights, beside onnxruntime's quantizer and converter."""

import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from benchmarks.common import Row
from benchmarks.large_model import ONNXPASS, write_large_model

# A child's peak memory starts from its parent's, so the command is started from a small process.
_LAUNCHER = """
import os, subprocess, sys
child = subprocess.Popen(sys.argv[1:], stdout=subprocess.DEVNULL)
_, status, usage = os.wait4(child.pid, 0)
print(usage.ru_utime + usage.ru_stime, usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10))
sys.exit(bool(status))
"""
QUANTIZER = """
import sys, onnx
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer
quantizer = MatMulNBitsQuantizer(onnx.load(sys.argv[1]), bits=4, block_size=32, is_symmetric=True)
quantizer.process()
quantizer.model.save_model_to_file(sys.argv[2], use_external_data_format=True)
"""
CONVERTER = """
import sys, onnx
from onnxruntime.transformers.float16 import convert_float_to_float16
model = convert_float_to_float16(onnx.load(sys.argv[1]), keep_io_types=True, disable_shape_infer=True)
onnx.save(model, sys.argv[2], save_as_external_data=True, location="out.onnx.data")
"""
TASKS = {
    "int4 as MatMulNBits": (("--quantize", "int4", "--target", "onnxruntime"), QUANTIZER),
    "int4 as DequantizeLinear": (("--quantize", "int4"), None),
    "float16": (("--precision", "float16"), CONVERTER),
}


def rows(size: str = "2.5GiB") -> list[Row]:
    found = []
    for label, total, width in ((size, size, 4096), ("two tensors of 1 GiB", "2GiB", 16384)):
        with tempfile.TemporaryDirectory() as scratch:
            raw, folded = write_large_model(Path(scratch, "raw.onnx"), total, width), Path(scratch, "in.onnx")
            # onnxruntime's quantizer skips a weight behind a Transpose.
            subprocess.run(
                [*ONNXPASS, "run", raw, "--fold-constants", "-o", folded], check=True, capture_output=True
            )
            for task, (flags, peer) in TASKS.items():
                commands = {
                    "onnxpass": [*ONNXPASS, "run", folded, *flags, "-o"],
                    "onnxpass, behind a Transpose": [*ONNXPASS, "run", raw, *flags, "-o"],
                }
                if peer and label == size:
                    commands["onnxruntime"] = [sys.executable, "-c", peer, folded]
                found += (_measured(f"{task}, {label}", *entry) for entry in commands.items())
    return found


def _measured(task: str, tool: str, command: Sequence[object]) -> Row:
    with tempfile.TemporaryDirectory() as folder:
        launched = [sys.executable, "-c", _LAUNCHER, *map(str, command), str(Path(folder, "out.onnx"))]
        seconds, peak_mib = subprocess.run(launched, capture_output=True, check=True).stdout.split()
        written = sum(file.stat().st_size for file in Path(folder).iterdir())
    return Row(task, tool, float(seconds), float(peak_mib), f"{written / 2**20:,.0f} MiB written")
