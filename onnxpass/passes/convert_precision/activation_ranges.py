"""Finding the ops whose activations do not fit half precision, as entries for the option `keep`.

An inlined copy of the model runs in float32, and the operands and results of each op that would be narrowed
are watched. A value that no run reaches gets a bound from `bounds.py`.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import onnx_ir as ir

from onnxpass.graph.dataflow import Dataflow, Op
from onnxpass.graph.plugins import is_plugin
from onnxpass.graph.values import is_needed
from onnxpass.graph.walking import all_nodes, callees_first, nested_nodes
from onnxpass.measure.calibrate.lifting import lift_peaks
from onnxpass.measure.calibrate.observing import Calibration, CannotMeasure, measure
from onnxpass.measure.run.flattening import flattened
from onnxpass.ops.shapes.facts import known
from onnxpass.passes.convert_precision.bounds import bounds
from onnxpass.passes.convert_precision.floats import FLOAT
from onnxpass.passes.convert_precision.keeping import KeepEntries
from onnxpass.passes.convert_precision.magnitudes import LIMITS, Scanner
from onnxpass.passes.convert_precision.peaks import AMPLIFICATION, SCALING, Peaks
from onnxpass.passes.convert_precision.planning import PrecisionPlan
from onnxpass.passes.rounding_safety.op_kinds import SHAPE_OPS

# Other inputs give other peaks, so a value may reach only this share of the range.
_HEADROOM = 2 / 3
# Scores have to stay well above a clipped fill.
_SHARE_OF_FILL = 0.4
_PERIODIC = ("Cos", "Mod", "Sin", "Tan")
# The metadata key that carries a node's watch through inlining.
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


def out_of_range(plan: PrecisionPlan, scanner: Scanner, calibration: Calibration | None) -> Findings:
    """Return what has to stay in float32 beyond the plan. It marks the model's nodes, so give it a copy."""
    model = plan.floats.rewriter.model
    watches = list(_watches(plan))
    if not any(watch.limits for _, watch in watches):
        return Findings([])
    flat, watched = _flatten_with_watches(model, watches)
    peaks, not_measured = _measured_peaks(flat, watched, calibration)
    is_complete = not not_measured and all(peaks.found.get(value) for _, value, _ in _limited(watched))
    normalizers = {node for node, watch in watched.items() if watch.is_normalizer}
    bounded = peaks.found if is_complete else bounds(flat, peaks.found, normalizers, scanner)
    kept = _misfits(watched, peaks.found, bounded, plan.floats.half)
    kept |= _ancestors(flat, [*_with_unseen_large_angles(peaks, bounded), *peaks.amplifiers()])
    narrowed = [node for node, watch in watched.items() if watch.is_narrowed]
    in_plugins = {node for node, watch in watched.items() if watch.is_in_plugin}
    return Findings(KeepEntries(model).for_nodes(narrowed, kept, in_plugins), not_measured)


def _flatten_with_watches(
    model: ir.Model, watches: Sequence[tuple[ir.Node, Watch]]
) -> tuple[ir.Model, dict[ir.Node, Watch]]:
    """Return an inlined copy of the model, and the watch of each copy of a watched node."""
    for number, (node, _) in enumerate(watches):
        node.metadata_props[_WATCH] = str(number)
    flat = flattened(model)
    marked = (node for node in all_nodes(flat) if _WATCH in node.metadata_props)
    return flat, {node: watches[int(node.metadata_props[_WATCH])][1] for node in marked}


def _misfits(
    watched: Mapping[ir.Node, Watch],
    measured: Mapping[ir.Value, float],
    bounded: Mapping[ir.Value, float],
    half: ir.DataType,
) -> set[ir.Node]:
    """Return the nodes with a value that may exceed its limit, or that was seen to underflow wholly."""
    least = LIMITS[half].least_normal

    def largest(value: ir.Value) -> float:
        # bfloat16 has the range of float32, so what was not measured fits.
        return bounded.get(value, math.inf) if least else measured.get(value, 0.0)

    return {
        node
        for node, value, limit in _limited(watched)
        if largest(value) > limit or 0 < measured.get(value, 0) < least
    }


def _with_unseen_large_angles(peaks: Peaks, bounded: Mapping[ir.Value, float]) -> Iterator[ir.Node]:
    """Yield the periodic ops that did not run, and whose rounded operand may be large."""
    for node, angles in peaks.rounded_operands.items():
        is_unseen = node.op_type in _PERIODIC and node not in peaks.amplified
        if is_unseen and bounded.get(angles[0], math.inf) > AMPLIFICATION:
            yield node


