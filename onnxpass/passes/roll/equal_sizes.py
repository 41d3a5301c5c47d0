"""Finding the sizes that each call computes for itself, although they must be equal in all.

A compiler needs the sizes in a loop not to depend on the iteration, so all calls get the first one's.
"""

from collections import Counter
from collections.abc import Container, Iterator, Mapping, Sequence

import onnx_ir as ir

from onnxpass.graph.constants import constant_value
from onnxpass.passes.roll.runs import Run
from onnxpass.passes.roll.sizes import Sizes

# An operand of a node, and what it is to read instead.
Change = tuple[ir.Node, int, ir.Value | None]


def equal_sizes(
    run: Run, sizes: Sizes, functions: Mapping[ir.OperatorIdentifier, ir.Function]
) -> Iterator[Change]:
    """Yield the changes that give each iteration the first one's sizes, where they are equal."""
    inside = {node for nodes in run.iterations for node in nodes}
    for row in zip(*run.iterations, strict=True):
        first = row[0]
        for group in _interchangeable(first, functions.get(first.op_identifier())):
            found = [_described([node.inputs[index] for index in group], sizes, inside) for node in row]
            if found[0] is not None and found.count(found[0]) == len(found):
                changes = ((node, index, first.inputs[index]) for node in row for index in group)
                yield from (change for change in changes if change[0].inputs[change[1]] is not change[2])


def _interchangeable(node: ir.Node, function: ir.Function | None) -> list[list[int]]:
    """Group the operands that a body only adds to each other, which exporters put in any order."""
    groups: dict[object, list[int]] = {}
    formals = dict(enumerate(function.inputs)) if function else {}
    for index in range(len(node.inputs)):
        formal = formals.get(index)
        readers = frozenset(formal.consumers() if formal and not formal.is_graph_output() else ())
        is_added = bool(readers) and all(_adds_two(reader) for reader in readers)
        groups.setdefault(readers if is_added else index, []).append(index)
    return list(groups.values())


def _adds_two(node: ir.Node) -> bool:
    return node.op_type in ("Add", "Mul") and not node.domain and len(set(node.inputs)) == 2


def _described(values: Sequence[ir.Value | None], sizes: Sizes, inside: Container[ir.Node]) -> object:
    """Return what the values hold, in no order, or None unless all are sizes from outside the run."""
    facts = []
    for value in values:
        if value is None or value.producer() in inside or constant_value(value) is not None:
            return None
        facts.append((sizes.fact(value).dtype, sizes.shape(value), sizes.items(value)))
    return None if any(None in fact for fact in facts) else Counter(facts)
