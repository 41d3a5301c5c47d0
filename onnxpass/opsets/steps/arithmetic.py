"""Conversion steps for reductions, Softmax and other arithmetic."""

import contextlib
import functools
from collections.abc import Sized

import numpy as np
import onnx_ir as ir

from onnxpass.ops.shapes.facts import UnknownError, known
from onnxpass.opsets.schemas import NoPathError
from onnxpass.opsets.steps.change import (
    VersionChange,
    as_attribute,
    as_operand,
    attribute_to_operand,
    edit,
    no_path,
    operand,
    setting,
)
from onnxpass.rewrite.full_rewriter import FullRewriter

_REDUCTIONS = "L1 L2 LogSum LogSumExp Max Mean Min Prod SumSquare"


def _reduction_down(rewriter: FullRewriter, node: ir.Node) -> None:
    """Move the axes from an operand to an attribute."""
    axes = as_attribute(rewriter, operand(rewriter, node, 1), "axes")
    if axes is None and setting(rewriter, node, "noop_with_empty_axes"):
        if node.op_type.removeprefix("Reduce") not in ("Max", "Mean", "Min", "Prod", "Sum"):
            raise NoPathError("it reduces no axis")
        rewriter.change(node, "Identity", node.inputs[:1], {})
    else:
        edit(rewriter, node, node.inputs[0], axes=axes, noop_with_empty_axes=None)


def _use_last_axis(rewriter: FullRewriter, node: ir.Node, default: int) -> bool:
    """Set `axis` to -1 if it is the last in every call, and return whether it is.

    On that axis, Softmax means the same in all opsets.
    """
    shape = _operand_shape(rewriter, node)
    last = (-1,) if shape is None else (-1, len(shape) - 1)
    if not all(axis in last for axis in rewriter.settings(node, "axis", default)):
        return False
    edit(rewriter, node, *node.inputs, axis=-1)
    return True


def _operand_shape(rewriter: FullRewriter, node: ir.Node) -> Sized | None:
    x = known(node.inputs[0])
    # What a body declares may be true of only one of its calls.
    return rewriter.fact(x).shape or (None if rewriter.function else x.shape)


def _softmax_up(rewriter: FullRewriter, node: ir.Node) -> None:
    """Flatten around the op, which before opset 13 worked on all the axes from `axis` on."""
    if _use_last_axis(rewriter, node, 1):
        return
    (x,) = node.inputs
    rows = rewriter.op(node.op_type, rewriter.op("Flatten", x, axis=node.attributes.get("axis")), axis=-1)
    rewriter.change(node, "Reshape", [rows, rewriter.op("Shape", x)], {"allowzero": 1})


def _softmax_down(rewriter: FullRewriter, node: ir.Node) -> None:
    """Transpose around the op, so that its axis is the last."""
    if _use_last_axis(rewriter, node, -1):
        return
    rank = len(_operand_shape(rewriter, node) or ())
    if not rank:
        raise NoPathError("the rank of its operand is unknown")
    swaps = []
    for axis in rewriter.settings(node, "axis", -1):
        swap = list(range(rank))
        swap[axis], swap[-1] = swap[-1], swap[axis]
        swaps.append(swap)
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
    """Write out the old coefficients, which opset 29 made attributes with other defaults."""
    edit(rewriter, node, *node.inputs, alpha=25 / 46, beta=21 / 46)


def _dft_up(rewriter: FullRewriter, node: ir.Node) -> None:
    axis = rewriter.constant_per_call([ir.tensor(n) for n in rewriter.settings(node, "axis", 1)], "axis")
    edit(rewriter, node, node.inputs[0], operand(rewriter, node, 1), axis, axis=None)


def _dft_down(rewriter: FullRewriter, node: ir.Node) -> None:
    axis = as_attribute(rewriter, operand(rewriter, node, 2), "axis", is_list=False)
    edit(rewriter, node, node.inputs[0], operand(rewriter, node, 1), axis=-2 if axis is None else axis)


def _extreme_down(comparison: str, rewriter: FullRewriter, node: ir.Node) -> None:
    """Replace Max or Min of integers by comparisons, since before opset 12 they took only floats."""
    if not known(rewriter.fact(node.outputs[0]).dtype).is_floating_point():
        best, *others = node.inputs
        for other in others:
            best = rewriter.op("Where", rewriter.op(comparison, best, other), best, other)
        rewriter.change(node, "Identity", [best], {})


def _mod_down(rewriter: FullRewriter, node: ir.Node) -> None:
    is_float = known(rewriter.fact(node.outputs[0]).dtype).is_floating_point()
    if is_float and not setting(rewriter, node, "fmod"):
        raise NoPathError("it takes the sign of a float divisor")


def _bit_shift_down(rewriter: FullRewriter, node: ir.Node) -> None:
    """Zero the result of a shift by the dtype's width or more, which was undefined before opset 28."""
    op = rewriter.op
    dtype = known(rewriter.fact(node.outputs[0]).dtype)
    with contextlib.suppress(UnknownError):
        if all((each.numpy() < dtype.bitwidth).all() for each in rewriter.constants(known(node.inputs[1]))):
            return
    is_within = op("Cast", op("Less", node.inputs[1], rewriter.constant(dtype.bitwidth, dtype)), to=dtype)
    rewriter.change(node, "Mul", [op("BitShift", *node.inputs, **node.attributes), is_within], {})


def _gemm_down(rewriter: FullRewriter, node: ir.Node) -> None:
    if len(known(rewriter.fact(known(node.inputs[0])).shape)) != 2:
        raise NoPathError("its first operand is no matrix")


CHANGES: dict[tuple[str, int], VersionChange] = {
    **{
        (f"Reduce{kind}", 18): VersionChange(attribute_to_operand("axes").up, _reduction_down)
        for kind in _REDUCTIONS.split()
    },
    **{(op, 13): VersionChange(_softmax_up, _softmax_down) for op in ("Hardmax", "LogSoftmax", "Softmax")},
    ("BitShift", 28): VersionChange(down=_bit_shift_down),
    ("Clip", 11): VersionChange(_clip_up),
    ("DFT", 20): VersionChange(_dft_up, _dft_down),
    ("Gemm", 29): VersionChange(down=_gemm_down),
    ("HammingWindow", 29): VersionChange(_hamming_up, no_path),
    ("Max", 12): VersionChange(down=functools.partial(_extreme_down, "Greater")),
    ("Min", 12): VersionChange(down=functools.partial(_extreme_down, "Less")),
    ("Mod", 28): VersionChange(down=_mod_down),
    ("ReduceSum", 13): VersionChange(attribute_to_operand("axes").up, _reduction_down),
    ("TopK", 10): VersionChange(_top_k_up),
}
