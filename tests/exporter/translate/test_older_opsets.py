import pytest
import torch
from torch import nn, randn

from tests.exporter.support import Net, assert_agrees, export, function_names

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def mixed(s, x):
    y = s.layer(x)
    left, right = y.chunk(2, -1)
    scores = (left @ right.transpose(1, 2)).tril(1).softmax(1)
    image = s.image(y.unsqueeze(1))
    return (
        scores.amax(-1),
        image,
        (y >= 0).sum(1),
        nn.functional.mish(y).mean((0, 2)),
        y[:, : x.shape[1] // 2 + 1],
    )


@pytest.mark.parametrize("opset", [11, 17, 23])
def test_each_opset_is_reached_with_functions_and_the_same_results(opset):
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True, activation="gelu")
    image = nn.Sequential(
        nn.Conv2d(1, 2, 1), nn.BatchNorm2d(2), nn.Hardswish(), nn.Upsample(scale_factor=2), nn.AvgPool2d(2)
    )
    module = Net(mixed, layer=layer, image=image)
    spec = ({0: "batch", 1: "length"},)
    proto = export(
        module,
        randn(2, 4, 8),
        dynamic_shapes=spec,
        opset_version=opset,
        export_modules_as_functions={nn.LayerNorm},
    )
    assert {entry.domain: entry.version for entry in proto.opset_import}[""] == opset
    assert function_names(proto) == ["LayerNorm"]
    assert_agrees(proto, module, randn(3, 5, 8))


def test_an_op_that_the_opset_lacks_is_named():
    module = Net(lambda _, x: torch.einsum("ij,kj->ik", x, x).mean(0))
    with pytest.warns(UserWarning, match="has opset 18 and not opset_version=11: Einsum has no path"):
        proto = export(module, randn(2, 3), opset_version=11)
    assert_agrees(proto, module, randn(2, 3))
