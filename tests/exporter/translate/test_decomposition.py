import numpy as np
import pytest
import torch

import onnxpass


def views_and_casts(x):
    first, second = (x * 2).transpose(0, 1).chunk(2)
    return first.flatten().to(torch.float64), second.to(torch.float32), x[:0].reshape(4, 0)


def edits_a_tensor_that_nothing_else_sees(x):
    y = x * 2
    y += x
    return y.masked_fill_(x > 0, 3.0)


def edits_a_view(x):
    y = x * 2
    y[:, :2].add_(1)
    return y


def edits_under_a_view(x):
    y = x * 2
    view = y.reshape(-1)
    y.add_(1)
    return view + 1


@pytest.mark.parametrize(
    "function", [views_and_casts, edits_a_tensor_that_nothing_else_sees, edits_a_view, edits_under_a_view]
)
def test_views_and_edits_in_place_give_pytorchs_results(function):
    module = torch.nn.Module()
    module.forward = function
    program = onnxpass.export(module, (torch.randn(3, 4),), dynamic_axes={"x": {0: "rows"}})
    x = torch.randn(5, 4)
    expected = function(x)
    for old, new in zip(expected if isinstance(expected, tuple) else [expected], program(x), strict=True):
        np.testing.assert_allclose(new, old, atol=1e-5, strict=True)
