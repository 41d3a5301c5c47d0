"""What an op is: pure or not, heavy or light. Users declare their own ops here too.

The standard ops' reviewed versions are in `versions.py`, their shape rules in `shapes/`, and their kernels
in `evaluation/`.
"""

import dataclasses
import functools
from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any

import onnx
import onnx_ir as ir

from onnxpass.analysis.constants import constant_value
from onnxpass.analysis.graphs import callees_first, root_graphs, subgraphs
from onnxpass.analysis.shapes.facts import Fact
from onnxpass.analysis.versions import is_known
from onnxpass.errors import InputError

# They keep the elements and their order.
VIEWS = ("Flatten", "Reshape", "Squeeze", "Unsqueeze")
# Each element of their result is an element of an operand.
MOVES = frozenset(
    """Cast CastLike Concat DepthToSpace Expand Gather GatherElements GatherND Identity Slice SpaceToDepth
    Split Tile Transpose Where""".split()
) | {*VIEWS}
# They sum products of their operands.
PRODUCTS = frozenset({"Conv", "ConvTranspose", "Gemm", "MatMul"})
_HEAVY = PRODUCTS | set(
    """Attention BatchNormalization ConvInteger DeformConv Einsum GroupNormalization GRU InstanceNormalization
    LayerNormalization LogSoftmax LSTM MatMulInteger QLinearConv QLinearMatMul RMSNormalization RNN
    Softmax""".split()
)
# OpSchema.non_deterministic is no guide: it is also set for Gemm, If, Loop and Range.
_RANDOM = frozenset(
    {"Bernoulli", "Multinomial", "RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"}
)

ShapeRule = Callable[[Sequence[Any], Mapping[str, Any]], Fact | list[Fact] | None]


@dataclasses.dataclass(frozen=True)
class Declaration:
    pure: bool
    shape: ShapeRule | None
    half_precision: bool
    versions: Container[int] | None


_declared: dict[tuple[str, str], Declaration] = {}


def declare_op(
    op: str,
    *,
    pure: bool = True,
    shape: ShapeRule | None = None,
    half_precision: bool = False,
    versions: Container[int] | None = None,
) -> None:
    """Tell every pass about an op of your own. An op that is not declared is never merged or dropped.

    Args:
        op: Its domain and name, such as `com.example.Swish`.
        pure: Whether its outputs depend on its inputs and attributes alone.
        shape: Takes the `Fact`s of the inputs (None for an omitted one) and the attributes' values, and gives
            the output's `Fact`, or a list of them. It is asked only when all types and ranks are known.
        half_precision: Whether `convert-precision` may give all its floats a half-precision type.
        versions: The versions of the domain that this holds for. By default, all.

    Raises:
        InputError: The op has no domain of its own.

    Example:
        declare_op("com.example.Swish", shape=lambda inputs, attributes: inputs[0])
    """
    domain, _, name = op.replace("::", ".").rpartition(".")
    if not name or domain in ("", "ai.onnx"):
        raise InputError(
            f"declare_op takes an op of your own with its domain, such as com.example.Swish, not {op!r}"
        )
    _declared[domain, name] = Declaration(pure, shape, half_precision, versions)


def count_declarations() -> int:
    return len(_declared)


def declaration_of(node: ir.Node, imports: Mapping[str, int]) -> Declaration | None:
    found = _declared.get((node.domain, node.op_type)) if node.domain else None
    return (
        found if found and (found.versions is None or imports.get(node.domain, 1) in found.versions) else None
    )


@functools.cache
def is_standard_op(domain: str, op_type: str) -> bool:
    return bool(onnx.defs.has(op_type, domain))


def is_heavy(node: ir.Node) -> bool:
    return node.op_type in _HEAVY


def is_product(node: ir.Node) -> bool:
    """Whether it multiplies matrices in any form. A custom op is taken to if it reads a stored one."""
    if node.domain:
        return any(v is not None and v.is_initializer() and len(v.shape or ()) > 1 for v in node.inputs)
    return node.op_type in _HEAVY and not node.op_type.endswith(("Normalization", "Softmax"))


def is_random(node: ir.Node) -> bool:
    if node.domain != "":
        return False
    if node.op_type != "Dropout" or len(node.inputs) < 3 or node.inputs[2] is None:
        return node.op_type in _RANDOM
    training = constant_value(node.inputs[2])
    return training is None or bool(training.numpy().any())


class Purity:
    """A node is pure if its outputs depend on its operands alone: nothing in it is random or unknown.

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


def _product(inputs: Sequence[Any], attributes: Mapping[str, Any]) -> Fact | None:
    x, weight = inputs[:2]
    return Fact(x.dtype, (*x.shape[:-1], attributes.get("N") or weight.shape[0])) if weight.shape else None


def _lookup(inputs: Sequence[Any], attributes: Mapping[str, Any]) -> Fact | None:
    table, indices, scales = inputs[:3]
    if len(table.shape) != 2 or attributes.get("gather_axis", 0) != 0:
        return None
    per_element = 8 // (attributes.get("bits") or 4) if table.dtype == ir.DataType.UINT8 else 1
    return Fact(scales.dtype, (*indices.shape, table.shape[1] * per_element))


def _grouped_query(inputs: Sequence[Any], attributes: Mapping[str, Any]) -> list[Fact] | None:
    """The length of the present is that of the past, or the sum: it depends on the caller's buffers."""
    q, past = inputs[0], inputs[3] if len(inputs) > 3 else None
    if past is None or attributes.get("num_heads") is None or len(inputs) > 11:
        return None
    return [Fact(q.dtype, (*q.shape[:2], attributes["num_heads"] * past.shape[3])), *[Fact(past.dtype)] * 2]


def _skip_norm(inputs: Sequence[Any], attributes: Mapping[str, Any]) -> list[Fact]:
    """The result, two statistics, and the sum."""
    return [inputs[0], Fact(ir.DataType.FLOAT), Fact(ir.DataType.FLOAT), inputs[0]]


# onnxruntime's own ops that `quantize` and `fuse` make.
declare_op("com.microsoft.MatMulNBits", shape=_product, half_precision=True, versions=(1,))
declare_op("com.microsoft.GatherBlockQuantized", shape=_lookup, half_precision=True, versions=(1,))
declare_op("com.microsoft.GroupQueryAttention", shape=_grouped_query, half_precision=True, versions=(1,))
declare_op(
    "com.microsoft.SkipSimplifiedLayerNormalization", shape=_skip_norm, half_precision=True, versions=(1,)
)
