"""The command as a process of its own."""

import os
import subprocess
import sys

import pytest

import onnxpass
from onnxpass.testing import parse_model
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
