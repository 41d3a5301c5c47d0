import weakref
from typing import NamedTuple

import pytest

from onnxpass.cli import main
from onnxpass.ops import declarations
from onnxpass.pipeline import registry


class Outcome(NamedTuple):
    status: int
    out: str
    err: str


@pytest.fixture
def command(capsys, tmp_path, monkeypatch):
    """Runs `onnxpass ARGUMENTS` in an empty folder."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("COLUMNS", raising=False)

    def run(*arguments):
        status = main([str(argument) for argument in arguments])
        return Outcome(status, *capsys.readouterr())

    return run


@pytest.fixture(autouse=True)
def fresh_registry(monkeypatch):
    monkeypatch.setattr(registry, "_added", weakref.WeakValueDictionary())
    monkeypatch.setattr(registry, "named_objects", weakref.WeakValueDictionary())
    monkeypatch.setattr(declarations, "_declared", dict(declarations._declared))
