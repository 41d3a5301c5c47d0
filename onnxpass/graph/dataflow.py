"""A model's def-use graph, with the edges that cross into and out of functions and subgraphs.

Each crossing is a *port*: an op that hands on what any of its inputs holds. A body is seen only once.

    F(a)  F(b)   with   F(x) { y = Relu(x) }         Port(a, b) → x → Relu → y → Port → both calls' results
"""

import dataclasses
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence

import onnx_ir as ir

from onnxpass.graph.calls import calls_by_function
from onnxpass.graph.walking import all_nodes, subgraphs
from onnxpass.ops.traits import MOVES

# The op types of a port, and of what reads the model's outputs. No op of ONNX can have these names.
PORT, OUTSIDE = "(port)", "(outside)"

# Where a value is read: among the inputs of a node, or the outputs of a graph.
Slot = tuple[ir.Node | ir.Graph, int]


@dataclasses.dataclass(eq=False, slots=True)
class Op:
    """A node that is no call, If, Loop or Scan, or else a port. `op_type` includes the domain."""

    op_type: str
    slots: Sequence[Slot]
    inputs: Sequence[ir.Value | None]
    outputs: Sequence[ir.Value]
    node: ir.Node | None = None
    # A port of a loop's state. Its first input is the body's result, and its last output the body's input.
    is_carried: bool = False

    @property
    def moves(self) -> bool:
        """Whether it only hands on elements of its operands."""
        return self.op_type == PORT or self.op_type in MOVES


class Dataflow:
    """A snapshot: it does not follow later edits."""

    def __init__(self, model: ir.Model) -> None:
        self.ops = list(_ops_of(model))
        self.carried = [op for op in self.ops if op.is_carried and op.outputs]
        self.makers = {value: op for op in self.ops for value in op.outputs}
        self.readers: dict[ir.Value, list[tuple[Op, int]]] = defaultdict(list)
        for op in self.ops:
            for index, value in enumerate(op.inputs):
                if value is not None:
                    self.readers[value].append((op, index))

    def downstream(self, values: Iterable[ir.Value], passes: Callable[[Op, int], object]) -> set[ir.Value]:
        """The values, and the results of each op that `passes` one of them at that operand, and so on."""
        passed: set[Op] = set()  # A wide op is expanded once.

        def results(value: ir.Value) -> Iterator[ir.Value]:
            for op, at in self.readers.get(value, ()):
                if op not in passed and passes(op, at):
                    passed.add(op)
                    yield from op.outputs

        return _closure(values, results)

    def upstream(self, values: Iterable[ir.Value], passes: Callable[[Op, int], object]) -> set[ir.Value]:
        """The values, and the operands that their makers pass, and so on."""

        expanded: set[Op] = set()

        def sources(value: ir.Value) -> Iterator[ir.Value]:
            if (op := self.makers.get(value)) is not None and op not in expanded:
                expanded.add(op)
                yield from (v for at, v in enumerate(op.inputs) if v is not None and passes(op, at))

        return _closure(values, sources)

    def consumers(self, values: Iterable[ir.Value]) -> Iterator[tuple[Op, int]]:
        """The ops that compute with the elements of these values, wherever they were moved to."""
        for value in self.downstream(values, lambda op, _: op.moves):
            yield from ((op, at) for op, at in self.readers[value] if not op.moves)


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
        op_type = f"{node.domain}.{node.op_type}" if node.domain else node.op_type
        slots = [(node, index) for index in range(len(node.inputs))]
        yield Op(op_type, slots, node.inputs, [value for value in node.outputs if value.name], node)
        yield from map(_outside, subgraphs(node))
    for function, calls in calls_by_function(model).items():
        if not calls:
            yield _outside(function.graph)
            continue
        for at, formal in enumerate(function.inputs):
            yield _port([(call, at) for call in calls], [formal])
        for at in range(len(function.outputs)):
            yield _port([(function.graph, at)], [v for call in calls for v in call.outputs[at : at + 1]])
    yield _outside(model.graph)


def _control_flow_ports(node: ir.Node) -> list[Op]:
    graphs = () if node.domain else subgraphs(node)
    if graphs and node.op_type == "If":
        return [_port([(graph, at) for graph in graphs], [v]) for at, v in enumerate(node.outputs)]
    if not graphs or node.op_type not in ("Loop", "Scan") or len(graphs[0].inputs) != len(node.inputs):
        return []
    # A Loop's body takes a count and a condition first, and gives a condition first.
    body, (inputs_before, outputs_before) = graphs[0], (2, 1) if node.op_type == "Loop" else (0, 0)
    carried = len(node.inputs) - (inputs_before or node.attributes.get_int("num_scan_inputs") or 0)
    ports = [
        _port([(node, at)], [body.inputs[at]]) for at in range(inputs_before + carried, len(node.inputs))
    ]
    for at in range(len(body.outputs) - outputs_before):
        slots: list[Slot] = [(body, outputs_before + at)]
        results = list(node.outputs[at : at + 1])
        if at < carried:
            slots.append((node, inputs_before + at))
            results.append(body.inputs[inputs_before + at])
        ports.append(_port(slots, results))
        ports[-1].is_carried = at < carried
    return ports


def _port(slots: Sequence[Slot], outputs: Sequence[ir.Value]) -> Op:
    given = [slot for slot in slots if _value_in(slot) is not None]
    return Op(PORT, given, list(map(_value_in, given)), [value for value in outputs if value.name])


def _outside(graph: ir.Graph) -> Op:
    return Op(OUTSIDE, [(graph, index) for index in range(len(graph.outputs))], list(graph.outputs), ())


def _value_in(slot: Slot) -> ir.Value | None:
    owner, index = slot
    values = owner.inputs if isinstance(owner, ir.Node) else owner.outputs
    return values[index] if index < len(values) else None
