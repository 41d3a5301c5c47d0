"""Inferring scopes for the nodes that have none: from neighbours, from names and from repeated structure.

    order     the nodes, so that each layer's stand together      ordering.py, sequence.py
    find      the substrings of that sequence that repeat         substrings.py
    cut       them into segments between residual connections     segments.py
    join      the segments into blocks, with their side branches  joining.py, blocks.py
    name      each block after the paths in its names, if any     name_paths.py, block_scopes.py

All of it is a guess that only groups nodes. Outlining decides what shares a body, and the prover checks that.
"""

from collections.abc import Mapping

import onnx_ir as ir

from onnxpass.graph.roles import Roles
from onnxpass.graph.scopes import INFERRED, PATHS, Frame, Scope
from onnxpass.graph.walking import all_graphs, subgraphs
from onnxpass.modules.adoption import UnscopedNodes, needs_a_module
from onnxpass.modules.discovery.block_scopes import block_scopes
from onnxpass.modules.discovery.blocks import repeated_structure
from onnxpass.modules.discovery.name_paths import named_scopes

_ROOT: Scope = (Frame("", f"{INFERRED}.Model"),)


def infer_scopes(
    model: ir.Model, recorded: Mapping[ir.Node, Scope], roles: Roles, *, find_blocks: bool
) -> dict[ir.Node, Scope]:
    """Return scopes for the nodes that have no `recorded` one.

    Nodes near scoped ones always join a recorded module. Only `find_blocks` invents modules for the rest.
    """
    discovery = _Discovery(recorded, roles, {model.graph: _ROOT} if find_blocks else {})
    for graph in all_graphs(model):
        discovery.visit(graph)
    inferred = discovery.adopted | discovery.named
    if discovery.eligible:
        blocks = repeated_structure(model, roles, discovery.eligible.__contains__)
        inferred |= block_scopes(blocks, inferred, discovery.named, discovery.paths)
    if not discovery.paths and all(len(scope) == 1 for scope in inferred.values()):
        return {}
    return {node: scope for node, scope in inferred.items() if scope != recorded.get(node)}


class _Discovery:
    """Scopes from neighbours and from names, collected a graph at a time, outer graphs first.

    Attributes:
        adopted: The scopes that nodes take from their neighbours.
        named: The scopes that follow from paths in the names of nodes and weights.
        eligible: The nodes that are far from any recorded module, among which blocks are searched for.
        paths: The paths of the recorded modules.
    """

    def __init__(
        self, recorded: Mapping[ir.Node, Scope], roles: Roles, searched: dict[ir.Graph, Scope]
    ) -> None:
        """`searched` has the graphs in which to look for blocks, each with its root scope."""
        self.adopted: dict[ir.Node, Scope] = {}
        self.named: dict[ir.Node, Scope] = {}
        self.eligible: set[ir.Node] = set()
        self.paths: set[str] = set()
        self._recorded = recorded
        self._roles = roles
        self._searched = searched

    def visit(self, graph: ir.Graph) -> None:
        root, scoped = self._recorded_in(graph)
        if not scoped and graph not in self._searched:
            return
        modules = _modules_by_path(scoped)
        self.paths.update(modules)
        if graph in self._searched and _is_one_folder(scoped):
            scoped = {}
        nodes = [node for node in graph if node not in scoped and needs_a_module(node, self._roles)]
        if nodes:
            self._place(graph, nodes, scoped, modules, root)

    def _recorded_in(self, graph: ir.Graph) -> tuple[Scope, dict[ir.Node, Scope]]:
        """Return the graph's root scope, and the recorded scopes of its nodes."""
        scoped = {node: self._recorded[node] for node in graph if node in self._recorded}
        root = next(iter(scoped.values()), self._searched.get(graph, ()))[:1]
        if graph in self._searched and root != _ROOT and all(len(scope) == 1 for scope in scoped.values()):
            return root, {}  # A model of plain functions, with no module but the root.
        return root, scoped

    def _place(
        self,
        graph: ir.Graph,
        nodes: list[ir.Node],
        scoped: dict[ir.Node, Scope],
        modules: Mapping[str, Scope],
        root: Scope,
    ) -> None:
        """Give a graph's unscoped `nodes` scopes, first from their names and then from their neighbours."""
        hints = named_scopes(nodes, self._roles)
        unscoped = UnscopedNodes(graph, scoped, self._roles) if scoped or hints else None
        eligible: set[ir.Node] = set()
        if graph in self._searched:
            eligible = unscoped.in_long_runs() if unscoped and scoped else set(nodes)
        named = _anchored(hints, modules, root, eligible)
        self.named |= named
        if unscoped:
            self.adopted |= unscoped.adopt(scoped | named, root, is_sparse=not modules)
        else:
            self.adopted |= dict.fromkeys(nodes, root)
        self.eligible |= eligible
        self._searched |= {inner: root for node in eligible for inner in subgraphs(node)}


def _modules_by_path(scoped: Mapping[ir.Node, Scope]) -> dict[str, Scope]:
    scopes = dict.fromkeys(scoped.values())
    return {frame.path: scope[:depth] for scope in scopes for depth, frame in enumerate(scope, 1)}


def _anchored(
    hints: Mapping[ir.Node, Scope], modules: Mapping[str, Scope], root: Scope, eligible: set[ir.Node]
) -> dict[ir.Node, Scope]:
    """Complete the scopes that names suggest, by putting each under its deepest recorded module.

    One without such a module goes under the root if its node is eligible, and is dropped otherwise.
    """
    scopes = {}
    for node, frames in hints.items():
        depth = max((d for d, frame in enumerate(frames, 1) if frame.path in modules), default=0)
        if depth:
            scopes[node] = modules[frames[depth - 1].path] + frames[depth:]
        elif node in eligible:
            scopes[node] = root + frames
    return scopes


def _is_one_folder(scoped: Mapping[ir.Node, Scope]) -> bool:
    """Whether all scopes come from names with one prefix, such as `/model/MatMul`, which tell nothing."""
    are_names = not any(PATHS in node.metadata_props for node in scoped)
    return are_names and len(set(scoped.values())) == 1
