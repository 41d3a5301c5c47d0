"""The runs over the calibration samples, which turn them into codes, scales and biases.

If activations are quantized, a first run finds each channel's extent, by which they are smoothed. The second
gathers histograms and moments. It rounds each matrix after its last layer, and then drops the moments.
"""

import dataclasses
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from onnxpass.errors import InputError
from onnxpass.measure.calibrate.calibrating import Calibrating
from onnxpass.measure.run.pieces import Arrays
from onnxpass.measure.run.spilling import Spill
from onnxpass.ops.shapes.facts import known
from onnxpass.passes.quantize.calibration.layers import Activation, FlatCopy, Layer
from onnxpass.passes.quantize.calibration.ranges import Extent, Histogram, Quantizer
from onnxpass.passes.quantize.calibration.rounding import Inputs, Rescaling, Rounding, round_matrix
from onnxpass.passes.quantize.calibration.smoothing import choose_factors, find_groups
from onnxpass.passes.quantize.forms import SiteRewriter
from onnxpass.passes.quantize.placement import DYNAMIC, Placement
from onnxpass.passes.quantize.sites import Matrix, WeightSite
from onnxpass.tensors.tiles import Array

# The moments of a wider input would take over 2 GiB.
_MOST_COLUMNS = 16384
# A bias in int32 stays below this, which leaves room for the sum of the products.
_LARGEST_BIAS = 2.0**30

# A matrix, and the size of its blocks.
_Stored = tuple[Matrix, int]


class IdleLayers(Exception):
    """These nodes got only zeros, as from an empty state, so the samples give their input no scale."""

    def __init__(self, nodes: set[ir.Node]) -> None:
        self.nodes = nodes


class Bias(NamedTuple):
    """A layer's corrected bias, and the value of one unit of its integer sums, for each output channel."""

    values: Array
    steps: Array


@dataclasses.dataclass
class Measurements:
    """What the rewrite needs to know of the activations. Lists have an entry for each call.

    Attributes:
        operands, results: The quantizers of nodes' operands, and of their first results.
        noise: The mean squared error that each layer adds to each channel of its results.
        compensated: For each matrix that got compensation as a choice, whether it took that.
    """

    operands: dict[tuple[ir.Node, int], list[Quantizer]] = dataclasses.field(default_factory=dict)
    results: dict[ir.Node, list[Quantizer]] = dataclasses.field(default_factory=dict)
    biases: dict[ir.Node, dict[int, Bias]] = dataclasses.field(default_factory=lambda: defaultdict(dict))
    noise: dict[Layer, Array] = dataclasses.field(default_factory=dict)
    compensated: dict[Matrix, bool] = dataclasses.field(default_factory=dict)


