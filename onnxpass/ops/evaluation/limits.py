"""Whether an op may be evaluated: its kernel's declaration allows it, and it will not take too long."""

import math
from collections.abc import Sequence

import onnx

from onnxpass.ops.evaluation.kernels import KERNELS
from onnxpass.ops.evaluation.kernels.kernel import ANY, Kernel, SkippedError
from onnxpass.ops.shapes.facts import Fact, Operation
from onnxpass.tensors.files import SparseTensor

# A sparse operand is computed on in its dense form, which a small file can make as large as it likes.
_MAX_SPARSE_ELEMENTS = 1 << 24


def check_operation(op: Operation, results: Sequence[Fact]) -> None:
    """Raise `SkippedError` unless the op's kernel allows its version, dtypes, attributes and size.

    It reads no operand. The op must be of a reviewed version.
    """
    if (kernel := KERNELS.get(op.op_type)) is None:
        raise SkippedError("no kernel")
    if (version := onnx.defs.get_schema(op.op_type, op.opset).since_version) not in kernel.versions:
        raise SkippedError(f"no kernel for version {version}")
    _check_attributes(kernel, op)
    if len(results) > kernel.outputs:
        raise SkippedError(f"no kernel for {len(results)} outputs")
    _check_types(kernel, op, results)
    if any(r.dtype is None or (r.nbytes is None and not kernel.sized_by_data) for r in results):
        raise SkippedError("size of the result unknown")
    if any(map(_is_huge_sparse, op.operands)) or (kernel.is_slow and kernel.is_slow(op, results)):
        raise SkippedError("too slow to evaluate")


def _is_huge_sparse(fact: Fact | None) -> bool:
    return (
        fact is not None and isinstance(fact.tensor, SparseTensor) and fact.tensor.size > _MAX_SPARSE_ELEMENTS
    )


def _check_attributes(kernel: Kernel, op: Operation) -> None:
    for name, attribute in op.attributes.items():
        if name not in kernel.attributes:
            raise SkippedError(f"no kernel for the attribute {name}")
        allowed = kernel.attributes[name]
        value = attribute.value
        is_finite = not isinstance(value, float) or math.isfinite(value)
        if not is_finite or not (allowed is ANY or value in allowed):
            raise SkippedError(f"no kernel for {name}={value!r}")


def _check_types(kernel: Kernel, op: Operation, results: Sequence[Fact]) -> None:
    data = op.dtype(kernel.data)
    others = {fact.dtype for fact in (*op.operands, *results) if fact is not None} - {data}
    refused = {data} - kernel.types or others - kernel.other_types
    if names := sorted(dtype.name.lower() for dtype in refused if dtype is not None):
        raise SkippedError(f"no kernel for {names[0]}")
