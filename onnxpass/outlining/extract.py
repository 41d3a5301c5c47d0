"""One instance of a module as a model of its own."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import ShapeInferencePass

from onnxpass.analysis.graphs import (
    dependency_order,
    nested_graphs,
    nested_nodes,
    operands,
    producers,
    subgraphs,
)
from onnxpass.analysis.modules import Module, ModuleIndex
from onnxpass.analysis.regions import Region
from onnxpass.analysis.repeats import split_repeats
from onnxpass.analysis.roles import Role, Roles
from onnxpass.analysis.scopes import Scope, scope_of
from onnxpass.analysis.selectors import find, outermost
from onnxpass.analysis.shapes.dims import Dim
from onnxpass.errors import InputError
from onnxpass.passes.infer_shapes import InferShapes
from onnxpass.passes.inline_functions import InlineFunctions
from onnxpass.rewrite.copying import Copier
from onnxpass.rewrite.editing import Names, successor_of


class Extract(NamedTuple):
    """`model` holds the first of the module's `calls`, and shares its weights with the original."""

    model: ir.Model
    module: Module
    calls: int


def extract(model: ir.Model, selector: str) -> Extract:
    """Copy the one module that `selector` names. Values keep their names, and `model` is not changed."""
    model = model.clone()
    module, sites = _find_one(model, selector)
    if any(owner is not model.graph for owner, _ in sites):
        InlineFunctions()(model)
        module, sites = _find_one(model, selector)
    _infer_types(model)
    roles = Roles(model)
    calls = _calls(model.graph, sites[0][1], roles) if module.path else [list(model.graph)]
    results = _results(calls[0], roles) if module.path else list(model.graph.outputs)
    if not results:
        raise InputError(f"the model uses no result of {module.path!r}; choose another module")
    graph = _Cutter(model, calls[0], roles).graph(results, module.path or "main")
    extracted = ir.Model(
        graph,
        ir_version=model.ir_version,
        producer_name=model.producer_name,
        producer_version=model.producer_version,
        functions=_functions_called(graph, model),
    )
    return Extract(extracted, module, len(calls))


def _infer_types(model: ir.Model) -> None:
    InferShapes()(model)
    if any(value.uses() and _is_open(value) for node in model.graph for value in node.outputs):
        # ONNX's own inference also knows Loop, Scan, sequences and rare ops. It only annotates.
        ShapeInferencePass(check_type=False, strict_mode=False, data_prop=False)(model)
        InferShapes()(model)


def _is_open(value: ir.Value) -> bool:
    return value.type is None or (isinstance(value.type, ir.TensorType) and value.shape is None)


def _find_one(model: ir.Model, selector: str) -> tuple[Module, list[tuple[ir.Graph, Scope]]]:
    index = ModuleIndex(model)
    if not index.root.children:
        raise InputError("the model records no modules; export it again, and keep its metadata")
    matches = outermost(index.root, find(index.root, selector))
    if len(matches) > 1:
        paths = ", ".join(module.path for module in matches[:4]) + (", ..." if matches[4:] else "")
        raise InputError(f"{selector!r} matches {len(matches)} modules ({paths}); give the path of one")
    return matches[0], list(index.sites[matches[0]])


def _calls(main: ir.Graph, scope: Scope, roles: Roles) -> list[list[ir.Node]]:
    """The nodes of each call, from the outermost graph that has any."""
    for graph in nested_graphs(main):
        if own := {node for node in graph if scope_of(node)[: len(scope)] == scope}:
            own.update(_strays_within(graph, own))
            return split_repeats(Region(graph, scope, [node for node in graph if node in own], "", ""), roles)
    return [[]]


def _strays_within(graph: ir.Graph, own: set[ir.Node]) -> set[ir.Node]:
    """The nodes that lost their scope in a rewrite, and lie on a path from the module back into it."""
    fed: set[ir.Node] = set()
    for node in graph:
        if not scope_of(node) and any(source in own or source in fed for source in producers(node)):
            fed.add(node)
    needed: set[ir.Node] = set()
    for node in reversed(graph):
        if node in own or node in needed:
            needed.update(fed.intersection(producers(node)))
    return needed


def _results(nodes: Sequence[ir.Node], roles: Roles) -> list[ir.Value]:
    """What the rest of the model reads. Sizes and weights that it only shares are left out if possible."""
    inside = {*nodes, *_nodes_inside(nodes)}
    used = [
        value
        for node in nodes
        for value in node.outputs
        if value.is_graph_output() or not inside.issuperset(value.consumers())
    ]
    return [value for value in used if roles.of(value) is Role.ACTIVATION] or used


def _nodes_inside(nodes: Iterable[ir.Node]) -> list[ir.Node]:
    return [inner for node in nodes for top in subgraphs(node) for inner in nested_nodes(top)]


