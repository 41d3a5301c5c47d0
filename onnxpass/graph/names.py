"""Unique names for values, nodes and functions."""

from collections.abc import Container, Iterable, Mapping

import onnx_ir as ir

from onnxpass.graph.walking import all_graphs, nested_values, values_of


class Names:
    """Hands out names that are not yet taken. Those in `outer` are avoided too, without being copied."""

    def __init__(
        self, taken: Iterable[str | None] = (), *, outer: Container[str] = (), separator: str = "_"
    ) -> None:
        self._taken = set(taken)
        self._outer = outer
        self._separator = separator
        self._counts: dict[str, int] = {}

    @classmethod
    def of_values(cls, model: ir.Model) -> "Names":
        """Avoid the names of values in all graphs, since a subgraph may not shadow an outer name."""
        return cls(value.name for graph in all_graphs(model) for value in values_of(graph))

    def __contains__(self, name: object) -> bool:
        return name in self._taken or name in self._outer

    def fresh(self, wanted: str) -> str:
        """Take and return `wanted`, or else the first free one of `wanted_1`, `wanted_2` and so on."""
        name = wanted
        while name in self:
            self._counts[wanted] = self._counts.get(wanted, 0) + 1
            name = f"{wanted}{self._separator}{self._counts[wanted]}"
        self._taken.add(name)
        return name


def without_number(name: str) -> str:
    """Strip the suffix that `Names.fresh` adds: `Core` for `Core_1` or `Core.1`."""
    stem = name.rstrip("0123456789")
    return stem[:-1] if stem != name and stem.endswith(("_", ".")) else name


def rename_values(graph: ir.Graph, names: Mapping[ir.Value, str]) -> None:
    """Rename values of the main graph, all at once. Another value with one of the names gets a suffix."""
    values = dict.fromkeys(nested_values(graph))
    wanted = set(names.values())
    free = Names([*wanted, *(value.name for value in values)])
    for value in values:
        if value.name in wanted and names.get(value) != value.name:
            value.name = free.fresh(value.name or "")
    for value, name in names.items():
        value.name = name
