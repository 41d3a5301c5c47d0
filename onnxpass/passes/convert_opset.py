"""The `convert-opset` pass. The conversions of single ops are in `opsets/`."""

import dataclasses
from collections.abc import Iterator
from typing import Annotated

import onnx_ir as ir

from onnxpass.errors import InputError
from onnxpass.framework.base import Pass, Report, Result
from onnxpass.framework.traits import Goal
from onnxpass.graph.inference import opset_of
from onnxpass.graph.validity import objection_to
from onnxpass.graph.walking import root_graphs
from onnxpass.opsets.conversion import OLDEST_TARGET, OpsetError, convert, newest_opset
from onnxpass.opsets.ir_version import METADATA, greatest_need, version_for_opsets
from onnxpass.targets.registry import consumer_of


@dataclasses.dataclass(frozen=True, kw_only=True)
class OpsetReport(Report):
    opset_before: int
    opset_after: int


class ConvertOpset(Pass, built_in=True):
    """Convert the model and its functions to another version of the standard ops, up or down.

    The IR version becomes the oldest that the opset and the model's content allow.

    Raises:
        InputError: The opset is out of range.
        PassError: A node has no equivalent in the opset.

    Example:
        passes.ConvertOpset(17)(model)
    """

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
        ir_version = model.ir_version
        # The conversions check only dtypes that all calls of a body share. ONNX's checker also sees those of
        # single calls and of sequences, so it judges the result if it accepted the original.
        is_checked = self.opset < max(before) and objection_to(model) is None
        warnings = tuple(convert(model, self.opset, consumer=consumer_of(model)))
        notes = tuple(_lower_ir_version(model))
        if is_checked and (objection := objection_to(model)):
            raise OpsetError(
                f"the model has no path to opset {self.opset}: {objection}", way_out="choose another opset"
            )
        report = OpsetReport(opset_before=before[0], opset_after=self.opset, warnings=warnings, notes=notes)
        is_converted = before != [opset_of(root) for root in root_graphs(model)]
        return Result(model, is_converted or model.ir_version != ir_version, report)


def _lower_ir_version(model: ir.Model) -> Iterator[str]:
    """Lower the IR version as far as the opsets and the content allow. Note what holds it up."""
    oldest = version_for_opsets(model)
    if model.ir_version <= oldest:
        return
    need = greatest_need(model)
    model.ir_version = min(model.ir_version, max(oldest, need.version if need else 0))
    if need and model.ir_version > oldest:
        way_out = "; put --strip-metadata before --opset" if need == METADATA else ""
        yield (
            f"the IR version is {model.ir_version}, for {need.feature}, and a runtime of this opset's time "
            f"reads only {oldest}{way_out}"
        )
