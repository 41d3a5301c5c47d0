"""Facts about ops of other domains, which users declare with `declare_op`."""

import dataclasses
from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any

import onnx_ir as ir

from onnxpass.errors import InputError
from onnxpass.ops import recurrences
from onnxpass.ops.shapes.facts import Fact

DeclaredShapeRule = Callable[[Sequence[Any], Mapping[str, Any]], Fact | list[Fact] | None]


@dataclasses.dataclass(frozen=True)
class OpDeclaration:
    """What `declare_op` was told about an op."""

    pure: bool
    shape: DeclaredShapeRule | None
    half_precision: bool
    versions: Container[int] | None


_declared: dict[tuple[str, str], OpDeclaration] = {}


def declare_op(
    op: str,
    *,
    pure: bool = True,
    shape: DeclaredShapeRule | None = None,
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
    _declared[domain, name] = OpDeclaration(pure, shape, half_precision, versions)


def count_declarations() -> int:
    return len(_declared)


def declaration_of(node: ir.Node, imports: Mapping[str, int]) -> OpDeclaration | None:
    """Return what was declared about the node's op, if that holds for the imported version of its domain."""
    found = _declared.get((node.domain, node.op_type)) if node.domain else None
    if found is None or found.versions is None:
        return found
    return found if imports.get(node.domain, 1) in found.versions else None


def _product(inputs: Sequence[Any], attributes: Mapping[str, Any]) -> Fact | None:
    """Infer MatMulNBits."""
    x, weight = inputs[:2]
    return Fact(x.dtype, (*x.shape[:-1], attributes.get("N") or weight.shape[0])) if weight.shape else None


def _lookup(inputs: Sequence[Any], attributes: Mapping[str, Any]) -> Fact | None:
    """Infer GatherBlockQuantized."""
    table, indices, scales = inputs[:3]
    if len(table.shape) != 2 or attributes.get("gather_axis", 0) != 0:
        return None
    per_element = 8 // (attributes.get("bits") or 4) if table.dtype == ir.DataType.UINT8 else 1
    return Fact(scales.dtype, (*indices.shape, table.shape[1] * per_element))


def _grouped_query(inputs: Sequence[Any], attributes: Mapping[str, Any]) -> list[Fact] | None:
    """Infer GroupQueryAttention. The present's length is unknown: it depends on the caller's buffers."""
    q = inputs[0]
    past = inputs[3] if len(inputs) > 3 else None
    if past is None or attributes.get("num_heads") is None or len(inputs) > 11:
        return None
    return [Fact(q.dtype, (*q.shape[:2], attributes["num_heads"] * past.shape[3])), *[Fact(past.dtype)] * 2]


def _skip_norm(inputs: Sequence[Any], attributes: Mapping[str, Any]) -> list[Fact]:
    """Infer SkipSimplifiedLayerNormalization: the result, two statistics, and the sum."""
    return [inputs[0], Fact(ir.DataType.FLOAT), Fact(ir.DataType.FLOAT), inputs[0]]


def _recurrence(inputs: Sequence[Any], attributes: Mapping[str, Any]) -> list[Fact]:
    """Infer a function of `recurrences.py`: its results are shaped like its values and its state."""
    return [Fact(operand.dtype, operand.shape) for operand in inputs[2:4]]


def _linear_attention(inputs: Sequence[Any], attributes: Mapping[str, Any]) -> list[Fact] | None:
    """Infer LinearAttention: the result has the values' shape, unless the queries have more heads."""
    if len(inputs) < 4 or inputs[3] is None or attributes["q_num_heads"] > attributes["kv_num_heads"]:
        return None
    return _recurrence(inputs, attributes)


def _gates(inputs: Sequence[Any], attributes: Mapping[str, Any]) -> list[Fact]:
    """Infer LinearAttentionGate: the decay and the rate are shaped like its first operand."""
    return [Fact(inputs[0].dtype, inputs[0].shape)] * 2


def _causal_convolution(inputs: Sequence[Any], attributes: Mapping[str, Any]) -> list[Fact] | None:
    """Infer CausalConvWithState in its plain form: the results are shaped like the input and the state."""
    if len(inputs) < 4 or inputs[3] is None or attributes.get("input_channels"):
        return None
    return [Fact(operand.dtype, operand.shape) for operand in (inputs[0], inputs[3])]


for _name in (recurrences.LINEAR_RULE, recurrences.DELTA_RULE, recurrences.SELECTIVE_SCAN):
    declare_op(f"{recurrences.DOMAIN}.{_name}", shape=_recurrence, versions=(1,))
# onnxruntime's own ops that the passes make.
declare_op("com.microsoft.LinearAttention", shape=_linear_attention, versions=(1,))
declare_op("com.microsoft.LinearAttentionGate", shape=_gates, versions=(1,))
declare_op("com.microsoft.CausalConvWithState", shape=_causal_convolution, versions=(1,))
declare_op("com.microsoft.MatMulNBits", shape=_product, half_precision=True, versions=(1,))
declare_op("com.microsoft.GatherBlockQuantized", shape=_lookup, half_precision=True, versions=(1,))
declare_op("com.microsoft.GroupQueryAttention", shape=_grouped_query, half_precision=True, versions=(1,))
declare_op("com.microsoft.MoE", shape=lambda inputs, attributes: inputs[0], versions=(1,))
declare_op("com.microsoft.QMoE", shape=lambda inputs, attributes: inputs[0], versions=(1,))
declare_op(
    "com.microsoft.SkipSimplifiedLayerNormalization", shape=_skip_norm, half_precision=True, versions=(1,)
)
