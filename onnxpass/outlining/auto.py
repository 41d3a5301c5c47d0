"""The `auto` selector: the repeated modules whose shared bodies save the most nodes.

Kinds of module are tried from the top down, by cutting and sharing them. A kind that has two calls with one
body is taken, unless the modules inside it would save much more. A mere container, such as a Sequential or a
stage, gives way to what it contains more readily. Inferred blocks are taken as they were found.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

from onnxpass.graph.editing import detach
from onnxpass.graph.roles import Role, Roles
from onnxpass.graph.scopes import Scope
from onnxpass.modules.regions import Region
from onnxpass.modules.repeats import split_repeats
from onnxpass.modules.selectors import is_outlined, outermost
from onnxpass.modules.tree import Module, ModuleIndex, is_block, is_inferred, kind_of
from onnxpass.ops.traits import is_product
from onnxpass.outlining.cut import Target, cut
from onnxpass.outlining.share import share

# The inner modules win if they save more than this many times what the outer kind does.
_MARGIN, _MARGIN_OF_A_CONTAINER = 1.5, 0.5
_FEW = 3
_CONTAINERS = "torch.nn.modules.container."


class _Outcome(NamedTuple):
    """The modules that share a body with another call, and the nodes that functions would save."""

    sharing: list[Module]
    saved: int


def repeated_blocks(index: ModuleIndex, roles: Roles, *, exact: bool) -> list[Module]:
    """A kind is taken whole, also if its instances differ in depth."""
    search = _Search(index, roles, exact=exact)
    recorded = search.choose(index.root.children, looks_inside=True).sharing
    return outermost(index.root, {*recorded, *search.confirm(list(filter(is_block, index.root.walk())))})


class _Search:
    def __init__(self, index: ModuleIndex, roles: Roles, *, exact: bool) -> None:
        self._index, self._roles, self._exact = index, roles, exact
        self._outcomes: dict[tuple[Module, ...], _Outcome] = {}
        self._places = functools.cache(lambda graph: {node: place for place, node in enumerate(graph)})

    def choose(self, frontier: Sequence[Module], *, looks_inside: bool) -> _Outcome:
        """The blocks at and below these modules. Unless it `looks_inside`, it never takes a container."""
        chosen: set[Module] = set()
        taken: dict[str, list[_Outcome]] = {}
        while frontier := [module for module in frontier if _may_be_a_block(module)]:
            kinds = _by_kind([module for module in frontier if not is_inferred(module)])
            self._try_together([modules for modules in kinds.values() if self._may_repeat(modules)])
            for kind, modules in kinds.items():
                outcome = self._outcomes.get(tuple(modules), _Outcome([], 0))
                if outlined := list(filter(is_outlined, modules)):
                    outcome = _Outcome(outlined, 0)
                if outlined or (outcome.sharing and self._is_best(modules, outcome.saved, looks_inside)):
                    chosen.update(modules)
                    taken.setdefault(kind, []).append(outcome)
            frontier = [
                c for module in frontier if module not in chosen for c in module.children if c not in chosen
            ]
        # A kind may have been chosen for instances that lie inside a block which was chosen later.
        blocks = outermost(self._index.root, chosen) if looks_inside else list(chosen)
        sharing = {
            module for outcomes in taken.values() for outcome in outcomes for module in outcome.sharing
        }
        worthwhile = {kind_of(block) for block in blocks if block in sharing}
        saved = sum(outcome.saved for kind in worthwhile for outcome in taken[kind])
        return _Outcome([block for block in blocks if kind_of(block) in worthwhile], saved)

    def confirm(self, blocks: Sequence[Module]) -> list[Module]:
        """The inferred blocks, less the kinds of just a few that turn out to differ in their sizes."""
        kinds: dict[str, list[Module]] = {}
        for block in blocks:
            kinds.setdefault(kind_of(block), []).append(block)
        few = [kind for kind in kinds.values() if len(kind) <= _FEW and not any(map(is_outlined, kind))]
        self._try_together(few)
        failed = {block for kind in few if not self._outcomes[tuple(kind)].sharing for block in kind}
        return [block for block in blocks if block not in failed]

    def _is_best(self, modules: list[Module], saved: int, looks_inside: bool) -> bool:
        is_container = all(map(self._is_container, modules))
        if not looks_inside:
            return not is_container
        margin = _MARGIN_OF_A_CONTAINER if is_container else _MARGIN
        if saved * margin >= sum(node.op_type != "Constant" for module in modules for node in module.nodes):
            return True
        inner = self.choose([child for module in modules for child in module.children], looks_inside=False)
        return inner.saved <= max(saved * margin, 0)

    def _is_container(self, module: Module) -> bool:
        does_work = any(self._roles.of_node(node) is Role.ACTIVATION for node in module.own_nodes)
        is_stage = not does_work and len(set(map(kind_of, module.children))) == 1
        return is_stage or module.qualified_name.startswith(_CONTAINERS)

    def _may_repeat(self, modules: list[Module]) -> bool:
        """A quick look, which spares a trial of each wrapper around the whole model."""
        if tuple(modules) in self._outcomes or any(map(is_outlined, modules)):
            return False
        if len(modules) > 1:
            return True
        nodes = set(modules[0].nodes)
        for graph, scope in self._index.sites[modules[0]]:
            own = sorted((node for node in nodes if node.graph is graph), key=self._places(graph).__getitem__)
            if len(split_repeats(Region(graph, scope, own, "", ""), self._roles)) > 1:
                return True
        return False

    def _try_together(self, kinds: list[list[Module]]) -> None:
        sites = self._index.sites
        targets = {site: Target(kind_of(m), "") for modules in kinds for m in modules for site in sites[m]}
        regions = cut(targets, self._roles, self._index.scope_of)
        trial = share(regions, self._roles, "exact" if self._exact else "parameters")
        detach(trial.stand_ins)
        saved = dict.fromkeys((region.name for region in regions), 0)
        shared: set[tuple[str, Scope]] = set()
        for group in trial.groups:
            calls = len(group.instances)
            saved[group.template.region.name] += (calls - 1) * len(group.template.core) - calls
            shared.update((i.region.name, i.region.scope) for i in group.instances if calls > 1)
        for modules in kinds:
            kind = kind_of(modules[0])
            sharing = [m for m in modules if any((kind, scope) in shared for _, scope in sites[m])]
            self._outcomes[tuple(modules)] = _Outcome(sharing, saved.get(kind, 0))


def _may_be_a_block(module: Module) -> bool:
    """It has submodules, or several products, as a block does whose insides the exporter did not record."""
    return not is_block(module) and bool(module.children or sum(map(is_product, module.own_nodes)) > 1)


def _by_kind(frontier: Sequence[Module]) -> dict[str, list[Module]]:
    """The modules of each kind, with the instances of that kind that lie deeper, in a module of another."""
    kinds: dict[str, list[Module]] = {}
    for module in frontier:
        kinds.setdefault(kind_of(module), []).append(module)
    done = {kind for kind, modules in kinds.items() if any(map(is_outlined, modules))}
    for top in frontier:
        pending = list(top.children) if kind_of(top) not in done else []
        for module in pending:
            if kind_of(module) in kinds and kind_of(module) != kind_of(top) and _may_be_a_block(module):
                kinds[kind_of(module)].append(module)
            else:
                pending += module.children
    return kinds
