"""The `find-blocks` pass. The search itself is in `modules/discovery/`."""

import collections
import dataclasses
from collections.abc import Mapping

import onnx_ir as ir

from onnxpass.framework.base import Pass, Report, Result
from onnxpass.graph.editing import write_scopes
from onnxpass.graph.walking import all_graphs, sorted_nodes
from onnxpass.modules.tree import ModuleIndex, is_block


@dataclasses.dataclass(frozen=True, kw_only=True)
class FindBlocksReport(Report):
    """`blocks` counts the repeated blocks of each class, and `nodes` the nodes that got a scope."""

    blocks: Mapping[str, int]
    nodes: int


class FindBlocks(Pass, built_in=True, needs_layers=True, before_optimizer=True):
    """Infer module scopes from repeated structure and from names, where a file records none.

    The scopes are written to the nodes' metadata, where selectors find them.

    Example:
        passes.FindBlocks()(model).report.blocks
    """

    def call(self, model: ir.Model) -> Result[FindBlocksReport]:
        for graph in list(all_graphs(model)):
            if (nodes := sorted_nodes(graph)) != list(graph):
                graph.extend(nodes)
        index = ModuleIndex(model, find_blocks=True)
        write_scopes(model, index.inferred)
        blocks = collections.Counter(module.class_name for module in index.root.walk() if is_block(module))
        notes = () if blocks else ("no repeated blocks were found among the nodes that have no scope",)
        report = FindBlocksReport(blocks=dict(blocks), nodes=len(index.inferred), notes=notes)
        return Result(model, bool(index.inferred), report)
