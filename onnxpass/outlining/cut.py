"""Cutting a graph into regions: the exact nodes of each call of each selected module."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import onnx_ir as ir

from onnxpass.graph.dead_code import live_nodes
from onnxpass.graph.roles import Role, Roles
from onnxpass.graph.scopes import Scope, scope_of
from onnxpass.graph.walking import producers, subgraphs
from onnxpass.modules.regions import Region
from onnxpass.modules.repeated_calls import split_repeats
from onnxpass.modules.tree import Site
from onnxpass.outlining.cycles import split_cycles
from onnxpass.outlining.hoisting import shared_work

_Scopes = Callable[[ir.Node], Scope]


class FunctionName(NamedTuple):
    """The name and domain of the function that a module is to become."""

    name: str
    domain: str


def cut(targets: Mapping[Site, FunctionName], roles: Roles, scope_of: _Scopes = scope_of) -> list[Region]:
    """Return a region for each call of the selected modules. Where they nest, the outer takes the nodes."""
    by_owner: dict[ir.Graph, dict[Scope, FunctionName]] = {}
    for (owner, scope), target in targets.items():
        by_owner.setdefault(owner, {})[scope] = target
    return [
        region for owner, scopes in by_owner.items() for region in _cut_graph(owner, scopes, roles, scope_of)
    ]


def _cut_graph(
    graph: ir.Graph, targets: Mapping[Scope, FunctionName], roles: Roles, scope_of: _Scopes
) -> Iterator[Region]:
    nodes = live_nodes(graph, roles.purity.is_droppable)
    modules, sizes, others = _sort_by_module(graph, nodes, targets, roles, scope_of)
    regions = [
        dataclasses.replace(module, nodes=call) for module in modules for call in split_repeats(module, roles)
    ]
    if regions:
        _adopt_sizes(nodes, sizes, regions, roles)
        hoisted = shared_work(regions, roles)
        for region in regions:
            region.nodes = _without_unread_sizes(
                [node for node in region.nodes if node not in hoisted], roles
            )
        yield from _without_cycles(nodes, regions, roles)
    for node in others:
        for inner in subgraphs(node):
            yield from _cut_graph(inner, targets, roles, scope_of)


def _sort_by_module(
    graph: ir.Graph,
    nodes: Sequence[ir.Node],
    targets: Mapping[Scope, FunctionName],
    roles: Roles,
    scope_of: _Scopes,
) -> tuple[list[Region], set[ir.Node], list[ir.Node]]:
    """Return a region for each selected module, the size nodes outside those, and all nodes outside them."""
    modules: dict[Scope, Region] = {}
    selected: dict[Scope, Scope | None] = {}
    sizes = set()
    others = []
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
    """Add to each region the outside size arithmetic that leads from its tensors back to its nodes."""
    owners = {node: region for region in regions for node in region.nodes}
    fed_by = _regions_behind_sizes(nodes, sizes, owners, roles)
    if not fed_by:
        return
    consumers = _consumers_of(fed_by, nodes)
    adopting = set()
    for node, region in reversed(fed_by.items()):
        if any(owners.get(consumer) is region for consumer in consumers[node]):
            owners[node] = region
            adopting.add(region)
    for region in adopting:
        region.nodes = []
    for node in nodes:
        if owners.get(node) in adopting:
            owners[node].nodes.append(node)


def _regions_behind_sizes(
    nodes: Sequence[ir.Node], sizes: set[ir.Node], owners: Mapping[ir.Node, Region], roles: Roles
) -> dict[ir.Node, Region]:
    """Map each size node that derives from a region's activations to the latest such region."""
    fed_by: dict[ir.Node, Region] = {}
    position = {node: index for index, node in enumerate(nodes)}
    for node in filter(sizes.__contains__, nodes):
        # Sizes are shared between modules, so who owns one says nothing about its consumers.
        sources = [
            p for p in producers(node) if p in fed_by or (p in owners and roles.of_node(p) is Role.ACTIVATION)
        ]
        if sources:
            latest = max(sources, key=position.__getitem__)
            fed_by[node] = fed_by.get(latest) or owners[latest]
    return fed_by


def _consumers_of(wanted: Iterable[ir.Node], nodes: Sequence[ir.Node]) -> dict[ir.Node, list[ir.Node]]:
    """Return the `nodes` that read each wanted node, directly or from a subgraph."""
    consumers: dict[ir.Node, list[ir.Node]] = {node: [] for node in wanted}
    for node in nodes:
        for source in filter(consumers.__contains__, producers(node)):
            consumers[source].append(node)
    return consumers


def _without_unread_sizes(nodes: list[ir.Node], roles: Roles) -> list[ir.Node]:
    """Drop the size arithmetic that serves only other modules. An optimizer leaves it in the first layer."""
    if all(roles.of_node(node) is not Role.SIZE for node in nodes):
        return nodes
    kept = []
    read: set[ir.Node] = set()
    for node in reversed(nodes):
        if node in read or roles.of_node(node) is not Role.SIZE:
            kept.append(node)
            read.update(producers(node))
    return kept[::-1]


def _without_cycles(nodes: Sequence[ir.Node], regions: Sequence[Region], roles: Roles) -> Iterator[Region]:
    """Yield the regions, split wherever one call in place of a region would make a cycle."""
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
