"""Giving the nodes that a quantizer, a converter or a fuser added the module whose work they do.

A stray is a node without a scope. The nearest scopes before and after it decide, by the wiring alone, so that
the strays of all layers fare alike:

    a product          the innermost of its neighbours' modules that is more than one finished layer
    its rescaling      the product's
    a conversion       its readers', as does what prepares a weight or only feeds a product
    any other          the innermost that it shares with a neighbour on each side, or that holds all it joins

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

# A longer path of strays is a part of the model in its own right, and not what a tool made of one op.
_LONGEST_PATH = 12
_MOST_NEIGHBOURS = _STEPS_TO_A_BIAS = 4
_QUANTIZERS = frozenset({"DequantizeLinear", "DynamicQuantizeLinear", "QuantizeLinear"})
_RESCALING = frozenset({"Add", "Cast", "DequantizeLinear", "Mul", "Reshape"})

_Links = Mapping[ir.Node, Sequence[ir.Node]]


class Strays:
    """The strays of one graph, apart from constants and size arithmetic, which modules share."""

    def __init__(self, graph: ir.Graph, scoped: Mapping[ir.Node, Scope], roles: Roles) -> None:
        self._roles = roles
        self._nodes = [n for n in graph if n.op_type != "Constant" and roles.of_node(n) is not Role.SIZE]
        self.nodes = [node for node in self._nodes if node not in scoped]
        self._readers: dict[ir.Node, list[ir.Node]] = {node: [] for node in self._nodes}
        self._sources: dict[ir.Node, list[ir.Node]] = {}
        for node in self._nodes if self.nodes else ():
            sources = [source for source in dict.fromkeys(producers(node)) if source in self._readers]
            for source in sources:
                self._readers[source].append(node)
            self._sources[node] = [source for source in sources if roles.of_node(source) is Role.ACTIVATION]

    def in_long_runs(self) -> set[ir.Node]:
        before, after = _longest(self.nodes, self._sources), _longest(self.nodes[::-1], self._readers)
        return {node for node in self.nodes if before[node] + after[node] - 1 > _LONGEST_PATH}

    def adopt(self, known: Mapping[ir.Node, Scope], root: Scope, *, is_sparse: bool) -> dict[ir.Node, Scope]:
        """A scope for each stray that is not `known` by now. Sparse ones reach further."""
        strays = [node for node in self.nodes if node not in known]
        if not strays:
            return {}
        layers = _Layers(((node, known[node]) for node in self._nodes if node in known), self._roles)
        found = self._place_products(strays, known, root, layers, _LONGEST_PATH * (4 if is_sparse else 1))
        with_product, placed = set(found), {**known, **found}
        strays = [node for node in strays if node not in found]
        before, after = _nearest(strays, self._sources, placed), _nearest(strays[::-1], self._readers, placed)
        for node in strays:
            options = [root, _between(before[node], after[node])]
            is_measured = not self._readers[node] and not any(v.is_graph_output() for v in node.outputs)
            if (sources := self._sources[node])[1:] or (sources and is_measured):
                options.append(common_scope(placed[source] for source in sources))
            placed[node] = found[node] = max(options, key=len)

        given = self._made_without_data(strays)
        joining = given | self._conversions(strays)
        at_edges: dict[ir.Node, Scope] = {}
        for node in reversed(strays):
            readers = self._readers[node]
            feeds_products = with_product.issuperset(readers) and node.op_type != "Identity"
            if readers and (node in joining or (feeds_products and self._is_glue(node))):
                if feeds_products:
                    with_product.add(node)
                elif node.op_type in ("Cast", "Identity") or node not in given:
                    at_edges[node] = found[node]
                # It stays with its source if that module reads it too, as one that owns the mask of all does.
                placed[node] = found[node] = max(
                    common_scope(placed[r] for r in readers), found[node], key=len
                )
        odd = self._in_few_layers({node: found[node] for node in at_edges}, layers.scopes)
        return found | {node: at_edges[node] for node in odd}

    def _place_products(
        self,
        strays: Sequence[ir.Node],
        known: Mapping[ir.Node, Scope],
        root: Scope,
        layers: "_Layers",
        reach: int,
    ) -> dict[ir.Node, Scope]:
        """The scopes of the products on paths of at most `reach` strays, and of their rescaling."""
        found: dict[ir.Node, Scope] = {}
        if not any(map(is_product, strays)):
            return found
        before, after = _nearest(strays, self._sources, known), _nearest(strays[::-1], self._readers, known)
        apart = _longest(strays, self._sources), _longest(strays[::-1], self._readers)
        for node in strays:
            if is_product(node) and apart[0][node] + apart[1][node] - 1 <= reach:
                source, reader = (next(iter(side[node]), root) for side in (before, after))
                is_linear = layers.reads_a_weight(node) and after[node].get(reader, 0) <= _STEPS_TO_A_BIAS
                owner = (
                    reader if is_linear and layers.is_bias(reader) else layers.owner_between(source, reader)
                )
                found[node] = max(_between(before[node], after[node]), owner, key=len)
            elif (product := self._rescaled(node, found)) is not None:
                found[node] = found[product]
        return found

    def _in_few_layers(self, adopted: Mapping[ir.Node, Scope], modules: set[Scope]) -> set[ir.Node]:
        """The conversions that would set their module apart from its like. `adopted` has readers first."""
        like = collections.Counter(without_indices(scope[-1].path) for scope in modules)
        places = {node: (without_indices(scope[-1].path), node.op_type) for node, scope in adopted.items()}
        counts = collections.Counter(place for place, _ in {(places[n], s) for n, s in adopted.items()})
        odd: set[ir.Node] = set()
        for node, place in places.items():
            least = like[place[0]] // 2 + 1 if node.op_type in _QUANTIZERS else like[place[0]]
            if counts[place] < least or not odd.isdisjoint(self._readers[node]):
                odd.add(node)
        return odd

    def _rescaled(self, node: ir.Node, with_product: Mapping[ir.Node, Scope]) -> ir.Node | None:
        """The product, or the step after it, whose result this node only scales, shifts or converts."""
        sources = self._sources[node]
        if node.op_type not in _RESCALING or len(mine := with_product.keys() & sources) != 1:
            return None
        others = (s for other in sources if other not in mine for s in (other, *self._sources[other]))
        is_scaled = len(sources) == 1 or any(other.op_type in _QUANTIZERS for other in others)
        return mine.pop() if is_scaled and (node.op_type == "Mul" or len(sources) == 1) else None

    def _made_without_data(self, strays: Sequence[ir.Node]) -> set[ir.Node]:
        """Those that follow from weights and sizes alone, such as a dequantized weight or a causal mask."""
        made: set[ir.Node] = set()
        for node in strays:
            if all(
                v is None or self._roles.of(v) is not Role.ACTIVATION or v.producer() in made
                for v in operands(node)
            ):
                made.add(node)
        return made

    def _conversions(self, strays: Sequence[ir.Node]) -> set[ir.Node]:
        """All but the casts of the model's inputs. Nor their quantizers, if sizes are read from those."""
        found = [node for node in strays if node.op_type == "Cast" or node.op_type in _QUANTIZERS]
        of_inputs: set[ir.Node | None] = set()
        for node in found:
            if (value := node.inputs[0]) is not None and (
                value.is_graph_input() or value.producer() in of_inputs
            ):
                of_inputs.add(node)
        readers = (reader for node in found if node in of_inputs for reader in node.successors())
        are_measured = Role.SIZE in map(self._roles.of_node, readers)
        return {n for n in found if n not in of_inputs or (n.op_type != "Cast" and not are_measured)}

    def _is_glue(self, node: ir.Node) -> bool:
        is_scale = any(s.op_type in _QUANTIZERS for s in self._sources[node])
        return node.op_type == "Reshape" or (node.op_type == "Mul" and is_scale)


