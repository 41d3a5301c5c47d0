"""Part of a model as a model of its own: some modules, or what lies between tensors."""

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import onnx_ir as ir
from onnx_ir.passes.common import ShapeInferencePass

from onnxpass.errors import InputError, did_you_mean
from onnxpass.framework.options import read_selectors
from onnxpass.graph.purity import is_random
from onnxpass.graph.roles import Role, Roles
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
    """`model` shares its weights with the original. It has the first of a module's `calls`."""

    model: ir.Model
    modules: tuple[Module, ...] = ()
    calls: int = 1
    warnings: tuple[str, ...] = ()


def extract(model: ir.Model, selectors: str | Sequence[str]) -> Extract:
    """Copy these modules, and what lies between them. Values keep their names, and `model` is not changed."""
    model, texts = model.clone(), read_selectors(selectors)
    index, modules = _find(model, texts)
    if any(owner is not model.graph for module in modules for owner, _ in index.sites[module]):
        InlineFunctions()(model)
    _infer_types(model)
    index, modules = _find(model, texts)
    if index.root in modules:
        return Extract(as_model(model, list(model.graph), model.graph.outputs, index.roles), (index.root,))
    calls = [index.call_sites(module) for module in modules]
    own = {node for regions in calls for node in regions[0].nodes if node.graph is model.graph}
    own |= nodes_between(own, lambda node: True) if len(modules) > 1 else set()
    nodes = [node for node in model.graph if node in own]
    if not (results := Region(model.graph, (), nodes, "", "").results(index.roles)):
        raise InputError(f"the model uses no result of {modules[0].path!r}; choose another module")
    extracted = as_model(model, nodes, results, index.roles, name=modules[0].path)
    return Extract(extracted, tuple(modules), max(map(len, calls)), tuple(glob_warnings(texts)))


def extract_between(model: ir.Model, starts: Sequence[str], ends: Sequence[str]) -> Extract:
    """Copy what computes `ends` from `starts` and the model's inputs. By default, the outputs after."""
    model = model.clone()
    bodies = {v.name: f.name for f in model.functions.values() for v in nested_values(f.graph)}
    if not {*starts, *ends} <= {value.name for value in values_of(model.graph)}:
        InlineFunctions()(model)
    _infer_types(model)
    given, wanted = (_named(model.graph, names, bodies) for names in (starts, ends))
    if both := [value.name for value in wanted if value in given]:
        raise InputError(f"{both[0]!r} is given to both --from and --to; choose two tensors")
    following = set(given)
    for node in model.graph:
        following.update(() if following.isdisjoint(operands(node)) else node.outputs)
    wanted = wanted or [value for value in model.graph.outputs if value in following and value not in given]
    if not wanted:
        raise InputError(f"no output is computed from {starts[0]!r}; choose an earlier tensor, or add --to")
    roles = Roles(model)
    extracted = as_model(model, list(model.graph), wanted, roles, given=given)
    if unread := set(starts) - {value.name for value in extracted.graph.inputs}:
        raise InputError(f"{wanted[0].name!r} is not computed from {min(unread)!r}; check --from and --to")
    _refuse_drawing_again(model, given, extracted.graph)
    places = {value.name: place for place, value in enumerate(dict.fromkeys([*given, *model.graph.inputs]))}
    inputs = sorted(extracted.graph.inputs, key=lambda value: places.get(value.name, len(places)))
    extracted.graph.inputs.clear()
    extracted.graph.inputs.extend(inputs)
    passing = [repr(value.name) for value in _skip_connections(model.graph, given, extracted.graph, roles)]
    warning = (
        f"the part repeats work from before the cut; to avoid that, add {', '.join(passing[:4])} to --from"
    )
    return Extract(extracted, warnings=(warning,) if passing else ())


