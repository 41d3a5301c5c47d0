import gc
import weakref
from typing import NamedTuple

import onnxruntime
import pytest

from onnxpass.cli import main
from onnxpass.ops import declarations
from onnxpass.pipeline import registry
from onnxpass.targets import OnnxRuntime
from onnxpass.targets.default import NO_TARGET

# At the default threshold, much of a run goes to rescanning the objects of torch and transformers.
gc.set_threshold(50_000)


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


@pytest.fixture(autouse=True)
def for_the_installed_onnxruntime(monkeypatch):
    """Where an older onnxruntime judges the results, the passes write for that one."""
    installed = tuple(map(int, onnxruntime.__version__.split(".")[:2]))
    if installed < NO_TARGET.version:
        monkeypatch.setattr(OnnxRuntime, "default_version", installed)
        monkeypatch.setitem(vars(NO_TARGET), "version", installed)
