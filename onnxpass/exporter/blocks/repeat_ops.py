"""The two ops that stand for copied blocks in a captured program, until `unrolling.py` takes them out.

edge([], key=0, inputs=-1); y = relu(x @ w0); edge([x, w0, y], key=0, inputs=2) z = repeat([y, w1], like=[y],
key=0)
"""

from collections.abc import Sequence
from typing import Any

import onnx_ir as ir
import torch

from onnxpass.errors import ExportError
from onnxpass.exporter import torch_private
from onnxpass.exporter.functions.markers import DOMAIN

EDGE, REPEAT = "BlockEdge", "RepeatBlock"
# The `inputs` of the edge that opens a block. The closing one says how many of its tensors are inputs.
OPENS = -1

_library = torch.library.Library("onnxpass", "FRAGMENT")
_library.define("edge(Tensor[] tensors, int key, int inputs) -> Tensor", alias_analysis="CONSERVATIVE")
_library.define("repeat(Tensor[] inputs, Tensor?[] like, int key) -> Tensor[]")
torch.library.register_fake("onnxpass::edge", lambda *_: torch.empty(0), lib=_library)
torch.library.register_fake(
    "onnxpass::repeat",
    lambda inputs, like, key: [
        torch.empty(0) if x is None else x.new_empty_strided(x.shape, x.stride()) for x in like
    ],
    lib=_library,
)
edge = torch.fx.node.has_side_effect(torch.ops.onnxpass.edge.default)
repeat = torch.ops.onnxpass.repeat.default


class CannotCopy(ExportError):
    """A block does something that a copy would not reproduce, so every block has to be traced."""


def _translate_edge(tensors: Sequence[ir.Value], key: int, inputs: int) -> ir.Value:
    attributes = [ir.AttrInt64("key", key), ir.AttrInt64("inputs", inputs)]
    return torch_private.emit(ir.Node(DOMAIN, EDGE, tensors, attributes))[0]


def _translate_repeat(
    inputs: Sequence[ir.Value], like: Sequence[ir.Value | None], key: int
) -> Sequence[ir.Value]:
    return torch_private.emit(
        ir.Node(DOMAIN, REPEAT, inputs, [ir.AttrInt64("key", key)], num_outputs=len(like))
    )


TRANSLATIONS: dict[Any, Any] = {edge: _translate_edge, repeat: _translate_repeat}