def _refuse_drawing_again(model: ir.Model, given: Sequence[ir.Value], part: ir.Graph) -> None:
    """A random op that led to the cut would give the part other numbers than those behind its inputs."""
    computed = {
        value.name for node in part for value in node.outputs if value.uses() or value.is_graph_output()
    }
    random: set[ir.OperatorIdentifier] = set()

    def draws(node: ir.Node) -> bool:
        inner = (each for graph in subgraphs(node) for each in graph)
        return is_random(node) or node.op_identifier() in random or any(map(draws, inner))

    for function in callees_first(model):
        random.update([function.identifier()] if any(map(draws, function)) else [])
    before = sorted_nodes(model.graph, filter(None, (value.producer() for value in given)))
    if again := [v.name for node in before if draws(node) for v in node.outputs if v.name in computed]:
        raise InputError(
            "the part would draw other random numbers than those before the cut; "
            f"add {', '.join(map(repr, again[:4]))} to --from"
        )


def _skip_connections(
    graph: ir.Graph, given: Sequence[ir.Value], part: ir.Graph, roles: Roles
) -> list[ir.Value]:
    """The activations from before the cut that the part computes again, with large weights, and reads."""
    before = set(sorted_nodes(graph, filter(None, (value.producer() for value in given))))
    computed = {value.name for node in part for value in node.outputs}
    costly = {
        v
        for v in graph.initializers.values()
        if v.const_value is not None and v.const_value.size > SMALL_ELEMENTS
    }
    read: dict[ir.Value | None, None] = {}
    for node in graph:
        if any(value.name in computed for value in node.outputs):
            if node not in before:
                read |= dict.fromkeys(operands(node))
            elif not costly.isdisjoint(operands(node)):
                costly.update(node.outputs)
    return [
        value for value in read if value in costly and roles.of(value) is Role.ACTIVATION and _is_float(value)
    ]


def _is_float(value: ir.Value) -> bool:
    return value.dtype is not None and value.dtype.is_floating_point()


def _named(graph: ir.Graph, names: Sequence[str], bodies: Mapping[str | None, str]) -> list[ir.Value]:
    """The values of these names. `bodies` has the function in which each name stood before inlining."""
    values = {value.name or "": value for value in values_of(graph)}
    for name in names:
        if name not in values and (owner := _holder_of(graph, name)):
            raise InputError(
                f"{name!r} lies in a subgraph of {describe(owner)}, where no cut can pass; "
                "choose one of that node's inputs or outputs"
            )
        if name not in values and name in bodies:
            copy = next((other for other in values if other.endswith(f".{name}")), None)
            way_out = f"name that of one call, such as {copy!r}" if copy else "choose a tensor outside it"
            raise InputError(f"{name!r} lies in the body of function {bodies[name]!r}; {way_out}")
        if name not in values:
            hint = did_you_mean(name, values) or "; --from and --to take tensors, and --module takes modules"
            raise InputError(f"the model has no tensor {name!r}{hint}")
    return [values[name] for name in dict.fromkeys(names)]


def _holder_of(graph: ir.Graph, name: str) -> ir.Node | None:
    """The If, Loop or Scan in which a value of this name lies."""
    inner = ((node, value) for node in graph for top in subgraphs(node) for value in nested_values(top))
    return next((node for node, value in inner if value.name == name), None)


def _infer_types(model: ir.Model) -> None:
    InferShapes()(model)
    if any(value.uses() and _is_open(value) for node in model.graph for value in node.outputs):
        # ONNX's own inference also knows Loop, Scan, sequences and rare ops. It only annotates.
        ShapeInferencePass(check_type=False, strict_mode=False, data_prop=False)(model)
        InferShapes()(model)


def _is_open(value: ir.Value) -> bool:
    return value.type is None or (isinstance(value.type, ir.TensorType) and value.shape is None)


def _find(model: ir.Model, selectors: Sequence[str]) -> tuple[ModuleIndex, list[Module]]:
    """A selector names one module, unless it is a range or a glob."""
    index, found = ModuleIndex(model, find_blocks=True), set[Module]()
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
