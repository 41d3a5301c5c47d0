"""Sorting a run's operands and results into what a loop carries, reads once, and varies.

A *column* is one operand or result of a period, in every iteration.
"""

from collections.abc import Sequence, Set

import onnx_ir as ir

from onnxpass.graph.constants import constant_value, tensor_key
from onnxpass.graph.fingerprints import node_key
from onnxpass.graph.purity import Purity
from onnxpass.graph.walking import subgraphs
from onnxpass.ops.shapes.facts import known
from onnxpass.passes.roll.runs import Run
from onnxpass.passes.roll.sizes import Sizes

Column = tuple[ir.Value, ...]

# A constant up to this size is not worth the lookup that would store it once.
MOST_COPIED_ELEMENTS = 16


class Columns:
    """A run, with the nodes that only prepare its operands or cast its results, as columns.

    Args:
        in_runs: The nodes of all runs, since no node can be in two loops.

    Attributes:
        nodes: For each node of the body, the node that it stands for in each iteration.
        carried: Each operand that is the last iteration's result, with that result.
        weights: The operands that are other constants in each iteration.
        stacked: The other operands that vary.
        results: The results that the rest of the model reads, other than the last of a carried value.
    """

    def __init__(self, run: Run, sizes: Sizes, purity: Purity, in_runs: Set[ir.Node]) -> None:
        self.nodes: list[tuple[ir.Node, ...]] = list(zip(*run.iterations, strict=True))
        self.count, self._sizes, self._purity = len(run.iterations), sizes, purity
        self._in_runs = in_runs
        self._inside = {node for row in self.nodes for node in row}
        self._take_in_casts_of_results()
        self._take_in_preparations()
        made = {column[0]: column for row in self.nodes for column in outputs_of(row)}
        self.carried: dict[Column, Column] = {}
        self.weights: dict[Column, None] = {}
        self.stacked: dict[Column, None] = {}
        for column in (column for row in self.nodes for column in inputs_of(row) if column[0] not in made):
            if column[1] in made:
                self.carried[column] = made[column[1]]
            elif not is_invariant(column):
                (self.weights if all(map(_is_constant, column)) else self.stacked)[column] = None
        last = set(self.carried.values())
        self.results = [
            column
            for column in made.values()
            if any(map(self.is_read_outside, column[: -1 if column in last else None]))
        ]

    def is_read_outside(self, value: ir.Value) -> bool:
        return value.is_graph_output() or not self._inside.issuperset(value.consumers())

    def _take_in_casts_of_results(self) -> None:
        for column in [column for row in self.nodes for column in outputs_of(row)]:
            readers = [value.consumers() for value in column]
            if all(len(found) == 1 and found[0].op_type == "Cast" for found in readers):
                row = tuple(found[0] for found in readers)
                is_final = all(
                    node.outputs[0].is_graph_output() and not node.outputs[0].uses() for node in row
                )
                if is_final and self._are_alike(row):
                    self.nodes.append(row)
                    self._inside.update(row)

    def _take_in_preparations(self) -> None:
        """Move into the body what each iteration alone needs: its casts, sizes and dequantizers."""
        pending = [column for row in self.nodes for column in inputs_of(row)]
        for column in pending:
            row = tuple(node for value in column if (node := value.producer()) is not None)
            is_private = len(set(row)) == self.count and not any(map(self.is_read_outside, column))
            if (
                is_private
                and self._are_alike(row)
                and self._is_preparation(row)
                and self._is_read_in_step(column)
            ):
                self.nodes.insert(0, row)
                self._inside.update(row)
                pending += inputs_of(row)
        self.nodes = _sorted(self.nodes)

    def _is_read_in_step(self, column: Column) -> bool:
        """Whether every reader of a value of the column lies in that value's own iteration."""
        rows = {row[0]: row for row in self.nodes}
        first = [(rows.get(node), index) for node, index in column[0].uses()]
        return all(
            row is not None and len(value.uses()) == len(first) and row[at].inputs[index] is value
            for at, value in enumerate(column)
            for row, index in first
        )

    def _are_alike(self, row: Sequence[ir.Node]) -> bool:
        first = row[0]
        is_plain = len(first.outputs) == 1 and not subgraphs(first) and self._purity.is_droppable(first)
        is_free = self._inside.isdisjoint(row) and self._in_runs.isdisjoint(row)
        is_beside = all(node.graph is self.nodes[0][0].graph for node in row)
        return is_plain and is_free and is_beside and len(set(map(node_key, row))) == 1

    def _is_preparation(self, row: Sequence[ir.Node]) -> bool:
        operands, dtype = inputs_of(row), self._sizes.fact(row[0].outputs[0]).dtype
        if not operands or any(
            len({value is None for value in each}) > 1 for each in zip(*(n.inputs for n in row), strict=True)
        ):
            return False
        kinds = [{(self._sizes.fact(v).dtype, self._sizes.shape(v)) for v in column} for column in operands]
        if any(len(kind) > 1 or None in next(iter(kind)) for kind in kinds):
            return False
        varying = [column for column in operands if not is_invariant(column)]
        if any(
            self._sizes.fact(column[0]).items is not None and _is_constant(column[0]) for column in varying
        ):
            return False  # They may be axes or bounds, which have to stay constant.
        is_of_weights = all(_is_from_constants(column[0]) for column in operands)
        return is_of_weights or row[0].op_type == "Cast" or dtype == ir.DataType.INT64


def inputs_of(row: Sequence[ir.Node]) -> list[Column]:
    columns = zip(*(node.inputs for node in row), strict=True)
    return [tuple(map(known, column)) for column in columns if column[0] is not None]


def outputs_of(row: Sequence[ir.Node]) -> list[Column]:
    return [column for column in zip(*(node.outputs for node in row), strict=True) if column[0].name]


def is_invariant(column: Column) -> bool:
    """Whether every iteration reads the same value, or an equal constant."""
    return len({tensor_key(known(constant_value(v))) if _is_constant(v) else v for v in column}) == 1


def _is_constant(value: ir.Value) -> bool:
    """Whether the value is a constant that can be stored in a stack.

    A Constant's long list of numbers is none: it has no tensor by which it could be recognized again.
    """
    tensor = constant_value(value)
    return tensor is not None and (tensor.size <= MOST_COPIED_ELEMENTS or tensor is constant_value(value))


def _is_from_constants(value: ir.Value, steps: int = 4) -> bool:
    node = value.producer()
    if _is_constant(value) or node is None or not steps:
        return _is_constant(value)
    return all(_is_from_constants(operand, steps - 1) for operand in node.inputs if operand is not None)


def _sorted(rows: Sequence[tuple[ir.Node, ...]]) -> list[tuple[ir.Node, ...]]:
    """Return the rows in the order of their first iteration's nodes."""
    order = {node: place for place, node in enumerate(known(rows[0][0].graph))}
    return sorted(rows, key=lambda row: order[row[0]])
