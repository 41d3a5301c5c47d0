"""Finding the ops whose activations do not fit half precision, as entries for the option `keep`.

A flattened copy of the model runs in float32, and the operands and results of each op that would be narrowed
are watched. A value that no run reaches gets a bound from `bounds.py`.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from onnxpass.graph.dataflow import Op
from onnxpass.graph.values import is_needed
from onnxpass.graph.walking import all_nodes, callees_first, nested_nodes, operands, subgraphs
from onnxpass.measure.calibrate.lifting import lift_peaks
from onnxpass.measure.calibrate.observing import Calibration, CannotMeasure, measure
from onnxpass.measure.run.pieces import Arrays
from onnxpass.measure.run.subject import flattened
from onnxpass.passes.convert_precision.bounds import bounds
from onnxpass.passes.convert_precision.constants import LIMITS, Extremes, Scanner
from onnxpass.passes.convert_precision.floats import FLOAT
from onnxpass.passes.convert_precision.keeping import Entries
from onnxpass.passes.convert_precision.planning import Plan
from onnxpass.targets.tensorrt.functions import is_plugin

# Other inputs give other peaks, so a value may reach only this share of the range.
_HEADROOM = 2 / 3
# Scores have to stay well above a clipped fill.
_SHARE_OF_FILL = 0.4
# An op that makes its result this much smaller than a rounded operand has lost five bits.
_AMPLIFICATION = 32
# Below this, float16 keeps under five bits of a number.
_FAINT = 2.0**-19
_SCALING = ("Div", "Mul")
_PERIODIC = ("Cos", "Mod", "Sin", "Tan")
_WATCH = "onnxpass.watch"


class Watch(NamedTuple):
    """What to check at a node, in every call.

    Attributes:
        limits: The largest magnitude allowed, by position among the inputs and then the outputs.
        is_narrowed: Whether the node would compute in half precision.
        is_normalizer: Whether it ends a norm.
        cancels: Whether the error of its operands may be large beside its result.
        is_in_plugin: Whether all calls must be treated alike.
    """

    limits: dict[int, float]
    is_narrowed: bool
    is_normalizer: bool
    cancels: bool
    is_in_plugin: bool


class Findings(NamedTuple):
    """The entries to keep, and why the model was not run, if it was not."""

    entries: list[str]
    not_measured: str | None = None


def out_of_range(plan: Plan, scanner: Scanner, calibration: Calibration | None) -> Findings:
    """Return what has to stay in float32 beyond the plan. It marks the model's nodes, so give it a copy."""
    model, watches = plan.floats.rewriter.model, list(_watches(plan))
    if not any(watch.limits for _, watch in watches):
        return Findings([])
    for number, (node, _) in enumerate(watches):
        node.metadata_props[_WATCH] = str(number)
    flat = flattened(model)
    watched = {
        node: watches[int(node.metadata_props[_WATCH])][1]
        for node in all_nodes(flat)
        if _WATCH in node.metadata_props
    }
    peaks, not_measured = _measured_peaks(flat, watched, calibration)
    normalizers = {node for node, watch in watched.items() if watch.is_normalizer}
    wanted = (value for node, watch in watched.items() for value, _ in _limited(node, watch))
    is_complete = not not_measured and all(map(peaks.found.get, wanted))
    bounded = peaks.found if is_complete else bounds(flat, peaks.found, normalizers, scanner)
    least = LIMITS[plan.floats.half].least_normal
    # bfloat16 has the range of float32, so what was not measured fits.
    sizes, unknown = (bounded, math.inf) if least else (peaks.found, 0.0)
    kept = {
        node
        for node, watch in watched.items()
        for value, limit in _limited(node, watch)
        if sizes.get(value, unknown) > limit or 0 < peaks.found.get(value, 0) < least
    }
    unseen = {
        node: v
        for node, v in peaks.rounded_readers.items()
        if node.op_type in _PERIODIC and node not in peaks.shares
    }
    amplifiers = [
        node for node, angles in unseen.items() if bounded.get(angles[0], math.inf) > _AMPLIFICATION
    ]
    amplifiers += peaks.amplifiers()
    kept |= _ancestors(flat, amplifiers)
    narrowed = [node for node, watch in watched.items() if watch.is_narrowed]
    in_plugins = {node for node, watch in watched.items() if watch.is_in_plugin}
    return Findings(Entries(model).naming_all(narrowed, kept, in_plugins), not_measured)


