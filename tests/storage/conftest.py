import gc
import os

import pytest


@pytest.fixture(autouse=True)
def quick_saves(monkeypatch):
    """These tests save thousands of times: do not wait for the disk, or search other tests' objects."""
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    gc.freeze()
    yield
    gc.unfreeze()
