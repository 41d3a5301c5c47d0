"""Splitting the nodes of a module that was called several times into its calls.

The exporter gives every call the same path. But calls read the same parameters in the same order, so the
nodes that read parameters (the anchors) repeat. Other nodes may not: the optimizer leaves work that the calls
share in the first one only. A split is a guess. A wrong one changes the functions, never the results.
"""

import itertools
from collections.abc import Hashable, Sequence

import onnx_ir as ir

from onnxpass.graph.constants import tensor_key
from onnxpass.graph.roles import Role, Roles
from onnxpass.graph.scopes import MODULE_CALL, STACK_TRACE, fx_parameters
from onnxpass.modules.regions import Region


def split_repeats(region: Region, roles: Roles) -> list[list[ir.Node]]:
    """Split a region's nodes into one list for each call of its module."""
    work = [node for node in region.nodes if roles.of_node(node) is Role.ACTIVATION]
    anchors = [i for i, node in enumerate(work) if Role.WEIGHT in map(roles.of, node.inputs)]
    token = _parameter_token if anchors else _source_token
    anchors = anchors or list(range(len(work)))
    repeats = _count_repeats([(region.sub_path(work[i]), token(work[i], roles)) for i in anchors])
    for calls in (count for count in range(repeats, 1, -1) if repeats % count == 0):
        if ends := _ends_of_calls(region, work, anchors, calls):
            positions = {node: index + 1 for index, node in enumerate(region.nodes)}
            cuts = [0, *(positions[work[end - 1]] for end in ends[:-1]), len(region.nodes)]
            return [region.nodes[start:stop] for start, stop in itertools.pairwise(cuts)]
    return [region.nodes]


def _parameter_token(node: ir.Node, roles: Roles) -> Hashable:
    """Return a key that is equal for nodes that apply one op to the same parameters."""
    if MODULE_CALL in node.metadata_props:
        return None  # Its path already says whose weights it reads.
    stored = [v for v in node.inputs if v is not None and roles.of(v) is Role.WEIGHT and v.producer() is None]
    return node.op_type, tuple(fx_parameters(node) or stored)


def _source_token(node: ir.Node, roles: Roles) -> Hashable:
    """Return a key of the node's op, source line and literals, for a module that has no parameters."""
    literals = tuple(tensor_key(roles.literals[v]) for v in node.inputs if v in roles.literals)
    return node.op_type, node.metadata_props.get(STACK_TRACE, "").rpartition('File "')[2], literals


def _count_repeats(tokens: Sequence[Hashable]) -> int:
    """Return how many times the sequence repeats its shortest period."""
    size = len(tokens)
    periods = (period for period in range(1, size) if size % period == 0)
    return next((size // period for period in periods if tokens[period:] == tokens[:-period]), 1)


def _ends_of_calls(region: Region, work: list[ir.Node], anchors: list[int], calls: int) -> list[int] | None:
    """Return the index in `work` at which each call ends, or None if there are not so many similar calls."""
    steps = [(region.sub_path(node), node.op_type) for node in work]
    period = len(anchors) // calls
    tail = steps[anchors[-1] + 1 :]
    ends = []
    for following in range(period, len(anchors), period):
        found = _find_in_order(tail, steps, anchors[following - 1] + 1, anchors[following])
        if found is None:
            return None
        ends.append((found or [anchors[following - 1]])[-1] + 1)

    last_call = steps[ends[-1] :]
    for start, stop in itertools.pairwise([0, *ends]):
        found = _find_in_order(last_call, steps, start, stop)
        if found is None:
            return None
        # A call may do more than the last one only if the surplus serves others too.
        inside = set(work[start:stop])
        surplus = set(range(start, stop)).difference(found)
        surplus_ops = {steps[index] for index in surplus}
        suspects = (work[index] for index in range(start, stop) if steps[index] in surplus_ops)
        if surplus and not any(_is_read_beyond(node, inside) for node in suspects):
            return None
    return [*ends, len(work)]


def _is_read_beyond(node: ir.Node, inside: set[ir.Node]) -> bool:
    """Whether the node has consumers both among these nodes and outside them."""
    consumers = node.successors()
    return not inside.isdisjoint(consumers) and not inside.issuperset(consumers)


def _find_in_order(
    wanted: Sequence[Hashable], steps: Sequence[Hashable], start: int, stop: int
) -> list[int] | None:
    """Return the positions between `start` and `stop` at which `wanted` occurs as a subsequence, or None."""
    found: list[int] = []
    for index in range(start, stop):
        if len(found) < len(wanted) and steps[index] == wanted[len(found)]:
            found.append(index)
    return found if len(found) == len(wanted) else None
