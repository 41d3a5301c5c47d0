"""Making a module of each block: `blocks.0`, or `layers.0` where the names in the block say so."""

import collections
import string
from collections.abc import Container, Mapping, Sequence

import onnx_ir as ir

from onnxpass.graph.scopes import BLOCK, Frame, Scope, common_scope
from onnxpass.graph.walking import nested_nodes, subgraphs

# A block takes a module's path if it holds this share of the nodes whose names have that path.
_LEAST_SHARE = 0.75


def block_scopes(
    blocks: Sequence[tuple[int, Sequence[ir.Node]]],
    scopes: Mapping[ir.Node, Scope],
    named: Mapping[ir.Node, Scope],
    recorded: set[str],
) -> dict[ir.Node, Scope]:
    """Return the `scopes` that change when each block becomes a module.

    `named` are the scopes that came from names, and `recorded` the paths that the file itself records.
    """
    sizes = _count_nodes(list(named.values()))
    lists = _numbered_lists({*recorded, *(scope[-1].path for scope in sizes)})
    class_names = _class_names([kind for kind, _ in blocks])
    numbers: collections.Counter[Scope] = collections.Counter()
    changed: dict[ir.Node, Scope] = {}
    claimed: set[Scope] = set()
    for kind, nodes in blocks:
        hints = [named[node] for node in nodes if node in named]
        module = _module_of(hints, sizes, recorded)
        if module is not None:
            own = (*module[:-1], Frame(module[-1].path, class_names[kind]))
            claimed.add(module)
        else:
            parent = common_scope(hints or [scopes[node] for node in nodes if node in scopes])
            own = (*parent, Frame(f"{_list_path(parent, lists)}.{numbers[parent]}", class_names[kind]))
            numbers[parent] += 1
        changed |= _moved_into(own, nodes, scopes, module)
    return changed | _moved_out_of(claimed, scopes, changed)


def _numbered_lists(paths: set[str]) -> set[str]:
    """Return the paths that have numbered children: `layers` for `layers.0`."""
    return {path.rpartition(".")[0] for path in paths if path.rpartition(".")[2].isdigit()}


def _class_names(kinds: Sequence[int]) -> dict[int, str]:
    """Name each kind: `Block` if there is one, else `BlockA`, `BlockB` and so on."""
    distinct = dict.fromkeys(kinds)
    return {kind: BLOCK + (_letters(n) if len(distinct) > 1 else "") for n, kind in enumerate(distinct)}


def _list_path(parent: Scope, taken: set[str]) -> str:
    """Return `parent.blocks`, with underscores before the last word until the path is free."""
    path = ".".join(filter(None, (parent[-1].path, "blocks")))
    while path in taken:
        path = "_blocks".join(path.rsplit("blocks", 1))
    return path


def _moved_into(
    block: Scope, nodes: Sequence[ir.Node], scopes: Mapping[ir.Node, Scope], module: Scope | None
) -> dict[ir.Node, Scope]:
    """Return the scopes of a block's nodes. They keep their submodules of the `module` that it replaces."""
    inner = (each for node in nodes for graph in subgraphs(node) for each in nested_nodes(graph))
    moved = {}
    for node in (*nodes, *inner):
        scope = scopes.get(node, ())
        moved[node] = block + scope[len(module) :] if module and scope[: len(module)] == module else block
    return moved


def _moved_out_of(
    claimed: set[Scope], scopes: Mapping[ir.Node, Scope], in_blocks: Container[ir.Node]
) -> dict[ir.Node, Scope]:
    """Return the parent's scope for nodes that have a block's path but are not in it, such as a mask."""
    moved = {}
    for node, scope in scopes.items() if claimed else ():
        if node not in in_blocks:
            parents = (scope[: depth - 1] for depth in range(2, len(scope) + 1) if scope[:depth] in claimed)
            moved[node] = next(parents, scope)
    return moved


def _count_nodes(scopes: Sequence[Scope]) -> collections.Counter[Scope]:
    """Count the nodes in each module below the root, given the scope of each node."""
    counts: collections.Counter[Scope] = collections.Counter()
    for scope, count in collections.Counter(scopes).items():
        counts.update({scope[:depth]: count for depth in range(2, len(scope) + 1)})
    return counts


def _module_of(hints: Sequence[Scope], sizes: Mapping[Scope, int], recorded: set[str]) -> Scope | None:
    """Return the named module with nearly the block's nodes: the innermost numbered one, or the outermost."""
    alike = [
        module
        for module, count in _count_nodes(hints).items()
        if count >= _LEAST_SHARE * max(len(hints), sizes[module]) and module[-1].path not in recorded
    ]
    numbered = [module for module in alike if module[-1].path.rpartition(".")[2].isdigit()]
    return max(numbered, key=len) if numbered else min(alike, key=len, default=None)


def _letters(number: int) -> str:
    """Return the letters for a number from zero: A to Z, then AA."""
    return (_letters(number // 26 - 1) if number >= 26 else "") + string.ascii_uppercase[number % 26]
