"""The tree of PyTorch modules that a model was exported from."""

import dataclasses
import functools
import re
import string
from collections.abc import Iterator, Mapping

import onnx_ir as ir

from onnxpass.errors import InputError
from onnxpass.graph.roles import Role, Roles
from onnxpass.graph.rolled import rolled_loops
from onnxpass.graph.scopes import (
    BLOCK,
    INFERRED,
    MODULE_CALL,
    Frame,
    Scope,
    absolute_scope,
    scope_of,
    without_indices,
)
from onnxpass.graph.unrolling import unrolled
from onnxpass.graph.walking import all_nodes, check_limits, nested_graphs, subgraphs
from onnxpass.modules.discovery import infer_scopes
from onnxpass.modules.regions import Region, nodes_between
from onnxpass.modules.repeated_calls import split_repeats
from onnxpass.ops.shapes.facts import known

_KIND = re.compile("[A-Z]*")


@dataclasses.dataclass(eq=False)
class Module:
    """One module of the exported model. `module_tree` returns the root.

    Attributes:
        path: Its path from the root, such as `model.layers.0.mlp`. The root's is empty.
        qualified_name: Its class with the Python module, or "" if the file records no classes.
        children: The modules that it calls, in the order of their first nodes.
        own_nodes: Its nodes outside those children. A function's nodes appear under each of its calls.
    """

    path: str
    qualified_name: str
    children: list["Module"] = dataclasses.field(default_factory=list, repr=False)
    own_nodes: list[ir.Node] = dataclasses.field(default_factory=list, repr=False)
    _index: "ModuleIndex | None" = dataclasses.field(default=None, repr=False, kw_only=True)
    _region: Region | None = dataclasses.field(default=None, repr=False, kw_only=True)

    @property
    def class_name(self) -> str:
        return self.qualified_name.rpartition(".")[2]

    @property
    def nodes(self) -> list[ir.Node]:
        """Its own nodes, then those of every module inside it."""
        return [node for module in self.walk() for node in module.own_nodes]

    @functools.cached_property
    def calls(self) -> list["Module"]:
        """One copy of the module for each of its calls, whose `inputs` and `outputs` are that call's."""
        if self._region is not None:
            return [self]
        return [dataclasses.replace(self, _region=region) for region in known(self._index).regions(self)]

    @property
    def region(self) -> Region:
        """The nodes of its first call. If the module is a function, they are those of the body."""
        return known(self.calls[0]._region)

    @property
    def inputs(self) -> list[ir.Value]:
        """The activations that it reads, in order of first use. Sizes and constants are left out."""
        return self._inputs_with_role(Role.ACTIVATION)

    @property
    def weights(self) -> list[ir.Value]:
        """The weights that it reads, in order of first use. In a body they are the function's inputs."""
        return self._inputs_with_role(Role.WEIGHT)

    @property
    def outputs(self) -> list[ir.Value]:
        """Its results that the rest of the model reads."""
        return self.region.results(known(self._index).roles)

    def _inputs_with_role(self, role: Role) -> list[ir.Value]:
        return [value for value in self.region.outside_inputs() if known(self._index).roles.of(value) is role]

    def walk(self) -> Iterator["Module"]:
        """Yield this module and every module inside it, parents first."""
        pending = [self]
        while pending:
            module = pending.pop()
            yield module
            pending.extend(reversed(module.children))


def is_inferred(module: Module) -> bool:
    """Whether the module was inferred from names or from structure, rather than recorded by an exporter."""
    return module.qualified_name.startswith(INFERRED + ".")


def is_block(module: Module) -> bool:
    """Whether the module was inferred from structure that repeats."""
    return (
        module.qualified_name.startswith(BLOCK)
        and _KIND.fullmatch(module.qualified_name[len(BLOCK) :]) is not None
    )


def with_blocks(root: Module) -> Module:
    """Return the root of the tree that the model would have after `--find-blocks`."""
    index = root._index
    return root if index is None or index.finds_blocks else ModuleIndex(index.model, find_blocks=True).root


def _sort_blocks(modules: list[Module]) -> None:
    """Put the inferred blocks in the order of their numbers, since a file's nodes may be in any order."""
    slots = [i for i, module in enumerate(modules) if is_block(module)]
    blocks = [modules[i] for i in slots]
    blocks.sort(key=lambda block: (block.path.rstrip(string.digits), len(block.path), block.path))
    for slot, block in zip(slots, blocks, strict=True):
        modules[slot] = block


def kind_of(module: Module) -> str:
    """Return the key that groups repeated modules: the class or, without one, the path without indices."""
    return module.qualified_name or without_indices(module.path)


# Where a module's nodes are stored: the main graph or a function's body, and their scope there.
Site = tuple[ir.Graph, Scope]


