"""An instance's wiring as a key: two instances can share a body exactly when their keys are equal.

The key lists the instance's nodes in an order that depends on the wiring alone. Each use of an outside value
is an anonymous slot. Literals and attributes count by type only, unless the strictness asks for more.
"""

from collections.abc import Hashable, Sequence
from typing import Literal

import onnx_ir as ir

from onnxpass.graph.constants import tensor_key
from onnxpass.graph.fingerprints import attribute_key, form_key, node_key
from onnxpass.graph.roles import Roles
from onnxpass.graph.walking import dependency_order, operands
from onnxpass.modules.regions import Region

Step = tuple[int, tuple[Hashable, ...]]
Key = tuple[Step, ...]
# What may differ between the calls of a body: any literal, only those that cannot be sizes, or none.
Strictness = Literal["parameters", "shapes", "exact"]

_SLOT = "slot"


def differ_in_shapes(first: Step, second: Step) -> bool:
    """Whether two steps of one op read the same, but for the shapes of values from outside."""
    pairs = zip(first[1], second[1], strict=False)
    unequal = (part for pair in pairs if pair[0] != pair[1] for part in pair)
    return all(isinstance(part, tuple) and part[0] == _SLOT for part in unequal)


class Instance:
    """A region, ready to be compared. `order` pairs its core nodes with those of an equal instance."""

    def __init__(self, region: Region, roles: Roles) -> None:
        self.region = region
        self.owned = set(region.nodes)
        self.core = {node: operands(node) for node in roles.core_of(region.nodes)}
        self.arguments = set(region.signature.arguments.values()) if region.signature else set()
        self.results = list(region.signature.results) if region.signature else []
        self.order: list[ir.Node] = []

    def sources(self, node: ir.Node) -> list[ir.Node]:
        return [
            p for v in self.core[node] if v is not None and (p := v.producer()) in self.core and p is not None
        ]

    def sinks(self) -> list[ir.Node]:
        read = {value.producer() for values in self.core.values() for value in values if value is not None}
        return [node for node in self.core if node not in read]

    def order_from(self, roots: Sequence[ir.Node]) -> list[ir.Node]:
        return dependency_order(roots, self.sources, lambda node: AssertionError(node))


class Wiring:
    """Makes keys. `literals` are the values that count as literals, which can be more than the file's."""

    def __init__(self, roles: Roles, strictness: Strictness) -> None:
        self.roles, self.strictness, self.literals = roles, strictness, dict(roles.literals)
        self._numbers: dict[Hashable, int] = {}
        self._labels: dict[ir.Node, int] = {}
        self._sizes: dict[ir.Value, Hashable] = {}

    def arrange(self, instance: Instance) -> None:
        """Set the instance's `order`. It does not depend on which outputs are used."""
        sinks = instance.sinks()
        if len(sinks) > 1:
            sinks.sort(key=self.trees(instance).__getitem__)
        results = [
            p for value in instance.results if (p := value.producer()) in instance.core and p is not None
        ]
        instance.order = instance.order_from([*results, *sinks])

    def key(self, instance: Instance, order: Sequence[ir.Node], *, with_sizes: bool) -> Key:
        """`with_sizes` also compares the arithmetic behind sizes that come from outside."""
        places: dict[ir.Value | None, Hashable] = {}

        def step(label: int, values: Sequence[ir.Value | None]) -> Step:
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
        """For each node, a number for the expression that ends in it, whatever the order of the nodes."""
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
        """Equal for nodes that can be one node of a body."""
        label = self._labels.get(node)
        if label is None:
            key = node_key(node) if self.strictness == "exact" else form_key(node)
            if self.strictness == "shapes":
                attributes = sorted(node.attributes.data.items())
                key = (
                    key,
                    *(
                        attribute_key(a)
                        for _, a in attributes
                        if a.type.name not in ("FLOAT", "GRAPH", "GRAPHS")
                    ),
                )
            label = self._labels[node] = self._number(key)
        return label

    def literal(self, value: ir.Value) -> Hashable:
        tensor = self.literals[value]
        may_be_a_size = tensor.size != 1 or tensor.dtype in (ir.DataType.INT64, ir.DataType.INT32)
        is_exact = self.strictness == "exact" or (self.strictness == "shapes" and may_be_a_size)
        return "literal", tensor_key(tensor) if is_exact else tensor.dtype

    def static_shape(self, value: ir.Value) -> tuple[int | None, ...] | None:
        shape = self.roles.inference.fact(value).shape
        dims = value.shape if shape is None else shape
        return None if dims is None else tuple(dim if isinstance(dim, int) else None for dim in dims)

    def _outside(self, value: ir.Value | None, instance: Instance, with_sizes: bool) -> Hashable:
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
