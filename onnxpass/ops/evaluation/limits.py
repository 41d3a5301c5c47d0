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
    """Decide from versions, types, shapes and attributes alone. The op must be a known one."""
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
    tensors = [fact.tensor for fact in op.operands if fact is not None and fact.tensor is not None]
    is_huge = any(isinstance(t, SparseTensor) and t.size > _MAX_SPARSE_ELEMENTS for t in tensors)
    if is_huge or (kernel.is_slow and kernel.is_slow(op, results)):
        raise SkippedError("too slow to evaluate")


def _check_attributes(kernel: Kernel, op: Operation) -> None:
    for name, attribute in op.attributes.items():
        if name not in kernel.attributes:
            raise SkippedError(f"no kernel for the attribute {name}")
        allowed, value = kernel.attributes[name], attribute.value
        if (isinstance(value, float) and not math.isfinite(value)) or not (
            allowed is ANY or value in allowed
        ):
            raise SkippedError(f"no kernel for {name}={value!r}")


def _check_types(kernel: Kernel, op: Operation, results: Sequence[Fact]) -> None:
    data = op.dtype(kernel.data)
    others = {fact.dtype for fact in (*op.operands, *results) if fact is not None} - {data}
    refused = {data} - kernel.types or others - kernel.other_types
    if names := sorted(dtype.name.lower() for dtype in refused if dtype is not None):
        raise SkippedError(f"no kernel for {names[0]}")
