"""Cutting a graph into regions: the exact nodes of each call of each selected module."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import onnx_ir as ir

from onnxpass.graph.dead_code import live_nodes
from onnxpass.graph.roles import Role, Roles
from onnxpass.graph.scopes import Scope, scope_of
from onnxpass.graph.walking import producers, subgraphs
from onnxpass.modules.regions import Region
from onnxpass.modules.repeats import split_repeats
from onnxpass.modules.tree import Site
from onnxpass.outlining.cycles import split_cycles
from onnxpass.outlining.hoisting import shared_work

_Scopes = Callable[[ir.Node], Scope]


class Target(NamedTuple):
    """The function that a module is to become."""

    name: str
    domain: str


def cut(targets: Mapping[Site, Target], roles: Roles, scope_of: _Scopes = scope_of) -> list[Region]:
    """The regions of the selected modules. Where those nest, the outer one takes the nodes."""
    by_owner: dict[ir.Graph, dict[Scope, Target]] = {}
    for (owner, scope), target in targets.items():
        by_owner.setdefault(owner, {})[scope] = target
    return [
        region for owner, scopes in by_owner.items() for region in _cut_graph(owner, scopes, roles, scope_of)
    ]


def _cut_graph(
    graph: ir.Graph, targets: Mapping[Scope, Target], roles: Roles, scope_of: _Scopes
) -> Iterator[Region]:
    nodes = live_nodes(graph, roles.purity.is_droppable)
    modules, sizes, others = _label(graph, nodes, targets, roles, scope_of)
    regions = [
        dataclasses.replace(module, nodes=call) for module in modules for call in split_repeats(module, roles)
    ]
    if regions:
        _adopt_sizes(nodes, sizes, regions, roles)
        hoisted = shared_work(regions, roles)
        for region in regions:
            region.nodes = _without_others_sizes(
                [node for node in region.nodes if node not in hoisted], roles
            )
        yield from _without_cycles(nodes, regions, roles)
    for node in others:
        for inner in subgraphs(node):
            yield from _cut_graph(inner, targets, roles, scope_of)


def _label(
    graph: ir.Graph,
    nodes: Sequence[ir.Node],
    targets: Mapping[Scope, Target],
    roles: Roles,
    scope_of: _Scopes,
) -> tuple[list[Region], set[ir.Node], list[ir.Node]]:
    """Sort the nodes into those of each selected module, the sizes outside them, and all outside them."""
    modules: dict[Scope, Region] = {}
    selected: dict[Scope, Scope | None] = {}
    sizes, others = set(), []
    for node in nodes:
        scope = scope_of(node)
        if scope not in selected:
            prefixes = (scope[:depth] for depth in range(1, len(scope) + 1))
            selected[scope] = next((prefix for prefix in prefixes if prefix in targets), None)
        if (module := selected[scope]) is None:
            if roles.of_node(node) is Role.SIZE:
                sizes.add(node)
            others.append(node)
            continue
        if module not in modules:
            modules[module] = Region(graph, module, [], *targets[module])
        modules[module].nodes.append(node)
    return list(modules.values()), sizes, others


def _adopt_sizes(
    nodes: Sequence[ir.Node], sizes: set[ir.Node], regions: Sequence[Region], roles: Roles
) -> None:
    """Give a region the size arithmetic, whoever owns it, that leads from its tensors back to its nodes."""
    owners = {node: region for region in regions for node in region.nodes}
    fed_by: dict[ir.Node, Region] = {}
    position = {node: index for index, node in enumerate(nodes)}
    for node in filter(sizes.__contains__, nodes):
        # Sizes are shared between modules, so who owns one says nothing about its readers.
        sources = (
            p for p in producers(node) if p in fed_by or (p in owners and roles.of_node(p) is Role.ACTIVATION)
        )
        if (source := max(sources, key=position.__getitem__, default=None)) is not None:
            fed_by[node] = fed_by.get(source) or owners[source]
    readers: dict[ir.Node, list[ir.Node]] = {node: [] for node in fed_by}
    for node in nodes if fed_by else ():
        for source in filter(readers.__contains__, producers(node)):
            readers[source].append(node)
    adopting = set()
    for node, region in reversed(fed_by.items()):
        if any(owners.get(reader) is region for reader in readers[node]):
            owners[node] = region
            adopting.add(region)
    for region in adopting:
        region.nodes = []
    for node in nodes:
        if (owner := owners.get(node)) in adopting and owner is not None:
            owner.nodes.append(node)


def _without_others_sizes(nodes: list[ir.Node], roles: Roles) -> list[ir.Node]:
    """Drop the size arithmetic that serves only other modules. An optimizer leaves it in the first layer."""
    if all(roles.of_node(node) is not Role.SIZE for node in nodes):
        return nodes
    kept, read = [], set[ir.Node]()
    for node in reversed(nodes):
        if node in read or roles.of_node(node) is not Role.SIZE:
            kept.append(node)
            read.update(producers(node))
    return kept[::-1]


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
