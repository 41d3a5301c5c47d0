"""Folding a scale and a shift for each channel into the weight and the bias of the layer before them.

    Conv(x, w, b) * scale + shift      →      Conv(x, w * scale, b * scale + shift)

A BatchNormalization is such a pair. In a function's body, each call gets its own folded weight and bias.
"""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from onnxpass.graph.constants import constant_value
from onnxpass.graph.ir_private import uses_of
from onnxpass.graph.values import has_one_consumer
from onnxpass.ops.evaluation.evaluate import deferred
from onnxpass.ops.shapes.facts import known, require
from onnxpass.rewrite.full_rewriter import FullRewriter
from onnxpass.rewrite.peers import in_one_layer
from onnxpass.tensors.files import SparseTensor
from onnxpass.tensors.layouts import reshaped
from onnxpass.tensors.recipes import Tensor, elementwise

CONVOLUTIONS = ("Conv", "ConvTranspose")
_FLOATS = (ir.DataType.FLOAT, ir.DataType.DOUBLE, ir.DataType.FLOAT16, ir.DataType.BFLOAT16)
# A larger scale, or a smaller one but 0, could take a weight out of float32's range.
_LARGEST_SCALE = 2.0**40


class Affine(NamedTuple):
    """The scale and shift that one call applies to a layer's result: float64, scalar or per channel."""

    scale: np.ndarray
    shift: np.ndarray


class _ChannelLayout(NamedTuple):
    """A view of the weight, and the shape in which one scale per output channel broadcasts against it."""

    weight: tuple[int, ...]
    scale: tuple[int, ...]


def fold_batch_norm(rewriter: FullRewriter, node: ir.Node) -> bool:
    """Fold a BatchNormalization into the convolution or Gemm before it."""
    layer = known(rewriter.made_by(node.inputs[0], *CONVOLUTIONS, "Gemm"))
    require(len(node.outputs) == 1 and not any(rewriter.settings(node, "training_mode")))
    require(all(rewriter.settings(node, "spatial", 1)) and has_one_consumer(layer.outputs[0]))
    columns = [_as_float64(rewriter, known(value)) for value in node.inputs[1:]]
    affines = []
    for gain, offset, mean, variance, epsilon in zip(
        *columns, rewriter.settings(node, "epsilon", 1e-5), strict=True
    ):
        require(gain.ndim == 1 and gain.shape == offset.shape == mean.shape == variance.shape)
        with np.errstate(all="ignore"):
            scale = gain / np.sqrt(variance + epsilon)
            affines.append(Affine(scale, offset - mean * scale))
    return _fold(rewriter, layer, node, affines)


def fold_arithmetic(rewriter: FullRewriter, node: ir.Node) -> bool:
    """Fold a Mul, Div, Add or Sub with a constant for each channel into the convolution before it."""
    position = int(node.op_type in ("Add", "Mul") and not rewriter.made_by(node.inputs[0], *CONVOLUTIONS))
    if (layer := rewriter.made_by(node.inputs[position], *CONVOLUTIONS)) is None:
        return False
    other = known(node.inputs[1 - position])
    require(has_one_consumer(layer.outputs[0]) and in_one_layer(layer, node))
    rank = len(rewriter.operation(layer).shape(1))
    require(all(_is_per_channel(tensor.shape.numpy(), rank) for tensor in rewriter.constants(other)))
    one, zero = np.ones(1), np.zeros(1)
    affines = []
    for numbers in map(np.ravel, _as_float64(rewriter, other)):
        with np.errstate(all="ignore"):
            forms = {
                "Add": (one, numbers),
                "Sub": (one, -numbers),
                "Mul": (numbers, zero),
                "Div": (1 / numbers, zero),
            }
        affines.append(Affine(*forms[node.op_type]))
    return _fold(rewriter, layer, node, affines)


def _is_per_channel(shape: Sequence[int], rank: int) -> bool:
    """Whether a constant of this shape, broadcast to this rank, varies only along the channel axis."""
    aligned = [*[1] * (rank - len(shape)), *shape]
    return len(shape) <= rank and all(size == 1 for axis, size in enumerate(aligned) if axis != 1)


def _as_float64(rewriter: FullRewriter, value: ir.Value) -> list[np.ndarray]:
    """Return the value's constant in each call, as float64."""
    return [tensor.numpy().astype(np.float64) for tensor in rewriter.constants(value)]


def _fold(rewriter: FullRewriter, layer: ir.Node, node: ir.Node, affines: Sequence[Affine]) -> bool:
    """Replace `node`, which applies the affines to the layer's result, by a layer with other weights."""
    weight = known(layer.inputs[1])
    require(layer.graph is node.graph and rewriter.can_pass_in())
    weights = rewriter.constants(weight)
    require(all(each.dtype in _FLOATS and not isinstance(each, SparseTensor) for each in weights))
    layouts = _layouts(rewriter, layer, weights)
    biases = list(map(_new_bias, _biases(rewriter, layer), affines, layouts, weights))
    stem = rewriter.weight_name(weight).removesuffix("_fused")
    if any((affine.scale != 1).any() for affine in affines):
        weight = rewriter.constant_per_call(_new_weights(rewriter, weight, affines, layouts), f"{stem}_fused")
    inputs = [layer.inputs[0], weight]
    if layer.op_type == "Gemm" or any(bias.numpy().any() for bias in biases):  # An old Gemm needs one.
        inputs.append(rewriter.constant_per_call(biases, _bias_name(stem)))
    fused = rewriter.before(node, layer).node(
        layer.op_type,
        *inputs,
        outputs=[f"{node.outputs[0].name}_fused"],
        **{**layer.attributes, "beta": None},
    )
    return rewriter.replace(node, fused.outputs)


