"""Hoisting work that several calls share out of the call that happens to own it.

The exporter's optimizer merges equal nodes, so the first layer owns the mask and the rotary tables of all.

1. Note each value that a call reads from another call, and the use: which node reads it, as which input.
2. If the owner has the same use of it, it is shared work. (The next call reads a call's result too, but with
   another use.) Hoist its producer and that node's ancestors in the call, unless one is heavy.
3. Hoist the corresponding nodes of any call that had this work to itself, so that all calls stay alike.

    before                                   after
    layer 0:  m = Not(mask)                  m = Not(mask)
              a = Where(m, x, 0)             layer 0:  a = Where(m, x, 0)
    layer 1:  b = Where(m, a, 0)             layer 1:  b = Where(m, a, 0)
"""

import collections
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import onnx_ir as ir

from onnxpass.graph.roles import Role, Roles
from onnxpass.graph.walking import operands, producers
from onnxpass.modules.regions import Region


class _Use(NamedTuple):
    """A read of a value, in terms that are equal for the corresponding reads of other calls."""

    function: str
    consumer_path: str
    consumer_op: str
    operand: int
    producer_op: str


def shared_work(regions: Sequence[Region], roles: Roles) -> set[ir.Node]:
    """Return the cheap nodes that must stay outside the regions for the calls to be alike."""
    owners = {node: region for region in regions for node in region.nodes}
    borrowed = _borrowed_values(regions, owners, roles)
    hoisted: set[ir.Node] = set()
    served: dict[_Use, set[Region]] = collections.defaultdict(set)
    for region in dict.fromkeys(owners[node] for value in borrowed if (node := value.producer()) is not None):
        light = _light_nodes(region, roles)
        for consumer, index, value, producer in _reads(region, roles):
            if value in borrowed and producer in light:
                use = _use(region, consumer, index, producer)
                if use in borrowed[value]:
                    served[use].update((region, *borrowed[value][use]))
                    _add_with_ancestors(producer, light, hoisted)
    with_counterparts = hoisted | _counterparts(regions, served, roles)
    is_affordable = len(with_counterparts) <= max(len(region.nodes) for region in regions)
    return with_counterparts if is_affordable else hoisted


def _borrowed_values(
    regions: Sequence[Region], owners: Mapping[ir.Node, Region], roles: Roles
) -> dict[ir.Value, dict[_Use, list[Region]]]:
    """Return the values that a region reads from another, with the regions that have each use of them."""
    borrowed: dict[ir.Value, dict[_Use, list[Region]]] = {}
    for region in regions:
        for consumer, index, value, producer in _reads(region, roles):
            if owners.get(producer, region) is not region:
                use = _use(region, consumer, index, producer)
                borrowed.setdefault(value, {}).setdefault(use, []).append(region)
    return borrowed


def _counterparts(
    regions: Sequence[Region], served: Mapping[_Use, set[Region]], roles: Roles
) -> set[ir.Node]:
    """Return the nodes with which a call does the hoisted work for itself, as a layer with its own mask."""
    found: set[ir.Node] = set()
    for region in regions:
        lacking = {
            use for use, users in served.items() if use.function == region.name and region not in users
        }
        if lacking:
            light = _light_nodes(region, roles)
            for consumer, index, _, producer in _reads(region, roles):
                if producer in light and _use(region, consumer, index, producer) in lacking:
                    _add_with_ancestors(producer, light, found)
    return found


def _reads(region: Region, roles: Roles) -> Iterator[tuple[ir.Node, int, ir.Value, ir.Node]]:
    """Yield consumer, input index, value and producer for each computed tensor that the region reads.

    Sizes are left out. They need no hoisting, since they are copied into the body.
    """
    for consumer in region.nodes:
        for index, value in enumerate(operands(consumer)):
            producer = None if value is None else value.producer()
            if (
                value is not None
                and producer is not None
                and roles.of(value) in (Role.ACTIVATION, Role.WEIGHT)
            ):
                yield consumer, index, value, producer


def _use(region: Region, consumer: ir.Node, index: int, producer: ir.Node) -> _Use:
    return _Use(region.name, region.sub_path(consumer), consumer.op_type, index, producer.op_type)


def _light_nodes(region: Region, roles: Roles) -> set[ir.Node]:
    """Return the region's cheap nodes that depend on none of its heavy ops."""
    light: set[ir.Node] = set()
    heavy: set[ir.Node] = set()
    for node in region.nodes:
        (light if heavy.isdisjoint(producers(node)) and roles.is_light(node) else heavy).add(node)
    return light


def _add_with_ancestors(node: ir.Node, among: set[ir.Node], found: set[ir.Node]) -> None:
    pending: list[Iterable[ir.Node]] = [(node,)]
    while pending:
        for current in pending.pop():
            if current in among and current not in found:
                found.add(current)
                pending.append(producers(current))
