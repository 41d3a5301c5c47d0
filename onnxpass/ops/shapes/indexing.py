"""Shape rules for ops that pick elements by index."""

import onnx_ir as ir

from onnxpass.ops.shapes.arithmetic import ShapeRule
from onnxpass.ops.shapes.dims import as_ints
from onnxpass.ops.shapes.facts import Fact, Operation, known, require


def _gather(op: Operation) -> Fact:
    shape, axis = op.shape(), op.axis(0)
    items = op.operand().items
    indices = as_ints(op.operand(1).items)
    picked = None
    if items is not None and indices is not None:
        require(all(-len(items) <= index < len(items) for index in indices))
        picked = tuple(items[index] for index in indices)
    return Fact(op.dtype(), (*shape[:axis], *op.shape(1), *shape[axis + 1 :]), picked)


def _gather_elements(op: Operation) -> Fact:
    return Fact(op.dtype(), op.operand(1).shape)


def _gather_nd(op: Operation) -> Fact:
    shape, indices = op.shape(0), op.shape(1)
    batch_axes = op.attribute("batch_dims", 0)
    require(0 <= batch_axes < len(indices))
    (depth,) = known(as_ints(indices[-1:]))
    require(batch_axes + depth <= len(shape))
    return Fact(op.dtype(), (*indices[:-1], *shape[batch_axes + depth :]))


def _top_k(op: Operation) -> list[Fact]:
    dims = list(op.shape())
    counts = op.operand(1).items if op.has(1) else (op.attribute("k"),)
    require(counts is None or len(counts) == 1)
    dims[op.axis(-1)] = op.symbols.as_size(counts[0]) if counts else op.symbols.fresh()
    return [Fact(op.dtype(), tuple(dims)), Fact(ir.DataType.INT64, tuple(dims))]


RULES: dict[str, ShapeRule] = {
    "Gather": _gather,
    "GatherElements": _gather_elements,
    "GatherND": _gather_nd,
    "TopK": _top_k,
}
