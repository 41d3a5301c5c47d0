"""A model's def-use graph, with the edges that cross into and out of functions and subgraphs.

Each crossing is a *port*: a pseudo-op whose outputs may hold any of its inputs. All calls of a function share
its ports, so its body appears only once.

    F(a)  F(b)   with   F(x) { y = Relu(x) }         Port(a, b) → x → Relu → y → Port → both calls' results
"""

import dataclasses
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence

import onnx_ir as ir

from onnxpass.graph.calls import calls_by_function
from onnxpass.graph.walking import all_nodes, qualified_op, subgraphs
from onnxpass.ops.traits import MOVES

# The op types of a port, and of the pseudo-op that consumes a graph's outputs. No ONNX op has these names.
PORT = "(port)"
OUTSIDE = "(outside)"

# Where a value is consumed: an index into the inputs of a node, or into the outputs of a graph.
UseSite = tuple[ir.Node | ir.Graph, int]


@dataclasses.dataclass(eq=False, slots=True)
class Op:
    """A vertex of the def-use graph: a port, or a node that is no call, If, Loop or Scan.

    Attributes:
        op_type: With its domain, unless that is the standard one.
        slots: Where each of `inputs` is stored, for those who want to replace it.
        is_carried: It is the port of a loop's state. Its first input is the body's result, and its last
            output the body's input.
        is_call: It is a port into or out of a function.
    """

    op_type: str
    slots: Sequence[UseSite]
    inputs: Sequence[ir.Value | None]
    outputs: Sequence[ir.Value]
    node: ir.Node | None = None
    is_carried: bool = False
    is_call: bool = False

    @property
    def moves(self) -> bool:
        """Whether each element of its outputs is an element of an input."""
        return self.op_type == PORT or self.op_type in MOVES


# Whether a walk may cross an op, between its input at this index and its outputs.
Crossable = Callable[[Op, int], object]


class Dataflow:
    """The def-use graph of a whole model. It is a snapshot, and does not follow later edits.

    Attributes:
        carried: The ports of loops' state.
        consumers: For each value, the ops that take it, with the index of the input.
    """

    def __init__(self, model: ir.Model) -> None:
        self.ops = list(_ops_of(model))
        self.carried = [op for op in self.ops if op.is_carried and op.outputs]
        self.producers = {value: op for op in self.ops for value in op.outputs}
        self.consumers: dict[ir.Value, list[tuple[Op, int]]] = defaultdict(list)
        for op in self.ops:
            for index, value in enumerate(op.inputs):
                if value is not None:
                    self.consumers[value].append((op, index))

    def downstream(self, values: Iterable[ir.Value], crossable: Crossable) -> set[ir.Value]:
        """Return the values, and all that is reached from them going forward through crossable ops."""
        crossed: set[Op] = set()  # A wide op is expanded once.

        def results(value: ir.Value) -> Iterator[ir.Value]:
            for op, at in self.consumers.get(value, ()):
                if op not in crossed and crossable(op, at):
                    crossed.add(op)
                    yield from op.outputs

        return _closure(values, results)

    def upstream(self, values: Iterable[ir.Value], crossable: Crossable) -> set[ir.Value]:
        """Return the values, and all that is reached from them going backward through crossable ops."""
        crossed: set[Op] = set()

        def sources(value: ir.Value) -> Iterator[ir.Value]:
            if (op := self.producers.get(value)) is not None and op not in crossed:
                crossed.add(op)
                yield from (v for at, v in enumerate(op.inputs) if v is not None and crossable(op, at))

        return _closure(values, sources)

    def computing_uses(self, values: Iterable[ir.Value]) -> Iterator[tuple[Op, int]]:
        """Yield the ops that compute with these values' elements, looking past ops that only move them."""
        for value in self.downstream(values, lambda op, _: op.moves):
            yield from ((op, at) for op, at in self.consumers[value] if not op.moves)

    def consumers_through_calls(self, values: Iterable[ir.Value]) -> Iterator[Op]:
        """Yield the ops that would consume these values if all functions were inlined."""
        for value in self.downstream(values, lambda op, _: op.is_call):
            yield from (op for op, _ in self.consumers.get(value, ()) if not op.is_call)

    def origins(self, values: Iterable[ir.Value]) -> list[ir.Value]:
        """Return what these values would be if all functions were inlined, in no fixed order."""

        def is_handed_over(value: ir.Value) -> bool:
            op = self.producers.get(value)
            return op is not None and op.is_call and bool(op.inputs)

        return [v for v in self.upstream(values, lambda op, _: op.is_call) if not is_handed_over(v)]


