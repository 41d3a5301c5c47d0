"""Refusing a captured model whose outputs depend on weights that its checkpoint lacks."""

from collections.abc import Collection, Mapping

import onnx_ir as ir

from onnxpass.exporter.hf.capture.parts import ExportPlan
from onnxpass.exporter.ignored_names import listed
from onnxpass.graph.walking import operands
from onnxpass.passes.keep_outputs import KeepOutputs


def check_missing(plan: ExportPlan, models: Mapping[str, ir.Model]) -> list[str]:
    """Refuse the unoptimized parts if an output depends on a weight that the checkpoint lacks.

    An output that the task can do without is removed instead, and a note that says so is returned.
    """
    source = plan.source
    if not source.missing:
        return []
    notes = []
    needed = set[str]()
    for model in models.values():
        by_output = _missing_by_output(model, source.missing)
        spoilt = [name for name, weights in by_output.items() if not all(map(source.ignored.covers, weights))]
        if 0 < len(spoilt) < len(by_output) and plan.leave_out(spoilt):
            KeepOutputs([name for name in by_output if name not in spoilt])(model)
            lacking = sorted(set[str]().union(*map(by_output.pop, spoilt)))
            notes.append(f"{listed(spoilt)} is left out, since the checkpoint lacks {listed(lacking)}")
        needed.update(*by_output.values())
    source.ignored.refuse_others(
        needed,
        f"{source.model.name_or_path} lacks weights for {source.task.name}, which would be random",
        "check --task, use a complete checkpoint",
    )
    return notes


def _missing_by_output(model: ir.Model, missing: Collection[str]) -> dict[str, set[str]]:
    """Map each output of an unoptimized export to the missing weights that it is computed from."""
    graph = model.graph
    sources = {value: {name} for name, value in graph.initializers.items() if name in missing}
    for node in graph if sources else ():
        if names := set[str]().union(*(sources[value] for value in operands(node) if value in sources)):
            sources.update(dict.fromkeys(node.outputs, names))
    return {value.name or "": sources.get(value, set()) for value in graph.outputs}
