"""Remove the nodes and weights that no output depends on."""

import itertools

import onnx_ir as ir

from onnxpass.analysis.graphs import all_graphs, all_nodes, is_pinned
from onnxpass.framework.base import Pass, Result
from onnxpass.rewrite.driver import RewriteReport, run_steps
from onnxpass.rewrite.rewriter import Rewriter
from onnxpass.rewrite.steps import Step
from onnxpass.rewrite.values import is_needed


class RemoveDeadCode(Pass):
    """Remove nodes, initializers and inputs of functions that nothing reads. Random and unknown ops stay."""

    def call(self, model: ir.Model) -> Result[RewriteReport]:
        return run_steps(model, [DeadCode()])


class DeadCode(Step):
    name = "remove-dead-code"

    def start_round(self, rewriter: Rewriter) -> int:
        weights = [value for graph in all_graphs(rewriter.model) for value in graph.initializers.values()]
        unused = [value for value in weights if not is_needed(value) and not value.is_graph_input()]
        rewriter.release(unused)
        return len(unused)

    def end_round(self, rewriter: Rewriter) -> int:
        """Drop the inputs that a body does not read, from it and from its calls."""
        functions = rewriter.model.functions
        kept = {
            identifier: [is_needed(value) for value in function.inputs]
            for identifier, function in functions.items()
            if not is_pinned(function) and not all(map(is_needed, function.inputs))
        }
        for node in list(all_nodes(rewriter.model)) if kept else ():
            if (flags := kept.get(node.op_identifier())) is not None:
                rewriter.change(node, node.op_type, list(itertools.compress(node.inputs, flags)))
        for identifier, flags in kept.items():
            inputs = list(itertools.compress(functions[identifier].inputs, flags))
            functions[identifier].inputs.clear()
            functions[identifier].inputs.extend(inputs)
        rewriter.finish()
        return sum(flags.count(False) for flags in kept.values())

    def rewrite(self, rewriter: Rewriter, node: ir.Node) -> bool:
        is_dead = rewriter.is_dead(node)
        if is_dead:
            rewriter.remove(node)
        return is_dead
