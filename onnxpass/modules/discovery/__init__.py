"""Scopes for the nodes that have none: from their neighbours, from names, and from repeats of structure.

    order     the nodes, so that each layer's stand together      ordering.py, line.py
    repeat    the substrings of that line that occur again        substrings.py
    cut       them between residual connections                   segments.py
    join      the segments into layers, with their side branches  joining.py, blocks.py
    name      each layer after the paths in its names, if any     paths.py, naming.py

All of it is a guess that only groups nodes. What shares a body is decided, and proved, by outlining.
"""

from collections.abc import Mapping

import onnx_ir as ir

from onnxpass.graph.roles import Role, Roles
from onnxpass.graph.scopes import INFERRED, PATHS, Frame, Scope
from onnxpass.graph.walking import all_graphs, subgraphs
from onnxpass.modules.adoption import Strays
from onnxpass.modules.discovery.blocks import repeated_structure
from onnxpass.modules.discovery.naming import block_scopes
from onnxpass.modules.discovery.paths import named_scopes

_ROOT: Scope = (Frame("", f"{INFERRED}.Model"),)


def infer_scopes(
    model: ir.Model, recorded: Mapping[ir.Node, Scope], roles: Roles, *, find_blocks: bool
) -> dict[ir.Node, Scope]:
    """Strays beside nodes with scopes are always placed. Only `find_blocks` makes up modules for the rest."""
    inferred: dict[ir.Node, Scope] = {}
    named: dict[ir.Node, Scope] = {}
    unplaced: set[ir.Node] = set()
    searched = {model.graph: _ROOT} if find_blocks else {}
    paths: set[str] = set()
    for graph in all_graphs(model):
        scoped = {node: recorded[node] for node in graph if node in recorded}
        root = next(iter(scoped.values()), searched.get(graph, ()))[:1]
        if graph in searched and root != _ROOT and all(len(scope) == 1 for scope in scoped.values()):
            scoped = {}  # A model of plain functions, with no module but the root.
        if not scoped and graph not in searched:
            continue
        modules = {
            frame.path: s[:depth] for s in dict.fromkeys(scoped.values()) for depth, frame in enumerate(s, 1)
        }
        paths.update(modules)
        if graph in searched and _is_one_folder(scoped):
            scoped = {}
        nodes = [
            n
            for n in graph
            if n not in scoped and n.op_type != "Constant" and roles.of_node(n) is not Role.SIZE
        ]
        hints = named_scopes(nodes, roles)
        strays = Strays(graph, scoped, roles) if nodes and (scoped or hints) else None
        own = set() if graph not in searched else strays.in_long_runs() if strays and scoped else set(nodes)
        for node, frames in hints.items():
            depth = max((d for d, frame in enumerate(frames, 1) if frame.path in modules), default=0)
            if depth or node in own:
                named[node] = scoped[node] = (modules[frames[depth - 1].path] if depth else root) + frames[
                    depth:
                ]
        inferred |= (
            strays.adopt(scoped, root, is_sparse=not modules) if strays else dict.fromkeys(nodes, root)
        )
        unplaced |= own
        searched |= {inner: root for node in nodes if node in own for inner in subgraphs(node)}
    inferred |= named
    if unplaced:
        blocks = repeated_structure(model, roles, unplaced.__contains__)
        inferred |= block_scopes(blocks, inferred, named, paths)
    if not paths and all(len(scope) == 1 for scope in inferred.values()):
        return {}
    return {node: scope for node, scope in inferred.items() if scope != recorded.get(node)}


def _is_one_folder(scoped: Mapping[ir.Node, Scope]) -> bool:
    """Names such as `/model/MatMul` tell no modules apart, though they have the form of TorchScript's."""
    are_names = not any(PATHS in node.metadata_props for node in scoped)
    return are_names and len(set(scoped.values())) == 1
