"""Keys that describe how a region is wired. Two regions can share a body exactly when their keys are equal.

A key lists the region's nodes in an order that depends on the wiring alone. Each use of an outside value is
an anonymous slot. Literals and attributes count by type only, unless the strictness asks for more.
"""

from collections.abc import Hashable, Sequence
from typing import Literal

import onnx_ir as ir

from onnxpass.graph.constants import tensor_key
from onnxpass.graph.fingerprints import attribute_key, form_key, node_key
from onnxpass.graph.roles import Roles
from onnxpass.graph.walking import dependency_order, operands
from onnxpass.modules.regions import Region

# One node of a key: its label, and where each of its operands comes from.
NodeWiring = tuple[int, tuple[Hashable, ...]]
Key = tuple[NodeWiring, ...]
# What may differ between the calls of a body: any literal, only those that cannot be sizes, or none.
Strictness = Literal["parameters", "shapes", "exact"]

_SLOT = "slot"


def differ_in_shapes(first: NodeWiring, second: NodeWiring) -> bool:
    """Whether two nodes of one op are wired alike, apart from the shapes of outside values."""
    pairs = zip(first[1], second[1], strict=False)
    unequal = (part for pair in pairs if pair[0] != pair[1] for part in pair)
    return all(isinstance(part, tuple) and part[0] == _SLOT for part in unequal)


class Instance:
    """A region, prepared for comparison with others.

    Attributes:
        core: The nodes that a call must take over, each with its operands.
        order: Those nodes in an order that pairs them with the nodes of an equally wired instance.
    """

    def __init__(self, region: Region, roles: Roles) -> None:
        self.region = region
        self.owned = set(region.nodes)
        self.core = {node: operands(node) for node in roles.core_of(region.nodes)}
        self.arguments = set(region.signature.arguments.values()) if region.signature else set()
        self.results = list(region.signature.results) if region.signature else []
        self.order: list[ir.Node] = []

    def sources(self, node: ir.Node) -> list[ir.Node]:
        """Return the core nodes that this one reads."""
        return self.producers_of(self.core[node])

    def producers_of(self, values: Sequence[ir.Value | None]) -> list[ir.Node]:
        """Return the core nodes that produce these values."""
        producers = (value.producer() for value in values if value is not None)
        return [node for node in producers if node is not None and node in self.core]

    def sinks(self) -> list[ir.Node]:
        """Return the core nodes that no other core node reads."""
        read = {value.producer() for values in self.core.values() for value in values if value is not None}
        return [node for node in self.core if node not in read]

    def order_from(self, roots: Sequence[ir.Node]) -> list[ir.Node]:
        """Return the roots and the core nodes that they depend on, producers first."""
        return dependency_order(roots, self.sources, lambda node: AssertionError(node))


class Wiring:
    """Computes the keys of instances. `literals` starts as the model's, and may gain Casts of them."""

    def __init__(self, roles: Roles, strictness: Strictness) -> None:
        self.roles = roles
        self.strictness = strictness
        self.literals = dict(roles.literals)
        self._numbers: dict[Hashable, int] = {}
        self._labels: dict[ir.Node, int] = {}
        self._sizes: dict[ir.Value, Hashable] = {}

    def arrange(self, instance: Instance) -> None:
        """Set the instance's `order`. It does not depend on which outputs are used."""
        sinks = instance.sinks()
        if len(sinks) > 1:
            sinks.sort(key=self.trees(instance).__getitem__)
        instance.order = instance.order_from([*instance.producers_of(instance.results), *sinks])

    def key(self, instance: Instance, order: Sequence[ir.Node], *, with_sizes: bool) -> Key:
        """Return the key of the nodes in `order`. `with_sizes` includes how outside sizes are computed."""
        places: dict[ir.Value | None, Hashable] = {}

        def step(label: int, values: Sequence[ir.Value | None]) -> NodeWiring:
            return label, tuple([places.get(v) or self._outside(v, instance, with_sizes) for v in values])

        steps = []
        for index, node in enumerate(order):
            steps.append(step(self.label(node), instance.core[node]))
            for position, value in enumerate(node.outputs):
                places[value] = index, position
        if (signature := instance.region.signature) is not None:
            attributes = sorted((name, attribute.type) for name, attribute in signature.attributes.items())
            steps.append(step(self._number((*signature.arguments, *attributes)), instance.results))
        return tuple(steps)

    def trees(self, instance: Instance) -> dict[ir.Node, int]:
        """Number each node by the expression that ends in it, whatever the order of the nodes."""
        trees: dict[ir.Node, int] = {}
        for node, values in instance.core.items():
            parts = (
                (trees[p], v.index())
                if v is not None and (p := v.producer()) in trees and p is not None
                else None
                for v in values
            )
            trees[node] = self._number((self.label(node), *parts))
        return trees

    def label(self, node: ir.Node) -> int:
        """Return a number that is equal for nodes that can be one node of a shared body."""
        label = self._labels.get(node)
        if label is None:
            key = node_key(node) if self.strictness == "exact" else form_key(node)
            if self.strictness == "shapes":
                attributes = (attribute for _, attribute in sorted(node.attributes.data.items()))
                may_be_sizes = (a for a in attributes if a.type.name not in ("FLOAT", "GRAPH", "GRAPHS"))
                key = key, *map(attribute_key, may_be_sizes)
            label = self._labels[node] = self._number(key)
        return label

    def literal(self, value: ir.Value) -> Hashable:
        """Return a literal's part of a key: its value if calls must agree on it, else its dtype."""
        tensor = self.literals[value]
        may_be_a_size = tensor.size != 1 or tensor.dtype in (ir.DataType.INT64, ir.DataType.INT32)
        is_exact = self.strictness == "exact" or (self.strictness == "shapes" and may_be_a_size)
        return "literal", tensor_key(tensor) if is_exact else tensor.dtype

    def static_shape(self, value: ir.Value) -> tuple[int | None, ...] | None:
        """Return a value's shape with None for each dynamic axis, or None if its rank is unknown."""
        shape = self.roles.inference.fact(value).shape
        dims = value.shape if shape is None else shape
        return None if dims is None else tuple(dim if isinstance(dim, int) else None for dim in dims)

    def _outside(self, value: ir.Value | None, instance: Instance, with_sizes: bool) -> Hashable:
        """Return the part of a key for an operand from outside: a literal, a size expression or a slot."""
        if value is None:
            return None
        if value in self.literals and value not in instance.arguments:
            return self.literal(value)
        node = value.producer()
        if (
            not with_sizes
            or node is None
            or value in instance.arguments
            or not self.roles.is_arithmetic(value)
        ):
            return (_SLOT, self.static_shape(value)) if self.strictness == "shapes" else _SLOT
        if value not in self._sizes:
            parts = [self._outside(operand, instance, with_sizes) for operand in node.inputs]
            self._sizes[value] = "size", self._number((self.label(node), *parts))
        return self._sizes[value]

    def _number(self, key: Hashable) -> int:
        return self._numbers.setdefault(key, len(self._numbers))
