import pytest
import torch
from torch import nn, randn

import onnxpass
from tests.exporter.support import Net, assert_agrees, assert_gives, export

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def test_conv3d_without_a_bias():
    module, x = nn.Conv3d(1, 3, 2, bias=False), randn(1, 1, 2, 3, 3)
    assert_agrees(export(module, x), module, x)


def test_batch_norm_in_training_mode_uses_the_batch():
    module = Net(
        lambda s, x: (s.norm(x), s.norm.running_mean + 0, s.norm.running_var + 0), norm=nn.BatchNorm1d(3)
    )
    proto = export(module, randn(4, 3), training=torch.onnx.TrainingMode.TRAINING, dynamic_shapes=({0: "n"},))
    x = randn(5, 3) + 2
    assert_gives(proto, module(x), x)


def test_data_is_read_and_edited_as_a_detached_tensor():
    def body(s, x):
        s.weight.data.clamp_(-1, 1)
        return x.data * s.weight + s.weight.data

    module, x = Net(body, weight=nn.Parameter(torch.tensor([0.5, 3.0]))), randn(2)
    assert_agrees(export(module, x), module, x)


def test_an_assignment_to_data_is_refused():
    def body(s, x):
        s.weight.data = s.weight.data.sign()
        return x * s.weight

    with pytest.raises(onnxpass.ExportError, match=r"test_corrections.py:\d+ .* assignment to `.data`"):
        export(Net(body, weight=nn.Parameter(randn(2))), randn(2))
