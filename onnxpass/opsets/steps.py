"""The versions at which an op's form or meaning changed, each with its step up and its step down.

    opset 12:  y = Squeeze<axes = [1]>(x)      ⇄      opset 13:  y = Squeeze(x, [1])

Any other reviewed version only added types, or attributes and operands that default to the old behaviour.
A step edits the node in place. The nodes that it adds are written for opset 13, and take their own steps.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from onnxpass.analysis.shapes.dims import as_ints, at_least, exact_quotient
from onnxpass.analysis.shapes.facts import UnknownError, known
from onnxpass.opsets.schemas import NoPathError
from onnxpass.rewrite.rewriter import Rewriter

# A step returns a caveat if it is exact for all but empty tensors.
Edit = Callable[[Rewriter, ir.Node], str | None]

_ON_EMPTY_AXES = "may fail or differ if an axis is empty"


def _nothing(rewriter: Rewriter, node: ir.Node) -> None:
    pass


def _no_path(rewriter: Rewriter, node: ir.Node) -> None:
    raise NoPathError("its meaning changed")


class Change(NamedTuple):
    up: Edit = _nothing
    down: Edit = _nothing


def operand(node: ir.Node, index: int) -> ir.Value | None:
    return node.inputs[index] if index < len(node.inputs) else None


def setting(rewriter: Rewriter, node: ir.Node, name: str, default: Any = None) -> Any:
    """An attribute's value, which must be the same in all calls of the node's function."""
    first, *others = rewriter.settings(node, name, default)
    if any(other != first for other in others):
        raise NoPathError(f"its {name} differs from call to call")
    return first


def _edit(rewriter: Rewriter, node: ir.Node, *inputs: ir.Value | None, **attributes: object) -> None:
    """Set all the operands, and some attributes. None omits either."""
    given = list(inputs)
    while given and given[-1] is None:
        given.pop()
    rewriter.change(node, node.op_type, given, {**node.attributes, **attributes})


def _as_operand(rewriter: Rewriter, node: ir.Node, name: str, dtype: Any = np.int64) -> ir.Value | None:
    values = rewriter.settings(node, name)
    if all(value is None for value in values):
        return None
    if None in values:
        raise NoPathError(f"only some calls set its {name}")
    return rewriter.constant_per_call([ir.Tensor(np.array(value, dtype)) for value in values], name)


def _as_attribute(rewriter: Rewriter, value: ir.Value | None, name: str) -> object:
    """A constant operand as an attribute's value. An empty list is the same as none."""
    if value is None:
        return None
    if (items := as_ints(rewriter.fact(value).items)) is not None:
        return (list(items) if rewriter.fact(value).shape else items[0]) if items else None
    try:
        lists = [tensor.numpy().tolist() for tensor in rewriter.constants(value)]
    except UnknownError:
        raise NoPathError(f"its {name} is computed at run time") from None
    if [] in lists:
        raise NoPathError(f"only some calls set its {name}")
    return rewriter.attribute_per_call(lists, name)


def _moved(name: str) -> Change:
    """A list of integers that was an attribute, and became the second operand."""

    def up(rewriter: Rewriter, node: ir.Node) -> None:
        _edit(rewriter, node, node.inputs[0], _as_operand(rewriter, node, name), **{name: None})

    def down(rewriter: Rewriter, node: ir.Node) -> None:
        value = _as_attribute(rewriter, operand(node, 1), name)
        if value is None and operand(node, 1) is not None and node.op_type in ("Squeeze", "Unsqueeze"):
            raise NoPathError("its list of axes is empty")
        _edit(rewriter, node, node.inputs[0], **{name: value})

    return Change(up, down)


def _reduction_down(rewriter: Rewriter, node: ir.Node) -> None:
    axes = _as_attribute(rewriter, operand(node, 1), "axes")
    if axes is None and setting(rewriter, node, "noop_with_empty_axes"):
        if node.op_type.removeprefix("Reduce") not in ("Max", "Mean", "Min", "Prod", "Sum"):
            raise NoPathError("it reduces no axis")
        rewriter.change(node, "Identity", node.inputs[:1], {})
    else:
        _edit(rewriter, node, node.inputs[0], axes=axes, noop_with_empty_axes=None)


