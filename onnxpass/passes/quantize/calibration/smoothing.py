"""Evening out an activation's channels, so that one scale suits them all (SmoothQuant, equalization).

Each channel is multiplied by a factor, and the weights that read it are divided by that. Before a matrix
product, a Mul does it. Between convolutions it costs nothing, since those before take the factors over:

    Conv ─ Relu ─ Add ─ Relu ─ Conv      all values between the convolutions share one set of factors
    Conv ──────────┘
"""

import dataclasses
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import onnx_ir as ir

from onnxpass.passes.quantize.calibration.layers import Activation, Layer
from onnxpass.passes.quantize.calibration.ranges import Extent, step_of
from onnxpass.passes.rounding_safety.op_kinds import SHAPE_OPS
from onnxpass.tensors.recipes import read
from onnxpass.tensors.tiles import Array

# A positive factor on a channel of all their inputs is the same factor on that of their result.
_KEEP_FACTORS = ("Add", "AveragePool", "GlobalAveragePool", "Identity", "LeakyRelu", "MaxPool", "Relu")
# The powers of the activations' peaks and of the weights' peaks that are tried as factors.
_POWERS = ((0.25, 0), (0.5, 0), (0.75, 0), (1, 0), (0.35, 0.35), (0.5, 0.5), (0.65, 0.35), (0.8, 0.2))
# A channel that was quieter than this share of the median may be louder on other data.
_LEAST_SHARE = 0.25
# A Mul has to bring the squared error down to this share to be worth its time.
_WORTH_A_MUL = 0.8
_MOST_ROWS = 4096


@dataclasses.dataclass
class ChannelGroup:
    """Activations whose channels can only be rescaled together, and the layers that read them.

    Attributes:
        is_free: Whether they can be rescaled at all.
        factors: What their channels are multiplied by.
        importance: What a unit of squared error in each channel adds to the consumers' relative errors.
    """

    members: list[Activation]
    consumers: list[Layer]
    is_free: bool
    factors: Array | None = None
    importance: Array | None = None

    @property
    def needs_mul(self) -> bool:
        return self.members[0][1] == -1


def find_groups(layers: Sequence[Layer]) -> list[ChannelGroup]:
    """Return the groups around these layers, all of which quantize their input."""
    by_input = defaultdict(list)
    for layer in layers:
        if not layer.kernel:
            by_input[layer.input].append(layer)
    groups = [
        ChannelGroup([activation], consumers, is_free=not any(layer.is_shared for layer in consumers))
        for activation, consumers in by_input.items()
    ]
    convolutions = {layer.node: layer for layer in layers if layer.kernel}
    seen: set[Activation] = set()
    for layer in convolutions.values():
        if layer.input not in seen:
            groups.append(_between_convolutions(layer.input[0], convolutions))
            seen.update(groups[-1].members)
    return groups


def _between_convolutions(start: ir.Value, convolutions: Mapping[ir.Node, Layer]) -> ChannelGroup:
    """Return all that is connected to a convolution's input by ops that keep factors."""
    values = [start]
    seen = {start}
    producers: list[Layer] = []
    consumers: list[Layer] = []
    is_free = True
    for value in values:
        is_free &= not value.is_graph_output()
        for node, index in _neighbours(value):
            if node is not None and node in convolutions and index <= 0:
                (producers if index else consumers).append(convolutions[node])
            elif node is not None and _keeps_factors(node):
                joined = dict.fromkeys(v for v in (*node.inputs, *node.outputs) if v and v not in seen)
                values += joined
                seen.update(joined)
            else:
                is_free = False
    # An Add may broadcast one channel to many.
    shapes = {(layer.matrix.shape[0], len(layer.kernel)) for layer in producers}
    is_free &= len(shapes) == 1 and not any(layer.is_shared for layer in (*producers, *consumers))
    return ChannelGroup([(value, 1) for value in values], consumers, is_free)


def _neighbours(value: ir.Value) -> Iterator[tuple[ir.Node | None, int]]:
    """Yield the value's producer with -1, and each op that reads its elements with the operand's index."""
    yield value.producer(), -1
    yield from ((node, index) for node, index in value.uses() if node.domain or node.op_type not in SHAPE_OPS)


def _keeps_factors(node: ir.Node) -> bool:
    return not node.domain and node.op_type in _KEEP_FACTORS and len(node.outputs) == 1


def choose_factors(group: ChannelGroup, extents: Mapping[Activation, Extent], dtype: ir.DataType) -> None:
    """Set the group's importance and, if some reduce the error of activations and weights, its factors."""
    consumers = [_Consumer(layer, extents[layer.input]) for layer in group.consumers]
    if len({len(consumer.importance) for consumer in consumers}) > 1:
        return
    group.importance = importance = np.sum([consumer.importance for consumer in consumers], 0)
    if not group.is_free or dtype.is_floating_point():
        return
    quantized = [extents[member] for member in group.members if member in extents]

    def error(factors: Array) -> float:
        steps = (step_of((e.reach * factors).min(), (e.reach * factors).max(), dtype) for e in quantized)
        of_activations = sum(step**2 for step in steps) * (importance / factors**2).sum()
        return float(of_activations + sum(consumer.error(factors) for consumer in consumers))

    peaks = _relative(np.max([np.abs(extent.reach).max(0) for extent in quantized], 0))
    weights = np.sqrt(importance / max(np.median(importance), np.finfo(np.float32).tiny)).clip(1e-3, 1e3)
    best = min((weights**own / peaks**power for power, own in _POWERS), key=error)
    if error(best) < error(np.ones_like(best)) * (_WORTH_A_MUL if group.needs_mul else 1):
        group.factors = best.astype(np.float32)


def _relative(peaks: Array) -> Array:
    """Return the peaks over their median, and none far below it."""
    alive = peaks[peaks > 0]
    return np.maximum(peaks / np.median(alive), _LEAST_SHARE) if alive.size else np.ones_like(peaks)


class _Consumer:
    """A layer's weights by input channel, enough to estimate errors relative to the layer's results."""

    def __init__(self, layer: Layer, extent: Extent) -> None:
        count, depth = layer.matrix.shape
        rows = count if layer.groups > 1 else min(count, _MOST_ROWS)
        weights = read(layer.matrix.by_rows, (slice(0, rows), slice(0, depth))).astype(np.float32)
        by_channel = weights.reshape(
            layer.groups, rows // layer.groups, len(extent.squares) // layer.groups, -1
        )
        self._peaks = np.abs(by_channel).max(3)
        squares = np.square(by_channel).sum((1, 3), np.float64).ravel()
        energy = float(squares @ extent.mean_squares) or 1.0
        self.importance = squares / energy
        self._inputs = extent.mean_squares * by_channel.shape[3] / energy

    def error(self, factors: Array) -> float:
        """Return twelve times the relative squared error of rounding the weights that undo the factors."""
        groups = len(self._peaks)
        steps = (self._peaks / factors.astype(np.float32).reshape(groups, 1, -1)).max(2) / 127
        inputs = (self._inputs * factors**2).reshape(groups, -1).sum(1)
        return float(np.square(steps, dtype=np.float64).sum(1) @ inputs)
