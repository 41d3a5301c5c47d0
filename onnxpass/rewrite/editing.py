"""Small edits that several passes need, each linear in what it touches."""

from collections.abc import Container, Iterable, Mapping, Sequence

import onnx_ir as ir

from onnxpass.analysis.graphs import (
    all_graphs,
    nested_graphs,
    nested_nodes,
    nested_values,
    producers,
    subgraphs,
    values_of,
)
from onnxpass.analysis.ops import Purity
from onnxpass.framework.rewiring import Rewiring, set_inputs


class Names:
    """Hands out names that are not yet taken."""

    def __init__(
        self, taken: Iterable[str | None] = (), *, outer: Container[str] = (), separator: str = "_"
    ) -> None:
        """The names in `outer` are avoided too, without being copied."""
        self._taken, self._outer, self._separator = set(taken), outer, separator
        self._counts: dict[str, int] = {}

    @classmethod
    def of_values(cls, model: ir.Model) -> "Names":
        """Free in every graph, since a subgraph may not shadow a name that encloses it."""
        return cls(value.name for graph in all_graphs(model) for value in values_of(graph))

    def __contains__(self, name: object) -> bool:
        return name in self._taken or name in self._outer

    def fresh(self, wanted: str) -> str:
        name = wanted
        while name in self:
            self._counts[wanted] = self._counts.get(wanted, 0) + 1
            name = f"{wanted}{self._separator}{self._counts[wanted]}"
        self._taken.add(name)
        return name


def without_number(name: str) -> str:
    """`Core` for `Core_1` or `Core.1`, which is what `Names` calls a further body."""
    stem = name.rstrip("0123456789")
    return stem[:-1] if stem != name and stem.endswith(("_", ".")) else name


def rename_values(graph: ir.Graph, names: Mapping[ir.Value, str]) -> None:
    """Rename values of the main graph, all at once. Another value that has one of the names gives way."""
    values, wanted = dict.fromkeys(nested_values(graph)), set(names.values())
    free = Names([*wanted, *(value.name for value in values)])
    for value in values:
        if value.name in wanted and names.get(value) != value.name:
            value.name = free.fresh(value.name or "")
    for value, name in names.items():
        value.name = name


def successor_of(value: ir.Value) -> ir.Value:
    """A new value that can take the place of `value`: the same name, type and metadata."""
    return ir.Value(
        name=value.name,
        type=value.type,
        shape=value.shape,
        doc_string=value.doc_string,
        metadata_props=dict(value.metadata_props),
    )


def detach(nodes: Iterable[ir.Node]) -> None:
    """Make the nodes, and those in their subgraphs, stop counting as users of their operands."""
    for node in nodes:
        set_inputs(node, ())
        for top in subgraphs(node):
            for inner in nested_nodes(top):
                set_inputs(inner, ())


def live_nodes(graph: ir.Graph, purity: Purity) -> list[ir.Node]:
    """The nodes of a sorted graph that its outputs need, or that may not be dropped."""
    needed = {value.producer() for value in graph.outputs}
    live = []
    for node in reversed(graph):
        if node in needed or not purity.is_droppable(node):
            live.append(node)
            needed.update(producers(node))
    return live[::-1]


def remove_dead(roots: Iterable[ir.Graph], purity: Purity, initializers: Iterable[ir.Value]) -> None:
    """Remove the dead nodes of sorted graphs and their subgraphs, then those `initializers` left unread."""
    for root in roots:
        for graph in reversed(list(nested_graphs(root))):
            dead = set(graph).difference(live_nodes(graph, purity))
            detach(dead)
            graph.remove(dead)
    for value in initializers:
        if (
            not (value.uses() or value.is_graph_input() or value.is_graph_output())
            and value.graph is not None
        ):
            del value.graph.initializers[value.name or ""]


def replace_values(graph: ir.Graph, replacements: Mapping[ir.Value, ir.Value]) -> None:
    """Redirect all uses, the graph's outputs included, in one sweep over those outputs."""
    rewiring = Rewiring()
    for old, new in replacements.items():
        rewiring.redirect(old, new)
    rewiring.finish()
    for index, output in enumerate(graph.outputs):
        if output in replacements:
            graph.outputs[index] = replacements[output]


def forget_axis_names(value: ir.Value) -> None:
    """For a value that moves to another graph, where its axis names may stand for other sizes."""
    if value.shape is not None and not value.shape.is_static():
        value.shape = ir.Shape([dim if isinstance(dim, int) else None for dim in value.shape])


def common_shape(values: Sequence[ir.Value]) -> ir.Shape | None:
    """The most exact shape that is true of all the values."""
    shapes = [value.shape for value in values if value.shape is not None]
    if len(shapes) < len(values) or len({len(shape) for shape in shapes}) != 1:
        return None
    return ir.Shape([d[0] if d.count(d[0]) == len(d) else None for d in zip(*shapes, strict=True)])


def generalize(target: ir.Value, values: Sequence[ir.Value]) -> None:
    """Give a value of a shared body only the type and shape that it has in every call."""
    first = values[0].type
    same_type = all(value.type == first for value in values)
    target.type, target.shape = (first, common_shape(values)) if same_type else (None, None)
