"""The `auto` selector: the outermost modules that have submodules and two calls that share a body."""

from onnxpass.analysis.modules import Module, ModuleIndex, kind_of
from onnxpass.passes.editing import detach
from onnxpass.passes.to_functions.cut import Target, cut
from onnxpass.passes.to_functions.region import Region
from onnxpass.passes.to_functions.repeats import split_repeats
from onnxpass.passes.to_functions.roles import Roles
from onnxpass.passes.to_functions.select import is_outlined
from onnxpass.passes.to_functions.share import share


def repeated_blocks(index: ModuleIndex, roles: Roles, *, exact: bool) -> list[Module]:
    """Try the modules from the top down. A kind is tried whole, also if its instances differ in depth."""
    chosen: list[Module] = []
    frontier = index.root.children
    while frontier := [module for module in frontier if module.children]:
        kinds: dict[str, list[Module]] = {}
        for module in frontier:
            kinds.setdefault(kind_of(module), []).append(module)
        done = {kind for kind, modules in kinds.items() if any(map(is_outlined, modules))}
        for module in frontier:
            if kind_of(module) not in done:
                _add_deeper_instances(module, kinds)
        trial = {
            site: Target(kind, "")
            for kind, modules in kinds.items()
            if kind not in done and (len(modules) > 1 or _is_called_again(modules[0], index, roles))
            for module in modules
            for site in index.sites[module]
        }
        sharing = share(cut(trial, roles), roles, exact=exact)
        detach(sharing.stand_ins)
        done |= {group.template.region.name for group in sharing.groups if len(group.instances) > 1}
        chosen += [module for kind, modules in kinds.items() if kind in done for module in modules]
        taken = set(chosen)
        frontier = [
            child
            for module in frontier
            if module not in taken
            for child in module.children
            if child not in taken
        ]
    return chosen


def _add_deeper_instances(top: Module, kinds: dict[str, list[Module]]) -> None:
    """Add the modules inside `top` that are of another kind on trial."""
    pending = list(top.children)
    for module in pending:
        if module.children and kind_of(module) in kinds and kind_of(module) != kind_of(top):
            kinds[kind_of(module)].append(module)
        else:
            pending += module.children


def _is_called_again(module: Module, index: ModuleIndex, roles: Roles) -> bool:
    """A quick look, which spares a trial of each wrapper around the whole model."""
    nodes = set(module.nodes)
    regions = (Region(g, scope, [n for n in g if n in nodes], "", "") for g, scope in index.sites[module])
    return any(len(split_repeats(region, roles)) > 1 for region in regions)
