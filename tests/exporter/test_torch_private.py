import importlib
import sys

import pytest
import torch
from torch import nn, randn

import onnxpass
from onnxpass.exporter import check_torch, torch_private
from tests.exporter.support import assert_agrees, export
from tests.support import needs


@pytest.mark.parametrize(
    ("version", "has_workarounds", "has_shortcuts"),
    [("2.9.1", True, False), ("2.13.0+cpu", False, True), ("2.15.0", False, False), ("3.0.0", False, False)],
)
def test_only_an_old_torch_gets_the_workarounds(version, has_workarounds, has_shortcuts, monkeypatch):
    decompositions = importlib.import_module("torch._decomp.decompositions")
    own = decompositions.one_layer_lstm
    monkeypatch.setattr(torch, "__version__", version)
    with torch_private._exporting():
        assert (decompositions.one_layer_lstm is not own) == has_workarounds
    assert torch_private.is_tested_release() == has_shortcuts


@needs("torch", "2.13")
def test_an_untested_release_exports_without_the_shortcuts(monkeypatch):
    monkeypatch.setattr(torch_private, "_NEWEST_TESTED", (2, 12))
    module = nn.Sequential(*(nn.Sequential(nn.Linear(4, 4), nn.Tanh()) for _ in range(2)))
    assert_agrees(export(module, randn(3, 4)), module, randn(3, 4))


def test_a_torch_that_lacks_a_private_name_is_refused_in_one_line(monkeypatch):
    monkeypatch.delitem(sys.modules, torch_private.__name__)
    monkeypatch.delattr(torch._C, "_disabled_torch_function_impl")
    with pytest.raises(onnxpass.InputError, match=r"cannot use torch .*_disabled_torch_function_impl"):
        check_torch()
