"""Making inner values outputs of the model, also from inside a shared body.

The body gets one more output, which only the call that was asked for hands on.
"""

import dataclasses
from collections.abc import Iterator
from typing import Annotated, NamedTuple

import onnx_ir as ir

from onnxpass.errors import InputError, did_you_mean
from onnxpass.framework.base import Pass, Report, Result
from onnxpass.framework.options import Selectors, read_selectors
from onnxpass.framework.traits import Goal
from onnxpass.graph.builder import Builder
from onnxpass.graph.calls import calls_by_function
from onnxpass.graph.inference import infer_model
from onnxpass.graph.names import Names
from onnxpass.graph.scopes import Scope, absolute_scope, scope_of
from onnxpass.graph.walking import is_pinned, nested_values, root_graphs, values_of
from onnxpass.modules.selectors import selected_modules
from onnxpass.passes.infer_shapes import annotate


@dataclasses.dataclass(frozen=True, kw_only=True)
class AddOutputsReport(Report):
    added: tuple[str, ...]


class _Run(NamedTuple):
    """One run of a body: the calls that lead to it, outermost first, and the scope of the last."""

    calls: tuple[ir.Node, ...]
    scope: Scope


class AddOutputs(Pass, built_in=True):
    """Make tensors, or the results of modules, outputs of the model too."""

    names: Annotated[Selectors, "names of tensors, or selectors of modules"]

    def declared_goal(self) -> Goal:
        return Goal(changes_interface=True)

    def call(self, model: ir.Model) -> Result[AddOutputsReport]:
        runs = _runs_by_root(model)
        wanted = [found for word in read_selectors(self.names) for found in _find(model, word, runs)]
        outputs, build, added = model.graph.outputs, Builder(Names.of_values(model)), []
        for name, inner, run in wanted:
            value = _bring_out(model, inner, run, build)
            if not any(output.name == name for output in outputs) and (
                name != value.name or value not in outputs
            ):
                added.append(value if name == value.name else _named_copy(model.graph, value, name, build))
                outputs.append(added[-1])
        inference = infer_model(model)
        for value in added:
            annotate(value, inference.fact(value))
            if value.type is None:
                raise InputError(
                    f"the type of {value.name!r} is unknown, and an output needs one; add its value_info"
                )
        unranked = (v.name for v in added if v.shape is None and isinstance(v.type, ir.TensorType))
        warnings = tuple(
            f"the rank of {name!r} is unknown, so the ONNX checker will reject the file" for name in unranked
        )
        report = AddOutputsReport(added=tuple(value.name or "" for value in added), warnings=warnings)
        return Result(model, bool(added), report)


def _runs_by_root(model: ir.Model) -> dict[ir.Graph, list[_Run]]:
    """Calls inside an If or a Loop are left out: nothing can be handed out of those."""
    runs: dict[ir.Graph, list[_Run]] = {root: [] for root in root_graphs(model)}

    def visit(root: ir.Graph, run: _Run) -> None:
        runs[root].append(run)
        for node in root:
            if (function := model.functions.get(node.op_identifier())) is not None:
                scope = absolute_scope(scope_of(node), run.scope) if run.calls else scope_of(node)
                visit(function.graph, _Run((*run.calls, node), scope))

    visit(model.graph, _Run((), ()))
    return runs


def _find(
    model: ir.Model, word: str, runs: dict[ir.Graph, list[_Run]]
) -> Iterator[tuple[str, ir.Value, _Run]]:
    """Each value that a word means, with the output's name. A tensor of the main graph comes first."""
    for root, own_runs in runs.items():
        for value in (value for value in dict.fromkeys(values_of(root)) if value.name == word and own_runs):
            for run in own_runs:
                yield ".".join([*(call.name or call.op_type for call in run.calls), word]), value, run
            return
    tensors = {value.name or "" for root in runs for value in nested_values(root)}
    if word in tensors:
        raise InputError(
            f"{word!r} is inside an If or a Loop, from where it cannot be an output; choose another"
        )
    try:
        modules = selected_modules(model, [word])
    except InputError as error:
        raise InputError(f"no tensor is called {word!r}, and {error}{did_you_mean(word, tensors)}") from None
    for module in modules:
        found = [
            (value, run)
            for call in module.calls
            for run in runs.get(call.region.graph, ())
            if not run.calls or absolute_scope(call.region.scope, run.scope)[-1].path == module.path
            for value in call.outputs
        ]
        if not found:
            raise InputError(f"{module.path!r} has no result outside an If or a Loop; choose another module")
        for index, (value, run) in enumerate(found):
            yield f"{module.path}.output" + (f"_{index}" if len(found) > 1 else ""), value, run


def _bring_out(model: ir.Model, value: ir.Value, run: _Run, build: Builder) -> ir.Value:
    """The value of the main graph that holds `value` in this run."""
    for call in reversed(run.calls):
        function = model.functions[call.op_identifier()]
        if value not in function.outputs:
            if is_pinned(function):
                raise InputError(f"{function.name} is pinned, and cannot get another output; inline it first")
            if value.producer() is None:
                value = build.into(function.append).identity(value, "output")
            function.outputs.append(value)
        for each in calls_by_function(model)[function]:
            each.resize_outputs(len(function.outputs))
            for output in each.outputs:
                output.name = output.name or build.fresh_name(f"{each.name or function.name}.unused")
        value = call.outputs[function.outputs.index(value)]
    return value


def _named_copy(graph: ir.Graph, value: ir.Value, name: str, build: Builder) -> ir.Value:
    if not value.uses() and not value.is_graph_output() and value.producer() is not None:
        value.name = build.fresh_name(name)
        return value
    return build.into(graph.append).identity(value, name)
