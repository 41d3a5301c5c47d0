"""The optimizer: the small passes, run together on one worklist."""

from typing import Annotated

import onnx_ir as ir

from onnxpass.framework.base import Pass, Result
from onnxpass.passes.fold_constants import DEFAULT_MAX_GROWTH, FoldReport, MaxGrowth, run_with_folding
from onnxpass.passes.fuse_chains import Chains
from onnxpass.passes.fuse_convolutions import Convolutions
from onnxpass.passes.infer_shapes import Annotate
from onnxpass.passes.merge_duplicates import Duplicates
from onnxpass.passes.remove_dead_code import DeadCode
from onnxpass.passes.remove_no_ops import NoOps


class Optimize(Pass):
    """Fold constants and simplify the graph, keeping its functions and module scopes."""

    exact: Annotated[bool, "leave out the fusions into convolutions, which change rounding"] = False
    max_growth: MaxGrowth = DEFAULT_MAX_GROWTH

    def call(self, model: ir.Model) -> Result[FoldReport]:
        rounding = [] if self.exact else [Convolutions()]
        after = [Chains(), *rounding, Duplicates(), Annotate()]
        return run_with_folding(model, self.max_growth, before=[DeadCode(), NoOps()], after=after)
