"""Extracting part of a model as a model of its own: some modules, or what lies between tensors."""

import re
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import onnx_ir as ir
from onnx_ir.passes.common import ShapeInferencePass

from onnxpass.errors import InputError, did_you_mean
from onnxpass.framework.options import read_selectors
from onnxpass.graph.purity import is_random
from onnxpass.graph.roles import Role, Roles
from onnxpass.graph.unrolling import unrolled
from onnxpass.graph.walking import (
    callees_first,
    describe,
    nested_values,
    operands,
    sorted_nodes,
    subgraphs,
    values_of,
)
from onnxpass.modules.regions import Region, nodes_between
from onnxpass.modules.selectors import find, glob_warnings, outermost
from onnxpass.modules.tree import Module, ModuleIndex
from onnxpass.passes.extract.cutting import as_model
from onnxpass.passes.infer_shapes import InferShapes
from onnxpass.passes.inline_functions import InlineFunctions
from onnxpass.tensors.tiles import SMALL_ELEMENTS


class Extract(NamedTuple):
    """An extracted part.

    Attributes:
        model: The part, which shares its weights with the original.
        calls: How often the original calls the module. The part holds the first call.
    """

    model: ir.Model
    modules: tuple[Module, ...] = ()
    calls: int = 1
    warnings: tuple[str, ...] = ()


def extract(model: ir.Model, selectors: str | Sequence[str]) -> Extract:
    """Copy these modules, and what lies between them. Values keep their names, and `model` is not changed."""
    model = unrolled(model).clone()
    texts = read_selectors(selectors)
    index, modules = _find_modules(model, texts)
    if any(owner is not model.graph for module in modules for owner, _ in index.sites[module]):
        InlineFunctions()(model)
    _infer_types(model)
    index, modules = _find_modules(model, texts)
    if index.root in modules:
        return Extract(as_model(model, list(model.graph), model.graph.outputs, index.roles), (index.root,))
    calls = [index.call_sites(module) for module in modules]
    own = {node for regions in calls for node in regions[0].nodes if node.graph is model.graph}
    if len(modules) > 1:
        own |= nodes_between(own, lambda node: True)
    nodes = [node for node in model.graph if node in own]
    if not (results := Region(model.graph, (), nodes, "", "").results(index.roles)):
        raise InputError(f"the model uses no result of {modules[0].path!r}; choose another module")
    extracted = as_model(model, nodes, results, index.roles, name=modules[0].path)
    return Extract(extracted, tuple(modules), max(map(len, calls)), tuple(glob_warnings(texts)))


def extract_between(model: ir.Model, starts: Sequence[str], ends: Sequence[str]) -> Extract:
    """Copy what computes the tensors `ends` from the tensors `starts` and the model's inputs.

    Without `ends`, the part ends at those of the model's outputs that depend on `starts`.
    """
    model = unrolled(model).clone()
    bodies = {v.name: f.name for f in model.functions.values() for v in nested_values(f.graph)}
    if not {*starts, *ends} <= {value.name for value in values_of(model.graph)}:
        InlineFunctions()(model)
    _infer_types(model)
    given = _values_named(model.graph, starts, bodies)
    wanted = _results(model.graph, given, _values_named(model.graph, ends, bodies))
    roles = Roles(model)
    extracted = as_model(model, list(model.graph), wanted, roles, given=given)
    if unread := set(starts) - {value.name for value in extracted.graph.inputs}:
        raise InputError(f"{wanted[0].name!r} is not computed from {min(unread)!r}; check --from and --to")
    _refuse_repeated_randomness(model, given, extracted.graph)
    _sort_inputs(extracted.graph, [*given, *model.graph.inputs])
    passing = [repr(value.name) for value in _skip_connections(model.graph, given, extracted.graph, roles)]
    warning = (
        f"the part repeats work from before the cut; to avoid that, add {', '.join(passing[:4])} to --from"
    )
    return Extract(extracted, warnings=(warning,) if passing else ())


def _results(graph: ir.Graph, given: list[ir.Value], named: list[ir.Value]) -> list[ir.Value]:
    """Return the part's outputs: the `named` values, or else the graph's outputs that depend on `given`."""
    if both := [value.name for value in named if value in given]:
        raise InputError(f"{both[0]!r} is given to both --from and --to; choose two tensors")
    if named:
        return named
    following = set(given)
    for node in graph:
        if not following.isdisjoint(operands(node)):
            following.update(node.outputs)
    outputs = [value for value in graph.outputs if value in following and value not in given]
    if not outputs:
        raise InputError(
            f"no output is computed from {given[0].name!r}; choose an earlier tensor, or add --to"
        )
    return outputs


def _sort_inputs(part: ir.Graph, order: Sequence[ir.Value]) -> None:
    """Put the part's inputs in the order of their originals, with any others last."""
    places = {value.name: place for place, value in enumerate(dict.fromkeys(order))}
    inputs = sorted(part.inputs, key=lambda value: places.get(value.name, len(places)))
    part.inputs.clear()
    part.inputs.extend(inputs)


