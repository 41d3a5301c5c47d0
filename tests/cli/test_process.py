"""The command as a process of its own."""

import os
import subprocess
import sys

import numpy as np
import pytest

import onnxpass
from onnxpass.testing import parse_model
from tests.passes.lossy import floats, stack
from tests.support import LLAMA

LOGGING_PASS = """
from onnxpass import passes

log = open("log.txt", "w")

@passes.as_pass
def note(model):
    log.write("seen")
"""


def test_a_file_that_a_pass_left_open_is_flushed(tmp_path):
    (tmp_path / "note.py").write_text(LOGGING_PASS)
    arguments = ["run", LLAMA, "--load", "note.py", "-p", "note", "--dry-run"]
    subprocess.run([sys.executable, "-m", "onnxpass", *arguments], cwd=tmp_path, check=True)
    assert (tmp_path / "log.txt").read_text() == "seen"


@pytest.mark.parametrize("flags", [[], ["--json"]])
def test_a_closed_pipe_does_not_change_the_verdict(tmp_path, flags):
    for name, op in (("a", "Sin"), ("b", "Cos")):
        onnxpass.save(parse_model(f"g (float[2] x) => (float[2] y) {{ y = {op}(x) }}"), tmp_path / name)
    reading, writing = os.pipe()
    os.close(reading)
    arguments = [sys.executable, "-m", "onnxpass", "verify", "a", "b", *flags]
    finished = subprocess.run(arguments, cwd=tmp_path, stdout=writing, stderr=subprocess.PIPE, check=False)
    os.close(writing)
    assert (finished.returncode, finished.stderr) == (1, b"")


SIGNAL_WHILE_CALIBRATING = """
import os, signal, sys, tempfile
from onnxpass.cli import main
from onnxpass.passes.quantize.calibration.rounding import Moments

def interrupt(*_):
    print(*os.listdir(tempfile.gettempdir()))
    signal.raise_signal(signal.{name})

signal.signal(signal.SIGINT, signal.default_int_handler)
Moments.add = interrupt
sys.exit(main())
"""


@pytest.mark.slow
@pytest.mark.parametrize(("name", "status"), [("SIGINT", 130), ("SIGTERM", 143)])
def test_a_signal_while_calibrating_leaves_no_file(tmp_path, name, status):
    onnxpass.save(stack(), tmp_path / "model.onnx")
    np.savez(tmp_path / "data.npz", h0=floats(16, 64))
    (tmp_path / "temp").mkdir()
    arguments = "run model.onnx --quantize int4 --calibration-data data.npz -o new.onnx"
    finished = subprocess.run(
        [sys.executable, "-c", SIGNAL_WHILE_CALIBRATING.format(name=name), *arguments.split()],
        cwd=tmp_path,
        env=os.environ | {"TMPDIR": str(tmp_path / "temp")},
        capture_output=True,
        text=True,
        check=False,
    )
    assert "onnxpass-" in finished.stdout
    assert finished.returncode == status and "Traceback" not in finished.stderr
    assert not [*tmp_path.glob("temp/onnxpass-*"), *tmp_path.glob("*new.onnx*")]
