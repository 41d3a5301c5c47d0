"""Shape rules that follow dynamic sizes through convolutions, pools and Resize. ONNX's own lose them."""

import math
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from onnxpass.ops.shapes.arithmetic import ShapeRule
from onnxpass.ops.shapes.dims import Dim, Dims, at_least
from onnxpass.ops.shapes.facts import Fact, Operation, known, normal_axes, require

# For each convolution, which operand is its weight.
_WEIGHTS = {"Conv": 1, "ConvInteger": 1, "ConvTranspose": 1, "QLinearConv": 3}
_FIRST_OPSET_WITHOUT_WINDOWS_IN_PADDING = 22


class Window(NamedTuple):
    """A kernel along one axis. `extent` includes the gaps of its dilation."""

    extent: Dim
    dilation: int
    stride: int
    before: int
    after: int


def windows_of(op: Operation) -> list[Window]:
    """Return the window along each spatial axis. Its padding is that of `pads`, whatever `auto_pad` says."""
    count = len(op.shape()) - 2
    kernel = op.shape(_WEIGHTS[op.op_type])[2:] if op.op_type in _WEIGHTS else op.attribute("kernel_shape")
    dilations, strides = (op.attribute(name) or [1] * count for name in ("dilations", "strides"))
    pads = op.attribute("pads") or [0] * 2 * count
    require(0 < count == len(kernel) == len(dilations) == len(strides) == len(pads) / 2)
    require(min(*dilations, *strides) > 0 and min(pads) >= 0)
    extents = [(width - 1) * dilation + 1 for width, dilation in zip(kernel, dilations, strict=True)]
    return list(map(Window, extents, dilations, strides, pads[:count], pads[count:]))


def last_window_starts_inside(size: "Dim | None", window: Window) -> bool:
    """Whether, with `ceil_mode`, the last window surely starts before the padding at the end."""
    if not isinstance(size, int) or not isinstance(window.extent, int):
        return at_least(window.extent, window.after + window.stride)
    room = size + window.before + window.after - window.extent
    return -(-room // window.stride) * window.stride < size + window.before


def _positions(op: Operation, size: Dim, window: Window) -> Dim:
    """Return how many positions a window takes along an axis, which is the result's size there."""
    padding = op.attribute("auto_pad", "NOTSET")
    rounds_up = op.attribute("ceil_mode")
    if padding in ("SAME_UPPER", "SAME_LOWER") and window.dilation == 1 and not rounds_up:
        return _steps(op, size - 1, window.stride) if size != 0 else op.symbols.fresh()
    if padding != "NOTSET" and (padding != "VALID" or rounds_up or window.before or window.after):
        return op.symbols.fresh()
    room = size + window.before + window.after - window.extent
    return _steps_rounded_up(op, size, room, window) if rounds_up else _steps(op, room, window.stride)


def _steps_rounded_up(op: Operation, size: Dim, room: Dim, window: Window) -> Dim:
    if not isinstance(room, int) or not isinstance(size, int) or room < 0:
        return op.symbols.derived("window, rounded up", size, window)
    count = -(-room // window.stride) + 1
    if (count - 1) * window.stride < size + window.before:
        return count
    # The last window starts in the padding. Runtimes disagree on whether it counts in older opsets.
    return count - 1 if op.opset >= _FIRST_OPSET_WITHOUT_WINDOWS_IN_PADDING else op.symbols.fresh()


def _steps(op: Operation, room: Dim, stride: int) -> Dim:
    """Return how many positions a window takes, if it can move by `room`."""
    if isinstance(room, int):
        return room // stride + 1 if room >= 0 else op.symbols.fresh()
    return room + 1 if stride == 1 and at_least(room, -1) else op.symbols.derived("window", room, stride)


def _spatial_sizes(op: Operation) -> Dims:
    """Return the spatial sizes of a convolution's or a pool's result."""
    return tuple(_positions(op, *pair) for pair in zip(op.shape()[2:], windows_of(op), strict=True))


def _convolution(op: Operation) -> Fact:
    sizes = _spatial_sizes(op)
    dtype = op.dtype(7 if op.op_type == "QLinearConv" else 0)
    shape = (op.shape()[0], op.shape(_WEIGHTS[op.op_type])[0], *sizes)
    return Fact(ir.DataType.INT32 if op.op_type == "ConvInteger" else dtype, shape)


def _pool(op: Operation) -> list[Fact]:
    shape = (*op.shape()[:2], *_spatial_sizes(op))
    return [Fact(op.dtype(), shape), Fact(ir.DataType.INT64, shape)]


def _transposed_convolution(op: Operation) -> Fact:
    windows = windows_of(op)
    batch, _, *sizes = op.shape()
    extra = op.attribute("output_padding") or [0] * len(windows)
    require(len(extra) == len(windows) and op.attribute("group", 1) > 0)
    if op.attribute("auto_pad", "NOTSET") != "NOTSET" or "output_shape" in op.attributes:
        grown = [op.symbols.fresh() for _ in sizes]
    else:
        grown = [
            op.symbols.as_size(
                op.symbols.bounded((size - 1) * w.stride + w.extent + more - w.before - w.after)
            )
            for size, w, more in zip(sizes, windows, extra, strict=True)
        ]
    return Fact(op.dtype(), (batch, op.symbols.product((op.shape(1)[1], op.attribute("group", 1))), *grown))


def _resize(op: Operation) -> Fact:
    require(op.attribute("coordinate_transformation_mode") != "tf_crop_and_resize")
    require(op.attribute("keep_aspect_ratio_policy", "stretch") == "stretch")
    dims = list(op.shape())
    axes = resized_axes(op)
    if (scales := scales_of(op)) is None:
        sizes = known(op.argument(3, "sizes"))
        require(len(sizes) == len(axes))
        for axis, size in zip(axes, sizes, strict=True):
            dims[axis] = op.symbols.as_size(size)
    else:
        require(len(scales) == len(axes) and all(0 < scale < math.inf for scale in scales))
        for axis, scale in zip(axes, scales, strict=True):
            dims[axis] = _scaled(op, dims[axis], scale)
    return Fact(op.dtype(), tuple(dims))


def resized_axes(op: Operation) -> list[int]:
    return normal_axes(op.attribute("axes") or range(len(op.shape())), len(op.shape()))


def scales_of(op: Operation) -> list[float] | None:
    """Return a Resize's scales, or None if it is given sizes.

    Scales were an attribute, then the second operand, then the third.
    """
    if "scales" in op.attributes:
        return list(op.attribute("scales"))
    if op.has(3) and op.shape(3) != (0,):
        return None
    tensor = known(op.operand(min(len(op.operands), 3) - 1).tensor)
    require(tensor.dtype == ir.DataType.FLOAT and tensor.size <= len(op.shape()))
    return list(tensor.numpy().ravel().tolist())


def _scaled(op: Operation, size: Dim, scale: float) -> Dim:
    if scale == 1:
        return size
    # Runtimes multiply in single or in double precision, and the two can fall either side of a whole number.
    if isinstance(size, int) and (exact := size * scale) < 2**62:
        rounded = np.float32(size) * np.float32(scale)
        if int(exact) == int(rounded):
            return int(exact)
    return op.symbols.derived("scaled", size, scale)


RULES: dict[str, ShapeRule] = {
    **dict.fromkeys(("AveragePool", "LpPool", "MaxPool"), _pool),
    **dict.fromkeys(("Conv", "ConvInteger", "QLinearConv"), _convolution),
    **dict.fromkeys(("Resize", "Upsample"), _resize),
    "ConvTranspose": _transposed_convolution,
}