def _rank_unless_last(rewriter: Rewriter, node: ir.Node, default: int) -> int | None:
    """None if the op's axis is the last in every call, where Softmax means the same in all opsets."""
    axes, x = rewriter.settings(node, "axis", default), known(node.inputs[0])
    # What a body declares may be true of only one of its calls.
    shape = rewriter.fact(x).shape or (None if rewriter.function else x.shape)
    if all(axis == -1 or (shape is not None and axis == len(shape) - 1) for axis in axes):
        _edit(rewriter, node, *node.inputs, axis=-1)
        return None
    return len(shape or ())


def _softmax_up(rewriter: Rewriter, node: ir.Node) -> str | None:
    """It used to work on all the axes from `axis` on."""
    if _rank_unless_last(rewriter, node, 1) is None:
        return None
    (x,), shape = node.inputs, rewriter.fact(node.outputs[0]).shape
    rows = rewriter.op("Flatten", x, axis=node.attributes.get("axis"))
    rewriter.change(node, "Reshape", [rewriter.op(node.op_type, rows, axis=-1), rewriter.op("Shape", x)], {})
    return None if shape and all(at_least(size, 1) for size in shape[1:]) else _ON_EMPTY_AXES


def _softmax_down(rewriter: Rewriter, node: ir.Node) -> None:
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


def _split_up(rewriter: Rewriter, node: ir.Node) -> None:
    if operand(node, 1) is None:
        _edit(rewriter, node, node.inputs[0], num_outputs=len(node.outputs))


