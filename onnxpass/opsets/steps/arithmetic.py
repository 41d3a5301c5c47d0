"""Steps of reductions, Softmax and other arithmetic."""

import contextlib
import functools

import numpy as np
import onnx_ir as ir

from onnxpass.ops.shapes.facts import UnknownError, known
from onnxpass.opsets.schemas import NoPathError
from onnxpass.opsets.steps.change import (
    Change,
    as_attribute,
    as_operand,
    edit,
    moved,
    no_path,
    operand,
    setting,
)
from onnxpass.rewrite.full_rewriter import FullRewriter

_REDUCTIONS = "L1 L2 LogSum LogSumExp Max Mean Min Prod SumSquare"


def _reduction_down(rewriter: FullRewriter, node: ir.Node) -> None:
    axes = as_attribute(rewriter, operand(rewriter, node, 1), "axes")
    if axes is None and setting(rewriter, node, "noop_with_empty_axes"):
        if node.op_type.removeprefix("Reduce") not in ("Max", "Mean", "Min", "Prod", "Sum"):
            raise NoPathError("it reduces no axis")
        rewriter.change(node, "Identity", node.inputs[:1], {})
    else:
        edit(rewriter, node, node.inputs[0], axes=axes, noop_with_empty_axes=None)


def _rank_unless_last(rewriter: FullRewriter, node: ir.Node, default: int) -> int | None:
    """None if the op's axis is the last in every call, where Softmax means the same in all opsets."""
    axes, x = rewriter.settings(node, "axis", default), known(node.inputs[0])
    # What a body declares may be true of only one of its calls.
    shape = rewriter.fact(x).shape or (None if rewriter.function else x.shape)
    if all(axis == -1 or (shape is not None and axis == len(shape) - 1) for axis in axes):
        edit(rewriter, node, *node.inputs, axis=-1)
        return None
    return len(shape or ())


def _softmax_up(rewriter: FullRewriter, node: ir.Node) -> None:
    """Before opset 13, Softmax worked on all the axes from `axis` on, flattened into one."""
    if _rank_unless_last(rewriter, node, 1) is None:
        return
    (x,) = node.inputs
    rows = rewriter.op(node.op_type, rewriter.op("Flatten", x, axis=node.attributes.get("axis")), axis=-1)
    rewriter.change(node, "Reshape", [rows, rewriter.op("Shape", x)], {"allowzero": 1})


def _softmax_down(rewriter: FullRewriter, node: ir.Node) -> None:
    if (rank := _rank_unless_last(rewriter, node, -1)) is None:
        return
    if not rank:
        raise NoPathError("the rank of its operand is unknown")
    swaps = []
    for axis in rewriter.settings(node, "axis", -1):
        swaps.append(swap := list(range(rank)))
        swap[axis], swap[-1] = swap[-1], swap[axis]
    perm = rewriter.attribute_per_call(swaps, "perm")
    inner = rewriter.op(node.op_type, rewriter.op("Transpose", node.inputs[0], perm=perm), axis=-1)
    rewriter.change(node, "Transpose", [inner], {"perm": perm})


def _clip_up(rewriter: FullRewriter, node: ir.Node) -> None:
    dtype = known(rewriter.fact(known(node.inputs[0])).dtype).numpy()
    with np.errstate(over="ignore"):
        bounds = [as_operand(rewriter, node, name, dtype) for name in ("min", "max")]
    edit(rewriter, node, node.inputs[0], *bounds, min=None, max=None)


def _top_k_up(rewriter: FullRewriter, node: ir.Node) -> None:
    count = rewriter.constant_per_call([ir.tensor([k]) for k in rewriter.settings(node, "k")], "k")
    edit(rewriter, node, node.inputs[0], count, k=None)


def _hamming_up(rewriter: FullRewriter, node: ir.Node) -> None:
    edit(rewriter, node, *node.inputs, alpha=25 / 46, beta=21 / 46)


def _dft_up(rewriter: FullRewriter, node: ir.Node) -> None:
    axis = rewriter.constant_per_call([ir.tensor(n) for n in rewriter.settings(node, "axis", 1)], "axis")
    edit(rewriter, node, node.inputs[0], operand(rewriter, node, 1), axis, axis=None)


def _dft_down(rewriter: FullRewriter, node: ir.Node) -> None:
    axis = as_attribute(rewriter, operand(rewriter, node, 2), "axis", is_list=False)
    edit(rewriter, node, node.inputs[0], operand(rewriter, node, 1), axis=-2 if axis is None else axis)


def _extreme_down(comparison: str, rewriter: FullRewriter, node: ir.Node) -> None:
    """Before opset 12, Max and Min took only floats, so integers are compared and chosen by Where."""
    if not known(rewriter.fact(node.outputs[0]).dtype).is_floating_point():
        best, *others = node.inputs
        for other in others:
            best = rewriter.op("Where", rewriter.op(comparison, best, other), best, other)
        rewriter.change(node, "Identity", [best], {})


def _mod_down(rewriter: FullRewriter, node: ir.Node) -> None:
    if known(rewriter.fact(node.outputs[0]).dtype).is_floating_point() and not setting(
        rewriter, node, "fmod"
    ):
        raise NoPathError("it takes the sign of a float divisor")


def _bit_shift_down(rewriter: FullRewriter, node: ir.Node) -> None:
    """Before opset 28, a shift by the width of the type or more was undefined. Since then it gives 0."""
    op, dtype = rewriter.op, known(rewriter.fact(node.outputs[0]).dtype)
    with contextlib.suppress(UnknownError):
        if all((each.numpy() < dtype.bitwidth).all() for each in rewriter.constants(known(node.inputs[1]))):
            return
    is_within = op("Cast", op("Less", node.inputs[1], rewriter.constant(dtype.bitwidth, dtype)), to=dtype)
    rewriter.change(node, "Mul", [op("BitShift", *node.inputs, **node.attributes), is_within], {})


def _gemm_down(rewriter: FullRewriter, node: ir.Node) -> None:
    if len(known(rewriter.fact(known(node.inputs[0])).shape)) != 2:
        raise NoPathError("its first operand is no matrix")


CHANGES: dict[tuple[str, int], Change] = {
    **{(f"Reduce{kind}", 18): Change(moved("axes").up, _reduction_down) for kind in _REDUCTIONS.split()},
    **{(op, 13): Change(_softmax_up, _softmax_down) for op in ("Hardmax", "LogSoftmax", "Softmax")},
    ("BitShift", 28): Change(down=_bit_shift_down),
    ("Clip", 11): Change(_clip_up),
    ("DFT", 20): Change(_dft_up, _dft_down),
    ("Gemm", 29): Change(down=_gemm_down),
    ("HammingWindow", 29): Change(_hamming_up, no_path),
    ("Max", 12): Change(down=functools.partial(_extreme_down, "Greater")),
    ("Min", 12): Change(down=functools.partial(_extreme_down, "Less")),
    ("Mod", 28): Change(down=_mod_down),
    ("ReduceSum", 13): Change(moved("axes").up, _reduction_down),
    ("TopK", 10): Change(_top_k_up),
}
