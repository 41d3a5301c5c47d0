"""Taking a model to another opset. `opsets/` has the steps."""

import dataclasses
from typing import Annotated

import onnx_ir as ir

from onnxpass.analysis.graphs import root_graphs
from onnxpass.analysis.shapes.inference import opset_of
from onnxpass.analysis.validity import objection_to
from onnxpass.errors import InputError
from onnxpass.framework.base import Pass, Report, Result
from onnxpass.framework.traits import Goal
from onnxpass.opsets.conversion import OLDEST_TARGET, OpsetError, convert, newest_opset


@dataclasses.dataclass(frozen=True, kw_only=True)
class OpsetReport(Report):
    opset_before: int
    opset_after: int


class ConvertOpset(Pass, built_in=True):
    """Convert the model and its functions to another version of the standard ops, up or down."""

    opset: Annotated[int, "from 11 to the newest that the installed onnx defines"]

    def __post_init__(self) -> None:
        super().__post_init__()
        if not OLDEST_TARGET <= self.opset <= newest_opset():
            raise InputError(
                f"the opset is a number from {OLDEST_TARGET} to {newest_opset()}, not {self.opset}"
            )

    def declared_goal(self) -> Goal:
        return Goal(opset=self.opset)

    def call(self, model: ir.Model) -> Result[OpsetReport]:
        before = [opset_of(root) for root in root_graphs(model)]
        # Steps check the types that hold in all calls of a body. The checker also sees those of single calls.
        is_checked = bool(model.functions) and self.opset < max(before) and objection_to(model) is None
        warnings = tuple(convert(model, self.opset))
        if is_checked and (objection := objection_to(model)):
            raise OpsetError(
                f"a function has no path to opset {self.opset}: {objection}", way_out="choose another opset"
            )
        report = OpsetReport(opset_before=before[0], opset_after=self.opset, warnings=warnings)
        return Result(model, before != [opset_of(root) for root in root_graphs(model)], report)
