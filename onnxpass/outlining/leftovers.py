"""Warning of a function that lacks part of its module's work, as after a fusion across its boundary."""

from collections.abc import Iterator, Sequence

import onnx_ir as ir

from onnxpass.graph.roles import Role, Roles
from onnxpass.graph.scopes import scope_of
from onnxpass.graph.walking import describe
from onnxpass.modules.parameters import parameter_read_by
from onnxpass.modules.regions import Region


def weights_left_outside(regions: Sequence[Region], roles: Roles) -> list[str]:
    """Return a warning for each function whose module has a weight, by name, that an outside node reads."""
    owners = {node: region for region in regions for node in region.nodes}
    left: dict[str, list[tuple[ir.Value, ir.Node]]] = {}
    for region, weight in _named_weights(regions, roles):
        consumers = _consumers(weight, roles)
        outside = [node for node in consumers if node not in owners and _is_foreign(node, region, weight)]
        # A weight that other calls read too was merged with its equals, and its name says little.
        if outside and all(owners.get(node, region) is region for node in consumers):
            left.setdefault(region.name, []).append((weight, outside[0]))
    return [
        f"{name} may be incomplete: {weight.name!r} is read outside, by {describe(consumer)}"
        + (f", and {len(more)} more weights are read there" if more else "")
        for name, ((weight, consumer), *more) in left.items()
    ]


def _named_weights(regions: Sequence[Region], roles: Roles) -> Iterator[tuple[Region, ir.Value]]:
    """Yield each weight whose name starts with a region's path, with that region."""
    modules = {region.path: region for region in regions if region.path}
    for graph in dict.fromkeys(region.graph for region in regions):
        for name, value in graph.initializers.items():
            words = name.split(".")[:32]
            paths = (".".join(words[:end]) for end in range(1, len(words)))
            region = next((modules[path] for path in paths if path in modules), None)
            if region is not None and roles.of(value) is Role.WEIGHT:
                yield region, value


def _is_foreign(consumer: ir.Node, region: Region, weight: ir.Value) -> bool:
    """Whether an outside consumer does the module's work with this weight.

    It does not if it was hoisted out of the module, or records another parameter that has equal values.
    """
    is_hoisted = scope_of(consumer)[: len(region.scope)] == region.scope
    return not is_hoisted and parameter_read_by(consumer, weight) in (None, weight.name)


def _consumers(weight: ir.Value, roles: Roles) -> list[ir.Node]:
    """Return the nodes of its graph that apply the weight, also after it was transposed or dequantized."""
    reached = list(dict.fromkeys(node for node in weight.consumers() if node.graph is weight.graph))
    seen = set(reached)
    for node in reached:
        if roles.of_node(node) is Role.WEIGHT:
            new = [consumer for consumer in node.successors() if consumer not in seen]
            reached += new
            seen.update(new)
    return [node for node in reached if roles.of_node(node) is Role.ACTIVATION]
