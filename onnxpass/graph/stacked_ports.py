"""Inputs and outputs that `roll{stack_state=true}` has stacked, and giving a model its former ones back."""

import dataclasses
import json
from collections.abc import Iterable

import onnx_ir as ir

from onnxpass.errors import InputError
from onnxpass.graph.builder import Builder
from onnxpass.graph.names import Names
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
        """Read the model's record. It is None if there is none, or it does not fit the interface."""
        try:
            found = cls(**json.loads(model.metadata_props.get(STACKED_PORTS, "{}")))
            sides = ((found.inputs, model.graph.inputs), (found.outputs, model.graph.outputs))
            fits = all(sorted(former) == sorted(found._expanded(ports)) for former, ports in sides)
        except (ValueError, TypeError, AttributeError, RecursionError):
            return None
        return found if fits else None

    def write(self, model: ir.Model) -> None:
        model.metadata_props[STACKED_PORTS] = json.dumps(dataclasses.asdict(self), separators=(",", ":"))

    def _expanded(self, ports: Iterable[ir.Value]) -> list[str]:
        return [name for port in ports for name in self.rows.get(port.name or "", [port.name or ""])]


def unstack_ports(model: ir.Model) -> None:
    """Give the model its former inputs and outputs, with nodes that stack and split them."""
    if (record := StackedPorts.of(model)) is None:
        return
    graph = model.graph
    build = Builder(Names.of_values(model), Names(node.name for node in graph))
    if any(name in Names.of_values(model) for names in record.rows.values() for name in names[:1]):
        raise InputError("a value has the name of a row of the stacked state; roll the original model again")
    inputs: dict[str | None, ir.Value] = {}
    outputs: dict[str | None, ir.Value] = {}
    first = graph[0]
    for port in graph.inputs:
        rows = _rows_of(port, record)
        inputs |= {row.name: row for row in rows or [port]}
        if rows:
            port.replace_all_uses_with(stacked(build.into(first.prepend), rows, graph, f"{port.name}_stack"))
    for port in graph.outputs:
        rows = _rows_of(port, record)
        outputs |= {row.name: row for row in rows or [port]}
        for index, row in enumerate(rows):
            build.into(graph.append).node("Gather", port, build.constant(index), axis=0, outputs=[row])
    graph.inputs.clear()
    graph.inputs.extend(inputs[name] for name in record.inputs)
    graph.outputs.clear()
    graph.outputs.extend(outputs[name] for name in record.outputs)
    del model.metadata_props[STACKED_PORTS]
    if isinstance(record.state, str):
        model.metadata_props[STATE] = record.state


def _rows_of(port: ir.Value, record: StackedPorts) -> list[ir.Value]:
    shape = port.shape and port.shape.dims[1:]
    names = record.rows.get(port.name or "", ())
    return [
        ir.Value(name=name, type=port.type, shape=None if shape is None else ir.Shape(shape))
        for name in names
    ]
