"""Inputs and outputs that `roll{stack_state=true}` has stacked, and giving a model its former ones back."""

import dataclasses
import json
from collections import Counter
from collections.abc import Sequence

import onnx_ir as ir

from onnxpass.graph.builder import Builder
from onnxpass.graph.names import Names, rename_values
from onnxpass.graph.rolled import stacked
from onnxpass.graph.state import STATE

# On the model: its `StackedPorts`.
STACKED_PORTS = "onnxpass.stacked_ports"


@dataclasses.dataclass
class StackedPorts:
    """The former interface.

    Attributes:
        inputs, outputs: The former names, in their order.
        rows: For each stacked input or output, the former name of each row.
        state: The former description of the state.
    """

    inputs: list[str]
    outputs: list[str]
    rows: dict[str, list[str]]
    state: str | None = None

    @classmethod
    def of(cls, model: ir.Model) -> "StackedPorts | None":
        """Read the model's record, and follow the inputs and outputs that were renamed, added or dropped.

        It is None if there is none, or if it fits no input or output.
        """
        try:
            stored = cls(**json.loads(model.metadata_props.get(STACKED_PORTS, "{}")))
            found = cls([], [], {}, stored.state)
            found.inputs = found._follow(model.graph.inputs, stored.inputs, stored.rows)
            found.outputs = found._follow(model.graph.outputs, stored.outputs, stored.rows)
        except (ValueError, TypeError, AttributeError, RecursionError):
            return None
        uses = Counter([*found.inputs, *found.outputs])
        are_names = all(isinstance(name, str) and name for name in uses)
        is_valid = are_names and all(uses[name] == 1 for rows in found.rows.values() for name in rows)
        return found if found.rows and is_valid else None

    def write(self, model: ir.Model) -> None:
        model.metadata_props[STACKED_PORTS] = json.dumps(dataclasses.asdict(self), separators=(",", ":"))

    def _follow(self, ports: Sequence[ir.Value], former: list[str], rows: dict[str, list[str]]) -> list[str]:
        """Add the stacks among the ports to `rows`, and return the names that unstacking them gives."""
        stacks = {row: stack for stack, names in rows.items() for row in names}
        recorded = list(dict.fromkeys(stacks.get(name, name) for name in former))
        names = [port.name or "" for port in ports]
        renamed = {}
        if len(recorded) == len(names):
            new, gone = {*names} - {*recorded}, {*recorded} - {*names}
            renamed = {a: b for a, b in zip(names, recorded, strict=True) if a in new and b in gone}
        for name, port in zip(names, ports, strict=True):
            found = rows.get(renamed.get(name, name))
            if found and not port.is_initializer() and _may_have_rows(port, len(found)):
                self.rows[name] = list(found)
        expanded = [row for name in names for row in self.rows.get(name, [name])]
        places = {name: place for place, name in enumerate(former)}
        in_order = iter(sorted(filter(places.__contains__, expanded), key=places.__getitem__))
        return [next(in_order) if name in places else name for name in expanded]


def _may_have_rows(port: ir.Value, count: int) -> bool:
    return port.shape is None or port.shape.dims[:1] == (count,)


def unstack_ports(model: ir.Model) -> list[ir.Value]:
    """Give the model its former inputs and outputs, with nodes that stack and split them.

    Returns:
        The stacks, which are now inner values.
    """
    if (record := StackedPorts.of(model)) is None:
        return []
    graph = model.graph
    build = Builder(Names.of_values(model), Names(node.name for node in graph))
    rows = {port: _rows_of(port, record) for port in (*graph.inputs, *graph.outputs)}
    stacks = []
    build.into(graph[0].prepend)
    for port in filter(rows.get, graph.inputs):
        stacks.append(stacked(build, rows[port], graph, f"{port.name}_stack"))
        port.replace_all_uses_with(stacks[-1])
    build.into(graph.append)
    for port in filter(rows.get, graph.outputs):
        stacks.append(port)
        for index, row in enumerate(rows[port]):
            build.node("Gather", port, build.constant(index), axis=0, outputs=[row])
    ports = {value.name: value for port, values in rows.items() for value in values or [port]}
    for side, names in ((graph.inputs, record.inputs), (graph.outputs, record.outputs)):
        side.clear()
        side.extend(ports[name] for name in names)
    rename_values(graph, {row: row.name or "" for values in rows.values() for row in values})
    del model.metadata_props[STACKED_PORTS]
    if isinstance(record.state, str):
        model.metadata_props[STATE] = record.state
    return stacks


def _rows_of(port: ir.Value, record: StackedPorts) -> list[ir.Value]:
    shape = port.shape and port.shape.dims[1:]
    names = record.rows.get(port.name or "", ())
    return [
        ir.Value(name=name, type=port.type, shape=None if shape is None else ir.Shape(shape))
        for name in names
    ]
