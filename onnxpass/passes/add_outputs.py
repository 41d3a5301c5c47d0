"""The `add-outputs` pass.

A value inside a function's body becomes one more output of the function. Only the calls that were asked for
pass it on to the model's outputs.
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
from onnxpass.modules.tree import Module
from onnxpass.passes.infer_shapes import annotate


@dataclasses.dataclass(frozen=True, kw_only=True)
class AddOutputsReport(Report):
    added: tuple[str, ...]


class _CallPath(NamedTuple):
    """One execution of a body: the calls that lead to it, outermost first, and the scope of the last."""

    calls: tuple[ir.Node, ...]
    scope: Scope


class _NewOutput(NamedTuple):
    """An output to add: its name, and the value that it holds in one execution of a body."""

    name: str
    value: ir.Value
    call_path: _CallPath


_CallPaths = dict[ir.Graph, list[_CallPath]]


class AddOutputs(Pass, built_in=True):
    """Make tensors, or the results of modules, outputs of the model too.

    A module's result is named `PATH.output`.

    Raises:
        InputError: A name matches nothing, or lies in an If, a Loop or a pinned function.

    Example:
        passes.AddOutputs(["model.layers.1.mlp"])(model)
    """

    names: Annotated[Selectors, "names of tensors, or selectors of modules"]

    def declared_goal(self) -> Goal:
        return Goal(changes_interface=True)

    def call(self, model: ir.Model) -> Result[AddOutputsReport]:
        call_paths = _call_paths_by_root(model)
        wanted = [each for word in read_selectors(self.names) for each in _find(model, word, call_paths)]
        added = _add_outputs(model, wanted)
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


def _call_paths_by_root(model: ir.Model) -> _CallPaths:
    """Return the executions of the main graph and of each body.

    Calls inside an If or a Loop are left out, since no value can be passed out of those.
    """
    call_paths: _CallPaths = {root: [] for root in root_graphs(model)}

    def visit(root: ir.Graph, call_path: _CallPath) -> None:
        call_paths[root].append(call_path)
        calls, outer = call_path
        for node in root:
            if (function := model.functions.get(node.op_identifier())) is not None:
                scope = absolute_scope(scope_of(node), outer) if calls else scope_of(node)
                visit(function.graph, _CallPath((*calls, node), scope))

    visit(model.graph, _CallPath((), ()))
    return call_paths


def _find(model: ir.Model, word: str, call_paths: _CallPaths) -> list[_NewOutput]:
    """Return the outputs that a word asks for. A tensor's name wins over a module's."""
    if wanted := _outputs_for_tensor(word, call_paths):
        return wanted
    tensors = {value.name or "" for root in call_paths for value in nested_values(root)}
    if word in tensors:
        raise InputError(
            f"{word!r} is inside an If or a Loop, from where it cannot be an output; choose another"
        )
    try:
        modules = selected_modules(model, [word])
    except InputError as error:
        raise InputError(f"no tensor is called {word!r}, and {error}{did_you_mean(word, tensors)}") from None
    return [output for module in modules for output in _outputs_for_module(module, call_paths)]


def _outputs_for_tensor(name: str, call_paths: _CallPaths) -> list[_NewOutput]:
    """Return an output for each execution of the first graph that has a tensor of this name."""
    for root, own in call_paths.items():
        value = next((value for value in values_of(root) if value.name == name), None)
        if value is not None and own:
            return [
                _NewOutput(".".join([*(call.name or call.op_type for call in each.calls), name]), value, each)
                for each in own
            ]
    return []


def _outputs_for_module(module: Module, call_paths: _CallPaths) -> Iterator[_NewOutput]:
    """Yield an output for each result of each call of the module."""
    found = [
        (value, each)
        for call in module.calls
        for each in call_paths.get(call.region.graph, ())
        if not each.calls or absolute_scope(call.region.scope, each.scope)[-1].path == module.path
        for value in call.outputs
    ]
    if not found:
        raise InputError(f"{module.path!r} has no result outside an If or a Loop; choose another module")
    for index, (value, call_path) in enumerate(found):
        suffix = f"_{index}" if len(found) > 1 else ""
        yield _NewOutput(f"{module.path}.output{suffix}", value, call_path)


def _add_outputs(model: ir.Model, wanted: list[_NewOutput]) -> list[ir.Value]:
    """Add the requested outputs that the model lacks, and return them."""
    outputs = model.graph.outputs
    build = Builder(Names.of_values(model))
    added = []
    for name, inner, call_path in wanted:
        value = _pass_out(model, inner, call_path, build)
        if any(output.name == name for output in outputs):
            continue
        output = value if name == value.name else _with_name(model.graph, value, name, build)
        outputs.append(output)
        added.append(output)
    return added


def _pass_out(model: ir.Model, value: ir.Value, call_path: _CallPath, build: Builder) -> ir.Value:
    """Make the value an output of each function around it, and return its counterpart in the main graph."""
    for call in reversed(call_path.calls):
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


def _with_name(graph: ir.Graph, value: ir.Value, name: str, build: Builder) -> ir.Value:
    """Return the value under this name: renamed if nothing uses it, else through an Identity."""
    if not value.uses() and not value.is_graph_output() and value.producer() is not None:
        value.name = build.fresh_name(name)
        return value
    return build.into(graph.append).identity(value, name)