def _closure(values: Iterable[ir.Value], step: Callable[[ir.Value], Iterable[ir.Value]]) -> set[ir.Value]:
    found = set(pending := list(values))
    for value in pending:
        for other in step(value):
            if other not in found:
                found.add(other)
                pending.append(other)
    return found


def _ops_of(model: ir.Model) -> Iterator[Op]:
    for node in all_nodes(model):
        if node.op_identifier() in model.functions:
            continue
        if ports := _control_flow_ports(node):
            yield from ports
            continue
        op_type = qualified_op(node)
        slots = [(node, index) for index in range(len(node.inputs))]
        yield Op(op_type, slots, node.inputs, [value for value in node.outputs if value.name], node)
        yield from map(_outside, subgraphs(node))
    for function, calls in calls_by_function(model).items():
        yield from _call_ports(function, calls) if calls else [_outside(function.graph)]
    yield _outside(model.graph)


def _call_ports(function: ir.Function, calls: Sequence[ir.Node]) -> Iterator[Op]:
    for at, formal in enumerate(function.inputs):
        yield _port([(call, at) for call in calls], [formal], is_call=True)
    for at in range(len(function.outputs)):
        results = [value for call in calls for value in call.outputs[at : at + 1]]
        yield _port([(function.graph, at)], results, is_call=True)


def _control_flow_ports(node: ir.Node) -> list[Op]:
    """Return the ports that stand for an If, Loop or Scan, and none for any other node."""
    graphs = () if node.domain else subgraphs(node)
    if graphs and node.op_type == "If":
        return [_port([(graph, at) for graph in graphs], [v]) for at, v in enumerate(node.outputs)]
    if graphs and node.op_type in ("Loop", "Scan") and len(graphs[0].inputs) == len(node.inputs):
        return _loop_ports(node, graphs[0])
    return []


def _loop_ports(node: ir.Node, body: ir.Graph) -> list[Op]:
    # A Loop's body takes a count and a condition first, and gives a condition first.
    inputs_before, outputs_before = (2, 1) if node.op_type == "Loop" else (0, 0)
    carried = len(node.inputs) - (inputs_before or node.attributes.get_int("num_scan_inputs") or 0)
    scanned = range(inputs_before + carried, len(node.inputs))
    ports = [_port([(node, at)], [body.inputs[at]]) for at in scanned]
    for at in range(len(body.outputs) - outputs_before):
        slots: list[UseSite] = [(body, outputs_before + at)]
        results = list(node.outputs[at : at + 1])
        if at < carried:
            slots.append((node, inputs_before + at))
            results.append(body.inputs[inputs_before + at])
        ports.append(_port(slots, results, is_carried=at < carried))
    return ports


def _port(
    slots: Sequence[UseSite], outputs: Sequence[ir.Value], *, is_carried: bool = False, is_call: bool = False
) -> Op:
    given = [slot for slot in slots if _value_in(slot) is not None]
    named = [value for value in outputs if value.name]
    return Op(PORT, given, list(map(_value_in, given)), named, is_carried=is_carried, is_call=is_call)


def _outside(graph: ir.Graph) -> Op:
    return Op(OUTSIDE, [(graph, index) for index in range(len(graph.outputs))], list(graph.outputs), ())


def _value_in(slot: UseSite) -> ir.Value | None:
    owner, index = slot
    values = owner.inputs if isinstance(owner, ir.Node) else owner.outputs
    return values[index] if index < len(values) else None
