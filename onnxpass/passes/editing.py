"""Small edits that several passes need, each linear in what it touches."""

from collections.abc import Iterable, Mapping, Sequence

import onnx_ir as ir

from onnxpass.analysis.graphs import all_graphs, nested_graphs, subgraphs


class Names:
    """Hands out names that are not yet taken."""

    def __init__(self, taken: Iterable[str | None] = ()) -> None:
        self._taken = set(taken)
        self._counts: dict[str, int] = {}

    @classmethod
    def of_values(cls, model: ir.Model) -> "Names":
        """Free in every graph, since a subgraph may not shadow a name that encloses it."""
        return cls(value.name for graph in all_graphs(model) for value in values_of(graph))

    def __contains__(self, name: str) -> bool:
        return name in self._taken

    def fresh(self, wanted: str) -> str:
        name = wanted
        while name in self._taken:
            self._counts[wanted] = self._counts.get(wanted, 0) + 1
            name = f"{wanted}_{self._counts[wanted]}"
        self._taken.add(name)
        return name


def values_of(graph: ir.Graph) -> list[ir.Value]:
    """The values that this graph itself defines."""
    return [*graph.inputs, *graph.initializers.values(), *(v for node in graph for v in node.outputs)]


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
        node.resize_inputs(0)
        for top in subgraphs(node):
            for graph in nested_graphs(top):
                for inner in graph:
                    inner.resize_inputs(0)


def replace_values(graph: ir.Graph, replacements: Mapping[ir.Value, ir.Value]) -> None:
    """Redirect all uses, the graph's outputs included, in one sweep over those outputs."""
    for old, new in replacements.items():
        for node, index in old.uses():
            node.replace_input_with(index, new)
    for index, output in enumerate(graph.outputs):
        if output in replacements:
            graph.outputs[index] = replacements[output]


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
