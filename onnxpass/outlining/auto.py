"""The `auto` selector, which chooses the repeated modules whose shared bodies save the most nodes.

Kinds of module are tried from the top down, by cutting and sharing them without changing the graph. A kind
is taken if two calls share a body, unless the modules inside it would save much more. A container, such as a
Sequential or a stage, gives way to its contents more readily. Inferred blocks are taken as they were found.
"""

import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from onnxpass.graph.editing import detach
from onnxpass.graph.roles import Role, Roles
from onnxpass.graph.scopes import Scope
from onnxpass.modules.regions import Region
from onnxpass.modules.repeated_calls import split_repeats
from onnxpass.modules.selectors import is_outlined, outermost
from onnxpass.modules.tree import Module, ModuleIndex, is_block, is_inferred, kind_of
from onnxpass.ops.traits import is_product
from onnxpass.outlining.cut import FunctionName, cut
from onnxpass.outlining.share import share

# The inner modules win if they save more than this many times what the outer kind does.
_MARGIN = 1.5
_MARGIN_OF_A_CONTAINER = 0.5
_FEW = 3
_CONTAINERS = "torch.nn.modules.container."


class _Savings(NamedTuple):
    """The modules that share a body with another call, and the nodes that functions would save."""

    sharing: list[Module]
    saved: int


def repeated_blocks(index: ModuleIndex, roles: Roles, *, exact: bool) -> list[Module]:
    """Return the modules that `auto` turns into functions.

    All instances of a kind are taken, at whatever depth. With `exact`, only equal calls count as sharing.
    """
    search = _BlockSearch(index, roles, exact=exact)
    recorded = search.choose(index.root.children, looks_inside=True).sharing
    return outermost(index.root, {*recorded, *search.confirm(list(filter(is_block, index.root.walk())))})


class _BlockSearch:
    def __init__(self, index: ModuleIndex, roles: Roles, *, exact: bool) -> None:
        self._index = index
        self._roles = roles
        self._exact = exact
        self._outcomes: dict[tuple[Module, ...], _Savings] = {}
        self._positions = functools.cache(lambda graph: {node: index for index, node in enumerate(graph)})

    def choose(self, frontier: Sequence[Module], *, looks_inside: bool) -> _Savings:
        """Choose blocks among these modules and those below them.

        With `looks_inside`, a kind is weighed against its submodules. Without, any but a container is taken.
        """
        chosen: set[Module] = set()
        taken: dict[str, list[_Savings]] = {}
        while frontier := list(filter(_may_be_a_block, frontier)):
            for kind, modules, savings in self._best_kinds(frontier, looks_inside):
                chosen.update(modules)
                taken.setdefault(kind, []).append(savings)
            rest = (module for module in frontier if module not in chosen)
            frontier = [child for module in rest for child in module.children if child not in chosen]
        # A kind may have been chosen for instances that lie inside a block which was chosen later.
        blocks = outermost(self._index.root, chosen) if looks_inside else list(chosen)
        return _total_savings(blocks, taken)

    def _best_kinds(
        self, frontier: Sequence[Module], looks_inside: bool
    ) -> Iterator[tuple[str, list[Module], _Savings]]:
        """Yield the kinds at one level of the tree that are functions already, or should become ones."""
        kinds = _by_kind([module for module in frontier if not is_inferred(module)])
        self._try_together([modules for modules in kinds.values() if self._may_repeat(modules)])
        for kind, modules in kinds.items():
            savings = self._outcomes.get(tuple(modules), _Savings([], 0))
            if outlined := list(filter(is_outlined, modules)):
                yield kind, modules, _Savings(outlined, 0)
            elif savings.sharing and self._is_best(modules, savings.saved, looks_inside):
                yield kind, modules, savings

    def confirm(self, blocks: Sequence[Module]) -> list[Module]:
        """Return the inferred blocks, except kinds with few instances of which no two can share a body."""
        kinds: dict[str, list[Module]] = {}
        for block in blocks:
            kinds.setdefault(kind_of(block), []).append(block)
        few = [kind for kind in kinds.values() if len(kind) <= _FEW and not any(map(is_outlined, kind))]
        self._try_together(few)
        failed = {block for kind in few if not self._outcomes[tuple(kind)].sharing for block in kind}
        return [block for block in blocks if block not in failed]

    def _is_best(self, modules: list[Module], saved: int, looks_inside: bool) -> bool:
        """Whether to take these modules, which save `saved` nodes, rather than the modules inside them."""
        is_container = all(map(self._is_container, modules))
        if not looks_inside:
            return not is_container
        margin = _MARGIN_OF_A_CONTAINER if is_container else _MARGIN
        if saved * margin >= sum(node.op_type != "Constant" for module in modules for node in module.nodes):
            return True
        inner = self.choose([child for module in modules for child in module.children], looks_inside=False)
        return inner.saved <= max(saved * margin, 0)

    def _is_container(self, module: Module) -> bool:
        """Whether the module is a PyTorch container, or only calls submodules of one kind."""
        does_work = any(self._roles.of_node(node) is Role.ACTIVATION for node in module.own_nodes)
        is_stage = not does_work and len(set(map(kind_of, module.children))) == 1
        return is_stage or module.qualified_name.startswith(_CONTAINERS)

    def _may_repeat(self, modules: list[Module]) -> bool:
        """Whether a kind is untried and has several calls. This spares a trial of each wrapper module."""
        if tuple(modules) in self._outcomes or any(map(is_outlined, modules)):
            return False
        if len(modules) > 1:
            return True
        nodes = set(modules[0].nodes)
        for graph, scope in self._index.sites[modules[0]]:
            own = sorted(
                (node for node in nodes if node.graph is graph), key=self._positions(graph).__getitem__
            )
            if len(split_repeats(Region(graph, scope, own, "", ""), self._roles)) > 1:
                return True
        return False

    def _try_together(self, kinds: list[list[Module]]) -> None:
        """Cut and share these kinds in one trial, which changes nothing, and record what each would save."""
        sites = self._index.sites
        targets = {
            site: FunctionName(kind_of(m), "") for modules in kinds for m in modules for site in sites[m]
        }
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
            self._outcomes[tuple(modules)] = _Savings(sharing, saved.get(kind, 0))


def _total_savings(blocks: Sequence[Module], taken: Mapping[str, list[_Savings]]) -> _Savings:
    """Keep the blocks of the kinds in which some block shares a body, and add up what those kinds save."""
    sharing = {module for levels in taken.values() for savings in levels for module in savings.sharing}
    worthwhile = {kind_of(block) for block in blocks if block in sharing}
    saved = sum(savings.saved for kind in worthwhile for savings in taken[kind])
    return _Savings([block for block in blocks if kind_of(block) in worthwhile], saved)


def _may_be_a_block(module: Module) -> bool:
    """Whether the module has submodules or several products, and is not an inferred block."""
    return not is_block(module) and bool(module.children or sum(map(is_product, module.own_nodes)) > 1)


def _by_kind(frontier: Sequence[Module]) -> dict[str, list[Module]]:
    """Group the modules by kind, adding the instances that lie deeper, inside a module of another kind."""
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
