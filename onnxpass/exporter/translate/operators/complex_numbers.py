"""Corrections for indexing complex tensors, which rotary embeddings need and onnxscript lacks."""

from typing import Any

import torch
from torch import Tensor

from onnxpass.exporter.translate.operators.registry import aten, corrects_each


@corrects_each(
    aten.expand.default,
    aten.gather.default,
    aten.index.Tensor,
    aten.index_select.default,
    aten.repeat.default,
    aten.select.int,
    aten.split.Tensor,
    aten.split_with_sizes.default,
    aten.squeeze.default,
    aten.unbind.int,
    aten.unsqueeze.default,
    when=lambda call: call.x.is_complex(),
)
def _move_both_parts(op: Any, x: Tensor, **arguments: Any) -> Any:
    real, imaginary = (op(part, **arguments) for part in torch.view_as_real(x.resolve_conj()).unbind(-1))
    return _joined(real, imaginary) if isinstance(real, Tensor) else list(map(_joined, real, imaginary))


def _joined(real: Tensor, imaginary: Tensor) -> Tensor:
    return torch.view_as_complex(torch.stack([real, imaginary], -1))
