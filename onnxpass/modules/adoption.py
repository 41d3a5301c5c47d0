"""Assigning a module to the nodes that a quantizer, a converter or a fuser added without a scope.

The nearest scopes before and after a node decide. Only the wiring counts, so all layers are treated alike.
A product is a matrix product or a convolution.

    a product          the innermost of its neighbours' modules that is more than a single layer
    its rescaling      the product's module
    a conversion       its consumers' module; so too what prepares a weight or only feeds a product
    any other node     the innermost that it shares with a neighbour on each side, or that holds its producers

    norm -> Quantize -> MatMulInteger -> Cast -> Mul -> mlp.act       all four join `mlp`
"""

import collections
import itertools
from collections.abc import Iterable, Mapping, Sequence

import onnx_ir as ir

from onnxpass.graph.roles import Role, Roles
from onnxpass.graph.scopes import Scope, common_scope, without_indices
from onnxpass.graph.walking import operands, producers
from onnxpass.ops.traits import is_heavy, is_product

# A longer path of unscoped nodes is a part of the model in its own right, and not what a tool made of one op.
_LONGEST_PATH = 12
_MOST_NEIGHBOURS = 4
_STEPS_TO_A_BIAS = 4
_QUANTIZERS = frozenset({"DequantizeLinear", "DynamicQuantizeLinear", "QuantizeLinear"})
_RESCALING = frozenset({"Add", "Cast", "DequantizeLinear", "Mul", "Reshape"})

_Links = Mapping[ir.Node, Sequence[ir.Node]]


def needs_a_module(node: ir.Node, roles: Roles) -> bool:
    """Whether the node belongs to one module, unlike constants and size arithmetic."""
    return node.op_type != "Constant" and roles.of_node(node) is not Role.SIZE


