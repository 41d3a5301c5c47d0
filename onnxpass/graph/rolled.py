"""What a file records of its rolled loops, so that they can be unrolled with their names and modules."""

import dataclasses
import json
import re
from collections.abc import Mapping, Sequence

import onnx_ir as ir

from onnxpass.graph.builder import Builder
from onnxpass.graph.constants import constant_value
from onnxpass.graph.inference import opset_of
from onnxpass.graph.scopes import Frame, Scope
from onnxpass.graph.walking import subgraphs

# On a loop: its `Iterations`.
ITERATIONS = "onnxpass.iterations"
# The body's name marks a loop as rolled, since that outlasts `strip-metadata`. It ends in the count.
_BODY_NAME = re.compile(r"onnxpass\.rolled\.(\d{1,6})")
_FIRST_OPSET_WITH_AXES_INPUT = 13


def body_name(count: int) -> str:
    return f"onnxpass.rolled.{count}"


def iteration_count(node: ir.Node) -> int | None:
    """Return how often a loop that `roll` made runs.

    It is None for any other node, and for a loop that was edited to run in another way than its name says.
    """
    if node.op_type not in ("Loop", "Scan") or node.domain:
        return None
    bodies = subgraphs(node)
    match = _BODY_NAME.fullmatch(bodies[0].name or "") if bodies else None
    if match is None or node.attributes.keys() - {"body", "num_scan_inputs"}:
        return None
    count = _trip_count(node, bodies[0]) if node.op_type == "Loop" else _scanned_length(node)
    return count if count == int(match[1]) else None


def _trip_count(loop: ir.Node, body: ir.Graph) -> int | None:
    """Return a Loop's constant trip count, if its condition is always true."""
    if len(loop.inputs) < 2 or len(body.inputs) != len(loop.inputs) or not body.outputs:
        return None
    condition = body.outputs[0]
    if (copy := condition.producer()) is not None and copy.op_type == "Identity" and not copy.domain:
        condition = copy.inputs[0] or condition
    goes_on = condition is body.inputs[1] or _scalar(condition) == 1
    return _scalar(loop.inputs[0]) if goes_on and _scalar(loop.inputs[1]) == 1 else None


def _scanned_length(scan: ir.Node) -> int | None:
    stacks = scan.inputs[len(scan.inputs) - scan.attributes.get_int("num_scan_inputs", 0) :]
    return next(filter(None, map(_length, filter(None, stacks))), None)


def _length(stack: ir.Value) -> int | None:
    """Return the number of rows of a stack of weights or of values, or of a stacked input."""
    tensor = constant_value(stack)
    if tensor is None and not stack.is_graph_input():
        return len(stacked_values(stack))
    shape = stack.shape if tensor is None else tensor.shape
    size = shape[0] if shape else None
    return size if isinstance(size, int) else None


def _scalar(value: ir.Value | None) -> int | None:
    tensor = None if value is None else constant_value(value)
    return None if tensor is None or len(tensor.shape) else int(tensor.numpy())


def rolled_loops(model: ir.Model) -> list[ir.Node]:
    return [node for node in model.graph if iteration_count(node)]


@dataclasses.dataclass
class Iterations:
    """What the body's modules, nodes and values were called in each iteration, by their names in the body."""

    paths: dict[str, list[str]] = dataclasses.field(default_factory=dict)
    nodes: dict[str, list[str]] = dataclasses.field(default_factory=dict)
    values: dict[str, list[str]] = dataclasses.field(default_factory=dict)

    @classmethod
    def of(cls, loop: ir.Node) -> "Iterations":
        """Read the loop's record. One that is missing or malformed costs only the names."""
        try:
            tables = json.loads(loop.metadata_props.get(ITERATIONS, "{}"))
            count = iteration_count(loop)
            return cls(**{key: _columns(table, count) for key, table in tables.items()})
        except (ValueError, TypeError, AttributeError, RecursionError):
            return cls()

    def write(self, loop: ir.Node) -> None:
        loop.metadata_props[ITERATIONS] = json.dumps(dataclasses.asdict(self), separators=(",", ":"))

    def scope_in(self, scope: Scope, iteration: int) -> Scope:
        """Translate a body node's scope, which names the first iteration's modules, to this iteration."""
        frames, old, new = [], "", ""
        for path, class_name in scope:
            if path in self.paths:
                old, new = path, self.paths[path][iteration]
            is_inside = bool(old) and (path == old or path.startswith(f"{old}."))
            frames.append(Frame(new + path[len(old) :] if is_inside else path, class_name))
        return tuple(frames)


def _columns(table: Mapping[str, Sequence[object]], count: int | None) -> dict[str, list[str]]:
    return {key: list(map(str, column)) for key, column in table.items() if len(column) == count}


def stacked(build: Builder, values: Sequence[ir.Value], graph: ir.Graph, name: str) -> ir.Value:
    """Build the nodes that stack values along a new first axis. They fail unless the shapes are equal."""
    if opset_of(graph) >= _FIRST_OPSET_WITH_AXES_INPUT:
        axes = build.constant([0])
        rows = [build.op("Unsqueeze", value, axes, outputs=[f"{value.name}_row"]) for value in values]
    else:
        rows = [build.op("Unsqueeze", value, axes=[0], outputs=[f"{value.name}_row"]) for value in values]
    return build.op("Concat", *rows, axis=0, outputs=[name])


def stacked_values(stack: ir.Value) -> list[ir.Value]:
    """Return the values that `stacked` made this one of. It is empty for any other value."""
    concat = stack.producer()
    if (
        concat is None
        or concat.op_type != "Concat"
        or concat.domain
        or concat.attributes.get_int("axis") != 0
    ):
        return []
    rows = [row for value in concat.inputs if (row := _unsqueezed(value)) is not None]
    return rows if len(rows) == len(concat.inputs) else []


def row_index(node: ir.Node, index: ir.Value | None = None) -> int | None:
    """Return the row that a Gather along the first axis takes, if its index is a constant scalar."""
    if node.op_type != "Gather" or node.domain or node.attributes.get_int("axis", 0) != 0:
        return None
    number = _scalar(index or node.inputs[1])
    return None if number is None or number < 0 else number


def _unsqueezed(value: ir.Value | None) -> ir.Value | None:
    """Return x if the value is x with a new first axis."""
    node = value.producer() if value else None
    if node is None or node.op_type != "Unsqueeze" or node.domain:
        return None
    given = constant_value(node.inputs[1]) if len(node.inputs) > 1 and node.inputs[1] else None
    axes = node.attributes.get_ints("axes", ()) if given is None else given.numpy().ravel().tolist()
    return node.inputs[0] if list(axes) == [0] else None
