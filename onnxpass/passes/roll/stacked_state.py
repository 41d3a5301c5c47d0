"""Making the stacks of a rolled model's caches its inputs and outputs, which saves copying them."""

import re
from collections.abc import Sequence

import onnx_ir as ir

from onnxpass.errors import PassError
from onnxpass.graph.builder import Builder
from onnxpass.graph.dead_code import remove_dead
from onnxpass.graph.names import Names
from onnxpass.graph.purity import Purity
from onnxpass.graph.rolled import iteration_count, rolled_loops, row_index, stacked_values
from onnxpass.graph.stacked_ports import StackedPorts
from onnxpass.graph.state import STATE
from onnxpass.graph.walking import captures
from onnxpass.ops.shapes.facts import known

_LAYER_NUMBER = re.compile(r"[._]\d+(?=[._]|$)")


def stack_state(model: ir.Model) -> None:
    """Replace the inputs that a loop stacks, and the outputs that are the rows of its results, by stacks.

    Raises:
        PassError: No loop has such inputs or outputs.
    """
    if StackedPorts.of(model) is not None:
        return
    graph, names = model.graph, Names.of_values(model)
    record = StackedPorts([v.name or "" for v in graph.inputs], [v.name or "" for v in graph.outputs], {})
    inputs, outputs = dict[ir.Value, ir.Value](), dict[ir.Value, ir.Value]()
    for loop in rolled_loops(model):
        for stack in dict.fromkeys(filter(None, (*loop.inputs, *captures(loop)))):
            rows = stacked_values(stack)
            if rows and all(
                row.is_graph_input() and not row.is_initializer() and row not in inputs for row in rows
            ):
                inputs |= dict.fromkeys(rows, _as_input(stack, rows, names, record))
        for stack in loop.outputs:
            if rows := _outputs_from(stack, known(iteration_count(loop))):
                _declare(stack, rows, names, record)
                outputs |= dict.fromkeys(rows, stack)
    if not record.rows:
        raise PassError("no loop reads or gives a cache for each layer; leave out stack_state")
    for ports, stacks in ((graph.inputs, inputs), (graph.outputs, outputs)):
        ordered = list(dict.fromkeys(stacks.get(value, value) for value in ports))
        ports.clear()
        ports.extend(ordered)
    remove_dead([graph], Purity(model))
    record.state = model.metadata_props.get(STATE)
    record.write(model)


def _as_input(stack: ir.Value, rows: Sequence[ir.Value], names: Names, record: StackedPorts) -> ir.Value:
    """Return a new input in the place of a stack. Whatever else reads a row takes it from there."""
    graph, port = known(stack.graph), ir.Value()
    _declare(port, rows, names, record)
    stack.replace_all_uses_with(port)
    build = Builder(names, Names(node.name for node in graph)).into(graph[0].prepend)
    for index, row in enumerate(rows):
        row.replace_all_uses_with(
            build.op("Gather", port, build.constant(index), axis=0, outputs=[f"{row.name}_row"])
        )
    return port


def _outputs_from(stack: ir.Value, count: int) -> list[ir.Value]:
    """Return the model's outputs that are the rows of a loop's result, if each row is one."""
    lookups = (node for node in stack.consumers() if node.outputs[0].is_graph_output())
    rows = {row_index(node): node.outputs[0] for node in lookups}
    return [rows[index] for index in range(count)] if rows.keys() >= {*range(count)} else []


def _declare(port: ir.Value, rows: Sequence[ir.Value], names: Names, record: StackedPorts) -> None:
    """Name a stack after its rows, less their number: `present.key` for `present.0.key`."""
    first = rows[0].name or "state"
    stems = {_LAYER_NUMBER.sub("", row.name or "", 1) for row in rows}
    stem = stems.pop() if len(stems) == 1 else first
    port.name = names.fresh(f"{first}_stack" if stem in names else stem)
    port.type = rows[0].type
    port.shape = None if rows[0].shape is None else ir.Shape([len(rows), *rows[0].shape])
    record.rows[port.name] = [row.name or "" for row in rows]
