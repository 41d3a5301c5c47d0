import contextlib
import types

import pytest
import torch
from torch import nn, randn

import onnxpass
from tests.exporter.support import Net, assert_agrees, assert_gives, export
from tests.support import needs


class Merging(nn.Module):
    """Like a LoRA layer, it adds its update to its weight for evaluation."""

    def __init__(self):
        super().__init__()
        self.weight, self.is_merged = nn.Parameter(torch.ones(2)), False

    def train(self, mode=True):
        if self.is_merged == mode:
            self.weight.data += -1 if mode else 1
            self.is_merged = not mode
        return super().train(mode)

    def forward(self, x):
        return x * (self.weight if self.is_merged else self.weight + 1)


def test_a_mode_switch_that_edits_weights_is_undone():
    module, x = nn.Sequential(Merging()), randn(2)
    proto = export(module, x, verify=True)
    assert (module[0].weight.tolist(), module[0].is_merged) == ([1, 1], False)
    assert_agrees(proto, module, x)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("dynamo", [True, False])
def test_loose_and_nested_state_is_put_back(dynamo):
    def body(s, x):
        s.total.add_(1)
        s.pair[0].add_(1)
        s.log["seen"].append(x)
        s.memory.last = x
        return x + s.total + s.pair[0]

    memory = types.SimpleNamespace(last=None)
    module = Net(body, total=torch.zeros(2), pair=(torch.zeros(2), 1), log={"seen": []}, memory=memory)
    with contextlib.suppress(onnxpass.ExportError):  # torch.export wants such tensors to be buffers.
        export(module, randn(2), dynamo=dynamo)
    assert module.total.tolist() == module.pair[0].tolist() == [0, 0]
    assert (module.log, memory.last) == ({"seen": []}, None)


def test_verifying_leaves_a_parameter_that_forward_edits():
    module = nn.Embedding.from_pretrained(torch.ones(3, 2), max_norm=0.1)
    export(module, torch.tensor([1]), verify=True)
    assert module.weight.eq(1).all()


@needs("torch", "2.13")
def test_a_second_attempt_starts_from_the_users_state():
    def body(s, x):
        s.log["calls"].append(0)
        return x.view(3) + len(s.log["calls"])  # Fails on the larger copy, which is tried first.

    with pytest.warns(UserWarning, match="fixes it at 1"):
        proto = export(Net(body, log={"calls": []}), torch.zeros(1, 3), dynamic_shapes=({0: "rows"},))
    assert_gives(proto, torch.ones(3), torch.zeros(1, 3))


@needs("torch", "2.13")
def test_a_module_made_in_inference_mode():
    with torch.inference_mode():
        module, x = nn.Linear(2, 2), randn(2)
    onnxpass.export(module, (x,), verify=True)
    assert module.weight.is_inference()