def _watches(plan: Plan) -> Iterator[tuple[ir.Node, Watch]]:
    floats, masks, model = plan.floats, plan.masks, plan.floats.rewriter.model
    in_plugins: set[ir.Node] = set()
    called: set[ir.OperatorIdentifier] = set()
    for function in reversed(callees_first(model)):
        if is_plugin(function) or function.identifier() in called:
            in_plugins.update(nodes := list(nested_nodes(function.graph)))
            called.update(node.op_identifier() for node in nodes)
    scaling = _SCALING if LIMITS[floats.half].least_normal else ()
    for op in floats.flow.ops:
        # An op that only moves one value has no range of its own.
        has_range = op in floats.lookups or len(floats.operands(op)) > (1 if op.moves else 0)
        is_narrowed = op in plan.halved and has_range and op.op_type != "DequantizeLinear"
        cancels = op.op_type in ("Add", "Sub", *_PERIODIC, *scaling) and masks.masked.isdisjoint(op.inputs)
        if op.node is not None and (is_narrowed or cancels or op in floats.normalizers):
            limits = dict(_limits(plan, op)) if is_narrowed else {}
            yield (
                op.node,
                Watch(limits, is_narrowed, op in floats.normalizers, cancels, op.node in in_plugins),
            )


def _limits(plan: Plan, op: Op) -> Iterator[tuple[int, float]]:
    floats, masks, limits = plan.floats, plan.masks, LIMITS[plan.floats.half]
    is_masking = op.op_type != "Attention" and not masks.clipped.isdisjoint(op.outputs)
    limit = _SHARE_OF_FILL * limits.fill if is_masking else _HEADROOM * limits.largest
    for at, value in enumerate((*op.inputs, *(op.node.outputs if op.node else ()))):
        is_activation = (
            value in floats.varying and floats.dtype(value) == FLOAT and at not in floats.fixed(op)
        )
        if (
            is_activation
            and value not in masks.masked
            and (at >= len(op.inputs) or (op, at) not in masks.operands)
        ):
            yield at, limit


def _limited(node: ir.Node, watch: Watch) -> Iterator[tuple[ir.Value, float]]:
    """Return the node's watched values. A call may have omitted some, or passed a constant."""
    values = (*node.inputs, *node.outputs)
    for at, limit in watch.limits.items():
        if (
            at < len(values)
            and (value := values[at]) is not None
            and is_needed(value)
            and not value.is_initializer()
        ):
            yield value, limit


class _Peaks:
    """Observes the largest magnitude of each value, and how often an op amplifies its operands' rounding.

    Attributes:
        found: The peaks of the values that have held a finite number.
        rounded_readers: The ops that may cancel, and read a value that a narrowed op has had a part in.
        shares: For those, how many elements were amplified, and how many there were.
    """

    def __init__(
        self, readers: Mapping[ir.Node, list[ir.Value]], lifted: Mapping[ir.Value, ir.Value]
    ) -> None:
        self.found: dict[ir.Value, float] = {}
        self.rounded_readers, self._lifted = readers, lifted
        self.shares: dict[ir.Node, np.ndarray] = defaultdict(lambda: np.zeros(2, np.int64))
        self._undefined: set[ir.Value] = set()
        self._lifting: set[ir.Node] = set()

    def see(self, nodes: list[ir.Node], arrays: Arrays) -> None:
        for value, array in arrays.items():
            if isinstance(array, np.ndarray) and array.dtype == np.float32:
                self._see_value(value, array)
        for node in filter(self.rounded_readers.__contains__, nodes):
            if (result := arrays.get(node.outputs[0])) is not None and result.dtype == np.float32:
                for operand in (arrays[value] for value in self.rounded_readers[node]):
                    if node.op_type not in _SCALING:
                        self.shares[node] += _count_amplified(operand, result), result.size
                    elif _lifts_faint_elements(operand, result):
                        self._lifting.add(node)

    def _see_value(self, value: ir.Value, array: np.ndarray) -> None:
        ends, original = Extremes.of(array), self._lifted.get(value, value)
        if value in self._lifted and ends.high < 0:  # Its subgraph did not run, or it was not finite.
            return
        if ends.low > ends.high and np.isnan(array).any():
            self._undefined.add(original)
        else:
            self.found[original] = max(self.found.get(original, 0.0), ends.peak)

    def is_satisfied(self) -> bool:
        return self.found.keys() >= self._undefined

    def amplifiers(self) -> Iterator[ir.Node]:
        yield from (node for node, (amplified, total) in self.shares.items() if 2 * amplified > total)
        yield from self._lifting


