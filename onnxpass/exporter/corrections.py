"""Our own translations of the ops that onnxscript gets wrong."""

from collections.abc import Callable
from typing import Any

import torch
from onnxscript import opset18
from onnxscript.function_libs.torch_lib.ops import core

aten = torch.ops.aten
op: Any = opset18


def _conv3d(
    x: Any,
    weight: Any,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Any:
    """onnxscript makes up a bias of the wrong shape where there is none."""
    return core.aten_convolution(x, weight, bias, stride, padding, dilation, False, (0, 0, 0), groups)


def _batch_norm(
    x: Any, weight: Any, bias: Any, mean: Any, variance: Any, training: bool, momentum: float, eps: float
) -> Any:
    """onnxscript uses the running statistics even in training mode. Given none, it takes the batch's."""
    translate: Any = core.aten__native_batch_norm_legit_functional
    if not training:
        return translate(x, weight, bias, mean, variance, False, momentum, eps)
    *results, batch_mean, batch_variance = translate(x, weight, bias, None, None, False, momentum, eps)

    def moved(running: Any, new: Any) -> Any:
        return op.Add(
            running, op.Mul(op.Sub(op.CastLike(new, running), running), op.CastLike(momentum, running))
        )

    count = op.CastLike(op.Div(op.Size(x), op.Size(mean)), x)
    unbiased = op.Mul(batch_variance, op.Div(count, op.Sub(count, op.CastLike(1.0, x))))
    return *results, moved(mean, batch_mean), moved(variance, unbiased)


TRANSLATIONS: dict[Any, Callable[..., Any]] = {
    aten.conv3d.default: _conv3d,
    aten._native_batch_norm_legit_functional.default: _batch_norm,
}
