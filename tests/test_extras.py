"""Without the optional packages, everything else works and the message says what to install."""

import subprocess
import sys

import pytest

import onnxpass
from tests.support import LLAMA

WITHOUT_EXTRAS = """
import sys
sys.modules.update(dict.fromkeys(["torch", "transformers", "onnxruntime"]))
import onnxpass
from onnxpass import *
from onnxpass.cli import main

try:
    export(None)
except InputError as error:
    print(error)
run = ["run", sys.argv[1], "--to-functions", "auto", "--optimize", "--dry-run"]
print(main(run), main([*run, "--verify"]), main(["export", "some/model", "-o", "out"]))
"""


def test_without_extras(tmp_path):
    command = [sys.executable, "-c", WITHOUT_EXTRAS, LLAMA]
    finished = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    assert "[torch] extra" in finished.stdout
    assert finished.stdout.splitlines()[-1] == "0 2 2"
    assert "[verify] extra" in finished.stderr
    assert "[hf]" in finished.stderr.splitlines()[-1]


def test_calling_a_program_without_onnxruntime(monkeypatch):
    import torch

    program = onnxpass.export(torch.nn.ReLU(), (torch.ones(2),))
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.raises(onnxpass.InputError, match=r"\[verify\] extra"):
        program(torch.ones(2))
