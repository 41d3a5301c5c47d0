"""The `auto` selector: the outermost modules that have submodules and two calls that share a body."""

import functools
from collections.abc import Callable

import onnx_ir as ir

from onnxpass.analysis.modules import Module, ModuleIndex, kind_of
from onnxpass.analysis.regions import Region
from onnxpass.analysis.repeats import split_repeats
from onnxpass.analysis.roles import Roles
from onnxpass.analysis.selectors import is_outlined, outermost
from onnxpass.outlining.cut import Target, cut
from onnxpass.outlining.share import share
from onnxpass.rewrite.editing import detach


def repeated_blocks(index: ModuleIndex, roles: Roles, *, exact: bool) -> list[Module]:
    """Try the modules from the top down. A kind is tried whole, also if its instances differ in depth."""
    chosen: set[Module] = set()
    sharing: set[Module] = set()
    places = functools.cache(lambda graph: {node: place for place, node in enumerate(graph)})
    frontier = index.root.children
    while frontier := [module for module in frontier if module.children]:
        kinds: dict[str, list[Module]] = {}
        for module in frontier:
            kinds.setdefault(kind_of(module), []).append(module)
        done = {kind for kind, modules in kinds.items() if any(map(is_outlined, modules))}
        for module in frontier:
            if kind_of(module) not in done:
                _add_deeper_instances(module, kinds)
        on_trial = [
            module
            for kind, modules in kinds.items()
            if kind not in done and (len(modules) > 1 or _is_called_again(modules[0], index, roles, places))
            for module in modules
        ]
        found = {*filter(is_outlined, frontier), *_sharing_a_body(on_trial, index, roles, exact=exact)}
        sharing |= found
        chosen.update(module for kind in set(map(kind_of, found)) for module in kinds[kind])
        frontier = [
            c for module in frontier if module not in chosen for c in module.children if c not in chosen
        ]
    # A kind may have been chosen for instances that lie inside a block which was chosen later.
    blocks = outermost(index.root, chosen)
    worthwhile = {kind_of(block) for block in blocks if block in sharing}
    return [block for block in blocks if kind_of(block) in worthwhile]


def _sharing_a_body(modules: list[Module], index: ModuleIndex, roles: Roles, *, exact: bool) -> list[Module]:
    targets = {site: Target(kind_of(module), "") for module in modules for site in index.sites[module]}
    trial = share(cut(targets, roles), roles, exact=exact)
    detach(trial.stand_ins)
    regions = (i.region for group in trial.groups if len(group.instances) > 1 for i in group.instances)
    shared = {(region.name, region.scope) for region in regions}
    return [m for m in modules if any((kind_of(m), scope) in shared for _, scope in index.sites[m])]


def _add_deeper_instances(top: Module, kinds: dict[str, list[Module]]) -> None:
    """Add the modules inside `top` that are of another kind on trial."""
    pending = list(top.children)
    for module in pending:
        if module.children and kind_of(module) in kinds and kind_of(module) != kind_of(top):
            kinds[kind_of(module)].append(module)
        else:
            pending += module.children


def _is_called_again(
    module: Module, index: ModuleIndex, roles: Roles, places: Callable[[ir.Graph], dict[ir.Node, int]]
) -> bool:
    """A quick look, which spares a trial of each wrapper around the whole model."""
    nodes = set(module.nodes)
    for graph, scope in index.sites[module]:
        own = sorted((node for node in nodes if node.graph is graph), key=places(graph).__getitem__)
        if len(split_repeats(Region(graph, scope, own, "", ""), roles)) > 1:
            return True
    return False