def _watches(plan: PrecisionPlan) -> Iterator[tuple[ir.Node, Watch]]:
    """Yield the nodes that would be narrowed, that may amplify rounding, or that end a norm."""
    floats = plan.floats
    in_plugins = _nodes_in_plugins(floats.rewriter.model)
    amplifying = ("Add", "Sub", *_PERIODIC, *(SCALING if LIMITS[floats.half].least_normal else ()))
    for op in floats.flow.ops:
        is_narrowed = op in plan.halved and _has_own_range(plan, op)
        is_normalizer = op in floats.normalizers
        cancels = op.op_type in amplifying and plan.masks.masked.isdisjoint(op.inputs)
        if op.node is not None and (is_narrowed or cancels or is_normalizer):
            limits = dict(_limits(plan, op)) if is_narrowed else {}
            yield op.node, Watch(limits, is_narrowed, is_normalizer, cancels, op.node in in_plugins)


def _has_own_range(plan: PrecisionPlan, op: Op) -> bool:
    """Whether the op's result needs watching. That of an op that only moves one value does not."""
    if op.op_type == "DequantizeLinear":
        return False
    return op in plan.floats.lookups or len(plan.floats.operands(op)) > (1 if op.moves else 0)


def _nodes_in_plugins(model: ir.Model) -> set[ir.Node]:
    """Return the nodes in the bodies of plugins, and of the functions that those call."""
    found: set[ir.Node] = set()
    called: set[ir.OperatorIdentifier] = set()
    for function in reversed(callees_first(model)):
        if is_plugin(function) or function.identifier() in called:
            nodes = list(nested_nodes(function.graph))
            found.update(nodes)
            called.update(node.op_identifier() for node in nodes)
    return found


def _limits(plan: PrecisionPlan, op: Op) -> Iterator[tuple[int, float]]:
    """Yield the position of each activation that the op would narrow, with its largest allowed magnitude."""
    floats = plan.floats
    masks = plan.masks
    limits = LIMITS[floats.half]
    is_masking = op.op_type != "Attention" and not masks.clipped.isdisjoint(op.outputs)
    limit = _SHARE_OF_FILL * limits.fill if is_masking else _HEADROOM * limits.largest
    for at, value in enumerate((*op.inputs, *known(op.node).outputs)):
        is_narrowed = floats.dtype(value) == FLOAT and at not in floats.fixed(op)
        is_mask = value in masks.masked or (op, at) in masks.operands
        if value in floats.varying and is_narrowed and not is_mask:
            yield at, limit


def _limited(watched: Mapping[ir.Node, Watch]) -> Iterator[tuple[ir.Node, ir.Value, float]]:
    """Yield each watched value with its node and limit. A call may have omitted it, or passed a constant."""
    for node, watch in watched.items():
        values = (*node.inputs, *node.outputs)
        for at, limit in watch.limits.items():
            value = values[at] if at < len(values) else None
            if value is not None and is_needed(value) and not value.is_initializer():
                yield node, value, limit


def _measured_peaks(
    flat: ir.Model, watched: Mapping[ir.Node, Watch], calibration: Calibration | None
) -> tuple[Peaks, str | None]:
    """Run the model and return its peaks, or else empty peaks and the reason why it was not run."""
    rounded = _rounded_operands(flat, watched)
    if calibration is None:
        return Peaks(rounded, {}), "ranges=bound was given"
    values = [value for _, value, _ in _limited(watched)]
    values += (value for node in rounded if node.op_type in _PERIODIC for value in rounded[node])
    lifted = lift_peaks(flat, values)
    try:
        return measure(flat, calibration, lambda: Peaks(rounded, lifted)), None
    except CannotMeasure as reason:
        return Peaks(rounded, lifted), str(reason)


def _rounded_operands(flat: ir.Model, watched: Mapping[ir.Node, Watch]) -> dict[ir.Node, list[ir.Value]]:
    """Return, for each op that may amplify rounding, its operands that depend on a narrowed op."""
    narrowed = {node for node, watch in watched.items() if watch.is_narrowed}
    rounded = Dataflow(flat).downstream((v for node in narrowed for v in node.outputs), _reads_elements)
    # A result in float32 inherits rounding, but does not underflow.
    underflowing = rounded.difference(*(node.outputs for node in watched.keys() - narrowed))
    found = {}
    for node, watch in watched.items():
        at_risk = underflowing if node.op_type in SCALING else rounded
        if watch.cancels and not at_risk.isdisjoint(node.inputs):
            found[node] = [value for value in node.inputs if value and value in at_risk]
    return found


def _ancestors(model: ir.Model, nodes: Sequence[ir.Node]) -> set[ir.Node]:
    """Return the nodes, and all nodes whose elements they depend on."""
    operands = (value for node in nodes for value in node.inputs if value is not None)
    sources = Dataflow(model).upstream(operands, _reads_elements)
    return {*nodes, *filter(None, (value.producer() for value in sources))}


def _reads_elements(op: Op, at: int) -> bool:
    return op.op_type not in SHAPE_OPS
