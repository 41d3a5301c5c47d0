"""Taking work that several calls share out of the one that happens to own it.

The exporter's optimizer merges equal nodes, so the first layer owns the mask and the rotary tables of all.

1. Note each value that a call reads from another call, and the place at which it does.
2. If the owner reads it at that place too, it is shared work. (A call's result is read by the next call as
   well, but at another place.) Hoist its node and that node's ancestors in the call, unless one is heavy.
3. Hoist the like nodes of any call that had this work to itself, so that it stays alike.

    before                                   after
    layer 0:  m = Not(mask)                  m = Not(mask)
              a = Where(m, x, 0)             layer 0:  a = Where(m, x, 0)
    layer 1:  b = Where(m, a, 0)             layer 1:  b = Where(m, a, 0)
"""

import collections
from collections.abc import Iterable, Iterator, Sequence

import onnx_ir as ir

from onnxpass.graph.roles import Role, Roles
from onnxpass.graph.walking import operands, producers
from onnxpass.modules.regions import Region

# Where a value is read and what made it: the function, the reader's path, op and operand, the maker's op.
_Place = tuple[str, str, str, int, str]


def shared_work(regions: Sequence[Region], roles: Roles) -> set[ir.Node]:
    """The light nodes that must stay outside for the calls to be alike."""
    owners = {node: region for region in regions for node in region.nodes}
    borrowed: dict[ir.Value, dict[_Place, list[Region]]] = {}
    for region in regions:
        for reader, index, value, maker in _reads(region, roles):
            if owners.get(maker, region) is not region:
                place = _place(region, reader, index, maker)
                borrowed.setdefault(value, collections.defaultdict(list))[place].append(region)

    hoisted: set[ir.Node] = set()
    served: dict[_Place, set[Region]] = collections.defaultdict(set)
    for region in dict.fromkeys(owners[node] for value in borrowed if (node := value.producer()) is not None):
        light = _light_nodes(region, roles)
        for reader, index, value, maker in _reads(region, roles):
            if value in borrowed and maker in light:
                place = _place(region, reader, index, maker)
                if place in borrowed[value]:
                    served[place].update((region, *borrowed[value][place]))
                    _add_with_ancestors(maker, light, hoisted)

    # A call that had this work to itself, such as the only layer with another mask, must give it up too.
    twins: set[ir.Node] = set()
    for region in regions:
        if lacking := {p for p, users in served.items() if p[0] == region.name and region not in users}:
            light = _light_nodes(region, roles)
            for reader, index, _, maker in _reads(region, roles):
                if maker in light and _place(region, reader, index, maker) in lacking:
                    _add_with_ancestors(maker, light, twins)
    affordable = len(hoisted | twins) <= max(len(region.nodes) for region in regions)
    return hoisted | twins if affordable else hoisted


def _reads(region: Region, roles: Roles) -> Iterator[tuple[ir.Node, int, ir.Value, ir.Node]]:
    """The computed tensors that the region reads. Sizes need no hoisting, since they are cloned."""
    for reader in region.nodes:
        for index, value in enumerate(operands(reader)):
            maker = None if value is None else value.producer()
            if value is not None and maker is not None and roles.of(value) in (Role.ACTIVATION, Role.WEIGHT):
                yield reader, index, value, maker


def _place(region: Region, reader: ir.Node, index: int, maker: ir.Node) -> _Place:
    return region.name, region.sub_path(reader), reader.op_type, index, maker.op_type


def _light_nodes(region: Region, roles: Roles) -> set[ir.Node]:
    """The nodes that no heavy op of the region feeds."""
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