class _Layers:
    """What the nodes that have scopes tell about their modules."""

    def __init__(self, scoped: Iterable[tuple[ir.Node, Scope]], roles: Roles) -> None:
        self._ops: dict[Scope, list[ir.Node]] = {}
        self._roles = roles
        for node, scope in scoped:
            self._ops.setdefault(scope, []).append(node)
        self.scopes = {scope[:depth] for scope in self._ops for depth in range(1, len(scope) + 1)}
        self._children = collections.Counter(scope[:-1] for scope in self.scopes)
        self._holders: dict[Scope, Scope] = {}

    def owner_between(self, before: Scope, after: Scope) -> Scope:
        """The module of a product that reads from the one and feeds the other."""
        source, reader = self._holder(before), self._holder(after)
        is_normed = source != before and any(map(self.reads_a_weight, self._ops[before]))
        return source if source[: len(reader)] == reader and not is_normed else reader

    def is_bias(self, scope: Scope) -> bool:
        """Whether all that is left of the module is the addition after its product."""
        nodes = self._ops.get(scope, ())
        is_added = all(node.op_type.endswith("Add") and self.reads_a_weight(node) for node in nodes)
        return bool(nodes) and is_added and not self._children[scope]

    def _holder(self, scope: Scope) -> Scope:
        """The module, or its parent if it is a finished layer, such as a norm or an activation."""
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
    return max(map(common_scope, itertools.product(before, after)), key=len, default=())


def _longest(strays: Sequence[ir.Node], links: _Links) -> dict[ir.Node, int]:
    """For each stray, the nodes on the longest path of strays that ends in it."""
    lengths: dict[ir.Node, int] = {}
    for node in strays:
        lengths[node] = 1 + max((lengths.get(other, 0) for other in links[node]), default=0)
    return lengths


def _nearest(
    strays: Sequence[ir.Node], links: _Links, known: Mapping[ir.Node, Scope]
) -> dict[ir.Node, dict[Scope, int]]:
    """For each stray, the nearest few scopes that its links lead to, in order, with their distances."""
    nearest: dict[ir.Node, dict[Scope, int]] = {}
    for node in strays:
        reached: dict[Scope, int] = {}
        for other in links[node]:
            for scope, distance in ({known[other]: 0} if other in known else nearest[other]).items():
                reached[scope] = min(distance + 1, reached.get(scope, distance + 1))
        ranked = sorted(reached.items(), key=lambda item: (item[1], -len(item[0])))
        nearest[node] = dict(ranked[:_MOST_NEIGHBOURS])
    return nearest