def _bias_name(weight: str) -> str:
    return f"{weight.removesuffix('_fused').removesuffix('weight')}bias_fused"


def _layouts(rewriter: FullRewriter, layer: ir.Node, weights: Sequence[Tensor]) -> list[_ChannelLayout]:
    """Return, for each call, where the weight has its output channels."""

    def layout(weight: Tensor, groups: int, is_transposed: int) -> _ChannelLayout:
        require(len(weight.shape) >= 2 and groups > 0)
        first, second, *kernel = shape = tuple(weight.shape.numpy())
        if layer.op_type == "ConvTranspose":
            require(first % groups == 0)
            return _ChannelLayout(
                (groups, first // groups, second, math.prod(kernel)), (groups, 1, second, 1)
            )
        if layer.op_type == "Gemm" and not is_transposed:
            return _ChannelLayout(shape, (1, second))
        return _ChannelLayout((first, math.prod(shape[1:])), (first, 1))

    return list(
        map(layout, weights, rewriter.settings(layer, "group", 1), rewriter.settings(layer, "transB"))
    )


def _biases(rewriter: FullRewriter, layer: ir.Node) -> list[np.ndarray]:
    """Return the layer's bias in each call, times a Gemm's `beta`. A missing one is zero."""
    if len(layer.inputs) < 3 or layer.inputs[2] is None:
        return [np.zeros(1)] * rewriter.count_calls()
    betas = rewriter.settings(layer, "beta", 1.0)
    return [bias * beta for bias, beta in zip(_as_float64(rewriter, layer.inputs[2]), betas, strict=True)]


def _new_bias(bias: np.ndarray, affine: Affine, layout: _ChannelLayout, weight: Tensor) -> Tensor:
    """Return one call's folded bias. The rule declines if that would change more than rounding."""
    channels = math.prod(layout.scale)
    require(all(array.shape[-1:] in ((), (1,), (channels,)) for array in (bias, *affine)))
    # So large a shift rounds the result to whole numbers, which a model may do on purpose and then undo.
    require((abs(affine.shift) * float(weight.dtype.eps) < 1).all())
    with np.errstate(all="ignore"):
        array = (bias * affine.scale + affine.shift + np.zeros(channels)).astype(weight.dtype.numpy())
    require(np.isfinite(array).all())
    return ir.Tensor(array, weight.dtype, name=weight.name and _bias_name(weight.name))


def _new_weights(
    rewriter: FullRewriter, value: ir.Value, affines: Sequence[Affine], layouts: Sequence[_ChannelLayout]
) -> list[Tensor]:
    """Return the scaled weight of each call. The rule declines if the file would then hold a weight twice."""
    require(has_one_consumer(value) and _is_private_constant(rewriter, value))
    scalings: dict[int, object] = {}
    scaled: dict[int, Tensor] = {}
    weights = rewriter.constants(value)
    for weight, affine, layout in zip(weights, affines, layouts, strict=True):
        key = layout, affine.scale.tobytes()
        require(scalings.setdefault(id(weight), key) == key)
        if id(weight) not in scaled:
            scaled[id(weight)] = _scaled(weight, affine.scale, layout)
    return [scaled[id(weight)] for weight in weights]


def _is_private_constant(rewriter: FullRewriter, value: ir.Value) -> bool:
    """Whether the value is a constant, or a function input whose arguments are constants used only there."""
    if value.producer() is not None or not value.is_graph_input():
        return constant_value(value) is not None
    function = known(rewriter.function)
    place = function.identifier(), function.inputs.index(value) if value.graph is function.graph else None

    def is_private(argument: ir.Value) -> bool:
        is_only_passed = all((call.op_identifier(), at) == place for call, at in uses_of(argument))
        return is_only_passed and not argument.is_graph_output() and _is_private_constant(rewriter, argument)

    return all(rewriter.at_each_argument(value, functools.cache(is_private)))


def _scaled(weight: Tensor, scale: np.ndarray, layout: _ChannelLayout) -> Tensor:
    """Return the weight times a scale for each channel, as a lazy tensor."""
    sizes = abs(scale[scale != 0])
    require(((sizes < _LARGEST_SCALE) & (sizes > 1 / _LARGEST_SCALE)).all())
    wide: type = np.float64 if weight.dtype == ir.DataType.DOUBLE else np.float32
    scales: np.ndarray = np.broadcast_to(scale, math.prod(layout.scale)).astype(wide).reshape(layout.scale)
    grouped = reshaped(weight, layout.weight)
    product = elementwise(np.multiply, weight.dtype, grouped, ir.Tensor(scales))
    if weight.dtype.itemsize < 4:
        require(_survives_rounding(grouped.numpy().astype(wide) * scales, product, layout))
    result = deferred(reshaped(product, weight.shape.numpy()))
    result.name = weight.name and f"{weight.name.removesuffix('_fused')}_fused"
    return result


def _survives_rounding(exact: np.ndarray, rounded: Tensor, layout: _ChannelLayout) -> bool:
    """Whether no channel's scaled weights overflow or vanish when they are rounded to half precision."""
    axes = tuple(axis for axis, size in enumerate(layout.scale) if size == 1)
    with np.errstate(all="ignore"):
        error = abs(rounded.numpy().astype(exact.dtype) - exact).max(axes, initial=0)
    return bool((error <= float(rounded.dtype.eps) * abs(exact).max(axes, initial=0)).all())
