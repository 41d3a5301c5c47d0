"""The `fuse-chains` pass, which replaces a chain of ops by a shorter one with exactly the same results."""

import onnx_ir as ir

from onnxpass.framework.base import Pass, Result
from onnxpass.passes.fuse_chains import pairs, reshapes
from onnxpass.rewrite import sequences
from onnxpass.rewrite.driver import RewriteReport, RuleStep, run_steps


class FuseChains(Pass, built_in=True):
    """Shorten chains of Transpose, Reshape, Cast and Slice, and take sequences out of splits and joins.

    Example:
        passes.FuseChains()(model)  # Transpose(Transpose(x)) becomes one Transpose, or x.
    """

    def call(self, model: ir.Model) -> Result[RewriteReport]:
        return run_steps(model, [Chains()])


class Chains(RuleStep):
    """The step that applies this package's rules."""

    name = "fuse-chains"
    rules = pairs.RULES | reshapes.RULES | sequences.RULES
