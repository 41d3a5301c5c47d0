"""Conversion steps for the ops that move, cut, pad and cast elements."""

import functools

import numpy as np
import onnx_ir as ir

from onnxpass.ops.shapes.dims import Dims, at_least, exact_quotient
from onnxpass.ops.shapes.facts import known
from onnxpass.opsets.schemas import NoPathError
from onnxpass.opsets.steps.change import (
    Edit,
    VersionChange,
    as_operand,
    attribute_to_operand,
    edit,
    never,
    no_path,
    operand,
    renamed,
    setting,
)
from onnxpass.rewrite.full_rewriter import FullRewriter


def _split_up(rewriter: FullRewriter, node: ir.Node) -> None:
    if operand(rewriter, node, 1) is None:
        edit(rewriter, node, node.inputs[0], num_outputs=len(node.outputs))


def _split_down(rewriter: FullRewriter, node: ir.Node) -> None:
    """Give an uneven Split its sizes, since before opset 18 parts without sizes were equal."""
    x, *sizes = node.inputs
    count = len(node.outputs)
    axis = setting(rewriter, node, "axis", 0)
    shape = rewriter.fact(known(x)).shape
    if operand(rewriter, node, 1) is None and (shape is None or exact_quotient(shape[axis], count) is None):
        if shape is not None and isinstance(total := shape[axis], int):
            most = -(-total // count)
            sizes = [rewriter.constant([*[most] * (count - 1), total - most * (count - 1)])]
        else:
            length = rewriter.op("Gather", rewriter.op("Shape", x), rewriter.constant([axis]))
            others = rewriter.constant([count - 1])
            part = rewriter.op("Div", rewriter.op("Add", length, others), rewriter.constant([count]))
            last = rewriter.op("Sub", length, rewriter.op("Mul", part, others))
            sizes = [rewriter.op("Concat", *[part] * (count - 1), last, axis=0)]
    edit(rewriter, node, x, *sizes, num_outputs=None)


def _reshape_down(rewriter: FullRewriter, node: ir.Node) -> str | None:
    """Remove `allowzero`. Before opset 14, a zero in the new shape always copied the operand's size."""
    op = rewriter.op
    x, sizes = map(known, node.inputs)
    target = rewriter.fact(sizes).items
    if not any(rewriter.settings(node, "allowzero")) or _copies_only_zeros(rewriter.fact(x).shape, target):
        edit(rewriter, node, x, sizes, allowzero=None)
        return None
    setting(rewriter, node, "allowzero")  # It must be set in every call.
    inferred = [size if isinstance(size, int) and size > 0 else -1 for size in target or ()]
    if inferred.count(-1) == 1:
        edit(rewriter, node, x, rewriter.constant(inferred), allowzero=None)
        return None
    # Broadcasting gives the flat operand a size of 0 wherever the target has one, and otherwise no change.
    ones_and_zeros = op("Cast", op("Cast", sizes, to=ir.DataType.BOOL), to=ir.DataType.INT64)
    edit(
        rewriter,
        node,
        op("Expand", op("Reshape", x, rewriter.constant([-1])), ones_and_zeros),
        sizes,
        allowzero=None,
    )
    return "copy their operand, to stay right on empty axes (--set-dims before --opset avoids that)"


def _copies_only_zeros(source: Dims | None, target: Dims | None) -> bool:
    """Whether each entry of the target that may be 0 is the operand's size there. Beside a -1, none may."""
    if target is None:
        return False
    unsure = (axis for axis, size in enumerate(target) if not at_least(size, 1))
    return -1 in target or all((source or ())[axis : axis + 1] == (target[axis],) for axis in unsure)


def _one_scale_down(rewriter: FullRewriter, node: ir.Node) -> None:
    """Refuse scales per channel, since before opset 13 one scale served the whole tensor."""
    if rewriter.fact(known(node.inputs[1])).shape not in ((), (1,)):
        raise NoPathError("it may have a scale for each channel")
    edit(rewriter, node, *node.inputs, axis=None)


def _shape_down(rewriter: FullRewriter, node: ir.Node) -> None:
    """Replace `start` and `end` by a Slice."""
    if node.attributes:
        bounds = (
            rewriter.constant_per_call([ir.tensor([n]) for n in rewriter.settings(node, name, default)], name)
            for name, default in (("start", 0), ("end", 2**63 - 1))
        )
        rewriter.change(node, "Slice", [rewriter.op("Shape", node.inputs[0]), *bounds], {})


def _constant_down(rewriter: FullRewriter, node: ir.Node) -> None:
    if not {"value", "sparse_value"} & node.attributes.keys():
        tensors = rewriter.constants(node.outputs[0])
        rewriter.change(node, "Constant", [], {"value": rewriter.attribute_per_call(tensors, "value")})


def _pad_up(rewriter: FullRewriter, node: ir.Node) -> None:
    fill = as_operand(rewriter, node, "value", known(rewriter.fact(known(node.inputs[0])).dtype).numpy())
    edit(rewriter, node, node.inputs[0], as_operand(rewriter, node, "pads"), fill, pads=None, value=None)


def _pad_down(rewriter: FullRewriter, node: ir.Node) -> None:
    """Replace the operand `axes` by pads for every axis."""
    if operand(rewriter, node, 3) is not None:
        op = rewriter.operation(node)
        pads = np.zeros((2, len(op.shape())), np.int64)
        pads[:, list(known(op.ints(3, "axes")))] = np.reshape(known(op.ints(1, "pads")), (2, -1))
        edit(rewriter, node, node.inputs[0], rewriter.constant(pads.ravel()), node.inputs[2])


def _slice_up(rewriter: FullRewriter, node: ir.Node) -> None:
    bounds = [as_operand(rewriter, node, name) for name in ("starts", "ends", "axes")]
    rewriter.change(node, "Slice", [node.inputs[0], *filter(None, bounds)], {})


def _scatter_nd_down(rewriter: FullRewriter, node: ir.Node) -> None:
    if not at_least(known(rewriter.fact(known(node.inputs[1])).shape)[-1], 1):
        raise NoPathError("its indices may be empty tuples")


def _for_narrow_floats(name: str, *types: str) -> Edit:
    """Return a step that drops an attribute which matters only to dtypes of these prefixes."""

    def down(rewriter: FullRewriter, node: ir.Node) -> None:
        if not known(rewriter.fact(node.outputs[0]).dtype).name.startswith(types):
            edit(rewriter, node, *node.inputs, **{name: None})

    return down


CHANGES: dict[tuple[str, int], VersionChange] = {
    **{(op, 13): attribute_to_operand("axes") for op in ("Squeeze", "Unsqueeze")},
    **{
        (op, 18): VersionChange(down=never("reduction", "max", "min"))
        for op in ("ScatterElements", "ScatterND")
    },
    **{(op, 19): VersionChange(down=_for_narrow_floats("saturate", "FLOAT8")) for op in ("Cast", "CastLike")},
    **{
        (op, 24): VersionChange(down=_for_narrow_floats("round_mode", "FLOAT8E8"))
        for op in ("Cast", "CastLike")
    },
    **{(op, 13): VersionChange(down=_one_scale_down) for op in ("DequantizeLinear", "QuantizeLinear")},
    ("Constant", 12): VersionChange(down=_constant_down),
    ("Pad", 11): VersionChange(_pad_up),
    ("Pad", 18): VersionChange(down=_pad_down),
    ("Pad", 19): VersionChange(down=never("mode", "wrap")),
    ("Reshape", 14): VersionChange(down=_reshape_down),
    ("Scan", 9): VersionChange(no_path),
    ("Scatter", 11): VersionChange(functools.partial(renamed, "ScatterElements")),
    ("ScatterND", 29): VersionChange(down=_scatter_nd_down),
    ("Shape", 15): VersionChange(down=_shape_down),
    ("Slice", 10): VersionChange(_slice_up),
    ("Split", 13): attribute_to_operand("split"),
    ("Split", 18): VersionChange(_split_up, _split_down),
}
