"""Constant folding that keeps functions, streams weights, and does not bloat the file."""

import dataclasses
from collections.abc import Sequence
from typing import Annotated

import onnx_ir as ir

from onnxpass.framework.base import Pass, Result
from onnxpass.framework.options import Size
from onnxpass.passes.fold_constants.folder import Folder
from onnxpass.passes.fold_constants.growth import Budget
from onnxpass.rewrite.driver import RewriteReport, Step, run_steps

MaxGrowth = Annotated[Size, "how much folding may add to the model, in total"]
DEFAULT_MAX_GROWTH = 2**20


@dataclasses.dataclass(frozen=True, kw_only=True)
class FoldReport(RewriteReport):
    """`skipped` counts, by op and reason, the nodes that were left though their operands are constant."""

    grown_bytes: int
    skipped: dict[str, int]


class FoldConstants(Pass, built_in=True):
    """Replace what can be computed before the model runs by its result."""

    max_growth: MaxGrowth = DEFAULT_MAX_GROWTH

    def call(self, model: ir.Model) -> Result[FoldReport]:
        return run_with_folding(model, self.max_growth)


def run_with_folding(
    model: ir.Model, max_growth: int, *, before: Sequence[Step] = (), after: Sequence[Step] = ()
) -> Result[FoldReport]:
    """Each node is offered to the steps `before`, then to folding, then to those `after`."""
    budget = Budget(model, max_growth)
    folder = Folder(budget)
    result = run_steps(model, [*before, folder, *after])
    budget.record(model)
    report = FoldReport(**vars(result.report), grown_bytes=budget.spent, skipped=folder.skipped)
    return Result(model, result.modified, report)
