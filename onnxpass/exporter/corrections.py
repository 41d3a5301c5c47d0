"""Our own treatment of the ops that torch or onnxscript gets wrong."""

from collections.abc import Callable
from typing import Any

import torch
from onnxscript import opset18
from onnxscript.function_libs.torch_lib.ops import core

from onnxpass.exporter import internals

aten = torch.ops.aten
op: Any = opset18

_DROPOUTS = (
    aten.dropout.default,
    aten.feature_dropout.default,
    aten.alpha_dropout.default,
    aten.feature_alpha_dropout.default,
)


def alias_idle_dropouts(module: torch.fx.GraphModule) -> None:
    """An idle dropout returns its input itself. torch exports a copy, which loses later in-place edits."""
    schemas = (internals.schema_of(node.target) for node in module.graph.nodes)
    if not any(schema is not None and schema.is_mutable for schema in schemas):
        return
    for node in module.graph.nodes:
        if node.target in _DROPOUTS and len(node.args) == 3 and (not node.args[2] or node.args[1] == 0):
            node.target, node.args = aten.alias.default, node.args[:1]
    module.recompile()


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
