"""Conversion steps for resizing, pooling, normalization, dropout and attention."""

import functools

import numpy as np
import onnx_ir as ir

from onnxpass.ops.shapes.facts import known
from onnxpass.ops.shapes.windows import Window, last_window_starts_inside
from onnxpass.opsets.schemas import NoPathError
from onnxpass.opsets.steps.change import (
    VersionChange,
    as_attribute,
    as_operand,
    edit,
    never,
    only,
    operand,
    renamed,
    setting,
    without_extra_outputs,
)
from onnxpass.rewrite.full_rewriter import FullRewriter

_GRID_MODES = {"bilinear": "linear", "bicubic": "cubic"}


def _dropout_up(rewriter: FullRewriter, node: ir.Node) -> None:
    without_extra_outputs(rewriter, node)  # Outside training, the mask used to be unspecified.
    edit(rewriter, node, node.inputs[0], as_operand(rewriter, node, "ratio", np.float32), ratio=None)


def _dropout_down(rewriter: FullRewriter, node: ir.Node) -> None:
    if as_attribute(rewriter, operand(rewriter, node, 2), "training_mode", is_list=False):
        raise NoPathError("it is in training mode")
    without_extra_outputs(rewriter, node)
    edit(rewriter, node, node.inputs[0], seed=None)


def _upsample_up(rewriter: FullRewriter, node: ir.Node) -> None:
    edit(rewriter, node, node.inputs[0], as_operand(rewriter, node, "scales", np.float32), scales=None)


def _resize_11_up(rewriter: FullRewriter, node: ir.Node) -> None:
    """Add an empty `roi`, and write out the modes that opset 10 implied."""
    x, scales = node.inputs
    is_nearest = setting(rewriter, node, "mode", "nearest") == "nearest"
    if is_nearest and any((tensor.numpy() < 1).any() for tensor in rewriter.constants(known(scales))):
        raise NoPathError("runtimes disagree on how it shrank")
    modes = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    edit(rewriter, node, x, rewriter.constant(np.zeros(0, np.float32)), scales, **modes)


def _resize_13_up(rewriter: FullRewriter, node: ir.Node) -> None:
    never("coordinate_transformation_mode", "tf_half_pixel_for_nn")(rewriter, node)
    if operand(rewriter, node, 3) is not None:  # The scales had to be empty then.
        edit(rewriter, node, *node.inputs[:2], None, node.inputs[3])


def _resize_13_down(rewriter: FullRewriter, node: ir.Node) -> None:
    """Give empty tensors for `roi` and `scales`, which were required before opset 13."""
    roi, scales = (
        operand(rewriter, node, index) or rewriter.constant(np.zeros(0, np.float32)) for index in (1, 2)
    )
    edit(rewriter, node, node.inputs[0], roi, scales, operand(rewriter, node, 3))


def _grid_sample(names: dict[str, str], rewriter: FullRewriter, node: ir.Node) -> None:
    """Rename the mode by this table. Volumes came only with opset 20."""
    if len(rewriter.fact(known(node.inputs[0])).shape or range(4)) != 4:
        raise NoPathError("it samples a volume")
    if "mode" in node.attributes:
        modes = [names.get(mode, mode) for mode in rewriter.settings(node, "mode", next(iter(names)))]
        edit(rewriter, node, *node.inputs, mode=rewriter.attribute_per_call(modes, "mode"))


def _group_norm_up(rewriter: FullRewriter, node: ir.Node) -> None:
    """Repeat the scale and the bias, which were one for each group, for each channel."""
    x, *statistics = node.inputs
    channels = rewriter.op("Gather", rewriter.op("Shape", x), rewriter.constant([1]))
    size = rewriter.op("Div", channels, rewriter.constant([setting(rewriter, node, "num_groups")]))
    across = rewriter.op("Concat", rewriter.constant([1]), size, axis=0)
    columns = (rewriter.op("Unsqueeze", value, rewriter.constant([1])) for value in statistics)
    repeated = (rewriter.op("Expand", column, across) for column in columns)
    edit(rewriter, node, x, *(rewriter.op("Reshape", rows, rewriter.constant([-1])) for rows in repeated))


def _pool(rewriter: FullRewriter, node: ir.Node) -> None:
    """Refuse a `ceil_mode` whose last window may start in the padding. Only opset 22 on drops that."""
    if not any(rewriter.settings(node, "ceil_mode")):
        return
    kernel = setting(rewriter, node, "kernel_shape")
    count = len(kernel)
    sizes = rewriter.fact(known(node.inputs[0])).shape or [None] * count
    strides, dilations = (setting(rewriter, node, name, [1] * count) for name in ("strides", "dilations"))
    pads = setting(rewriter, node, "pads", [0] * 2 * count)
    for axis, size in enumerate(sizes[-count:]):
        extent = (kernel[axis] - 1) * dilations[axis] + 1
        window = Window(extent, dilations[axis], strides[axis], pads[axis], pads[count + axis])
        if not last_window_starts_inside(size, window):
            raise NoPathError("its last window may start in the padding")


def _with_axes(rewriter: FullRewriter, node: ir.Node) -> None:
    """Write the axes out, since the checker fails on version 13 without them. Refuse an empty list."""
    if not (axes := setting(rewriter, node, "axes", [0, 2, 3])):
        raise NoPathError("its list of axes is empty")
    edit(rewriter, node, *node.inputs, axes=axes)


def _attention_down(rewriter: FullRewriter, node: ir.Node) -> None:
    """Refuse a mask that may be shorter than the keys, which came with opset 24."""
    if operand(rewriter, node, 3) is not None:
        op = rewriter.operation(node)
        if op.shape(3)[-1] != op.shape(1)[-2] + (op.shape(4)[-2] if op.has(4) else 0):
            raise NoPathError("its mask may be shorter than its keys")


CHANGES: dict[tuple[str, int], VersionChange] = {
    **{(op, 22): VersionChange(_pool, _pool) for op in ("AveragePool", "MaxPool")},
    ("Attention", 24): VersionChange(down=_attention_down),
    ("BatchNormalization", 14): VersionChange(without_extra_outputs, without_extra_outputs),
    ("Dropout", 10): VersionChange(without_extra_outputs),
    ("Dropout", 12): VersionChange(_dropout_up, _dropout_down),
    ("GridSample", 20): VersionChange(
        functools.partial(_grid_sample, _GRID_MODES),
        functools.partial(_grid_sample, {new: old for old, new in _GRID_MODES.items()}),
    ),
    ("GroupNormalization", 21): VersionChange(_group_norm_up),
    ("MeanVarianceNormalization", 13): VersionChange(_with_axes),
    ("MeanVarianceNormalization", 29): VersionChange(down=_with_axes),
    ("Resize", 11): VersionChange(_resize_11_up),
    ("Resize", 13): VersionChange(_resize_13_up, _resize_13_down),
    ("Resize", 19): VersionChange(down=never("coordinate_transformation_mode", "half_pixel_symmetric")),
    ("RoiAlign", 16): only("coordinate_transformation_mode", "output_half_pixel", "half_pixel"),
    ("Upsample", 9): VersionChange(_upsample_up),
    ("Upsample", 10): VersionChange(functools.partial(renamed, "Resize")),
}
