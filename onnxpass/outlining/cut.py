"""Cutting a graph into regions: the exact nodes of each call of each selected module."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import onnx_ir as ir

from onnxpass.analysis.graphs import operands, producers, subgraphs
from onnxpass.analysis.modules import Site
from onnxpass.analysis.regions import Region
from onnxpass.analysis.repeats import split_repeats
from onnxpass.analysis.roles import Role, Roles
from onnxpass.analysis.scopes import Scope, scope_of
from onnxpass.outlining.cycles import split_cycles
from onnxpass.outlining.hoisting import shared_work
from onnxpass.rewrite.dead_code import live_nodes


class Target(NamedTuple):
    """The function that a module is to become."""

    name: str
    domain: str


def cut(targets: Mapping[Site, Target], roles: Roles) -> list[Region]:
    """The regions of the selected modules. Where those nest, the outer one takes the nodes."""
    by_owner: dict[ir.Graph, dict[Scope, Target]] = {}
    for (owner, scope), target in targets.items():
        by_owner.setdefault(owner, {})[scope] = target
    return [region for owner, scopes in by_owner.items() for region in _cut_graph(owner, scopes, roles)]


def _cut_graph(graph: ir.Graph, targets: Mapping[Scope, Target], roles: Roles) -> Iterator[Region]:
    nodes = live_nodes(graph, roles.purity)
    modules, strays, others = _label(graph, nodes, targets, roles)
    regions = [
        dataclasses.replace(module, nodes=call) for module in modules for call in split_repeats(module, roles)
    ]
    if regions:
        _adopt(nodes, strays, regions, roles)
        hoisted = shared_work(regions, roles)
        for region in regions:
            region.nodes = [node for node in region.nodes if node not in hoisted]
        yield from _without_cycles(nodes, regions, roles)
    for node in others:
        for inner in subgraphs(node):
            yield from _cut_graph(inner, targets, roles)


def _label(
    graph: ir.Graph, nodes: Sequence[ir.Node], targets: Mapping[Scope, Target], roles: Roles
) -> tuple[list[Region], set[ir.Node], list[ir.Node]]:
    """Sort the nodes into those of each selected module, those that one may adopt, and the rest."""
    modules: dict[Scope, Region] = {}
    selected: dict[Scope, Scope | None] = {}
    strays, others = set(), []
    for node in nodes:
        scope = scope_of(node)
        if scope not in selected:
            prefixes = (scope[:depth] for depth in range(1, len(scope) + 1))
            selected[scope] = next((prefix for prefix in prefixes if prefix in targets), None)
        if (module := selected[scope]) is None:
            if not scope or roles.of_node(node) is Role.SIZE:
                strays.add(node)
            others.append(node)
            continue
        if module not in modules:
            modules[module] = Region(graph, module, [], *targets[module])
        modules[module].nodes.append(node)
    # A subgraph that may move into a body as a whole is not also cut.
    return list(modules.values()), strays, [node for node in others if node not in strays or not modules]


def _adopt(nodes: Sequence[ir.Node], strays: set[ir.Node], regions: Sequence[Region], roles: Roles) -> None:
    """Give a region the nodes without a module that lie in its midst, or only prepare its weights."""
    owners = {node: region for region in regions for node in region.nodes}
    position = {node: index for index, node in enumerate(nodes)}
    fed_by: dict[ir.Node, Region] = {}
    for node in filter(strays.__contains__, nodes):
        sources = sorted((p for p in producers(node) if p in position), key=position.__getitem__)
        feeders = (
            owners.get(p) or fed_by.get(p) for p in reversed(sources) if _carries_data(p, roles, fed_by)
        )
        if (region := next(filter(None, feeders), None)) is not None:
            fed_by[node] = region

    readers: dict[ir.Node, set[Region | None]] = {node: set() for node in strays}
    for node in reversed(nodes):
        if node in strays:
            region, role = fed_by.get(node), roles.of_node(node)
            if region is not None and (region in readers[node] or _is_amid(node, region, position, role)):
                owners[node] = region
            elif len(readers[node]) == 1:
                (only,) = readers[node]
                if only is not None and (role is Role.WEIGHT or _is_amid(node, only, position, role)):
                    owners[node] = only
        for value in operands(node):
            if value is not None and (source := value.producer()) in strays and source is not None:
                readers[source].add(owners.get(node))

    for region in regions:
        region.nodes = []
    for node in filter(owners.__contains__, nodes):
        owners[node].nodes.append(node)


def _carries_data(source: ir.Node, roles: Roles, fed_by: Mapping[ir.Node, Region]) -> bool:
    """Literals and sizes are shared between modules, so who owns them says nothing about their readers."""
    return roles.of_node(source) is Role.ACTIVATION or source in fed_by


def _is_amid(node: ir.Node, region: Region, position: Mapping[ir.Node, int], role: Role) -> bool:
    return role is Role.ACTIVATION and position[region.nodes[0]] < position[node] < position[region.nodes[-1]]


def _without_cycles(nodes: Sequence[ir.Node], regions: Sequence[Region], roles: Roles) -> Iterator[Region]:
    owners = {node: region for region in regions for node in roles.core_of(region.nodes)}
    for region, pieces in split_cycles(nodes, owners).items():
        numbers = {node: number for number, piece in enumerate(pieces) for node in piece}
        parts: list[list[ir.Node]] = [[] for _ in pieces]
        number = len(pieces) - 1
        for node in reversed(region.nodes):  # Constants and sizes go with the node that follows them.
            number = numbers.get(node, number)
            parts[number].append(node)
        yield from (
            dataclasses.replace(region, nodes=part[::-1]) for part in parts if roles.core_of(part[::-1])
        )
