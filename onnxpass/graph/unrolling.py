"""Replacing each loop that `roll` made by its iterations, with their former names and modules."""

from collections.abc import Sequence

import onnx_ir as ir

from onnxpass.errors import InputError
from onnxpass.graph.builder import Builder
from onnxpass.graph.constants import constant_value
from onnxpass.graph.copying import Copier
from onnxpass.graph.dead_code import remove_dead
from onnxpass.graph.editing import detach, replace_values, successor_of
from onnxpass.graph.names import Names
from onnxpass.graph.purity import Purity
from onnxpass.graph.rolled import (
    Iterations,
    iteration_count,
    rolled_loops,
    row_index,
    stacked,
    stacked_values,
)
from onnxpass.graph.scopes import scope_of, set_scope
from onnxpass.graph.stacked_ports import unstack_ports
from onnxpass.graph.walking import MAX_INLINED_NODES, all_nodes, captures, sorted_nodes, subgraphs
from onnxpass.ops.shapes.facts import known
from onnxpass.tensors.stacks import row


def unrolled(model: ir.Model) -> ir.Model:
    """Return the model if it has no rolled loop, and else a copy with its layers and former interface."""
    if not rolled_loops(model):
        return model
    copy = model.clone()
    unstack(copy)
    unroll(copy)
    return copy


def unstack(model: ir.Model) -> bool:
    """Give a model with stacked caches its former inputs and outputs. Return whether it had any."""
    if not (found := unstack_ports(model)):
        return False
    stacks = _StackRows(model)
    for stack in found:
        stacks.add(stack, stacked_values(stack))
        for node in filter(None, (stack.producer(), *stack.consumers())):
            if node.op_type == "Cast" and not node.domain:  # convert-precision casts a whole stack.
                stacks.add_casts(node)
    stacks.replace_lookups()
    model.graph.extend(sorted_nodes(model.graph))
    remove_dead([model.graph], Purity(model))
    return True


def unroll(model: ir.Model) -> int:
    """Unroll the loops in place, and return their number. No weight is read."""
    if not (loops := rolled_loops(model)):
        return 0
    if sum(known(iteration_count(loop)) * len(subgraphs(loop)[0]) for loop in loops) > MAX_INLINED_NODES:
        raise InputError(f"unrolled, the model has over {MAX_INLINED_NODES:,} nodes; split the model")
    graph, stacks = model.graph, _StackRows(model)
    read = [value for loop in loops for value in (*loop.inputs, *captures(loop)) if value is not None]
    for loop in loops:
        _Unroller(loop, stacks).run()
    stacks.replace_lookups()
    graph.extend(sorted_nodes(graph))
    remove_dead([graph], Purity(model), [*read, *stacks.made])
    return len(loops)


class _StackRows:
    """Takes rows out of the stacks of the main graph: weights, stacked values and loops' results."""

    def __init__(self, model: ir.Model) -> None:
        self.graph = model.graph
        self.names, self.node_names = Names.of_values(model), Names(node.name for node in all_nodes(model))
        self.build = Builder(self.names, self.node_names).into(self.graph.append)
        self.made: list[ir.Value] = []
        self._renamed: set[ir.Value] = set()
        self._rows: dict[ir.Value, dict[int, ir.Value]] = {}

    def store(self, tensor: ir.TensorProtocol, name: str) -> ir.Value:
        value = ir.val(self.names.fresh(name), tensor.dtype, tensor.shape.numpy(), const_value=tensor)
        self.graph.register_initializer(value)
        self.made.append(value)
        return value

    def add(self, stack: ir.Value, rows: Sequence[ir.Value]) -> None:
        self._rows[stack] = dict(enumerate(rows))

    def add_casts(self, cast: ir.Node) -> None:
        """Give the Cast of a stack its rows, by casting each of that stack's."""
        sources = stacked_values(known(cast.inputs[0]))
        self.add(cast.outputs[0], [self.build.op("Cast", value, **cast.attributes) for value in sources])

    def row(self, stack: ir.Value, index: int, name: str) -> ir.Value:
        if stack not in self._rows:
            self.add(stack, stacked_values(stack))
        rows = self._rows[stack]
        if index not in rows:
            rows[index] = self._new_row(stack, index, name)
        return rows[index]

    def _new_row(self, stack: ir.Value, index: int, name: str) -> ir.Value:
        tensor = constant_value(stack)
        if tensor is not None and index < tensor.shape.numpy()[0]:
            return self.store(row(tensor, index), name)
        return self.build.op("Gather", stack, self.build.constant(index), axis=0, outputs=[name])

    def replace_lookups(self) -> None:
        """Replace each Gather of the main graph that takes a known row of a stack by that row."""
        replacements = {}
        for stack, rows in self._rows.items():
            for node in stack.consumers():
                index = row_index(node) if node.graph is self.graph and node.inputs[0] is stack else None
                if index in rows and node.outputs[0] is not rows[index]:
                    replacements[node.outputs[0]] = self.in_place_of(node.outputs[0], rows[index])
        replace_values(self.graph, replacements)

    def in_place_of(self, old: ir.Value, new: ir.Value) -> ir.Value:
        """Return `new` with the name and declaration of `old`, or a copy if it cannot take them."""
        if new.producer() is None or new.is_graph_output() or new in self._renamed:
            return (
                self.build.op("Identity", new, outputs=[successor_of(old)]) if old.is_graph_output() else new
            )
        self._renamed.add(new)
        new.name, new.doc_string = old.name, old.doc_string
        new.type, new.shape = old.type or new.type, new.shape if old.shape is None else old.shape
        new.metadata_props.update(old.metadata_props)
        return new


