"""Unique names for values, nodes and functions."""

from collections.abc import Container, Iterable, Mapping

import onnx_ir as ir

from onnxpass.graph.walking import all_graphs, nested_values, values_of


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