class ModuleIndex:
    """A model's module tree, with the graphs and scopes that hold each module's nodes.

    Attributes:
        sites: For each module, the places where its nodes are stored, as an ordered set.
        inferred: The scopes that are assumed although the file does not record them: those of nodes that
            other tools added and, with `find_blocks`, those of whole unscoped parts.
    """

    def __init__(self, model: ir.Model, *, find_blocks: bool = False) -> None:
        check_limits(model)
        if rolled_loops(model):
            raise InputError("the model's layers are rolled into a loop; add --unroll before this pass")
        self.model = model
        self.root = Module("", "", _index=self)
        self.finds_blocks = find_blocks
        self.sites: dict[Module, dict[Site, None]] = {self.root: {}}
        self._functions = model.functions
        self._children: dict[tuple[Module, Frame], Module] = {}
        self._scopes = {node: scope for node in all_nodes(model) if (scope := scope_of(node))}
        self.inferred: dict[ir.Node, Scope] = {}
        if find_blocks or self._scopes:
            self.inferred = infer_scopes(model, self._scopes, self.roles, find_blocks=find_blocks)
            self._scopes |= self.inferred
        self._add(model.graph, model.graph, None, {(): self.root}, ())
        for module in self.root.walk():
            _sort_blocks(module.children)

    def scope_of(self, node: ir.Node) -> Scope:
        return self._scopes.get(node, ())

    @functools.cached_property
    def roles(self) -> Roles:
        return Roles(self.model)

    def regions(self, module: Module) -> list[Region]:
        """Return a region for each call of the module or, if it is a function, for each of its bodies."""
        sites = self.call_sites(module)
        bodies = dict.fromkeys(
            function.graph
            for site in sites
            for node in site.nodes
            if MODULE_CALL in node.metadata_props
            and self.scope_of(node) == site.scope
            and (function := self._functions.get(node.op_identifier())) is not None
        )
        scope = (Frame("", module.qualified_name),)
        return [Region(body, scope, list(body), "", "") for body in bodies] or sites

    def call_sites(self, module: Module) -> list[Region]:
        """Return a region for each call of the module, in the outermost (sub)graph where it does work."""
        by_graph: dict[ir.Graph | None, set[ir.Node]] = {}
        for node in module.nodes:
            by_graph.setdefault(node.graph, set()).add(node)
        root, scope = self._home(module, by_graph)
        graph = root if root in by_graph else next((g for g in nested_graphs(root) if g in by_graph), root)
        own = by_graph.get(graph, set())
        sizes = nodes_between(own, lambda node: not self.scope_of(node))
        region = Region(graph, scope, sorted(own | sizes, key=self._positions.__getitem__), "", "")
        calls = split_repeats(region, self.roles) if scope and own else []
        return [dataclasses.replace(region, nodes=call) for call in calls] or [region]

    def _home(self, module: Module, nodes: Mapping[ir.Graph | None, set[ir.Node]]) -> Site:
        """Return the innermost function body in which the module does work, or else the main graph.

        Its nodes further out were hoisted from that body, such as the first layer's mask or a constant.
        """

        def rank(site: Site) -> tuple[bool, int]:
            own = (node for graph in nested_graphs(site[0]) for node in nodes.get(graph, ()))
            return not self.roles.core_of(own), len(site[1])

        sites = list(self.sites[module]) or [(self.model.graph, ())]
        return min(sites, key=rank) if sites[1:] else sites[0]

    @functools.cached_property
    def _positions(self) -> dict[ir.Node, int]:
        return {node: position for position, node in enumerate(all_nodes(self.model))}

    def _add(
        self, graph: ir.Graph, owner: ir.Graph, call: Scope | None, known: dict[Scope, Module], outer: Scope
    ) -> None:
        """Add the nodes of `graph`, its subgraphs and the functions that it calls to their modules.

        `owner` is the main graph or body that holds `graph`, and `call` the scope of that body's call.
        A node without a scope takes `outer`. `known` caches the module of each scope.
        """
        for node in graph:
            local = self._scopes.get(node) or outer
            if local not in known:
                known[local] = self._module_at(owner, local, call)
            known[local].own_nodes.append(node)
            for inner in subgraphs(node):
                self._add(inner, owner, call, known, local)
            if (function := self._functions.get(node.op_identifier())) is not None:
                scope = local if call is None else absolute_scope(local, call)
                self._add(function.graph, function.graph, scope or (Frame("", ""),), {}, ())

    def _module_at(self, owner: ir.Graph, local: Scope, call: Scope | None) -> Module:
        """Return the module of a scope in `owner`, creating it and its parents and recording their sites."""
        scope = local if call is None else absolute_scope(local, call)
        module = self.root
        module.qualified_name = module.qualified_name or (scope[0].class_name if scope else "")
        above = len(scope) - len(local)
        for depth, frame in enumerate(scope):
            if depth:
                if (module, frame) not in self._children:
                    module.children.append(Module(*frame, _index=self))
                    self._children[module, frame] = module.children[-1]
                module = self._children[module, frame]
            # A body's root is its call's module, whose site is where the call is.
            if depth > above or call is None:
                self.sites.setdefault(module, {})[owner, local[: depth - above + 1]] = None
        return module


def module_tree(model: ir.Model) -> Module:
    """Return the root of a model's module tree. It has no children if the model records no scopes.

    A rolled model has a module for each iteration, whose nodes are those of an unrolled copy.

    Raises:
        InputError: The model is past a limit on nodes or nesting.

    Example:
        layers = [m for m in module_tree(model).walk() if m.class_name == "LlamaDecoderLayer"]
    """
    return ModuleIndex(unrolled(model)).root
