"""The tree of PyTorch modules that a model was exported from."""

import dataclasses
import re
from collections.abc import Iterator

import onnx_ir as ir

from onnxpass.analysis.graphs import check_limits, subgraphs
from onnxpass.analysis.scopes import Frame, Scope, absolute_scope, scope_of

# The number of a layer in a path.
INDEX = re.compile(r"(?<![^.])\d+(?![^.])")


@dataclasses.dataclass(eq=False)
class Module:
    """One module of the exported model.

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

    @property
    def class_name(self) -> str:
        return self.qualified_name.rpartition(".")[2]

    @property
    def nodes(self) -> list[ir.Node]:
        """Its own nodes, then those of every module inside it."""
        return [node for module in self.walk() for node in module.own_nodes]

    def walk(self) -> Iterator["Module"]:
        """This module and every module inside it, parents first."""
        pending = [self]
        while pending:
            module = pending.pop()
            yield module
            pending.extend(reversed(module.children))


def without_indices(path: str) -> str:
    """`layers.*.mlp` for `layers.7.mlp`."""
    return INDEX.sub("*", path)


def kind_of(module: Module) -> str:
    """What repeated modules have in common: their class or, without one, their path less its indices."""
    return module.qualified_name or without_indices(module.path)


# Where a module's nodes are stored: the main graph or a function's body, and their scope there.
Site = tuple[ir.Graph, Scope]


class ModuleIndex:
    """The module tree, and for each module the places that hold its nodes."""

    def __init__(self, model: ir.Model) -> None:
        check_limits(model)
        self.root = Module("", "")
        self.sites: dict[Module, dict[Site, None]] = {self.root: {}}
        self._functions = model.functions
        self._children: dict[tuple[Module, Frame], Module] = {}
        self._add(model.graph, model.graph, None, {(): self.root}, ())

    def _add(
        self, graph: ir.Graph, owner: ir.Graph, call: Scope | None, known: dict[Scope, Module], outer: Scope
    ) -> None:
        for node in graph:
            local = scope_of(node) or outer
            if local not in known:
                known[local] = self._module_at(owner, local, call)
            known[local].own_nodes.append(node)
            for inner in subgraphs(node):
                self._add(inner, owner, call, known, local)
            if (function := self._functions.get(node.op_identifier())) is not None:
                scope = local if call is None else absolute_scope(local, call)
                self._add(function.graph, function.graph, scope or (Frame("", ""),), {}, ())

    def _module_at(self, owner: ir.Graph, local: Scope, call: Scope | None) -> Module:
        scope = local if call is None else absolute_scope(local, call)
        module = self.root
        module.qualified_name = module.qualified_name or scope[0].class_name
        above = len(scope) - len(local)
        for depth, frame in enumerate(scope):
            if depth:
                if (module, frame) not in self._children:
                    module.children.append(Module(*frame))
                    self._children[module, frame] = module.children[-1]
                module = self._children[module, frame]
            # A body's root is its call's module, whose site is where the call is.
            if depth > above or call is None:
                self.sites.setdefault(module, {})[owner, local[: depth - above + 1]] = None
        return module


def module_tree(model: ir.Model) -> Module:
    """The root module. It has no children if the model records no scopes."""
    return ModuleIndex(model).root
