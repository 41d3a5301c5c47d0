"""Which nodes may be duplicated, merged, evaluated early or dropped."""

import functools

import onnx
import onnx_ir as ir

from onnxpass.analysis.constants import constant_value
from onnxpass.analysis.graphs import callees_first, subgraphs

# OpSchema.non_deterministic is no guide: it is also set for Gemm, If, Loop and Range.
_RANDOM_OPS = frozenset(
    {"Bernoulli", "Multinomial", "RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"}
)


@functools.cache
def is_standard_op(domain: str, op_type: str) -> bool:
    return bool(onnx.defs.has(op_type, domain))


def is_random(node: ir.Node) -> bool:
    if node.domain != "":
        return False
    if node.op_type != "Dropout" or len(node.inputs) < 3 or node.inputs[2] is None:
        return node.op_type in _RANDOM_OPS
    training = constant_value(node.inputs[2])
    return training is None or bool(training.numpy().any())


class Purity:
    """A node is pure if its outputs depend on its operands alone: nothing in it is random or unknown."""

    def __init__(self, model: ir.Model) -> None:
        self._functions: dict[ir.OperatorIdentifier, bool] = {}
        for function in callees_first(model):
            self._functions[function.identifier()] = all(map(self.is_pure, function))

    def is_pure(self, node: ir.Node) -> bool:
        pure = self._functions.get(node.op_identifier())
        if pure is None:
            pure = is_standard_op(node.domain, node.op_type) and not is_random(node)
        return pure and all(self.is_pure(inner) for graph in subgraphs(node) for inner in graph)

    def is_droppable(self, node: ir.Node) -> bool:
        """Whether a pass that only moves nodes may drop this one if it is dead. It keeps every call."""
        return node.domain == "" and node.op_identifier() not in self._functions and self.is_pure(node)
