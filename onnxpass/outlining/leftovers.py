"""Noticing that a function lacks a part of its module's work."""

from collections.abc import Sequence

import onnx_ir as ir

from onnxpass.graph.roles import Role, Roles
from onnxpass.graph.scopes import scope_of
from onnxpass.graph.walking import describe
from onnxpass.modules.parameters import parameter_read_by
from onnxpass.modules.regions import Region


def weights_left_outside(regions: Sequence[Region], roles: Roles) -> list[str]:
    """A warning for each function whose module has, by its name, a weight that other nodes read."""
    modules = {region.path: region for region in regions if region.path}
    owners = {node: region for region in regions for node in region.nodes}
    left: dict[str, list[tuple[ir.Value, ir.Node]]] = {}
    for graph in dict.fromkeys(region.graph for region in regions):
        for name, value in graph.initializers.items():
            words = name.split(".")[:32]
            paths = (".".join(words[:end]) for end in range(1, len(words)))
            region = next((modules[path] for path in paths if path in modules), None)
            if region is not None and roles.of(value) is Role.WEIGHT:
                readers = _readers(value, roles)
                outside = [
                    node for node in readers if node not in owners and _is_foreign(node, region, value)
                ]
                # A weight that other calls read too was merged with its equals, and its name says little.
                if outside and all(owners.get(node, region) is region for node in readers):
                    left.setdefault(region.name, []).append((value, outside[0]))
    return [
        f"{name} may be incomplete: {found[0][0].name!r} is read outside, by {describe(found[0][1])}"
        + (f", and {len(found) - 1} more weights are read there" if found[1:] else "")
        for name, found in left.items()
    ]


def _is_foreign(reader: ir.Node, region: Region, weight: ir.Value) -> bool:
    """Not so what was hoisted out of the module, nor a node that records another parameter of equal value."""
    is_hoisted = scope_of(reader)[: len(region.scope)] == region.scope
    return not is_hoisted and parameter_read_by(reader, weight) in (None, weight.name)


def _readers(weight: ir.Value, roles: Roles) -> list[ir.Node]:
    """The nodes of its graph that read the weight, also after it was transposed or dequantized."""
    readers = dict.fromkeys(node for node in weight.consumers() if node.graph is weight.graph)
    for node in (pending := list(readers)):
        if roles.of_node(node) is Role.WEIGHT:
            pending += (new := [reader for reader in node.successors() if reader not in readers])
            readers.update(dict.fromkeys(new))
    return [node for node in pending if roles.of_node(node) is Role.ACTIVATION]
