"""Telling whether a node's results depend on its operands alone."""

import onnx_ir as ir

from onnxpass.graph.constants import constant_value
from onnxpass.graph.walking import callees_first, root_graphs, subgraphs
from onnxpass.ops.declarations import declaration_of
from onnxpass.ops.traits import is_standard_op
from onnxpass.ops.versions import is_known

# OpSchema.non_deterministic is no guide: it is also set for Gemm, If, Loop and Range.
_RANDOM = frozenset(
    {"Bernoulli", "Multinomial", "RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"}
)


def is_random(node: ir.Node) -> bool:
    """Whether the node draws random numbers. A Dropout does, unless it is surely not in training mode."""
    if node.domain != "":
        return False
    if node.op_type != "Dropout" or len(node.inputs) < 3 or node.inputs[2] is None:
        return node.op_type in _RANDOM
    training = constant_value(node.inputs[2])
    return training is None or bool(training.numpy().any())


class Purity:
    """Tells which nodes are pure: those with nothing random or unknown in them, their subgraphs or bodies.

    With `reviewed`, a version of a standard op that was never reviewed counts as unknown too.
    """

    def __init__(self, model: ir.Model, *, reviewed: bool = False) -> None:
        self._imports = model.opset_imports
        self._opset = max(root.opset_imports.get("", 0) for root in root_graphs(model)) if reviewed else None
        self._functions: dict[ir.OperatorIdentifier, bool] = {}
        for function in callees_first(model):
            self._functions[function.identifier()] = all(map(self.is_pure, function))

    def is_pure(self, node: ir.Node) -> bool:
        identifier = domain, op_type, _ = node.op_identifier()
        pure = self._functions.get(identifier)
        if pure is None and domain:
            declared = declaration_of(node, self._imports)
            pure = declared.pure if declared else is_standard_op(domain, op_type)
        elif pure is None:
            is_op = is_standard_op("", op_type) if self._opset is None else is_known(op_type, self._opset)
            pure = is_op and not is_random(node)
        if pure and (graphs := subgraphs(node)):
            return all(self.is_pure(inner) for graph in graphs for inner in graph)
        return pure

    def is_droppable(self, node: ir.Node) -> bool:
        """Whether a pass that only moves nodes may drop this one if it is dead. It keeps every call."""
        return node.domain == "" and node.op_identifier() not in self._functions and self.is_pure(node)
