"""The `keep-outputs` pass."""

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


class KeepOutputs(Pass, built_in=True, needs_layers=True):
    """Keep these outputs, and drop the others with the nodes, weights and inputs that only they need.

    Raises:
        InputError: A name matches no output.

    Example:
        passes.KeepOutputs(["logits"])(model)
    """

    names: Annotated[PortNames, "names or globs of outputs"]

    def declared_goal(self) -> Goal:
        return Goal(changes_interface=True)

    def call(self, model: ir.Model) -> Result[KeepOutputsReport]:
        graph = model.graph
        if not self.names:
            raise InputError("give the outputs to keep, such as logits")
        kept = matching_names(self.names, graph.outputs, "output")
        dropped = [value for value in graph.outputs if value.name not in kept]
        used = list(filter(is_needed, graph.inputs))
        if dropped:
            _prune(model, [value for value in graph.outputs if value.name in kept], dropped)
        unused = [value for value in used if not is_needed(value)]
        for value in unused:
            graph.inputs.remove(value)
            graph.initializers.pop(value.name or "", None)
        report = KeepOutputsReport(dropped_outputs=_names(dropped), dropped_inputs=_names(unused))
        return Result(model, bool(dropped), report)


def _prune(model: ir.Model, outputs: list[ir.Value], dropped: list[ir.Value]) -> None:
    """Set the model's outputs, and remove what only the dropped ones needed.

    It takes rounds: a body loses an output, then an input, which frees an earlier call's output, and so on.
    """
    while True:
        nodes_before = count_nodes(model)
        with analyzed(model) as rewriter:
            model.graph.outputs.clear()
            model.graph.outputs.extend(outputs)
            rewriter.pruner.release(dropped)
            drop_outputs(rewriter)
        if count_nodes(model) == nodes_before:
            return


def _names(values: list[ir.Value]) -> tuple[str, ...]:
    return tuple(value.name or "" for value in values)
