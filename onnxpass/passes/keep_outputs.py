"""Dropping outputs, with the nodes, weights and inputs that only they need."""

import dataclasses
from typing import Annotated

import onnx_ir as ir

from onnxpass.errors import InputError
from onnxpass.framework.base import Pass, Report, Result
from onnxpass.framework.options import PortNames
from onnxpass.framework.traits import Goal
from onnxpass.graph.values import is_needed
from onnxpass.graph.walking import count_nodes
from onnxpass.modules.selectors import matching_names
from onnxpass.rewrite.driver import analyzed
from onnxpass.rewrite.functions.signatures import drop_outputs


@dataclasses.dataclass(frozen=True, kw_only=True)
class KeepOutputsReport(Report):
    dropped_outputs: tuple[str, ...]
    dropped_inputs: tuple[str, ...]


class KeepOutputs(Pass, built_in=True):
    """Keep these outputs, and drop the others with the nodes, weights and inputs that only they need."""

    names: Annotated[PortNames, "names or globs of outputs"]

    def declared_goal(self) -> Goal:
        return Goal(changes_interface=True)

    def call(self, model: ir.Model) -> Result[KeepOutputsReport]:
        graph = model.graph
        if not self.names:
            raise InputError("give the outputs to keep, such as logits")
        kept = matching_names(self.names, graph.outputs, "output")
        dropped, used = (
            [v for v in graph.outputs if v.name not in kept],
            list(filter(is_needed, graph.inputs)),
        )
        outputs, nodes = [value for value in graph.outputs if value.name in kept], None
        # A body's output may fall idle, then one of its inputs, then an earlier call's output, and so on.
        while dropped and nodes != (nodes := count_nodes(model)):
            with analyzed(model) as rewriter:
                graph.outputs.clear()
                graph.outputs.extend(outputs)
                rewriter.pruner.release(dropped)
                drop_outputs(rewriter)
        idle = [value for value in used if not is_needed(value)]
        for value in idle:
            graph.inputs.remove(value)
            graph.initializers.pop(value.name or "", None)
        names = (tuple(value.name or "" for value in values) for values in (dropped, idle))
        return Result(
            model, bool(dropped), KeepOutputsReport(dropped_outputs=next(names), dropped_inputs=next(names))
        )
