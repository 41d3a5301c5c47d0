"""The `remove-dead-code` pass."""

import onnx_ir as ir

from onnxpass.framework.base import Pass, Result
from onnxpass.graph.optional_outputs import drop_unread_outputs
from onnxpass.graph.values import is_needed
from onnxpass.graph.walking import all_graphs
from onnxpass.rewrite.driver import RewriteReport, RewriteStep, run_steps
from onnxpass.rewrite.full_rewriter import FullRewriter
from onnxpass.rewrite.functions.signatures import drop_inputs


class RemoveDeadCode(Pass, built_in=True):
    """Remove unread nodes, optional outputs, weights and inputs of functions. Random and unknown ops stay.

    Example:
        passes.RemoveDeadCode()(model)
    """

    def call(self, model: ir.Model) -> Result[RewriteReport]:
        return run_steps(model, [DeadCode()])


class DeadCode(RewriteStep):
    """The step that removes what no output depends on."""

    name = "remove-dead-code"

    def start_round(self, rewriter: FullRewriter) -> int:
        weights = [value for graph in all_graphs(rewriter.model) for value in graph.initializers.values()]
        unused = [value for value in weights if not is_needed(value) and not value.is_graph_input()]
        rewriter.pruner.release(unused)
        return len(unused)

    def end_round(self, rewriter: FullRewriter) -> int:
        return drop_inputs(rewriter)

    def rewrite(self, rewriter: FullRewriter, node: ir.Node) -> bool:
        if rewriter.pruner.is_dead(node):
            rewriter.pruner.remove(node)
            return True
        return len(node.outputs) > 1 and rewriter.understands(node) and drop_unread_outputs(node)