class Measurer:
    """Measures a model for these sites and this placement, and hands the rounded matrices to `forms`.

    Args:
        compensates: Otherwise weights are rounded to nearest, which is quicker and enough to rank modules.
    """

    def __init__(
        self,
        flat: FlatCopy,
        sites: Sequence[WeightSite],
        placement: Placement,
        forms: SiteRewriter,
        calibrating: Calibrating,
        *,
        compensates: bool,
    ) -> None:
        self._flat = flat
        self._placement = placement
        self._forms = forms
        self._calibrating = calibrating
        self._compensates = compensates
        self._layers = {layer.node: layer for layer in flat.layers(sites)}
        self._users: dict[_Stored, list[Layer]] = defaultdict(list)
        for layer in self._layers.values():
            self._users[_stored(layer)].append(layer)
        self._unseen = Counter(_stored(layer) for layer in self._layers.values())
        self._found = Measurements()
        self._store = Spill[tuple[int, int]]()
        self._factors: dict[Activation, Array] = {}
        self._histograms: dict[Activation, Histogram] = {}
        self._quantizers: dict[Activation, Quantizer] = {}
        self._inputs: dict[_Stored, Inputs] = {}
        self._means: dict[Layer, Array] = {}

    def run(self) -> Measurements:
        """Run the model on the samples.

        Raises:
            IdleLayers: Some layers' inputs need calibrated scales, and were always zero.
        """
        flat = self._flat
        activated = [layer for layer in self._layers.values() if layer.site.activation]
        places = [*((layer.site.node, 0) for layer in activated), *self._placement.operands]
        operands = {place: self._operand_in_each_call(*place) for place in dict.fromkeys(places)}
        results = {n: [(copy.outputs[0], 1) for copy in flat.copies(n)] for n in self._placement.results}
        quantized = [member for members in (*operands.values(), *results.values()) for member in members]
        if quantized:
            extents = self._extents(quantized)
            idle = {layer.site.node for layer in activated if extents[layer.input].is_zero}
            if idle and self._placement.kind != DYNAMIC:
                raise IdleLayers(idle)
            self._smooth(activated, extents)
        self._round_all()
        self._found.operands = {key: [self._quantizers[a] for a in found] for key, found in operands.items()}
        self._found.results = {key: [self._quantizers[a] for a in found] for key, found in results.items()}
        self._add_noise_of_results()
        return self._found

    def _operand_in_each_call(self, node: ir.Node, index: int) -> list[Activation]:
        axis = -1 if node.op_type in ("Gemm", "MatMul") else 1
        return [(known(copy.inputs[index]), axis) for copy in self._flat.copies(node)]

    def _extents(self, activations: Iterable[Activation]) -> dict[Activation, Extent]:
        """Run the model, and return the extent of each of these activations."""
        pending = dict.fromkeys(activations)
        extents: dict[Activation, Extent] = {}
        samples = self._calibrating.split.calibrating
        watched = {value for value, _ in pending}
        for nodes, runs in self._calibrating.walk("measuring ranges", self._flat.model, samples, watched):
            here = [activation for activation in _around(nodes) if pending.pop(activation, False) is None]
            for index, arrays in runs:
                for activation in here:
                    value, axis = activation
                    extent = Extent.of(_array(arrays, value), axis, is_bounded=_is_clipped(value))
                    _require_finite(extent.squares, value, samples[index].label)
                    extents[activation] = extent.joined(extents[activation]) if index else extent
        return extents

    def _smooth(self, activated: Sequence[Layer], extents: dict[Activation, Extent]) -> None:
        """Choose the factors of all channels, and prepare a histogram for each activation."""
        importances: dict[Activation, Array] = {}
        for group in find_groups(activated):
            choose_factors(group, extents, self._placement.dtype)
            if group.factors is not None:
                self._factors |= dict.fromkeys(group.members, group.factors)
            if group.importance is not None:
                importances |= dict.fromkeys(group.members, group.importance)
        for activation, extent in extents.items():
            ones = np.ones(len(extent.squares))
            importance = importances.get(activation, ones)
            factors = self._factors.get(activation, ones)
            fitting = importance if importance.shape == ones.shape else ones
            self._histograms[activation] = Histogram(extent, activation[1], factors, fitting)

    def _round_all(self) -> None:
        """Run the model, and choose each quantizer and round each matrix as soon as all is known of it."""
        calibrating, held_back = self._calibrating.split
        samples = [*calibrating, *held_back]
        watched = {value for value, _ in self._histograms}
        observers = defaultdict(list)
        for layer in self._layers.values():
            if layer.is_product:
                observers[layer.observed[0]].append(layer)
                watched.add(layer.observed[1])
        for nodes, runs in self._calibrating.walk("calibrating", self._flat.model, samples, watched):
            histograms = {a: self._histograms.pop(a) for a in _around(nodes) if a in self._histograms}
            readers = self._readers(layer for node in nodes for layer in observers.get(node, ()))
            for index, arrays in runs:
                is_held_back = index >= len(calibrating)
                if not is_held_back and self._placement.searches_ranges:
                    for (value, _), histogram in histograms.items():
                        histogram.add(_array(arrays, value))
                for alike in readers:
                    self._see(alike, arrays, samples[index].label, is_held_back=is_held_back)
            for activation, histogram in histograms.items():
                self._quantizers[activation] = histogram.quantizer(self._placement.dtype)
            self._keep_ranges_through_pools(nodes)
            self._round_finished(nodes)

    def _round_finished(self, nodes: Iterable[ir.Node]) -> None:
        """Round the matrices whose last layer is among these nodes."""
        for stored in (_stored(self._layers[node]) for node in nodes if node in self._layers):
            self._unseen[stored] -= 1
            if not self._unseen[stored]:
                self._round(stored)

    def _readers(self, layers: Iterable[Layer]) -> list[list[Layer]]:
        """Group the layers that can share their moments, as the projections of an attention do."""
        groups: dict[Hashable, list[Layer]] = defaultdict(list)
        for layer in layers:
            site = layer.site
            is_plain = layer.node.op_type == "MatMul" and not layer.is_shared
            groups[(layer.observed[1], site.index, bool(site.activation)) if is_plain else layer].append(
                layer
            )
        for first, *others in groups.values():
            columns = first.matrix.shape[1] * first.groups
            is_full = self._compensates and first.groups == 1 and columns <= _MOST_COLUMNS
            empty = Inputs.empty(columns, is_full=is_full and not first.site.is_float8)
            inputs = self._inputs.setdefault(_stored(first), empty)
            self._inputs |= {_stored(layer): inputs for layer in others}
        return list(groups.values())

    def _see(self, layers: Sequence[Layer], arrays: Arrays, label: str, *, is_held_back: bool) -> None:
        """Add one sample's rows to the moments that these layers share."""
        first = layers[0]
        value = first.observed[1]
        rows = first.input_rows(_array(arrays, value))
        if (factors := self._rescaling(first).inputs) is not None:
            rows = rows * factors.repeat(rows.shape[1] // len(factors))
        inputs = self._inputs[_stored(first)]
        moments = inputs.held_back if is_held_back else inputs.calibrating
        moments.add(rows)
        _require_finite(moments.squares, value, label)
        if not is_held_back:
            sums = np.append(rows.sum(0), len(rows))
            self._means |= {layer: self._means.get(layer, 0) + sums for layer in layers}

    def _rescaling(self, layer: Layer) -> Rescaling:
        if not layer.site.activation:
            return Rescaling()
        return Rescaling(
            self._factors.get(layer.input), self._factors.get(layer.output) if layer.kernel else None
        )

    def _round(self, stored: _Stored) -> None:
        """Round one matrix, and record the bias and the noise of each of its layers."""
        layers = sorted(
            self._users[stored], key=lambda layer: (not layer.site.activation, not layer.is_product)
        )
        first = layers[0]
        depth = first.matrix.shape[1] * first.groups
        inputs = self._inputs.pop(stored, None) or Inputs.empty(depth, is_full=False)
        totals = [self._means.pop(layer, np.zeros(depth + 1)) for layer in layers]
        means = [(total[:-1] / max(total[-1], 1)).astype(np.float32) for total in totals]
        rescaling = self._rescaling(first)
        biases = {layer: self._bias(layer) for layer in layers if layer.site.activation}
        if first.kernel and biases and not self._placement.is_signed:
            needs = (np.abs(bias) / self._quantizers[layer.input].scale for layer, bias in biases.items())
            rescaling = rescaling._replace(least_scales=np.max(list(needs), 0) / _LARGEST_BIAS)
        form = self._forms.format_of(first.site, first.matrix)
        rounding = round_matrix(first, form, inputs, rescaling, means, self._store)
        self._forms.rounded[stored] = rounding.rounded
        if inputs.calibrating.is_full:
            self._found.compensated[first.matrix] = rounding.is_compensated
        for layer, shift in zip(layers, rounding.shifts, strict=True):
            self._found.noise[layer] = self._noise(layer, rounding)
            if layer in biases:
                steps = rounding.scales * np.float32(self._quantizers[layer.input].scale)
                self._found.biases[layer.site.node][layer.call] = Bias(biases[layer] + shift, steps)

    def _bias(self, layer: Layer) -> Array:
        """Return the layer's bias as it is, in the units after smoothing."""
        tensors = layer.site.biases
        bias = tensors[layer.call].numpy() if tensors else np.zeros(layer.matrix.shape[0])
        factors = self._rescaling(layer).outputs
        return np.asarray(bias.astype(np.float32) * (1 if factors is None else factors))

    def _noise(self, layer: Layer, rounding: Rounding) -> Array:
        """Return the variance of the error in each of the layer's results, or one number for all."""
        if not layer.is_product:
            # A step is uniform noise. A convolution that is transposed is taken to have inputs of unit size.
            per_weight = np.square(rounding.scales, dtype=np.float64).mean() / 12
            return np.array([per_weight * (layer.matrix.shape[1] if layer.kernel else 1)])
        variances = rounding.variances.astype(np.float64)
        if layer.site.activation:
            variances += rounding.norms * self._quantizers[layer.input].variance
        factors = self._rescaling(layer).outputs
        variances /= 1 if factors is None else factors**2
        return variances if layer.site.index else variances.mean(keepdims=True)

    def _keep_ranges_through_pools(self, nodes: Iterable[ir.Node]) -> None:
        """Give a MaxPool's result the quantizer of its input, so that it can work on the integers."""
        for node in nodes:
            if node.op_type == "MaxPool" and not self._placement.is_signed:
                source, result = (known(node.inputs[0]), 1), (node.outputs[0], 1)
                if source in self._quantizers and result in self._quantizers:
                    self._quantizers[result] = self._quantizers[source]

    def _add_noise_of_results(self) -> None:
        """Charge each convolution with the error of the quantizer behind it."""
        for layer in self._layers.values():
            end = self._placement.ends.get(layer.site.node)
            if end is not None:
                result = self._flat.copies(end)[layer.call].outputs[0], 1
                self._found.noise[layer] += (
                    self._quantizers[result].variance / self._factors.get(result, 1) ** 2
                )


def _stored(layer: Layer) -> _Stored:
    return layer.matrix, layer.site.block


def _around(nodes: Iterable[ir.Node]) -> Iterator[Activation]:
    """Yield each activation that the nodes' operands and results could be, once."""
    values = dict.fromkeys(value for node in nodes for value in (*node.inputs, *node.outputs) if value)
    return ((value, axis) for value in values for axis in (1, -1))


def _is_clipped(value: ir.Value) -> bool:
    """Whether a Clip produces the value. A runtime drops that only if the quantizer's range is no wider."""
    producer = value.producer()
    return producer is not None and producer.op_type == "Clip"


def _array(arrays: Arrays, value: ir.Value) -> Array:
    """Return an operand, which in some call may be a constant."""
    return np.asarray(arrays[value] if value in arrays else known(value.const_value).numpy())


def _require_finite(numbers: Array, value: ir.Value, label: str) -> None:
    if not np.isfinite(numbers).all():
        raise InputError(
            f"{label}: the model's value {value.name!r} overflows or is NaN; remove the sample, "
            "or leave the module out with quantize{skip=...}"
        )