def _split_down(rewriter: Rewriter, node: ir.Node) -> None:
    """The last part could not be shorter than the others."""
    (x, *sizes), count, axis = node.inputs, len(node.outputs), setting(rewriter, node, "axis", 0)
    shape = rewriter.fact(known(x)).shape
    if operand(node, 1) is None and (shape is None or exact_quotient(shape[axis], count) is None):
        if shape is not None and isinstance(total := shape[axis], int):
            most = -(-total // count)
            sizes = [rewriter.constant([*[most] * (count - 1), total - most * (count - 1)])]
        else:
            length = rewriter.op("Gather", rewriter.op("Shape", x), rewriter.constant([axis]))
            others = rewriter.constant([count - 1])
            part = rewriter.op("Div", rewriter.op("Add", length, others), rewriter.constant([count]))
            last = rewriter.op("Sub", length, rewriter.op("Mul", part, others))
            sizes = [rewriter.op("Concat", *[part] * (count - 1), last, axis=0)]
    _edit(rewriter, node, x, *sizes, num_outputs=None)


def _reshape_down(rewriter: Rewriter, node: ir.Node) -> str | None:
    """A zero in the target always copied the operand's size."""
    is_literal = any(rewriter.settings(node, "allowzero"))
    source, target = rewriter.fact(known(node.inputs[0])).shape, rewriter.fact(known(node.inputs[1])).items
    may_be_zero = [axis for axis, size in enumerate(target or ()) if size != -1 and not at_least(size, 1)]
    differing = [axis for axis in may_be_zero if (source or ())[axis : axis + 1] != (known(target)[axis],)]
    if is_literal and any(known(target)[axis] == 0 for axis in differing):
        raise NoPathError("its target has a size of 0")
    _edit(rewriter, node, *node.inputs, allowzero=None)
    return _ON_EMPTY_AXES if is_literal and (target is None or differing) else None


def _shape_down(rewriter: Rewriter, node: ir.Node) -> None:
    if node.attributes:
        bounds = (
            rewriter.constant_per_call([ir.tensor([n]) for n in rewriter.settings(node, name, default)], name)
            for name, default in (("start", 0), ("end", 2**63 - 1))
        )
        rewriter.change(node, "Slice", [rewriter.op("Shape", node.inputs[0]), *bounds], {})


def _constant_down(rewriter: Rewriter, node: ir.Node) -> None:
    if not {"value", "sparse_value"} & node.attributes.keys():
        tensors = rewriter.constants(node.outputs[0])
        rewriter.change(node, "Constant", [], {"value": rewriter.attribute_per_call(tensors, "value")})


def _dropout_up(rewriter: Rewriter, node: ir.Node) -> None:
    _edit(rewriter, node, node.inputs[0], _as_operand(rewriter, node, "ratio", np.float32), ratio=None)


def _dropout_down(rewriter: Rewriter, node: ir.Node) -> None:
    if _as_attribute(rewriter, operand(node, 2), "training_mode"):
        raise NoPathError("it is in training mode")
    _without_extra_outputs(rewriter, node)
    _edit(rewriter, node, node.inputs[0], seed=None)


def _without_extra_outputs(rewriter: Rewriter, node: ir.Node) -> None:
    if any(value.name for value in node.outputs[1:]):
        raise NoPathError("it has the outputs of training")


def _clip_up(rewriter: Rewriter, node: ir.Node) -> None:
    dtype = known(rewriter.fact(known(node.inputs[0])).dtype).numpy()
    with np.errstate(over="ignore"):
        bounds = [_as_operand(rewriter, node, name, dtype) for name in ("min", "max")]
    _edit(rewriter, node, node.inputs[0], *bounds, min=None, max=None)


def _pad_up(rewriter: Rewriter, node: ir.Node) -> None:
    fill = _as_operand(rewriter, node, "value", known(rewriter.fact(known(node.inputs[0])).dtype).numpy())
    _edit(rewriter, node, node.inputs[0], _as_operand(rewriter, node, "pads"), fill, pads=None, value=None)


def _pad_down(rewriter: Rewriter, node: ir.Node) -> None:
    if operand(node, 3) is not None:
        op = rewriter.operation(node)
        pads = np.zeros((2, len(op.shape())), np.int64)
        pads[:, list(known(op.ints(3, "axes")))] = np.reshape(known(op.ints(1, "pads")), (2, -1))
        _edit(rewriter, node, node.inputs[0], rewriter.constant(pads.ravel()), node.inputs[2])


def _slice_up(rewriter: Rewriter, node: ir.Node) -> None:
    bounds = [_as_operand(rewriter, node, name) for name in ("starts", "ends", "axes")]
    rewriter.change(node, "Slice", [node.inputs[0], *filter(None, bounds)], {})


def _top_k_up(rewriter: Rewriter, node: ir.Node) -> None:
    count = rewriter.constant_per_call([ir.tensor([k]) for k in rewriter.settings(node, "k")], "k")
    _edit(rewriter, node, node.inputs[0], count, k=None)


def _upsample_up(rewriter: Rewriter, node: ir.Node) -> None:
    _edit(rewriter, node, node.inputs[0], _as_operand(rewriter, node, "scales", np.float32), scales=None)


def _renamed(op_type: str, rewriter: Rewriter, node: ir.Node) -> None:
    rewriter.change(node, op_type, node.inputs)


def _resize_11_up(rewriter: Rewriter, node: ir.Node) -> None:
    x, scales = node.inputs
    is_nearest = setting(rewriter, node, "mode", "nearest") == "nearest"
    if is_nearest and any((tensor.numpy() < 1).any() for tensor in rewriter.constants(known(scales))):
        raise NoPathError("runtimes disagree on how it shrank")
    modes = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    _edit(rewriter, node, x, rewriter.constant(np.zeros(0, np.float32)), scales, **modes)


def _resize_13_up(rewriter: Rewriter, node: ir.Node) -> None:
    _never("coordinate_transformation_mode", "tf_half_pixel_for_nn")(rewriter, node)
    if operand(node, 3) is not None:  # The scales had to be empty then.
        _edit(rewriter, node, *node.inputs[:2], None, node.inputs[3])


def _resize_13_down(rewriter: Rewriter, node: ir.Node) -> None:
    roi, scales = (operand(node, index) or rewriter.constant(np.zeros(0, np.float32)) for index in (1, 2))
    _edit(rewriter, node, node.inputs[0], roi, scales, operand(node, 3))


def _never(name: str, *values: object) -> Edit:
    """For values of an attribute that the other version does not have."""

    def check(rewriter: Rewriter, node: ir.Node) -> None:
        for value in rewriter.settings(node, name):
            if value in values:
                raise NoPathError(f"its {name} is {value}")

    return check


def _only(name: str, value: object, default: object) -> Change:
    """For an attribute that arrived with another default than what the op did before."""

    def up(rewriter: Rewriter, node: ir.Node) -> None:
        _edit(rewriter, node, *node.inputs, **{name: value})

    def down(rewriter: Rewriter, node: ir.Node) -> None:
        if (given := setting(rewriter, node, name, default)) != value:
            raise NoPathError(f"its {name} is {given}")
        _edit(rewriter, node, *node.inputs, **{name: None})

    return Change(up, down)


def _hamming_up(rewriter: Rewriter, node: ir.Node) -> None:
    _edit(rewriter, node, *node.inputs, alpha=25 / 46, beta=21 / 46)


def _for_narrow_floats(name: str, *types: str) -> Edit:
    """For an attribute that only matters to types which the older version does not have."""

    def down(rewriter: Rewriter, node: ir.Node) -> None:
        if not known(rewriter.fact(node.outputs[0]).dtype).name.startswith(types):
            _edit(rewriter, node, *node.inputs, **{name: None})

    return down


def _grid_sample(names: dict[str, str], rewriter: Rewriter, node: ir.Node) -> None:
    if len(rewriter.fact(known(node.inputs[0])).shape or range(4)) != 4:
        raise NoPathError("it samples a volume")
    if "mode" in node.attributes:
        modes = [names.get(mode, mode) for mode in rewriter.settings(node, "mode", next(iter(names)))]
        _edit(rewriter, node, *node.inputs, mode=rewriter.attribute_per_call(modes, "mode"))


def _dft_up(rewriter: Rewriter, node: ir.Node) -> None:
    axis = rewriter.constant_per_call([ir.tensor(n) for n in rewriter.settings(node, "axis", 1)], "axis")
    _edit(rewriter, node, node.inputs[0], operand(node, 1), axis, axis=None)


def _dft_down(rewriter: Rewriter, node: ir.Node) -> None:
    axis = -2 if operand(node, 2) is None else _as_attribute(rewriter, node.inputs[2], "axis")
    _edit(rewriter, node, node.inputs[0], operand(node, 1), axis=axis)


def _group_norm_up(rewriter: Rewriter, node: ir.Node) -> None:
    """The scale and the bias were one for each group, and are now one for each channel."""
    x, *statistics = node.inputs
    channels = rewriter.op("Gather", rewriter.op("Shape", x), rewriter.constant([1]))
    size = rewriter.op("Div", channels, rewriter.constant([setting(rewriter, node, "num_groups")]))
    across = rewriter.op("Concat", rewriter.constant([1]), size, axis=0)
    columns = (rewriter.op("Unsqueeze", value, rewriter.constant([1])) for value in statistics)
    repeated = (rewriter.op("Expand", column, across) for column in columns)
    _edit(rewriter, node, x, *(rewriter.op("Reshape", rows, rewriter.constant([-1])) for rows in repeated))


def _pool(rewriter: Rewriter, node: ir.Node) -> None:
    """With `ceil_mode`, a last window that starts in the padding is now dropped."""
    if not any(rewriter.settings(node, "ceil_mode")):
        return
    kernel = setting(rewriter, node, "kernel_shape")
    count, sizes = len(kernel), (rewriter.fact(known(node.inputs[0])).shape or [None] * len(kernel))
    strides, dilations = (setting(rewriter, node, name, [1] * count) for name in ("strides", "dilations"))
    pads = setting(rewriter, node, "pads", [0] * 2 * count)
    for axis, size in enumerate(sizes[-count:]):
        span, stride = (kernel[axis] - 1) * dilations[axis] + 1, strides[axis]
        if isinstance(size, int):
            last_start = -(-(size + pads[axis] + pads[count + axis] - span) // stride) * stride
            is_inside = last_start < size + pads[axis]
        else:
            is_inside = pads[count + axis] + stride <= span
        if not is_inside:
            raise NoPathError("its last window may start in the padding")


def _extreme_down(comparison: str, rewriter: Rewriter, node: ir.Node) -> None:
    """It took only floats."""
    if not known(rewriter.fact(node.outputs[0]).dtype).is_floating_point():
        best, *others = node.inputs
        for other in others:
            best = rewriter.op("Where", rewriter.op(comparison, best, other), best, other)
        rewriter.change(node, "Identity", [best], {})


def _mod_down(rewriter: Rewriter, node: ir.Node) -> None:
    if known(rewriter.fact(node.outputs[0]).dtype).is_floating_point() and not setting(
        rewriter, node, "fmod"
    ):
        raise NoPathError("it takes the sign of a float divisor")


def _gemm_down(rewriter: Rewriter, node: ir.Node) -> None:
    if len(known(rewriter.fact(known(node.inputs[0])).shape)) != 2:
        raise NoPathError("its first operand is no matrix")


def _scatter_nd_down(rewriter: Rewriter, node: ir.Node) -> None:
    if not at_least(known(rewriter.fact(known(node.inputs[1])).shape)[-1], 1):
        raise NoPathError("its indices may be empty tuples")


def _attention_down(rewriter: Rewriter, node: ir.Node) -> None:
    """A mask may now be shorter than the keys."""
    if operand(node, 3) is not None:
        op = rewriter.operation(node)
        if op.shape(3)[-1] != op.shape(1)[-2] + (op.shape(4)[-2] if op.has(4) else 0):
            raise NoPathError("its mask may be shorter than its keys")


_REDUCTIONS = "L1 L2 LogSum LogSumExp Max Mean Min Prod SumSquare"
_GRID_MODES = {"bilinear": "linear", "bicubic": "cubic"}

# By op and by the opset that made the change. Below opset 11 the steps only lead up.
CHANGES: dict[tuple[str, int], Change] = {
    **{(f"Reduce{kind}", 18): Change(_moved("axes").up, _reduction_down) for kind in _REDUCTIONS.split()},
    **{(op, 13): Change(_softmax_up, _softmax_down) for op in ("Hardmax", "LogSoftmax", "Softmax")},
    **{(op, 13): _moved("axes") for op in ("Squeeze", "Unsqueeze")},
    **{(op, 18): Change(down=_never("reduction", "max", "min")) for op in ("ScatterElements", "ScatterND")},
    **{(op, 19): Change(down=_for_narrow_floats("saturate", "FLOAT8")) for op in ("Cast", "CastLike")},
    **{(op, 24): Change(down=_for_narrow_floats("round_mode", "FLOAT8E8")) for op in ("Cast", "CastLike")},
    **{(op, 22): Change(_pool, _pool) for op in ("AveragePool", "MaxPool")},
    ("Attention", 24): Change(down=_attention_down),
    ("BatchNormalization", 14): Change(_without_extra_outputs, _without_extra_outputs),
    ("Clip", 11): Change(_clip_up),
    ("Constant", 12): Change(down=_constant_down),
    ("DFT", 20): Change(_dft_up, _dft_down),
    ("Dropout", 10): Change(_without_extra_outputs),
    ("Dropout", 12): Change(_dropout_up, _dropout_down),
    ("Gemm", 29): Change(down=_gemm_down),
    ("GridSample", 20): Change(
        functools.partial(_grid_sample, _GRID_MODES),
        functools.partial(_grid_sample, {new: old for old, new in _GRID_MODES.items()}),
    ),
    ("GroupNormalization", 21): Change(_group_norm_up),
    ("HammingWindow", 29): Change(_hamming_up, _no_path),
    ("MeanVarianceNormalization", 29): Change(down=_never("axes", ())),
    ("Max", 12): Change(down=functools.partial(_extreme_down, "Greater")),
    ("Min", 12): Change(down=functools.partial(_extreme_down, "Less")),
    ("Mod", 28): Change(down=_mod_down),
    ("Pad", 11): Change(_pad_up),
    ("Pad", 18): Change(down=_pad_down),
    ("Pad", 19): Change(down=_never("mode", "wrap")),
    ("ReduceSum", 13): Change(_moved("axes").up, _reduction_down),
    ("Reshape", 14): Change(down=_reshape_down),
    ("Resize", 11): Change(_resize_11_up),
    ("Resize", 13): Change(_resize_13_up, _resize_13_down),
    ("Resize", 19): Change(down=_never("coordinate_transformation_mode", "half_pixel_symmetric")),
    ("RoiAlign", 16): _only("coordinate_transformation_mode", "output_half_pixel", "half_pixel"),
    ("Scan", 9): Change(_no_path),
    ("Scatter", 11): Change(functools.partial(_renamed, "ScatterElements")),
    ("ScatterND", 29): Change(down=_scatter_nd_down),
    ("Shape", 15): Change(down=_shape_down),
    ("Slice", 10): Change(_slice_up),
    ("Split", 13): _moved("split"),
    ("Split", 18): Change(_split_up, _split_down),
    ("TopK", 10): Change(_top_k_up),
    ("Upsample", 9): Change(_upsample_up),
    ("Upsample", 10): Change(functools.partial(_renamed, "Resize")),
}