class UnscopedNodes:
    """One graph's nodes that have no scope, except constants and size arithmetic, which modules share."""

    def __init__(self, graph: ir.Graph, scoped: Mapping[ir.Node, Scope], roles: Roles) -> None:
        self._roles = roles
        self._nodes = [node for node in graph if needs_a_module(node, roles)]
        self.nodes = [node for node in self._nodes if node not in scoped]
        self._consumers: dict[ir.Node, list[ir.Node]] = {node: [] for node in self._nodes}
        self._producers: dict[ir.Node, list[ir.Node]] = {}
        for node in self._nodes if self.nodes else ():
            sources = [source for source in dict.fromkeys(producers(node)) if source in self._consumers]
            for source in sources:
                self._consumers[source].append(node)
            self._producers[node] = [source for source in sources if roles.of_node(source) is Role.ACTIVATION]

    def in_long_runs(self) -> set[ir.Node]:
        """Return the nodes on unscoped paths that are too long to be a tool's rewrite of one op."""
        return {node for node, length in self._path_lengths(self.nodes).items() if length > _LONGEST_PATH}

    def adopt(self, known: Mapping[ir.Node, Scope], root: Scope, *, is_sparse: bool) -> dict[ir.Node, Scope]:
        """Return a scope for each unscoped node that is not in `known`.

        With `is_sparse`, few nodes have scopes, so a product may take one from further away.
        """
        unscoped = [node for node in self.nodes if node not in known]
        if not unscoped:
            return {}
        modules = _ScopedModules(((node, known[node]) for node in self._nodes if node in known), self._roles)
        reach = _LONGEST_PATH * (4 if is_sparse else 1)
        products = self._place_products(unscoped, known, root, modules, reach)
        others = [node for node in unscoped if node not in products]
        scopes = {**known, **products}
        self._place_between_neighbours(others, scopes, root)
        old_scopes = self._move_to_consumers(others, scopes, set(products))
        for node in self._in_few_layers({node: scopes[node] for node in old_scopes}, modules.scopes):
            scopes[node] = old_scopes[node]
        return {node: scopes[node] for node in (*products, *others)}

    def _place_between_neighbours(
        self, nodes: Sequence[ir.Node], scopes: dict[ir.Node, Scope], root: Scope
    ) -> None:
        """Add to `scopes`, for each node, the innermost scope that it shares with the nodes around it."""
        before = _nearest(nodes, self._producers, scopes)
        after = _nearest(nodes[::-1], self._consumers, scopes)
        for node in nodes:
            options = [root, _between(before[node], after[node])]
            sources = self._producers[node]
            only_size_is_read = not self._consumers[node] and not any(
                v.is_graph_output() for v in node.outputs
            )
            if len(sources) > 1 or (sources and only_size_is_read):
                options.append(common_scope(scopes[source] for source in sources))
            scopes[node] = max(options, key=len)

    def _move_to_consumers(
        self, nodes: Sequence[ir.Node], scopes: dict[ir.Node, Scope], with_product: set[ir.Node]
    ) -> dict[ir.Node, Scope]:
        """Move conversions, and what prepares a weight or a product's input, into their consumers' module.

        Return the old scopes of the conversions that feed more than products, whose move may be undone.
        """
        without_data = self._made_without_data(nodes)
        movable = without_data | self._conversions(nodes)
        old_scopes: dict[ir.Node, Scope] = {}
        for node in reversed(nodes):
            consumers = self._consumers[node]
            feeds_products = with_product.issuperset(consumers) and node.op_type != "Identity"
            if not consumers or not (node in movable or (feeds_products and self._is_glue(node))):
                continue
            if feeds_products:
                with_product.add(node)
            elif node.op_type in ("Cast", "Identity") or node not in without_data:
                old_scopes[node] = scopes[node]
            # It stays if its module is the deeper one, as when the first layer owns the mask of all.
            scopes[node] = max(common_scope(scopes[each] for each in consumers), scopes[node], key=len)
        return old_scopes

    def _path_lengths(self, nodes: Sequence[ir.Node]) -> dict[ir.Node, int]:
        """Return, for each of these nodes, the length of the longest path among them that passes it."""
        before = _longest(nodes, self._producers)
        after = _longest(nodes[::-1], self._consumers)
        return {node: before[node] + after[node] - 1 for node in nodes}

    def _place_products(
        self,
        nodes: Sequence[ir.Node],
        known: Mapping[ir.Node, Scope],
        root: Scope,
        modules: "_ScopedModules",
        reach: int,
    ) -> dict[ir.Node, Scope]:
        """Return scopes for the products on unscoped paths of at most `reach` nodes, and their rescaling."""
        found: dict[ir.Node, Scope] = {}
        if not any(map(is_product, nodes)):
            return found
        before = _nearest(nodes, self._producers, known)
        after = _nearest(nodes[::-1], self._consumers, known)
        lengths = self._path_lengths(nodes)
        for node in nodes:
            if is_product(node) and lengths[node] <= reach:
                producer = next(iter(before[node]), root)
                consumer = next(iter(after[node]), root)
                is_linear = modules.reads_a_weight(node) and after[node].get(consumer, 0) <= _STEPS_TO_A_BIAS
                has_bias = is_linear and modules.is_bias(consumer)
                owner = consumer if has_bias else modules.owner_between(producer, consumer)
                found[node] = max(_between(before[node], after[node]), owner, key=len)
            elif (product := self._rescaled(node, found)) is not None:
                found[node] = found[product]
        return found

    def _in_few_layers(self, adopted: Mapping[ir.Node, Scope], modules: set[Scope]) -> set[ir.Node]:
        """Return the conversions that too few layers have, so that adopting them would make layers differ.

        `adopted` lists consumers before their producers.
        """
        like = collections.Counter(without_indices(scope[-1].path) for scope in modules)
        places = {node: (without_indices(scope[-1].path), node.op_type) for node, scope in adopted.items()}
        counts = collections.Counter(place for place, _ in {(places[n], s) for n, s in adopted.items()})
        odd: set[ir.Node] = set()
        for node, place in places.items():
            least = like[place[0]] // 2 + 1 if node.op_type in _QUANTIZERS else like[place[0]]
            if counts[place] < least or not odd.isdisjoint(self._consumers[node]):
                odd.add(node)
        return odd

    def _rescaled(self, node: ir.Node, with_product: Mapping[ir.Node, Scope]) -> ir.Node | None:
        """Return the producer in `with_product` whose result this node only scales, shifts or converts."""
        sources = self._producers[node]
        mine = with_product.keys() & sources
        if node.op_type not in _RESCALING or len(mine) != 1:
            return None
        others = (s for other in sources if other not in mine for s in (other, *self._producers[other]))
        is_scaled = len(sources) == 1 or any(other.op_type in _QUANTIZERS for other in others)
        return mine.pop() if is_scaled and (node.op_type == "Mul" or len(sources) == 1) else None

    def _made_without_data(self, unscoped: Sequence[ir.Node]) -> set[ir.Node]:
        """Return the nodes that read only weights and sizes, such as a weight's dequantizer or a mask."""
        made: set[ir.Node] = set()
        for node in unscoped:
            if all(
                v is None or self._roles.of(v) is not Role.ACTIVATION or v.producer() in made
                for v in operands(node)
            ):
                made.add(node)
        return made

    def _conversions(self, unscoped: Sequence[ir.Node]) -> set[ir.Node]:
        """Return the Cast and (de)quantizing nodes that may join their consumers' module.

        Casts of the model's inputs may not, nor may the inputs' quantizers if sizes are read from them.
        """
        found = [node for node in unscoped if node.op_type == "Cast" or node.op_type in _QUANTIZERS]
        of_inputs: set[ir.Node | None] = set()
        for node in found:
            value = node.inputs[0]
            if value is not None and (value.is_graph_input() or value.producer() in of_inputs):
                of_inputs.add(node)
        consumers = (consumer for node in found if node in of_inputs for consumer in node.successors())
        are_measured = Role.SIZE in map(self._roles.of_node, consumers)
        return {n for n in found if n not in of_inputs or (n.op_type != "Cast" and not are_measured)}

    def _is_glue(self, node: ir.Node) -> bool:
        """Whether the node only reshapes a value, or multiplies a quantizer's scale."""
        is_scale = any(s.op_type in _QUANTIZERS for s in self._producers[node])
        return node.op_type == "Reshape" or (node.op_type == "Mul" and is_scale)


