"""Giving a rolled model its layers back."""

import dataclasses

import onnx_ir as ir

from onnxpass.framework.base import Pass, Result
from onnxpass.framework.proof import ProvedReport, proved
from onnxpass.graph.stacked_ports import StackedPorts, unstack_ports
from onnxpass.graph.unrolling import unroll


@dataclasses.dataclass(frozen=True, kw_only=True)
class UnrollReport(ProvedReport):
    """`loops` is how many were unrolled."""

    loops: int


class Unroll(Pass, built_in=True):
    """Replace the loops that roll made by their calls, with their former names and modules.

    Stacked caches become an input and an output for each layer again. Other loops stay.

    Example:
        passes.Unroll()(model)
    """

    def call(self, model: ir.Model) -> Result[UnrollReport]:
        is_stacked = StackedPorts.of(model) is not None
        unstack_ports(model)
        with proved(model) as proof:
            loops = unroll(model)
        return Result(model, is_stacked or bool(loops), UnrollReport(loops=loops, proof=proof))
