"""Translation validation of the passes that only move nodes, by value numbering."""

import contextlib
import dataclasses
from collections.abc import Iterator

import onnx_ir as ir

from onnxpass.errors import PassError
from onnxpass.framework.base import Report
from onnxpass.framework.prover import Numbering, UnsortedGraph
from onnxpass.graph.walking import all_graphs, check_limits, sorted_nodes


@dataclasses.dataclass(frozen=True)
class Proof:
    """What was proved: how many outputs are computed as before, over how many nodes with calls inlined."""

    outputs: int
    nodes: int


@dataclasses.dataclass(frozen=True, kw_only=True)
class ProvedReport(Report):
    proof: Proof


@contextlib.contextmanager
def proved(model: ir.Model) -> Iterator[Proof]:
    """Sort the model, run the block, and raise `PassError` unless the model provably computes the same."""
    check_limits(model)
    numbering = Numbering()
    try:
        before = numbering.meaning(model)
    except UnsortedGraph:
        for graph in list(all_graphs(model)):
            graph.extend(sorted_nodes(graph))
        before = numbering.meaning(model)
    yield Proof(len(before.outputs), before.nodes)
    try:
        fault = numbering.difference(before, numbering.meaning(model))
    except UnsortedGraph as error:
        fault = str(error)
    if fault:
        raise PassError(f"the proof failed: {fault}; the model is unchanged, please report this as a bug")
