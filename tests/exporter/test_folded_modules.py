import numpy as np
import pytest
import torch

import onnxpass
from tests.exporter.support import Net, export, run


def test_a_selector_may_name_a_module_that_the_optimizer_has_folded():
    module = Net(
        lambda s, x: s.linear(x + s.places(torch.arange(3))),
        places=torch.nn.Embedding(3, 64),
        linear=torch.nn.Linear(64, 64),
    )
    x = torch.randn(3, 64)
    proto = export(module, x, passes="quantize{int8,skip=Embedding}")
    assert "DequantizeLinear" in [node.op_type for node in proto.graph.node]
    np.testing.assert_allclose(run(proto, x)[0], module(x).detach(), atol=0.05)
    with pytest.raises(onnxpass.InputError, match="no module matches 'Embeding'"):
        export(module, x, passes="quantize{int8,skip=Embeding}")
