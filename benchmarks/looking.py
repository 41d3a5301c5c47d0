"""How well `profile` adds up, and what `diff` costs beside reading the files.

Run as `python -m benchmarks.looking [RESNET.onnx SMOLLM2.onnx]`. Without files it exports the two models.
"""

import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import onnxruntime

import onnxpass
from benchmarks.common import Row, table
from benchmarks.large_model import ONNXPASS, usage_of, write_large_model

MODELS = {
    "microsoft/resnet-50": {"batch_size": 1, "height": 224, "width": 224},
    "HuggingFaceTB/SmolLM2-135M-Instruct": {"batch_size": 1, "sequence_length": 16},
}
RUNS = 15
_READ = """import sys
for path in sys.argv[1:]:
    with open(path, "rb") as file:
        while file.read(1 << 20):
            pass"""
# The status of `diff` is 1 if it finds a change.
_DIFF = "import sys; from onnxpass.cli import main; sys.exit(main(['diff', *sys.argv[1:]]) > 1)"


def rows(files: Sequence[str] = ()) -> list[Row]:
    with tempfile.TemporaryDirectory() as scratch:
        paths = [Path(file) for file in files] or [_exported(name, Path(scratch)) for name in MODELS]
        profiles = [row for name, path in zip(MODELS, paths, strict=True) for row in profile_rows(name, path)]
        return [*profiles, *diff_rows(Path(scratch))]


def _exported(name: str, scratch: Path) -> Path:
    subprocess.run([*ONNXPASS, "export", name, "-o", scratch / name], check=True, stdout=subprocess.DEVNULL)
    return scratch / name / "model.onnx"


def profile_rows(name: str, path: Path) -> Iterator[Row]:
    """Set the modules' sum against the CPU time of a session that onnxpass had no part in."""
    result = onnxpass.profile(path, dims=MODELS[name], threads=1, runs=RUNS)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(path, options)
    dtypes = {port.name: np.int64 if "int64" in port.type else np.float32 for port in session.get_inputs()}
    for phase in filter(None, (result, result.step)):
        feeds = {port: np.ones(shape, dtypes[port]) for port, shape in phase.inputs.items()}
        times = []
        for _ in range(2 + RUNS):
            start = time.thread_time()
            session.run(None, feeds)
            times.append(time.thread_time() - start)
        plain = statistics.median(times[2:])
        total = phase.modules.seconds
        lost = phase.unattributed_seconds / phase.kernel_seconds
        remark = (
            f"{total * 1e3:.1f} ms, {total / plain:.0%} of {plain * 1e3:.1f} ms; {lost:.1%} without a module"
        )
        yield Row(f"Profile {name}, {phase.phase}", "the modules' sum", total, remark=remark)


def diff_rows(scratch: Path, size: str = "2.5GiB") -> Iterator[Row]:
    """Give the CPU seconds on two equal files, and then on two in which every weight differs."""
    first = write_large_model(scratch / "first/m.onnx", size)
    second = Path(shutil.copytree(first.parent, scratch / "second"), first.name)
    tiny = write_large_model(scratch / "tiny/m.onnx", 0, width=64)
    data = [Path(f"{path}.data") for path in (first, second)]
    for case in ("equal", "all differ"):
        commands = {
            "reading": (sys.executable, "-c", _READ, *data),
            "onnxpass diff": (sys.executable, "-c", _DIFF, first, second),
            "its start-up": (sys.executable, "-c", _DIFF, tiny, tiny),
        }
        rounds = [{tool: usage_of(command) for tool, command in commands.items()} for _ in range(2)]
        for tool in commands:
            best = min((each[tool] for each in rounds), key=lambda usage: usage.cpu_seconds)
            yield Row(f"Two files of {size}, {case}", tool, best.cpu_seconds, best.peak_mib)
        with data[1].open("r+b") as file:
            # The first number stays, since it tells the generated weights apart.
            for offset in range(4, data[1].stat().st_size, 1 << 24):
                file.seek(offset)
                file.write(np.float32(1).tobytes())


if __name__ == "__main__":
    print(table(rows(sys.argv[1:])))
