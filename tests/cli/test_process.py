"""The command as a process of its own."""

import subprocess
import sys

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
