"""Shape rules that follow dynamic sizes through convolutions, pools and Resize. ONNX's own lose them."""

import numpy as np

from onnxpass.analysis.shapes.arithmetic import Rule
from onnxpass.analysis.shapes.dims import Dim, at_least
from onnxpass.analysis.shapes.facts import Fact, Operation, UnknownError, known, normal_axes


def _window(op: Operation) -> Fact:
    if op.attribute("auto_pad", "NOTSET") != "NOTSET" or op.attribute("ceil_mode") or op.output_count > 1:
        raise UnknownError
    batch, channels, *sizes = op.shape()
    ones = [1] * len(sizes)
    kernel = op.shape(1)[2:] if op.op_type == "Conv" else op.attribute("kernel_shape")
    pads = op.attribute("pads", [0] * 2 * len(sizes))
    padded = [sum(parts) for parts in zip(sizes, pads[: len(sizes)], pads[len(sizes) :], strict=True)]
    axes = zip(padded, kernel, op.attribute("dilations", ones), op.attribute("strides", ones), strict=True)
    counts = [_positions(op, size - (width - 1) * spread - 1, stride) for size, width, spread, stride in axes]
    return Fact(op.dtype(), (batch, op.shape(1)[0] if op.op_type == "Conv" else channels, *counts))


def _positions(op: Operation, room: Dim, stride: int) -> Dim:
    """How many places a window takes, if it can move by `room`."""
    if not isinstance(room, int):
        return room + 1 if stride == 1 and at_least(room, -1) else op.symbols.derived("window", room, stride)
    if room < 0 or stride < 1:
        raise UnknownError
    return room // stride + 1


def _resize(op: Operation) -> Fact:
    crops = op.attribute("coordinate_transformation_mode") == "tf_crop_and_resize"
    if crops or op.attribute("keep_aspect_ratio_policy", "stretch") != "stretch":
        raise UnknownError
    dims = list(op.shape())
    axes = normal_axes(op.attribute("axes") or range(len(dims)), len(dims))
    if op.has(3) and (sizes := known(op.argument(3, "sizes"))):
        for axis, size in zip(axes, sizes, strict=True):
            dims[axis] = op.symbols.as_size(size)
    else:
        for axis, scale in zip(axes, _scales(op), strict=True):
            dims[axis] = _scaled(op, dims[axis], scale)
    return Fact(op.dtype(), tuple(dims))


def _scales(op: Operation) -> list[float]:
    """They were an attribute at first, then the second operand, and are now the third."""
    return list(op.attribute("scales") or known(known(op.operands[:3][-1]).tensor).numpy().tolist())


def _scaled(op: Operation, size: Dim, scale: float) -> Dim:
    if scale == 1:
        return size
    # Runtimes multiply in single or in double precision, and the two can fall either side of a whole number.
    if isinstance(size, int) and int(size * scale) == int(np.float32(size) * np.float32(scale)):
        return int(size * scale)
    return op.symbols.derived("scaled", size, scale)


RULES: dict[str, Rule] = {
    **dict.fromkeys(("AveragePool", "Conv", "MaxPool"), _window),
    **dict.fromkeys(("Resize", "Upsample"), _resize),
}