def _functions_called(graph: ir.Graph, model: ir.Model) -> list[ir.Function]:
    """Also drops the opset imports that only the other functions needed."""
    called: dict[ir.OperatorIdentifier, ir.Function] = {}
    domains, pending = {""}, [graph]
    for root in pending:
        for node in nested_nodes(root):
            domains.add(node.domain)
            if (key := node.op_identifier()) in model.functions and key not in called:
                called[key] = model.functions[key]
                pending.append(called[key].graph)
    graph.opset_imports.update({d: version for d, version in model.opset_imports.items() if d in domains})
    return [function for key, function in model.functions.items() if key in called]


class _Cutter(Copier):
    """Copies the nodes, with the weights and the size arithmetic that they need from outside."""

    def __init__(self, model: ir.Model, nodes: Sequence[ir.Node], roles: Roles) -> None:
        super().__init__()
        self._own, self._roles, self._names = dict.fromkeys(nodes), roles, Names.of_values(model)
        self._graph = ir.Graph([], [], nodes=[])
        self._read = {v for node in nodes if roles.of_node(node) is not Role.SIZE for v in node.inputs}
        # For each size, an axis of an input that surely has it.
        self._axes: dict[Dim, tuple[ir.Value, int]] = {}

    def graph(self, results: Sequence[ir.Value], name: str) -> ir.Graph:
        live = set(self._ordered(results))
        order = self._ordered([*(v for node in self._own for v in node.outputs if v in live), *results])
        for value in order:
            if not self._is_computed(value) and not self._is_size(value):
                self._add_given(value)
        for value in order:
            if value in self.copies:
                continue
            node = value.producer()
            if node is not None and self._is_computed(value):
                self._graph.append(self.copy_node(node))
            elif not self._read_from_inputs(value):
                self._add_given(value)
        self._graph.outputs.extend(self._typed(value) for value in results)
        self._graph.name = name
        return self._graph

    def name_for(self, value: ir.Value) -> str:
        return value.name or ""

    def annotate(self, copy: ir.Node, node: ir.Node) -> None:
        copy.name = node.name
        copy.metadata_props.update(node.metadata_props)

    def _ordered(self, values: Iterable[ir.Value]) -> list[ir.Value]:
        return dependency_order(values, self._needs, lambda v: InputError(f"{v.name!r} depends on itself"))

    def _is_size(self, value: ir.Value) -> bool:
        return self._roles.of(value) is Role.SIZE

    def _is_computed(self, value: ir.Value) -> bool:
        """Whether the new model computes the value. It never takes a tensor just to read its shape."""
        node = value.producer()
        if node is None:
            return False
        if self._roles.is_size_read(value):
            source = _measured(value)
            return source is not None and (source.producer() in self._own or source in self._read)
        return node in self._own or self._roles.of(value) is not Role.ACTIVATION

    def _needs(self, value: ir.Value) -> list[ir.Value]:
        node = value.producer()
        return [v for v in operands(node) if v is not None] if node and self._is_computed(value) else []

    def _add_given(self, value: ir.Value) -> None:
        self.copies[value] = copy = successor_of(value)
        if value.is_initializer():
            copy.const_value = value.const_value
            self._graph.register_initializer(copy)
        if value.is_graph_input() or not value.is_initializer():
            self._graph.inputs.append(self._typed(value))
            for axis, size in enumerate(self._roles.inference.fact(value).shape or ()):
                self._axes.setdefault(size, (copy, axis))

    def _typed(self, value: ir.Value) -> ir.Value:
        copy = self.copies[value]
        if copy is None or copy.type is None:
            raise InputError(
                f"the type of {value.name!r}, at the module's edge, is unknown; add its value_info"
            )
        return copy

    def _read_from_inputs(self, value: ir.Value) -> bool:
        """Compute a size that was read from a tensor outside, if inputs surely have axes of that size."""
        _, shape, sizes, _ = self._roles.inference.fact(value)
        if not sizes or not all(isinstance(size, int) or size in self._axes for size in sizes):
            return False
        parts = []
        for size in sizes:
            if isinstance(size, int):
                parts.append(self._constant([size]))
            else:
                source, axis = self._axes[size]
                parts.append(self._add("Gather", self._add("Shape", source), self._constant([axis])))
        result = self._add("Concat", *parts, axis=0)
        if shape == ():
            result = self._add("Gather", result, self._constant(0))
        result.name, result.type, result.shape = value.name, value.type, value.shape
        self.copies[value] = result
        return True

    def _constant(self, numbers: int | list[int]) -> ir.Value:
        return self._add("Constant", value=ir.tensor(np.array(numbers, np.int64)))

    def _add(self, op_type: str, *inputs: ir.Value, **attributes: Any) -> ir.Value:
        name = self._names.fresh("size")
        self._graph.append(ir.node(op_type, inputs, attributes, outputs=[ir.Value(name=name)], name=name))
        return self._graph[-1].outputs[0]


def _measured(value: ir.Value) -> ir.Value | None:
    """The tensor that a size is read from, by Shape or Size and perhaps a Gather or Squeeze."""
    node = value.producer()
    if node is not None and node.op_type in ("Gather", "Squeeze") and node.inputs[0] is not None:
        node = node.inputs[0].producer()
    return node.inputs[0] if node else None
