"""The `fold-constants` pass. It keeps functions, streams large weights, and limits the file's growth."""

import dataclasses
from collections.abc import Sequence
from typing import Annotated

import onnx_ir as ir

from onnxpass.framework.base import Pass, Result
from onnxpass.framework.options import ByteSize
from onnxpass.passes.fold_constants.folding import Folding
from onnxpass.passes.fold_constants.growth import GrowthBudget
from onnxpass.rewrite.driver import RewriteReport, RewriteStep, run_steps

MaxGrowth = Annotated[ByteSize, "how much folding may add to the model, in total"]
DEFAULT_MAX_GROWTH = 2**20


@dataclasses.dataclass(frozen=True, kw_only=True)
class FoldReport(RewriteReport):
    """`skipped` counts, by op and reason, the nodes that were left though their operands are constant."""

    grown_bytes: int
    skipped: dict[str, int]


class FoldConstants(Pass, built_in=True):
    """Replace what can be computed before the model runs by its result.

    A large result stays lazy until the model is saved. The report says which nodes were left, and why.

    Example:
        passes.FoldConstants(max_growth="4MB")(model).report.skipped
    """

    max_growth: MaxGrowth = DEFAULT_MAX_GROWTH

    def call(self, model: ir.Model) -> Result[FoldReport]:
        return run_with_folding(model, self.max_growth)


def run_with_folding(
    model: ir.Model, max_growth: int, *, before: Sequence[RewriteStep] = (), after: Sequence[RewriteStep] = ()
) -> Result[FoldReport]:
    """Run folding with other steps. Each node is offered to `before`, folding and `after` in turn."""
    budget = GrowthBudget(model, max_growth)
    folding = Folding(budget)
    result = run_steps(model, [*before, folding, *after])
    budget.record(model)
    report = FoldReport(**vars(result.report), grown_bytes=budget.spent, skipped=folding.skipped)
    return Result(model, result.modified, report)
