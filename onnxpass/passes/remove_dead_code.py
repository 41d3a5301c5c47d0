"""Remove the nodes and weights that no output depends on."""

import onnx_ir as ir

from onnxpass.analysis.graphs import all_graphs
from onnxpass.passes.base import Pass, Result
from onnxpass.passes.rewriting.driver import RewriteReport, run_steps
from onnxpass.passes.rewriting.rewriter import Rewriter
from onnxpass.passes.rewriting.steps import Step
from onnxpass.passes.rewriting.values import is_needed


class RemoveDeadCode(Pass):
    """Remove nodes and initializers that nothing reads. Random and unknown ops stay."""

    def call(self, model: ir.Model) -> Result[RewriteReport]:
        return run_steps(model, [DeadCode()])


class DeadCode(Step):
    name = "remove-dead-code"

    def start_round(self, rewriter: Rewriter) -> int:
        weights = [value for graph in all_graphs(rewriter.model) for value in graph.initializers.values()]
        unused = [value for value in weights if not is_needed(value) and not value.is_graph_input()]
        rewriter.release(unused)
        return len(unused)

    def rewrite(self, rewriter: Rewriter, node: ir.Node) -> bool:
        is_dead = rewriter.is_dead(node)
        if is_dead:
            rewriter.remove(node)
        return is_dead
