"""Regions: the nodes of one call of a module, with the values that enter and leave them."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence

import onnx_ir as ir

from onnxpass.graph.constants import constant_value
from onnxpass.graph.roles import Role, Roles
from onnxpass.graph.scopes import Scope, relative_path, scope_of
from onnxpass.graph.walking import nested_nodes, operands, producers, subgraphs


@dataclasses.dataclass(frozen=True)
class CallSignature:
    """The arguments, results and attributes that a call had in PyTorch. Only an export can record them."""

    arguments: Mapping[str, ir.Value]
    results: Sequence[ir.Value]
    attributes: Mapping[str, ir.Attr]


@dataclasses.dataclass(eq=False)
class Region:
    """The nodes of one call of a module, in topological order, with the name and domain of its function."""

    graph: ir.Graph
    scope: Scope
    nodes: list[ir.Node]
    name: str
    domain: str
    signature: CallSignature | None = None

    @property
    def path(self) -> str:
        return self.scope[-1].path

    def sub_path(self, node: ir.Node) -> str:
        """Return the path of the node's module relative to this one, or "" if it is not a submodule."""
        scope = scope_of(node)
        depth = len(self.scope)
        return (
            relative_path(scope[-1].path, self.path)
            if len(scope) > depth and scope[:depth] == self.scope
            else ""
        )

    def outside_inputs(self) -> list[ir.Value]:
        """Return the outside values and the constants that the nodes read, in order of first use."""
        own = set(self.nodes)
        read = (value for node in self.nodes for value in operands(node) if value is not None)
        return list(
            dict.fromkeys(value for value in read if value.producer() not in own or constant_value(value))
        )

    def results(self, roles: Roles) -> list[ir.Value]:
        """Return the activations that the rest of the model reads or, if none, the sizes and weights."""
        inner = (each for node in self.nodes for top in subgraphs(node) for each in nested_nodes(top))
        inside = {*self.nodes, *inner}
        made = (value for node in self.nodes for value in node.outputs)
        used = [
            value for value in made if value.is_graph_output() or not inside.issuperset(value.consumers())
        ]
        return [value for value in used if roles.of(value) is Role.ACTIVATION] or used


def nodes_between(own: set[ir.Node], accepts: Callable[[ir.Node], bool]) -> set[ir.Node]:
    """Return the other nodes on paths that leave `own` and return to it, through accepted nodes only."""

    def reached(step: Callable[[ir.Node], Iterable[ir.Node]]) -> set[ir.Node]:
        pending = list(own)
        found: set[ir.Node] = set()
        for node in pending:
            new = [n for n in step(node) if n not in own and n not in found and accepts(n)]
            pending += new
            found.update(new)
        return found

    return reached(ir.Node.successors) & reached(producers)
