"""Making the stacks of a rolled model's caches its inputs and outputs, which saves copying them."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence

import onnx_ir as ir

from onnxpass.errors import PassError
from onnxpass.graph.builder import Builder
from onnxpass.graph.dead_code import remove_dead
from onnxpass.graph.names import Names, rename_values
from onnxpass.graph.purity import Purity
from onnxpass.graph.rolled import iteration_count, rolled_loops, row_index, stacked_values
from onnxpass.graph.stacked_ports import StackedPorts
from onnxpass.graph.state import STATE
from onnxpass.graph.walking import captures
from onnxpass.ops.shapes.facts import known

_LAYER_NUMBER = re.compile(r"[._]\d+(?=[._]|$)")

# Stacks, each with the inputs or outputs that are its rows.
_Rows = dict[ir.Value, list[ir.Value]]


def stack_state(model: ir.Model) -> dict[str, list[str]]:
    """Replace the inputs that a loop stacks, and the outputs that are the rows of its results, by stacks.

    Returns:
        The name of each stack, with those of its rows.

    Raises:
        PassError: No loop has such inputs or outputs.
    """
    if (earlier := StackedPorts.of(model)) is not None:
        return earlier.rows
    graph, names, loops = model.graph, Names.of_values(model), rolled_loops(model)
    inputs, outputs = _stacked_inputs(loops), _stacked_outputs(loops)
    if not inputs and not outputs:
        raise PassError("no loop reads or gives a cache for each layer; leave out stack_state")
    record = StackedPorts(_names(graph.inputs), _names(graph.outputs), {}, model.metadata_props.get(STATE))
    stems = Counter(map(_stem, (inputs | outputs).values()))
    port_names = Names([*record.inputs, *record.outputs])
    ports: dict[ir.Value, ir.Value] = {}
    for stack, rows in (inputs | outputs).items():
        stem = _stem(rows)
        is_free = stems[stem] == 1 and stem not in port_names
        port = ir.Value() if stack in inputs else stack
        port.name = port_names.fresh(stem if is_free else f"{rows[0].name}_stack")
        port.type = rows[0].type
        port.shape = None if rows[0].shape is None else ir.Shape([len(rows), *rows[0].shape])
        record.rows[port.name] = _names(rows)
        ports |= dict.fromkeys(rows, port)
        if stack in inputs:
            _read_from(port, stack, rows, names)
    for side in (graph.inputs, graph.outputs):
        ordered = list(dict.fromkeys(ports.get(value, value) for value in side))
        side.clear()
        side.extend(ordered)
    remove_dead([graph], Purity(model))
    rename_values(graph, {port: port.name or "" for port in ports.values()})
    record.write(model)
    return record.rows


def _stacked_inputs(loops: Sequence[ir.Node]) -> _Rows:
    found: _Rows = {}
    taken: set[ir.Value] = set()
    for stack in (value for loop in loops for value in (*loop.inputs, *captures(loop)) if value is not None):
        rows = stacked_values(stack)
        if rows and taken.isdisjoint(rows) and all(map(_is_only_an_input, rows)):
            found[stack] = rows
            taken.update(rows)
    return found


def _is_only_an_input(value: ir.Value) -> bool:
    return value.is_graph_input() and not value.is_initializer() and not value.is_graph_output()


def _stacked_outputs(loops: Sequence[ir.Node]) -> _Rows:
    found: _Rows = {}
    for loop in loops:
        others = 2 if loop.op_type == "Loop" else known(loop.attributes.get_int("num_scan_inputs"))
        for stack in loop.outputs[len(loop.inputs) - others :]:  # The carried values come first.
            if rows := _outputs_from(stack, known(iteration_count(loop))):
                found[stack] = rows
    return found


def _read_from(port: ir.Value, stack: ir.Value, rows: Sequence[ir.Value], names: Names) -> None:
    """Put a new input in the place of a stack. Whatever else reads a row takes it from there."""
    graph = known(stack.graph)
    stack.replace_all_uses_with(port)
    build = Builder(names, Names(node.name for node in graph)).into(graph[0].prepend)
    for index, row in enumerate(rows):
        row.replace_all_uses_with(
            build.op("Gather", port, build.constant(index), axis=0, outputs=[f"{row.name}_row"])
        )


def _outputs_from(stack: ir.Value, count: int) -> list[ir.Value]:
    """Return the model's outputs that are the rows of a loop's result, if each row is one."""
    lookups = (node for node in stack.consumers() if node.outputs[0].is_graph_output())
    rows = {row_index(node): node.outputs[0] for node in lookups}
    return [rows[index] for index in range(count)] if rows.keys() >= {*range(count)} else []


def _stem(rows: Sequence[ir.Value]) -> str:
    """Return the rows' name without their number: `present.key` for `present.0.key`. Else the first one's."""
    names = _names(rows)
    stems = {_LAYER_NUMBER.sub("", name, 1) for name in names}
    return stems.pop() if len(stems) == 1 else names[0]


def _names(values: Iterable[ir.Value]) -> list[str]:
    return [value.name or "" for value in values]