def _refuse_repeated_randomness(model: ir.Model, given: Sequence[ir.Value], part: ir.Graph) -> None:
    """Refuse a part that reruns a random op from before the cut, which would draw other numbers."""
    computed = {
        value.name for node in part for value in node.outputs if value.uses() or value.is_graph_output()
    }
    random: set[ir.OperatorIdentifier] = set()

    def draws(node: ir.Node) -> bool:
        inner = (each for graph in subgraphs(node) for each in graph)
        return is_random(node) or node.op_identifier() in random or any(map(draws, inner))

    for function in callees_first(model):
        if any(map(draws, function)):
            random.add(function.identifier())
    before = sorted_nodes(model.graph, filter(None, (value.producer() for value in given)))
    if again := [v.name for node in before if draws(node) for v in node.outputs if v.name in computed]:
        raise InputError(
            "the part would draw other random numbers than those before the cut; "
            f"add {', '.join(map(repr, again[:4]))} to --from"
        )


def _skip_connections(
    graph: ir.Graph, given: Sequence[ir.Value], part: ir.Graph, roles: Roles
) -> list[ir.Value]:
    """Return the activations that bypass the cut, and that the part recomputes with large weights."""
    before = set(sorted_nodes(graph, filter(None, (value.producer() for value in given))))
    computed = {value.name for node in part for value in node.outputs}
    copied = [node for node in graph if any(value.name in computed for value in node.outputs)]
    costly = set(filter(_is_large, graph.initializers.values()))
    consumed: dict[ir.Value | None, None] = {}
    for node in copied:
        if node not in before:
            consumed |= dict.fromkeys(operands(node))
        elif not costly.isdisjoint(operands(node)):
            costly.update(node.outputs)
    return [value for value in consumed if value in costly and _is_float_activation(value, roles)]


def _is_large(weight: ir.Value) -> bool:
    return weight.const_value is not None and weight.const_value.size > SMALL_ELEMENTS


def _is_float_activation(value: ir.Value, roles: Roles) -> bool:
    return roles.of(value) is Role.ACTIVATION and value.dtype is not None and value.dtype.is_floating_point()


def _values_named(graph: ir.Graph, names: Sequence[str], bodies: Mapping[str | None, str]) -> list[ir.Value]:
    """Return the values of these names. `bodies` has the function in which a name stood before inlining."""
    values = {value.name or "": value for value in values_of(graph)}
    if missing := [name for name in names if name not in values]:
        raise InputError(_why_missing(missing[0], graph, values, bodies))
    return [values[name] for name in dict.fromkeys(names)]


def _why_missing(
    name: str, graph: ir.Graph, present: Collection[str], bodies: Mapping[str | None, str]
) -> str:
    if owner := _holder_of(graph, name):
        return (
            f"{name!r} lies in a subgraph of {describe(owner)}, where no cut can pass; "
            "choose one of that node's inputs or outputs"
        )
    if name in bodies:
        copy = next((other for other in present if other.endswith(f".{name}")), None)
        way_out = f"name that of one call, such as {copy!r}" if copy else "choose a tensor outside it"
        return f"{name!r} lies in the body of function {bodies[name]!r}; {way_out}"
    hint = did_you_mean(name, present) or "; --from and --to take tensors, and --module takes modules"
    return f"the model has no tensor {name!r}{hint}"


def _holder_of(graph: ir.Graph, name: str) -> ir.Node | None:
    """Return the If, Loop or Scan in which a value of this name lies."""
    inner = ((node, value) for node in graph for top in subgraphs(node) for value in nested_values(top))
    return next((node for node, value in inner if value.name == name), None)


def _infer_types(model: ir.Model) -> None:
    """Annotate the model's values, since any of them may become an input or an output."""
    InferShapes()(model)
    if any(value.uses() and _lacks_type_or_rank(value) for node in model.graph for value in node.outputs):
        # ONNX's own inference also knows Loop, Scan, sequences and rare ops. It only annotates.
        ShapeInferencePass(check_type=False, strict_mode=False, data_prop=False)(model)
        InferShapes()(model)


def _lacks_type_or_rank(value: ir.Value) -> bool:
    return value.type is None or (isinstance(value.type, ir.TensorType) and value.shape is None)


def _find_modules(model: ir.Model, selectors: Sequence[str]) -> tuple[ModuleIndex, list[Module]]:
    """Return the module index and the selected modules. Only a range or a glob may match several."""
    index = ModuleIndex(model, find_blocks=True)
    found: set[Module] = set()
    if not index.root.children:
        raise InputError("the model records no modules, and no block repeats; cut it with --from and --to")
    for selector in selectors or [""]:
        matches = outermost(index.root, find(index.root, selector))
        if len(matches) > 1 and not re.search(r"\.\.|[*?[]", selector):
            paths = ", ".join(module.path for module in matches[:4]) + (", ..." if matches[4:] else "")
            raise InputError(
                f"{selector!r} matches {len(matches)} modules ({paths}); give the path of one, or a range"
            )
        found.update(matches)
    return index, outermost(index.root, found)
