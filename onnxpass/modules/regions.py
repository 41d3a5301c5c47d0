"""What the steps of the pass hand to each other."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence

import onnx_ir as ir

from onnxpass.graph.constants import constant_value
from onnxpass.graph.roles import Role, Roles
from onnxpass.graph.scopes import Scope, relative_path, scope_of
from onnxpass.graph.walking import nested_nodes, operands, producers, subgraphs


@dataclasses.dataclass(frozen=True)
class Signature:
    """What a call took and returned in PyTorch. Only an export can record it."""

    arguments: Mapping[str, ir.Value]
    results: Sequence[ir.Value]
    attributes: Mapping[str, ir.Attr]


@dataclasses.dataclass(eq=False)
class Region:
    """One call of a module: its nodes, in an order in which they can run, and its function's name."""

    graph: ir.Graph
    scope: Scope
    nodes: list[ir.Node]
    name: str
    domain: str
    signature: Signature | None = None

    @property
    def path(self) -> str:
        return self.scope[-1].path

    def sub_path(self, node: ir.Node) -> str:
        """The path of the node's own module, from this one. Empty for a node from elsewhere."""
        scope = scope_of(node)
        depth = len(self.scope)
        return (
            relative_path(scope[-1].path, self.path)
            if len(scope) > depth and scope[:depth] == self.scope
            else ""
        )

    def given(self) -> list[ir.Value]:
        """What the nodes read and do not make themselves, in order of first use."""
        own = set(self.nodes)
        read = (value for node in self.nodes for value in operands(node) if value is not None)
        return list(
            dict.fromkeys(value for value in read if value.producer() not in own or constant_value(value))
        )

    def results(self, roles: Roles) -> list[ir.Value]:
        """What the rest of the model reads. Sizes and weights that it only shares count last."""
        inner = (each for node in self.nodes for top in subgraphs(node) for each in nested_nodes(top))
        inside = {*self.nodes, *inner}
        made = (value for node in self.nodes for value in node.outputs)
        used = [
            value for value in made if value.is_graph_output() or not inside.issuperset(value.consumers())
        ]
        return [value for value in used if roles.of(value) is Role.ACTIVATION] or used


def strays_within(own: set[ir.Node], is_stray: Callable[[ir.Node], bool]) -> set[ir.Node]:
    """The strays that lie on a path from these nodes back to them."""

    def reached(step: Callable[[ir.Node], Iterable[ir.Node]]) -> set[ir.Node]:
        pending, found = list(own), set()
        for node in pending:
            pending += (new := [n for n in step(node) if n not in own and n not in found and is_stray(n)])
            found.update(new)
        return found

    return reached(ir.Node.successors) & reached(producers)
