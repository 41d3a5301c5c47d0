import os

import pytest


@pytest.fixture(autouse=True)
def without_waiting_for_the_disk(monkeypatch):
    """These tests save thousands of times, and none can see whether a flush reached the disk."""
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
