"""Splitting a function into as few copies as it takes for a pass to treat its calls differently.

layers.0  layers.1  layers.2                  layers.0  layers.2      layers.1
    └─────────┼─────────┘           →             └─────────┘             │
            Block                                    Block             Block_1     (labelled)
"""

from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from typing import TypeVar

import onnx_ir as ir

from onnxpass.errors import PassError
from onnxpass.graph.names import Names, without_number
from onnxpass.graph.plugins import is_plugin
from onnxpass.graph.scopes import Scope, absolute_scope, scope_of
from onnxpass.graph.walking import all_nodes, subgraphs

Label = TypeVar("Label", bound=Hashable)


def function_names(model: ir.Model) -> Names:
    """Return the names that a new function must avoid: those of functions and of ops."""
    return Names([*(f.name for f in model.functions.values()), *(node.op_type for node in all_nodes(model))])


def add_copy(model: ir.Model, function: ir.Function, names: Names) -> ir.Function:
    """Add a copy of the function as `Name_1`, which nothing calls yet."""
    copy, stem = function.clone(), without_number(function.name)
    copy.name = names.fresh(stem if stem in names else function.name)
    model.functions[copy.identifier()] = copy
    return copy


def label_nodes(model: ir.Model, label: Callable[[ir.Node, Scope], Label | None]) -> dict[ir.Node, Label]:
    """Return `label(node, scope)` for each node where that is not None.

    A function whose calls give a node different labels is split, so that each node has one.
    """
    # A variant is a body with the labels of its ops, and the variants of its calls, by position.
    variants: dict[tuple[ir.Graph, tuple[Label | int | None, ...]], int] = {}
    uses: Counter[int] = Counter()

    def visit(root: ir.Graph, call: Scope | None) -> int:
        entries: list[Label | int | None] = []
        for node, local in _scoped_nodes(root, ()):
            scope = local if call is None else absolute_scope(local, call)
            callee = model.functions.get(node.op_identifier())
            entries.append(label(node, scope) if callee is None else visit(callee.graph, scope))
        number = variants.setdefault((root, tuple(entries)), len(variants))
        uses[number] += 1
        return number

    visit(model.graph, None)
    functions = {f.graph: f for f in model.functions.values()}
    names = function_names(model)
    bodies: dict[int, ir.Function] = {}
    taken: set[ir.Graph] = set()
    for (root, _), number in sorted(variants.items(), key=lambda entry: -uses[entry[1]]):
        if (function := functions.get(root)) is not None:
            if root in taken and is_plugin(function):
                raise PassError(f"the calls of the plugin {function.name} share one body; select all or none")
            bodies[number] = add_copy(model, function, names) if root in taken else function
            taken.add(root)
    labels = {}
    for (root, entries), number in variants.items():
        nodes = _scoped_nodes(bodies[number].graph if number in bodies else root, ())
        for (node, _), entry in zip(nodes, entries, strict=True):
            if node.op_identifier() in model.functions:
                node.op_type = bodies[entry].name  # type: ignore[index]
            elif entry is not None:
                labels[node] = entry
    return labels  # type: ignore[return-value]


def _scoped_nodes(graph: ir.Graph, outer: Scope) -> Iterator[tuple[ir.Node, Scope]]:
    """Yield each node, subgraphs included, with its scope or else that of the node around it."""
    for node in graph:
        scope = scope_of(node) or outer
        yield node, scope
        for inner in subgraphs(node):
            yield from _scoped_nodes(inner, scope)
