"""Weights and examples are random, so each file and each test starts from one seed."""

import pytest
import torch


def pytest_collectstart():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def pytest_itemcollected(item):
    """A failure of block copying only slows an export down, so nothing else would notice it."""
    item.add_marker(pytest.mark.filterwarnings("error::onnxpass.exporter.capture.strategies.CopyingFailed"))
