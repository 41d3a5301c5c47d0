"""Giving a rolled model its layers back."""

import dataclasses

import onnx_ir as ir

from onnxpass.framework.base import Pass, Result
from onnxpass.framework.proof import ProvedReport, proved
from onnxpass.graph.unrolling import unroll, unstack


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
        is_stacked = unstack(model)
        with proved(model) as proof:
            loops = unroll(model)
        is_modified = is_stacked or bool(loops)
        notes = () if is_modified else ("the model has no loop that is as roll made it",)
        return Result(model, is_modified, UnrollReport(loops=loops, proof=proof, notes=notes))
