"""Stacking the weights that vary between iterations, with each weight stored once."""

from collections.abc import Hashable, Iterable, Sequence

import onnx_ir as ir

from onnxpass.graph.builder import Builder
from onnxpass.graph.constants import constant_value
from onnxpass.ops.shapes.facts import known
from onnxpass.passes.roll.columns import MOST_COPIED_ELEMENTS, Column
from onnxpass.tensors.stacks import Stack


class WeightStacks:
    """One stack for each column of weights. Columns that have a weight in common share theirs."""

    def __init__(self, graph: ir.Graph, columns: Iterable[Column], build: Builder) -> None:
        self._places: dict[Hashable, tuple[ir.Value, int]] = {}
        self._graph, self._build, self._stacked = graph, build, dict[ir.Value, None]()
        for group in _groups(columns):
            parts = {id(_tensor(value)): _tensor(value) for value in group}
            stack = self._store(list(parts.values()), f"{group[0].name}_stack")
            self._places |= {key: (stack, index) for index, key in enumerate(parts)}
            self._stacked |= dict.fromkeys(group)

    def rows_of(self, column: Column) -> tuple[ir.Value, list[int]]:
        """Return the stack that holds the column, and the row of each iteration."""
        if not _is_large(column[0]):
            return self._store(list(map(_tensor, column)), f"{column[0].name}_stack"), [*range(len(column))]
        places = [self._places[id(_tensor(value))] for value in column]
        return places[0][0], [index for _, index in places]

    def serve_other_readers(self) -> None:
        """Let the nodes outside the loops read a stacked weight from its stack, and not from a copy."""
        for value in self._stacked:
            if value.uses() and not value.is_graph_output():
                stack, index = self._places[id(_tensor(value))]
                build = self._build.into(self._graph.append)
                value.replace_all_uses_with(build.op("Gather", stack, build.constant(index), axis=0))

    def _store(self, parts: Sequence[ir.TensorProtocol], name: str) -> ir.Value:
        tensor = Stack(parts)
        tensor.name = self._build.fresh_name(name)
        value = ir.val(tensor.name, tensor.dtype, tensor.shape.numpy(), const_value=tensor)
        self._graph.register_initializer(value)
        return value


def _tensor(value: ir.Value) -> ir.TensorProtocol:
    return known(constant_value(value))


def _is_large(value: ir.Value) -> bool:
    """Whether the constant is worth the lookup that would store it once."""
    return _tensor(value).size > MOST_COPIED_ELEMENTS


def _groups(columns: Iterable[Column]) -> list[list[ir.Value]]:
    """Return the values of the large columns, with those columns joined that have a tensor in common."""
    groups: dict[Hashable, list[ir.Value]] = {}
    for column in (column for column in columns if _is_large(column[0])):
        earlier = {id(group): group for v in column if (group := groups.get(id(_tensor(v)))) is not None}
        joined = [*(value for group in earlier.values() for value in group), *column]
        groups |= {id(_tensor(value)): joined for value in joined}
    return list({id(group): group for group in groups.values()}.values())