def _measured_peaks(
    flat: ir.Model, watched: Mapping[ir.Node, Watch], calibration: Calibration | None
) -> tuple[_Peaks, str | None]:
    """Return the peaks, which are empty if there is a reason why the model was not run."""
    rounded = _descendants(flat.graph, {node for node, watch in watched.items() if watch.is_narrowed}, set())
    wide = {value for node, watch in watched.items() if not watch.is_narrowed for value in node.outputs}
    readers = {}
    for node in (node for node, watch in watched.items() if watch.cancels):
        # A result in float32 inherits rounding, but does not underflow.
        spared = wide if node.op_type in _SCALING else ()
        if found := [value for value in node.inputs if value and value in rounded and value not in spared]:
            readers[node] = found
    values = [value for node, watch in watched.items() for value, _ in _limited(node, watch)]
    values += (value for node in readers if node.op_type in _PERIODIC for value in readers[node])
    if calibration is None:
        return _Peaks(readers, {}), "ranges=bound was given"
    lifted = lift_peaks(flat, values)
    try:
        return measure(flat, calibration, lambda: _Peaks(readers, lifted)), None
    except CannotMeasure as reason:
        return _Peaks(readers, lifted), str(reason)


def _count_amplified(operand: np.ndarray, result: np.ndarray) -> int:
    """A gate that is subtracted from one does not count: its error is small beside what it multiplies."""
    sizes = np.abs(operand)
    if not sizes.max(initial=0) > 1:
        return 0
    return int(np.count_nonzero((sizes / _AMPLIFICATION > np.abs(result)) & (result != 0)))


def _lifts_faint_elements(operand: np.ndarray, result: np.ndarray) -> bool:
    """Whether elements that would underflow, such as one channel's, are scaled up to the result's size."""
    if operand.shape != result.shape or not (faint := (np.abs(operand) < _FAINT) & (operand != 0)).any():
        return False
    lifted = np.abs(result[faint])
    return bool(
        lifted.max() > _AMPLIFICATION * _FAINT and np.linalg.norm(lifted) > np.linalg.norm(result) / 8
    )


def _descendants(graph: ir.Graph, sources: set[ir.Node], found: set[ir.Value]) -> set[ir.Value]:
    """Add the values that are computed from the results of these nodes."""
    for node in graph:
        for inner in subgraphs(node):
            found.update(() if found.isdisjoint(node.inputs) else inner.inputs)
            if not _descendants(inner, sources, found).isdisjoint(inner.outputs):
                found.update(node.outputs)
        if node in sources or (node.op_type not in ("Shape", "Size") and not found.isdisjoint(node.inputs)):
            found.update(node.outputs)
    return found


def _ancestors(model: ir.Model, nodes: Sequence[ir.Node]) -> set[ir.Node]:
    """Return the nodes, and all whose elements they depend on."""
    loops = {v: node for node in all_nodes(model) for inner in subgraphs(node) for v in inner.inputs}
    found = set(pending := list(nodes))
    for node in pending:
        sources = [] if node.op_type in ("Shape", "Size") else [v for v in operands(node) if v is not None]
        sources += (value for inner in subgraphs(node) for value in inner.outputs)
        owners = {value.producer() or loops.get(value) for value in sources} - found
        found.update(more := [owner for owner in owners if owner is not None])
        pending += more
    return found