class _Unroller(Copier):
    """Copies one loop's body for each iteration."""

    def __init__(self, loop: ir.Node, stacks: _StackRows) -> None:
        super().__init__()
        self._loop, self._stacks, self._record = loop, stacks, Iterations.of(loop)
        (self._body,) = subgraphs(loop)
        self._iteration = 0
        self.copies = {value: value for value in captures(loop)}
        for value in self._body.initializers.values():
            self.copies[value] = stacks.store(known(value.const_value), value.name or "weight")

    def run(self) -> None:
        loop, stacks = self._loop, self._stacks
        is_loop = loop.op_type == "Loop"
        operands = [known(value) for value in loop.inputs[2 if is_loop else 0 :]]
        carried = len(operands) - (0 if is_loop else known(loop.attributes.get_int("num_scan_inputs")))
        state, scanned, results = operands[:carried], operands[carried:], []
        for self._iteration in range(known(iteration_count(loop))):
            if is_loop:
                arguments = [stacks.store(ir.tensor(self._iteration), "iteration"), loop.inputs[1], *state]
            else:
                formals = zip(scanned, self._body.inputs[carried:], strict=True)
                arguments = [*state, *(stacks.row(s, self._iteration, self._wanted(v)) for s, v in formals)]
            outputs = self._run_body(arguments)[1 if is_loop else 0 :]
            state = outputs[:carried]
            results.append(outputs[carried:])
        self._replace_outputs(state, list(zip(*results, strict=True)))

    def _run_body(self, arguments: Sequence[ir.Value | None]) -> list[ir.Value]:
        self.copies |= dict(zip(self._body.inputs, arguments, strict=True))
        for node in self._body:
            if node.op_type == "Identity" and not node.domain and node.name not in self._record.nodes:
                self.copies[node.outputs[0]] = self.copies[known(node.inputs[0])]
            elif (index := self._row_taken_by(node)) is not None:
                name = self._wanted(node.outputs[0])
                self.copies[node.outputs[0]] = self._stacks.row(known(node.inputs[0]), index, name)
            else:
                self._loop.prepend(self.copy_node(node))
        return [known(self.copies[value]) for value in self._body.outputs]

    def _row_taken_by(self, node: ir.Node) -> int | None:
        """Return the index, if the node takes this iteration's row of a stack outside the loop."""
        if node.op_type != "Gather" or node.name in self._record.nodes or scope_of(node):
            return None
        stack, index = map(known, node.inputs)
        if stack.graph is self._body or index.graph is not self._body or constant_value(index) is not None:
            return None
        return row_index(node, self.copies[index])

    def _replace_outputs(self, state: Sequence[ir.Value], columns: Sequence[Sequence[ir.Value]]) -> None:
        loop, stacks, replacements = self._loop, self._stacks, {}
        for old, new in zip(loop.outputs, state, strict=False):
            if old.uses() or old.is_graph_output():
                replacements[old] = stacks.in_place_of(old, new)
        for old, rows in zip(loop.outputs[len(state) :], columns, strict=False):
            whole = stacks.in_place_of(old, stacked(stacks.build, rows, stacks.graph, "stack"))
            stacks.add(whole, rows)
            replacements[old] = whole
        detach([loop])
        replace_values(stacks.graph, replacements)
        stacks.graph.remove(loop)

    def _wanted(self, value: ir.Value) -> str:
        names = self._record.values.get(value.name or "")
        return names[self._iteration] if names else f"{value.name}.{self._iteration}"

    def name_for(self, value: ir.Value) -> str:
        return self._stacks.names.fresh(self._wanted(value))

    def annotate(self, copy: ir.Node, node: ir.Node) -> None:
        names = self._record.nodes.get(node.name or "")
        wanted = names[self._iteration] if names else f"{node.name or node.op_type}.{self._iteration}"
        copy.name = wanted and self._stacks.node_names.fresh(wanted)
        copy.metadata_props.update(node.metadata_props)
        if (scope := self._record.scope_in(scope_of(node), self._iteration)) != scope_of(copy):
            set_scope(copy, scope)
