"""The ops that an older onnxruntime computes wrongly. Its target and the verifier both read this table."""

from collections.abc import Callable
from typing import NamedTuple

import onnx_ir as ir


class FaultyKernel(NamedTuple):
    """An op, or one feature of it, that onnxruntime gets right only from the version `fixed_in`."""

    op_type: str
    fixed_in: tuple[int, int]
    feature: str | None = None
    has_feature: Callable[[ir.Node], bool] = lambda node: True

    @property
    def label(self) -> str:
        return f"{self.op_type} with {self.feature}" if self.feature else self.op_type

    @property
    def release(self) -> str:
        return ".".join(map(str, self.fixed_in))


def _rotates_part(node: ir.Node) -> bool:
    size = node.attributes.get("rotary_embedding_dim")
    return size is not None and size.value != 0


def _indexes_padding(node: ir.Node) -> bool:
    source = node.inputs[0].producer() if node.inputs[0] else None
    return len(node.outputs) > 1 and source is not None and source.op_type == "Pad"


PARTIAL_ROTATION = "a partial rotation"
FAULTY_KERNELS = (
    # Rows that a mask hides wholly differ, and 1.23 mixes up grouped heads.
    FaultyKernel("Attention", (1, 28)),
    FaultyKernel("RotaryEmbedding", (1, 24), PARTIAL_ROTATION, _rotates_part),
    # A window of only minus infinity gets an index outside the tensor.
    FaultyKernel("MaxPool", (1, 29), "indices into padding", _indexes_padding),
)


def faulty_kernel(node: ir.Node) -> FaultyKernel | None:
    """Return the entry for this node, if some version of onnxruntime gets it wrong."""
    entries = (entry for entry in FAULTY_KERNELS if entry.op_type == node.op_type and not node.domain)
    return next((entry for entry in entries if entry.has_feature(node)), None)
