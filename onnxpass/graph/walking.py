"""Walking a model: subgraphs, captures, calls, and the order of nodes and functions."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar

import onnx_ir as ir

from onnxpass.errors import InputError

T = TypeVar("T")

# Set far above real models, and low enough that walks which recurse through nesting cannot overflow.
MAX_NESTING = 64
MAX_INLINED_NODES = 2_000_000

PINNED = "onnxpass.pinned"

_GRAPH, _GRAPHS = ir.AttributeType.GRAPH, ir.AttributeType.GRAPHS


def is_pinned(function: ir.Function) -> bool:
    """Whether something outside the model, such as a plugin, depends on this function's signature."""
    return PINNED in function.metadata_props


def graphs_in(attribute: ir.Attr) -> Sequence[ir.Graph]:
    """Return the graphs that an attribute holds. A reference holds none."""
    kind = attribute.type
    if (kind is not _GRAPH and kind is not _GRAPHS) or attribute.is_ref():
        return ()
    return (attribute.as_graph(),) if kind is _GRAPH else attribute.as_graphs()


def subgraphs(node: ir.Node) -> Sequence[ir.Graph]:
    # The plain dict and a plain loop: this runs some twenty times for each node in a pass.
    attributes = node.attributes.data.values()
    for attribute in attributes:
        if (kind := attribute.type) is _GRAPH or kind is _GRAPHS:
            return [graph for each in attributes for graph in graphs_in(each)]
    return ()


def nested_graphs(graph: ir.Graph) -> Iterator[ir.Graph]:
    """Yield the graph and every graph inside it, outer ones first."""
    pending = [graph]
    for current in pending:
        yield current
        pending.extend(inner for node in current if node.attributes.data for inner in subgraphs(node))


def nested_nodes(graph: ir.Graph) -> Iterator[ir.Node]:
    for inner in nested_graphs(graph):
        yield from inner


def values_of(graph: ir.Graph) -> list[ir.Value]:
    """Return the values that this graph defines, without those of its subgraphs."""
    return [*graph.inputs, *graph.initializers.values(), *(v for node in graph for v in node.outputs)]


def nested_values(graph: ir.Graph) -> Iterator[ir.Value]:
    for inner in nested_graphs(graph):
        yield from values_of(inner)


def root_graphs(model: ir.Model) -> list[ir.Graph]:
    """Return the main graph and the bodies of the functions."""
    return [model.graph, *(function.graph for function in model.functions.values())]


def all_graphs(model: ir.Model) -> Iterator[ir.Graph]:
    for root in root_graphs(model):
        yield from nested_graphs(root)


def all_nodes(model: ir.Model) -> Iterator[ir.Node]:
    for graph in all_graphs(model):
        yield from graph


def count_nodes(model: ir.Model) -> int:
    """Count the nodes of all graphs. A function's body counts once, however often it is called."""
    return sum(map(len, all_graphs(model)))


def called_functions(model: ir.Model) -> set[ir.OperatorIdentifier]:
    return model.functions.keys() & map(ir.Node.op_identifier, all_nodes(model)) if model.functions else set()


def captures(node: ir.Node) -> list[ir.Value]:
    """Return the values of enclosing graphs that the node's subgraphs consume, in order of first use."""
    inside = dict.fromkeys(graph for top in subgraphs(node) for graph in nested_graphs(top))
    reads = (value for graph in inside for inner in graph for value in inner.inputs)
    return list(dict.fromkeys(value for value in reads if value is not None and value.graph not in inside))


def operands(node: ir.Node) -> Sequence[ir.Value | None]:
    """Return everything that the node consumes: its inputs, then its captures."""
    return (*node.inputs, *captures(node)) if subgraphs(node) else node.inputs


def producers(node: ir.Node) -> list[ir.Node]:
    """Return the producers of the node's operands, in whatever graph they are."""
    return [p for value in operands(node) if value is not None and (p := value.producer()) is not None]


def qualified_op(node: ir.Node) -> str:
    """Return the node's op with its domain, if it has one: "Add", "com.microsoft.MatMulNBits"."""
    return f"{node.domain}.{node.op_type}" if node.domain else node.op_type


def describe(node: ir.Node) -> str:
    """Name a node for a message: its op type and its name."""
    return f"{node.op_type} {node.name or next((v.name for v in node.outputs), '')!r}"


def dependency_order(
    items: Iterable[T], needs: Callable[[T], Iterable[T]], on_cycle: Callable[[T], Exception]
) -> list[T]:
    """Sort the items and all that they need topologically, keeping the given order where possible.

    On a cycle, it raises what `on_cycle` returns for an item in it.
    """
    order: list[T] = []
    finished: dict[T, bool] = {}
    for root in items:
        if root in finished:
            continue
        finished[root] = False
        stack = [(root, iter(needs(root)))]
        while stack:
            item, remaining = stack[-1]
            for need in remaining:
                if need not in finished:
                    finished[need] = False
                    stack.append((need, iter(needs(need))))
                    break
                if not finished[need]:
                    raise on_cycle(need)
            else:
                finished[item] = True
                order.append(item)
                stack.pop()
    return order


def sorted_nodes(graph: ir.Graph, nodes: Iterable[ir.Node] | None = None) -> list[ir.Node]:
    """Return the graph's nodes, or `nodes` and their ancestors in it, in topological order."""
    return dependency_order(
        graph if nodes is None else nodes,
        lambda node: [producer for producer in producers(node) if producer.graph is graph],
        lambda node: InputError(f"the graph has a cycle through {describe(node)}; export the model again"),
    )


def callees_first(model: ir.Model) -> list[ir.Function]:
    """Return the model's functions, each after those that it calls."""

    def callees(function: ir.Function) -> list[ir.Function]:
        called = (node.op_identifier() for node in nested_nodes(function.graph))
        return [model.functions[identifier] for identifier in called if identifier in model.functions]

    return dependency_order(
        model.functions.values(),
        callees,
        lambda f: InputError(f"function {f.name!r} calls itself, which ONNX forbids; export the model again"),
    )


def check_limits(model: ir.Model) -> None:
    """Refuse a model that nests too deeply or inlines to too many nodes, without expanding it."""
    measured: dict[ir.OperatorIdentifier, tuple[int, int]] = {}

    def measure(root: ir.Graph) -> tuple[int, int]:
        size = deepest = 0
        pending = [(root, 0)]
        for graph, depth in pending:
            for node in graph:
                body_size, body_depth = measured.get(node.op_identifier(), (0, -1))
                size += 1 + body_size
                deepest = max(deepest, depth + 1 + body_depth)
                if inside := subgraphs(node):
                    pending.extend((inner, depth + 1) for inner in inside)
        if deepest > MAX_NESTING:
            raise InputError(f"subgraphs and functions nest more than {MAX_NESTING} deep; flatten the model")
        if size > MAX_INLINED_NODES:
            raise InputError(
                f"with its functions inlined the model has over {MAX_INLINED_NODES:,} nodes; split the model"
            )
        return size, deepest

    for function in callees_first(model):
        measured[function.identifier()] = measure(function.graph)
    measure(model.graph)
