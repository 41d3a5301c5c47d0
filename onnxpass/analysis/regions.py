"""What the steps of the pass hand to each other."""

import dataclasses
from collections.abc import Mapping, Sequence

import onnx_ir as ir

from onnxpass.analysis.scopes import Scope, relative_path, scope_of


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
