"""Replace a chain of ops that only move data by a shorter one. No number changes."""

import onnx_ir as ir

from onnxpass.framework.base import Pass, Result
from onnxpass.passes.fuse_chains import pairs, reshapes, sequences
from onnxpass.rewrite.driver import RewriteReport, RuleStep, run_steps


class FuseChains(Pass, built_in=True):
    """Shorten chains of Transpose, Reshape, Cast and Slice, and take sequences out of splits and joins."""

    def call(self, model: ir.Model) -> Result[RewriteReport]:
        return run_steps(model, [Chains()])


class Chains(RuleStep):
    name = "fuse-chains"
    rules = pairs.RULES | reshapes.RULES | sequences.RULES
