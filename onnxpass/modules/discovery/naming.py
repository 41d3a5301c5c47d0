"""The modules that blocks become: `blocks.0`, or `layers.0` where the names in the block say so."""

import collections
import string
from collections.abc import Mapping, Sequence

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
    """The `scopes` that change when each block becomes a module. `recorded` are the file's own paths."""
    sizes = _count_nodes(list(named.values()))
    taken = {*recorded, *(scope[-1].path for scope in sizes)}
    lists = {path.rpartition(".")[0] for path in taken if path.rpartition(".")[2].isdigit()}
    kinds = {kind: number for number, kind in enumerate(dict.fromkeys(kind for kind, _ in blocks))}
    numbers: collections.Counter[Scope] = collections.Counter()
    changed: dict[ir.Node, Scope] = {}
    claimed: set[Scope] = set()
    for kind, nodes in blocks:
        class_name = BLOCK + (_letters(kinds[kind]) if len(kinds) > 1 else "")
        hints = [named[node] for node in nodes if node in named]
        module = _module_of(hints, sizes, recorded)
        if module is not None:
            above, own = module, (*module[:-1], Frame(module[-1].path, class_name))
            claimed.add(module)
        else:
            above = common_scope(hints or [scopes[node] for node in nodes if node in scopes])
            stem = ".".join(filter(None, (above[-1].path, "blocks")))
            while stem in lists:
                stem = "_blocks".join(stem.rsplit("blocks", 1))
            own = (*above, Frame(f"{stem}.{numbers[above]}", class_name))
            numbers[above] += 1
        inner = (each for node in nodes for graph in subgraphs(node) for each in nested_nodes(graph))
        for node in (*nodes, *inner):
            scope = scopes.get(node, ())
            changed[node] = own + (scope[len(above) :] if module and scope[: len(above)] == above else ())
    # What bears a block's path and is not in it, such as a mask that all layers read, moves up.
    for node, scope in scopes.items() if claimed else ():
        if node not in changed:
            changed[node] = next(
                (scope[: d - 1] for d in range(2, len(scope) + 1) if scope[:d] in claimed), scope
            )
    return changed


def _count_nodes(scopes: Sequence[Scope]) -> collections.Counter[Scope]:
    counts: collections.Counter[Scope] = collections.Counter()
    for scope, count in collections.Counter(scopes).items():
        counts.update({scope[:depth]: count for depth in range(2, len(scope) + 1)})
    return counts


def _module_of(hints: Sequence[Scope], sizes: Mapping[Scope, int], recorded: set[str]) -> Scope | None:
    """The module that is much the same as the block: the innermost numbered one, or else the outermost."""
    alike = [
        module
        for module, count in _count_nodes(hints).items()
        if count >= _LEAST_SHARE * max(len(hints), sizes[module]) and module[-1].path not in recorded
    ]
    numbered = [module for module in alike if module[-1].path.rpartition(".")[2].isdigit()]
    return max(numbered, key=len) if numbered else min(alike, key=len, default=None)


def _letters(number: int) -> str:
    """A to Z, then AA."""
    return (_letters(number // 26 - 1) if number >= 26 else "") + string.ascii_uppercase[number % 26]
