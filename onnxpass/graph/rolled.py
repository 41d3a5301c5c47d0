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
from onnxpass.ops.shapes.facts import known

# On a loop: its `Iterations`.
ITERATIONS = "onnxpass.iterations"
# The body's name marks a loop as rolled, since that outlasts `strip-metadata`. It ends in the count.
_BODY_NAME = re.compile(r"onnxpass\.rolled\.(\d{1,6})")
_FIRST_OPSET_WITH_AXES_INPUT = 13


def body_name(count: int) -> str:
    return f"onnxpass.rolled.{count}"


def iteration_count(node: ir.Node) -> int | None:
    """Return how often a loop that `roll` made runs, or None for any other node."""
    if node.op_type not in ("Loop", "Scan") or node.domain:
        return None
    matches = [_BODY_NAME.fullmatch(graph.name or "") for graph in subgraphs(node)]
    return int(matches[0][1]) if matches and matches[0] else None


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
    tensor = constant_value(index or known(node.inputs[1]))
    return None if tensor is None or len(tensor.shape) or tensor.numpy() < 0 else int(tensor.numpy())


def _unsqueezed(value: ir.Value | None) -> ir.Value | None:
    """Return x if the value is x with a new first axis."""
    node = value.producer() if value else None
    if node is None or node.op_type != "Unsqueeze" or node.domain:
        return None
    given = constant_value(node.inputs[1]) if len(node.inputs) > 1 and node.inputs[1] else None
    axes = node.attributes.get_ints("axes", ()) if given is None else given.numpy().ravel().tolist()
    return node.inputs[0] if list(axes) == [0] else None
