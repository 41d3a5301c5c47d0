"""Which nodes a step may merge or drop."""

import onnx_ir as ir

from onnxpass.analysis.graphs import root_graphs
from onnxpass.analysis.ops import Purity
from onnxpass.analysis.shapes.inference import opset_of
from onnxpass.analysis.versions import is_known


class ReviewedPurity(Purity):
    """A version of a standard op that was never reviewed may be random, and so may a call that runs one."""

    def __init__(self, model: ir.Model) -> None:
        self._opset = max(map(opset_of, root_graphs(model)))
        self._calls = model.functions
        super().__init__(model)

    def is_pure(self, node: ir.Node) -> bool:
        is_reviewed = (
            node.domain or is_known(node.op_type, self._opset) or node.op_identifier() in self._calls
        )
        return bool(is_reviewed) and super().is_pure(node)
