"""Corrections for `scaled_dot_product_attention`."""

import math
from typing import Any

import onnx_ir as ir

from onnxpass.exporter.translate.operators.registry import aten, decomposes, is_same, op, refuses, translates


def _is_unusual(call: Any) -> bool:
    """Whether the standard translation cannot take the call.

    It needs four axes without broadcasting, a positive scale and no dropout.
    """
    query, key, value = call.query, call.key, call.value
    if not query.ndim == key.ndim == value.ndim == 4 or call.dropout_p:
        return True
    is_grouped = call.enable_gqa and isinstance(query.shape[1], int) and isinstance(key.shape[1], int)
    fits = all(map(is_same, key.shape[:2], value.shape[:2])) and is_same(query.shape[0], key.shape[0])
    is_plain_scale = call.scale is None or (isinstance(call.scale, float | int) and call.scale > 0)
    return not (fits and is_plain_scale and (is_grouped or is_same(query.shape[1], key.shape[1])))


refuses(
    aten.scaled_dot_product_attention.default,
    when=lambda call: call.dropout_p and not call.in_training,
    because="attention drops weights at random with a dropout_p, even in eval mode",
    way_out="pass `dropout_p=p if self.training else 0.0`",
)
decomposes(aten.scaled_dot_product_attention.default, when=_is_unusual)


@translates(aten.scaled_dot_product_attention.default)
def _attention(
    standard: Any, query: Any, key: Any, value: Any, mask: Any = None, *args: Any, **options: Any
) -> Any:
    """Translate attention so that a fully masked row gives zeros, and not the values' mean or NaN."""
    options["enable_gqa"] = query.shape[1] != key.shape[1]
    if mask is None:
        return standard(query, key, value, None, *args, **options)
    shown = mask if mask.dtype == ir.DataType.BOOL else op.Not(op.Equal(mask, -math.inf))
    sees_any = op.Cast(op.ReduceMax(op.Cast(shown, to=ir.DataType.INT32), [-1]), to=ir.DataType.BOOL)
    lengths = [op.Shape(x, start=2, end=3) for x in (query, key)]
    whole_mask = op.Expand(mask, op.Concat(*lengths, axis=0))
    result = standard(query, key, value, mask, *args, **options)
    if result.producer().op_type == "Attention":  # onnxruntime's does not broadcast a mask over the queries.
        result.producer().replace_input_with(3, whole_mask)
    return op.Where(sees_any, result, op.CastLike(0.0, query))
