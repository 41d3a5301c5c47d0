"""TensorRT as a target."""

from collections.abc import Iterable, Sequence
from typing import Any

import onnx_ir as ir

from onnxpass.framework.consumer import (
    BIAS_ON_ONE_AXIS,
    IN_SUBGRAPH,
    SOFT_CAP,
    UNEQUAL_BRANCHES,
    Consumer,
    Faults,
    OpForm,
)
from onnxpass.targets.tensorrt import adapting
from onnxpass.targets.tensorrt.faults import find_faults
from onnxpass.targets.tensorrt.lowering import Lowering

_ATTENTION_DTYPES = (ir.DataType.FLOAT16, ir.DataType.BFLOAT16)
_HEAD_SIZES = range(16, 257, 8)


class TensorRT(Consumer):
    """The target `tensorrt`. The facts are those of TensorRT-RTX 1.7."""

    merges_heads = False
    zeroes_hidden_rows = False
    attention_takes_cache = False
    takes_data_dependent_shapes = False
    int4_blocks = (64, 32)
    needs_whole_blocks = True
    code_dtypes = (ir.DataType.INT4, ir.DataType.INT8, ir.DataType.FLOAT8E4M3FN)
    takes_zero_points = False
    activation_types = ("int8", "fp8")
    fuses_quantizers = True
    saturates_pairs = False
    prefers_scan = False
    needs_fixed_loops = True
    flattens_references = True

    def objection(self, form: OpForm) -> str | None:
        if UNEQUAL_BRANCHES in form.features:
            return "TensorRT needs an If's branches to give equal shapes"
        if IN_SUBGRAPH in form.features and form.op_type in ("Attention", "DequantizeLinear"):
            return f"tensorrt cannot build {form.op_type} in a loop"
        if BIAS_ON_ONE_AXIS in form.features:
            return f"tensorrt cannot build a 1-D {form.op_type} with a bias in a loop"
        if form.op_type != "Attention":
            return super().objection(form)
        if form.dtype is not None and form.dtype not in _ATTENTION_DTYPES:
            return f"tensorrt has no kernel for {form.dtype.name.lower()}; add --precision"
        if len(set(form.head_sizes)) > 1 or any(size not in _HEAD_SIZES for size in form.head_sizes):
            return "tensorrt has no kernel for this size of head"
        return "tensorrt takes no soft cap" if SOFT_CAP in form.features else None

    def adapt(self, model: ir.Model) -> Iterable[str]:
        return adapting.adapt(model)

    def rules(self) -> Sequence[Any]:
        return [Lowering()]

    def faults(self, model: ir.Model) -> Faults:
        return find_faults(model)