class _ScopedModules:
    """The modules of a graph, as far as the nodes that have scopes show them."""

    def __init__(self, scoped: Iterable[tuple[ir.Node, Scope]], roles: Roles) -> None:
        self._ops: dict[Scope, list[ir.Node]] = {}
        self._roles = roles
        for node, scope in scoped:
            self._ops.setdefault(scope, []).append(node)
        self.scopes = {scope[:depth] for scope in self._ops for depth in range(1, len(scope) + 1)}
        self._children = collections.Counter(scope[:-1] for scope in self.scopes)
        self._holders: dict[Scope, Scope] = {}

    def owner_between(self, before: Scope, after: Scope) -> Scope:
        """Choose the module for a product that reads from the scope `before` and feeds the scope `after`."""
        source = self._holder(before)
        consumer = self._holder(after)
        is_normed = source != before and any(map(self.reads_a_weight, self._ops[before]))
        return source if source[: len(consumer)] == consumer and not is_normed else consumer

    def is_bias(self, scope: Scope) -> bool:
        """Whether all that is left of the module is the addition after its product."""
        nodes = self._ops.get(scope, ())
        is_added = all(node.op_type.endswith("Add") and self.reads_a_weight(node) for node in nodes)
        return bool(nodes) and is_added and not self._children[scope]

    def _holder(self, scope: Scope) -> Scope:
        """Return the scope, or its parent if it is a complete single layer, such as a norm or activation."""
        if scope not in self._holders:
            nodes = self._ops.get(scope, ())
            is_plain = scope[-1].class_name.startswith("torch.nn.") or self._children[scope[:-1]] == 1
            is_layer = any(map(self.reads_a_weight, nodes)) or (is_plain and not any(map(is_heavy, nodes)))
            is_attending = any(node.op_type in ("Softmax", "Attention") for node in nodes)
            is_leaf = len(scope) > 1 and not self._children[scope]
            self._holders[scope] = scope[:-1] if is_leaf and is_layer and not is_attending else scope
        return self._holders[scope]

    def reads_a_weight(self, node: ir.Node) -> bool:
        return any(self._roles.of(value) is Role.WEIGHT for value in node.inputs)


def _between(before: Iterable[Scope], after: Iterable[Scope]) -> Scope:
    """Return the deepest scope that one of `before` shares with one of `after`."""
    return max(map(common_scope, itertools.product(before, after)), key=len, default=())


def _longest(unscoped: Sequence[ir.Node], links: _Links) -> dict[ir.Node, int]:
    """Return the length of the longest path from each node, following `links` among these nodes."""
    lengths: dict[ir.Node, int] = {}
    for node in unscoped:
        lengths[node] = 1 + max((lengths.get(other, 0) for other in links[node]), default=0)
    return lengths


def _nearest(
    unscoped: Sequence[ir.Node], links: _Links, known: Mapping[ir.Node, Scope]
) -> dict[ir.Node, dict[Scope, int]]:
    """Return, for each node, the few nearest known scopes along its links, with distances, nearest first."""
    nearest: dict[ir.Node, dict[Scope, int]] = {}
    for node in unscoped:
        reached: dict[Scope, int] = {}
        for other in links[node]:
            for scope, distance in ({known[other]: 0} if other in known else nearest[other]).items():
                reached[scope] = min(distance + 1, reached.get(scope, distance + 1))
        ranked = sorted(reached.items(), key=lambda item: (item[1], -len(item[0])))
        nearest[node] = dict(ranked[:_MOST_NEIGHBOURS])
    return nearest
